"""One small class for each kind of axes that effects can have. Figures, tables and the page all ask it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .._parts import Name, part_of, position_number, split_names
from .._parts.attention import HEAD
from .._version import FORMAT_VERSION
from .columns import Columns, gate_columns, label_columns, position_cell
from .data import ScoreData, clip, size, studied
from .intervention import intervention_of, reworded

Index = tuple[int, ...]

_MOST_ROWS, _MOST_POSITIONS = 32, 48
# Only a position can be negative.
_NUMBER_IN_NAME = re.compile(r"((?:(?<=@)-)?[0-9]{1,18})")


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
    """Whether its labels are consecutive numbers, so that some may be left out."""


class EffectAxes(ABC):
    names: ClassVar[tuple[str, ...]]
    """The value of `Scores.axes`."""
    as_bars: ClassVar[bool] = False
    """Whether the usual plot is bars. Otherwise it is a heatmap."""
    caption_details: ClassVar[tuple[str, ...]] = ()
    """The details that `caption` reads, which a result that is derived from this one must keep."""

    def __init__(self, scores: ScoreData) -> None:
        self.scores = scores
        self.flat = np.arange(scores.effect.size).reshape(scores.effect.shape)

    @abstractmethod
    def name(self, index: Index) -> str:
        """Name what `effect[index]` is about."""

    @abstractmethod
    def columns(self, entries: Sequence[Index]) -> Columns:
        """Return the columns of a table that say what each row is about."""

    @abstractmethod
    def grids(self) -> list[Grid]:
        """Arrange the effects for a plot. A large grid is cut to its largest effects, and its title says so."""

    @property
    def noun(self) -> str:
        """What one effect belongs to."""
        return self.scores.layout.unit

    @property
    def has_positions(self) -> bool:
        """Whether any effect is at one token."""
        return any(Name.parse(label).position is not None for label in self.scores.labels)

    @property
    def picture_name(self) -> str:
        return "effects.png" if self.as_bars else "heatmap.png"

    @property
    def format_version(self) -> int:
        """The earliest format of stored runs that can hold these axes."""
        return FORMAT_VERSION

    def find(self, name: str) -> Index:
        """Invert `name`. This raises `ValueError` if no effect could have that name."""
        labels = self.scores.labels
        for spelling in (name, str(self._renumbered(Name.parse(name)))):
            if spelling in labels:
                return (labels.index(spelling),)
        raise ValueError(f"{name!r} was not studied; {labels[0]!r} was")

    def _renumbered(self, name: Name) -> Name:
        """Give a name its token's other number, if it has one: in prompts of 7 tokens, `@6` is also `@-1`."""
        length, number = self.scores.details.get("prompt_length"), position_number(name.position or "")
        if length is None or number is None or not -length <= number < length:
            return name
        return Name(name.subject, str(number + length if number < 0 else number - length))

    def gate(self, index: Index) -> Name | None:
        """Return the one gate that an effect is about, or `None` if it is about several."""
        return Name.parse(self.name(index))

    def caption(self, index: Index) -> str:
        """Return the name of an effect, with a description if the name alone says too little."""
        return self.name(index)

    def sort_key(self, index: Index) -> Any:
        """Return what a table sorts names by. The numbers in them count as numbers, so 9.6 comes before 9.10."""
        pieces: list[Any] = _NUMBER_IN_NAME.split(self.caption(index))
        pieces[1::2] = map(int, pieces[1::2])
        return pieces

    def owner(self, index: Index) -> str:
        """Return the words that come before an effect's caption in a sentence."""
        return self.noun

    def note(self, index: Index) -> str:
        """Say what a reader must know of this effect, if anything."""
        return ""

    def canonical(self) -> np.ndarray:
        """For each effect, return the flat index under which it is listed. An effect may appear twice in the array."""
        return self.flat

    def is_listed(self) -> np.ndarray:
        """Mark one appearance of each effect."""
        return self.canonical() == self.flat

    def entries(self) -> list[Index]:
        """List the index of every effect that was studied, each once."""
        return list(map(tuple, np.argwhere(studied(self.scores) & self.is_listed()).tolist()))

    def index_at(self, cell: int) -> Index:
        """Turn an index into `effect.flat` into one into `effect`."""
        return tuple(map(int, np.unravel_index(cell, self.flat.shape)))


