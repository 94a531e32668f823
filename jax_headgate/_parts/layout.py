"""`Layout`: which heads and other parts a model has, and where each one's gate is."""

import fnmatch
import warnings
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

import numpy as np

from .._support.arguments import public
from .attention import HEAD
from .feature_rows import features_in
from .features import FEATURE_MARK, host_part
from .gate_array import made_for_other_parts, remembering
from .layer import DEFAULT_STACK, Layer, Unit, part_of
from .names import HeadNames, Name, parse_names
from .part import all_parts, gateable_parts
from .selection import EDGE, Selection

# An error message lists the numbers of a pruned row only up to this many.
_MOST_NUMBERS_LISTED = 128


@dataclass(frozen=True, repr=False)
class Layout:
    """A model's attention layers, in execution order. It prints as a table.

    Gates and effects have `shape`: a row per layer, and a column per head number. Head `6` of layer `9`
    is named `"9.6"`, or `"cross.9.6"` in a model with named stacks. An experiment with other `parts` has a row
    for each of them in each layer, and names such as `"mlp.9"` and `"q.9.6"`.

    >>> layout = Layout((Layer("attn", 0, (0, 1), 8), Layer("attn", 1, (0, 1), 8)))
    >>> layout.gates(off=["1.0"]).tolist()
    [[1.0, 1.0], [0.0, 1.0]]

    Attributes:
        layers: a `Layer` for each row.
    """

    layers: tuple[Layer, ...]

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The shape of an array of gates or effects, `(layers, heads)`."""
        widths = [max(layer.heads, default=0) + 1 for layer in self.layers]
        return len(self.layers), max(widths, default=0)

    @cached_property
    def size(self) -> int:
        """The number of gates that belong to a head or another unit, which is `len(names)`."""
        return sum(len(layer.heads) for layer in self.layers)

    @property
    def unit(self) -> str:
        """What one gate belongs to: a `"head"`, a `"neuron"`, an `"edge"`, or where they are mixed, a `"part"`."""
        if all(layer.part == HEAD.name for layer in self.layers):
            return "head"
        first, *others = {part_of(layer).unit for layer in self.layers}
        return "part" if others or first is None or first == HEAD.unit else first

    @property
    def fits_map(self) -> bool:
        """Whether a result has its effects in a map of `shape`. If not, it lists them by name, as it does for edges."""
        return all(part_of(layer).is_whole or part_of(layer).belongs_to_head for layer in self.layers)

    @property
    def present(self) -> np.ndarray:
        """A `(layers, heads)` mask that is false where a layer has no head of that number."""
        present = np.zeros(self.shape, bool)
        for row, layer in enumerate(self.layers):
            present[row, list(layer.heads)] = True
        return present

    @property
    def names(self) -> list[str]:
        """The name of every head, in the order of `np.argwhere(present)`."""
        return [self.name(row, head) for row, layer in enumerate(self.layers) for head in layer.heads]

    def name(self, row: int, head: int) -> str:
        """Name the head whose gate is `gates[row, head]`.

        Args:
            row: the index of a layer in `layers`.
            head: one of that layer's `heads`.

        Returns:
            A name such as `"9.6"`.
        """
        return self.layers[row].name_of(head)

    def index(self, name: str) -> tuple[int, int]:
        """Find one head in an array of gates or effects.

        Args:
            name: a name such as `"9.6"`.

        Returns:
            The row and the column of the head.
        """
        return self._find(_without_position(Name.parse(name)))

    def indices(self, names: HeadNames) -> list[tuple[int, int]]:
        """Find several heads in an array of gates or effects.

        Args:
            names: a list of names, or one text such as `"9.6,9.9"`. A name may be a pattern such as `"9.*"`.

        Returns:
            The row and the column of each head, without repeats.
        """
        found: list[tuple[int, int]] = []
        for name in map(_without_position, parse_names(names)):
            if name.is_pattern:
                found += self._matching(name)
            else:
                found.append(self._find(name))
        return list(dict.fromkeys(found))

    @public(scale="to try several strengths, stack the gates of each")
    def gates(self, *, off: HeadNames | None = None, keep: HeadNames | None = None, scale: float = 0.0) -> np.ndarray:
        """Make an array of gates from names.

        Args:
            off: the heads to ablate.
            keep: the only heads not to ablate.
            scale: the gate of each ablated head.

        Returns:
            A `(layers, heads)` array that is `scale` for the ablated heads, and 1 everywhere else.
        """
        if off is not None and keep is not None:
            raise ValueError("name the heads to switch off or the heads to keep, not both")
        # A dict cannot be refused, since `dict(scores.top())` looks just like a dict of gates.
        if isinstance(off, Mapping) or isinstance(keep, Mapping):
            warnings.warn(
                "layout.gates takes names, and does not read the values of a dict: give a list of the names, and to "
                "give each its own gate, set gates[layout.index(name)]",
                stacklevel=3,
            )
        gates = np.ones(self.shape, np.float32)
        if keep is not None:
            gates[self.present] = scale
            for index in self.indices(keep):
                gates[index] = 1
        if off is not None:
            for index in self.indices(off):
                gates[index] = scale
        return remembering(gates, frozenset([part_words(self)]))

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        has_sources = any(layer.source for layer in self.layers)
        rows = [("layer", "heads", "width", "source" if has_sources else "")]
        for layer in self.layers:
            heads, source = str(len(layer.heads)), layer.source
            if tuple(layer.heads) != tuple(range(len(layer.heads))):
                heads += f" ({_span(layer.heads)})"
            if layer.shares is not None:
                source += f" (shares weights with {self.layers[layer.shares].name})"
            rows.append((layer.name, heads, str(layer.head_dim), source))
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    # `EdgeLayout` overrides the next three, which the functions `units_of`, `parts_in` and `explain_names` explain.

    def _units(self, row: int, head: int) -> tuple[Unit, ...]:
        return (Unit(self.layers[row], head),)

    @property
    def _parts(self) -> "Layout":
        return self

    def _explanations(self) -> list[str]:
        # The commonest names are explained first: heads, then whole parts, and then the pieces of those.
        whole = [part for part in reversed(all_parts()) if part.is_whole]
        present = set(map(part_of, self.layers))
        present.update(host_part(layer.of) for layer in self.layers if layer.of)
        of_features = [part_of(layer) for layer in self.layers if layer.of][:1]
        ordered = dict.fromkeys([HEAD, *whole, *all_parts(), *of_features])
        return [part.explanation for part in ordered if part in present]

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {layer.name: row for row, layer in enumerate(self.layers)}

    def _matching(self, pattern: Name) -> list[tuple[int, int]]:
        names = fnmatch.filter(self.names, pattern.subject)
        if pattern.subject != "*" and FEATURE_MARK not in pattern.subject:
            # `mlp.*` stands for the MLPs, and not also for their features.
            names = [name for name in names if FEATURE_MARK not in name]
        if not names:
            self._refuse_absent_part(pattern)
            first, last = self.names[0], self.names[-1]
            raise ValueError(f"nothing matches {pattern.subject!r}: the names run from {first} to {last}")
        return [self._find(Name(name)) for name in names]

    def _find(self, name: Name) -> tuple[int, int]:
        if FEATURE_MARK in name.subject:
            return self._find_feature(name)
        words = _words(name.subject)
        row = self._rows.get(".".join(words))
        if row is not None and part_of(self.layers[row]).is_whole:
            return row, 0

        row = self._rows.get(".".join(words[:-1]))
        if row is not None and not part_of(self.layers[row]).is_whole and _is_number(words[-1]):
            layer, number = self.layers[row], int(words[-1])
            place = bisect_left(layer.heads, number)
            if number not in layer.heads[place : place + 1]:
                unit = part_of(layer).unit
                raise ValueError(
                    f"unknown {unit} {name.subject!r}: layer {layer.name} has {unit}s {_span(layer.heads)}"
                )
            return row, number

        self._refuse_absent_part(name)
        raise ValueError(f"unknown head {name.subject!r}: write LAYER.HEAD, where the layers are {self._known_rows()}")

    def _find_feature(self, name: Name) -> tuple[int, int]:
        host, _, number = name.subject.partition(FEATURE_MARK)
        row = self._rows.get(f"{'.'.join(_words(host))}{FEATURE_MARK}*")
        if row is None:
            self._refuse_absent_dictionary(name)
        layer = self.layers[row]
        if not _is_number(number) or int(number) not in layer.heads:
            raise ValueError(f"unknown feature {name.subject!r}: {layer.of} has features {_span(layer.heads)}")
        return row, int(number)

    def _refuse_absent_dictionary(self, name: Name) -> NoReturn:
        hosts = ", ".join(layer.of for layer in self.layers if layer.of)
        known = f"the dictionaries are for {hosts}" if hosts else "there is no dictionary"
        raise _AbsentPart(
            f"{name.subject!r} is not among the features that are gated, since {known}: in Python, list "
            "Features(part, encode, decode) among the parts"
        )

    def _known_rows(self) -> str:
        """Describe the rows for an error message, as a range for each part and stack, and then each dictionary."""
        groups: dict[tuple[str, str], list[str]] = {}
        for layer in self.layers:
            if not layer.of:
                groups.setdefault((layer.part, layer.stack), []).append(layer.name)
        ranges = [f"{names[0]} to {names[-1]}" for names in groups.values()]
        known = ", ".join([*ranges, *(layer.name for layer in self.layers if layer.of)])
        if any(part_of(layer).is_whole for layer in self.layers):
            known += "; an MLP or a residual stream has no HEAD"
        return known

    def _refuse_absent_part(self, name: Name) -> None:
        """Raise a helpful error if a name is unknown only because its kind of part was not asked for."""
        if FEATURE_MARK in name.subject and not any(layer.of for layer in self.layers):
            self._refuse_absent_dictionary(name)
        part = name.subject.partition(".")[0]
        if name.ends is not None:
            part = EDGE
        elif _is_number(part):
            part = HEAD.name
        is_absent = all(part not in (layer.part, layer.stack) for layer in self.layers)
        if is_absent and part in (*gateable_parts(), EDGE):
            raise _AbsentPart(f"{name.subject!r} is not among the parts that are gated: {self._how_to_gate(part)}")

    def _how_to_gate(self, part: str) -> str:
        if part == EDGE:
            return f'ask for it, as in `parts="{part}"`'
        if hosts := [layer.of for layer in self.layers if layer.of]:
            return f'add "{part}" to the list of parts, or name a feature, such as "{hosts[0]}{FEATURE_MARK}0"'
        together = ",".join(dict.fromkeys([*(layer.part for layer in self.layers), part]))
        advice = f'ask for it, as in `parts="{part}"`, or beside the others, as in `parts="{together}"`'
        # Only a layer that was found in a user's function has a source.
        if any(layer.source for layer in self.layers):
            advice += f'. If the function does not show it, name it with mark(..., part="{part}")'
        return advice


class _AbsentPart(ValueError):
    """A name is of a kind of part that has no gates in this layout."""


def with_feature_rows(of_hosts: Layout, selection: Selection) -> Layout:
    """Turn the layout of `selection.with_hosts()` into that of `selection`. Features come just before their host."""
    rows = []
    for host in of_hosts.layers:
        rows += [row for _, row in features_in(host, selection)]
        if part_of(host) in selection.parts:
            rows.append(host)
    return Layout(tuple(rows))


def only_heads(layout: Layout, names: HeadNames, user: str) -> list[tuple[int, int]]:
    """Find some heads as `layout.indices` does. `user` names the caller, such as "attention", if a name is no head."""
    try:
        return layout.indices(names)
    except _AbsentPart:
        raise ValueError(f"{user} takes only heads: leave out the other parts") from None


def units_of(layout: Layout, row: int, column: int) -> tuple[Unit, ...]:
    """What the gate at `[row, column]` belongs to: one unit, or the sender and the receiver of an edge."""
    return layout._units(row, column)


def parts_in(layout: Layout) -> Layout:
    """Lay out the parts of the model that a layout is about. For edges, these are the senders."""
    return layout._parts


def explain_names(layout: Layout) -> list[str]:
    """Return a clause for each kind of name in a layout, with which a report explains it."""
    return layout._explanations()


def part_words(layout: Layout) -> tuple[str, ...]:
    """Say what a layout gates, in the words that a stored run has for `parts=`."""
    if layout.unit == EDGE:
        return (EDGE,)
    return tuple(dict.fromkeys(layer.name if layer.of else layer.part for layer in layout.layers))


def warning_of_other_parts(gates: object, layout: Layout) -> str | None:
    """Point out gates that `Layout.gates` made for other parts than those of this layout, though their shape fits.

    Some programs reuse the gates of heads for queries on purpose, so such gates cannot be refused.
    """
    own = part_words(layout)
    theirs = made_for_other_parts(gates, own)
    if theirs is None:
        return None
    return (
        f"these gates were made for the parts {','.join(theirs)}, but here they act on {','.join(own)}: make them "
        "from the layout of the parts that are gated, or if this is what you mean, pass np.array(gates)"
    )


def count_of(layout: Layout) -> str:
    """Say how many gates a layout has, as in `144 heads in 12 layers` or `32,491 edges`."""
    if layout.unit == "head":
        return f"{layout.size} heads in {len(layout)} layers"
    return f"{layout.size:,} {layout.unit}s"


def _without_position(name: Name) -> Name:
    if name.position is not None:
        raise ValueError(f"{str(name)!r} names a head at one position, which has no place here: leave out the @ part")
    return name


def _words(subject: str) -> list[str]:
    """Split a name at its dots. The default stack may be spelt out, and numbers may have leading zeros."""
    words = [str(int(word)) if _is_number(word) else word for word in subject.split(".")]
    return [word for word in words if word != DEFAULT_STACK] or [""]


def _is_number(word: str) -> bool:
    return word.isascii() and word.isdecimal()


def _span(heads: Sequence[int]) -> str:
    """Write ascending numbers briefly, as in `0 to 11` or `0, 2, 3`."""
    if len(heads) > 2 and heads[-1] - heads[0] == len(heads) - 1:
        return f"{heads[0]} to {heads[-1]}"
    if len(heads) > _MOST_NUMBERS_LISTED:
        return f"{heads[0]} to {heads[-1]}, with gaps"
    return ", ".join(map(str, heads)) or "none"
