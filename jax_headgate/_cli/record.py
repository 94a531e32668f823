"""The command `headgate record`."""

import argparse
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from .._analysis.record import record
from .._analysis.record_names import WantedNames
from .._packing.reader import layout_to_read
from .._parts import parts_in
from .._support.files import locked, staged
from .._support.terminal import inert_line
from .job import Job
from .options import add_common

SUMMARY = "store the activations of some heads or other parts"
EXAMPLE = "headgate record gpt2 prompts.csv --names resid.4@-1,9.6 --out activations.npz"

_NUMPY, _SAFETENSORS = _SUFFIXES = ".npz", ".safetensors"
_MOST_LISTED = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    parser.epilog = (
        f"{parser.epilog}\n\n--out may name a {_NUMPY} or {_SAFETENSORS} file. A folder gets record{_NUMPY}."
    )
    add = parser.add_argument
    add("--names", action="append", required=True, help="what to record, of any part, such as resid.4@-1,9.*")
    add("--written", action="store_true", help="give what each head or neuron adds to the residual stream")
    add("--off", action="append", metavar="HEADS", help="record with these of --parts ablated, such as 9.6,9.9")
    add("--scale", type=float, default=0.0, help="the gate of what --off names (default: 0)")
    parser.set_defaults(metric=None)


def run(args: argparse.Namespace) -> None:
    sets_reference = args.reference or args.add or args.project_out or (args.ablate and not args.restore)
    if args.off is None and (sets_reference or args.scale):
        raise ValueError("no part is named to be ablated or steered, so the flags for that would be ignored: add --off")
    job = Job(args)
    # Unknown names are refused before the weights are read.
    names = WantedNames(args.names, parts_in(job.layout))
    names.find(layout_to_read(job.description.outline, names.selection(gated=())))
    gates = None if args.off is None else job.layout.gates(off=args.off, scale=args.scale)

    path = job.folder if job.folder.suffix.lower() in _SUFFIXES else job.folder / f"record{_NUMPY}"
    _check_destination(path, job.request, args.overwrite)
    experiment = job.experiment(lambda _: None)
    arrays = record(experiment, args.names, gates, written=args.written)
    if jax.process_index() == 0:
        with locked(path.parent):
            _check_destination(path, job.request, args.overwrite)
            with staged(path.parent, replacing=[], last=path.name) as staging:
                _store({**arrays, **job.drawn_rows()}, staging / path.name, job.request)
        job.show_rows()
        _show(arrays, experiment.positions)
        print(f"wrote {path}")


def _check_destination(path: Path, request: str, overwrite: bool) -> None:
    """Refuse to replace any file but the one that this same command wrote."""
    if path.is_dir():
        raise FileExistsError(f"{path} is a folder, not a file: choose another --out")
    if path.parent.exists() and not path.parent.is_dir():
        raise FileExistsError(f"{path.parent} is a file, not a folder")
    if path.exists() and not overwrite and _request_of(path) != request:
        raise FileExistsError(f"{path} holds something else: choose another --out, or pass --overwrite")


def _store(arrays: Mapping[str, np.ndarray], path: Path, request: str) -> None:
    """Write the arrays under their names. The run's name goes beside them, so that a reader finds only activations."""
    by_name: dict[str, Any] = dict(arrays)
    if path.suffix.lower() == _SAFETENSORS:
        safetensors.numpy.save_file(by_name, path, {"request": request})
        return
    with path.open("wb") as file:
        np.savez(file, **by_name)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = request.encode()


def _request_of(path: Path) -> str | None:
    """Read the name of the run that wrote a file, if one did."""
    with suppress(OSError, ValueError, zipfile.BadZipFile, safetensors.SafetensorError):
        if path.suffix.lower() == _SAFETENSORS:
            with safetensors.safe_open(path, "numpy") as stored:
                return (stored.metadata() or {}).get("request")
        with zipfile.ZipFile(path) as archive:
            return archive.comment.decode()
    return None


def _show(arrays: Mapping[str, np.ndarray], positions: tuple[int, ...]) -> None:
    for name in list(arrays)[:_MOST_LISTED]:
        print(f"{inert_line(name)}  {arrays[name].shape}")
    if len(arrays) > _MOST_LISTED:
        print(f"and {len(arrays) - _MOST_LISTED:,} more")
    if any(array.ndim == 3 for array in arrays.values()):
        print(f"positions run from {positions[0]} to {positions[-1]}, and are NaN where a prompt has no token")
