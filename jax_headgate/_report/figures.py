"""The plots of a report as inline SVG, whose text stays sharp and takes the page's colours."""

import io
import re
import textwrap
from typing import NamedTuple

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from .._scores import Panel, Scores
from .._scores.drawing import legend_below
from .._scores.plots import panels_of

# The width is in inches, and the font in points. At these sizes, the smallest text is 10 pixels high on a phone.
_WIDTH, _SMALLEST_FONT = 4.3, 9
_LABEL_LENGTH, _TICK_LENGTH = 32, 18


class Svg(NamedTuple):
    view_box: str
    body: Markup
    """The elements inside the `svg` element. Matplotlib has escaped their text."""


def figures(scores: Scores) -> list[Svg]:
    """Draw each panel of a result. A heatmap and a graph have none, since the page draws those itself."""
    return [_as_svg(panel, str(number)) for number, panel in enumerate(panels_of(scores))]


def _as_svg(panel: Panel, salt: str) -> Svg:
    figure = Figure(figsize=(_WIDTH, max(0.75 * panel.height, panel.height - 1.8)), layout="constrained")
    ax = figure.subplots()
    panel.draw(ax)
    _narrow(figure, ax)
    for artist in figure.findobj():
        artist.set_gid(None)  # It would become an id, which the page may have too.
    for text in figure.findobj(Text):
        text.set_fontsize(max(float(text.get_fontsize()), _SMALLEST_FONT))

    buffer = io.StringIO()
    # The salt makes the ids the same each time, and different in each of a page's figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": salt}):
        figure.savefig(buffer, format="svg", transparent=True, dpi=200)
    opening, _, body = buffer.getvalue().partition("</metadata>")
    view_box = re.findall(r'viewBox="([^"]*)"', opening)[0]
    return Svg(view_box, Markup(body.rstrip().removesuffix("</svg>")))


def _narrow(figure: Figure, ax: Axes) -> None:
    """Wrap long labels, and move the legend to where it hides nothing."""

    def wrapped(text: str, length: int) -> str:
        return "\n".join(textwrap.fill(line, length) for line in text.replace("; ", "\n").splitlines())

    for label in (ax.xaxis.label, ax.yaxis.label, ax.title):
        label.set(text=wrapped(label.get_text(), _LABEL_LENGTH), fontsize=_SMALLEST_FONT)
    ticks = [tick.get_text() for tick in ax.get_yticklabels()]
    if ax.yaxis_inverted():
        lines = [wrapped(tick, _TICK_LENGTH) for tick in ticks]
        ax.set_yticklabels(lines, parse_math=False, usetex=False)
        figure.set_figheight(figure.get_figheight() + 0.12 * len(lines) * max(line.count("\n") for line in lines))
    if (legend := ax.get_legend()) is not None:
        labels = [text.get_text() for text in legend.get_texts()]
        legend_below(ax, legend.legend_handles, labels)
        figure.set_figheight(figure.get_figheight() + 0.2 * len(labels))
