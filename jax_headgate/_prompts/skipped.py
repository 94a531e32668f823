"""Account for the bad rows that were left out of a study, whether its input is text, images or sounds."""

from collections.abc import Sequence

import numpy as np

from .rows import Problems, count_rows, describe_rows


def indices_among_given(kept: Sequence[int], skipped: Problems) -> np.ndarray:
    """From the numbers of the rows that were kept, find the index of each among all the rows that were given.

    >>> indices_among_given([1, 3, 4], [(2, "no answer")]).tolist()
    [0, 2, 3]
    """
    skipped_numbers = np.unique([number for number, _ in skipped])
    n_skipped_before = np.searchsorted(skipped_numbers, kept)
    return (np.arange(len(kept)) + n_skipped_before).astype(np.int32)


def skipped_setting(skipped: Problems) -> dict[str, object]:
    """Return the setting that lists the bad rows that were left out, if there are any."""
    listed = [{"row": number, "cause": cause} for number, cause in sorted(set(skipped))]
    return {"skipped_rows": listed} if listed else {}


def warnings_of_skipped(skipped: Problems, n_given_rows: int) -> list[str]:
    """Say which rows were left out and why, if any were."""
    if not skipped:
        return []
    return [f"{count_rows(skipped):,} of {n_given_rows:,} rows were left out: {describe_rows(skipped)}"]
