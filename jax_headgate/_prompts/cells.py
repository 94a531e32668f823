"""One cell as text or as token ids."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real

from .columns import ABSENT, ANSWERS, Cell, key
from .limits import MAX_LENGTH
from .rows import Text


@dataclass(frozen=True)
class Unreadable:
    """A cell that is a fault only if its column is used."""

    reason: str


@dataclass(frozen=True)
class Cells:
    """Turns a filled cell into text or token ids. An error's text follows the column's name."""

    token_ids: bool
    in_file: bool

    def read(self, name: str, path: str, value: Cell) -> Text | tuple[Text, ...]:
        if name not in ANSWERS:
            return self.ids(value) if name in ("prompt", "counterfactual") and is_ids(value) else as_text(value)
        if key(path).endswith("idx") and isinstance(value, list):
            raise ValueError("must be one token id")
        alternatives = [value] if is_ids(value) or not isinstance(value, list) else value
        # A repeated alternative would be counted twice.
        return tuple(dict.fromkeys(map(self.answer, alternatives)))

    def answer(self, value: Cell) -> Text:
        if is_ids(value):
            return self.ids(value)
        text = as_text(value)
        if self.token_ids:
            if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text):
                raise ValueError(f"is {text[:40]!r}, which is not a token id")
            return (int(text),)
        if re.fullmatch(r"""\s*\[\s*['"].*['"]\s*\]\s*""", text):
            raise ValueError("is a list written as text: give alternatives as a list in a JSON file")
        return text

    def ids(self, value: list[int]) -> tuple[int, ...]:
        if self.in_file and not self.token_ids:
            raise ValueError("is a list of numbers: quote them if they are text, or pass `token_ids=True`")
        if len(value) > MAX_LENGTH:
            raise ValueError(f"is longer than {MAX_LENGTH:,} tokens, which is the limit")
        if min(value) < 0:
            raise ValueError("has a negative token id")
        return tuple(value)


def as_text(value: Cell) -> str:
    if isinstance(value, Unreadable):
        raise ValueError(value.reason)
    if is_empty(value):
        raise ValueError("has an empty alternative")
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        # True or true, 7 or 7.0 or 007: the spelling has been lost, and it decides the tokens.
        raise ValueError("is a boolean or a whole float, whose spelling is lost: give it as text (dtype=str)")
    if not isinstance(value, str | Real | Decimal):
        raise ValueError(
            f"must be text, not {'an object' if isinstance(value, Mapping) else f'a {type(value).__name__}'}"
        )
    text = str(value)
    if len(text) > MAX_LENGTH:
        raise ValueError(f"is longer than {MAX_LENGTH:,} characters, which is the limit")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("holds a NUL or half of a surrogate pair, so its text is damaged")
    return text


def is_ids(value: Cell) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(i, Integral) and not isinstance(i, bool) for i in value)
    )


def is_empty(value: Cell) -> bool:
    # A line break is a token that a model can be asked for; spaces alone are a blank cell.
    if isinstance(value, str):
        return not value.strip(" \N{NO-BREAK SPACE}")
    if isinstance(value, float):
        return value != value
    return value is None or value is ABSENT or (isinstance(value, list) and not value)
