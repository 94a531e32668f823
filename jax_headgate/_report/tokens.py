"""The tokens that a report shows. Everywhere on a page, a token's number is its position, as written after an `@`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._analysis.attention_lines import ATTENTION, FIRST_POSITIONS, head_of
from .._parts import Name, position_number
from .._scores import Scores, reading
from .._scores.axes import Index, axes_of
from .._scores.patterns import sides_of

_MOST_TOKENS = 128
_MARKS_IN_TOKENS = {
    "▁": "The mark ▁ stands for a space.",
    r"(?m)^##\w": "The mark ## joins a token to the one before.",
    r"(?m)\(1/\d+\)$": "A mark such as (1/2) says that this is the first of two tokens that spell a character.",
    # Earlier releases stored each of those tokens in this way.
    "\N{REPLACEMENT CHARACTER}": "A token that holds only part of a character shows as \N{REPLACEMENT CHARACTER}.",
}

Token = tuple[str, str, str]
"""A token's position, its text, and any remark on it."""


class ExampleTokens(NamedTuple):
    """The tokens of the first example, which show a reader what each position means."""

    description: str
    of_prompt: list[tuple[object, str]]
    of_decoder: list[tuple[object, str]]


def example_tokens(scores: Scores) -> ExampleTokens | None:
    task, numbered = scores.details.get("task", {}), _numbered_tokens(scores)
    if not numbered or "image" in task:
        return None

    subject = f"row {task.get('row', reading.example_rows(scores)[0][0])}"
    if scores.settings.get("restore"):
        subject = f"the counterfactual of {subject}"
    if len(numbered) == _MOST_TOKENS:
        subject = f"the last {_MOST_TOKENS} tokens of {subject}"
    sentences = [f"This is how the {'encoder' if reading.has_decoder(scores) else 'model'} reads {subject}."]
    if _counts_from_end(scores):
        sentences.append("Prompts differ in length, so positions count from the end.")
    texts = "\n".join(str(token) for _, token in numbered)
    sentences += [words for mark, words in _MARKS_IN_TOKENS.items() if re.search(mark, texts)]

    named = [(str(Name("", position)), token) for position, token in task.get("named", {}).items()]
    return ExampleTokens(" ".join(sentences), [*numbered, *named], task.get("decoder_tokens", []))


def how_to_read_attention(scores: Scores) -> str:
    """Explain the lines of attention under each example."""
    text = "Under each are the tokens that the head attends to most, with their shares. A small number is a position."
    if reading.has_decoder(scores):
        text += " The decoder begins with a start token, from which it predicts the first token of the answer."
    return text


class StoredAttention:
    """Where a run's heads attend, as `with_attention_summary` stored it."""

    def __init__(self, scores: Scores) -> None:
        self._scores, self._axes, self._has_decoder = scores, axes_of(scores), reading.has_decoder(scores)

    def lines(self, index: Index, example: int) -> list[tuple[Token, list[tuple[Token, float]]]]:
        """List the lines of one effect's head on one example. A line is a query, and some keys with their weights."""
        lines = self._scores.details.get(ATTENTION, {}).get(self._axes.name(index), {}).get(str(example))
        if not lines:
            return []
        query_side, key_side = self._sides(index)
        firsts = _first_positions(self._scores, example)

        def token(stored: Sequence[Any], side: str) -> Token:
            number, text = stored[:2]
            position = str(firsts[side] + number) if side in firsts else ""
            return position, text, "start" if side == "decoder" and number == 0 else ""

        return [(token(query, query_side), [(token(key, key_side), key[2]) for key in keys]) for query, *keys in lines]

    def _sides(self, index: Index) -> tuple[str, str]:
        gate = self._axes.gate(index) if self._has_decoder else None
        head = gate and head_of(self._scores.layout, gate)
        return sides_of(head.layer) if head else ("prompt", "prompt")


def _first_positions(scores: Scores, example: int) -> dict[str, int]:
    """Find the position of an example's first token, in the prompt and in any decoder, as far as it is known."""
    if FIRST_POSITIONS in scores.details:
        return scores.details[FIRST_POSITIONS][str(example)]
    # Earlier releases did not store how long each prompt is.
    if _counts_from_end(scores):
        return {"decoder": 0}
    numbered = _numbered_tokens(scores)
    return {"prompt": 0, "decoder": int(numbered[-1][0]) + 1} if numbered else {"prompt": 0}


def _numbered_tokens(scores: Scores) -> list[Any]:
    # An early run has no record of its task, and has tokens only if it was a sweep by position.
    by_position = list(zip(scores.labels, scores.details.get("tokens") or ()))
    return scores.details.get("task", {}).get("tokens") or by_position[-_MOST_TOKENS:]


def _counts_from_end(scores: Scores) -> bool:
    numbered = _numbered_tokens(scores)
    return bool(numbered) and (position_number(str(numbered[0][0])) or 0) < 0
