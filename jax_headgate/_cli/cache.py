"""The command's cache of compiled programs."""

import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

_DAMAGED = r"Error reading persistent compilation cache entry for '([^']*)'"


def use_compile_cache() -> None:
    """Keep every program on disk, and replace any that is found damaged."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jax_headgate"))
    # Stages compile in well under JAX's default threshold of a second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    folder, show = Path(jax.config.jax_compilation_cache_dir), warnings.showwarning  # type: ignore[attr-defined]

    # JAX warns of an entry that a kill or a full disk has cut off, and compiles the program again, but never
    # overwrites the file. Its warning has the program's name, and not which of its shapes was meant.
    def remove_if_damaged(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        damaged = re.match(_DAMAGED, str(message))
        if damaged is None:
            return show(message, *args, **kwargs)
        for path in folder.glob(f"{glob.escape(damaged[1])}-*-cache"):
            path.unlink(missing_ok=True)

    warnings.filterwarnings("always", _DAMAGED)
    warnings.showwarning = remove_if_damaged
