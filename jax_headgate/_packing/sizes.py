"""The few sizes that arrays are padded to, so that prompts of new lengths reuse compiled programs."""

# Padding is work, so the sizes are close: past 64 it adds 2% on average, and at most 6%.
_SIZES_PER_DOUBLING = 16


def round_up(size: int) -> int:
    """The next of those sizes.

    >>> [round_up(size) for size in (0, 1, 2, 3, 14, 41, 430, 6000)]
    [0, 1, 2, 4, 14, 44, 432, 6144]
    """
    if size <= 1:
        return size
    least_step = 2 if size <= 32 else 4
    step = max(least_step, 2 ** (size.bit_length() - 1) // _SIZES_PER_DOUBLING)
    return size + -size % step
