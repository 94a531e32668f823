"""What a user asks of a model, read and checked as far as it can be before the model is known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import cast

from .._ablations import Ablation, choose_ablation
from .._ablations.given import GivenArrays, are_arrays
from .._checkpoints.chat import ChatOptions, checked_options
from .._metrics import MetricChoice, needs_of
from .._parts import PartsArgument, Selection
from .columns import Wanted
from .contrasts import read_contrasts
from .labels import Labels
from .last_turn import check_last_turn, settle_last_turns
from .read import Prompts, read_reference, read_rows
from .rows import Problems, Row, refuse_rows
from .steps import DataSteps


@dataclass(frozen=True)
class Question:
    """The arguments of `Model.experiment` that say what is gated and what is measured."""

    ablation: Ablation
    metric: MetricChoice
    selection: Selection
    restore: bool
    chat: bool
    bos: bool
    verbatim: bool
    chat_options: ChatOptions

    @classmethod
    def checked(
        cls,
        *,
        ablation: str | Ablation | None = None,
        metric: MetricChoice = "logprob",
        parts: PartsArgument | Selection = "head",
        restore: bool = False,
        has_reference: bool = False,
        chat: bool = False,
        bos: bool = False,
        verbatim: bool = False,
        chat_options: ChatOptions | None = None,
    ) -> "Question":
        """Check a user's arguments, each on its own and against each other."""
        chosen, selection = choose_ablation(ablation, restore, has_reference), Selection.parse(parts)
        needs_of(metric)  # This refuses an unknown name.
        chosen.check_parts(selection.parts)
        return cls(chosen, metric, selection, restore, chat, bos, verbatim, checked_options(chat_options))


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `Model.experiment` that say how to read the prompts."""

    columns: Mapping[str, str | int] | None = None
    token_ids: bool = False
    prompt: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    last_turn: str | None = None
    only_writes: bool = False
    """Whether text will be written and not judged, which changes the default of `last_turn`."""
    as_chats: bool = False
    """Whether each plain prompt will become a user's turn. `Request.read` takes this from the question."""
    labels: Labels | None = None
    steps: DataSteps = field(default_factory=DataSteps)
    """What `study_of_data_set` is to do with the rows."""

    def __post_init__(self) -> None:
        check_last_turn(self.last_turn)

    def rows(self, prompts: Prompts) -> tuple[list[Row], Problems]:
        """Return the rows that can be used, and what is wrong with those that were skipped."""
        rows, skipped = read_rows(prompts, self._wanted, self.encoding, self.skip_bad_rows)
        # Rows from `read_prompts` may since have been shuffled or joined. To leave some out, or to draw from them,
        # we need numbers that tell them apart and give their order.
        are_in_order = all(one.number < other.number for one, other in pairwise(rows))
        if not are_in_order and (self.skip_bad_rows or self.steps.names):
            rows = [replace(row, number=number) for number, row in enumerate(rows, 1)]
        rows, problems = settle_last_turns(rows, self.last_turn, self.only_writes)
        if not self.skip_bad_rows or not rows:
            refuse_rows(problems)
        return rows, [*skipped, *problems]

    def reference_rows(self, prompts: Prompts, main_rows: Sequence[Row]) -> list[Row]:
        """Read the prompts over which means are taken for `main_rows`."""
        whole_sentences = not all(row.prompt for row in main_rows)
        rows = read_reference(prompts, self._wanted, self.encoding, whole_sentences)
        rows, problems = settle_last_turns(rows, self.last_turn, self.only_writes)
        refuse_rows([(number, f"in the reference, {cause}") for number, cause in problems])
        return rows

    def contrast_rows(self, prompts: Prompts) -> list[Row]:
        """Read the prompts and counterfactuals that give a direction to steer along."""
        rows, problems = settle_last_turns(read_contrasts(prompts, self._wanted, self.encoding), self.last_turn, False)
        refuse_rows([(number, f"in {prompts}, {cause}") for number, cause in problems])
        return rows

    @property
    def _wanted(self) -> Wanted:
        continues_turns = self.only_writes if self.last_turn is None else self.last_turn == "begun"
        wanted = Wanted.checked(self.columns, self.token_ids, self.prompt)
        wanted = wanted.with_labels(self.labels)
        return replace(wanted, continues_turns=continues_turns, as_chats=self.as_chats, will_pair=self.steps.pair)


