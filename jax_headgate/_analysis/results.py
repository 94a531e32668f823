"""From per-example effects to `Scores`."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from .._engine import Runner
from .._layout import Layout
from .._scores import Analysis, Scores
from .._scores.axes import EffectAxes


def standard_error(values: np.ndarray) -> np.ndarray:
    """Of the mean over the last axis; NaN for a single value."""
    count = values.shape[-1]
    if count < 2:
        return np.full(values.shape[:-1], np.nan)
    with np.errstate(invalid="ignore"):
        return values.std(-1, ddof=1, dtype=np.float64) / np.sqrt(count)


def head_map(layout: Layout, heads: ArrayLike, values: np.ndarray) -> np.ndarray:
    """Spread one entry for each of `heads`, as `(row, head)`, over the layout; NaN elsewhere."""
    full = np.full((*layout.shape, *values.shape[1:]), np.nan, values.dtype)
    rows, columns = np.asarray(heads).reshape(-1, 2).T
    full[rows, columns] = values
    return full


def summarise(
    runner: Runner,
    analysis: Analysis,
    axes: type[EffectAxes],
    baseline: np.ndarray,
    per_example: np.ndarray,
    *,
    effect: np.ndarray | None = None,
    stderr: np.ndarray | None = None,
    exact: np.ndarray | bool = True,
    examples: Sequence[int] | None = None,
    labels: Sequence[str] = (),
    settings: Mapping[str, object] | None = None,
    details: Mapping[str, object] | None = None,
    warnings: Sequence[str] = (),
) -> Scores:
    """An analysis's result, from its `(..., examples)` effects.

    Args:
        effect, stderr: in place of the mean of `per_example`, and of its standard error.
        examples: the indices of those on the last axis, if it does not have them all.
        settings: the analysis's own, which are added to the experiment's.
    """
    if effect is None:
        with np.errstate(invalid="ignore"):
            effect = per_example.mean(-1, dtype=np.float64)
    return Scores(
        analysis=analysis.name,
        layout=runner.layout,
        axes=axes.names,
        effect=effect,
        stderr=standard_error(per_example) if stderr is None else stderr,
        per_example=per_example,
        exact=np.broadcast_to(exact, per_example.shape[:-1]).copy(),
        baseline_per_example=baseline,
        examples=runner.examples if examples is None else tuple(runner.examples[index] for index in examples),
        labels=tuple(labels),
        settings={**runner.settings, **(settings or {}), "devices": runner.count_devices()},
        details={**(details or {}), "warnings": [*warnings, *runner.doubts(baseline)]},
    )
