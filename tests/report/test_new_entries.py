"""A part, a metric, an ablation or an analysis that is only registered gets a right page, table and stored run."""

import csv
import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from report import samples
from report.reading import words
from report.test_words import ROWS

import jax_headgate as hg
from jax_headgate import _ablations, _metrics, _parts, _scores
from jax_headgate._parts import Layer, Layout, Part, Point
from jax_headgate._parts.neuron import NEURON
from jax_headgate._report import stored_files
from jax_headgate._report.archive import format_version
from jax_headgate._report.page import page

WRITTEN = Part("written", Point.ATTENTION_OUTPUT, "written.3 is what the heads of layer 3 add", unit=None)


@pytest.fixture(autouse=True)
def new_parts(monkeypatch):
    monkeypatch.setitem(_parts.part._TABLE, WRITTEN.name, WRITTEN)


def stored(scores, folder, **options):
    """Store a run, and return its format and the rows of its table."""
    hg.save_run(scores, folder, **options)
    with open(folder / "heads.csv", encoding="utf-8") as file:
        return json.loads((folder / "run.json").read_text())["format_version"], list(csv.DictReader(file))


def neurons(width=3000):
    rows = (Layer("attn", 0, (0, 1), 8), Layer("attn", 0, range(width), 1, part="neuron"))
    values, labels = [[1, 1.5, 2], [-5, -6, -7], [0.5, 0, 0]], ("0.1", "neuron.0.2047", "neuron.0.1")
    return samples.scores("sweep", values, axes=("name",), layout=Layout(rows), labels=labels)


def test_neurons_are_listed_beside_heads_with_a_column_of_their_own(tmp_path, monkeypatch):
    scores = neurons()
    version, (head, neuron, _) = stored(scores, tmp_path)
    assert version == 3
    assert list(head) == ["part", "stack", "layer", "head", "neuron", "effect", "stderr"]
    assert list(head.values())[:6] == ["head", "attn", "0", "1", "", "1.5"]
    assert list(neuron.values())[:6] == ["neuron", "attn", "0", "", "2047", "-6"]
    assert f"9.6 is attention head 6 of layer 9; {NEURON.explanation}." in words(scores)
    assert tuple(tick.get_text() for tick in scores.plot().axes[0].get_yticklabels()) == scores.labels
    assert {path.name for path in tmp_path.iterdir()} == {*stored_files(tmp_path)} >= {"effects.png"}
    assert hg.load_run(tmp_path).layout == scores.layout

    with pytest.raises(ValueError, match=r"differ in the neurons in a layer \(3000 and 4000"):
        hg.compare(scores, neurons(4000))
    monkeypatch.delitem(_parts.part._TABLE, "neuron")
    with pytest.raises(ValueError, match="'neuron' is not known"):
        hg.load_run(tmp_path)


@pytest.mark.parametrize(("part", "name"), [(NEURON, "neuron.1.7"), (WRITTEN, "written.1")], ids=str)
def test_a_sweep_of_a_new_part_is_stored_with_attention_for_its_heads_only(tiny_model, tmp_path, part, name):
    experiment = tiny_model().experiment(ROWS, parts=f"head,{part.name}")
    scores = hg.sweep(experiment, only=f"0.1,{name}")
    version, rows = stored(scores, tmp_path, experiment=experiment)
    assert version == 3
    assert {row["part"]: float(row["effect"]) for row in rows} == pytest.approx(
        {"head": scores["0.1"], part.name: scores[name]}
    )
    assert list(hg.load_run(tmp_path).details["attention"]) == ["0.1"]
    assert part.explanation in words(scores)


class Surprise(_metrics.NextTokenMetric):
    name = "surprise"
    quantities = (_metrics.Quantity("spread of the logits", "how far apart the largest and the smallest logit are"),)
    higher_is_better = False

    def of_logits(self, logits, baseline, indices):
        return jnp.ptp(logits, axis=-1)


