"""A run's folder: what is written there, and how it is read back."""

import hashlib
import json
import os
import shlex
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from .._analysis.attention_lines import ATTENTION, FIRST_POSITIONS
from .._analysis.attention_summary import with_attention_summary
from .._analysis.provenance import PROVENANCE
from .._experiment import Experiment
from .._scores import Scores, analysis_of, reading
from .._scores.over_images import ATTENTION_DETAIL
from .._scores.sheets import effects_csv
from .._support.arguments import public
from .._support.files import locked, staged
from .._support.memory import is_out_of_memory
from .._support.terminal import inert_line
from .._version import FORMAT_VERSION
from .archive import as_json, format_version, pack, unpack
from .folders import without_folders

_FILES_OF_EVERY_RUN = ("run.json", "scores.npz", "heads.csv", "report.html")
RUN_FILES = (*_FILES_OF_EVERY_RUN, "heatmap.png", "effects.png")
"""The names that a run of any analysis may write. An analysis may have a picture and other files of its own."""
_OF_ATTENTION = ATTENTION, FIRST_POSITIONS, ATTENTION_DETAIL


@public()
def save_run(
    scores: Scores,
    folder: str | os.PathLike[str],
    *,
    command: str | None = None,
    overwrite: bool = False,
    experiment: Experiment | None = None,
) -> None:
    """Write `heads.csv`, a picture, `report.html`, `scores.npz` and `run.json` to a folder.

    The numbers are written first. If the page or the picture then fails, `load_run` still opens the folder, and
    `headgate report` draws it. Under `jax.distributed`, only process 0 writes.

    >>> hg.save_run(hg.sweep(experiment), "run")
    >>> sorted(os.listdir("run"))
    ['heads.csv', 'heatmap.png', 'report.html', 'run.json', 'scores.npz']

    Args:
        scores: the result of any analysis.
        folder: it is created if need be. Files of other names in it are left alone.
        command: the command that reproduces the run, to show in the report.
        overwrite: replace a different run, or other files with these names.
        experiment: the experiment that gave `scores`, on a model from `load_model`. With it, the report shows where
            each head attends, which takes a forward pass.

    Returns:
        Nothing. `load_run` reads the result back.

    Raises:
        FileExistsError: the folder holds a different run.
    """
    if jax.process_index() != 0:
        return
    folder = Path(folder).expanduser()
    with locked(folder):
        save_numbers(scores, folder, command, overwrite)
        with _after_the_numbers(folder):
            _write(folder, _tables(scores))
            if experiment is None:
                picture = _picture(scores)
            else:
                # The picture does not show attention, so another thread draws it during that forward pass.
                with ThreadPoolExecutor(1) as thread:
                    drawing = thread.submit(_picture, scores)
                    scores = _with_stored_attention(scores, experiment, folder, command)
                    picture = drawing.result()
            _write(folder, picture | _page(scores, command))


def save_numbers(scores: Scores, folder: Path, command: str | None, overwrite: bool) -> None:
    """Store what `load_run` reads. All the other files of a run can be made from that."""
    with locked(folder):
        stored = _stored_scores(folder)
        is_same_run = stored is not None and _numbers(stored) == _numbers(scores)
        if not overwrite and not is_same_run:
            _refuse_other_files(folder, {*RUN_FILES, *_own_files(scores)})
        # If these numbers are here already, their page stays until a new one has been drawn.
        stale = [] if stored is None or is_same_run else _own_files(stored)
        _write_numbers(scores, folder, command, stale)


@contextmanager
def _after_the_numbers(folder: Path) -> Iterator[None]:
    """Add to any error, or to Ctrl-C, that the run's numbers are safe in `folder`."""
    try:
        yield
    except BaseException as error:
        command = shlex.join(["headgate", "report", str(folder)])
        error.add_note(inert_line(f"the numbers are stored, and `{command}` writes their tables and page"))
        raise


def redraw(folder: Path) -> None:
    """Make a stored run's page and picture anew, and its tables if they were never written."""
    load_run(folder)  # Locking would create a folder that is not there.
    with locked(folder):
        scores = load_run(folder)
        if not (folder / "heads.csv").exists():
            _write(folder, _tables(scores))
        _write(folder, _picture(scores) | _page(scores, stored_command(folder)))


def stored_command(folder: Path) -> str | None:
    """Return the command of a run that `load_run` has opened. A run from Python may have none."""
    return json.loads((folder / "run.json").read_bytes()).get("command")


def stored_files(folder: Path) -> list[str]:
    """List the files of the run in a folder, if there is one. Any other file there is someone else's."""
    scores = _stored_scores(folder)
    return [] if scores is None else _own_files(scores)


