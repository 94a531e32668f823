"""The edges of a decoder: who sends, who receives, and how their gates are laid out.

Senders add to the residual stream, and are numbered in the order in which they do. Receivers read it. Each row of gates
serves one group of receivers, and holds every earlier sender for the first of them, then for the second, and so on.
With two heads in each layer:

    row      receivers         senders                  gates
    q.0      q.0.0  q.0.1      embed                    embed->q.0.0  embed->q.0.1
    mlp.0    mlp.0             embed  0.0  0.1          embed->mlp.0  0.0->mlp.0  0.1->mlp.0
    q.1      q.1.0  q.1.1      embed  0.0  0.1  mlp.0   embed->q.1.0  ...  mlp.0->q.1.0  embed->q.1.1  ...

Rows `k` and `v` are like `q`, and the last row is `out`.
"""

import fnmatch
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .attention import KEY, QUERY, VALUE
from .layer import DEFAULT_STACK, Layer, Unit
from .layout import Layout, count_of
from .names import ARROW, Name
from .selection import EDGE
from .stream import MLP, OUTPUT

EXPLANATION = (
    "8.6->q.9.9 is an edge: what head 6 of layer 8 adds, as the query of head 9.9 alone reads it; k and v are keys "
    "and values, embed is the input, and out the output"
)
"""A clause for a report, like `Part.explanation`."""


