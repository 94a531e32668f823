"""Which effects a heatmap shows, and where. The figure and the HTML page draw the same grids."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from .reading import clip, size

if TYPE_CHECKING:
    from .scores import Scores

COLOURS = "RdBu"
_MAX_ROWS = 32
_MAX_POSITIONS = 48


@dataclass(frozen=True)
class Grid:
    cells: np.ndarray
    """`(rows, columns)` indices into `effect.flat`."""
    rows: list[str]
    columns: list[str]
    row_axis: str
    column_axis: str
    title: str = ""


def grids(scores: "Scores") -> list[Grid]:
    """One grid for each stack. Positions, pairs and sets are cut to their largest effects, and say so."""
    flat: np.ndarray = np.arange(scores.effect.size).reshape(scores.effect.shape)
    layers, sizes = scores.layout.layers, size(scores)
    if scores.axes == ("layer", "head"):
        result = []
        stacks = list(dict.fromkeys(layer.stack for layer in layers))
        for stack in stacks:
            rows = [row for row, layer in enumerate(layers) if layer.stack == stack]
            width = 1 + max(max(layers[row].heads, default=0) for row in rows)
            names, heads = [str(layers[row].index) for row in rows], [str(head) for head in range(width)]
            result.append(Grid(flat[rows, :width], names, heads, "layer", "head", stack * (len(stacks) > 1)))
        return result
    if scores.axes[0] == "layer":
        flat, sizes = (array.reshape(-1, len(scores.labels)) for array in (flat, sizes))
        rows, cut_rows = _largest(sizes.max(1), _MAX_ROWS, "heads")
        kept, cut_positions = _largest(sizes[rows].max(0), _MAX_POSITIONS, "positions")
        names = [scores.layout.name(*divmod(row, scores.effect.shape[1])) for row in rows]
        tokens = scores.details.get("tokens") or ()
        labels, axis = [scores.labels[i] for i in kept], "position"
        if len(tokens) == len(scores.labels):
            labels = [f"{scores.labels[i]} {clip(str(tokens[i] or '').strip(' '), 16)}" for i in kept]
            axis = "position, and the first example's token"
        return [Grid(flat[np.ix_(rows, kept)], names, labels, "head", axis, _title(cut_rows, cut_positions))]
    if scores.axes[0] == "first":
        rows, cut = _largest(sizes.max(1), _MAX_ROWS, "heads")
        names = [scores.labels[i] for i in rows]
        axis = "head (diagonal: its own effect; elsewhere: both, minus each alone)"
        return [Grid(flat[np.ix_(rows, rows)], names, names, "head", axis, _title(cut))]
    rows, cut = _largest(sizes, _MAX_ROWS, "sets")
    return [Grid(flat[rows, None], [clip(scores.labels[i], 40) for i in rows], ["effect"], "set", "", _title(cut))]


def colour_limit(scores: "Scores") -> float:
    """The scale runs from minus this to this."""
    return float(np.abs(scores.effect[np.isfinite(scores.effect)]).max(initial=0)) or 1.0


def _largest(sizes: np.ndarray, count: int, noun: str) -> tuple[list[int], str]:
    """The indices of the `count` largest, in their own order, and a note if that leaves some out."""
    total = int((sizes >= 0).sum())
    kept = sorted(np.argsort(-sizes, kind="stable")[: max(min(count, total), 1)].tolist())
    return kept, f"{count} of {total:,} {noun}" if total > count else ""


def _title(*cuts: str) -> str:
    return f"The {' and '.join(filter(None, cuts))} with the largest effects" if any(cuts) else ""
