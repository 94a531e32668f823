"""The plots of a report as inline SVG, whose text stays sharp and takes the page's colours."""

import io
import re
import textwrap
from html import escape

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from .._scores import Scores, reading
from .._scores.drawing import legend_below
from .._scores.graph_json import has_graph
from .._scores.plots import Panel, graph_panel, panels_of

# In inches and points. At this width, the smallest text is still 10 pixels high on a phone.
_WIDTH, _GRAPH_WIDTH, _SMALLEST_FONT = 4.3, 6.2, 9
_LABEL_LENGTH, _TICK_LENGTH, _MOST_EDGES = 32, 18, 30


def figures(scores: Scores) -> str:
    """Those that are no heatmap, which the page draws as a table."""
    panels = panels_of(scores)
    if has_graph(scores) and "edge_effects" not in scores.details:
        exact = np.flatnonzero(scores.exact & (scores.effect != 0))
        if effects := {scores.labels[i]: float(scores.effect[i]) for i in exact}:
            panels = [graph_panel(effects, _MOST_EDGES), *panels]
    title = reading.title(scores)
    return "".join(_figure(panel, title, str(number)) for number, panel in enumerate(panels))


def _figure(panel: Panel, title: str, salt: str) -> str:
    height = panel.height if panel.is_graph else max(0.75 * panel.height, panel.height - 1.8)
    figure = Figure(figsize=(_GRAPH_WIDTH if panel.is_graph else _WIDTH, height), layout="constrained")
    ax = figure.subplots()
    panel.draw(ax)
    if not panel.is_graph:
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
    box = re.findall(r'viewBox="[^"]*"', opening)[0]
    label = escape(f"{'Graph' if panel.is_graph else 'Plot'}: {title}. The table has its numbers.")
    kind = 'class="graph scroll" tabindex="0"' if panel.is_graph else 'class="plot"'
    return f'<figure {kind}><svg role="img" aria-label="{label}" {box}>{body}</figure>'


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
    if ax.get_legend() is not None:
        handles, labels = ax.get_legend_handles_labels()
        legend_below(ax, handles, labels)
        figure.set_figheight(figure.get_figheight() + 0.2 * len(labels))
