"""Edges, paths, and circuits of edges, against a plain loop."""

import json
import logging

import numpy as np
import plain_parts
import pytest
import tiny

import jax_headgate as hg
from jax_headgate._engine import forecast
from jax_headgate._engine.placed import PlacedChain

ROWS = plain_parts.templated()


def close(found, wanted, tolerance=5e-5):
    np.testing.assert_allclose(found, wanted, atol=tolerance)


def without(names, rows=ROWS, gate=0.0):
    return plain_parts.effect(rows, dict.fromkeys(names, gate), "patch")


@pytest.fixture(scope="module")
def edges(tiny_model):
    return tiny_model().experiment(ROWS, ablation="patch", parts="edge")


@pytest.fixture(scope="module")
def swept(edges):
    return hg.sweep(edges)


@pytest.fixture(scope="module")
def found(edge_task):
    return hg.circuit(edge_task[1], holdout=[3, 4, 5], steps=20, tolerance=0.1)


def test_a_sweep_has_every_edge_once(edges, swept):
    # Each layer has 12 receivers in attention and an MLP, and adds 4 heads and that MLP to the senders.
    assert len(set(swept.labels)) == sum(12 * (1 + 5 * i) + 5 + 5 * i for i in range(3)) + 16
    assert list(swept.labels) == edges.layout.names
    for index in np.random.default_rng(0).choice(len(swept.labels), 25, replace=False):
        close(swept.per_example[index], without([swept.labels[index]]))
    row = swept.to_pandas().set_index("edge").loc["0.3->k.2.1"]
    assert list(row[:6]) == ["head", 0, 3, "k", 2, 1] and row.effect == swept["0.3->k.2.1"]


def test_a_sender_that_equals_its_reference_is_not_run(tiny_model, monkeypatch):
    rows = [{**row, "at_A": -1} for row in ROWS]
    monkeypatch.setattr(PlacedChain, "launch", None)
    scores = hg.sweep(tiny_model().experiment(rows, ablation="patch", parts="edge"), only="embed->*@A")
    assert len(scores.labels) == 40 and not scores.per_example.any()


def test_sets_pairs_and_positions_of_edges(edges):
    first, second = "0.1->v.1.2", "1.2->mlp.2"
    close(hg.ablate(edges, [first, second], scale=0.5).per_example[0], without([first, second], gate=0.5))
    close(
        hg.pairs(edges, [first, second]).per_example[0, 1],
        without([first, second]) - without([first]) - without([second]),
    )
    scores = hg.sweep(edges, by="position", only="0.[12]->v.1.2")
    close(scores[f"{first}@A"], without([first], gate=plain_parts.at_named(ROWS, "A")).mean())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("1.0->q.1.1", "before 1.0 adds"),
        ("1.9->out", "unknown sender"),
        ("embed->q.7.0", "unknown receiver"),
        ("1.0", "is no edge"),
        ("2.*->q.0.*", "no edge matches"),
    ],
)
def test_what_is_no_edge_is_refused(edges, name, message):
    with pytest.raises(ValueError, match=message):
        hg.sweep(edges, only=name)


@pytest.mark.parametrize("ablation", ["patch", "mean"])
def test_paths_ablate_a_senders_edges_into_all_receivers_together(tiny_model, ablation):
    scores = hg.paths(tiny_model().experiment(ROWS, ablation=ablation), "q.1.0,v.1.3,k.2.1")
    assert len(scores.entries()) == 11
    for sender, receivers in (("embed", 3), ("0.2", 3), ("mlp.0", 3), ("1.0", 1), ("mlp.1", 1)):
        gates = {f"{sender}->{receiver}": 0 for receiver in ("k.2.1", "q.1.0", "v.1.3")[:receivers]}
        close(scores.per_example[scores.layout.index(sender)], plain_parts.effect(ROWS, gates, ablation))


def test_rank_estimates_edges_by_gradients_and_checks_the_best(edges, swept):
    scores = hg.rank(edges, top=3)
    assert [name for name, _ in scores.top(3)] == [name for name, _ in swept.top(3)]
    close(scores.effect[scores.exact], swept.effect[scores.exact])
    assert 3 <= scores.exact.sum() <= 30 and len(scores.labels) == len(swept.labels)

    index = np.argmax(np.abs(scores.effect) * ~scores.exact)
    close(scores.effect[index], without([scores.labels[index]], gate=1 - 1e-5).mean() * 1e5)


