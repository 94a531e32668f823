"""Draw a graph of edges in matplotlib. Importing this loads matplotlib."""

import textwrap
from functools import partial

from matplotlib.axes import Axes
from matplotlib.patches import PathPatch, Polygon, Rectangle
from matplotlib.path import Path

from .drawing import BLUE, LITERAL, MARK, RED, Panel
from .graph import EdgeGraph
from .graph_layout import FONT_SIZE, SMALL_FONT_SIZE, Box, Placement, key_to, place

_SHADE = "#e4e4e4"
_COLOUR_OF_SIGN = {-1: RED, 0: MARK, 1: BLUE}
# These are in inches.
_PLOT_WIDTH, _TALLEST, _KEY_HEIGHT = 6.8, 14, 1.2


def graph_panel(graph: EdgeGraph, ablating: str) -> Panel:
    """Make a panel that is as tall as the drawing needs. `ablating` is the word for what was done to each edge."""
    placement = place(graph)
    points_per_inch = max(placement.width / _PLOT_WIDTH, 72)  # A wide drawing shrinks to fit.
    height = min(placement.height / points_per_inch, _TALLEST)
    key = textwrap.fill(" ".join(key_to(graph, ablating)), 105)
    return Panel(partial(_draw, placement=placement, key=key), height + _KEY_HEIGHT)


def _draw(ax: Axes, placement: Placement, key: str) -> None:
    ax.set(xlim=(0, placement.width), ylim=(placement.height, 0), aspect="equal")
    ax.set_axis_off()
    ax.set_title(key, fontsize=8)
    # Text and lines are sized in points, so they must shrink as the drawing does to fit its axes.
    room = ax.get_window_extent()
    scale = 72 / ax.figure.dpi * min(room.width / placement.width, room.height / placement.height)

    for edge, curve, arrowhead, width in placement.edges:
        colour = _COLOUR_OF_SIGN[edge.sign]
        path = Path(curve, [Path.MOVETO, *[Path.CURVE4] * (len(curve) - 1)])
        ax.add_patch(PathPatch(path, fill=False, edgecolor=colour, linewidth=width * scale, alpha=0.8, gid=edge.name))
        ax.add_patch(Polygon(arrowhead, facecolor=colour, linewidth=0))
    for node in placement.nodes:
        for cell in node.cells:
            _draw_box(ax, cell, SMALL_FONT_SIZE * scale, _SHADE, node.is_loose)
        _draw_box(ax, node.label, FONT_SIZE * scale, "white", node.is_loose)


def _draw_box(ax: Axes, box: Box, font_size: float, fill: str, is_dashed: bool) -> None:
    corner, dashes = (box.left, box.top), "--" if is_dashed else "-"
    ax.add_patch(Rectangle(corner, box.width, box.height, fc=fill, ec=MARK, linewidth=0.6, linestyle=dashes))
    ax.text(*box.centre, box.text, ha="center", va="center", fontsize=font_size, color="black", **LITERAL)
