"""`Study`: the tokenised prompts of an experiment, with its metric, its ablation and its parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._ablations import Ablation, Steering
from .._ablations.given import GivenTables
from .._ablations.template import number_templates
from .._metrics import Answers, Metric
from .._networks.description import ModelDescription
from .._networks.network import Task
from .._parts import Selection
from .._support.digest import digest
from .positions import NamedPositions
from .rows import Problems, Row, count_rows
from .samples import Input, Sample
from .skipped import indices_among_given


@dataclass(frozen=True, eq=False)
class Study:
    """Studies are equal if they ask the same of the same rows. Their experiments then have one pytree structure."""

    model: ModelDescription
    rows: tuple[Row, ...]
    """The rows as the user wrote them."""
    samples: tuple[Sample, ...]
    """The same rows in tokens. Each is one example."""
    skipped: Problems
    """The rows that were left out."""
    names: NamedPositions
    ablation: Ablation
    metric: Metric | None
    selection: Selection
    restore: bool
    """Whether each sample's prompt and counterfactual have changed places."""
    settings: Mapping[str, object]
    """What a stored run records of all this."""
    reference_study: "Study | None" = None
    """Other prompts to take the means over."""
    given_tables: GivenTables | None = None
    """Arrays that take the place of means. They are here only until they become leaves of the experiment."""
    given_groups: tuple[int, ...] | None = None
    """If arrays were given, the number of groups in each row's table."""
    ignores_template: bool = False
    """Whether the model has a chat template that the prompts do not use."""
    chat_notes: tuple[tuple[int, str], ...] = ()
    """What was done to some chats that their author may not expect, each with its row's number."""
    reference_warnings: tuple[str, ...] = ()
    """What the user should know of how the given arrays were read."""
    drawn_from: tuple[int, tuple[int, ...]] | None = None
    """If the rows were drawn from a data set, its number of rows, and each example's index among them."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Study) or self._key != other._key:
            return False
        if self.metric is None:
            return other.metric is None
        return self.metric.is_interchangeable_with(other.metric)

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def _key(self) -> tuple[object, ...]:
        """All that tells two studies apart, but for the metric. It is short, since `jit` compares it at each call."""
        settings = {name: value for name, value in self.settings.items() if name not in ("model", "revision")}
        rows = digest(self.rows, self.samples, self.skipped, self.names, settings, self.drawn_from)
        references = digest(*self.ablation.identity(), self.given_groups, *(self.given_tables or ()))
        return self.model, rows, self.selection, type(self.ablation), references, self.reference_study

    def with_steering(self, steering: Steering) -> "Study":
        """Return the same study with another steering of the same parts."""
        return replace(self, ablation=steering, settings={**self.settings, **steering.settings()})

    @property
    def task(self) -> Task:
        return self.model.outline.task

    @property
    def start_token(self) -> int | None:
        return self.model.outline.start_token

    def spell(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token."""
        return self.model.spell(ids)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """What a result calls each example."""
        return tuple(map(_label, self.rows))

    @cached_property
    def row_numbers(self) -> tuple[int, ...]:
        return tuple(row.number for row in self.rows)

    @cached_property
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
        return len(self.samples) + count_rows(self.skipped)

    @cached_property
    def answers(self) -> Answers:
        """What the answers are like, as far as that changes the meaning or the cost of a metric."""
        sides = [(sample.answers, sample.wrong_answers) for sample in self.samples]
        return Answers.of(sides, are_labels=self.task == "classifier")

    @property
    def softmax_cancels(self) -> bool:
        """Whether the metric needs only the logits of the answers."""
        return self.metric is not None and self.metric.softmax_cancels(self.answers)

    @cached_property
    def references_by_token(self) -> bool:
        """Whether a given array has a value for each example and position."""
        return self.given_groups is not None and max(self.given_groups) > 1

    @cached_property
    def runs_are_comparable(self) -> bool:
        """Whether the metric asks the same of a counterfactual as of its prompt."""
        return not any(self.scores_prompt(sample) or self.moves_mask(sample) for sample in self.samples)

    def own_prompt(self, sample: Sample) -> Input:
        """Return the tokens of a row's prompt, which change places with its counterfactual's when restoring."""
        return (sample.counterfactual or sample.prompt) if self.restore else sample.prompt

    def moves_mask(self, sample: Sample) -> bool:
        """Whether the counterfactual has its mask token in another place than the prompt does."""
        other, at = sample.counterfactual or sample.prompt, sample.asked_at
        return self.task == "masked" and other.tokens[at] != sample.prompt.tokens[at]

    def scores_prompt(self, sample: Sample) -> bool:
        """Whether the metric scores the prompt's own tokens, for want of an answer."""
        return self.metric is not None and self.metric.scores_prompts and not sample.answers

    def named_positions(self) -> dict[str, np.ndarray]:
        """For each name, return the index on the position axis of its token in each example."""
        if faults := list(self.names.faults.values()):
            raise ValueError(faults[0])
        return {name: self.longest - self.prompt_lengths + indices for name, indices in self.names.indices.items()}

    def of_counterfactuals(self) -> "Study":
        """Return the same study with each counterfactual as the prompt."""
        swapped = (replace(sample, prompt=sample.counterfactual or sample.prompt) for sample in self.samples)
        return replace(self, samples=tuple(swapped))

    def length(self, example: int) -> int:
        """The number of tokens in an example's longest sequence."""
        return len(self.samples[example].prompt.tokens) + _n_answer_inputs(self.samples[example])

    @cached_property
    def prompt_lengths(self) -> np.ndarray:
        return np.array([len(sample.prompt.tokens) for sample in self.samples], np.int32)

    @cached_property
    def longest(self) -> int:
        """The length of the longest prompt. The position axis has the prompts aligned at their ends, then answers."""
        return int(self.prompt_lengths.max())

    @cached_property
    def positions(self) -> tuple[int, ...]:
        """The label of each index of the position axis. With mixed lengths, -1 is the last token of each prompt."""
        count = self.longest + max(map(_n_answer_inputs, self.samples))
        if self.task == "seq2seq":
            count += 1  # The decoder reads its start token first.
        has_mixed_lengths = (self.prompt_lengths != self.longest).any()
        first = -self.longest if has_mixed_lengths else 0
        return tuple(range(first, first + count))

    @cached_property
    def template_numbers(self) -> np.ndarray:
        """A number for each example, which is equal for examples that share their references."""
        if self.references_by_token:
            return np.arange(len(self.samples), dtype=np.int32)
        if self.ablation.by_template:
            return number_templates(sample.template for sample in self.samples)
        return np.zeros(len(self.samples), np.int32)

    @property
    def n_groups(self) -> int:
        """The number of means that each unit has: one, or one for each template and position."""
        if not self.ablation.by_template:
            return 1
        return (int(self.template_numbers.max()) + 1) * len(self.positions)


def _n_answer_inputs(sample: Sample) -> int:
    """The number of answer tokens that the model reads. An answer's last token is only predicted."""
    return max(map(len, sample.answers + sample.wrong_answers), default=1) - 1


def _label(row: Row) -> str:
    text = row.prompt or row.answers[0]
    if not isinstance(text, str):
        text = "tokens " + np.array2string(np.array(text), threshold=8)
    if row.begun is not None:
        return f"{text} | {row.begun}"
    return text if row.pair is None else f"{text} | {row.pair}"
