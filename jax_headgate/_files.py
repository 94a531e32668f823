"""Writes that a kill or a full disk cannot leave half done."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

STAGING = ".headgate-unfinished"


@contextmanager
def staged(folder: Path, *, replacing: Iterable[str], first: str = "", last: str) -> Iterator[Path]:
    """A place to write files, which then take the place of those named `replacing` in `folder`.

    Nothing there changes until all of them are on disk. Readers look for the file named `last`, so it is the
    first to go and the last to arrive. The one named `first` arrives first.
    """
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)  # A kill may have left it.
    staging.mkdir(parents=True)
    at_fault = folder
    try:
        yield staging
        written = sorted(staging.iterdir(), key=lambda path: (path.name == last, path.name != first, path.name))
        for path in written:
            at_fault = folder / path.name
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for name in (last, *replacing):
            (folder / name).unlink(missing_ok=True)
        for path in written:
            path.replace(folder / path.name)
    except OSError as error:
        if error.errno is None or error.filename is not None:
            raise
        # A failed write does not say where.
        raise OSError(error.errno, error.strerror, str(at_fault)) from None
    finally:
        shutil.rmtree(staging)
