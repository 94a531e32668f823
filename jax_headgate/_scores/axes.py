"""One small class for each kind of axes that effects can have. Figures, tables and the page all ask it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .._layout import Layout
from .data import ScoreData, clip, size, studied

Index = tuple[int, ...]
Columns = dict[str, list[str | int | float | None]]

_MAX_ROWS = 32
_MAX_POSITIONS = 48


@dataclass(frozen=True)
class Grid:
    """Which effects a heatmap shows, and where."""

    cells: np.ndarray
    """`(rows, columns)` indices into `effect.flat`."""
    rows: list[str]
    columns: list[str]
    row_axis: str
    column_axis: str
    title: str = ""
    numbered: bool = False
    """Its labels are consecutive numbers, so some may be left out."""


class EffectAxes(ABC):
    names: ClassVar[tuple[str, ...]]
    """`Scores.axes`."""
    noun: ClassVar[str] = "head"
    """What one effect belongs to."""
    as_bars: ClassVar[bool] = False
    """Its figure is bars, not a heatmap."""

    def __init__(self, scores: ScoreData) -> None:
        self.scores = scores
        self.flat = np.arange(scores.effect.size).reshape(scores.effect.shape)

    @abstractmethod
    def name(self, index: Index) -> str:
        """What `effect[index]` is about."""

    @abstractmethod
    def columns(self, entries: Sequence[Index]) -> Columns:
        """The columns of a table that say what each row is about."""

    @abstractmethod
    def grids(self) -> list[Grid]:
        """A large one is cut to its largest effects, and its title says so."""

    def canonical(self) -> np.ndarray:
        """For each effect, the flat index under which it is listed. It differs where an effect appears twice."""
        return self.flat

    def note(self, index: Index) -> str:
        """What a reader must know of this effect, if anything."""
        return ""

    def faithfulness(self) -> np.ndarray | None:
        """Each effect's, where it has one."""
        return None

    def entries(self) -> list[Index]:
        """The index of every effect that was studied, each once."""
        return [tuple(index) for index in np.argwhere(studied(self.scores) & (self.canonical() == self.flat)).tolist()]


class Heads(EffectAxes):
    names = ("layer", "head")

    def name(self, index: Index) -> str:
        return self.scores.layout.name(*index)

    def columns(self, entries: Sequence[Index]) -> Columns:
        return _head_columns(self.scores.layout, entries)

    def grids(self) -> list[Grid]:
        """One for each stack."""
        layers, grids = self.scores.layout.layers, []
        stacks = list(dict.fromkeys(layer.stack for layer in layers))
        for stack in stacks:
            rows = [row for row, layer in enumerate(layers) if layer.stack == stack]
            width = 1 + max(max(layers[row].heads, default=0) for row in rows)
            names, heads = [str(layers[row].index) for row in rows], [str(head) for head in range(width)]
            title = stack if len(stacks) > 1 else ""
            grids.append(Grid(self.flat[rows, :width], names, heads, "layer", "head", title, numbered=True))
        return grids


class HeadsByPosition(EffectAxes):
    names = ("layer", "head", "position")

    def name(self, index: Index) -> str:
        """With no position in `index`, the head's own name."""
        row, head, *position = index
        return self.scores.layout.name(row, head) + "".join(f"@{self.scores.labels[i]}" for i in position)

    def columns(self, entries: Sequence[Index]) -> Columns:
        positions = [int(label) if label.lstrip("-").isdigit() else label for label in self.scores.labels]
        return _head_columns(self.scores.layout, entries) | {"position": [positions[index[2]] for index in entries]}

    def grids(self) -> list[Grid]:
        scores = self.scores
        flat, sizes = (array.reshape(-1, len(scores.labels)) for array in (self.flat, size(scores)))
        rows, cut_rows = _largest(sizes.max(1), _MAX_ROWS, "heads")
        kept, cut_positions = _largest(sizes[rows].max(0), _MAX_POSITIONS, "positions")
        names = [self.name(divmod(row, scores.effect.shape[1])) for row in rows]
        labels, axis = [scores.labels[i] for i in kept], "position"
        tokens = scores.details.get("tokens") or ()
        if len(tokens) == len(scores.labels):
            labels = [f"{scores.labels[i]} {clip(str(tokens[i] or '').strip(' '), 16)}" for i in kept]
            axis = "position, and the first example's token"
        return [Grid(flat[np.ix_(rows, kept)], names, labels, "head", axis, _title(cut_rows, cut_positions))]


class Pairs(EffectAxes):
    """Symmetric, with single effects on the diagonal."""

    names = ("first", "second")

    def name(self, index: Index) -> str:
        return "+".join(dict.fromkeys(self.scores.labels[i] for i in index))

    def columns(self, entries: Sequence[Index]) -> Columns:
        layout = self.scores.layout
        heads = [layout.index(label) for label in self.scores.labels]
        return {
            **_head_columns(layout, [heads[first] for first, _ in entries], "first_"),
            **_head_columns(layout, [heads[second] for _, second in entries], "second_"),
            "kind": [self.note(index) or "single" for index in entries],
        }

    def grids(self) -> list[Grid]:
        rows, cut = _largest(size(self.scores).max(1), _MAX_ROWS, "heads")
        names = [self.scores.labels[i] for i in rows]
        axis = "head (diagonal: its own effect; elsewhere: both, minus each alone)"
        return [Grid(self.flat[np.ix_(rows, rows)], names, names, "head", axis, _title(cut))]

    def canonical(self) -> np.ndarray:
        return np.minimum(self.flat, self.flat.T)

    def note(self, index: Index) -> str:
        return "" if index[0] == index[1] else "interaction"


class Sets(EffectAxes):
    names = ("set",)
    noun = "set"
    as_bars = True

    def name(self, index: Index) -> str:
        return self.scores.labels[index[0]]

    def columns(self, entries: Sequence[Index]) -> Columns:
        return {"set": [self.name(index) for index in entries]}

    def grids(self) -> list[Grid]:
        rows, cut = _largest(size(self.scores), _MAX_ROWS, "sets")
        names = [clip(self.scores.labels[i], 40) for i in rows]
        return [Grid(self.flat[rows, None], names, ["effect"], "set", "", _title(cut))]

    def faithfulness(self) -> np.ndarray | None:
        values = np.ravel(np.array(self.scores.details.get("faithfulness", ()), float))
        return values if len(values) == len(self.scores.effect) else None


def axes_of(scores: ScoreData) -> EffectAxes:
    for kind in EffectAxes.__subclasses__():
        if kind.names == tuple(scores.axes):
            return kind(scores)
    raise ValueError(f"effects with the axes {scores.axes} are not known to this jax_headgate: upgrade it")


def _head_columns(layout: Layout, heads: Sequence[Index], prefix: str = "") -> Columns:
    """A head takes three columns, because a spreadsheet or `read_csv` would read head `9.10` as 9.1."""
    return {
        f"{prefix}stack": [layout.layers[index[0]].stack for index in heads],
        f"{prefix}layer": [layout.layers[index[0]].index for index in heads],
        f"{prefix}head": [index[1] for index in heads],
    }


def _largest(sizes: np.ndarray, count: int, noun: str) -> tuple[list[int], str]:
    """The indices of the `count` largest, in their own order, and a note if that leaves some out."""
    total = int((sizes >= 0).sum())
    kept = sorted(np.argsort(-sizes, kind="stable")[: max(min(count, total), 1)].tolist())
    return kept, f"{count} of {total:,} {noun}" if total > count else ""


def _title(*cuts: str) -> str:
    return f"The {' and '.join(filter(None, cuts))} with the largest effects" if any(cuts) else ""
