"""What all figures share. Importing this does not load matplotlib, so any analysis may import it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = "RdBu"
BLANK, MARK, RED, BLUE = "#cfcfcf", "#444444", "#b2182b", "#2166ac"
FADED = 0.35
"""How much of its colour is left to an effect that is not significant, or is an estimate."""
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Options for any text that may be a user's, which must never be read as mathematics."""


class Panel(NamedTuple):
    """One set of axes in a plot. Panels stand one above another."""

    draw: Callable[["Axes"], object]
    height: float
    """The height in inches."""


def drawable(text: str) -> str:
    """Write line breaks, and characters that the font would draw as empty boxes, as their escapes."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return "".join(c if c.isprintable() and font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in text)


def legend_below(ax: "Axes", handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Put a legend in one column under the axis's own label, however large the axes are."""
    from matplotlib.transforms import offset_copy

    under = offset_copy(ax.transAxes, ax.figure.figure, y=-34, units="points")
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": under}
    for text in ax.legend(handles, labels, frameon=False, fontsize=8, borderaxespad=0, **place).get_texts():
        text.set(**LITERAL)
