"""What the analyses of sets of heads share."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .._engine import Dense, Effects, Runner
from .._layout import HeadNames, Layout
from .results import standard_error

Head = tuple[int, int]

_GATES_AT_ONCE = 2**22


def chosen(layout: Layout, heads: HeadNames | None, least: int) -> list[Head]:
    """The named heads, or all."""
    found = layout.indices(layout.names if heads is None else heads)
    if len(found) < least:
        raise ValueError(f"name at least {least} different heads, not {len(found)}")
    return found


def without(
    runner: Runner,
    heads: ArrayLike,
    off: np.ndarray,
    examples: Sequence[int] | None = None,
    label: str = "ablating",
) -> Effects:
    """The effect of each row of `off`, `(sets, len(heads))`, which marks the heads to ablate together."""
    distinct, inverse = np.unique(off, axis=0, return_inverse=True)
    rows, columns = np.asarray(heads).T
    parts = []
    for some in in_slices(distinct, math.prod(runner.layout.shape)):
        gates = np.ones((len(some), *runner.layout.shape, 1, 1), np.float32)
        gates[:, rows, columns, 0, 0] = ~some
        parts.append(runner.evaluate(Dense(gates), examples, label))
    return Effects(parts[0].baseline, np.concatenate([part.per_example for part in parts])[inverse.ravel()])


def in_slices(sets: np.ndarray, n_gates: int) -> list[np.ndarray]:
    """So many sets at a time that their gates stay small. For all pairs of 1,024 heads, they would take 2 GiB."""
    return np.array_split(sets, max(1, math.ceil(len(sets) * n_gates / _GATES_AT_ONCE)))


def check_contrast(baseline: np.ndarray, none: np.ndarray) -> None:
    """Refuse a faithfulness whose denominator is rounding error, or smaller than its own standard error."""
    gap, noise = abs(float(none.mean())), float(np.nan_to_num(standard_error(none)))
    if not gap > max(noise, 1e-4 * float(np.abs(baseline).mean()), 1e-7):
        raise ValueError(
            f"faithfulness is undefined: its denominator is near zero, since ablating every head changes the "
            f"metric by only {gap:.2g} (standard error {noise:.2g}); use prompts, a metric or an ablation "
            "for which the heads matter"
        )


def faithfulness(effects: np.ndarray, none: np.ndarray) -> np.ndarray:
    """`(kept - none) / (all - none)`, from per-example effects."""
    return 1 - effects.mean(-1, dtype=np.float64) / none.mean(dtype=np.float64)


def split(labels: Sequence[str], holdout: float | Sequence[int], seed: int) -> tuple[list[int], list[int]]:
    """The examples to fit on, and those held out. Repeats of one prompt stay on one side of a random split."""
    if isinstance(holdout, int | float):
        if not 0 < holdout < 1:
            raise ValueError(f"holdout must be a fraction between 0 and 1, or a list of indices, not {holdout}")
        distinct = list(dict.fromkeys(labels))
        order = np.random.default_rng(seed).permutation(len(distinct))
        picked = {distinct[i] for i in order[: max(1, min(round(holdout * len(distinct)), len(distinct) - 1))]}
        held = {index for index, label in enumerate(labels) if label in picked}
    else:
        held = set(map(int, holdout))
    fit = [index for index in range(len(labels)) if index not in held]
    if not fit or not held or len(fit) + len(held) != len(labels):
        raise ValueError(f"holdout must leave some of the {len(labels)} examples to fit on, and some to test on")
    return fit, sorted(held)
