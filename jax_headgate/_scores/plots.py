"""The figure of each analysis. Importing this loads matplotlib, but not pyplot."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import reading
from .analyses import analysis_of
from .axes import axes_of
from .data import ScoreData, margin, within_noise
from .drawing import COLOURS, FADED, LITERAL, MARK, drawable
from .heatmap import draw_heatmap, heatmap_size
from .significance import insignificant


class Plot(Figure):
    """A figure that a notebook displays although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        return png(self, dpi=100)


class Panel(NamedTuple):
    draw: Callable[[Axes], None]
    height: float
    """In inches."""
    is_graph: bool = False


def png(figure: Figure, dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def plot(scores: ScoreData, ax: Axes | Sequence[Axes] | None = None, vmax: float | None = None) -> Figure:
    if vmax is not None and not 0 < vmax < np.inf:
        raise ValueError(f"vmax must be a positive number, not {vmax}")
    panels, grids = panels_of(scores, vmax), axes_of(scores).grids()
    # Panels stand one above another, and a heatmap's grids side by side.
    shares = [panel.height for panel in panels] or [len(grid.columns) for grid in grids]
    if ax is not None:
        figure, axes = _users_axes(ax, shares, stacked=bool(panels))
    else:
        figure = Plot(figsize=(7, sum(shares)) if panels else heatmap_size(grids), layout="constrained")
        if panels:
            places = figure.add_gridspec(len(shares), 1, height_ratios=shares)
        else:
            places = figure.add_gridspec(1, len(shares), width_ratios=shares)
        axes = [figure.add_subplot(places[index]) for index in range(len(shares))]
        heading = f"{drawable(reading.title(scores))}\n{drawable(reading.subtitle(scores))}"
        figure.suptitle(heading, fontsize=10, **LITERAL)

    for panel, own in zip(panels, axes):
        panel.draw(own)
    if not panels:
        draw_heatmap(axes, scores, vmax, beside=ax if isinstance(ax, Axes) else None, whole_figure=ax is None)
    return figure


def panels_of(scores: ScoreData, vmax: float | None = None) -> list[Panel]:
    """What a result's plot consists of. A heatmap has none."""
    analysis, details = analysis_of(scores), scores.details
    if analysis.draw_curve is not None and "curve" in details:
        if vmax is not None:
            raise ValueError("a curve has no scale of effects for vmax to set: use set_ylim on its axes")
        graph = [graph_panel(dict(zip(details["heads"], details["edge_effects"])))] if "edge_effects" in details else []
        draw_curve = analysis.draw_curve
        return [*graph, Panel(lambda ax: draw_curve(ax, scores), 3.4 if graph else 4.6)]
    if (draw_scatter := analysis.draw_scatter) is not None:
        return [Panel(lambda ax: draw_scatter(ax, scores, vmax), 5.6)]
    return [bars_panel(scores, vmax)] if axes_of(scores).as_bars else []


def graph_panel(effects: dict[str, float], most: int = 60) -> Panel:
    """More edges than `most` would hide each other."""
    from .graph import draw_graph

    return Panel(partial(draw_graph, effects=effects, most=most), 7.6, is_graph=True)


def bars_panel(scores: ScoreData, vmax: float | None = None) -> Panel:
    [grid] = axes_of(scores).grids()
    return Panel(partial(_bars, scores=scores, vmax=vmax), 2.2 + 0.28 * len(grid.rows))


def _users_axes(given: Axes | Sequence[Axes], shares: Sequence[float], stacked: bool) -> tuple[Figure, list[Axes]]:
    """One for each panel: those that were given, or parts of the only one."""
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
    margins, noise, weak = margin(scores), within_noise(scores), insignificant(scores) | ~scores.exact
    for y, i in enumerate(sets):
        effect = scores.effect[i]
        if not np.isfinite(effect):
            ax.text(0, y, f" {effect}", va="center")
            continue
        colour = colormaps[COLOURS](0.2 if effect < 0 else 0.8)
        fill = "none" if noise[i] else (colour, FADED if weak[i] else 1)
        ax.barh(y, effect, 0.6, facecolor=fill, edgecolor=colour, hatch=None if scores.exact[i] else "///")
        if np.isfinite(margins[i]):
            ax.errorbar(effect, y, xerr=margins[i], color=MARK, capsize=3, linewidth=1)
    ax.use_sticky_edges = False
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
        "hatched: estimated": ~scores.exact[sets],
    }
    key = "; ".join(words for words, applies in keys.items() if applies.any())
    ax.set_xlabel(f"{drawable(reading.quantity(scores))}\n{key}", **LITERAL)
