"""Each kind of page says what was done and what was found, with the numbers that a reader needs beside each other."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import tiny
from report import samples
from report.reading import table, words
from scipy.stats import binomtest

import jax_headgate as hg
from jax_headgate._analysis.attention_summary import with_attention_summary
from jax_headgate._analysis.verdicts import against_controls
from jax_headgate._cli import main
from jax_headgate._report.page import page
from jax_headgate._scores import analysis_of


def conclusion(scores):
    return analysis_of(scores).conclusion(scores)


def test_a_circuit_explains_its_counts_and_its_scores():
    scores = samples.edge_circuit()
    details = {"folds": [[0, 2], [3]], "cross_validated_faithfulness": 0.9, "cmd": 0.1, "cpr": 0.9}
    text = words(replace(scores, labels=("2 edges of the first 5",), details=scores.details | details))
    for wanted in (
        "chosen on 3 examples, which are called fitted, and then tested on 3 others",
        "“2 edges of the first 5” leaves out those among them that lie on no path",
        "CMD, the circuit-model distance",
        "CPR, the circuit performance ratio",
    ):
        assert wanted in text


def test_paths_are_described_without_the_words_sender_and_receiver():
    text = words(samples.paths())
    assert text.startswith("What each earlier head sends to the queries of 1.1")
    assert "Some parts are grey" in text and "its query says what it looks for" in text
    assert not re.search(r"sender|receiver|\bq\b(?!\.1\.1)", text)
    assert "Corrected p" in table(samples.paths())[0]


def test_a_kind_of_head_has_an_example_a_scale_from_0_to_1_and_the_heads_that_stand_out():
    scores = samples.induction()
    text = words(scores)
    assert "it attends from the second “red” to the first “fox”" in text
    assert conclusion(scores).endswith(": 1.2 (0.90) and 0.1 (0.60).") and "tokens [" not in page(scores, None)
    assert "earlier copy 0 1 " in text and scores.plot().axes[0].images[0].get_clim() == (0, 1)
    assert conclusion(replace(scores, effect=scores.effect / 2)).startswith("No head stands out as an induction head")


def test_a_pair_has_both_single_effects_the_joint_one_and_their_difference():
    def metric(x):
        a, b, c = hg.mark(x, n_heads=3)[:, 0].T
        return a * b + 3 * a + c

    scores = hg.pairs(hg.Experiment(metric, np.ones((2, 1, 3), np.float32), example_args=[0]), "0.0,0.1,0.2")
    first, *others = table(scores)
    wanted = {"Pair": "0.0+0.1", "First alone": "-4", "Second alone": "-1", "Both": "-4", "Interaction": "+1"}
    assert first.items() >= wanted.items() and [row["Interaction"] for row in others] == ["0", "0"]
    assert "and both by -4, which leaves an interaction of +1." in conclusion(scores)
    assert "Each head alone Head Effect 95% interval 0.0 -4 none 0.1 -1 none 0.2 -1" in words(scores)


def test_a_ranking_counts_its_estimates_and_says_how_far_off_the_gradient_was():
    weights = np.array([8, 4, 0.2, 0.1], np.float32)
    experiment = hg.Experiment(
        lambda x: hg.mark(x, n_heads=4)[:, 0] ** 2 @ weights, np.ones((2, 1, 4), np.float32), example_args=[0]
    )
    # The gradient of a square is twice the effect of removing it.
    text = words(hg.rank(experiment, top=2, candidates=2))
    assert "Only 2 were measured, and the other 2 are estimates." in text
    assert "typically off by 100% of the effect, and its largest error was 8." in text
    assert "the largest estimate is 0.4, and the top 2 measured effects are all at least 4." in text


def test_a_comparison_names_and_labels_what_differs_with_both_values():
    values = samples.noisy(4, 6, 8)
    values[0, 0] = 50  # This is the largest effect, on which the runs agree.
    changed = values.copy()
    changed[2, 3] += 5 + 0.01 * np.arange(8)
    second = samples.scores("sweep", changed, settings=samples.SETTINGS | {"ablation": "mean"})
    scores = hg.compare(samples.scores("sweep", values), second)
    before, after = values[2, 3].mean(), changed[2, 3].mean()
    assert f"for 2.3 ({before:+.3g} in the first run, and {after:+.3g} in the second)." in conclusion(scores)
    assert [label.get_text() for label in scores.plot().axes[0].texts] == ["2.3"]
    row = table(scores)[0]
    assert (row["Head"], row["First run"], row["Second run"]) == ("2.3", f"{before:+.4g}", f"{after:+.4g}")
    assert "They differ in ablation (patch against mean)." in words(scores)


def test_the_command_compare_shows_both_commands_and_no_folder_of_the_author(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["jax_headgate._cli.main"], "_set_up", lambda: None)
    home = tmp_path / "a user with a long name"
    for name in "ab":
        settings = {"model": f"{home}/{name}/final", "prompts": f"{home}/ioi.csv", "ablation": "zero"}
        command = f"headgate sweep '{home}/{name}/final' '{home}/ioi.csv' --out={tmp_path}/{name} --prompt /usr/{{x}}"
        hg.save_run(samples.sweep(settings=settings), tmp_path / name, command=command)
    assert main(["compare", *(str(tmp_path / name) for name in "ab"), "--out", str(tmp_path / "both")]) == 0

    pages = {name: (tmp_path / name / "report.html").read_text("utf-8") for name in ("a", "both")}
    assert not any(re.search(f"{tmp_path.parts[2]}|long name", text) for text in pages.values())
    assert "headgate sweep final ioi.csv --out=a --prompt /usr/{x}" in pages["a"]
    for wanted in ("sweep a/final ioi.csv --out=a ", "sweep b/final ioi.csv --out=b ", "compare a b --out both"):
        assert f"headgate {wanted}" in pages["both"]
    assert str(home) in json.loads((tmp_path / "a/run.json").read_text())["command"]


def test_images_are_named_without_the_authors_folder():
    files = tuple(f"/home/ann/pictures/{name}.jpg" for name in ("cats/a", "cats/b", "dogs/a"))
    text = page(samples.sweep(examples=files, settings=samples.SETTINGS | {"medium": "image"}), None)
    assert "/home/ann" not in text and "dogs/a.jpg" in text


def test_generated_texts_are_counted_judged_and_marked():
    scores = samples.texts()
    details = {"wrong_answers": [["Rome"], ["Rome"]], "verdicts": [["right"] * 2, ["right", "wrong"], ["right"] * 2]}
    scores = replace(scores, details=scores.details | details, baseline_per_example=np.ones(2))
    assert "1 of the 2 texts changed, against 1 under the control." in conclusion(scores)
    assert "but that may be chance" in conclusion(scores)
    text = words(scores)
    assert "Wrong answer: Rome." in text and "without 9.6 Rome ✗ gives a wrong answer" in text
    assert text.count("✓ has the answer") == 5


@pytest.mark.parametrize(
    ("own", "controls", "n_looks", "verdict"),
    [
        ([-1] * 8, [[0] * 8] * 2, 1, "So the change does more than any of the 2 random controls"),
        ([-1] * 8, [[0] * 8] * 2, 10, "may be chance"),
        ([-1] * 4 + [0] * 4, [[0] * 8], 1, "may be chance"),
        ([-1] * 8, [[0] * 8, [-1] * 8], 1, "does no more than a random control"),
        ([1] * 8, [[-1] * 8], 1, "Only one control was drawn"),
        ([0] * 8, [[-1] * 8], 1, "has no effect"),
    ],
)
def test_a_change_is_judged_against_its_controls(own, controls, n_looks, verdict):
    assert verdict in against_controls(np.array(own, float), np.array(controls, float), n_looks)


def test_the_verdicts_p_value_is_that_of_the_sign_test():
    own = np.array([-1.0] * 11 + [1] * 2 + [0] * 5)
    assert f"on 11 examples and less on 2; sign test, p = {binomtest(2, 13).pvalue:.2g})" in against_controls(
        own, np.zeros((1, 18))
    )


def test_a_curve_of_strengths_keeps_its_legend_and_is_judged_against_random_directions():
    details = {"curves": ["$my set$"], "strengths": [1, 2], "random_effects": [[0.1, 0.2], [0.3, 5]]}
    scores = samples.scores("strengths", [[1, 2], [3, 4]], axes=("set",), labels=("a", "b"), details=details)
    assert "$my set$ random directions (mean and range of 2)" in words(scores) and "(red)" not in words(scores)
    assert conclusion(scores).endswith("give +2.6 (from +0.2 to +5), so one of them does at least as much.")


def test_the_gap_is_explained_and_a_run_that_stored_only_its_mean_has_shares():
    scores = samples.sweep(details={"gap": -8.0})
    assert "With the counterfactual as the whole input, the metric is -6. The gap is that minus" in words(scores)
    assert "That is -125% of the gap." in conclusion(scores)
    assert [row["Share of the gap"] for row in table(scores)[:2]] == ["-125.0%", "50.0%"]


@pytest.mark.parametrize("name", ["t5", "gpt2"])
@pytest.mark.parametrize("other_prompt", ["w8 w9 w10", "w8"], ids=["equal", "mixed"])
def test_a_token_has_one_number_in_attention_in_the_list_of_tokens_and_in_names(tiny_model, name, other_prompt):
    rows = [{"prompt": "w5 w6 w7", "answer": "w11 w12"}, {"prompt": other_prompt, "answer": "w11 w12"}]
    experiment = tiny_model(name).experiment(rows)
    names = experiment.layout.names[::3]
    made_up = samples.scores(
        "sweep",
        np.ones((len(names), 2)),
        axes=("name",),
        labels=tuple(names),
        layout=experiment.layout,
        examples=experiment.examples,
        details={"task": experiment._source.task()},
    )
    scores = with_attention_summary(made_up, experiment)
    task = scores.details["task"]
    listed = dict(task["tokens"] + task.get("decoder_tokens", []))
    assert list(listed) == list(experiment.positions)[: len(listed)]
    if name == "t5":
        start = tiny.VOCABULARY[tiny.stored(name)["config"].get("decoder_start_token_id", 0)]
        assert [text for _, text in task["decoder_tokens"]] == [start, "w11", "w12"]  # The end token comes next.
        assert "The decoder begins with a start token" in words(scores)

    # An earlier release did not store where each prompt begins. It then shows a token's number only if that is certain.
    old = replace(scores, details={key: value for key, value in scores.details.items() if key != "attention_positions"})
    for result in (scores, old):
        data = json.loads(re.search(r'type="application/json">(.*?)</script>', page(result, None))[1])
        lines = [line for entries in data["affected"] for example, _, own in entries if example == 0 for line in own]
        shown = [token for query, keys in lines for token in (query, *(key for key, _ in keys))]
        assert shown and all(listed[int(position)] == text for position, text, _ in shown if position)
        assert result is old or all(position for position, _, _ in shown)
