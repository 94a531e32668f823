"""What is asked of a model: tokenised prompts, a metric and an ablation, checked against each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .._prompts import Row, refuse_rows
from .._prompts.tokens import Ids
from .._stages import ABLATIONS
from .metrics import METRICS, Custom, Metric
from .network import Task
from .samples import Sample


@dataclass(frozen=True, eq=False)
class Study:
    task: Task
    start_token: int | None
    samples: tuple[Sample, ...]
    labels: tuple[str, ...]
    ablation: str
    kind: str | Custom
    settings: dict[str, Any]
    packs: dict[Any, Any] = field(default_factory=dict)
    """The latest few results of `packing.pack`, by scope."""

    @cached_property
    def metric(self) -> Metric:
        single = all(
            sample.wrong_answers and {len(answer) for answer in sample.answers + sample.wrong_answers} == {1}
            for sample in self.samples
        )
        return Metric(self.kind, bool(single))

    def stem(self, sample: Sample) -> Ids:
        """The tokens that the last tower reads before any answer."""
        return (self.start_token or 0,) if self.task == "seq2seq" else sample.prompt.tokens

    def scores_prompt(self, sample: Sample) -> bool:
        return self.kind == "loss" and not sample.answers

    @staticmethod
    def n_fed(sample: Sample) -> int:
        """How many answer tokens are input: an answer's last is only predicted."""
        return max(map(len, sample.answers + sample.wrong_answers), default=1) - 1

    @cached_property
    def longest(self) -> int:
        """The position axis has the prompts right-aligned in this many places, and then the answers."""
        return max(len(sample.prompt.tokens) for sample in self.samples)

    @cached_property
    def positions(self) -> tuple[int, ...]:
        count = self.longest + max(map(self.n_fed, self.samples)) + (self.task == "seq2seq")
        mixed = any(len(sample.prompt.tokens) != self.longest for sample in self.samples)
        first = -self.longest if mixed else 0
        return tuple(range(first, first + count))

    @cached_property
    def templates(self) -> dict[str | None, int]:
        """Each template's first row in a table of per-position means."""
        names = dict.fromkeys(sample.template for sample in self.samples) if self.ablation == "template" else {}
        return {name: index * len(self.positions) for index, name in enumerate(names)}


def check_rows(rows: Sequence[Row], ablation: str, metric: str | Custom) -> None:
    """Refuse what can be seen without a model."""
    if ablation not in ABLATIONS:
        raise ValueError(f"ablation must be one of {', '.join(ABLATIONS)}, not {ablation!r}")
    if not callable(metric) and metric not in METRICS:
        raise ValueError(f"metric must be a function or one of {', '.join(METRICS)}, not {metric!r}")

    def need(column: str, has: list[bool], reason: str) -> None:
        if not any(has):
            raise ValueError(f"the prompts have no {column} column, {reason}")
        refuse_rows([(row.number, f"no {column}") for row, present in zip(rows, has) if not present])

    if metric in ("logprob", "accuracy"):
        need(
            "answer",
            [bool(row.answers) for row in rows],
            f"which {metric} needs; the metrics loss and kl do not",
        )
        if any(row.wrong_answers for row in rows):
            need("wrong_answer", [bool(row.wrong_answers) for row in rows], "")
    if ablation in ("patch", "template"):
        need(
            "counterfactual",
            [row.counterfactual is not None for row in rows],
            f"which {ablation} ablation needs",
        )
    if ablation == "template":
        need(
            "template",
            [row.template is not None for row in rows],
            "which says whose counterfactuals to average",
        )
    if metric == "loss":
        refuse_rows([(row.number, "loss needs one answer, not alternatives") for row in rows if len(row.answers) > 1])
    if metric == "kl" or callable(metric):
        refuse_rows([(row.number, "this metric needs a prompt to continue") for row in rows if not row.prompt])


def check_samples(study: Study, rows: Sequence[Row]) -> None:
    problems, lengths = [], dict[str | None, int]()
    for row, sample in zip(rows, study.samples):
        length = len(sample.prompt.tokens)
        if study.scores_prompt(sample) and study.task != "causal":
            problems.append((row.number, "loss needs an answer, except on a decoder-only model"))
        elif study.scores_prompt(sample) and length < 2:
            problems.append((row.number, "the prompt has one token, so there is no next token to score"))
        if study.ablation == "template" and lengths.setdefault(sample.template, length) != length:
            first = lengths[sample.template]
            problems.append((row.number, f"it has {length} tokens, but template {sample.template!r} has {first}"))
    refuse_rows(problems)
