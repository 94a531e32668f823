"""The values that `templates/graph.html` shows: a drawing of edges, and all that each node reads and feeds."""

import math
from typing import NamedTuple

import numpy as np

from .._scores.graph import HEAD_INPUTS, ONLY_INPUT, Edge, EdgeGraph
from .._scores.graph_layout import key_to, place

_READ_BY = dict(zip(HEAD_INPUTS, ("Its query reads", "Its key reads", "Its value reads"))) | {ONLY_INPUT: "It reads"}
# A circuit with more edges than this lists only the largest of each node, so that the page stays small. So does a
# sweep, in which a node reads every earlier one.
_MOST_LISTED_IN_FULL, _MOST_IN_A_LIST = 10_000, 12


class Link(NamedTuple):
    """An edge, as one of its ends lists it."""

    node: str
    """The node at the other end."""
    text: str
    effect: float
    is_drawn: bool

    @property
    def must_show(self) -> bool:
        """Whether a list that is cut keeps it. The rest are called smaller, which is untrue of one that is infinite."""
        return self.is_drawn or not math.isfinite(self.effect)


class Links(NamedTuple):
    heading: str
    shown: list[Link]
    n_more: int


class PageGraph:
    """A graph as a page shows it. With `only_named`, the run studied just the edges that its `only=` named."""

    def __init__(self, graph: EdgeGraph, ablating: str, only_named: bool = False) -> None:
        self._graph, self._drawn = graph, set(graph.drawn)
        self.placement, self.key = place(graph), " ".join(key_to(graph, ablating))
        self.empty_list = "nothing in the circuit" if graph.is_circuit else "no edge that was measured"
        if graph.is_circuit and only_named:
            self.key += " The edges that were not named are all on, and are not shown."
            self.empty_list = "none of the named edges"
        self.is_circuit, self.ablating = graph.is_circuit, ablating
        self._lists_all = graph.is_circuit and len(graph.edges) <= _MOST_LISTED_IN_FULL
        self.first_chosen = graph.drawn[0].receiver

    def nodes(self) -> dict[str, list[Links]]:
        """List what each node reads by each of its inputs, and then what it feeds, with the largest effects first."""
        graph = self._graph
        names = list(graph.inputs) if self._lists_all else [node.name for node in self.placement.nodes]
        reads: dict[tuple[str, str], list[Link]] = {}
        feeds: dict[str, list[Link]] = {}
        for edge in graph.edges:
            reads.setdefault((edge.receiver, edge.input), []).append(self._link(edge, edge.sender, edge.sender))
            feeds.setdefault(edge.sender, []).append(self._link(edge, edge.receiver, _receiving_end(edge)))

        found = {}
        for name in names:
            found[name] = [self._cut(_READ_BY[each], reads.get((name, each), [])) for each in graph.inputs[name]]
            if name in feeds:
                found[name].append(self._cut("It feeds", feeds[name]))
        return found

    @staticmethod
    def coordinates(points: np.ndarray) -> list[str]:
        return [f"{x:.1f},{y:.1f}" for x, y in points]

    def _link(self, edge: Edge, node: str, text: str) -> Link:
        return Link(node, text, edge.effect, edge in self._drawn)

    def _cut(self, heading: str, links: list[Link]) -> Links:
        if self._lists_all:
            return Links(heading, links, 0)
        shown = [link for index, link in enumerate(links) if index < _MOST_IN_A_LIST or link.must_show]
        return Links(heading, shown, len(links) - len(shown))


def _receiving_end(edge: Edge) -> str:
    return edge.receiver if edge.input == ONLY_INPUT else f"{edge.input}.{edge.receiver}"
