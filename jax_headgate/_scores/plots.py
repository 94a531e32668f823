"""The figure of each analysis. Importing this loads matplotlib, but not pyplot."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from . import reading
from .grids import COLOURS, Grid, colour_limit, grids

if TYPE_CHECKING:
    from .scores import Scores

# Users' text is never read as mathematics.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
_BLANK, _MARK, _RED, _BLUE = "#cfcfcf", "#444444", "#b2182b", "#2166ac"
_NOISE = "within noise (95% interval holds 0)"


class Plot(Figure):
    """A figure that a notebook displays although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        return png(self, dpi=100)


def png(figure: Figure, dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def plot(scores: "Scores") -> Figure:
    figure = Plot(figsize=(7, 4.6), layout="constrained")
    if scores.axes[0] != "set":
        _heatmap(figure, scores)
    elif "curve" in scores.details:
        (_circuit if scores.analysis == "circuit" else _pruning)(figure.subplots(), scores)
    else:
        _bars(figure, scores)
    heading = f"{_drawable(reading.title(scores))}\n{_drawable(reading.subtitle(scores))}"
    figure.suptitle(heading, fontsize=10, **_LITERAL)
    return figure


def _heatmap(figure: Figure, scores: "Scores") -> None:
    panels, limit = grids(scores), colour_limit(scores)
    widths = [len(grid.columns) for grid in panels]
    height = max(len(grid.rows) for grid in panels)
    across, down = min(0.36, 13 / sum(widths)), min(0.36 if height <= 16 else 0.22, 11 / height)
    figure.set_size_inches(max(7, across * sum(widths) + 1.6 + 0.6 * len(panels)), max(4, down * height + 2.4))
    axes = figure.subplots(1, len(panels), squeeze=False, width_ratios=widths)[0]

    studied, finite, noise = reading.studied(scores), np.isfinite(scores.effect), reading.within_noise(scores)
    legend: dict[str, Any] = {}
    for ax, grid in zip(axes, panels):
        values = np.ma.masked_invalid(scores.effect.flat[grid.cells])
        image = ax.imshow(values, COLOURS, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
        _label(ax, grid)
        if not studied.flat[grid.cells].all():
            legend["absent or not studied"] = Patch(color=_BLANK)
        if len(at := _cells(studied & ~scores.exact, grid)):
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
            ("not finite", studied & ~finite, "X", 8),
        ):
            if len(at := _cells(mask, grid)):
                style = {"marker": marker, "markersize": points, "color": _MARK, "linestyle": ""}
                style |= {"markeredgecolor": "white", "markeredgewidth": 0.5}  # To show on a dark cell.
                ax.plot(*at.T, gid=name, scalex=False, scaley=False, **style)
                legend[name] = Line2D([], [], **style)
    bar = figure.colorbar(image, ax=list(axes), pad=0.02, aspect=30)
    bar.set_label(_effect_axis(scores), fontsize=8, **_LITERAL)
    bar.ax.tick_params(labelsize=8)
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False, fontsize=8)


def _cells(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """`(cells, 2)`: x and y where the mask is true."""
    return np.argwhere(mask.flat[grid.cells])[:, ::-1]


def _label(ax: Axes, grid: Grid) -> None:
    # Consecutive numbers can be thinned out; names cannot.
    def ticks(labels: Sequence[str]) -> tuple[range, list[str]]:
        step = 1 + (len(labels) - 1) // 32 if grid.row_axis == "layer" else 1
        return range(0, len(labels), step), [_drawable(label) for label in labels[::step]]

    upright = max(map(len, grid.columns)) <= 3 or sum(len(label) + 2 for label in grid.columns) < 60
    ax.set_xticks(*ticks(grid.columns), fontsize=8, rotation=0 if upright else 90, **_LITERAL)
    ax.set_yticks(*ticks(grid.rows), fontsize=8, **_LITERAL)
    ax.set_title(_drawable(grid.title), fontsize=9, **_LITERAL)
    ax.set(xlabel=grid.column_axis, ylabel=grid.row_axis, facecolor=_BLANK)
    ax.grid(False)


def _bars(figure: Figure, scores: "Scores") -> None:
    [grid] = grids(scores)
    sets = grid.cells[:, 0]
    figure.set_size_inches(7, 2.2 + 0.28 * len(sets))
    ax = figure.subplots()
    margins, noise = reading.margin(scores), reading.within_noise(scores)
    for y, i in enumerate(sets):
        effect = scores.effect[i]
        if not np.isfinite(effect):
            ax.text(0, y, f" {effect}", va="center")
            continue
        colour = colormaps[COLOURS](0.2 if effect < 0 else 0.8)
        fill = "none" if noise[i] else colour
        ax.barh(y, effect, 0.6, facecolor=fill, edgecolor=colour, hatch=None if scores.exact[i] else "///")
        if np.isfinite(margins[i]):
            ax.errorbar(effect, y, xerr=margins[i], color=_MARK, capsize=3, linewidth=1)
    ax.use_sticky_edges = False
    ax.axvline(0, color=_MARK, linewidth=0.8)
    ax.set_yticks(range(len(sets)), [_drawable(label) for label in grid.rows], fontsize=9, **_LITERAL)
    ax.set_ylim(len(sets) - 0.4, -0.6)
    ax.set_title(grid.title, fontsize=9)
    ax.set_xlabel(f"{_effect_axis(scores)}\nwhiskers: 95% interval; hollow: within noise", **_LITERAL)


def _circuit(ax: Axes, scores: "Scores") -> None:
    curve = scores.details["curve"]
    _beside_random(ax, curve["sizes"], curve["faithfulness"], curve["random"], "heads in learned order", "sets")
    ax.axhline(1, color=_MARK, linewidth=0.8, linestyle=":", label="the whole model")
    label = f"chosen: {len(scores.heads)} heads, faithfulness {scores.faithfulness:.2f}"
    ax.plot(len(scores.heads), scores.faithfulness, "*", color=_RED, markersize=14, label=label, gid="chosen")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="heads kept", ylabel="faithfulness on held-out examples")
    ax.legend(frameon=False, fontsize=8)


def _pruning(ax: Axes, scores: "Scores") -> None:
    curve = scores.details["curve"]
    _beside_random(ax, curve["fractions"], curve["metric"], curve["random"], "least important first", "removal")
    ax.axhline(scores.baseline, color=_MARK, linewidth=0.8, linestyle=":", label="the whole model")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel("heads removed")
    ax.set_ylabel(f"{_drawable(reading.metric_name(scores))} on held-out examples", **_LITERAL)
    ax.legend(frameon=False, fontsize=8)


def _beside_random(ax: Axes, x: list[float], y: list[float], random: list[list[float]], name: str, what: str) -> None:
    ax.plot(x, np.array(y, float), "o-", color=_BLUE, markersize=4, label=name, gid="found")
    if len(random):
        draws = np.array(random, float)
        label = f"random {what} (mean and range of {len(draws)})"
        ax.plot(x, draws.mean(0), "--", color="#777777", label=label, gid="random")
        ax.fill_between(x, draws.min(0), draws.max(0), color="#777777", alpha=0.2, linewidth=0)


def _effect_axis(scores: "Scores") -> str:
    return f"change in {_drawable(reading.metric_name(scores))} (ablated - baseline)"


def _drawable(text: str) -> str:
    """Line breaks, and characters that the font would draw as empty boxes, as their escapes."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return "".join(c if c.isprintable() and font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in text)