class Heads(EffectAxes):
    """The effects are shaped as the layout is."""

    names = ("layer", "head")
    format_version = 1

    def name(self, index: Index) -> str:
        return self.scores.layout.name(*index)

    def find(self, name: str) -> Index:
        return self.scores.layout.index(name)

    def owner(self, index: Index) -> str:
        return HEAD.name if part_of(self.scores.layout.layers[index[0]]) is HEAD else self.noun

    def sort_key(self, index: Index) -> Index:
        return index

    def columns(self, entries: Sequence[Index]) -> Columns:
        return gate_columns(self.scores.layout, entries)

    def grids(self) -> list[Grid]:
        """Make a grid for each stack and part. Among several parts, those with no studied effect are left out."""
        layers = self.scores.layout.layers
        groups = [(layer.stack, part_of(layer)) for layer in layers]
        stacks, parts = map(set, zip(*groups))
        shown = groups
        if len(parts) > 1:
            shown = [groups[row] for row in np.flatnonzero(studied(self.scores).any(axis=1))]

        grids = []
        for stack, part in dict.fromkeys(shown):
            rows = [row for row, group in enumerate(groups) if group == (stack, part)]
            title = []
            if len(stacks) > 1:
                title.append(stack)
            if parts != {HEAD}:
                title.append(part.name)
            width = 1 + max(max(layers[row].heads, default=0) for row in rows)
            grid = Grid(
                cells=self.flat[rows, :width],
                rows=[str(layers[row].index) for row in rows],
                columns=[""] if part.is_whole else list(map(str, range(width))),
                row_axis="layer",
                column_axis=part.unit or "",
                title=" ".join(title),
                numbered=True,
            )
            grids.append(grid)
        return grids


class HeadsByPosition(EffectAxes):
    """The effects are shaped as the layout is, with a last axis for the positions in `labels`."""

    names = ("layer", "head", "position")
    has_positions = True
    format_version = 1

    def name(self, index: Index) -> str:
        """Name a head at a position, or the head alone if `index` has no position."""
        position = self.scores.labels[index[2]] if len(index) > 2 else None
        return str(Name(self.scores.layout.name(*index[:2]), position))

    def find(self, name: str) -> Index:
        (head, position), labels = Name.parse(name), self.scores.labels
        if position not in labels:
            position = self._renumbered(Name(head, position)).position
        if position not in labels:
            raise ValueError(f"name a position too, as in '{Name(head, labels[-1])}'")
        return *self.scores.layout.index(head), labels.index(position)

    def sort_key(self, index: Index) -> Index:
        return index

    def columns(self, entries: Sequence[Index]) -> Columns:
        positions = list(map(position_cell, self.scores.labels))
        return gate_columns(self.scores.layout, entries) | {"position": [positions[index[2]] for index in entries]}

    def grids(self) -> list[Grid]:
        scores = self.scores
        flat, sizes = (array.reshape(-1, len(scores.labels)) for array in (self.flat, size(scores)))
        rows, cut_rows = _largest(sizes.max(1), _MOST_ROWS, f"{self.noun}s")
        kept, cut_positions = _largest(sizes[rows].max(0), _MOST_POSITIONS, "positions")
        names = [self.name(divmod(row, scores.effect.shape[1])) for row in rows]
        labels, axis = [scores.labels[i] for i in kept], "position"
        tokens = scores.details.get("tokens") or ()
        if len(tokens) == len(scores.labels):
            labels = [f"{scores.labels[i]} {clip(str(tokens[i] or '').strip(' '), 16)}" for i in kept]
            axis = "position, and the first example's token"
        return [Grid(flat[np.ix_(rows, kept)], names, labels, self.noun, axis, _title(cut_rows, cut_positions))]


