"""One row of a prompt set, whatever file it came from."""

from dataclasses import dataclass

Text = str | tuple[int, ...]
"""Text, or token ids."""

_MAX_CAUSES = 6
_MAX_NUMBERS = 12


@dataclass(frozen=True, kw_only=True)
class Row:
    """Text is as the user wrote it: spacing is settled when it is tokenised."""

    number: int
    """The row, as messages name it: counted from 1, without the header and empty rows."""
    prompt: Text
    """Empty when whole sentences are compared: they are then the answers."""
    answers: tuple[Text, ...] = ()
    """Alternatives, whose probabilities are summed."""
    wrong_answers: tuple[Text, ...] = ()
    counterfactual: Text | None = None
    pair: str | None = None
    """The second sentence, for an encoder."""
    counterfactual_pair: str | None = None
    template: str | None = None


def refuse_rows(problems: list[tuple[int, str]]) -> None:
    """Raise one error for all bad rows, given as `(row number, cause)`, if there are any.

    >>> refuse_rows([(2, "no answer"), (7, "no prompt"), (5, "no answer")])
    Traceback (most recent call last):
    ValueError: 3 bad rows: row 2, row 5: no answer; row 7: no prompt
    """
    if not problems:
        return
    by_cause: dict[str, list[int]] = {}
    for number, cause in sorted(set(problems)):
        by_cause.setdefault(" ".join(cause.splitlines()), []).append(number)
    causes = list(by_cause.items())
    parts = [f"{_listed(numbers)}: {cause}" for cause, numbers in causes[:_MAX_CAUSES]]
    if rest := sorted({number for _, numbers in causes[_MAX_CAUSES:] for number in numbers}):
        parts.append(f"also {_listed(rest)}")
    count = len({number for number, _ in problems})
    raise ValueError((f"{count:,} bad rows: " if count > 1 else "") + "; ".join(parts))


def _listed(numbers: list[int]) -> str:
    more = len(numbers) - _MAX_NUMBERS
    return ", ".join(f"row {n}" for n in numbers[:_MAX_NUMBERS]) + (f" and {more:,} more" if more > 0 else "")
