"""The measured edges of a result as a graph, and which of them a drawing shows.

A drawing has room for a few dozen edges. The largest alone would leave nodes that nothing feeds, or that feed nothing.
So each edge is taken together with a path from `embed` to its sender, and one from its receiver to `out`:

    edges, largest first    drawn after each
    8.6->q.9.9              embed->v.8.6, 8.6->q.9.9, 9.9->out
    7.9->q.9.9              those, with embed->v.7.9 and 7.9->q.9.9
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .._parts import Layout, Unit, units_of
from .._parts.attention import KEY, QUERY, VALUE
from .._parts.edges import EdgeLayout
from .._parts.stream import EMBEDDING, OUTPUT

HEAD_INPUTS = QUERY.name, KEY.name, VALUE.name
ONLY_INPUT = "in"
"""The input of an MLP or of the output, which have just one."""

# On a path, an edge whose effect is zero counts as one that has this share of the largest effect.
_LEAST_SHARE = 1e-6


class Edge(NamedTuple):
    name: str
    sender: str
    receiver: str
    """The node that reads it, such as `9.9` for the edge `8.6->q.9.9`."""
    input: str
    """Which input of that node reads it: one of `HEAD_INPUTS`, or `ONLY_INPUT`."""
    effect: float

    @property
    def size(self) -> float:
        return abs(self.effect) if math.isfinite(self.effect) else 0.0

    @property
    def sign(self) -> int:
        """The sign of the effect, which decides its colour. It is 0 for an effect that is not finite."""
        return int(math.copysign(1, self.effect)) if self.size else 0


@dataclass(frozen=True)
class EdgeGraph:
    """Some edges of a model, each with the effect of changing it alone."""

    layout: Layout
    effects: Mapping[str, float]
    most_drawn: int
    is_circuit: bool
    """Whether these are the edges that a search kept. Otherwise they are all that was measured."""

    @cached_property
    def edges(self) -> list[Edge]:
        """The edges, with the largest effect first."""
        edges = []
        for name, (sender, receiver) in self._ends.items():
            read_by = receiver.part.name if receiver.part.belongs_to_head else ONLY_INPUT
            edges.append(Edge(name, sender.name, receiver.owner.name, read_by, self.effects[name]))
        return sorted(edges, key=lambda edge: -edge.size)

    @cached_property
    def inputs(self) -> dict[str, tuple[str, ...]]:
        """The inputs of each node that has an edge, in the order in which the model computes the nodes."""
        assert isinstance(self.layout, EdgeLayout)
        nodes = {end.owner.name: end.owner for ends in self._ends.values() for end in ends}
        turns = self.layout.sender_numbers  # Only the output is no sender, and it comes last.
        inputs = {}
        for node in sorted(nodes.values(), key=lambda node: turns.get(node.name, len(turns))):
            if node.part is EMBEDDING:
                inputs[node.name] = tuple[str, ...]()
            else:
                inputs[node.name] = HEAD_INPUTS if node.part.belongs_to_head else (ONLY_INPUT,)
        return inputs

    @cached_property
    def drawn(self) -> list[Edge]:
        """The edges that a drawing shows, with the largest effect first."""
        drawn: set[Edge] = set()
        joined: set[str] = set()
        towards_embed, towards_out = self._best_steps(backwards=True), self._best_steps(backwards=False)
        for edge in self.edges:
            if not (edge.size or self.is_circuit):
                break
            before, after = _path(edge.sender, towards_embed, joined), _path(edge.receiver, towards_out, joined)
            added = {*before, edge, *after} - drawn
            if drawn and len(drawn) + len(added) > self.most_drawn:
                break
            drawn |= added
            # Each of these nodes now has its paths in both directions, as far as any were measured.
            joined |= {node for each in added for node in (each.sender, each.receiver)}
        return [edge for edge in self.edges if edge in drawn]

    @cached_property
    def loose_ends(self) -> set[str]:
        """The drawn nodes that lack an input or an output, because the graph has no such edge."""
        senders, receivers = {edge.sender for edge in self.drawn}, {edge.receiver for edge in self.drawn}
        return (senders ^ receivers) - {EMBEDDING.name, OUTPUT.name}

    @cached_property
    def _ends(self) -> dict[str, tuple[Unit, ...]]:
        return {name: units_of(self.layout, *self.layout.index(name)) for name in self.effects}

    def _best_steps(self, backwards: bool) -> dict[str, tuple[Edge, str]]:
        """Give each node the first edge of its best path to `out`, or back to `embed`, and the node that it leads to.

        The best path has few edges, and large ones. A path that stops short is taken only if there is no other.
        """
        choices: dict[str, list[tuple[Edge, str]]] = {node: [] for node in self.inputs}
        for edge in self.edges:
            start, end = (edge.receiver, edge.sender) if backwards else (edge.sender, edge.receiver)
            choices[start].append((edge, end))
        goal = EMBEDDING.name if backwards else OUTPUT.name
        largest = max((edge.size for edge in self.edges), default=0) or 1.0

        # A cost says first whether the path stops short, and then how long it is.
        costs: dict[str, tuple[bool, float]] = {}
        steps = {}
        for node in self.inputs if backwards else reversed(self.inputs):
            costs[node] = node != goal, 0.0
            for edge, end in choices[node]:
                stops_short, length = costs[end]
                cost = stops_short, length + 1 - math.log(max(edge.size / largest, _LEAST_SHARE))
                if node not in steps or cost < costs[node]:
                    costs[node], steps[node] = cost, (edge, end)
        return steps


def _path(node: str, steps: Mapping[str, tuple[Edge, str]], joined: set[str]) -> list[Edge]:
    """Follow `steps` from a node, until they end or reach a node that is already `joined`."""
    path = []
    while node not in joined and node in steps:
        edge, node = steps[node]
        path.append(edge)
    return path
