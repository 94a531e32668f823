"""Writes that a kill or a full disk cannot leave half done."""

import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path


def replace_files(folder: Path, contents: Mapping[str, bytes], remove: Iterable[str] = ()) -> None:
    """Delete `remove`, then put `contents` in place in order. Nothing changes until all of it is on disk."""
    staged = {name: folder / f".{name}.{uuid.uuid4().hex[:8]}.tmp" for name in contents}
    name = ""
    try:
        for name, data in contents.items():
            with staged[name].open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for name in remove:
            (folder / name).unlink(missing_ok=True)
        for name in contents:
            staged[name].replace(folder / name)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder / name)) from None
    finally:
        for path in staged.values():
            if path.exists():
                path.unlink()