def test_rank_can_integrate_along_the_input_embeddings(edges):
    scores, senders = hg.rank(edges, top=1, candidates=1, steps=2), edges.layout.names
    index = np.argmax(np.abs(scores.effect) * ~scores.exact * [name.startswith("embed") for name in senders])
    slopes = []
    for level in (0.75, 0.25):
        gates = {name: level for name in senders if name.startswith("embed")}
        nudged = gates | {senders[index]: level - 1e-5}
        slopes.append((plain_parts.metric(ROWS, nudged, "patch") - plain_parts.metric(ROWS, gates, "patch")) * 1e5)
    close(scores.effect[index], np.mean(slopes))


def test_a_circuit_of_edges_is_connected_and_its_figures_are_exact(edge_task, found):
    (rows, experiment), kept = edge_task, found.heads
    names = experiment.layout.names
    senders, owners = (
        {name.split("->")[side].removeprefix("q.").removeprefix("k.").removeprefix("v.") for name in kept}
        for side in (0, 1)
    )
    assert senders - {"embed"} == owners - {"out"} and len(kept) < len(names) / 2

    effects, none = without(set(names) - set(kept), rows), without(names, rows)
    close(found.faithfulness, 1 - effects[3:].mean() / none[3:].mean(), 1e-3)
    assert abs(effects[:3].mean() / none[:3].mean()) <= 0.1
    close(found.details["edge_effects"][-1], without(kept[-1:], rows)[:3].mean())

    # By Student's t with 2 degrees of freedom, the denominator may be zero, so the interval has no ends.
    assert abs(none[3:].mean()) < 4.303 * none[3:].std(ddof=1) / np.sqrt(3)
    assert found.details["faithfulness_interval"] == [None, None]


def test_cmd_and_cpr_are_areas_over_the_benchmarks_shares(found):
    shares = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    allowed = [int(label.rpartition(" ")[2] if "first" in label else label.partition(" ")[0]) for label in found.labels]
    curve = [found.details["curve"]["faithfulness"][allowed.index(int(share * 262))] for share in shares]
    steps = list(zip(np.diff(shares), curve, curve[1:]))
    close(found.details["cmd"], sum(width * (abs(1 - a) + abs(1 - b)) / 2 for width, a, b in steps))
    close(found.details["cpr"], sum(width * (a + b) / 2 for width, a, b in steps))


def test_a_circuit_is_stored_drawn_and_written_for_eap_ig(found, tmp_path):
    hg.save_run(found, tmp_path)
    assert hg.load_run(tmp_path).heads == found.heads
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == 2
    graph = json.loads((tmp_path / "graph.json").read_text())
    assert graph["cfg"] == {"n_layers": 3, "n_heads": 4, "d_model": 16, "parallel_attn_mlp": False}
    assert {"input", "a2.h3", "m0", "logits"} <= graph["nodes"].keys() and len(graph["edges"]) == 262
    assert {"input->a0.h1<k>", "a0.h1->m0", "m1->a2.h0<v>", "m2->logits"} <= graph["edges"].keys()
    kept = sorted(edge["score"] for edge in graph["edges"].values() if edge["in_graph"])
    assert kept == sorted(found.details["edge_effects"])

    effects = dict(zip(found.heads, found.details["edge_effects"]))
    arrows = {arrow.get_gid(): arrow for arrow in found.plot().axes[0].patches if arrow.get_gid()}
    assert max(arrows, key=lambda name: arrows[name].get_linewidth()) == max(
        effects, key=lambda name: abs(effects[name])
    )
    assert all((arrow.get_edgecolor()[0] > 0.5) == (effects[name] < 0) for name, arrow in arrows.items())


