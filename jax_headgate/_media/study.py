"""`MediaStudy`: the decoded rows of an experiment on images or sounds, with its question. It needs no weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .._ablations import Ablation, Steering
from .._ablations.given import GivenArrays
from .._metrics import Answers, Metric
from .._networks.description import ModelDescription
from .._parts import HEADS_ONLY, Selection
from .._prompts.request import Question
from .._prompts.rows import Problems, count_rows
from .._prompts.skipped import indices_among_given, skipped_setting
from .._support.digest import digest
from .medium import Example, Medium


@dataclass(frozen=True, eq=False)
class MediaStudy:
    """Studies of the same rows are equal. Their experiments differ in structure only if their functions do."""

    medium: Medium
    examples: tuple[Example, ...]
    inputs: np.ndarray
    """What the medium read for each example, along the first axis."""
    counterfactuals: np.ndarray | None
    skipped: Problems
    """The rows that were left out."""
    question: Question
    metric: Metric | None
    reference_study: "MediaStudy | None" = None
    """Other rows to take the means over."""
    reference_arrays: GivenArrays | None = None
    of_rows: Mapping[str, object] = field(default_factory=dict)
    """The settings that say how the rows' labels were spelled, and how the rows were drawn."""
    drawn_from: tuple[int, tuple[int, ...]] | None = None
    """If the rows were drawn from a data set, its number of rows, and each example's index among them."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MediaStudy) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def _key(self) -> bytes:
        return digest(self.identity(), [example.label for example in self.examples], self.skipped, self.of_rows)

    @property
    def model(self) -> ModelDescription:
        return self.medium.model

    @property
    def ablation(self) -> Ablation:
        return self.question.ablation

    @property
    def selection(self) -> Selection:
        return self.question.selection

    @property
    def row_numbers(self) -> tuple[int, ...]:
        return tuple(example.number for example in self.examples)

    @property
    def row_indices(self) -> np.ndarray:
        """Each example's index among the rows as they were given, skipped ones included."""
        if self.drawn_from is not None:
            return np.array(self.drawn_from[1], np.int32)
        return indices_among_given(self.row_numbers, self.skipped)

    @property
    def n_given_rows(self) -> int:
        """The number of rows as they were given, skipped ones included."""
        if self.drawn_from is not None:
            return self.drawn_from[0]
        return len(self.examples) + count_rows(self.skipped)

    @property
    def settings(self) -> dict[str, object]:
        """What a stored run records, beside the ablation."""
        settings = {**self.model.checkpoint.origin(), "medium": self.medium.name}
        if self.metric is not None:
            settings["metric"] = self.metric.name
        if self.selection != HEADS_ONLY:
            settings["parts"] = list(self.selection.names)
        if self.question.restore:
            settings["restore"] = True
        if self.reference_study is not None:
            settings["reference"] = f"{len(self.reference_study.examples):,} other examples"
        return {**settings, **skipped_setting(self.skipped), **self.of_rows}

    @cached_property
    def answers(self) -> Answers:
        sides = [(example.answers, example.wrong_answers) for example in self.examples]
        return Answers.of(sides, are_labels=self.model.outline.task == "classifier")

    def identity(self) -> bytes:
        """Hash the examples as they were decoded, and so all that their files and their preparation decide."""
        examples = [
            (each.input_digest, each.counterfactual_digest, each.answers, each.wrong_answers, each.context)
            for each in self.examples
        ]
        templates = [each.cells.get("template") for each in self.examples]
        reference = self.reference_study and self.reference_study.identity()
        return digest(examples, templates, sorted(self.medium.settings.items()), reference)

    def with_steering(self, steering: Steering) -> "MediaStudy":
        return replace(self, question=replace(self.question, ablation=steering))
