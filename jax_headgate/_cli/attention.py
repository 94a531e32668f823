"""The command `headgate attention`."""

import argparse
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._analysis.attention import attention
from .._parts.layout import only_heads
from .._report import stored_files
from .._scores.patterns import Patterns
from .._support.files import staged
from .folder import claimed
from .job import Job
from .options import add_common

SUMMARY = "store and draw where heads attend"
EXAMPLE = "headgate attention gpt2 prompts.csv --heads 9.6,9.9"

_FILES = _ARRAYS, _PICTURE = "attention.npz", "attention.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    parser.add_argument("--heads", help="such as 9.6,9.9 (default: all)")
    parser.set_defaults(metric=None)


def run(args: argparse.Namespace) -> None:
    job = Job(args)
    # This refuses an unknown head before the weights are read.
    only_heads(job.description.outline.layout, args.heads or "", "attention")
    # The same command may write its own files again without --overwrite.
    others = []
    if _request_of(job.folder) != job.request:
        others = [job.folder / name for name in _FILES]
    with claimed(job.folder, job.request, args.overwrite, others):
        found = attention(job.experiment(lambda _: None), args.heads)
        if jax.process_index() == 0:
            _store(found, job.folder, job.request, job.drawn_rows())
            job.show_rows()
            print(f"{found}\nwrote {job.folder / _PICTURE} and {job.folder / _ARRAYS}")


def _request_of(folder: Path) -> str | None:
    """Read the name of the run whose patterns are in a folder, if there are any."""
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(folder / _ARRAYS) as stored:
        return str(stored["request"])
    return None


def _store(found: Patterns, folder: Path, request: str, rows: dict[str, np.ndarray]) -> None:
    arrays: dict[str, Any] = {**found, **rows, "tokens": found.tokens, "request": request}
    if found.decoder_tokens:
        arrays["decoder_tokens"] = found.decoder_tokens
    # The arrays are stored first, so that a fault in drawing cannot cost them.
    with staged(folder, replacing=[*stored_files(folder), _PICTURE], last=_ARRAYS) as staging:
        np.savez(staging / _ARRAYS, **arrays)
    with staged(folder, replacing=[], last=_PICTURE) as staging:
        found.plot().savefig(staging / _PICTURE, dpi=150)
