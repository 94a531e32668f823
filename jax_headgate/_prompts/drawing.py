"""Draw the rows of a data set that are to be studied. This knows nothing of what a row holds.

The rows are put in a seeded order, and a sample is the first N of them that pass every step. They are tried in rounds
of as many as are still needed. For a sample of 3, where the model gets the rows marked * right:

    order     7*  2   9*  |  4  |  1*  |  5  8*  3  6
    needed    3           |  1  |  1   |  never prepared, and never run
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np

from .._engine.forecast import REMEDIES_FOR_ROWS, Forecast
from .columns import mapping
from .rows import BadRows, Problems, refuse_rows
from .steps import DataSteps, Purpose

Item = TypeVar("Item")
Made = TypeVar("Made")

# Rounds are no larger than this, so that a long check of the answers can say how long it will take.
_LARGEST_ROUND = 1024


class Drawing(Generic[Item]):
    """One data set's rows, as they are drawn.

    Args:
        numbers: the number of each row.
        steps: the steps to take.
        skips: whether a bad row is left out. Otherwise it is refused.
        prepare: a function from a row's number to what is studied, or to `None` if the row has no partner.
        judge: a function that returns the unchanged model's accuracy on each of some prepared rows.

    Either function may raise `BadRows`.
    """

    def __init__(
        self,
        numbers: Sequence[int],
        steps: DataSteps,
        skips: bool,
        prepare: Callable[[int], Item | None],
        judge: Callable[[list[Item]], np.ndarray],
    ) -> None:
        self._steps, self._skips, self._prepare, self._judge = steps, skips, prepare, judge
        self._order = list(numbers)
        if steps.sample is not None:
            self._order = [numbers[index] for index in steps.random(Purpose.ORDER).permutation(len(numbers))]
        self.kept: dict[int, Item] = {}
        """The rows that have passed so far, by their numbers."""
        self.skipped: Problems = []
        self.counts = {"given": len(numbers), "tried": 0, "unpaired": 0, "judged": 0, "correct": 0}

    def fill(self) -> None:
        """Try more rows, until the sample is full or none is left."""
        sample, counts = self._steps.sample, self.counts
        wanted = sample or len(self._order)
        remedies = "" if sample else REMEDIES_FOR_ROWS
        forecast = Forecast("choosing the rows", min(wanted, len(self._order)), remedies, only_if_long=True)
        while len(self.kept) < wanted and counts["tried"] < len(self._order):
            size = min(wanted - len(self.kept), _LARGEST_ROUND)
            numbers = self._order[counts["tried"] : counts["tried"] + size]
            counts["tried"] += len(numbers)
            passed = self._prepared(numbers)
            if self._steps.keep_correct:
                passed = self._correct(passed)
            self.kept |= passed
            if progress := len(passed if sample else numbers):
                forecast.add(progress)
        if not self.kept:
            self._refuse()

    def leave_out(self, problems: Problems) -> None:
        """Leave out some bad rows, or refuse them. The next `fill` draws others in their place."""
        if not self._skips:
            refuse_rows(problems)
        self.skipped += problems
        for number, _ in problems:
            self.kept.pop(number, None)

    def _prepared(self, numbers: Sequence[int]) -> dict[int, Item]:
        prepared = {}
        problems: Problems = []
        for number in numbers:
            try:
                item = self._prepare(number)
            except BadRows as error:
                problems += error.problems
                continue
            if item is None:
                self.counts["unpaired"] += 1
            else:
                prepared[number] = item
        self.leave_out(problems)
        return prepared

    def _correct(self, rows: dict[int, Item]) -> dict[int, Item]:
        """Return the rows that the model gets right. If some prove bad, the others are judged again without them."""
        while rows:
            try:
                accuracy = self._judge(list(rows.values()))
            except BadRows as error:
                self.leave_out(error.problems)
                bad = {number for number, _ in error.problems}
                rows = {number: row for number, row in rows.items() if number not in bad}
                continue
            for number, value in zip(rows, accuracy):
                if np.isnan(value):
                    raise ValueError(
                        f"row {number}: the model's output is not finite, so it is neither right nor wrong"
                    )
            self.counts["judged"] += len(rows)
            self.counts["correct"] += int(accuracy.sum())
            return {number: row for (number, row), value in zip(rows.items(), accuracy) if value}
        return {}

    def _refuse(self) -> None:
        """Say why no row was kept."""
        counts = self.counts
        if counts["judged"] and not counts["correct"]:
            raise ValueError(
                f"the model gets none of the {counts['judged']:,} rows right, so `keep_correct=True` leaves nothing. A "
                "row with no wrong answer is right only if the model would write its answer"
            )
        refuse_rows(self.skipped)
        raise ValueError(
            f"`pair=True` found a partner for none of the {counts['unpaired']:,} rows. A partner has as many tokens "
            "and another answer, and is not among the row's shots. If the row has wrong answers, the partner's answer "
            f"is one of them: to allow any, leave them out with {mapping(wrong_answer='')}, or for choices with "
            f"{mapping(choices='', answer='NAME')}"
        )


def drawn_study(drawings: Sequence[Drawing[Item]], make: Callable[[list[Item]], Made]) -> Made:
    """Fill the drawings, and `make` a study of their rows. A bad row that this finds is replaced, or refused."""
    while True:
        for drawing in drawings:
            drawing.fill()
        try:
            return make([drawing.kept[number] for drawing in drawings for number in sorted(drawing.kept)])
        except BadRows as error:
            for drawing in drawings:
                drawing.leave_out([problem for problem in error.problems if problem[0] in drawing.kept])


def place_among(given: Iterable[int], chosen: Sequence[int]) -> tuple[int, tuple[int, ...]]:
    """From row numbers, count the rows that were given, and find the index among them of each that was chosen."""
    numbers = np.unique(list(given))
    return len(numbers), tuple(np.searchsorted(numbers, chosen).tolist())


def record_of(steps: DataSteps, drawings: Sequence[Drawing[Item]]) -> dict[str, object]:
    """Return what a run stores of the steps, in JSON values. A test set has the second of the `drawings`."""
    record: dict[str, object] = {name: getattr(steps, name) for name in (*steps.names, "seed")}
    for name, drawing in zip(("counts", "test_counts"), drawings):
        record[name] = {**drawing.counts, "kept": len(drawing.kept)}
    record["rows"] = [number for drawing in drawings for number in sorted(drawing.kept)]
    return record
