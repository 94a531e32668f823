"""Turn names such as `9.6`, `mlp.*` and `5.5@S2` into configurations of gates.

An analysis finds its `Targets`, and asks them for configurations: `singly()` for one that ablates each target, or
`in_sets(...)` for any sets of them. It gives those to `Runner.evaluate`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from .._engine import EVERYWHERE, FlatLayout, Inventory, Sparse
from .._parts import HeadNames, Layout, Name, parse_names, position_number, split_names
from .speech import SpeechSource

# No model has more attention heads in a layer, and few have fewer neurons.
_WIDEST_ROW_OF_HEADS = 256


@dataclass(frozen=True)
class Positions:
    """The positions at which some targets act. A named one may be another token in each example."""

    labels: tuple[str, ...]
    """What follows the `@` in a target's name."""
    table: np.ndarray
    """The index of each on the position axis, as `(labels, examples or 1)`."""
    axis_length: int
    """The length of the position axis, or 1 if there are no labels."""
    names: tuple[str, ...] = ()
    """The labels that are names, and not numbers."""
    prompt_length: int | None = None
    """The length of every prompt, if they have one length. Each of their tokens then has two numbers."""

    @classmethod
    def called(cls, inventory: Inventory, labels: Sequence[str]) -> "Positions":
        """Find positions by their labels.

        Args:
            inventory: the inventory of the experiment whose positions these are.
            labels: each is one of `inventory.positions`, a negative number that counts back from the end of each
                prompt, or a name that the examples give to a token.

        Returns:
            The positions, in the order of `labels`.
        """
        if not labels:
            return _NO_POSITIONS
        inventory.check_positions()
        numbered = [_index_of_number(inventory, label) for label in labels]
        # A column of names may be faulty, which matters only to those who use a name.
        named = inventory.named_positions() if None in numbered else {}

        indices: list[ArrayLike] = []
        for label, index in zip(labels, numbered):
            if label in named:
                indices.append(named[label])
            elif index is not None:
                indices.append([index])
            else:
                raise _unknown_position(inventory, label, list(named))
        table = np.stack(np.broadcast_arrays(*indices))
        # Where all examples agree, they can go on sharing tokens.
        if (table == table[:, :1]).all():
            table = table[:, :1]

        names = tuple(label for label in labels if position_number(label) is None)
        has_two_numbers = inventory.positions[0] == 0 and len(names) < len(labels)
        prompt_length = inventory.n_prompt_positions if has_two_numbers else None
        return cls(tuple(labels), table, len(inventory.positions), names, prompt_length)

    @classmethod
    def every(cls, inventory: Inventory) -> "Positions":
        """Return the named positions if the examples have any, and otherwise all positions."""
        return cls.called(inventory, list(inventory.named_positions() or map(str, inventory.positions)))

    @property
    def settings(self) -> dict[str, object]:
        """What a result records of these positions among its settings."""
        return {"named_positions": list(self.names)} if self.names else {}

    @property
    def details(self) -> dict[str, object]:
        """What a result needs among its details, to find an effect by either number of its token."""
        return {} if self.prompt_length is None else {"prompt_length": self.prompt_length}

    def identity(self, label: str | None) -> str | int | None:
        """Return a key that is equal for the two numbers of one token, such as `-1` and `6`."""
        if label is None or label in self.names:
            return label
        indices = self.table[self.labels.index(label)]
        # A name may look like a number, and still be another token in each example.
        return int(indices[0]) if (indices == indices[0]).all() else label


_NO_POSITIONS = Positions((), np.zeros((0, 1), int), 1)


def _index_of_number(inventory: Inventory, label: str) -> int | None:
    """Find a numbered position on the position axis. Return `None` for a name, or for a number that is off the axis."""
    number = position_number(label)
    if number is None:
        return None
    # The prompts end together on the axis. An answer's tokens come after them, so they are not counted back from.
    first = inventory.n_prompt_positions if number < 0 else -inventory.positions[0]
    index = first + number
    return index if 0 <= index < len(inventory.positions) else None


def _unknown_position(inventory: Inventory, label: str, names: list[str]) -> ValueError:
    first, last = inventory.positions[0], inventory.positions[-1]
    message = f"unknown position '@{label}': they run from {first} to {last}"
    if first == 0:
        message += f", or back from -1, the last token of each prompt, to {-inventory.n_prompt_positions}"
    if names:
        message += f", or are named {', '.join(names)}"
    elif "model" in inventory.settings and label.isidentifier():
        # Only prompts have columns, and only a word can be a column's name for a position.
        message += f"; a column at_{label} would name one"
    return ValueError(message)


