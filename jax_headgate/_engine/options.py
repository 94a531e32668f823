"""The options that say where and how an experiment runs. None of them changes its numbers."""

import math
import numbers
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np


@dataclass(frozen=True)
class Options:
    """The arguments of an `Experiment` that say how to run it. That class documents the first four."""

    memory: int | None = None
    devices: int | tuple[jax.Device, ...] | None = None
    progress: bool = False
    resume: Path | None = None
    """The folder in which finished work is kept."""
    run_name: str | None = None
    """The name of the journal, if the caller can vouch for one. By default, it comes from `Source.identity`."""

    @classmethod
    def checked(
        cls,
        memory: int | None,
        devices: int | Sequence[jax.Device] | None,
        progress: bool,
        resume: str | os.PathLike[str] | None,
    ) -> "Options":
        """Check a user's arguments, and make options of them."""
        if memory is not None and not (isinstance(memory, numbers.Real) and 0 < float(memory) < math.inf):
            raise ValueError(f"memory must be a positive number of bytes, such as 4 * 2**30, not {memory!r}")
        if memory is not None and memory < 1:
            message = f"memory is a number of bytes, and not a share, so the default is used in place of {memory!r}"
            warnings.warn(message, stacklevel=4)
            memory = None
        if isinstance(devices, int | np.integer):
            devices = int(devices)
        elif devices is not None:
            devices = tuple(dict.fromkeys(devices))
            if not devices:
                raise ValueError("devices is empty: name at least one, or leave it out")
            if not all(hasattr(device, "platform") for device in devices):
                raise ValueError("devices must be a count, or a list of some of jax.devices()")
        if not isinstance(resume, str | os.PathLike | None):
            raise ValueError(f"resume must be the folder to keep progress in, not {resume!r}")
        folder = None if resume is None else Path(resume).expanduser().absolute()
        return cls(None if memory is None else int(memory), devices, progress, folder)