def test_their_graph_is_evaluated_without_its_dangling_edges(edge_task, tmp_path):
    rows, experiment = edge_task
    theirs = ["input->a0.h1<v>", "a0.h1->a1.h2<v>", "input->a1.h2<q>", "a1.h2->logits", "m1->logits"]
    graph = {
        "cfg": {"n_layers": 3, "n_heads": 4, "d_model": 16, "parallel_attn_mlp": False},
        "nodes": {"input": {"in_graph": True}},
        "edges": {name: {"score": 1.0, "in_graph": name in theirs} for name in [*theirs, "m0->logits"]},
    }

    def evaluate(graph):
        (tmp_path / "graph.json").write_text(json.dumps(graph), "utf-8-sig")
        return hg.ablate(experiment, graph=tmp_path / "graph.json")

    ours = {"embed->v.0.1", "0.1->v.1.2", "embed->q.1.2", "1.2->out"}
    scores = evaluate(graph)
    assert set(scores.settings["keep"]) == ours
    close(scores.per_example[0], without(set(experiment.layout.names) - ours, rows))
    for change, message in (
        ({"cfg": graph["cfg"] | {"n_layers": 12}}, "another model"),
        ({"edges": {"a9.h9->logits": {"in_graph": True}}}, "a9.h9->logits"),
        ({"edges": {"m0->logits": {"in_graph": "False"}}}, "neither true nor false"),
        ({"edges": []}, "is not JSON with"),
        ({"nodes": {"m0": {"in_graph": True, "neurons": [True, False]}}}, "some neurons"),
    ):
        with pytest.raises(ValueError, match=message):
            evaluate(graph | change)


def test_edges_of_a_pruned_model_equal_those_with_its_heads_off(tiny_model, tmp_path):
    pruned = hg.load_model(hg.prune(tiny_model(), "0.1,1.*", tmp_path / "pruned"))
    experiment = pruned.experiment(ROWS, parts="edge")
    gone, off = dict.fromkeys(["0.1", "1.0", "1.1", "1.2", "1.3"], 0), ["0.2->k.2.3", "0.3->mlp.1", "embed->v.0.2"]
    close(experiment(experiment.layout.gates(off=off)), plain_parts.metric(ROWS, gone | dict.fromkeys(off, 0)))


def test_a_large_models_edges_are_refused_before_its_weights_are_read(tmp_path, capsys):
    from jax_headgate._cli import main

    sizes = {"num_hidden_layers": 32, "num_attention_heads": 32}
    folder = tiny.write(tmp_path, tiny.stored("llama")["config"] | sizes, {"lm_head.weight": (1,)})
    (tmp_path / "rows.csv").write_text("prompt,answer\nw5,w6\n")
    assert main(["sweep", str(folder), str(tmp_path / "rows.csv"), "--parts", "edge"]) == 1
    assert (
        "1,592,881 edges" in (message := capsys.readouterr().err) and "--only '*->out'" in message and "rank" in message
    )


def test_a_long_run_says_once_how_long_it_will_take(monkeypatch, caplog):
    # Two chunks are recalled and two compile. Then two threads finish together every 4 s, but for one more compilation.
    clock = iter(np.cumsum([0, 0, 0, 9, 9, 0.1, 3.9, 0.1, 29.9, *[0.1, 3.9] * 6]).tolist())
    monkeypatch.setattr(forecast, "monotonic", lambda: next(clock))
    sweep = forecast.Forecast("sweep", 316)
    with caplog.at_level(logging.WARNING):
        for chunk in range(20):
            sweep.add(1, recalled=chunk < 2)
    assert caplog.messages == ["sweep: about 10 minutes to go"]


def test_a_sweep_of_edges_resumes_and_keeps_to_a_budget(tiny_model, swept, tmp_path, monkeypatch):
    def sweep(**options):
        experiment = tiny_model().experiment(ROWS, ablation="patch", parts="edge", **options)
        return hg.sweep(experiment, only="*->out").per_example

    close(sweep(resume=tmp_path), swept.per_example[-16:])
    with monkeypatch.context() as patched:
        patched.setattr(PlacedChain, "launch", None)
        close(sweep(resume=tmp_path), swept.per_example[-16:])
    with pytest.raises(MemoryError, match="smallest batch"):
        sweep(memory=80_000)
    with pytest.raises(MemoryError, match=r"only=.*rank"):
        hg.sweep(tiny_model().experiment(ROWS * 30, ablation="patch", parts="edge", memory=200_000))