@dataclass(frozen=True, repr=False)
class EdgeLayout(Layout):
    """A layout whose units are edges. The `heads` of each row are the numbers of that row's edges."""

    senders: Layout
    receivers: tuple[tuple[Unit, ...], ...]
    """The receivers that each row of gates serves."""
    parallel: bool
    """Whether each MLP reads the stream from before its layer's attention."""

    @classmethod
    def of(cls, senders: Layout, parallel: bool) -> "EdgeLayout":
        """Lay out the edges between `senders`, which has the embedding and then each layer's heads and any MLP."""
        embedding, *others = senders.layers
        layers, receivers = [], []

        def add_row(receiving: Layer, n_senders: int) -> None:
            # As a tuple, a large model's millions of numbers would take memory and time.
            edges = range(len(receiving.heads) * n_senders)
            layers.append(replace(receiving, heads=edges, head_dim=embedding.head_dim))
            receivers.append(tuple(Unit(receiving, number) for number in receiving.heads))

        # `n_before` counts the senders so far, and `n_entering` those that came before the latest layer's attention.
        n_before = 1
        n_layers = n_entering = 0
        for sender in others:
            if sender.part == MLP.name:
                add_row(sender, n_entering if parallel else n_before)
            else:
                n_layers, n_entering = n_layers + 1, n_before
                for part in (QUERY, KEY, VALUE):
                    add_row(replace(sender, part=part.name), n_before)
            n_before += len(sender.heads)
        add_row(Layer(DEFAULT_STACK, n_layers, (0,), embedding.head_dim, part=OUTPUT.name), n_before)
        return cls(tuple(layers), senders, tuple(receivers), parallel)

    @cached_property
    def shape(self) -> tuple[int, int]:
        return len(self.layers), max(len(layer.heads) for layer in self.layers)

    @property
    def unit(self) -> str:
        return EDGE

    @property
    def fits_map(self) -> bool:
        return False

    @property
    def has_every_mlp(self) -> bool:
        """Whether each layer has an MLP. A reader of format 2 takes that for granted."""
        return 2 * sum(layer.part == MLP.name for layer in self.senders.layers) == len(self.senders) - 1

    def n_senders(self, row: int) -> int:
        """The number of senders that come before the receivers of a row."""
        return len(self.layers[row].heads) // max(1, len(self.receivers[row]))

    def name(self, row: int, head: int) -> str:
        receiver, sender = divmod(head, self.n_senders(row))
        return f"{self.sender_names[sender]}{ARROW}{self._receiver_names[row][receiver]}"

    @cached_property
    def sender_units(self) -> list[Unit]:
        return [Unit(layer, number) for layer in self.senders.layers for number in layer.heads]

    @cached_property
    def sender_names(self) -> list[str]:
        return self.senders.names

    @cached_property
    def sender_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.sender_names)}

    @cached_property
    def receiver_places(self) -> dict[str, tuple[int, int]]:
        """For each receiver's name, its row and its index among the receivers of that row."""
        rows = enumerate(self._receiver_names)
        return {name: (row, index) for row, names in rows for index, name in enumerate(names)}

    def receivers_like(self, pattern: str) -> list[str]:
        """The receivers that a name or a pattern stands for. It is an error if there is none."""
        found = fnmatch.filter(self.receiver_places, pattern)
        if not found:
            raise ValueError(
                f"unknown receiver {pattern!r}: they are q.LAYER.HEAD, k.LAYER.HEAD, v.LAYER.HEAD, mlp.LAYER and out, "
                f"up to {list(self.receiver_places)[-3]}"
            )
        return found

    def into(self, receiver: str) -> np.ndarray:
        """The row and the column of each edge into a receiver, as `(senders, 2)`, in the order of the senders."""
        row, index = self.receiver_places[receiver]
        count = self.n_senders(row)
        return np.stack([np.full(count, row), index * count + np.arange(count)], axis=1)

    @cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The two nodes that each edge in `names` joins, as numbers of senders.

        A query, key or value counts as the head that it belongs to. `out` is numbered after the last sender.
        """
        sources, targets = [], []
        for row, receivers in enumerate(self.receivers):
            for receiver in receivers:
                owner = self.sender_numbers.get(receiver.owner.name, len(self.sender_names))
                sources.append(np.arange(self.n_senders(row)))
                targets.append(np.full(self.n_senders(row), owner))
        return np.concatenate(sources), np.concatenate(targets)

    @cached_property
    def receiver_numbers(self) -> np.ndarray:
        """For each edge in `names`, the index of its receiver in `receiver_places`."""
        counts = [self.n_senders(row) for row, _ in self.receiver_places.values()]
        return np.repeat(np.arange(len(counts)), counts)

    def connected(self, kept: np.ndarray) -> np.ndarray:
        """Reduce `kept`, a mask over `names`, to the edges that lie on a path of kept edges from `embed` to `out`."""
        sources, targets = self.ends
        n_nodes = len(self.sender_names) + 1
        joined = np.zeros((n_nodes, n_nodes), bool)
        joined[sources[kept], targets[kept]] = True

        # Edges lead only to higher numbers, so one pass in each direction settles every node.
        is_fed, is_read = np.zeros((2, n_nodes), bool)
        is_fed[0] = is_read[-1] = True
        for node in range(1, n_nodes):
            is_fed[node] = (joined[:, node] & is_fed).any()
        for node in reversed(range(n_nodes - 1)):
            is_read[node] = (joined[node] & is_read).any()
        return kept & is_fed[sources] & is_read[targets]

    def __repr__(self) -> str:
        return f"{count_of(self)}, from {len(self.sender_names):,} senders to {len(self.receiver_places):,} receivers"

    @cached_property
    def _receiver_names(self) -> list[list[str]]:
        return [[receiver.name for receiver in receivers] for receivers in self.receivers]

    @property
    def _example(self) -> str:
        return self.name(len(self) - 1, 0)

    @property
    def _parts(self) -> Layout:
        return self.senders

    def _explanations(self) -> list[str]:
        return [EXPLANATION]

    def _units(self, row: int, head: int) -> tuple[Unit, ...]:
        receiver, sender = divmod(head, self.n_senders(row))
        return self.sender_units[sender], self.receivers[row][receiver]

    def _find(self, name: Name) -> tuple[int, int]:
        if name.ends is None:
            raise ValueError(f"{name.subject!r} is no edge: write SENDER->RECEIVER, as in {self._example}")
        sender, receiver = name.ends
        if sender not in self.sender_numbers:
            raise ValueError(
                f"unknown sender in {name.subject!r}: they are embed, LAYER.HEAD and mlp.LAYER, up to "
                f"{self.sender_names[-1]}"
            )
        if receiver not in self.receiver_places:
            receiver, *others = self.receivers_like(receiver)
            if others:
                raise ValueError(f"{name.subject!r} stands for several edges: name one, or use layout.indices")
        row, index = self.receiver_places[receiver]
        number = self.sender_numbers[sender]
        if number >= self.n_senders(row):
            raise ValueError(f"there is no edge {name}: {receiver} reads the stream before {sender} adds to it")
        return row, index * self.n_senders(row) + number

    def _matching(self, pattern: Name) -> list[tuple[int, int]]:
        """Match each end on its own, so that the edges of a large model need not all be named."""
        ends = ("*", "*") if pattern.subject == "*" else pattern.ends
        if ends is None:
            raise ValueError(
                f"{pattern.subject!r} is no pattern of edges: write both ends, as in '*->q.1.0' or '0.*->*'"
            )
        senders = np.array([self.sender_numbers[name] for name in fnmatch.filter(self.sender_names, ends[0])], int)
        found: list[tuple[int, int]] = []
        for receiver in self.receivers_like(ends[1]):
            edges = self.into(receiver)
            earlier_senders = senders[senders < len(edges)]
            found += map(tuple, edges[earlier_senders].tolist())
        if not found:
            raise ValueError(f"no edge matches {pattern.subject!r}: they are named as {self._example} is")
        return found
