"""A network and a study of images or sounds as a `Source` for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np

from .._chains.stages import Chain, ChainRequest
from .._networks.network import Network
from .._prompts.skipped import warnings_of_skipped
from .._prompts.warnings import warnings_of_baseline
from .._support.digest import short_digest
from .._support.pytrees import node, static
from .._transform import trace
from .._transform.gate.dictionary import decoder_digests
from .._transform.stage.source import FunctionSource
from .._transform.stage.tokens import AxisFromStart, PositionAxis
from .function import MediaArguments, MediaFunction
from .rows import COUNTERFACTUAL
from .study import MediaStudy

_MOST_ANSWERS = 5


@node
class MediaSource(FunctionSource):
    """The source of a function, whose results record its model and its examples as those of a language model do."""

    study: MediaStudy = static()

    @classmethod
    def of(cls, network: Network, study: MediaStudy) -> "MediaSource":
        reference: Any = study.reference_arrays
        if study.reference_study is not None:
            reference = [table[0] for table in _traced(network, study.reference_study, None).means]
        source = _traced(network, study, reference)
        return cls(*(getattr(source, field.name) for field in fields(source)), study)  # type: ignore[call-arg]

    @cached_property
    def network(self) -> Network:
        """The network that runs, with any edits that were made to the experiment's weights."""
        args, _ = self.bound.staged.arguments.fill(self.bound.arrays)
        return args[0]

    @cached_property
    def _axis(self) -> PositionAxis | None:
        # A frame of sound keeps its number, whatever the lengths of the transcripts beside it.
        axis = super()._axis
        return None if axis is None else AxisFromStart(axis.length, from_end=False)

    def position_record(self) -> Mapping[str, object]:
        return {**super().position_record(), "layers_end_together": self.study.model.outline.encoder is None}

    @cached_property
    def examples(self) -> tuple[str, ...]:
        return tuple(example.label for example in self.study.examples)

    @property
    def settings(self) -> Mapping[str, object]:
        of_function = {name: value for name, value in super().settings.items() if name not in ("function", "masked")}
        return {**of_function, **self.study.settings, "dtype": self.method.dtype}

    def chains(self, request: ChainRequest) -> Sequence[Chain]:
        if self.study.metric is None:
            raise ValueError('this experiment has no metric to measure: make it with one, such as `metric="kl"`')
        return super().chains(request)

    def example_digests(self) -> Mapping[str, Sequence[str]]:
        study = self.study
        found: dict[str, list[str]] = {"whole": [], "scored": [], "tokens": [], "input": []}
        for example, index in zip(study.examples, study.row_indices.tolist()):
            known = () if study.metric is None else study.metric.data_of_row(index, study.n_given_rows)
            answers = sorted(example.answers), sorted(example.wrong_answers)
            scored = short_digest(example.input_digest, example.context, answers, *known)
            found["whole"].append(short_digest(scored, example.counterfactual_digest, example.cells.get("template")))
            found["scored"].append(scored)
            found["tokens"].append(scored)
            found["input"].append(example.input_digest)
        return found

    def provenance(self) -> Mapping[str, object]:
        study, staged = self.study, self.bound.staged
        found: dict[str, object] = {"model": study.model.record_of(self.network)}
        if study.metric is not None and (record := study.metric.record(study.n_given_rows)):
            found["metric"] = record
        if staged.selection is not None and staged.selection.features:
            found["dictionaries"] = decoder_digests(staged.selection, staged.traced.layout)
        return found

    def position_tokens(self) -> list[str] | None:
        return self.study.medium.token_labels(self.study.examples[0])

    def task(self) -> Mapping[str, object]:
        study, example = self.study, self.study.examples[0]
        task: dict[str, object] = {}
        if study.metric is not None:
            task["metric"] = study.metric.quantity(study.answers).title
        task |= {"row": example.number, "prompt": example.label}
        if COUNTERFACTUAL in example.cells:
            task[COUNTERFACTUAL] = example.cells[COUNTERFACTUAL]
        for name, answers in (("answers", example.answers), ("wrong_answers", example.wrong_answers)):
            task[name] = list(map(study.medium.spell_answer, answers[:_MOST_ANSWERS]))
            task[f"n_{name}"] = len(answers)
        return task | study.medium.task(example, study.inputs[0])

    def warnings(self, baseline: np.ndarray) -> list[str]:
        study = self.study
        warnings = study.medium.warnings(study.examples)
        warnings += warnings_of_skipped(study.skipped, study.n_given_rows)
        warnings += warnings_of_baseline(baseline, study.metric, study.answers, self.method.ablation)
        if study.model.has_rounded(self.network):
            warnings.append(
                "the checkpoint's float32 weights did not fit in memory, so these are the effects in a copy that was "
                "rounded to 16 bits: for the model's own, raise `memory=`, or use more or larger devices"
            )
        return warnings


def _traced(network: Network, study: MediaStudy, reference: Any) -> FunctionSource:
    """Trace the network and the metric on a study's examples. `reference` has arrays in place of means, or is None."""
    medium, metric = study.medium, study.metric
    arguments = MediaArguments.of(network, study)
    labels = [medium.token_labels(example) for example in study.examples]
    templates = [str(example.cells["template"]) for example in study.examples] if study.ablation.by_template else None
    return trace(
        MediaFunction(medium, metric, metric is not None and metric.softmax_cancels(study.answers)),
        tuple(arguments),
        ablation=study.ablation,
        counterfactual=None if study.counterfactuals is None else arguments._replace(inputs=study.counterfactuals),
        restore=study.question.restore,
        reference=reference,
        mask=medium.mask(arguments.contexts),
        templates=templates,
        example_args=arguments.with_examples,
        dtype=network.precision.dtype.name,
        parts=study.selection,  # type: ignore[arg-type]
        tokens=None if labels[0] is None else labels,  # type: ignore[arg-type]
    )
