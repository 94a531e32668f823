"""Each sentence about a sign, or about what was done, is true of a model whose answer is known."""

import re
from dataclasses import replace

import numpy as np
import plain
import pytest
import tiny
from report import samples
from report.reading import words

import jax_headgate as hg

# With one token for an answer, the loss is minus the log-probability, so the same heads help under both.
ROWS = [
    {"prompt": row["prompt"], "counterfactual": row["counterfactual"], "answer": [4]} for row in tiny.rows("causal")
]
EXCHANGED = [row | {"prompt": row["counterfactual"], "counterfactual": row["prompt"]} for row in ROWS]
ONES = 1 + 0.01 * np.random.default_rng(0).normal(size=(6, 1, 4)).astype(np.float32)


def is_said_to_help(scores, effect):
    [helpful] = re.findall(r"A (\w+) effect \(\w+\) means that what was changed helps", words(scores))
    return (effect > 0) == (helpful == "positive")


def of_heads(formula):
    """An experiment whose metric is a formula of four heads, each of which puts out about 1."""
    return hg.Experiment(lambda x: formula(*hg.mark(x, n_heads=4)[:, 0].T), ONES, example_args=[0])


@pytest.mark.parametrize("metric", ["logprob", "loss"])
@pytest.mark.parametrize("restore", [False, True])
def test_a_head_that_helps_is_said_to_help_at_every_strength(tiny_model, metric, restore):
    # By the plain loop, a head helps if a little more of its value on the true prompt makes the answer likelier.
    gains = {}
    for index in np.ndindex(plain.SHAPE):
        gates = np.ones(plain.SHAPE)
        gates[index] = 0.99 if restore else 1.01
        gains["{}.{}".format(*index)] = plain.effect(EXCHANGED if restore else ROWS, gates, "patch").mean()
    helpful, harmful = max(gains, key=gains.get), min(gains, key=gains.get)
    assert gains[helpful] > 0 > gains[harmful]

    experiment = tiny_model().experiment(ROWS, ablation="patch", metric=metric, restore=restore)
    for scale in (0.9, 1.1):
        by_name = hg.ablate(experiment, sets={"a": helpful, "b": harmful}, scale=scale)
        assert [is_said_to_help(by_name, effect) for effect in by_name.effect] == [True, False]
    by_array = hg.ablate(experiment, gates=experiment.layout.gates(off=helpful, scale=1.1))
    assert is_said_to_help(by_array, by_array.effect[0])


@pytest.mark.parametrize(
    ("restore", "options", "label", "method"),
    [
        (False, {"heads": "0.1"}, "without 0.1", "a set of heads was ablated"),
        (False, {"keep": "0.1"}, "only 0.1", "Every head but those named was ablated"),
        (False, {"heads": "0.1", "scale": 0.5}, "without 0.1, scale 0.5", "was weakened"),
        (False, {"heads": "0.1", "scale": 1.5}, "amplifying 0.1, scale 1.5", "was amplified"),
        (False, {"keep": "0.1", "scale": 2}, "amplifying all but 0.1, scale 2", "but those named was amplified"),
        (False, {"heads": "0.1", "scale": -1}, "reversing 0.1, scale -1", "was reversed"),
        (True, {"heads": "0.1"}, "restoring 0.1", "a set of heads was restored"),
        (True, {"keep": "0.1"}, "restoring all but 0.1", "Every head but those named was restored"),
    ],
)
def test_a_set_is_named_for_what_was_done_to_it(tiny_model, restore, options, label, method):
    scores = hg.ablate(tiny_model().experiment(ROWS, ablation="patch", restore=restore), **options)
    assert scores.labels == (label,) and f"\n{label} " in str(scores) and method in words(scores)
    assert ("ablated - baseline" in scores.plot().axes[0].get_xlabel()) == method.endswith("ablated")


