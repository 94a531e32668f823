"""The figure of each analysis. Importing this loads matplotlib, but not pyplot."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from . import reading
from .analyses import analysis_of
from .axes import Grid, axes_of
from .data import ScoreData, colour_limit, margin, studied, within_noise
from .drawing import BLANK, COLOURS, LITERAL, MARK, drawable

_NOISE = "within noise (95% interval holds 0)"


class Plot(Figure):
    """A figure that a notebook displays although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        return png(self, dpi=100)


def png(figure: Figure, dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def plot(scores: ScoreData) -> Figure:
    figure = Plot(figsize=(7, 4.6), layout="constrained")
    draw_curve = analysis_of(scores).draw_curve
    if draw_curve is not None and "edge_effects" in scores.details:
        from .graph import draw_graph

        figure.set_size_inches(7, 11)
        above, below = figure.subplots(2, height_ratios=(5, 2))
        draw_graph(above, dict(zip(scores.details["heads"], scores.details["edge_effects"])))
        draw_curve(below, scores)
    elif draw_curve is not None and "curve" in scores.details:
        draw_curve(figure.subplots(), scores)
    elif axes_of(scores).as_bars:
        _bars(figure, scores)
    else:
        _heatmap(figure, scores)
    heading = f"{drawable(reading.title(scores))}\n{drawable(reading.subtitle(scores))}"
    figure.suptitle(heading, fontsize=10, **LITERAL)
    return figure


def _heatmap(figure: Figure, scores: ScoreData) -> None:
    panels, limit = axes_of(scores).grids(), colour_limit(scores)
    widths = [len(grid.columns) for grid in panels]
    height = max(len(grid.rows) for grid in panels)
    across, down = min(0.36, 13 / sum(widths)), min(0.36 if height <= 16 else 0.22, 11 / height)
    figure.set_size_inches(max(7, across * sum(widths) + 1.6 + 0.6 * len(panels)), max(4, down * height + 2.4))
    axes = figure.subplots(1, len(panels), squeeze=False, width_ratios=widths)[0]

    known, finite, noise = studied(scores), np.isfinite(scores.effect), within_noise(scores)
    legend: dict[str, Any] = {}
    for ax, grid in zip(axes, panels):
        values = np.ma.masked_invalid(scores.effect.flat[grid.cells])
        image = ax.imshow(values, COLOURS, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
        _label(ax, grid)
        if not known.flat[grid.cells].all():
            legend["absent or not studied"] = Patch(color=BLANK)
        if len(at := _cells(known & ~scores.exact, grid)):
            corners = np.array([(-0.5, -0.5), (-0.5, 0.5), (0.5, 0.5), (0.5, -0.5)])
            style: dict[str, Any] = {
                "facecolor": "none",
                "edgecolor": "#999999",
                "hatch": "///",
                "linewidth": 0,
            }
            ax.add_collection(PolyCollection(list(at[:, None] + corners), gid="estimated", **style))
            legend["estimated"] = Patch(**style)
        for name, mask, marker, points in (
            (_NOISE, noise, "o", 3),
            ("not finite", known & ~finite, "X", 8),
        ):
            if len(at := _cells(mask, grid)):
                style = {"marker": marker, "markersize": points, "color": MARK, "linestyle": ""}
                style |= {"markeredgecolor": "white", "markeredgewidth": 0.5}  # To show on a dark cell.
                ax.plot(*at.T, gid=name, scalex=False, scaley=False, **style)
                legend[name] = Line2D([], [], **style)
    bar = figure.colorbar(image, ax=list(axes), pad=0.02, aspect=30)
    bar.set_label(drawable(reading.quantity(scores)), fontsize=8, **LITERAL)
    bar.ax.tick_params(labelsize=8)
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False, fontsize=8)


def _cells(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """`(cells, 2)`: x and y where the mask is true."""
    return np.argwhere(mask.flat[grid.cells])[:, ::-1]


def _label(ax: Axes, grid: Grid) -> None:
    # Consecutive numbers can be thinned out; names cannot.
    def ticks(labels: Sequence[str]) -> tuple[range, list[str]]:
        step = 1 + (len(labels) - 1) // 32 if grid.numbered else 1
        return range(0, len(labels), step), [drawable(label) for label in labels[::step]]

    upright = max(map(len, grid.columns)) <= 3 or sum(len(label) + 2 for label in grid.columns) < 60
    ax.set_xticks(*ticks(grid.columns), fontsize=8, rotation=0 if upright else 90, **LITERAL)
    ax.set_yticks(*ticks(grid.rows), fontsize=8, **LITERAL)
    ax.set_title(drawable(grid.title), fontsize=9, **LITERAL)
    ax.set(xlabel=grid.column_axis, ylabel=grid.row_axis, facecolor=BLANK)
    ax.grid(False)


def _bars(figure: Figure, scores: ScoreData) -> None:
    [grid] = axes_of(scores).grids()
    sets = grid.cells[:, 0]
    figure.set_size_inches(7, 2.2 + 0.28 * len(sets))
    ax = figure.subplots()
    margins, noise = margin(scores), within_noise(scores)
    for y, i in enumerate(sets):
        effect = scores.effect[i]
        if not np.isfinite(effect):
            ax.text(0, y, f" {effect}", va="center")
            continue
        colour = colormaps[COLOURS](0.2 if effect < 0 else 0.8)
        fill = "none" if noise[i] else colour
        ax.barh(y, effect, 0.6, facecolor=fill, edgecolor=colour, hatch=None if scores.exact[i] else "///")
        if np.isfinite(margins[i]):
            ax.errorbar(effect, y, xerr=margins[i], color=MARK, capsize=3, linewidth=1)
    ax.use_sticky_edges = False
    ax.axvline(0, color=MARK, linewidth=0.8)
    ax.set_yticks(range(len(sets)), [drawable(label) for label in grid.rows], fontsize=9, **LITERAL)
    ax.set_ylim(len(sets) - 0.4, -0.6)
    ax.set_title(grid.title, fontsize=9)
    ax.set_xlabel(f"{drawable(reading.quantity(scores))}\nwhiskers: 95% interval; hollow: within noise", **LITERAL)