def test_a_new_metric_brings_its_name_its_meaning_and_its_direction(monkeypatch, tiny_model, tmp_path):
    monkeypatch.setitem(_metrics.metric._TABLE, "surprise", Surprise())
    scores = hg.sweep(tiny_model().experiment(ROWS, metric="surprise"))
    text = words(scores)
    assert "The metric is the spread of the logits: how far apart the largest and the smallest logit are." in text
    assert "A positive effect (blue) means that what was changed helps" in text
    assert "change in spread of the logits" in scores.plot().axes[1].get_ylabel()
    # An earlier release cannot know which way is better, so it must refuse the run.
    assert stored(scores, tmp_path)[0] == 3


@pytest.mark.parametrize(
    ("metric", "version"),
    [
        *((name, 1) for name in ("logprob", "accuracy", "loss", "kl", "custom: mine")),
        ("probability", 2),
        ("surprise", 3),
    ],
)
def test_only_a_new_metric_needs_a_new_format(monkeypatch, metric, version):
    monkeypatch.setitem(_metrics.metric._TABLE, "surprise", Surprise())
    assert format_version(samples.sweep(settings=samples.SETTINGS | {"metric": metric})) == version


class Halfway(_ablations.ComputedAblation):
    name, stand_in = "halfway", "the midpoint between it and its value on the counterfactual"
    runs_counterfactual = True


def test_a_new_ablation_is_not_described_as_patching_and_needs_a_new_format(monkeypatch, tmp_path):
    task = {"row": 1, "prompt": "a", "counterfactual": "b", "answers": [], "wrong_answers": []}
    task |= {"n_answers": 0, "n_wrong_answers": 0}
    scores = samples.sweep(settings=samples.SETTINGS | {"ablation": "halfway"}, details={"task": task})
    assert stored(scores, tmp_path / "unknown")[0] == 3
    monkeypatch.setitem(_ablations.ablation._TABLE, "halfway", Halfway())
    assert stored(scores, tmp_path / "known")[0] == 3

    text = words(scores)
    assert f"its counterfactual, here “b”. In each trial, one head was ablated: replaced by {Halfway.stand_in}." in text
    assert "what was patched is the same" not in text
    restored = words(replace(scores, settings={**scores.settings, "restore": True}))
    assert f"replaced by {Halfway.stand_in}, but with the roles of the two prompts exchanged" in restored


class Remarks(_scores.Analysis):
    name = "remarks"
    title = "Remarks on each {unit}"
    picture_name = "remarks.png"
    bulky_details = ("remarks",)

    def findings(self, scores):
        return [_scores.Finding("remarks", str(len(scores.details["remarks"])))]

    def sections(self, scores):
        template = '{% for text in remarks %}<p class="remark" title="{{ text }}">{{ text }}</p>{% endfor %}'
        return [_scores.Section("Remarks <&>", template, scores.details, ".remark { color: teal; }")]

    def panels(self, scores, vmax):
        return [_scores.Panel(lambda ax: ax.plot(scores.effect.ravel()), 3)]

    def extra_files(self, layout):
        return {"remarks.txt": lambda scores: "\n".join(scores.details["remarks"]).encode()}


def test_a_new_analysis_brings_its_section_its_files_and_its_plot(monkeypatch, tmp_path):
    monkeypatch.setitem(_scores.analysis._TABLE, "remarks", Remarks())
    remark = '"><img src=x> {{ 7 * 7 }}'
    scores = replace(samples.sweep(details={"remarks": [remark]}), analysis="remarks")
    assert repr(scores).startswith("Remarks on each head: tiny") and "\nremarks: 1\n" in repr(scores)
    assert f"Remarks <&> {remark} " in words(scores)
    assert "<img" not in page(scores, None) and ".remark { color: teal; }" in page(scores, None)
    np.testing.assert_array_equal(scores.plot().axes[0].lines[0].get_ydata(), scores.effect.ravel())

    assert stored(scores, tmp_path)[0] == 3
    assert (tmp_path / "remarks.txt").read_text() == remark and (tmp_path / "remarks.png").exists()
    assert "remarks" not in json.loads((tmp_path / "run.json").read_text())
    hg.save_run(samples.sweep(), tmp_path, overwrite=True)
    assert not list(tmp_path.glob("remarks.*"))


def test_a_users_own_name_for_an_analysis_is_plain_text_and_stays_in_format_1(tmp_path):
    scores = replace(samples.sweep(), analysis="my {own} heads")
    assert stored(scores, tmp_path)[0] == 1 and words(scores).startswith("my {own} heads")
