"""Effects as a heatmap, in matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .analysis import analysis_of
from .axes import Grid, axes_of
from .data import ScoreData, colour_limit, studied
from .drawing import BLANK, COLOURS, FADED, LITERAL, MARK, RED, drawable, legend_below
from .significance import FALSE_DISCOVERY_RATE

_NOISE = "within noise (95% interval holds 0)"
_FADED = f"faded: not significant (corrected p > {FALSE_DISCOVERY_RATE})"
_CORNERS = np.array([(-0.5, -0.5), (-0.5, 0.5), (0.5, 0.5), (0.5, -0.5)])


def heatmap_size(grids: Sequence[Grid]) -> tuple[float, float]:
    """Return the width and the height of a figure for these grids, in inches."""
    width, height = sum(len(grid.columns) for grid in grids), max(len(grid.rows) for grid in grids)
    tallest_cell = 0.36 if height <= 16 else 0.22
    across, down = min(0.36, 13 / width), min(tallest_cell, 11 / height)
    return max(7, across * width + 1.6 + 0.6 * len(grids)), max(4, down * height + 2.4)


def draw_heatmap(
    axes: Sequence[Axes], scores: ScoreData, vmax: float | None, beside: Axes | None, whole_figure: bool
) -> None:
    """Draw a grid in each of `axes`. The colour bar goes `beside` the axes that hold them, if there are such."""
    analysis, figure = analysis_of(scores), axes[0].figure
    limit = vmax or colour_limit(scores.effect)
    colours, lowest = COLOURS, -limit
    if analysis.is_fraction:
        colours, lowest, limit = "Blues", 0, vmax or 1
    legend: dict[str, Any] = {}
    for ax, grid in zip(axes, axes_of(scores).grids()):
        values = np.ma.masked_invalid(scores.effect.flat[grid.cells])
        image = ax.imshow(values, colours, vmin=lowest, vmax=limit, aspect="auto", interpolation="nearest")
        _label(ax, grid)
        legend |= _mark(ax, grid, scores)

    extend = "neither"
    if colour_limit(scores.effect) > limit:
        extend = "max" if analysis.is_fraction else "both"
    bar = figure.colorbar(image, ax=beside or list(axes), pad=0.02, aspect=30, extend=extend)
    bar.set_label(drawable(analysis.scale_label(scores)), fontsize=8, **LITERAL)
    bar.ax.tick_params(labelsize=8)
    if legend and whole_figure:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    elif legend:
        legend_below(beside or axes[0], list(legend.values()), list(legend))


def _mark(ax: Axes, grid: Grid, scores: ScoreData) -> dict[str, Any]:
    """Draw what is known of each cell besides its effect. Return the legend's entries for those marks."""
    known, legend = studied(scores), dict[str, Any]()
    if not known.flat[grid.cells].all():
        legend[analysis_of(scores).absent] = Patch(color=BLANK)
    estimated, weak = known & ~scores.exact, analysis_of(scores).q_values(scores) > FALSE_DISCOVERY_RATE
    if len(at := _cells(weak | estimated, grid)):
        veil: dict[str, Any] = {"facecolor": "white", "alpha": 1 - FADED, "linewidth": 0}
        ax.add_collection(PolyCollection(list(at[:, None] + _CORNERS), gid="faded", **veil))
    if weak.flat[grid.cells].any():
        legend[_FADED] = Patch(facecolor=RED, alpha=FADED)
    if len(at := _cells(estimated, grid)):
        style: dict[str, Any] = {"facecolor": "none", "edgecolor": "#999999", "hatch": "///", "linewidth": 0}
        ax.add_collection(PolyCollection(list(at[:, None] + _CORNERS), gid="estimated", **style))
        legend["estimated"] = Patch(**style)
    broken = known & ~np.isfinite(scores.effect)
    for name, mask, marker, points in (
        (_NOISE, analysis_of(scores).within_noise(scores), "o", 3),
        ("not finite", broken, "X", 8),
    ):
        if len(at := _cells(mask, grid)):
            style = {"marker": marker, "markersize": points, "color": MARK, "linestyle": ""}
            style |= {"markeredgecolor": "white", "markeredgewidth": 0.5}  # This shows on a dark cell.
            ax.plot(*at.T, gid=name, scalex=False, scaley=False, **style)
            legend[name] = Line2D([], [], **style)
    return legend


def _cells(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the x and y of each cell where the mask is true, as `(cells, 2)`."""
    return np.argwhere(mask.flat[grid.cells])[:, ::-1]


def _label(ax: Axes, grid: Grid) -> None:
    # Consecutive numbers can be thinned out; names cannot.
    def ticks(labels: Sequence[str]) -> tuple[range, list[str]]:
        step = 1 + (len(labels) - 1) // 32 if grid.numbered else 1
        return range(0, len(labels), step), [drawable(label) for label in labels[::step]]

    upright = max(map(len, grid.columns)) <= 3 or sum(len(label) + 2 for label in grid.columns) < 60
    ax.set_xticks(*ticks(grid.columns), fontsize=8, rotation=0 if upright else 90, **LITERAL)
    ax.set_yticks(*ticks(grid.rows), fontsize=8, **LITERAL)
    if grid.title:
        ax.set_title(drawable(grid.title), fontsize=9, **LITERAL)
    ax.set(xlabel=grid.column_axis, ylabel=grid.row_axis, facecolor=BLANK)
    ax.grid(False)