@pytest.mark.parametrize(
    ("settings", "stored", "true"),
    [
        ({"restore": True, "keep": ["0.0"], "scale": 0.0}, "only 0.0", "restoring all but 0.0"),
        ({"heads": ["3.4"], "scale": 1.5}, "without 3.4, scale 1.5", "amplifying 3.4, scale 1.5"),
    ],
)
def test_an_earlier_releases_label_is_corrected_and_can_still_be_looked_up(settings, stored, true):
    old = samples.scores("ablate", [[1, 2, 3]], labels=(stored,), settings=samples.SETTINGS | settings)
    for shown in (str(old), words(old), old.to_pandas()["set"][0], old.plot().axes[0].get_yticklabels()[0].get_text()):
        assert true in shown and stored not in shown
    new = replace(old, labels=(true,))
    assert old.name(0) == stored and old[stored] == old[true] == new[stored] == new[true] == 2
    assert hg.compare(old, new).effect.tolist() == [0]


def test_a_users_own_label_is_never_reworded(tiny_model):
    scores = hg.ablate(tiny_model().experiment(ROWS, restore=True), sets={"only movers": "2.*"})
    assert scores.to_pandas()["set"].tolist() == ["only movers"]
    assert "only movers: restoring 2.0 2.1 2.2 2.3" in str(scores)


def test_gates_on_both_sides_of_one_give_no_verdict(tiny_model):
    gates = np.ones((2, *plain.SHAPE))
    gates[0, 0, 1], gates[1, 0, 1] = 0.5, 1.5
    scores = hg.ablate(tiny_model().experiment(ROWS, ablation="patch"), gates=gates)
    # An earlier release did not record the range of the gates.
    old = replace(scores, details={name: value for name, value in scores.details.items() if name != "gate_range"})
    for text in (words(scores), words(old)):
        assert "what was changed helps" not in text
        assert "a negative effect with gates below 1, and a positive one with gates above 1" in text


@pytest.mark.parametrize(
    ("formula", "meaning"),
    [
        (lambda a, b, c, d: 1 - (1 - a) * (1 - b), "matter more together than apart"),
        (lambda a, b, c, d: (a - b) ** 2, "the two cancel"),
        (lambda a, b, c, d: a * b + 0.5 * (a + b), "the two overlap"),
        (lambda a, b, c, d: (1 - a) + (1 - b) - 5 * (1 - a) * (1 - b), "move the metric the other way"),
        (lambda a, b, c, d: a + 3 * b + 0.001 * a * b, "simply add up"),
    ],
    ids=["backups", "cancelling", "in series", "reversing", "additive"],
)
def test_an_interaction_is_read_beside_its_single_effects(formula, meaning):
    text = words(hg.pairs(of_heads(formula), "0.0,0.1"))
    assert meaning in text
    assert ("more together" in text) == ("more together" in meaning)


def test_a_comparison_tells_a_sweep_from_path_patching():
    sweep = samples.sweep()
    paths = replace(sweep, analysis="paths", settings=samples.SETTINGS | {"into": ["q.1.2"]})
    difference = hg.compare(sweep, paths)
    assert "first (analysis: sweep) against second (analysis: paths)" in str(difference)
    first, second = re.search("The first: (.*) The second: (.*) Both measure", words(difference)).groups()
    assert "one head was ablated" in first and "sends" not in first
    assert "sends to the queries of 1.2 was ablated" in second
    assert "under different interventions" in difference.plot().axes[0].get_title()

    # An earlier release stored only a subtitle of each run, and these two have the same.
    old = replace(difference, details={k: v for k, v in difference.details.items() if k not in ("methods", "titles")})
    assert "the queries of 1.2" in words(old).partition("The second:")[2].partition("Both measure")[0]


@pytest.mark.parametrize("make", [samples.shapley, samples.pairs, samples.edges, samples.edge_circuit, samples.prune])
def test_a_run_that_restores_never_speaks_of_taking_parts_away(make):
    scores = make()
    if make is samples.prune:
        scores = replace(scores, labels=("1 removed (10%)", "2 removed (20%)"))
    scores = replace(scores, settings=samples.SETTINGS | {"restore": True})
    # The settings at the end of a page have a key called "ablation".
    text = words(scores).replace("ablation patch", "") + str(scores)
    assert not re.findall(r"(?i).{30}(?:ablat|remov|without).{30}", text)


def test_settings_that_a_user_made_up_are_not_taken_for_a_gate():
    assert "gate" not in str(samples.sweep(settings={"scale": "large", "first": 3}))