@dataclass(frozen=True)
class Request:
    """A question, and the rows that it is asked of. `make_study` tokenises it for a model."""

    question: Question
    reading: ReadOptions
    rows: Sequence[Row]
    skipped: Problems
    """The rows that have been left out so far."""
    reference_rows: Sequence[Row] | None = None
    reference_arrays: GivenArrays | None = None

    @classmethod
    def read(
        cls, prompts: Prompts, question: Question, reading: ReadOptions, reference: Prompts | GivenArrays | None = None
    ) -> "Request":
        reading = replace(reading, as_chats=question.chat)
        request = cls(question, reading, *reading.rows(prompts))
        if are_arrays(reference):
            request = replace(request, reference_arrays=cast(GivenArrays, reference))
        elif reference is not None:
            request = replace(request, reference_rows=reading.reference_rows(cast(Prompts, reference), request.rows))
        # Rows that are yet to be paired lack what they will be given.
        if not reading.skip_bad_rows and not reading.steps.pair:
            request.check_rows()
        return request

    @property
    def last_row_number(self) -> int:
        """The number of the last row, whether it was skipped or not."""
        return max([self.rows[-1].number, *(number for number, _ in self.skipped)])

    @property
    def needs_counterfactuals(self) -> bool:
        """Whether the rows need counterfactuals. A reference takes their place in a template's means."""
        has_reference = self.reference_rows is not None or self.reference_arrays is not None
        ablation = self.question.ablation
        return ablation.runs_counterfactual or (ablation.needs_counterfactuals and not has_reference)

    def followed_by(self, prompts: Prompts) -> "Request":
        """Add the rows of another set of prompts, numbered on from the last of these."""
        offset = self.last_row_number
        rows, skipped = self.reading.rows(prompts)
        return replace(
            self,
            rows=[*self.rows, *(replace(row, number=row.number + offset) for row in rows)],
            skipped=[*self.skipped, *((number + offset, cause) for number, cause in skipped)],
        )

    def without(self, problems: Problems) -> "Request":
        """Leave out the rows that have these problems."""
        bad = {number for number, _ in problems}
        rows = [row for row in self.rows if row.number not in bad]
        return replace(self, rows=rows, skipped=[*self.skipped, *problems])

    def without_positions(self) -> "Request":
        """Drop the tokens that the rows name, so that a fault in such a column cannot refuse a row."""
        return replace(self, rows=[replace(row, positions=()) for row in self.rows])

    def check_rows(self) -> None:
        """Refuse rows that lack what the metric or the ablation needs."""
        rows, ablation, metric = self.rows, self.question.ablation, needs_of(self.question.metric)

        def require(column: str, present: list[bool], reason: str) -> None:
            if not any(present):
                raise ValueError(f"the prompts have no {column} column, {reason}")
            refuse_rows([(row.number, f"no {column}") for row, has in zip(rows, present) if not has])

        if metric is not None and metric.needs_answers:
            reason = f"which {metric.name} needs; the metrics loss and kl do not, and attention takes metric=None"
            require("answer", [bool(row.answers) for row in rows], reason)
            if any(row.wrong_answers for row in rows):
                refuse_rows([(row.number, "no wrong_answer") for row in rows if not row.wrong_answers])
        if self.needs_counterfactuals:
            reason = f"which {ablation.name} ablation needs"
            require("counterfactual", [row.counterfactual is not None for row in rows], reason)
        if ablation.by_template:
            reason = "which says whose counterfactuals to average"
            require("template", [row.template is not None for row in rows], reason)

        if metric is not None and not metric.takes_alternatives:
            cause = f"{metric.name} needs one answer, not alternatives"
            refuse_rows([(row.number, cause) for row in rows if len(row.answers) > 1])
        if metric is not None and not metric.reads_answers:
            refuse_rows([(row.number, "this metric needs a prompt to continue") for row in rows if not row.prompt])
