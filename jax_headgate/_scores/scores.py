"""`Scores`: effects, their uncertainty, and how they were obtained."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._layout import Layout


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scores:
    """What an analysis found. An effect is always ablated minus baseline.

    | `analysis` | `axes` of `effect` |
    |---|---|
    | `sweep`, `rank`, `shapley` | `layer`, `head`; NaN where the layout has no head or none was studied |
    | `positions` | `layer`, `head`, `position`; `labels` names the positions |
    | `pairs` | `first`, `second`; `labels` names the heads; single effects on the diagonal |
    | `ablate`, `circuit`, `prune` | `set`; `labels` names the gate configurations |
    """

    analysis: str
    layout: Layout
    axes: tuple[str, ...]
    effect: np.ndarray
    """The mean over examples."""
    stderr: np.ndarray
    """Its standard error over examples (n - 1); NaN for one example. Shapley values add sampling error."""
    per_example: np.ndarray
    """`(*effect.shape, examples)`."""
    exact: np.ndarray
    """False where `effect` is an estimate."""
    baseline_per_example: np.ndarray
    examples: tuple[str, ...]
    """A label for each example: its prompt, if it has one."""
    labels: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """How the experiment and the analysis were set up, as JSON values."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Findings particular to the analysis, as JSON values."""

    @property
    def baseline(self) -> float:
        """The mean metric with nothing changed."""
        return float(self.baseline_per_example.mean(dtype=np.float64))

    def name(self, *index: int) -> str:
        """What `effect[index]` is about: `"9.6"`, `"9.6@-1"`, `"9.6+9.9"`, or a set's label."""
        if self.axes[0] == "layer":
            return self.layout.name(*index[:2]) + "".join(f"@{self.labels[i]}" for i in index[2:])
        return "+".join(dict.fromkeys(self.labels[i] for i in index))

    def entries(self) -> list[tuple[int, ...]]:
        """The index of every effect that was studied, each pair once."""
        studied = self.exact | ~np.isnan(self.effect)
        if self.axes[0] == "first":
            studied = np.triu(studied)
        return [tuple(index) for index in np.argwhere(studied).tolist()]

    def top(self, k: int = 10) -> list[tuple[str, float]]:
        """The `k` largest effects by size, as `(name, effect)`. After `rank`, exact effects only."""
        if k < 0:
            raise ValueError(f"k must not be negative: {k}")
        entries = [i for i in self.entries() if self.exact[i] or self.analysis != "rank"]
        entries.sort(key=lambda i: -np.nan_to_num(abs(self.effect[i]), nan=np.inf))
        return [(self.name(*i), float(self.effect[i])) for i in entries[:k]]
