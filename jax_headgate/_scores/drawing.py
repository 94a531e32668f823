"""What all figures share. Importing this does not load matplotlib, so an analysis can draw its own curve with it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = "RdBu"
BLANK, MARK, RED, BLUE = "#cfcfcf", "#444444", "#b2182b", "#2166ac"
FADED = 0.35
"""How much of its colour is left to an effect that is not significant, or is an estimate."""
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Options for any text that may be a user's, which must never be read as mathematics."""


def drawable(text: str) -> str:
    """Line breaks, and characters that the font would draw as empty boxes, as their escapes."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return "".join(c if c.isprintable() and font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in text)


def legend_below(ax: "Axes", handles: Sequence[Any], labels: Sequence[str]) -> None:
    """A legend in one column under the axis's own label, however large the axes are."""
    from matplotlib.transforms import offset_copy

    under = offset_copy(ax.transAxes, ax.figure.figure, y=-34, units="points")
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": under}
    ax.legend(handles, labels, frameon=False, fontsize=8, borderaxespad=0, **place)


def beside_random(
    ax: "Axes", x: Sequence[float], y: Sequence[float], random: Sequence[Sequence[float]], name: str, what: str
) -> None:
    """A curve called `name`, and the band of the `random` curves, which are called "random `what`"."""
    ax.plot(x, np.array(y, float), "o-", color=BLUE, markersize=4, label=name, gid="found")
    if len(random):
        draws = np.array(random, float)
        label = f"random {what} (mean and range of {len(draws)})"
        ax.plot(x, draws.mean(0), "--", color="#777777", label=label, gid="random")
        ax.fill_between(x, draws.min(0), draws.max(0), color="#777777", alpha=0.2, linewidth=0)


def whole_model(ax: "Axes", value: float) -> None:
    ax.axhline(value, color=MARK, linewidth=0.8, linestyle=":", label="the whole model")
