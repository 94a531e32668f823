"""`Scores`: effects, their uncertainty, and how they were obtained."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .._layout import Layout
from . import reading, table

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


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

    @property
    def heads(self) -> list[str]:
        """The heads that `circuit` kept, or that pruning removed."""
        return list(self._detail("heads", "circuit and least_important"))

    @property
    def faithfulness(self) -> Any:
        """`(kept - none) / (all - none)`: a number after `circuit`; one per set after `ablate`."""
        return self._detail("faithfulness", "circuit, and ablate with faithfulness=True,")

    def _detail(self, name: str, source: str) -> Any:
        if name not in self.details:
            raise AttributeError(f"this {self.analysis} result has no {name}: {source} give one")
        return self.details[name]

    def name(self, *index: int) -> str:
        """What `effect[index]` is about: `"9.6"`, `"9.6@-1"`, `"9.6+9.9"`, or a set's label."""
        if self.axes[0] == "layer":
            return self.layout.name(*index[:2]) + "".join(f"@{self.labels[i]}" for i in index[2:])
        return "+".join(dict.fromkeys(self.labels[i] for i in index))

    def entries(self) -> list[tuple[int, ...]]:
        """The index of every effect that was studied, each pair once."""
        studied = reading.studied(self)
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

    def plot(self) -> "Figure":
        """A new matplotlib figure: a heatmap, bars for `ablate`, or a curve for `circuit` and `prune`."""
        from .plots import plot

        return plot(self)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each effect that was studied, with the columns of `heads.csv`."""
        try:
            import pandas
        except ImportError:
            raise ImportError("to_pandas needs pandas: pip install pandas") from None
        return pandas.DataFrame(table.columns(self))

    def __repr__(self) -> str:
        return reading.summary(self)

    def _repr_png_(self) -> bytes:
        from .plots import png

        return png(self.plot(), dpi=100)
