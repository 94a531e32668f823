"""From per-example effects to `Scores`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._engine import Experiment
from .._scores import Scores

HEAD_AXES = ("layer", "head")


def standard_error(values: np.ndarray) -> np.ndarray:
    """Of the mean over the last axis; NaN for a single value."""
    count = values.shape[-1]
    if count < 2:
        return np.full(values.shape[:-1], np.nan)
    with np.errstate(invalid="ignore"):
        return values.std(-1, ddof=1, dtype=np.float64) / np.sqrt(count)


def head_map(experiment: Experiment, heads: Any, values: np.ndarray) -> np.ndarray:
    """Spread one entry for each of `heads`, as `(row, head)`, over the layout; NaN elsewhere."""
    full = np.full((*experiment.layout.shape, *values.shape[1:]), np.nan, values.dtype)
    full[tuple(np.reshape(heads, (-1, 2)).T)] = values
    return full


def scores(
    experiment: Experiment,
    analysis: str,
    axes: tuple[str, ...],
    baseline: np.ndarray,
    per_example: np.ndarray,
    *,
    exact: Any = True,
    examples: Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    **fields: Any,
) -> Scores:
    """`fields` are the other fields of `Scores`, and may replace `effect` and `stderr`."""
    with np.errstate(invalid="ignore"):
        fields.setdefault("effect", per_example.mean(-1, dtype=np.float64))
    fields.setdefault("stderr", standard_error(per_example))
    labels = experiment.examples
    return Scores(
        analysis=analysis,
        layout=experiment.layout,
        axes=axes,
        per_example=per_example,
        exact=np.broadcast_to(exact, per_example.shape[:-1]).copy(),
        baseline_per_example=baseline,
        examples=labels if examples is None else tuple(labels[index] for index in examples),
        settings={
            **experiment._source.settings,
            **(settings or {}),
            "devices": experiment._runtime.take_device_count(),
        },
        **fields,
    )
