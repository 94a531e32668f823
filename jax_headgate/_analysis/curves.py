"""What the analyses share whose result is a curve: the metric under larger and larger sets of their own choosing."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .._scores import Analysis, Panel, ScoreData
from .._scores.drawing import BLUE, MARK
from .._scores.intervention import intervention_of
from .._scores.reading import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class CurveAnalysis(Analysis):
    """Each effect is one point of `details["curve"]`, and `details["heads"]` is the set that was settled on."""

    own_order = "In the order of the curve"
    picture_name = "curve.png"
    has_colours = False

    def draw_curve(self, ax: "Axes", scores: ScoreData) -> None:
        raise NotImplementedError

    def panels(self, scores: ScoreData, vmax: float | None) -> list[Panel]:
        if vmax is not None:
            raise ValueError("a curve has no scale of effects for vmax to set: use set_ylim on its axes")
        return [Panel(partial(self.draw_curve, scores=scores), 4.6)]

    def has_shares(self, scores: ScoreData) -> bool:
        return False

    def first_chosen(self, scores: ScoreData) -> int:
        return len(scores.effect) - 1

    def reasons_for_zeros(self, scores: ScoreData) -> list[str]:
        # One end of a curve is the whole model, whose effect is zero by definition.
        return []

    def check_comparable(self, scores: ScoreData) -> None:
        raise ValueError(f"a {self.name} run's effects are of sets of its own choosing: compare sweeps instead")


def how_examples_were_split(scores: ScoreData, subject: str) -> str:
    """Say what "fitted" and "held-out" mean. `subject` is what was chosen, with its verb: "The circuit was"."""
    # A stored run may have only its folds, or no record of the fitted examples at all.
    n_fitted = scores.details.get("n_fitted") or sum(map(len, scores.details.get("folds", ())))
    fitted = counted(n_fitted, "example") if n_fitted else "some examples"
    n_held_out = scores.per_example.shape[-1]
    are, were = "is" if n_fitted == 1 else "are", "was" if n_held_out == 1 else "were"
    return (
        f"{subject} chosen on {fitted}, which {are} called fitted, and then tested on {counted(n_held_out, 'other')}, "
        f"which {were} held out of that choice."
    )


def beside_random(
    ax: "Axes", x: Sequence[float], y: Sequence[float], random: Sequence[Sequence[float]], name: str, what: str
) -> None:
    """Draw a curve called `name`, and the band of the `random` curves, which are called "random `what`"."""
    ax.plot(x, np.array(y, float), "o-", color=BLUE, markersize=4, label=name, gid="found")
    if len(random):
        draws = np.array(random, float)
        label = f"random {what} (mean and range of {len(draws)})"
        ax.plot(x, draws.mean(0), "--", color="#777777", label=label, gid="random")
        ax.fill_between(x, draws.min(0), draws.max(0), color="#777777", alpha=0.2, linewidth=0)


def whole_model(ax: "Axes", scores: ScoreData, value: float) -> None:
    """Draw a level line at the value that the model has with nothing changed."""
    label = "nothing restored" if intervention_of(scores).restores else "the whole model"
    ax.axhline(value, color=MARK, linewidth=0.8, linestyle=":", label=label)
