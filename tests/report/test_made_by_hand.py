"""Users may build `Scores` by hand, or change one with `dataclasses.replace`, under any analysis's name."""

from dataclasses import replace

import numpy as np
import pytest
from report import samples

import jax_headgate as hg

TITLES = {
    "circuit": "Circuit",
    "prune": "Pruning",
    "generate": "Text written without some heads",
    "paths": "What each earlier head sends to the chosen inputs",
    "compare": "Comparison of two runs",
}


@pytest.mark.parametrize("name", TITLES)
def test_a_result_without_its_analysis_details_is_a_plain_table_of_effects(name):
    scores = samples.scores(name, [[1, 2, 3], [-4, -5, -6]], axes=("set",), labels=("small", "large"), settings={})
    heading, _, *rows = repr(scores).splitlines()
    assert heading.startswith(f"{TITLES[name]}: 3 examples")
    assert [row.split()[:2] for row in rows] == [["large", "-5"], ["small", "+2"]]
    assert [bar.get_width() for bar in scores.plot(vmax=9).axes[0].patches] == [2, -5]


def test_a_circuit_without_its_curve_keeps_its_findings_and_is_stored_and_compared(tmp_path):
    scores = replace(samples.circuit(), details={"heads": ["9.6"], "faithfulness": 0.9})
    assert "\nheads kept (1): 9.6\nfaithfulness on held-out examples: 0.9\n" in repr(scores)
    assert hg.compare(scores, scores)["2 heads"] == 0
    hg.save_run(scores, tmp_path)
    assert (tmp_path / "effects.png").exists() and repr(hg.load_run(tmp_path)) == repr(scores)


def test_sampled_values_keep_their_tests_and_their_sampling_error_under_another_name():
    sampled = samples.shapley()
    sampled = replace(sampled, stderr=sampled.stderr + 0.5, details={"sampling_stderr": {"2.1": 0.5}})
    renamed = replace(sampled, analysis="my values")
    assert np.isfinite(renamed.q_value[2, 1:4]).all()
    # Each example cancels with itself, so the sampling error of the two runs is all that is left.
    of_examples = sampled.per_example[2, 1].std(ddof=1) / 8**0.5
    expected = np.sqrt(2 * (sampled.stderr[2, 1] ** 2 - of_examples**2))
    assert hg.compare(renamed, renamed).stderr[2, 1] == pytest.approx(expected, rel=1e-4)