@dataclass(frozen=True)
class Targets:
    """Some heads or other units, each of which is gated everywhere or at one position."""

    flat: FlatLayout
    units: np.ndarray
    """The index of each target's unit in the layout's names."""
    at: np.ndarray
    """For each target, an index of `positions`, or `EVERYWHERE`."""
    positions: Positions

    @classmethod
    def of(cls, layout: Layout, only: HeadNames | None = None) -> "Targets":
        """Take whole units, with no positions.

        Args:
            layout: the experiment's layout.
            only: the names or patterns of at least one unit. By default, all units are taken.

        Returns:
            Each of those units once, in the layout's order.
        """
        flat = FlatLayout(layout)
        if only is None:
            units = np.arange(layout.size)
        else:
            units = np.sort(flat.units_at(layout.indices(only)))
            if not len(units):
                raise ValueError(f"name at least one {layout.unit} in `only=`, or leave it out")
        return cls(flat, units, np.full(len(units), EVERYWHERE), _NO_POSITIONS)

    @classmethod
    def named(cls, inventory: Inventory, names: HeadNames | None, least: int = 0) -> "Targets":
        """Find the targets that a user named.

        Args:
            inventory: the inventory of the experiment that has the targets.
            names: names or patterns, each of which may have a position. `None` names every unit.
            least: the fewest different targets that the analysis can use.

        Returns:
            Each target once, in the order in which it was first named.
        """
        [targets] = [cls.of(inventory.layout)] if names is None else cls.named_sets(inventory, [names])
        if len(targets) < least:
            raise ValueError(f"name at least {least} different heads, not {len(targets)}")
        return targets

    @classmethod
    def named_sets(cls, inventory: Inventory, sets: Sequence[HeadNames]) -> list["Targets"]:
        """Find the targets of each of several sets of names. The results share their `positions`."""
        parsed = [parse_names(names) for names in sets]
        units = {name: _units_named(inventory.flat, name) for names in parsed for name in names}
        labels = list(dict.fromkeys(name.position for name in units if name.position is not None))
        positions = Positions.called(inventory, labels)

        if (speech := SpeechSource.of(inventory.source)) is not None:
            for name in (name for name in units if name.position is not None):
                index = int(positions.table[labels.index(str(name.position)), 0])
                for row in set(inventory.flat.rows_of(np.array(units[name], int)).tolist()):
                    speech.check_token(row, index, str(name))

        found = []
        for names in parsed:
            distinct: dict[tuple[int, object], tuple[int, int]] = {}
            for name in names:
                at = EVERYWHERE if name.position is None else labels.index(name.position)
                token = positions.identity(name.position)
                for unit in units[name]:
                    distinct.setdefault((unit, token), (unit, at))
            table = np.array(list(distinct.values()), int).reshape(-1, 2)
            found.append(cls(inventory.flat, table[:, 0], table[:, 1], positions))
        return found

    def __len__(self) -> int:
        return len(self.units)

    def __getitem__(self, chosen: np.ndarray) -> "Targets":
        return replace(self, units=self.units[chosen], at=self.at[chosen])

    @property
    def layout(self) -> Layout:
        return self.flat.layout

    @property
    def rows(self) -> np.ndarray:
        """The row of the layout that each target is in."""
        return self.flat.rows_of(self.units)

    @property
    def are_in_wide_rows(self) -> bool:
        """Whether any target is in a row of many small units, such as neurons, which are searched in their own way."""
        return bool((np.diff(self.flat.starts)[self.rows] > _WIDEST_ROW_OF_HEADS).any())

    @property
    def heads(self) -> np.ndarray:
        """The row and the head number of each target, as `(targets, 2)`."""
        return np.array(self.flat.cells_of(self.units), int).reshape(-1, 2)

    @property
    def names(self) -> list[str]:
        # The last label is the one that `EVERYWHERE` indexes.
        labels, cells = [*self.positions.labels, None], self.flat.cells_of(self.units)
        return [str(Name(self.layout.name(*cell), labels[at])) for cell, at in zip(cells, self.at.tolist())]

    def each_at(self, positions: Positions) -> "Targets":
        """Take the first of these units at each of the positions, then the second, and so on."""
        count = len(positions.labels)
        return Targets(self.flat, self.units.repeat(count), np.tile(np.arange(count), len(self)), positions)

    def followed_by(self, others: Sequence["Targets"]) -> "Targets":
        """Append other targets, which must share these `positions` or else act everywhere."""
        joined = [self, *others]
        units = np.concatenate([targets.units for targets in joined])
        return replace(self, units=units, at=np.concatenate([targets.at for targets in joined]))

    def flat_gates(self, values: ArrayLike) -> np.ndarray:
        """Make one setting for `Gradients`, of shape `(1, units)`: `values` for these whole units, and 1 for others."""
        gates = np.ones((1, self.layout.size), np.float32)
        gates[0, self.units] = values
        return gates

    def singly(self, gate: float = 0.0) -> Sparse:
        """Make a configuration for each target, which gives that target alone this gate."""
        return self.in_sets(np.arange(len(self))[:, None], gate)

    def in_sets(self, sets: Sequence[np.ndarray] | np.ndarray, values: ArrayLike = 0.0) -> Sparse:
        """Make a configuration for each set of targets.

        Args:
            sets: for each configuration, the indices of the targets that it gates.
            values: the gate of every target, or an array with one for each.

        Returns:
            The configurations. In each, the gates of all targets outside its set are 1.
        """
        chosen = sets.ravel() if isinstance(sets, np.ndarray) else np.concatenate([np.zeros(0, int), *sets])
        rows = self.rows
        columns = self.units - self.flat.starts[rows]
        return Sparse(
            flat=self.flat,
            first=np.cumsum([0, *map(len, sets)]),
            rows=rows[chosen],
            columns=columns[chosen],
            values=np.broadcast_to(np.asarray(values, np.float32), len(self))[chosen],
            at=self.at[chosen],
            position_table=self.positions.table,
            n_positions=self.positions.axis_length,
        )


def _units_named(flat: FlatLayout, name: Name) -> list[int]:
    if not name.subject:
        raise ValueError(f"{str(name)!r} is only a position: name a {flat.layout.unit} before the @")
    return flat.units_at(flat.layout.indices([name.subject])).tolist()


def listed_names(only: HeadNames | None) -> list[str] | None:
    """List the names in a user's `only=`, which may be an iterator that can be read just once."""
    return None if only is None else split_names(only)


def only_setting(only: list[str] | None) -> dict[str, object]:
    """Return what a result records of `only=` among its settings."""
    return {} if only is None else {"only": only}
