"""Put other rows, with their answers, before a prompt.

With two shots, the row `Spain:` with the counterfactual `Peru:` might become:

    prompt           counterfactual
    Italy: Rome      Italy: Rome
    Japan: Tokyo     Japan: Tokyo
    Spain:           Peru:

A row of messages gets its shots as earlier turns instead, after its system turn.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from .._checkpoints.chat import Turn
from .positions import NamedPositions
from .rows import Problems, Row, Text, counterfactual_as_prompt, refuse_rows
from .spacing import join
from .steps import DataSteps, Purpose
from .study import Study


def loosely(text: Text | None) -> Text:
    """Return a text without its case and spacing, which make no new question and no other answer."""
    if not isinstance(text, str):
        return text or ""
    return " ".join(text.casefold().split()) or text


def question_in(row: Row) -> tuple[Text, ...]:
    """Return what a row asks. Rows are duplicates if this is equal, whatever their answers and system turns."""
    texts: list[Text] = [turn.content for turn in row.messages if turn.role != "system"]
    return tuple(map(loosely, [*(texts or [row.prompt]), row.pair, row.begun]))


class Shots:
    """Draws each row's shots from the other rows of a data set, and writes them."""

    def __init__(self, rows: Sequence[Row], steps: DataSteps, verbatim: bool) -> None:
        self._steps, self._verbatim = steps, verbatim
        # Each question can be drawn once, as the first row that asks it.
        self._first: dict[tuple[Text, ...], Row] = {}
        if steps.shots:
            for row in rows:
                self._first.setdefault(question_in(row), row)
            if len(self._first) <= steps.shots:
                raise ValueError(
                    f"`shots={steps.shots}` needs at least {steps.shots + 1:,} different prompts, since no row is "
                    f"among its own shots, but there are {len(self._first):,}"
                )
        self._pool = list(self._first.values())

    def draw(self, row: Row) -> list[Row]:
        """Draw a row's shots. None of them asks what the row or its counterfactual does, which would give it away."""
        count = self._steps.shots
        if not count:
            return []
        own = [question_in(row)]
        if row.counterfactual is not None:
            own.append(question_in(counterfactual_as_prompt(row)))
        # Duplicates get the same shots. So they remain duplicates, which a held-out split keeps on one side.
        random = self._steps.random(Purpose.SHOTS, self._first[own[0]].number)
        shots = []
        for index in _in_random_order(len(self._pool), random):
            shot = self._pool[index]
            if question_in(shot) not in own and self._can_be_written(shot):
                shots.append(shot)
            if len(shots) == count:
                break
        if len(shots) < count:
            refuse_rows([(row.number, f"only {len(shots)} other rows can be its shots, and {count} are needed")])
        return shots

    def written(self, row: Row, shots: Sequence[Row]) -> Row:
        """Return the row with these shots before its prompt, and before its counterfactual."""
        if not shots:
            return row
        if row.counterfactual is not None:
            other = self._after(shots, counterfactual_as_prompt(row))
            # Where a turn has begun, a counterfactual that is plain text is ambiguous, and is left to be refused.
            if row.counterfactual_messages or row.begun is None:
                row = replace(row, counterfactual=other.prompt, counterfactual_messages=other.messages)
        return self._after(shots, row)

    def _after(self, shots: Sequence[Row], row: Row) -> Row:
        if not row.messages:
            lines = [self._answered(str(shot.prompt), shot) for shot in shots]
            return replace(row, prompt="\n".join([*lines, str(row.prompt)]))
        system = tuple(takewhile(lambda turn: turn.role == "system", row.messages))
        turns: list[Turn] = []
        for shot in shots:
            asked = [turn for turn in shot.messages if turn.role != "system"] or [Turn("user", str(shot.prompt))]
            turns += [*asked, Turn("assistant", self._answered(shot.begun or "", shot))]
        return replace(row, messages=(*system, *turns, *row.messages[len(system) :]))

    def _answered(self, text: str, shot: Row) -> str:
        """Return a text with the shot's first answer after it, spaced as it would be for scoring."""
        answer = str(shot.answers[0])
        if self._verbatim:
            return text + answer
        return "".join(join(text, answer)) if text else answer.strip(" ")

    def _can_be_written(self, shot: Row) -> bool:
        """Whether the space before a row's answer is clear. If not, it is no shot, but is refused only if studied."""
        try:
            self._answered((shot.begun or "") if shot.messages else str(shot.prompt), shot)
        except ValueError:
            return False
        return True


def _in_random_order(count: int, random: np.random.Generator) -> Iterator[int]:
    """Shuffle `range(count)` one item at a time, so that taking a few costs nothing for the rest."""
    moved: dict[int, int] = {}
    for place in range(count):
        other = int(random.integers(place, count))
        yield moved.get(other, other)
        moved[other] = moved.get(place, place)


def positions_after_shots(bare: Study, study: Study) -> NamedPositions:
    """Move the named positions of `bare`, whose rows have no shots, to the same tokens of `study`, whose rows do.

    So a word is not looked for in the shots, and an index counts in the row's own prompt.
    """
    prompts = [study.own_prompt(sample) for sample in study.samples]
    moved: dict[str, tuple[int, ...]] = {}
    problems: Problems = []
    for name, indices in bare.names.indices.items():
        column = []
        for row, sample, prompt, index in zip(bare.rows, bare.samples, prompts, indices):
            rest = sample.prompt.tokens[index:]
            new_index = len(prompt.tokens) - len(rest)
            # After a line break, the first word may be split into other tokens. Its last token is then still meant.
            own, found = _first_token_text(study, rest), _first_token_text(study, prompt.tokens[new_index:])
            is_same_word = own == found or (bool(own and found) and (own.endswith(found) or found.endswith(own)))
            if not is_same_word or prompt.tokens[new_index + 1 :] != rest[1:]:
                problems.append((row.number, f"at_{name} names a token that does not follow the shots"))
            column.append(new_index)
        moved[name] = tuple(column)
    refuse_rows(problems)
    return NamedPositions(moved, bare.names.faults)


def _first_token_text(study: Study, tokens: Sequence[int]) -> str:
    """Spell the first of some tokens without its leading space, which SentencePiece writes as ▁."""
    return "".join(study.spell(tokens[:1])).strip(" ▁")