@public()
def load_run(folder: str | os.PathLike[str]) -> Scores:
    """Open a run that `save_run` or a `headgate` command stored, in this release or an earlier one.

    >>> hg.save_run(hg.ablate(experiment, "0.1"), "stored")
    >>> hg.load_run("stored").labels
    ('without 0.1',)

    Args:
        folder: the run's folder.

    Returns:
        The `Scores`, as they were stored.

    Raises:
        FileNotFoundError: the folder holds no finished run.
        ValueError: the run is damaged, or needs a later release.
    """
    folder = Path(folder).expanduser()
    if not (folder / "run.json").is_file():
        raise FileNotFoundError(f"{folder} holds no finished run: there is no run.json in it")
    try:
        run = json.loads((folder / "run.json").read_bytes())
        version = int(run["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"{folder / 'run.json'} is damaged, or was not written by headgate") from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the run in {folder} has format version {version}, and this jax_headgate reads up to "
            f"{FORMAT_VERSION}: upgrade it"
        )
    path = folder / "scores.npz"
    archive = path.read_bytes() if path.is_file() else b""
    if _checksum(archive) != run.get("scores_sha256"):
        raise ValueError(f"the run in {folder} is damaged: scores.npz is missing, or is not the one in run.json")
    return unpack(archive)


def _picture(scores: Scores) -> dict[str, bytes]:
    from .._scores.plots import png  # This loads matplotlib, which `import jax_headgate` must not.

    shown, _ = without_folders(scores, None)
    return {analysis_of(scores).picture_file(scores): png(shown.plot())}


def _page(scores: Scores, command: str | None) -> dict[str, bytes]:
    from .page import page  # This loads Jinja too.

    return {"report.html": page(scores, command).encode(errors="replace")}


def _tables(scores: Scores) -> dict[str, bytes]:
    """Make the analysis's own files, and then `heads.csv`."""
    writers = analysis_of(scores).extra_files(scores.layout)
    extra = {name: data for name, write in writers.items() if (data := write(scores)) is not None}
    return {**extra, "heads.csv": effects_csv(scores)}


def _own_files(scores: Scores) -> list[str]:
    """List the files that a run writes. One whose writer fails is listed too, so that the numbers can be stored."""
    analysis = analysis_of(scores)
    names = [*_FILES_OF_EVERY_RUN, analysis.picture_file(scores)]
    for name, write in analysis.extra_files(scores.layout).items():
        with suppress(Exception):
            if write(scores) is None:
                continue
        names.append(name)
    return names


def _write(folder: Path, contents: dict[str, bytes], replacing: Sequence[str] = ()) -> None:
    """Write some files together. The first arrives first, and the last marks them as complete."""
    names = list(contents)
    with staged(folder, replacing=replacing, first=names[0], last=names[-1]) as staging:
        for name, data in contents.items():
            (staging / name).write_bytes(data)


def _write_numbers(scores: Scores, folder: Path, command: str | None, replacing: Sequence[str] = ()) -> None:
    archive = pack(scores)
    # The archive goes first, to mark the folder as this run's, and run.json last, to mark it complete.
    _write(folder, {"scores.npz": archive, "run.json": _run_json(scores, command, _checksum(archive))}, replacing)


def _with_stored_attention(scores: Scores, experiment: Experiment, folder: Path, command: str | None) -> Scores:
    """Add where heads attend to the result and to its archive. Without the memory for that, the page goes without."""
    try:
        illustrated = with_attention_summary(scores, experiment)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return scores
    if illustrated is not scores:
        _write_numbers(illustrated, folder, command)
    return illustrated


def _stored_scores(folder: Path) -> Scores | None:
    try:
        return unpack((folder / "scores.npz").read_bytes())
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def _numbers(scores: Scores) -> str:
    """Return a checksum that is the same for a run before and after its attention summary is added."""
    details = {name: value for name, value in scores.details.items() if name not in _OF_ATTENTION}
    return _checksum(pack(replace(scores, details=details)))


def _refuse_other_files(folder: Path, names: set[str]) -> None:
    if present := [name for name in sorted(names) if (folder / name).exists()]:
        raise FileExistsError(
            f"{folder} holds a different run, or other files named {', '.join(present)}: "
            "choose another folder, or pass `overwrite=True`"
        )


def _checksum(archive: bytes) -> str:
    return hashlib.sha256(archive).hexdigest()


def _run_json(scores: Scores, command: str | None, checksum: str) -> bytes:
    analysis = analysis_of(scores)
    run: dict[str, Any] = {
        "format_version": format_version(scores),
        "analysis": scores.analysis,
        "baseline": scores.baseline,
    }
    run |= analysis.headline_numbers(scores)
    run |= {name: scores.settings[name] for name in ("model", "revision", "devices") if name in scores.settings}
    run |= {"command": command, "settings": scores.settings, "scores_sha256": checksum}
    if warnings := reading.warnings(scores):
        run["warnings"] = warnings
    # The attention summary, the gap of each example, the arrays of steering, the digests and an image would swamp
    # this file.
    left_out = {*run, *_OF_ATTENTION, "gaps", "steering_arrays", PROVENANCE, *analysis.bulky_details}
    run |= {name: value for name, value in scores.details.items() if name not in left_out}
    if "image" in run.get("task", ()):
        run["task"] = {name: value for name, value in scores.details["task"].items() if name != "image"}
    return (json.dumps(as_json(run, strict=True), indent=2, allow_nan=False) + "\n").encode()
