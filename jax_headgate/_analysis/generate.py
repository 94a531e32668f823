"""What does the model write when some parts are ablated or steered, and what under random controls?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._ablations import Ablation
from .._experiment import Experiment, opened, pretrained, running, source_of, with_source
from .._generation import Sampling, Written, check_study, checked_stops, write_texts
from .._media import MediaSource, MediaStudy
from .._media.speech import check_transcription, transcribe
from .._media.speech.medium import utterance_of
from .._packing.source import PromptSource
from .._parts import HeadNames
from .._prompts.conversation import opens_thought
from .._prompts.last_turn import warnings_of_sought_turns
from .._prompts.rows import Text
from .._prompts.study import Study
from .._scores import Scores
from .._scores.axes import Sets
from .._support.arguments import public
from .answer_search import Verdict, choices_among, first_given
from .generate_trials import plan_trials
from .generate_words import GENERATE
from .results import summarise
from .text_metrics import HAS_ANSWER, IS_UNCHANGED


@public()
def generate(
    experiment: Experiment,
    heads: HeadNames,
    *,
    strength: float | Sequence[float] | None = None,
    new_tokens_only: bool = False,
    controls: int = 1,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    stop: str | Sequence[str] | None = None,
) -> Scores:
    """Generate text with nothing changed, with `heads` ablated or steered, and under random controls, and compare.

    The metric is the share of texts that contain their prompt's answer, before any wrong answer. If the prompts have no
    answers, it is the share that stays the same. The experiment's own metric is not used, so it may be `None`.

    >>> prompts = hg.load_model(CHECKPOINT).experiment(["w5 w6", "w7 w8 w9"], metric=None)
    >>> scores = hg.generate(prompts, "0.1", max_new_tokens=3)
    >>> scores.labels[0], scores.details["rates"]["with every head"], len(scores.details["texts"])
    ('without 0.1', 1.0, 3)

    Args:
        experiment: a pretrained model with its prompts, parts and ablation, which is zero, mean, `Add` or `ProjectOut`.
        heads: the heads or other parts to ablate or steer together.
        controls: how many controls to try. Each is a random set with as many of each part as `heads`, and none of
            those. A control for steering acts on the same parts, along random directions of the same lengths.
        strength, new_tokens_only, max_new_tokens, temperature, top_p, stop: as for `Model.generate`.
        seed: it draws the controls, and the random numbers for sampling.

    Returns:
        `Scores` with an `effect` for `heads` at each strength, and then for each control at each strength.
        `details["rates"]` has the metric of each, and `details["texts"]` has its texts. Both begin with the unchanged
        model's.
    """
    sampling, stops = Sampling.checked(temperature, top_p, seed), checked_stops(stop)
    source: PromptSource | MediaSource
    if isinstance(media := source_of(experiment), MediaSource):
        source, devices = media, opened(experiment)[1]
        check_transcription(source.study, max_new_tokens)
    else:
        source, devices = pretrained(experiment, "generate")
        check_study(source.study, max_new_tokens)
    study = source.study
    trials = plan_trials(
        study,
        heads,
        strength=strength,
        controls=controls,
        seed=seed,
        max_new_tokens=max_new_tokens,
        new_tokens_only=new_tokens_only,
    )

    answers, wrong_answers, openings, warnings = _of_prompts(study) if isinstance(study, Study) else _of_sounds(study)

    # The experiment's own metric would judge the rates as if they were its values.
    without_metric = with_source(experiment, _with_study(source, metric=None))
    write: Callable[..., list[list[Written]]] = transcribe if isinstance(source, MediaSource) else write_texts
    with running(without_metric) as runner:
        found: list[list[Written]] = []
        with runner.progress("writing", len(trials.batches)) as advance:
            for ablation, gates in trials.batches:
                found += write(
                    _with_ablation(source, ablation),
                    devices,
                    gates,
                    max_new_tokens,
                    sampling,
                    stops,
                    advance,
                    runner.journal,
                    new_tokens_only=new_tokens_only,
                )
        texts = [[one.text for one in each] for each in found]
        ended = np.array([[one.ended for one in each] for each in found])

        given: list[list[Verdict]] = []
        if any(answers):
            metric = HAS_ANSWER.name
            given = _verdicts(openings, texts, answers, wrong_answers)
            hits = [[one == "right" for one in each] for each in given]
            warnings += _cut_off(given, ended, max_new_tokens)
        else:
            metric = IS_UNCHANGED.name
            hits = [[text == unchanged for text, unchanged in zip(each, texts[0])] for each in texts]
        values = np.array(hits, np.float32)

        task = {"metric": metric, "answers": answers[0], "n_answers": len(answers[0])}
        details = {
            "task": {**runner.task(), **task},
            "rates": dict(zip(trials.labels, values.mean(1, dtype=np.float64).tolist())),
            "texts": texts,
            "ended": ended.tolist(),
            "answers": answers,
        }
        if strengths := trials.strengths:
            details["gate_range"] = [1 - max(strengths), 1 - min(strengths)]
        if any(wrong_answers):
            details |= {"wrong_answers": wrong_answers, "verdicts": given}
        settings = {"metric": metric, **trials.settings, "max_new_tokens": max_new_tokens}
        if stops:
            settings["stop"] = list(stops)
        return summarise(
            runner,
            GENERATE,
            Sets,
            values[0],
            values[1:] - values[0],
            labels=trials.labels[1:],
            settings=settings | sampling.settings,
            details=details,
            warnings=warnings,
        )


def _with_study(source: Any, **changes: object) -> Any:
    return replace(source, study=replace(source.study, **changes))


def _with_ablation(source: PromptSource | MediaSource, ablation: Ablation) -> PromptSource | MediaSource:
    if isinstance(source, MediaSource):
        return _with_study(source, question=replace(source.study.question, ablation=ablation))
    return _with_study(source, ablation=ablation)


class _Sought(NamedTuple):
    """What is looked for in the texts. The first three have an item for each row."""

    answers: list[list[str]]
    wrong_answers: list[list[str]]
    openings: list[str]
    """What a text is taken to begin with."""
    warnings: list[str]


def _of_prompts(study: Study) -> _Sought:
    # If the prompt has opened a thought, then the text begins inside it.
    prompts = [study.model.tokenizer.decode(sample.prompt.tokens) for sample in study.samples]
    warnings = [] if "last_turn" in study.settings else warnings_of_sought_turns(study.rows)
    return _Sought(
        [_as_text(study, row.answers) for row in study.rows],
        [_as_text(study, row.wrong_answers) for row in study.rows],
        ["<think>" if opens_thought(prompt) else "" for prompt in prompts],
        warnings + _warnings_of_means(study),
    )


def _of_sounds(study: MediaStudy) -> _Sought:
    transcripts = [utterance_of(example).transcript for example in study.examples]
    if any(transcripts) and not all(transcripts):
        number = study.row_numbers[transcripts.index(())]
        raise ValueError(f"row {number} has no transcript, though others do: give every row one, or none")
    answers = [[study.model.tokenizer.decode(ids)] if ids else [] for ids in transcripts]
    return _Sought(answers, [[] for _ in answers], [""] * len(answers), [])


def _warnings_of_means(study: Study) -> list[str]:
    """Warn if the metric has chosen the tokens of the means, as it can for a decoder that follows an encoder."""
    if study.task != "seq2seq" or not study.ablation.takes_means or study.given_groups is not None:
        return []
    averaged = study.reference_study or study
    if all(len(sample.answers) == len(row.answers[:1]) for sample, row in zip(averaged.samples, averaged.rows)):
        return []
    return [
        "the decoder's means are over the answers that the experiment's metric reads, so the texts may differ from "
        "those of model.generate, which averages over each row's first answer: to do the same, pass metric=None"
    ]


def _as_text(study: Study, answers: Sequence[Text]) -> list[str]:
    """List some answers as the user wrote them."""
    return [one if isinstance(one, str) else study.model.tokenizer.decode(one) for one in answers]


def _verdicts(
    openings: list[str], texts: list[list[str]], answers: list[list[str]], wrong_answers: list[list[str]]
) -> list[list[Verdict]]:
    """Judge each text, by set of gates and then by prompt."""
    choices = choices_among(answer for of_row in answers + wrong_answers for answer in of_row)
    return [
        [
            first_given(opening + text, right, wrong, choices)
            for opening, text, right, wrong in zip(openings, each, answers, wrong_answers)
        ]
        for each in texts
    ]


def _cut_off(given: Sequence[Sequence[Verdict]], ended: np.ndarray, max_new_tokens: int) -> list[str]:
    """Warn if some texts were stopped before their end, and before they had given any answer, right or wrong."""
    lacks_answer = np.array([[one != "right" for one in each] for each in given])
    is_open = np.array([[one is None for one in each] for each in given])
    n_cut_off = int((is_open & ~ended).sum())
    if not n_cut_off:
        return []
    return [
        f"{n_cut_off:,} of the {int(lacks_answer.sum()):,} texts that lack the answer were cut off at "
        f"{max_new_tokens} tokens, and might have come to it"
    ]
