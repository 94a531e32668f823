"""Place the nodes and edges of a graph, with Graphviz. The plot and the report both draw what this gives.

Lengths are in points, and y grows downwards. The embedding is at the top and the output at the bottom.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from .graph import HEAD_INPUTS, Edge, EdgeGraph

FONT_SIZE, SMALL_FONT_SIZE = 12, 10
_CELL_WIDTH, _CELL_HEIGHT, _NAME_HEIGHT, _PLAIN_WIDTH = 30, 15, 18, 60
# Graphviz takes whole points, so a head's width must divide among its three inputs.
_LETTER_WIDTH = 9
# Graphviz is told that each node is this much taller at both ends. So a passing edge keeps clear of the node, and there
# is room for the head of an arrow.
_CLEARANCE = 7
_MARGIN, _MOST_IN_A_ROW = 6, 5


class Box(NamedTuple):
    text: str
    left: float
    top: float
    width: float
    height: float

    @property
    def centre(self) -> tuple[float, float]:
        return self.left + self.width / 2, self.top + self.height / 2


class PlacedNode(NamedTuple):
    name: str
    outline: Box
    label: Box
    cells: list[Box]
    """The inputs, which stand above the label: a query, a key and a value for a head, and none for the embedding."""
    is_loose: bool


class PlacedEdge(NamedTuple):
    edge: Edge
    curve: np.ndarray
    """The start of a cubic spline, and then three points for each of its pieces, as `(points, 2)`."""
    arrowhead: np.ndarray
    width: float


class Placement(NamedTuple):
    width: float
    height: float
    nodes: list[PlacedNode]
    edges: list[PlacedEdge]
    """The smallest effect comes first, so that larger ones are drawn over it."""


def place(graph: EdgeGraph) -> Placement:
    """Lay out the drawn part of a graph, so that no edge touches a node that is not one of its ends."""
    import pygraphviz

    rows = _rows_of_nodes(graph)
    names = list(rows)
    dot = pygraphviz.AGraph(directed=True, strict=False, nodesep=0.14, ranksep=0.3)
    for name in names:
        dot.add_node(name, shape="plain", label=_blank_table(name, graph.inputs[name]))
    for edge in graph.drawn:
        ports = {"tailport": "out:s", "headport": f"{edge.input}:n"}
        span = rows[edge.receiver] - rows[edge.sender]
        dot.add_edge(edge.sender, edge.receiver, key=edge.name, dir="none", minlen=span, **ports)
    dot.layout("dot")

    def points(item: Any) -> np.ndarray:
        return np.array([pair.split(",") for pair in item.attr["pos"].split()], float) * (1, -1)

    centres = {name: points(dot.get_node(name))[0] for name in names}
    curves = {edge: points(dot.get_edge(edge.sender, edge.receiver, key=edge.name)) for edge in graph.drawn}
    sizes = {name: np.array(_size(name, graph.inputs[name])) for name in names}
    corners = [centres[name] + side * sizes[name] / 2 for name in names for side in (-1, 1)]
    everything = np.vstack([*corners, *curves.values()])
    origin = everything.min(axis=0) - _MARGIN
    width, height = everything.max(axis=0) + _MARGIN - origin

    undrawn = _count_undrawn_inputs(graph)
    nodes = {name: _placed_node(graph, name, centres[name] - origin, undrawn) for name in names}
    largest = graph.drawn[0].size or 1.0
    edges = [_placed_edge(edge, curves[edge] - origin, nodes, largest) for edge in reversed(graph.drawn)]
    return Placement(width, height, list(nodes.values()), edges)


def _rows_of_nodes(graph: EdgeGraph) -> dict[str, int]:
    """Fill rows with the drawn nodes, in the order of the model. Left to itself, Graphviz makes very wide rows."""
    joined = {(edge.sender, edge.receiver) for edge in graph.drawn}
    drawn = {node for pair in joined for node in pair}
    rows: list[list[str]] = [[]]
    for node in graph.inputs:
        if node not in drawn:
            continue
        if len(rows[-1]) == _MOST_IN_A_ROW or any((other, node) in joined for other in rows[-1]):
            rows.append([])
        rows[-1].append(node)
    return {node: number for number, row in enumerate(rows) for node in row}


def _blank_table(name: str, inputs: tuple[str, ...]) -> str:
    """Describe a node to Graphviz, with a port for each input. It has no text, so the layout needs no fonts."""
    width, _ = _size(name, inputs)
    ports = inputs or ("none",)
    top = "".join(
        f'<td port="{port}" width="{width // len(ports)}" height="{_CELL_HEIGHT + _CLEARANCE}"></td>' for port in ports
    )
    bottom = f'<td port="out" colspan="{len(ports)}" height="{_NAME_HEIGHT + _CLEARANCE}"></td>'
    return f'<<table border="0" cellborder="0" cellspacing="0" cellpadding="0"><tr>{top}</tr><tr>{bottom}</tr></table>>'


def _size(name: str, inputs: tuple[str, ...]) -> tuple[int, int]:
    """Return the width and the height of a node. A long name, such as `mlp.decoder.10`, widens it."""
    usual_width = len(inputs) * _CELL_WIDTH if inputs == HEAD_INPUTS else _PLAIN_WIDTH
    return max(usual_width, len(name) * _LETTER_WIDTH), _CELL_HEIGHT + _NAME_HEIGHT


def _count_undrawn_inputs(graph: EdgeGraph) -> Counter[tuple[str, str]]:
    """Count a circuit's edges that are not drawn, by the node and the input that read them."""
    if not graph.is_circuit:
        return Counter()  # In the whole model, every node reads all the earlier ones.
    return Counter((edge.receiver, edge.input) for edge in set(graph.edges) - set(graph.drawn))


