"""An interval, a test or an order is given only where the numbers support it."""

import csv
import sys
from dataclasses import replace

import numpy as np
import plain
import pytest
import tiny
from report import samples
from report.reading import words
from scipy import stats

import jax_headgate as hg
from jax_headgate._analysis import pruning
from jax_headgate._scores.intervals import ratio_interval


def weighted_sum(x):
    return hg.mark(x, n_heads=x.shape[-1]).sum(axis=(1, 2))


def of_outputs(outputs, **options):
    """An experiment whose metric is the sum of some `(examples, heads)` outputs."""
    return hg.Experiment(weighted_sum, np.asarray(outputs, np.float32)[:, None], example_args=[0], **options)


def assert_is_fiellers(interval, numerator, denominator):
    """At each end, Student's test that the ratio has that value gives exactly 5%."""
    assert interval[0] < numerator.mean() / denominator.mean() < interval[1]
    for end in interval:
        assert stats.ttest_1samp(numerator - end * denominator, 0).pvalue == pytest.approx(0.05, abs=1e-3)


def table_of(scores, folder):
    hg.save_run(scores, folder)
    with open(folder / "heads.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_ratio_has_an_interval_exactly_if_its_denominator_is_significant():
    rng, n_bounded = np.random.default_rng(0), 0
    for _ in range(100):
        denominator = rng.choice([-1, 1]) + rng.normal(size=rng.integers(2, 12))
        numerator = rng.normal() * denominator + rng.normal(size=len(denominator))
        interval = ratio_interval(numerator, denominator)
        if stats.ttest_1samp(denominator, 0).pvalue < 0.05:
            assert_is_fiellers(interval, numerator, denominator)
            n_bounded += 1
        else:
            assert interval == [None, None]
    assert 20 < n_bounded < 80


def test_two_prompts_that_agree_on_faithfulness_but_not_on_its_denominator_give_no_interval():
    scores = hg.ablate(of_outputs([[0.9, 0.1], [2.71, 0.29]]), keep="0.0", faithfulness=True)
    assert scores.faithfulness == pytest.approx([0.9025]) and scores.details["faithfulness_interval"] == [[None, None]]
    assert "interval is unbounded" in str(scores) and "(unbounded)" in words(scores)

    # An earlier release stored a narrow interval, and nothing of the denominator.
    old = replace(scores, details={"faithfulness": [0.9025], "faithfulness_interval": [[0.88, 0.92]]})
    assert "0.88" not in str(old) + words(old)


def test_a_circuits_table_has_fiellers_interval_at_each_size(tmp_path):
    outputs = np.array([4, 2, 0.01, 0.01]) * np.random.default_rng(0).normal(1, 0.2, (12, 4))
    scores = hg.circuit(of_outputs(outputs), holdout=[0, 1, 2, 3, 4], steps=100, sparsity=0.05)
    held, rows = outputs[:5], table_of(scores, tmp_path)
    assert scores.heads == ["0.0", "0.1"]
    [row] = [row for row in rows if row["set"] == "2 heads"]
    interval = [float(row["faithfulness_low"]), float(row["faithfulness_high"])]
    assert float(row["faithfulness"]) == pytest.approx(held[:, :2].sum() / held.sum())
    assert_is_fiellers(interval, held[:, :2].sum(1), held.sum(1))
    assert scores.details["faithfulness_interval"] == pytest.approx(interval)

    # The interval that an earlier release stored is not believed.
    old = replace(scores, details=scores.details | {"faithfulness_interval": [0.123, 0.124]})
    assert str(old) == str(scores)


def test_a_share_of_the_gap_has_fiellers_interval():
    def patched_to_zero(outputs):
        return of_outputs(outputs, ablation="patch", counterfactual=(np.zeros_like(outputs, np.float32)[:, None],))

    outputs = np.random.default_rng(0).normal([3, 1], 0.5, (6, 2))
    scores = hg.sweep(patched_to_zero(outputs))
    low, high = ratio_interval(outputs[:, 0], outputs.sum(1))
    assert f"{outputs[:, 0].sum() / outputs.sum():.1%} ({low:.1%} to {high:.1%})" in words(scores)

    doubtful = hg.sweep(patched_to_zero([[1, 0], [2, 1]]))
    assert "it may be zero" in str(doubtful) and "75.0% (unbounded)" in words(doubtful)


def test_what_rank_did_not_measure_has_no_interval_and_no_value_for_a_prompt(tmp_path):
    outputs = np.random.default_rng(0).normal(1, 0.1, (8, 12)) * np.geomspace(1, 1e-3, 12)
    experiment = hg.Experiment(lambda x: weighted_sum(x) ** 2, outputs[:, None].astype(np.float32), example_args=[0])
    scores = hg.rank(experiment, top=2)
    estimated, total = ~scores.exact[0], outputs.sum(1)
    assert 0 < estimated.sum() < 12 and np.isfinite(scores.effect).all()
    assert np.isnan(scores.per_example[0, estimated]).all() and np.isnan(scores.stderr[0, estimated]).all()
    wanted = (total - outputs.T) ** 2 - total**2
    np.testing.assert_allclose(scores.per_example[0, ~estimated], wanted[~estimated], atol=1e-4)
    assert [row["stderr"] == "" for row in table_of(scores, tmp_path)] == estimated.tolist()


def test_the_copied_values_in_an_earlier_releases_ranking_are_not_shown_or_compared():
    values, exact = [[[1, 2, 3], [-0.00456] * 3]], np.array([[True, False]])
    old = samples.scores("rank", values, exact=exact, stderr=np.array([[0.577, 1e-12]]))
    assert "-0.00456 none none estimated" in words(old) and "1e-12" not in str(old)
    assert np.isnan(old.to_pandas()["stderr"][1])
    for rows in ([[1, 2, 4], [0.04, 0.05, 0.06]], [[1, 2], [0.04, 0.06]]):
        difference = hg.compare(old, samples.scores("sweep", [rows]))
        assert np.isfinite(difference.stderr[0]).tolist() == [True, False]
        assert "Of the 1 difference that could be tested" in words(difference)


def test_sampled_shapley_values_keep_their_interval_in_a_comparison():
    sampled = replace(samples.shapley(), details={"sampling_stderr": {}})
    other = replace(sampled, per_example=2 * sampled.per_example, effect=2 * sampled.effect)
    assert np.isfinite(hg.compare(sampled, other).to_pandas()["stderr"]).all()


@pytest.mark.parametrize("count", [2, 8])
def test_prompts_that_agree_exactly_get_the_sign_test_and_no_interval(count):
    scores = samples.scores("ablate", [[-1] * count], labels=("without 0.1",))
    assert scores.q_value[0] == pytest.approx(stats.binomtest(count, count).pvalue)
    assert "-1 to -1" not in words(scores)


def test_attention_is_not_tested_against_zero(tiny_model):
    for scores in hg.head_kinds(tiny_model(), length=6, examples=4).values():
        assert np.isnan(scores.q_value).all() and np.isfinite(scores.stderr).all()
        assert "are significant" not in words(scores) and "within noise" not in str(scores)
    # The repeat's tokens see from 7 to 12 tokens, or one more after a start token.
    assert "attends evenly scores about 0.1," in words(scores)


def test_pruning_by_kl_removes_what_a_plain_loop_finds_least_harmful(tiny_model):
    rows, removed = tiny.rows("causal"), []

    def divergence(indices):
        total = 0
        for row in rows[:3]:
            whole, rest = (plain.forward(row["prompt"], plain.off(*off)[..., None])[0][-1] for off in ([], indices))
            total += (np.exp(whole) * (whole - rest)).sum()
        return total

    for _ in range(3):
        left = [index for index in np.ndindex(plain.SHAPE) if index not in removed]
        removed.append(min(left, key=lambda index: divergence([*removed, index])))
    scores = hg.least_important(tiny_model().experiment(rows, metric="kl"), 0.25, rounds=3, holdout=[3])
    assert scores.heads == [f"{layer}.{head}" for layer, head in removed]
    assert "chosen by: exact effects" in str(scores)


def test_an_earlier_releases_pruning_by_kl_is_said_to_be_noise():
    assert "rounding error" in str(replace(samples.prune(), settings=samples.SETTINGS | {"metric": "kl"}))
    assert "chosen by" not in str(samples.prune())


def test_too_many_heads_to_prune_by_kl_are_refused_with_advice_that_works(tiny_model, monkeypatch):
    monkeypatch.setattr(pruning, "_MOST_MEASURED", 4)
    experiment = tiny_model().experiment(tiny.rows("causal"), metric="kl")
    with pytest.raises(ValueError, match="at most 4 in `only=`"):
        hg.least_important(experiment, 0.25, rounds=1, holdout=[3])
    assert len(hg.least_important(experiment, 0.25, rounds=1, holdout=[3], only="2.*").heads) == 1


def test_a_users_own_distance_from_the_baseline_is_seen_to_be_flat():
    sizes = np.array([3, 0.2, 5, 0.1, 2, 4, 0.3, 1], np.float32)
    x = sizes * np.random.default_rng(0).uniform(0.9, 1.1, (4, 1, 8)).astype(np.float32)
    experiment = hg.Experiment(lambda x: (weighted_sum(x) - x.sum(axis=(1, 2))) ** 2, x, example_args=[0])
    assert hg.least_important(experiment, 3 / 8, rounds=1).heads == ["0.3", "0.1", "0.6"]
    ranked = hg.rank(experiment, top=2, candidates=2)
    assert [name for name, _ in ranked.top()] == ["0.2", "0.5"] and "flat at the baseline" in str(ranked)
    # Rounding usually leaves a gradient that is not quite zero.
    nearly = hg.Experiment(lambda x: (weighted_sum(x) - x.sum(axis=(1, 2)) + 1e-5) ** 2, x, example_args=[0])
    assert hg.rank(nearly, top=2, candidates=2).settings["steps"] == 4


def test_a_metric_whose_gradient_explains_its_effects_is_not_tested_for_flatness(monkeypatch):
    monkeypatch.setattr(sys.modules[hg.rank.__module__], "is_flat", lambda *_: pytest.fail("it took more gradients"))
    assert hg.rank(of_outputs([[1, 5, 2], [2, 3, 1]]), top=1).top(1) == [("0.1", -4)]
