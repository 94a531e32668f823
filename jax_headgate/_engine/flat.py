"""The flat order of a layout's gates.

A *unit* is whatever has one gate: a head, an MLP, a neuron or an edge. Users see gates and effects as a *map*, which is
a rectangle as wide as the widest row. The engine and the analyses number the units in the order of `layout.names`
instead, so that a narrow row costs nothing for standing beside a wide one:

    row        heads           map          units
    0          0 2             x . x .      0 1
    neuron.0   0 1 2 3         x x x x      2 3 4 5
    mlp.0      0               x . . .      6

A unit's *column* is its index within its own row, and so on the head axis of that row's sites. Its *cell* is its row
and its head number, which index a map. Above, unit 1 has column 1 and the cell `(0, 2)`.
"""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from .._parts import Layout


class FlatLayout:
    """This converts between the numbers of a layout's units and their places in its rows."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.starts = np.cumsum([0, *(len(layer.heads) for layer in layout.layers)])
        """The first unit of each row, and then the number of units."""

    def row(self, row: int) -> slice:
        """Return the slice of a flat axis that holds one row's units."""
        return slice(self.starts[row], self.starts[row + 1])

    def width(self, row: int) -> int:
        """Return the number of units in a row."""
        return len(self.layout.layers[row].heads)

    def rows_of(self, units: np.ndarray) -> np.ndarray:
        """Return the row of each unit."""
        return np.searchsorted(self.starts, units, side="right") - 1

    def units_at(self, cells: Iterable[tuple[int, int]]) -> np.ndarray:
        """Return the unit in each cell, such as those that `Layout.indices` gives."""
        layers, starts = self.layout.layers, self.starts.tolist()
        return np.array([starts[row] + bisect_left(layers[row].heads, head) for row, head in cells], int)

    def cells_of(self, units: np.ndarray) -> list[tuple[int, int]]:
        """Return the row and the head number of each unit."""
        layers, rows = self.layout.layers, self.rows_of(units)
        columns = units - self.starts[rows]
        return [(row, layers[row].heads[column]) for row, column in zip(rows.tolist(), columns.tolist())]

    def flatten(self, maps: np.ndarray) -> np.ndarray:
        """Turn a stack of maps, `(count, layers, heads, ...)`, into `(count, units, ...)`."""
        rows = [maps[:, row, np.array(layer.heads, int)] for row, layer in enumerate(self.layout.layers)]
        return np.concatenate(rows, axis=1)

    def to_map(self, units: np.ndarray, values: np.ndarray, elsewhere: float | bool = np.nan) -> np.ndarray:
        """Spread `values`, which has an entry for each of `units`, over a `(layers, heads, ...)` map."""
        spread = np.full((*self.layout.shape, *values.shape[1:]), elsewhere, values.dtype)
        rows, heads = np.array(self.cells_of(units), int).reshape(-1, 2).T
        spread[rows, heads] = values
        return spread
