"""Questions about the sizes of axes, which under `jax.export` may be symbols that cannot be ordered."""

from collections.abc import Collection

import jax


def several(size: int) -> bool:
    """Say whether an axis of this size can hold more than one element."""
    return jax.export.is_symbolic_dim(size) or size > 1


def divides(part: int, whole: int) -> bool:
    """Say whether `whole` is known to be a multiple of `part`."""
    return part != 0 and whole % part == 0


def descending(strides: Collection[int]) -> list[int]:
    """Sort strides from the largest down. Symbols cannot be compared, but each is a multiple of all smaller ones."""
    return sorted(strides, key=lambda stride: sum(divides(stride, other) for other in strides))
