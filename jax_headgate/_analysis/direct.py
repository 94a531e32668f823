"""What does each part write into the answer, by itself?"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._experiment import Experiment, opened, pretrained, running, source_of
from .._media import MediaSource, MediaStudy
from .._media.padded import array_batches, with_class_token_last
from .._metrics.logprob import LOGIT_DIFFERENCE
from .._networks.inspection import direct_shares
from .._networks.layers import LayerNorm, RMSNorm
from .._networks.network import Network
from .._networks.padded import Padded
from .._packing.padded import padded_batches
from .._parts import Selection, part_of
from .._parts.attention import HEAD
from .._parts.stream import EMBEDDING, MLP
from .._prompts.study import Study
from .._scores import Analysis, Finding, ScoreData, Scores, register
from .._scores.axes import Heads
from .._scores.reading import number_found, with_unit
from .._support.arguments import public
from .image_attention import study_of_images
from .results import summarise


class DirectAttribution(Analysis):
    name = "direct"
    title = "Direct share of each {unit}"
    meaning = (
        "A direct share is what one {unit} adds to the logit difference by itself, and not by way of later layers. "
        "The shares of the embedding, the heads, the MLPs and the biases sum to the baseline."
    )
    quantity = "direct share of the logit difference"
    value_heading = "Direct share"
    format_version = 2

    def method(self, scores: ScoreData) -> list[str]:
        return [
            "Nothing in the model was changed. Its logits are read from the sum of what all its parts write, after one "
            "last normalisation. With the scale of that held fixed, the logits divide exactly among the parts."
        ]

    def direction(self, scores: ScoreData) -> list[str]:
        return [with_unit("A positive share (blue) means that {a_unit} favours the answer.", scores)]

    def findings(self, scores: ScoreData) -> list[Finding]:
        return [
            *super().findings(scores),
            *number_found(scores, "mlps", "share of all MLPs"),
            *number_found(scores, "biases", "share of the biases"),
        ]


_DIRECT = register(DirectAttribution())


@public()
def direct(experiment: Experiment) -> Scores:
    """Find what the embedding, each head and each MLP add straight to the logit difference.

    Nothing is ablated. The shares, `details["biases"]`, and `details["mlps"]` if MLPs are not listed, sum to the
    baseline. A head whose share is larger than the cost of ablating it is being made up for by later ones.

    >>> rows = [{"prompt": "w5 w6", "answer": "w7", "wrong_answer": "w8"}]
    >>> scores = hg.direct(hg.load_model(CHECKPOINT).experiment(rows, parts="head,mlp"))
    >>> bool(np.isclose(np.nansum(scores.effect) + scores.details["biases"], scores.baseline, atol=1e-4))
    True

    Args:
        experiment: a decoder-only model or a ViT classifier from `load_model`, with one answer and one wrong answer of
            one token each in every row. MLPs are listed one by one if they are among its `parts`. Its ablation plays
            no part, and one with `restore` is refused.

    Returns:
        `Scores` with a row of `effect` for `embed`, for each layer's heads, and for each MLP that is listed.
    """
    prepare = _on_text if study_of_images(source_of(experiment)) is None else _on_images
    network, study, answers, batches = prepare(experiment)
    lists_mlps = MLP in study.selection.parts
    layout = network.layout_of_parts(Selection((EMBEDDING, HEAD, MLP) if lists_mlps else (EMBEDDING, HEAD)))
    head_rows = [row for row, layer in enumerate(layout.layers) if part_of(layer) is HEAD]
    mlp_rows = [row for row, layer in enumerate(layout.layers) if part_of(layer) is MLP]

    n_examples = len(answers)
    per_example = np.full((*layout.shape, n_examples), np.nan, np.float32)
    mlps, biases, baseline = np.zeros((3, n_examples), np.float32)
    for examples, batch in batches:
        count = len(examples)
        found = direct_shares(network, batch, answers[np.resize(examples, len(batch.tokens))])
        per_example[0, 0, examples] = found.embedding[:count]
        for row, shares in zip(head_rows, found.heads):
            per_example[row, np.array(layout.layers[row].heads, int)[:, None], examples] = shares[:, :count]
        for row, shares in zip(mlp_rows, found.mlps):
            per_example[row, 0, examples] = shares[:count]
        mlps[examples] = np.sum(found.mlps, axis=0)[:count]
        biases[examples] = found.biases[:count]
        baseline[examples] = found.total[:count]

    unlisted = {"biases": biases}
    if not lists_mlps:
        unlisted["mlps"] = mlps
    _check_sum(np.vstack([per_example[layout.present], *unlisted.values()]), baseline)
    details = {name: float(shares.mean()) for name, shares in unlisted.items()}
    with running(experiment) as runner:
        return summarise(
            runner, _DIRECT, Heads, baseline, per_example, exact=layout.present, details=details, layout=layout
        )


class _Pass(NamedTuple):
    """A network on its device, whose answer is read at the last token, and the examples to run it on."""

    network: Network
    study: Study | MediaStudy
    answers: np.ndarray
    """The right and the wrong output of each example."""
    batches: Iterable[tuple[list[int], Padded]]


def _on_text(experiment: Experiment) -> _Pass:
    source, devices = pretrained(experiment, "direct")
    network, study = source.network, source.study
    _check_model(network, reads_last_token=network.task == "causal")
    _check_study(study, study.restore)
    answers = np.array([(sample.answers[0][0], sample.wrong_answers[0][0]) for sample in study.samples], np.int32)
    batches = ((examples, batch) for examples, batch, _ in padded_batches(source.sizes, study, devices))
    return _Pass(devices.workers[0].place(network), study, answers, batches)


def _on_images(experiment: Experiment) -> _Pass:
    source, devices = opened(experiment)
    assert isinstance(source, MediaSource)
    network, study = source.network, source.study
    if not network.labels:
        raise ValueError(
            "this model has no classifier, and so no logits to share out: use sweep, or record what heads write"
        )
    _check_model(network, reads_last_token=True)
    _check_study(study, study.question.restore)
    answers = np.array([(each.answers[0][0], each.wrong_answers[0][0]) for each in study.examples], np.int32)
    batches = array_batches(source, range(len(answers)), devices.memory)
    return _Pass(with_class_token_last(devices.workers[0].place(network)), study, answers, batches)


def _check_model(network: Network, reads_last_token: bool) -> None:
    readout = network.readout
    if not reads_last_token or not all(block.after.keeps_sums for block in network.blocks):
        raise ValueError("direct shares are for decoder-only models whose last stream is the sum of what parts add")
    if readout.cap is not None or [isinstance(layer, LayerNorm | RMSNorm) for layer in readout.before] != [True]:
        raise ValueError("this model's logits are capped, or pass through more than a norm, so no shares sum to them")


def _check_study(study: Study | MediaStudy, restore: bool) -> None:
    if restore:
        raise ValueError(
            "direct restores nothing, and with `restore=True` its shares would be the counterfactual's: leave that out "
            "for the prompt's shares, or make the counterfactuals the prompts for theirs"
        )
    if study.selection.hosts:
        raise ValueError("only heads and MLPs have direct shares: leave the Features out of `parts=`")
    if inner := [part.name for part in study.selection.parts if part not in (EMBEDDING, HEAD, MLP)]:
        raise ValueError(f"direct lists only heads and whole MLPs, so {inner[0]} has no direct share: leave it out")
    if study.metric is None or study.metric.quantity(study.answers) is not LOGIT_DIFFERENCE:
        raise ValueError(
            "direct shares sum only to a difference of two logits: use the metric logprob, with one answer and one "
            "wrong answer of one token each in every row"
        )


def _check_sum(shares: np.ndarray, baseline: np.ndarray) -> None:
    """Catch a family with a step that the shares do not know of. The baseline was computed without them."""
    allowed = 1e-3 * (1 + np.abs(shares).sum(0))
    if (np.abs(shares.sum(0) - baseline) > allowed).any():
        raise ValueError("the direct shares do not sum to this model's logit difference, so they would mislead")
