"""The protocol by which a supplier lets the values of its parts be read.

A supplier writes one pass for each batch of examples. Only the rows whose gates are not all 1 are sites in it, and a
`Tap` says where each wanted row's value is, and which token is which.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from .._parts import Layer, Layout
from .._support.pytrees import PyTree
from .calls import run, with_gates
from .stages import Call, ChainRequest, Key, Site, loaded, site_gates

Projection = Callable[[np.ndarray, Sequence[int]], np.ndarray]
"""A function from a row's `(token, unit, dim)` value and some columns to what those write: `(column, token, width)`."""


def projected(matrix: np.ndarray, value: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """Project some columns of a value by a `(unit, dim, width)` matrix. With that bound, this is a `Projection`."""
    return value[:, columns].swapaxes(0, 1) @ matrix[list(columns)].astype(np.float32)


class Tap(NamedTuple):
    """Where a pass has the `(*tokens, unit, dim)` value of one row, after that row's own gates."""

    key: Key
    example: np.ndarray
    position: np.ndarray
    """These two are as in a `Site`. The position is -1 for a token that is not to be read."""


@dataclass(frozen=True)
class TappedPass:
    """One batch's pass through a model, with a tap for each wanted row, by the row's name."""

    calls: Sequence[Call]
    given: Mapping[Key, PyTree]
    taps: Mapping[str, Tap]
    rows: Sequence[Layer]
    """The experiment's own rows, by which the sites are numbered."""
    n_examples: int
    least_bytes: int
    """An upper estimate of the memory that the pass needs."""

    def run(self, gates: Mapping[str, np.ndarray], place: Callable[[PyTree], PyTree]) -> dict[Key, PyTree]:
        """Run the calls as far as the last tap, and return the tapped values by key.

        `gates` has those of each gated row by its name, and `place` puts a list of arrays on a device.
        """
        keys = {tap.key for tap in self.taps.values()}
        reaching = [index for index, call in enumerate(self.calls) for step in call if keys.intersection(step.writes)]
        calls = self.calls[: max(reaching) + 1]
        steps = [step for call in calls for step in call]
        read = {key for step in steps for key in step.reads}
        given = loaded({key: value for key, value in self.given.items() if key in read})
        placed = dict(zip(given, place(list(given.values()))))
        sites = [step for step in steps if isinstance(step, Site)]
        gated = with_gates(placed, sites, lambda site: site_gates(site, gates[self.rows[site.layer].name]))
        return run(calls, gated, keep=keys)


class Reader(Protocol):
    """A source, opened at some parts that need not have gates in it."""

    @property
    def layout(self) -> Layout:
        """A row for each of those parts in each layer."""

    def passes(self, wanted: Collection[str], gated: Collection[str], request: ChainRequest) -> Iterator[TappedPass]:
        """Write passes over all examples, with a tap on each of the rows `wanted`, and a site on those `gated`."""

    def projections(self, rows: Sequence[Layer]) -> Mapping[str, tuple[Projection, int]]:
        """For each row of heads or neurons, by its name, return its projection and the width of the stream."""
