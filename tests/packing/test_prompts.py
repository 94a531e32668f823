"""Metrics, ablations and packing on the tiny GPT-2, against a plain NumPy loop."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_headgate as hg
from jax_headgate._networks.attention.tiling import Tiling
from jax_headgate._packing.blocks import make_blocks
from jax_headgate._packing.forest import Forest
from jax_headgate._scores.reading import example_rows

ROWS = tiny.rows("causal")
OFF = plain.off((0, 1), (2, 3))
SINGLE = [{**row, "answer": row["answer"][:1], "wrong_answer": row["wrong_answer"][-1:]} for row in ROWS]


def ablated(experiment):
    scores = hg.ablate(experiment, "0.1,2.3")
    return scores.baseline_per_example, scores.baseline_per_example + scores.per_example[0]


def last(gates):
    return np.array([plain.forward(row["prompt"], gates)[0][-1] for row in ROWS])


def test_a_logit_difference_needs_no_softmax(tiny_model):
    experiment = tiny_model().experiment(SINGLE)
    assert experiment._source.study.softmax_cancels
    np.testing.assert_allclose(ablated(experiment), [plain.metric(SINGLE), plain.metric(SINGLE, OFF)], atol=2e-5)


def test_alternatives_sum_their_probabilities_once_each(tiny_model):
    rows = [{"prompt": "w5 w6", "answer": ["w4", " w4", "w7 w8"], "wrong_answer": ["w9"]}]
    parts = [plain.metric([{"prompt": [5, 6], "answer": ids}])[0] for ids in ([4], [7, 8], [9])]
    assert ablated(tiny_model().experiment(rows))[0] == pytest.approx(np.logaddexp(*parts[:2]) - parts[2], abs=2e-5)


def test_kl_is_from_the_baselines_next_token_distribution(tiny_model):
    before, after = last(1.0), last(OFF[..., None])
    found = ablated(tiny_model().experiment([{"prompt": row["prompt"]} for row in ROWS], metric="kl"))
    np.testing.assert_allclose(found, [np.zeros(4), (np.exp(before) * (before - after)).sum(-1)], atol=2e-5)


def test_loss_is_over_the_answer_if_there_is_one_and_else_the_prompt(tiny_model):
    whole = [{"prompt": row["prompt"][:1], "answer": row["prompt"][1:]} for row in ROWS]
    wanted = -plain.metric(whole, OFF) / [len(row["answer"]) for row in whole]
    for rows in (whole, [{"prompt": row["prompt"]} for row in ROWS]):
        np.testing.assert_allclose(ablated(tiny_model().experiment(rows, metric="loss"))[1], wanted, atol=2e-5)


def test_accuracy_is_against_the_wrong_answer_or_else_every_token(tiny_model):
    wanted = plain.metric(ROWS, OFF) > 0
    assert 0 < wanted.sum() < len(ROWS)
    np.testing.assert_array_equal(ablated(tiny_model().experiment(ROWS, metric="accuracy"))[1], wanted)
    best = int(plain.forward([5, 6])[0][-1].argmax())
    second = int(plain.forward([5, 6, best])[0][-1].argmax())
    rows = [{"prompt": [5, 6], "answer": ids} for ids in ([best, second], [best, (second + 1) % 24])]
    assert ablated(tiny_model().experiment(rows, metric="accuracy"))[0].tolist() == [1, 0]


def test_a_metric_of_ones_own_gets_each_examples_logits_and_index(tiny_model):
    targets = np.array([3, 1, 4, 15])
    experiment = tiny_model().experiment(ROWS, metric=lambda logits, i: logits[jnp.asarray(targets)[i]] - logits[0])
    scores = last(OFF[..., None])
    np.testing.assert_allclose(ablated(experiment)[1], scores[range(4), targets] - scores[:, 0], atol=2e-5)
    with pytest.raises(ValueError, match=r"one number.*\(24,\)"):
        ablated(tiny_model().experiment(ROWS, metric=lambda logits, i: logits))


def test_template_ablation_averages_each_position_within_a_template(tiny_model):
    rng = np.random.default_rng(0)
    rows = [
        {"prompt": [5, 6, *rng.integers(4, 24, n).tolist()], "counterfactual": rng.integers(4, 24, n + 2).tolist()}
        | {"answer": [4], "template": name}
        for name, n in (("a", 2), ("b", 2), ("a", 2), ("c", 3), ("b", 2), ("c", 3))
    ]
    found = ablated(tiny_model().experiment(rows, ablation="template"))[1]
    np.testing.assert_allclose(found, plain.metric(rows, OFF, "template"), atol=2e-5)
    with pytest.raises(ValueError, match=r"row 4.*5 tokens.*'a' has 4"):
        tiny_model().experiment([{**row, "template": "a"} for row in rows], ablation="template")


def test_whole_sentences_are_scored_from_the_start_token(tiny_model):
    rows = [{"sentence_good": "w5 w6 w7", "sentence_bad": "w5 w8"}]
    wanted = plain.metric([{"prompt": [2], "answer": [5, 6, 7], "wrong_answer": [5, 8]}], OFF)
    np.testing.assert_allclose(ablated(tiny_model().experiment(rows))[1], wanted, atol=2e-5)


def test_bos_is_added_once(tiny_model):
    rows = [{"prompt": text, "answer": "w4"} for text in ("w5 w6", "<s> w5 w6")]
    study = tiny_model().experiment(rows, bos=True)._source.study
    assert [sample.prompt.tokens for sample in study.samples] == [(2, 5, 6)] * 2


def test_long_and_short_prompts_together(tiny_model):
    rng = np.random.default_rng(3)
    rows = [{"prompt": rng.integers(4, 24, n).tolist(), "answer": [4]} for n in (70, 2, 40, 1)]
    model = tiny_model("t5")
    together = hg.ablate(model.experiment(rows), "encoder.0.1,cross.1.2")
    for row, found in zip(rows[:2], together.baseline_per_example):
        logits = np.asarray(model([row["prompt"]], decoder_tokens=[[0, 4]]))[0]
        scores = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        assert found == pytest.approx(scores[0, 4] + scores[1, 1], abs=2e-5)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=7), st.integers(0, 6)), min_size=1, max_size=6),
    st.integers(1, 8),
    st.booleans(),
)
def test_each_query_sees_exactly_its_own_sequence(sequences, size, causal):
    forest, wanted = Forest(causal), {}
    for tokens, frozen in sequences:
        path = forest.add(tokens, None, 0, min(frozen, len(tokens) - 1) * causal).tolist()
        assert [forest.content[node] for node in path] == tokens
        wanted.update({node: path[: depth + 1] if causal else path for depth, node in enumerate(path)})
    table = forest.table
    live, frozen = np.flatnonzero(~table.frozen), np.flatnonzero(table.frozen)
    seen = make_blocks(
        forest, [span for span in forest.spans if not table.frozen[span.path[span.start]]], size, table.row
    )
    for row, (block, place) in enumerate(zip(*divmod(seen.back, size))):
        mark, found = seen.queries.mark[block, place], []
        for gathered, nodes in ((seen.earlier, frozen), (seen.own, live)):
            visible = (gathered.keys.low[block] <= mark) & (mark < gathered.keys.high[block])
            found += nodes[gathered.rows[block][visible]].tolist()
        assert (seen.rows[block, place], sorted(found)) == (row, sorted(wanted[live[row]]))


@pytest.mark.parametrize(
    ("name", "rows", "options", "message"),
    [
        ("gpt2", ["w5"], {}, "no answer column"),
        ("gpt2", ["w5"], {"metric": "loss"}, "row 1.*one token"),
        ("gpt2", ["w5"], {"metric": "mse"}, "logprob, probability, accuracy, loss, kl"),
        ("gpt2", ["w5"], {"ablation": "noise"}, "zero, mean, patch, template"),
        ("gpt2", ["w5"], {"ablation": "patch", "metric": "kl"}, "no counterfactual column"),
        ("gpt2", ROWS, {"ablation": "template"}, "no template column"),
        ("gpt2", ["w5", "w5 " * 33, "w6 " * 40], {"metric": "kl"}, "row 2.*33 tokens.*32.*row 3"),
        ("gpt2", [{"prompt": "w5 " * 31, "answer": "w4 w5 w6"}], {}, "row 1.*33 tokens"),
        ("gpt2", [{"prompt": [24], "answer": [4]}], {}, "token id 24"),
        ("gpt2", [{"prompt": "w5", "answer": "zebra"}], {}, "'.?zebra'.*vocabulary"),
        ("gpt2", [{"prompt": "w5", "answer": "w4", "pair": "w6"}], {}, "sentence pair"),
        ("gpt2", [{"prompt": "w5", "counterfactual": "w5 w6"}], dict(ablation="patch", metric="kl"), "row 1.*2 tok.*1"),
        ("bert", [{"prompt": "w5 w6", "answer": "w4"}], {}, r"\[MASK\] once, not 0"),
        ("bert", [{"prompt": "w5 [MASK]", "answer": "w4 w5"}], {}, "2 tokens"),
        ("bert", [{"prompt": "w5 [MASK]", "answer": "w4"}], {"bos": True}, "decoder-only"),
        ("bert_classifier", [{"prompt": "w5", "answer": "3"}], {}, "low, middle, high"),
    ],
)  # fmt: skip
def test_prompts_that_cannot_be_scored_are_refused(tiny_model, name, rows, options, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(name).experiment(rows, **options)


def test_labels_go_by_name_or_number(tiny_model):
    rows = [{"prompt": "w5", "answer": answer} for answer in ("high", " HIGH", "2", 2, "low")]
    study = tiny_model("bert_classifier").experiment(rows)._source.study
    assert [sample.answers for sample in study.samples] == [((2,),)] * 4 + [((0,),)]


def test_an_alternative_that_begins_with_another_counts_once(tiny_model):
    rows = [{"prompt": "w5 w6", "answer": ["w7 w8", "w7", "w4", "w7 w9 w9"]}]
    parts = [plain.metric([{"prompt": [5, 6], "answer": ids}])[0] for ids in ([4], [7])]
    assert ablated(tiny_model().experiment(rows))[0] == pytest.approx(np.logaddexp(*parts), abs=2e-5)


def test_each_experiment_has_its_metric_as_it_was_when_it_was_made(tiny_model):
    @dataclass
    class Logit:  # Not hashable.
        tokens: np.ndarray

        def __call__(self, logits, index):
            return logits[jnp.asarray(self.tokens)[index]] - logits[0]

    metric = Logit(np.full(4, 3))
    first = tiny_model().experiment(ROWS, metric=metric)
    metric.tokens[:] = 7
    second = tiny_model().experiment(ROWS, metric=metric)
    for experiment, token in ((second, 7), (first, 3)):
        np.testing.assert_allclose(ablated(experiment)[0], last(1.0)[:, token] - last(1.0)[:, 0], atol=2e-5)
    for targets in ([3, 1, 4, 1], np.array([3, 1, 4, 1])):
        with pytest.raises(ValueError, match=r"cannot index a Python list.*asarray"):
            tiny_model().experiment(ROWS, metric=lambda logits, index, targets=targets: logits[targets[index]])


@pytest.mark.parametrize("tiled", [False, True])
def test_a_nan_stays_in_its_prompt(tiny_model, monkeypatch, tiled):
    def poison(weight):  # Only the third prompt has token 14, and a logit difference reads no other row.
        return weight.at[14].set(np.nan) if weight.shape == (24, 16) else weight

    # One block for all prompts, as many short ones get.
    monkeypatch.setattr("jax_headgate._packing.packer.best_block_size", lambda *_: 32)
    if tiled:
        monkeypatch.setattr(Tiling, "plain", lambda _: Tiling(longest_whole=1, size=32))
    found = hg.ablate(jax.tree.map(poison, tiny_model()).experiment(SINGLE), "0.1").per_example[0]
    assert np.isnan(found).tolist() == [False, False, True, False]
    np.testing.assert_allclose(found[:2], plain.effect(SINGLE[:2], plain.off((0, 1))), atol=2e-5)


def test_bad_rows_can_be_left_out_and_are_listed(tiny_model):
    rows = [{"prompt": "w5 w6", "counterfactual": "w5 w7", "answer": "w4"} for _ in range(5)]
    rows[1]["counterfactual"], rows[2]["prompt"], rows[4]["prompt"] = "w5", "", "w8 w9"
    with pytest.raises(ValueError, match="row 3"):
        tiny_model().experiment(rows, ablation="patch")
    scores = hg.ablate(tiny_model().experiment(rows, ablation="patch", skip_bad_rows=True), "0.1")
    assert scores.baseline_per_example[2] == pytest.approx(
        plain.metric([{"prompt": [8, 9], "answer": [4]}])[0], abs=2e-5
    )
    assert [entry["row"] for entry in scores.settings["skipped_rows"]] == [2, 3]
    assert "2 of 5 rows were left out: row 2: the counterfactual has 1 tokens" in repr(scores)
    assert [number for number, _ in example_rows(scores)] == [1, 4, 5]

    indexed = tiny_model().experiment(rows, ablation="patch", skip_bad_rows=True, metric=lambda _, index: index)
    assert indexed().tolist() == [0, 3, 4]
    with pytest.raises(ValueError, match="row 1"):
        tiny_model().experiment(rows[1:2], ablation="patch", skip_bad_rows=True)


def test_an_experiment_takes_the_columns_that_its_errors_suggest(tiny_model):
    rows = [{"text": "w5 w6", "label": "w4"}]
    with pytest.raises(ValueError, match=r'columns=\{"prompt": "NAME"'):
        tiny_model().experiment(rows)
    found = tiny_model().experiment(rows, columns={"prompt": "text", "answer": "label"})()
    np.testing.assert_allclose(found, plain.metric([{"prompt": [5, 6], "answer": [4]}]), atol=2e-5)