def _placed_node(graph: EdgeGraph, name: str, centre: np.ndarray, undrawn: Counter[tuple[str, str]]) -> PlacedNode:
    inputs = graph.inputs[name]
    width, height = _size(name, inputs)
    left, top = centre[0] - width / 2, centre[1] - height / 2
    outline = Box(name, left, top, width, height)

    cells = []
    for index, each in enumerate(inputs):
        text = f"{each}+{undrawn[name, each]}" if undrawn[name, each] else each
        cells.append(Box(text, left + index * width / len(inputs), top, width / len(inputs), _CELL_HEIGHT))
    label = Box(name, left, top + _CELL_HEIGHT, width, _NAME_HEIGHT) if cells else outline
    return PlacedNode(name, outline, label, cells, name in graph.loose_ends)


def _placed_edge(edge: Edge, curve: np.ndarray, nodes: dict[str, PlacedNode], largest: float) -> PlacedEdge:
    """Extend a curve across the clearance at both ends: by a straight piece at the start, and an arrow at the end."""
    sender, receiver = nodes[edge.sender].outline, nodes[edge.receiver].outline
    start = np.array([curve[0, 0], sender.top + sender.height])
    width = 0.6 + 3.4 * (edge.size / largest) ** 0.5
    (x, y), half = curve[-1], 2 + width / 2
    arrowhead = np.array([(x - half, y), (x + half, y), (x, receiver.top)])
    return PlacedEdge(edge, np.vstack([start, start, curve[0], curve]), arrowhead, width)


def key_to(graph: EdgeGraph, ablating: str) -> list[str]:
    """Say how to read a drawing. `ablating` is the word for what was done to each edge."""
    n_drawn, n_edges = len(graph.drawn), len(graph.edges)
    whole = f"the circuit's {n_edges:,} edges" if graph.is_circuit else f"the {n_edges:,} measured edges"
    sentences = ["Each box is a head, an MLP, the input (embed) or the output (out), and 9.6 is head 6 of layer 9."]
    if n_drawn < n_edges:
        sentences.append(
            f"This shows {n_drawn} of {whole}: those with the largest effects, and any that join them to the input "
            "and the output."
        )
    sentences.append(f"An arrow is red if {ablating} that edge alone lowers the metric, and blue if it raises it.")
    if largest := graph.drawn[0].size:
        sentences.append(f"The wider it is, the larger that effect, up to {largest:.3g}.")
    if not all(edge.sign for edge in graph.drawn):
        sentences.append("A grey arrow's effect is zero, or is not finite.")
    sentences.append("An arrow into a head ends at its query (q), key (k) or value (v).")
    if graph.is_circuit and n_drawn < n_edges:
        sentences.append("A mark such as q+2 counts further inputs, which are not drawn.")
    if graph.loose_ends:
        reason = "its other edges were no part of the search" if graph.is_circuit else "none was measured"
        sentences.append(f"A dashed box lacks an input or an output here, because {reason}.")
    return sentences
