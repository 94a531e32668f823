"""What a report says of real runs, and where it says that heads attend."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
from report import samples
from report.reading import words

import jax_headgate as hg
from jax_headgate._analysis.attention_summary import with_attention_summary
from jax_headgate._scores import analysis_of, reading

ROWS = [
    {"prompt": "w5 w6 w7", "counterfactual": "w5 w8 w7", "answer": "w4", "wrong_answer": "w9", "at_X": "w6"},
    {"prompt": "w7 w5", "counterfactual": "w9 w5", "answer": "w4", "wrong_answer": "w6", "at_X": "w7"},
]


def test_a_report_opens_with_the_task_the_method_and_the_finding(tiny_model):
    scores = hg.sweep(tiny_model().experiment(ROWS, ablation="patch"))
    text, (top, effect) = words(scores), scores.top(1)[0]
    for wanted in (
        "the prompt is “w5 w6 w7”; the answer is “w4”, and the wrong answer is “w9”",
        "replaced by its value on a second prompt, the counterfactual, here “w5 w8 w7”",
        "The metric is the logit difference",
        "A negative effect (red) means that what was changed helps",
        f"The largest effect is {effect:+.3g} (95% interval",
        f"for head {top}.",
        "w5 -3 w6 -2 w7 -1 w6 @X",
    ):
        assert wanted in text
    assert "change in logit difference" in scores.plot().axes[1].get_ylabel()


@pytest.mark.parametrize(
    ("changes", "metric", "name"),
    [
        ({"wrong_answer": "w9 w9"}, "logprob", "log-probability difference"),
        ({"answer": ["w4", "w5"]}, "logprob", "log-probability difference"),
        ({"wrong_answer": ""}, "logprob", "log-probability"),
        ({}, "probability", "probability difference"),
        ({}, "kl", "KL divergence"),
    ],
)
def test_a_metric_is_named_for_what_the_rows_make_of_it(tiny_model, changes, metric, name):
    assert tiny_model().experiment([ROWS[0] | changes], metric=metric)._source.task()["metric"] == name


def test_a_run_that_does_not_record_its_answers_is_named_only_for_what_it_shows():
    settings = {"metric": "logprob"}
    assert reading.metric_name(samples.sweep(settings=settings)) == "log-probability difference"
    below = samples.sweep(settings=settings, baseline_per_example=-np.ones(3))
    assert reading.metric_name(below) == "log-probability (or difference)"


@pytest.mark.parametrize(
    ("metric", "restore", "helps"),
    [
        ("accuracy", False, "negative"),
        ("loss", False, "positive"),
        ("logprob", True, "positive"),
        ("loss", True, "negative"),
    ],
)
def test_the_direction_that_helps_follows_the_metric_and_restoring(metric, restore, helps):
    scores = samples.sweep(settings=samples.SETTINGS | {"metric": metric, "restore": restore})
    assert f"A {helps} effect" in analysis_of(scores).opening(scores)[-1]


def test_zeros_the_order_of_pruning_and_the_command_are_explained():
    text = words(samples.sweep(), "headgate sweep tiny")
    assert "1 effect is exactly zero on every example. That happens where what was patched is the same" in text
    assert "pip install . " in text and "headgate sweep tiny --revision abc123" in text
    for command in ("headgate sweep tiny --revision step8", "python mine.py"):
        assert "--revision abc123" not in words(samples.sweep(), command)
    assert "Round 1: 0.1 (the metric is then 1.9) Round 2: 3.3 (the metric is then 1.5)" in words(samples.prune())


def test_sets_of_gates_are_described(tiny_model):
    gates = np.ones((4, 3, 4, 3))
    gates[1, 0, 1], gates[2, 1:], gates[3, 2, 0, -1] = 0, 0, 0.5
    scores = hg.ablate(tiny_model().experiment(ROWS), gates=gates)
    assert scores.labels == ("set 0", "set 1", "set 2", "set 3")
    described = "nothing changed", "without 0.1", "only 0.0 0.1 0.2 0.3", "2.0 with gate 0.5, at some positions"
    for label, description in zip(scores.labels, described):
        assert f"{label}: {description}" in words(scores)


@pytest.mark.parametrize(("name", "only"), [("gpt2", "1.2,2.0@X"), ("bert", "1.2"), ("t5", "encoder.1.2,cross.0.1")])
def test_the_attention_that_is_stored_is_that_of_the_whole_pattern(tiny_model, name, only):
    task = tiny.stored(name)["task"]
    experiment = tiny_model(name).experiment(
        [{"prompt": row["prompt"], "answer": [4], "at_X": 1} for row in tiny.rows(task)]
    )
    labels = tuple(only.split(","))
    made_up = samples.scores(
        "sweep",
        np.ones((len(labels), 4)),
        axes=("name",),
        labels=labels,
        layout=experiment.layout,
        examples=experiment.examples,
        details={"task": experiment._source.task()},
    )
    stored, whole = with_attention_summary(made_up, experiment).details["attention"], hg.attention(experiment)
    for label in labels:
        for example, row in enumerate(tiny.rows(task)):
            pattern, count = whole[label.partition("@")[0]][example], len(row["prompt"])
            pattern = pattern[:, -count:] if label.startswith("cross") else pattern[-count:, -count:]
            lines = stored[label][str(example)]
            assert lines[0][0][0] == (
                1 if "@" in label else 0 if "cross" in label else 2 if name == "bert" else count - 1
            )
            for (query, _), *keys in lines:
                assert keys[0][0] == pattern[query].argmax()
                for key, token, weight in keys:
                    assert (token, weight) == (
                        tiny.VOCABULARY[row["prompt"][key]],
                        pytest.approx(pattern[query, key], abs=0.006),
                    )
    with pytest.raises(ValueError, match="not of that experiment"):
        with_attention_summary(samples.sweep(), experiment)


def test_attention_is_shown_from_the_token_at_which_the_answers_part(tiny_model):
    experiment = tiny_model().experiment([{"prompt": "w5 w6", "answer": "w7 w8 w9", "wrong_answer": "w7 w10"}])
    (query, *keys), *_ = with_attention_summary(hg.sweep(experiment, only="2.1"), experiment).details["attention"][
        "2.1"
    ]["0"]
    pattern = hg.attention(tiny_model().experiment(["w5 w6 w7"], metric="kl"), "2.1")["2.1"][0, 2]
    assert (query, keys[0][2]) == ([2, "w7"], pytest.approx(pattern.max(), abs=0.006))


def test_a_circuit_among_named_heads_does_not_claim_that_all_others_were_ablated():
    assert "Every head outside the circuit was ablated" in words(samples.circuit())
    named = replace(samples.circuit(), settings=samples.SETTINGS | {"only": ["9.*"]})
    assert "Every named head outside the circuit was ablated" in words(named)
