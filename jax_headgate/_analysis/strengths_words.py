"""What is said and drawn of sets that were ablated or steered at several strengths."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .._scores import Panel, ScoreData, register
from .._scores.columns import Columns
from .._scores.data import clip, margin, size
from .._scores.drawing import BLUE, LITERAL, MARK, drawable
from .ablate_words import Ablate, random_effects

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GREY = "#777777"


class Strengths(Ablate):
    """The effects are those of the first set at each strength, then those of the second, and so on."""

    name = "strengths"
    title = "Effect of sets of {unit}s by strength"
    own_order = "In the order of the strengths"
    picture_name = "curve.png"
    has_colours = False
    format_version = 3
    needed_details = ("curves", "strengths")

    def direction(self, scores: ScoreData) -> list[str]:
        scale = "A strength of 0 changes nothing, 1 makes the whole change, 2 goes twice as far, and -1 the other way."
        return [scale, *super().direction(scores)]

    def first_chosen(self, scores: ScoreData) -> int:
        return int(size(scores).argmax())

    def reasons_for_zeros(self, scores: ScoreData) -> list[str]:
        at_zero = ["the strength is 0"] if 0 in scores.details["strengths"] else []
        return [*at_zero, *super().reasons_for_zeros(scores)]

    def csv_columns(self, scores: ScoreData) -> Columns:
        strengths = scores.details["strengths"] * len(scores.details["curves"])
        return {"strength": strengths, **super().csv_columns(scores)}

    def panels(self, scores: ScoreData, vmax: float | None) -> list[Panel]:
        return [Panel(partial(self._draw, scores=scores, vmax=vmax), 4.6)]

    def _draw(self, ax: "Axes", scores: ScoreData, vmax: float | None) -> None:
        """Draw each set's effect with its 95% interval, and in dashes the mean and range of any controls."""
        names, strengths = scores.details["curves"], np.array(scores.details["strengths"])
        order = np.argsort(strengths, kind="stable")
        random, margins, lines, labels = random_effects(scores), margin(scores), [], []
        ax.axhline(0, color=MARK, linewidth=0.8, linestyle=":")
        for index, name in enumerate(names):
            rows, x = index * len(strengths) + order, strengths[order]
            colour, colour_of_random = (BLUE, _GREY) if len(names) == 1 else (f"C{index}", f"C{index}")
            lines += ax.plot(x, scores.effect[rows], "o-", color=colour, markersize=4, gid="found")
            labels.append(drawable(clip(name, 48)))
            ax.vlines(x, scores.effect[rows] - margins[rows], scores.effect[rows] + margins[rows], color=colour)
            if len(random):
                draws = random[:, rows]
                lines += ax.plot(x, draws.mean(0), "--", color=colour_of_random, gid="random")
                labels.append(f"random directions (mean and range of {len(draws)})")
                ax.fill_between(x, draws.min(0), draws.max(0), color=colour_of_random, alpha=0.2, linewidth=0)

        if vmax is not None:
            ax.set_ylim(-vmax, vmax)
        ax.set_xlabel("strength")
        ax.set_ylabel(drawable(self.scale_label(scores)), **LITERAL)
        # The names are the user's own, so they are not to be read as mathematics.
        for text in ax.legend(lines, labels, frameon=False, fontsize=8).get_texts():
            text.set(**LITERAL)


STRENGTHS = register(Strengths())
