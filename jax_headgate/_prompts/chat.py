"""Rows of messages to the text that a chat model reads."""

import re
from collections.abc import Sequence
from dataclasses import replace

from .._checkpoints.chat import ChatTemplate, Turn
from .rows import Problems, Row, Text, refuse_rows

# It stands for a turn's text, to show what the template writes around that. No template trims it, or holds it.
_MARK = "\ue000turn\ue001"


def through_template(rows: Sequence[Row], template: ChatTemplate, verbatim: bool) -> list[Row]:
    """The same rows, with all that the template writes in each prompt. A plain prompt is a user's turn."""
    rendered = []
    problems: Problems = []
    for row in rows:
        try:
            rendered.append(_rendered(row, template, verbatim))
        except ValueError as error:
            problems.append((row.number, str(error)))
    refuse_rows(problems)
    return rendered


def _rendered(row: Row, template: ChatTemplate, verbatim: bool) -> Row:
    turns = row.messages or (_users_turn(row.prompt),)
    answered = bool(row.answers)
    prompt, gap = _before_answer(template, turns, answered)
    other = None
    if row.counterfactual is not None:
        # As plain text, it replaces the last turn's.
        last = turns[-1]._replace(content=_users_turn(row.counterfactual).content)
        other = _before_answer(template, row.counterfactual_messages or (*turns[:-1], last), answered)[0]

    def spaced(answer: Text) -> Text:
        return gap + (answer if verbatim else answer.strip(" ")) if isinstance(answer, str) else answer

    return replace(
        row,
        prompt=prompt,
        counterfactual=other,
        answers=tuple(map(spaced, row.answers)),
        wrong_answers=tuple(map(spaced, row.wrong_answers)),
        said=_spans(template, turns, answered, prompt) if row.positions else (),
    )


def _users_turn(prompt: Text) -> Turn:
    if not isinstance(prompt, str) or not prompt:
        raise ValueError("a chat needs a prompt that is text")
    return Turn("user", prompt)


def _before_answer(template: ChatTemplate, turns: Sequence[Turn], answered: bool) -> tuple[str, str]:
    """The prompt, and any space that the template itself puts before an answer, as Llama 2's does.

    An answer is scored where the template would write it. That is mostly where generation begins, but Qwen3's
    first writes an empty line of thought.
    """
    if not answered:
        return template.render(turns, opens_answer=True), ""
    before, mark, _ = template.render([*turns, Turn("assistant", _MARK)], opens_answer=False).rpartition(_MARK)
    if not mark:
        raise ValueError("the model's chat template does not write the assistant's answer")
    prompt = before.rstrip(" ")
    return prompt, before[len(prompt) :]


def _spans(template: ChatTemplate, turns: Sequence[Turn], answered: bool, prompt: str) -> tuple[tuple[int, int], ...]:
    """Where the turns' texts are in the prompt, so that no word of the template is taken for the user's."""
    frame = _before_answer(template, [turn._replace(content=_MARK) for turn in turns], answered)[0]
    found = re.fullmatch("(.*?)".join(map(re.escape, frame.split(_MARK))), prompt, re.DOTALL)
    return tuple(map(found.span, range(1, len(found.groups()) + 1))) if found else ()
