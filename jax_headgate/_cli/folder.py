"""The output folder: whose it is, and the progress kept in it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .._engine.journal import journal_path
from .._report import RUN_FILES


def check_folder(folder: Path, request: str, overwrite: bool, replaced: Sequence[Path] = ()) -> None:
    """Refuse a folder with another run's results or progress. `request` names this run.

    `replaced` lists existing files, besides a run's own, that the command would replace.
    """
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, not a folder")
    progress = {path.name.split("-")[1] for path in folder.glob("progress-*-*.sqlite")}
    files = [path.name for path in (*map(folder.joinpath, RUN_FILES), *replaced) if path.exists()]
    # A kill during the last writes leaves files but no run.json.
    mine = _finished(folder) == request if "run.json" in files else request in progress
    if not overwrite and (progress - {request} or (files and not mine)):
        held = f"a different run, or other files ({', '.join(files)})" if files else "a different, unfinished run"
        raise FileExistsError(f"{folder} holds {held}: choose another --out, or pass --overwrite")


def _finished(folder: Path) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        return json.loads((folder / "run.json").read_bytes())["settings"]["request"]
    return None


@contextmanager
def keeping_progress(folder: Path, request: str) -> Iterator[None]:
    """Around a run that keeps its progress in `folder`. That is removed when the block ends well."""
    path = journal_path(folder, request)
    new_folder, resumed = not folder.exists(), path.exists()
    folder.mkdir(parents=True, exist_ok=True)
    if resumed:
        print(f"going on from the progress in {folder}")
    try:
        yield
    except (ValueError, MemoryError):
        # A refused request must not claim the folder against the corrected one.
        if not resumed:
            path.unlink(missing_ok=True)
            if new_folder and not any(folder.iterdir()):
                folder.rmdir()
        raise
    for done in folder.glob("progress-*-*.sqlite*"):
        if done == path or request not in done.name:
            done.unlink(missing_ok=True)
