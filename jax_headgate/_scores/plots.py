"""The figure of each analysis. Importing this loads matplotlib, but not pyplot."""

import io
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .analysis import analysis_of
from .axes import axes_of
from .data import ScoreData, margin
from .drawing import COLOURS, FADED, LITERAL, MARK, Panel, drawable
from .graph_plot import graph_panel
from .heatmap import draw_heatmap, heatmap_size
from .intervention import intervention_of
from .over_images import effects_over_images
from .significance import FALSE_DISCOVERY_RATE


class Plot(Figure):
    """A figure that a notebook displays although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        return png(self, dpi=100)


def png(figure: Figure, dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def plot(scores: ScoreData, ax: Axes | Sequence[Axes] | None = None, vmax: float | None = None) -> Figure:
    if vmax is not None and not 0 < vmax < np.inf:
        raise ValueError(f"vmax must be a positive number, not {vmax}")
    over_images = [overlays.panel() for overlays in effects_over_images(scores, vmax)]
    if panels := over_images or [*_circuit_panels(scores), *panels_of(scores, vmax)]:
        return _plot_panels(scores, panels, ax)
    return _plot_heatmap(scores, ax, vmax)


def panels_of(scores: ScoreData, vmax: float | None = None) -> list[Panel]:
    """List the panels of a result's plot. A heatmap has none."""
    axes = axes_of(scores)
    panels = analysis_of(scores).panels(scores, vmax)
    if panels or not axes.as_bars:
        return panels
    [grid] = axes.grids()
    return [Panel(partial(_bars, scores=scores, vmax=vmax), 2.2 + 0.28 * len(grid.rows))]


def _circuit_panels(scores: ScoreData) -> list[Panel]:
    """Draw a circuit of edges as a graph, which goes above its curve. A sweep's graph is only in its report."""
    graph = analysis_of(scores).graph(scores)
    if graph is None or not graph.is_circuit:
        return []
    return [graph_panel(graph, intervention_of(scores).verb.gerund)]


def _plot_panels(scores: ScoreData, panels: list[Panel], given: Axes | Sequence[Axes] | None) -> Figure:
    heights = [panel.height for panel in panels]
    if given is None:
        figure = _titled_figure(scores, (7, sum(heights)))
        axes = list(figure.subplots(len(panels), 1, height_ratios=heights, squeeze=False).flat)
    else:
        figure, axes = _users_axes(given, heights, stacked=True)
    for panel, ax in zip(panels, axes):
        panel.draw(ax)
    return figure


def _plot_heatmap(scores: ScoreData, given: Axes | Sequence[Axes] | None, vmax: float | None) -> Figure:
    grids = axes_of(scores).grids()
    widths = [len(grid.columns) for grid in grids]
    if given is None:
        figure = _titled_figure(scores, heatmap_size(grids))
        axes = list(figure.subplots(1, len(grids), width_ratios=widths, squeeze=False).flat)
    else:
        figure, axes = _users_axes(given, widths, stacked=False)
    draw_heatmap(axes, scores, vmax, beside=given if isinstance(given, Axes) else None, whole_figure=given is None)
    return figure


def _titled_figure(scores: ScoreData, size: tuple[float, float]) -> Figure:
    analysis, figure = analysis_of(scores), Plot(figsize=size, layout="constrained")
    heading = f"{drawable(analysis.heading(scores))}\n{drawable(analysis.subtitle(scores))}"
    figure.suptitle(heading, fontsize=10, **LITERAL)
    return figure


def _users_axes(given: Axes | Sequence[Axes], shares: Sequence[float], stacked: bool) -> tuple[Figure, list[Axes]]:
    """Return axes for each panel. If the user gave only one, it is divided in proportion to `shares`."""
    axes = list(np.ravel(np.array(given, object)))
    if len(axes) not in (1, len(shares)) or not all(isinstance(ax, Axes) for ax in axes):
        raise ValueError(f"ax must be matplotlib axes, or a list with one for each of this plot's {len(shares)} panels")
    whole = axes[0]
    if len(axes) < len(shares):
        whole.set_axis_off()
        gap = 0.1
        sizes = np.array(shares) / sum(shares) * max(1 - gap * (len(shares) - 1), 0.4)
        starts = np.cumsum(sizes) - sizes + np.linspace(0, 1 - sizes.sum(), len(shares))
        boxes = [(0, 1 - at - size, 1, size) if stacked else (at, 0, size, 1) for at, size in zip(starts, sizes)]
        axes = list(map(whole.inset_axes, boxes))
    # Axes may belong to a part of a figure.
    return cast(Figure, whole.figure.figure), axes


def _bars(ax: Axes, scores: ScoreData, vmax: float | None) -> None:
    [grid] = axes_of(scores).grids()
    sets = grid.cells[:, 0]
    analysis = analysis_of(scores)
    margins, noise = margin(scores), analysis.within_noise(scores)
    weak = (analysis.q_values(scores) > FALSE_DISCOVERY_RATE) | ~scores.exact
    for y, i in enumerate(sets):
        effect = scores.effect[i]
        if not np.isfinite(effect):
            ax.text(0, y, f" {effect}", va="center")
            continue
        colour = colormaps[COLOURS](0.2 if effect < 0 else 0.8)
        opacity = FADED if weak[i] else 1
        fill = "none" if noise[i] else (colour, opacity)
        # Some PDF readers drop hatching, so an estimate has a dashed outline.
        ax.barh(y, effect, 0.6, facecolor=fill, edgecolor=colour, linestyle="-" if scores.exact[i] else "--")
        if np.isfinite(margins[i]):
            ax.errorbar(effect, y, xerr=margins[i], color=MARK, capsize=3, linewidth=1)
    ax.use_sticky_edges = False
    ax.locator_params("x", nbins=5)  # More ticks would run together on a phone.
    ax.axvline(0, color=MARK, linewidth=0.8)
    ax.set_yticks(range(len(sets)), [drawable(label) for label in grid.rows], fontsize=9, **LITERAL)
    ax.set_ylim(len(sets) - 0.4, -0.6)
    if vmax is not None:
        ax.set_xlim(-vmax, vmax)
    ax.set_title(grid.title, fontsize=9)
    keys = {
        "whiskers: 95% interval": np.isfinite(margins[sets]),
        "hollow: within noise": noise[sets],
        "faded: not significant": (weak & scores.exact & ~noise)[sets],
        "dashed: estimated": ~scores.exact[sets],
    }
    key = "; ".join(words for words, applies in keys.items() if applies.any())
    ax.set_xlabel(f"{drawable(analysis.scale_label(scores))}\n{key}", **LITERAL)
