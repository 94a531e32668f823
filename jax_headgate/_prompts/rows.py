"""Define one row of a prompt set, whatever file it came from, and the error that lists bad rows."""

from dataclasses import dataclass, field, replace
from typing import Any

from .._checkpoints.chat import Turn

Text = str | tuple[int, ...]
"""A prompt or an answer, as text or as token ids."""
Records = list[tuple[int, Any]]
"""The rows of a file before they are checked, each with its number."""
Problems = list[tuple[int, str]]
"""Row numbers, each with a reason why that row cannot be used."""

UNCLEAR_TURN = (
    "the counterfactual could replace the user's turn or the assistant's begun one: give it as a list of turns"
)

_MAX_CAUSES = 6
_MAX_NUMBERS = 12


@dataclass(frozen=True, kw_only=True)
class Row:
    """One checked row of a prompt set: a prompt, with its answers and its counterfactual.

    `read_prompts` returns a list of rows, which `Model.experiment` accepts in place of a file. So you can read a
    prompt set once, and then filter it, or change its rows with `dataclasses.replace`. Text is kept as it was written.
    The space between a prompt and its answer is settled only when they are tokenised.

    >>> [row] = hg.read_prompts([{"prompt": "The capital of France is", "answer": "Paris", "wrong_answer": "Rome"}])
    >>> row.number, row.prompt, row.answers, row.wrong_answers
    (1, 'The capital of France is', ('Paris',), ('Rome',))

    Attributes:
        number: the row's number in error messages. It counts from 1, and leaves out the header and empty rows.
        prompt: the text that the model reads, or a tuple of token ids. It is empty if whole sentences are compared,
            which are then the answers.
        answers: the right answers, each as text or as a tuple of token ids. They are alternatives, whose
            probabilities are summed.
        wrong_answers: the answers with which the right ones are compared, in the same form.
        counterfactual: another prompt with as many tokens, from which patching takes activations, or `None`.
        pair: the second sentence, for an encoder such as BERT, or `None`.
        counterfactual_pair: the counterfactual's second sentence, or `None` if it is `pair` too.
        template: the name of the row's template, or `None`. Template ablation averages over the rows that share one.
        positions: the row's named positions, from columns such as `at_S2`. Each has a `name`, and the `cell` that
            gives its index or its word.
        messages: a chat's turns up to the answer, each with a `role` and its `content`. `prompt` is then the content
            of the last turn.
        counterfactual_messages: the counterfactual's turns, if it is a chat of its own.
        begun: the text of an assistant's turn that follows `messages`, and that the answer continues; or `None`.
        counterfactual_begun: the text of the assistant's turn that ends the counterfactual, or `None`. It is read only
            if the prompt has a begun turn, which the counterfactual otherwise shares.
        answer_is_turn: whether the answer comes from a chat's last turn, and not from a column of its own.
        said: `None` in the rows that you read. Once a chat template has written the prompt, this is a tuple, which
            has the offsets at which each turn's own text starts and stops if the row names positions.
    """

    number: int
    prompt: Text
    answers: tuple[Text, ...] = ()
    wrong_answers: tuple[Text, ...] = ()
    counterfactual: Text | None = None
    pair: str | None = None
    counterfactual_pair: str | None = None
    template: str | None = None
    positions: tuple["Pointer", ...] = ()
    messages: tuple[Turn, ...] = ()
    counterfactual_messages: tuple[Turn, ...] = ()
    said: tuple[tuple[int, int], ...] | None = None
    begun: str | None = None
    counterfactual_begun: str | None = None
    answer_is_turn: bool = False


@dataclass(frozen=True)
class Pointer:
    """A cell that names one token of a prompt."""

    name: str
    """The position's name, such as `S2`."""
    cell: str
    """The cell's text, which is a token's index, a word of the prompt, or empty."""
    in_text: bool = False
    """Whether an index counts from the text's own first token, and not from any special tokens before it."""
    fault: str = field(default="", repr=False)
    """Why the cell could not be read, if it could not."""


def counterfactual_as_prompt(row: Row) -> Row:
    """Return the row with its counterfactual in place of its prompt. What the counterfactual leaves unsaid stays."""
    assert row.counterfactual is not None
    turns = row.counterfactual_messages
    if row.messages and not turns:
        # A counterfactual that is plain text replaces the text of the last turn.
        turns = (*row.messages[:-1], row.messages[-1]._replace(content=str(row.counterfactual)))
    begun = None if row.begun is None else row.counterfactual_begun or row.begun
    pair = row.counterfactual_pair or row.pair
    return replace(row, prompt=row.counterfactual, pair=pair, messages=turns, begun=begun)


class BadRows(ValueError):
    """Some rows cannot be used. A caller may leave out those in `problems`, and try again with the others."""

    problems: Problems


def count_rows(problems: Problems) -> int:
    """Count the bad rows, each of which may have several problems."""
    return len({number for number, _ in problems})


def refuse_rows(problems: Problems) -> None:
    """Raise one error for all bad rows, if there are any."""
    if not problems:
        return
    message = describe_rows(problems)
    count = count_rows(problems)
    if count > 1:
        message = f"{count:,} bad rows: {message}"
    error = BadRows(message)
    error.problems = problems
    raise error


def describe_rows(problems: Problems) -> str:
    """Describe bad rows in one line, grouped by their cause. Only the first few causes are spelled out.

    >>> describe_rows([(2, "no answer"), (7, "no prompt"), (5, "no answer")])
    'row 2, row 5: no answer; row 7: no prompt'
    """
    by_cause: dict[str, list[int]] = {}
    for number, cause in sorted(set(problems)):
        one_line = " ".join(cause.splitlines())
        by_cause.setdefault(one_line, []).append(number)
    causes = list(by_cause.items())
    parts = [f"{_listed(numbers)}: {cause}" for cause, numbers in causes[:_MAX_CAUSES]]
    other_rows = {number for _, numbers in causes[_MAX_CAUSES:] for number in numbers}
    if other_rows:
        parts.append(f"also {_listed(sorted(other_rows))}")
    return "; ".join(parts)


def _listed(numbers: list[int]) -> str:
    text = ", ".join(f"row {number}" for number in numbers[:_MAX_NUMBERS])
    if len(numbers) > _MAX_NUMBERS:
        text += f" and {len(numbers) - _MAX_NUMBERS:,} more"
    return text
