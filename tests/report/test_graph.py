"""The drawing of a graph of edges."""

from dataclasses import replace

import numpy as np
import pytest
from report import samples
from report.reading import words

from jax_headgate._parts import Layer, Layout
from jax_headgate._parts.edges import EdgeLayout
from jax_headgate._report.graph import PageGraph
from jax_headgate._report.page import page
from jax_headgate._scores.graph import EdgeGraph
from jax_headgate._scores.graph_layout import key_to, place


def edges_of(n_layers, n_heads):
    rows = [Layer("attn", 0, (0,), 8, part="embed")]
    for i in range(n_layers):
        rows += [Layer("attn", i, tuple(range(n_heads)), 4), Layer("attn", i, (0,), 8, part="mlp")]
    return EdgeLayout.of(Layout(tuple(rows)), parallel=False)


LAYOUT = edges_of(6, 4)


def random_circuit(seed):
    rng = np.random.default_rng(seed)
    kept = LAYOUT.connected(rng.random(LAYOUT.size) < rng.uniform(0.12, 0.4))
    effects = {name: rng.normal() ** 3 for name, is_kept in zip(LAYOUT.names, kept) if is_kept}
    return EdgeGraph(LAYOUT, effects, most_drawn=60, is_circuit=True)


def points_on(curve):
    """Evaluate each cubic piece of a spline by its definition."""
    t = np.linspace(0, 1, 200)[:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    return np.vstack([weights @ curve[start : start + 4] for start in range(0, len(curve) - 1, 3)])


def distance(points, box):
    """How far the nearest point is from a box, along x or y. It is negative inside the box."""
    return (np.abs(points - box.centre) - (box.width / 2, box.height / 2)).max(axis=1).min()


@pytest.mark.parametrize("seed", range(12))
def test_no_edge_touches_a_node_that_is_not_its_end_and_each_ends_at_its_own_input(seed):
    placement = place(random_circuit(seed))
    nodes = {node.name: node for node in placement.nodes}
    for edge, curve, arrowhead, width in placement.edges:
        points = points_on(curve)
        for name in nodes.keys() - {edge.sender, edge.receiver}:
            assert distance(points, nodes[name].outline) > width / 2, (edge.name, name)
        assert distance(curve[:1], nodes[edge.sender].outline) == pytest.approx(0, abs=0.01)

        receiver = edge.name.partition("->")[2]
        wanted = receiver[0] if receiver[0] in "qkv" else "in"
        [touched] = [cell for cell in nodes[edge.receiver].cells if distance(arrowhead[-1:], cell) < 0.01]
        assert touched.text.partition("+")[0] == wanted
        assert points.min() >= 0 and (points.max(axis=0) <= (placement.width, placement.height)).all()


@pytest.mark.parametrize("seed", range(12))
def test_the_drawn_edges_lie_on_paths_from_the_input_to_the_output_and_the_others_are_counted(seed):
    graph = random_circuit(seed)
    drawn = {edge.name for edge in graph.drawn}
    is_drawn = np.isin(LAYOUT.names, list(drawn))
    assert (LAYOUT.connected(is_drawn) == is_drawn).all() and not graph.loose_ends
    assert min(len(graph.effects), 50) <= len(drawn) <= 60
    assert drawn >= set(sorted(graph.effects, key=lambda name: -abs(graph.effects[name]))[:8])

    for node in place(graph).nodes:
        for cell in node.cells:
            part, _, n_more = cell.text.partition("+")
            receiver = node.name if part == "in" else f"{part}.{node.name}"
            assert int(n_more or 0) == sum(name.endswith(f"->{receiver}") for name in graph.effects.keys() - drawn)


def test_every_edge_of_a_circuit_is_listed_at_both_its_ends():
    graph = random_circuit(1)
    read, fed = {}, {}
    for node, lists in PageGraph(graph, "ablating").nodes().items():
        for heading, links, _ in lists:
            part = {"query": "q.", "key": "k.", "value": "v."}.get(heading.split()[1], "")
            for link in links:
                if heading == "It feeds":
                    fed[f"{node}->{link.text}"] = link.effect
                else:
                    read[f"{link.text}->{part}{node}"] = link.effect
    assert read == fed == graph.effects and len(read) > len(graph.drawn)


def test_a_node_whose_input_was_not_measured_is_marked():
    effects = {"1.0->out": -1.0, "embed->v.1.0": 0.0, "2.1->out": 0.5, "embed->v.3.3": 0.0}
    graph = EdgeGraph(LAYOUT, effects, most_drawn=30, is_circuit=False)
    assert [edge.name for edge in graph.drawn] == ["1.0->out", "2.1->out", "embed->v.1.0"]
    assert [node.name for node in place(graph).nodes if node.is_loose] == ["2.1"]
    assert "dashed" in PageGraph(graph, "ablating").key


def test_the_nodes_of_several_stacks_are_in_the_order_of_the_model():
    rows = [Layer("lower", 0, (0,), 8, part="embed"), Layer("lower", 0, (0,), 4), Layer("lower", 1, (3,), 4)]
    layout = EdgeLayout.of(Layout((*rows, Layer("upper", 0, (0,), 4))), parallel=False)
    graph = EdgeGraph(layout, dict.fromkeys(layout.names, 1.0), most_drawn=60, is_circuit=True)
    assert [node.name for node in place(graph).nodes] == ["embed", "lower.0.0", "lower.1.3", "upper.0.0", "out"]


def test_an_edge_that_is_not_finite_is_not_passed_off_as_a_small_one():
    effects = {"embed->v.1.0": np.nan, "1.0->out": -np.inf, "embed->out": -0.5}
    text = words(samples.edge_circuit(effects))
    assert "up to 0.5." in text and "A grey arrow's effect is zero, or is not finite." in text
    assert 'class="edge lowers"\n data-sender="1.0"' not in page(samples.edge_circuit(effects), None)
    assert "up to" not in " ".join(key_to(EdgeGraph(LAYOUT, {"embed->out": np.nan}, 60, True), "ablating"))


def test_a_circuit_among_named_edges_does_not_say_that_a_node_reads_nothing():
    scores = samples.edge_circuit({"1.0->out": -1.0})
    text = words(replace(scores, settings=scores.settings | {"only": ["*->out"]}))
    assert "Its query reads none of the named edges" in text and "nothing in the circuit" not in text
    assert "The edges that were not named are all on, and are not shown." in text
