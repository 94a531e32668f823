"""One row of a prompt set, whatever file it came from."""

from dataclasses import dataclass
from typing import Any

from .._checkpoints.chat import Turn

Text = str | tuple[int, ...]
"""Text, or token ids."""
Records = list[tuple[int, Any]]
"""What a file holds, by row number."""
Problems = list[tuple[int, str]]
"""Row numbers, each with a reason why that row cannot be used."""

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
    positions: tuple["Pointer", ...] = ()
    """The tokens that it names."""
    messages: tuple[Turn, ...] = ()
    """A conversation up to its answer. `prompt` is then the text of its last turn."""
    counterfactual_messages: tuple[Turn, ...] = ()
    said: tuple[tuple[int, int], ...] | None = None
    """Once a chat template has made the prompt: where in it each turn's own text starts and stops."""


@dataclass(frozen=True)
class Pointer:
    """A cell that names one token of a prompt."""

    name: str
    cell: str
    """An index, a word, or nothing."""
    in_text: bool = False
    """The index does not count special tokens that come before the text."""


class BadRows(ValueError):
    """Some rows cannot be used, though others may be."""

    problems: Problems


def refuse_rows(problems: Problems) -> None:
    """Raise one error for all bad rows, if there are any."""
    if problems:
        count = len({number for number, _ in problems})
        error = BadRows((f"{count:,} bad rows: " if count > 1 else "") + describe_rows(problems))
        error.problems = problems
        raise error


def describe_rows(problems: Problems) -> str:
    """
    >>> describe_rows([(2, "no answer"), (7, "no prompt"), (5, "no answer")])
    'row 2, row 5: no answer; row 7: no prompt'
    """
    by_cause: dict[str, list[int]] = {}
    for number, cause in sorted(set(problems)):
        by_cause.setdefault(" ".join(cause.splitlines()), []).append(number)
    causes = list(by_cause.items())
    parts = [f"{_listed(numbers)}: {cause}" for cause, numbers in causes[:_MAX_CAUSES]]
    if rest := sorted({number for _, numbers in causes[_MAX_CAUSES:] for number in numbers}):
        parts.append(f"also {_listed(rest)}")
    return "; ".join(parts)


def _listed(numbers: list[int]) -> str:
    more = len(numbers) - _MAX_NUMBERS
    return ", ".join(f"row {n}" for n in numbers[:_MAX_NUMBERS]) + (f" and {more:,} more" if more > 0 else "")
