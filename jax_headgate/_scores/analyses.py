"""What plots, tables and pages say of each analysis. A stored run has only its name, by which this is found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .data import ScoreData

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Analysis:
    name: str
    """`Scores.analysis`."""
    title: str
    meaning: str = "An effect is the metric after ablation, minus the baseline, averaged over the examples."
    ablated: str = "In each trial, one head"
    """What was replaced. A report goes on with "was replaced by", and says by what."""
    conclude: Callable[[ScoreData], str] | None = None
    """The finding, as a sentence, if that is not which effects are largest."""
    quantity: str | None = None
    """What `effect` holds, if that is not a change in the metric."""
    format_version: int = 1
    """The earliest that can store it."""
    may_estimate: bool = False
    """Its table always says which effects are exact."""
    top_is_exact: bool = False
    """`Scores.top` leaves its estimates out."""
    heads_are: str | None = None
    """What became of `details["heads"]`, such as "kept"."""
    draw_curve: Callable[["Axes", ScoreData], None] | None = None
    """Draws `details["curve"]`, in place of the usual plot."""
    draw_scatter: Callable[["Axes", ScoreData, float | None], None] | None = None
    """Draws the plot, within a limit if one is given. The report has the effects too."""
    effects_in_run_json: bool = False
    """It has so few that `run.json` repeats them."""


_ANALYSES: dict[str, Analysis] = {}


def register(analysis: Analysis) -> Analysis:
    _ANALYSES[analysis.name] = analysis
    return analysis


def analysis_of(scores: ScoreData) -> Analysis:
    """Users may make `Scores` under names of their own."""
    return _ANALYSES.get(scores.analysis) or Analysis(scores.analysis, title=scores.analysis)


def has_curve(scores: ScoreData) -> bool:
    return analysis_of(scores).draw_curve is not None and "curve" in scores.details
