"""Give a row the prompt of another row as its counterfactual, and that row's answer as its wrong answer.

Each row looks through the others in a random order of its own, and takes the first that fits. So a row has the same
partner whichever rows are sampled, and a prompt is tokenised only when some row's search reaches it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from .rows import BadRows, Row, Text
from .samples import Sample
from .shots import Shots, loosely, question_in
from .steps import DataSteps, Purpose

_NOT_MEASURED, _UNUSABLE = -1, -2
_FIRST_BLOCK = 64
# A prompt may have other tokens after a line break than alone, so it is measured after a shot if it will follow any.
_ANY_SHOT = Row(number=0, prompt="a", answers=("a",))


class Partners:
    """Finds partners among the rows of a data set.

    Args:
        rows: the data set.
        steps: the steps, for their seed.
        shots: the object that writes a row's shots.
        tokenise: `tokenise(row, answers)` gives a row as the model will read it, or raises `BadRows`.
        by_template: whether a partner must be of the row's template.
    """

    def __init__(
        self, rows: Sequence[Row], steps: DataSteps, shots: Shots, tokenise: Callable[..., Sample], by_template: bool
    ) -> None:
        self._steps, self._shots, self._tokenise, self._by_template = steps, shots, tokenise, by_template
        self._rows = [rows[index] for index in steps.random(Purpose.PARTNERS).permutation(len(rows))]
        self._shapes = np.full(len(rows), _NOT_MEASURED)
        """For each row, a number that it shares with the rows that have as many tokens."""
        self._shape_numbers: dict[object, int] = {}

        self._answer_numbers: dict[Text, int] = {}
        firsts = [loosely(row.answers[0]) for row in self._rows]
        self._answers = np.array([self._answer_numbers.setdefault(one, len(self._answer_numbers)) for one in firsts])
        self._right: dict[tuple[Text, ...], set[Text]] = defaultdict(set)
        """The answers to each question. Several rows may ask one question, and all their answers are right."""
        for row in rows:
            self._right[question_in(row)].update(map(loosely, row.answers))

    def find(self, row: Row, shots: Sequence[Row]) -> Row | None:
        """Return the partner of a row that will have these shots, or `None` if no row fits."""
        # A fault of the row's own is no lack of a partner, and is raised here.
        self._tokenise(self._shots.written(row, shots), answers=True)
        right = self._right[question_in(row)]
        taken = {question_in(one) for one in (row, *shots)}
        for other in self._candidates(row, right):
            if question_in(other) in taken or not right.isdisjoint(map(loosely, other.answers)):
                continue
            try:
                sample = self._tokenise(self._shots.written(paired(row, other), shots), answers=True)
            except BadRows:
                continue  # In the text as it is run, the two have different lengths after all.
            if _tells_apart(sample):
                return other
        return None

    def _candidates(self, row: Row, right: set[Text]) -> Iterator[Row]:
        """Yield the rows of the same shape that have another answer: one of the row's wrong ones, if it has any."""
        shape = self._shape(row)
        listed = map(loosely, row.wrong_answers) if row.wrong_answers else right
        numbers = [self._answer_numbers[answer] for answer in listed if answer in self._answer_numbers]
        for block in self._blocks(row):
            has_answer = np.isin(self._answers[block], numbers, invert=not row.wrong_answers)
            shapes = self._shapes[block]
            for index in block[has_answer & ((shapes == shape) | (shapes == _NOT_MEASURED))]:
                if self._shapes[index] == _NOT_MEASURED:
                    try:
                        self._shapes[index] = self._shape(self._rows[index])
                    except BadRows:
                        self._shapes[index] = _UNUSABLE
                if self._shapes[index] == shape:
                    yield self._rows[index]

    def _blocks(self, row: Row) -> Iterator[np.ndarray]:
        """Yield every index once, in ever larger blocks. A stride with no factor of their count reaches them all."""
        count, random = len(self._rows), self._steps.random(Purpose.PARTNERS, row.number)
        start, stride = map(int, random.integers(count, size=2))
        while math.gcd(stride, count) != 1:
            stride += 1
        done = 0
        while done < count:
            stop = min(count, 4 * done + _FIRST_BLOCK)
            yield (start + stride * np.arange(done, stop)) % count
            done = stop

    def _shape(self, row: Row) -> int:
        """Number what two partners must share: their length, and where the answer is read, as at a mask."""
        alone = replace(row, counterfactual=None, counterfactual_messages=(), wrong_answers=())
        sample = self._tokenise(self._shots.written(alone, [_ANY_SHOT] if self._steps.shots else []), answers=False)
        template = row.template if self._by_template else None
        shape = len(sample.prompt.tokens), sample.asked_at, row.begun is None, row.pair is None, template
        return self._shape_numbers.setdefault(shape, len(self._shape_numbers))


def paired(row: Row, partner: Row) -> Row:
    """Return the row with its partner's prompt as its counterfactual, and its partner's answers as its wrong ones."""
    return replace(
        row,
        wrong_answers=partner.answers,
        counterfactual=partner.prompt,
        counterfactual_pair=partner.pair,
        counterfactual_messages=partner.messages,
        counterfactual_begun=partner.begun,
    )


def _tells_apart(sample: Sample) -> bool:
    """Whether the two prompts differ in their tokens, and no answer is the beginning of one on the other side."""
    overlaps = any(
        right[: len(wrong)] == wrong[: len(right)] for right in sample.answers for wrong in sample.wrong_answers
    )
    return sample.counterfactual != sample.prompt and not overlaps
