"""Token sequences as trees, so that text which several of them begin with is computed once.

Matrix products run over a flat list of nodes, which has no padding between prompts. Only attention needs
sequences again: `View` gathers nodes into equal blocks of queries, each with the keys that they can see.
Where sequences are long, that would copy each key many times, so they stay one block, which is computed in tiles.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._pytrees import node, static
from .scoring import Keys, Queries
from .sizes import round_up
from .tiling import Tiling

# Gathering a token costs about as much as scoring this many keys against it.
_GATHER_COST = 16


@dataclass(frozen=True)
class Span:
    """The queries `path[start:stop]`, and the nodes of their own forest or the encoder's that they see."""

    path: np.ndarray
    start: int
    stop: int
    context: np.ndarray | None = None


class Forest:
    """Nodes are numbered as they are added. A frozen node is one that no gate can change."""

    def __init__(self, causal: bool) -> None:
        self.causal = causal
        self.parent: list[int] = []
        self.depth: list[int] = []
        self.frozen: list[bool] = []
        self.content: list[Any] = []
        self.example: list[int] = []
        self.spans: list[Span] = []
        """Every node is in exactly one."""
        self._index: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self.parent)

    def add(
        self, content: Sequence[Hashable], tag: Hashable, example: int, frozen: int = 0, context: Any = None
    ) -> np.ndarray:
        """The nodes of a sequence, whose first `frozen` are frozen. Only sequences of one `tag` share nodes."""
        # Where later tokens affect earlier ones, only identical sequences may share.
        parent: Hashable = (tag,) if self.causal else (tag, tuple(content))
        first_new, path = len(self), list[int]()
        for depth, item in enumerate(content):
            parent = self._index.setdefault((parent, item, depth < frozen), len(self))
            if parent == len(self):
                self.parent.append(path[-1] if path else -1)
                self.depth.append(depth)
                self.frozen.append(depth < frozen)
                self.content.append(item)
                self.example.append(example)
            path.append(parent)
        nodes = np.array(path)
        start = len(path) - (len(self) - first_new)
        for a, b in ((start, frozen), (max(start, frozen), len(path))):
            if a < b:
                self.spans.append(Span(nodes, a, b, context))
        return nodes

    @cached_property
    def table(self) -> "Table":
        """Call this once all sequences are added."""
        size, low, taken = [1] * len(self), [0] * len(self), [0] * len(self) + [1]
        for index in reversed(range(len(self))):
            if self.parent[index] >= 0:
                size[self.parent[index]] += size[index]
        high = list(low)
        for index, parent in enumerate(self.parent):
            if self.causal or parent < 0:
                low[index] = taken[parent]
                high[index] = taken[parent] = low[index] + size[index]
                taken[index] = low[index] + 1
            else:
                low[index], high[index] = low[parent], high[parent]
        frozen = np.array(self.frozen, bool)
        row = np.where(frozen, np.cumsum(frozen), np.cumsum(~frozen)) - 1
        return Table(frozen, *(np.array(column, np.int32) for column in (row, self.depth, low, high)))


@dataclass(frozen=True)
class Table:
    frozen: np.ndarray
    row: np.ndarray
    """Each node's index among the frozen nodes, or among the others."""
    depth: np.ndarray
    low: np.ndarray
    high: np.ndarray
    """A query sees a key if `low[key] <= low[query] < high[key]`: the numbering is depth-first."""


@node
class GatheredKeys:
    rows: Any
    """`(block, key)`, into the list of keys."""
    keys: Keys


@node
class View:
    rows: Any
    """`(block, query)`, into the list of queries."""
    queries: Queries
    own: GatheredKeys | None
    """Keys computed in the same pass."""
    earlier: GatheredKeys | None
    """Keys from another pass: the frozen nodes', or the encoder's."""
    back: Any
    """`(queries,)`: where each one is in the blocks, laid end to end."""
    tiling: Tiling | None = static()


def blocks(spans: Sequence[Span], size: int) -> list[list[Span]]:
    """Cut and pack spans, in order, into blocks of at most `size` queries."""
    packed: list[list[Span]] = []
    room = 0
    for span in spans:
        for start in range(span.start, span.stop, size):
            piece = Span(span.path, start, min(start + size, span.stop), span.context)
            if piece.stop - start > room:
                packed.append([])
                room = size
            packed[-1].append(piece)
            room -= piece.stop - start
    return packed


def block_size(forest: Forest, spans: Sequence[Span]) -> int:
    """The number of queries per block that makes attention cheapest."""
    if not spans:
        return 1
    lengths = np.array([span.stop - span.start for span in spans])

    def cost(size: int) -> int:
        packed = blocks(spans, size)
        keys = max(len(_seen(forest, block)) for block in packed)
        return len(packed) * (size * keys + _GATHER_COST * (size + keys))

    longest, typical = int(lengths.max()), int(np.quantile(lengths, 0.9, method="lower"))
    sizes = {round_up(longest), round_up(typical), *(size for size in (32, 128) if size < lengths.sum())}
    return min(sorted(sizes), key=cost)


def _seen(forest: Forest, block: list[Span]) -> np.ndarray:
    return np.unique(np.concatenate([span.path[: span.stop if forest.causal else None] for span in block]))


def view(
    forest: Forest, spans: Sequence[Span], shape: int | Tiling, query_row: np.ndarray, encoder: Forest | None = None
) -> View:
    """Attention for `spans`, over their own forest, or over `encoder`. `query_row` numbers their nodes.

    `shape` is the number of queries in a block, or how to tile a single block that holds them all.
    """
    n_queries = sum(span.stop - span.start for span in spans)
    size, tiling = (max(1, n_queries), shape) if isinstance(shape, Tiling) else (shape, None)
    table, packed = forest.table, blocks(spans, size)
    rows, depth, mark = np.zeros((3, len(packed), size), np.int32)
    back = np.zeros(n_queries, np.int32)
    own, earlier = [], []
    for index, block in enumerate(packed):
        nodes = np.concatenate([span.path[span.start : span.stop] for span in block])
        used = np.s_[index, : len(nodes)]
        rows[used], depth[used], mark[used] = query_row[nodes], table.depth[nodes], table.low[nodes]
        back[query_row[nodes]] = index * size + np.arange(len(nodes))
        if encoder is None:
            seen = _seen(forest, block)
            elsewhere = table.frozen[seen] != table.frozen[nodes[0]]
            own.append(seen[~elsewhere])
            earlier.append(seen[elsewhere])
        else:
            contexts: list[Any] = [span.context for span in block]
            firsts = np.repeat([context[0] for context in contexts], [span.stop - span.start for span in block])
            mark[used] = encoder.table.low[firsts]
            earlier.append(np.unique(np.concatenate(contexts)))
    source = table if encoder is None else encoder.table
    own_keys = _keys(table, own) if encoder is None else None
    return View(rows, Queries(mark, depth), own_keys, _keys(source, earlier), back, tiling)


def _keys(table: Table, blocks: list[np.ndarray]) -> GatheredKeys:
    columns = np.zeros((4, len(blocks), max(map(len, blocks), default=0)), np.int32)
    for index, nodes in enumerate(blocks):
        columns[:, index, : len(nodes)] = (
            table.row[nodes],
            table.depth[nodes],
            table.low[nodes],
            table.high[nodes],
        )
    rows, depth, low, high = columns
    return GatheredKeys(rows, Keys(low, high, depth))
