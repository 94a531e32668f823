"""A page's sentences stay true, and can be written, for results that are unusual."""

from dataclasses import replace

import numpy as np
import pytest
from report import samples
from report.reading import table, words

import jax_headgate as hg
from jax_headgate._analysis.verdicts import against_controls
from jax_headgate._scores import analysis_of


def conclusion(scores):
    return analysis_of(scores).conclusion(scores)


def test_a_sign_test_that_speaks_against_the_change_does_not_count_for_it():
    # The change loses 4 answers. Each of 8 controls loses 3 others, so it is behind their mean on 24 examples.
    own, controls = np.zeros(28), np.zeros((8, 28))
    own[:4], controls[np.arange(24) // 3, np.arange(4, 28)] = -1, -1
    assert against_controls(own, controls).endswith("may be chance (it does more on 4 examples and less on 24).")


@pytest.mark.parametrize(
    ("draws", "ending"),
    [
        ([0.5, -0.5], "so none of them does as much."),
        ([0.5, -9], "so none of them does as much in that direction."),
        ([0.5, np.nan], "allows no verdict."),
    ],
)
def test_random_directions_that_go_the_other_way_or_fail_are_not_said_to_do_less(draws, ending):
    details = {"random_effects": [[draw] for draw in draws]}
    assert conclusion(samples.scores("ablate", [[1, 3]], labels=("a",), details=details)).endswith(ending)


def test_a_change_that_equals_its_controls_at_every_strength_is_judged_where_it_has_an_effect():
    labels = "a, strength 0", "a, strength 4", "control, strength 0", "control, strength 4"
    details = {
        "rates": dict(zip(("unchanged", *labels), (1, 1, 0, 1, 0))),
        "texts": [["x"], ["x"], ["y"], ["x"], ["z"]],
        "ended": [[True]] * 5,
        "answers": [["x"]],
    }
    scores = samples.scores(
        "generate", [[0], [-1], [0], [-1]], labels=labels, details=details, settings={"strength": [0, 4]}
    )
    assert "At strength 4" in conclusion(scores) and "does no more than the random control" in words(scores)


def test_an_estimate_can_be_compared_with_an_effect_that_is_not_a_number():
    ranking, values = samples.rank(), samples.noisy(4, 6, 8)
    values[(*np.argwhere(~ranking.exact)[0], 0)] = np.nan
    sweep = samples.scores("sweep", 2 * values)
    rows = table(hg.compare(ranking, sweep))
    assert len(rows) == 23
    for row in rows:
        assert (row["First run"], row["Second run"]) == (f"{ranking[row['Head']]:+.4g}", f"{sweep[row['Head']]:+.4g}")


def test_a_comparison_claims_no_agreement_that_it_did_not_see():
    ranking = samples.rank()
    other_estimates = replace(ranking, effect=np.where(ranking.exact, ranking.effect, 5))
    assert conclusion(hg.compare(ranking, other_estimates)).startswith("No effect that both runs measured")
    assert conclusion(hg.compare(samples.sweep(), samples.sweep())).startswith("No effect differs")
    # Any two runs of six effects share their six largest.
    assert "share" not in conclusion(hg.compare(samples.sweep(), samples.sweep()))
    assert "of their 10 largest effects" in conclusion(samples.comparison())


def test_a_comparison_opens_on_the_significant_difference_that_it_names():
    values = samples.noisy(2, 3, 8)
    changed = values.copy()
    changed[0, 1] += 9 + 100 * np.resize([1, -1], 8)
    changed[1, 2] += 1 + 0.01 * np.arange(8)
    scores = hg.compare(samples.scores("sweep", values), samples.scores("sweep", changed))
    assert conclusion(scores).startswith("Of the significant differences, the runs differ most for 1.2 (")
    assert [row["Head"] for row in table(scores)[:2]] == ["0.1", "1.2"]
    assert analysis_of(scores).first_chosen(scores) == 1


def test_a_circuit_among_named_edges_does_not_pass_for_the_benchmarks():
    scores = samples.edge_circuit()
    scores = replace(scores, details=scores.details | {"cmd": 0.1, "cpr": 0.9})
    text = words(replace(scores, settings=scores.settings | {"only": ["*->out"]}))
    assert "puts the named edges in order" in text and "neither compares with MIB's figures" in text
    assert "neither compares" not in words(scores)


def test_a_ranking_says_when_its_gradient_was_averaged():
    assert "begins to move" in words(samples.rank())
    text = words(replace(samples.rank(), settings=samples.SETTINGS | {"steps": 4}))
    assert "gradients at 4 points" in text and "begins to move" not in text


def test_a_result_of_sets_under_the_name_of_paths_has_a_page():
    assert "grey" not in words(replace(samples.ablate(), analysis="paths"))
