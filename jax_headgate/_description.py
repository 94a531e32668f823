"""`ModelDescription`: all that can be known of a model, and checked, before its weights are read."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import jax
from jax.typing import DTypeLike

from ._checkpoints.checkpoint import Checkpoint
from ._checkpoints.loading import hollow, materialise
from ._checkpoints.pruned import write_pruned
from ._checkpoints.tensors import check_tensors
from ._checkpoints.tokenizer import Tokenizer
from ._layout import HeadNames
from ._networks.families import describe
from ._networks.network import Network
from ._precision import Precision
from ._prompts import Row
from ._prompts.custom import CustomMetric, MetricFunction
from ._prompts.rows import BadRows, Problems
from ._prompts.samples import RowTokenizer, Sample
from ._prompts.study import Study, check_rows, check_samples, row_label
from ._references import WITH_COUNTERFACTUALS

ModelName = str | os.PathLike[str]
_SHOWN_TOKENS = 32


class ModelDescription:
    def __init__(self, model: ModelName, revision: str | None = None) -> None:
        self.checkpoint = Checkpoint(model, revision)
        self.outline = describe(self.checkpoint.config)
        """The network, with placeholders for its weights."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.folder, self.checkpoint.config)

    def load(self, dtype: DTypeLike = "float32", shard: bool | None = None, memory: int | None = None) -> Network:
        network = self._placeholders(dtype)
        return materialise(network, self.checkpoint, network.precision, shard, memory)

    def hollow(self, dtype: DTypeLike) -> Network:
        """What `load` gives, with the weights' shapes but no numbers."""
        network = self._placeholders(dtype)
        return hollow(network, self.checkpoint, network.precision)

    def _placeholders(self, dtype: DTypeLike) -> Network:
        """Like `outline`, but checked against the tensors that are stored, which must then be downloaded."""
        precision = Precision.choose(dtype, jax.local_devices()[0])
        network = describe(self.checkpoint.config, self.checkpoint.tensors, precision)
        check_tensors(network, self.checkpoint)
        return network

    def save_without(self, heads: HeadNames, folder: Path, full_size: bool) -> None:
        layout = self.outline.layout
        removed = set(layout.indices(heads))
        kept = {
            layer.name: [head for head in layer.heads if (row, head) not in removed]
            for row, layer in enumerate(layout.layers)
        }
        self._placeholders("float32")  # Only a checkpoint that loads is copied.
        write_pruned(self.checkpoint, partial(describe, stored=self.checkpoint.tensors), kept, folder, full_size)

    def study(
        self,
        rows: Sequence[Row],
        ablation: str,
        metric: str | MetricFunction,
        bos: bool,
        verbatim: bool,
        skipped: Problems | None = None,
    ) -> Study:
        """Tokenise rows for this model, and check that they can answer the question.

        With `skipped`, the rows that have been left out so far, more may be left out instead of being refused.
        """
        fixed = CustomMetric(metric, self.outline.readout.weight.shape[0]) if callable(metric) else metric
        left_out = list(skipped or ())
        while True:
            try:
                return self._study(rows, ablation, fixed, bos, verbatim, left_out)
            except BadRows as error:
                bad = {number for number, _ in error.problems}
                rows = [row for row in rows if row.number not in bad]
                if skipped is None or not rows:
                    raise
                left_out += error.problems

    def _study(
        self,
        rows: Sequence[Row],
        ablation: str,
        metric: str | CustomMetric,
        bos: bool,
        verbatim: bool,
        skipped: Problems,
    ) -> Study:
        check_rows(rows, ablation, metric)
        used = [replace(row, wrong_answers=()) for row in rows] if metric == "loss" else rows
        tokenize = RowTokenizer(self.outline, lambda: self.tokenizer, bos, verbatim)
        samples = tokenize(
            used, answers=metric in ("logprob", "accuracy", "loss"), counterfactuals=ablation in WITH_COUNTERFACTUALS
        )
        settings: dict[str, object] = {
            "model": self.checkpoint.name,
            "revision": self.checkpoint.revision,
            "ablation": ablation,
            "metric": metric if isinstance(metric, str) else f"custom: {metric.name}",
            "bos": bos,
            "verbatim": verbatim,
        }
        if skipped:
            settings["skipped_rows"] = [{"row": number, "cause": cause} for number, cause in sorted(set(skipped))]
        study = Study(
            task=self.outline.task,
            start_token=self.outline.start_token,
            samples=tuple(samples),
            labels=tuple(map(row_label, rows)),
            ablation=ablation,
            metric=metric,
            settings=settings,
            spell=self.spell,
            row_numbers=tuple(row.number for row in rows),
            skipped=skipped,
        )
        check_samples(study, rows)
        return study

    def spell(self, ids: Sequence[int]) -> list[str]:
        """The text of each token."""
        return list(map(self.tokenizer.spell, ids))

    def show(self, sample: Sample) -> str:
        """How a sample was tokenised."""
        tokens, labels = sample.prompt.tokens, self.outline.labels
        more = "... " if len(tokens) > _SHOWN_TOKENS else ""
        parts = [f"prompt {more}{self.spell(tokens[-_SHOWN_TOKENS:])}"]
        for name, side in (("answer", sample.answers), ("wrong answer", sample.wrong_answers)):
            parts += [f"{name} {[labels[ids[0]]] if labels else self.spell(ids)}" for ids in side]
        return ", ".join(parts)