class Pairs(EffectAxes):
    """The effects are a symmetric matrix over `labels`, with the single effects on its diagonal."""

    names = ("first", "second")

    @property
    def format_version(self) -> int:
        return 2 if self.has_positions else 1

    def name(self, index: Index) -> str:
        return "+".join(dict.fromkeys(self.scores.labels[i] for i in index))

    def find(self, name: str) -> Index:
        names = split_names(name)
        if len(names) not in (1, 2):
            raise ValueError(f"name one head, or a pair as in '{self.name((0, 1))}'")
        return *super().find(names[0]), *super().find(names[-1])

    def columns(self, entries: Sequence[Index]) -> Columns:
        return {
            **label_columns(self.scores, [first for first, _ in entries], "first_"),
            **label_columns(self.scores, [second for _, second in entries], "second_"),
            "kind": [self.note(index) or "single" for index in entries],
        }

    def grids(self) -> list[Grid]:
        rows, cut = _largest(size(self.scores).max(1), _MOST_ROWS, f"{self.noun}s")
        names = [self.scores.labels[i] for i in rows]
        axis = f"{self.noun} (diagonal: its own effect; elsewhere: both, minus each alone)"
        return [Grid(self.flat[np.ix_(rows, rows)], names, names, self.noun, axis, _title(cut))]

    def gate(self, index: Index) -> Name | None:
        return super().gate(index) if index[0] == index[1] else None

    def owner(self, index: Index) -> str:
        return self.noun if index[0] == index[1] else "the pair"

    def note(self, index: Index) -> str:
        return "" if index[0] == index[1] else "interaction"

    def canonical(self) -> np.ndarray:
        return np.minimum(self.flat, self.flat.T)


class Listed(EffectAxes):
    """The effects fit no map of layers and heads, so `labels` names each: edges, say, or heads at some positions."""

    names: ClassVar[tuple[str, ...]] = ("name",)
    as_bars = True
    format_version = 2

    def name(self, index: Index) -> str:
        return self.scores.labels[index[0]]

    def columns(self, entries: Sequence[Index]) -> Columns:
        return label_columns(self.scores, [index for (index,) in entries])

    def grids(self) -> list[Grid]:
        rows, cut = _largest(size(self.scores), _MOST_ROWS, f"{self.noun}s")
        names = [clip(self.caption((i,)), 40) for i in rows]
        return [Grid(self.flat[rows, None], names, ["effect"], self.noun, "", _title(cut))]


class Sets(Listed):
    """Each effect is that of a set of gates, whose label may be any text."""

    names = ("set",)
    noun = "set"
    format_version = 1
    caption_details = ("set_descriptions",)

    def find(self, name: str) -> Index:
        """Find a set by its label, as this release or an earlier one words it."""
        if name not in self.scores.labels:
            for index in range(len(self.scores.labels)):
                if self._true_label((index,)) == self._reworded(name):
                    return (index,)
        return super().find(name)

    def columns(self, entries: Sequence[Index]) -> Columns:
        return {"set": [self._true_label(index) for index in entries]}

    def gate(self, index: Index) -> None:
        return None

    def caption(self, index: Index) -> str:
        # A set that was given as an array of gates has only a number for its name.
        described = self.scores.details.get("set_descriptions")
        return f"{self.name(index)}: {self._reworded(described[index[0]])}" if described else self._true_label(index)

    def owner(self, index: Index) -> str:
        return "the trial"

    def _true_label(self, index: Index) -> str:
        """Return a set's label, corrected if the release that stored it wrote "without" for restoring, say."""
        # A set that has a description may have the user's own words for its label.
        label = self.name(index)
        return label if self.scores.details.get("set_descriptions") else self._reworded(label)

    def _reworded(self, label: str) -> str:
        intervention = intervention_of(self.scores)
        return reworded(label, intervention.restores, intervention.steers)


def axes_of(scores: ScoreData) -> EffectAxes:
    """Find the subclass of `EffectAxes` that has the result's `axes` as its `names`."""
    kinds = EffectAxes.__subclasses__()
    while kinds:
        kind = kinds.pop()
        if kind.names == tuple(scores.axes):
            return kind(scores)
        kinds += kind.__subclasses__()
    raise ValueError(f"effects with the axes {scores.axes} are not known to this jax_headgate: upgrade it")


def _largest(sizes: np.ndarray, count: int, noun: str) -> tuple[list[int], str]:
    """Return the indices of the `count` largest sizes, in their own order, and a note if that leaves some out."""
    total = int((sizes >= 0).sum())
    kept = sorted(np.argsort(-sizes, kind="stable")[: max(min(count, total), 1)].tolist())
    return kept, f"{count} of {total:,} {noun}" if total > count else ""


def _title(*cuts: str) -> str:
    return f"The {' and '.join(filter(None, cuts))} with the largest effects" if any(cuts) else ""
