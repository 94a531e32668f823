"""Multiple choice: an answer that points into a list of choices, by index, label or text."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from .columns import ABSENT, Record, key, lookup, mapping, plain

_LISTS = ("choices", "options", "endings", "candidates")
_POINTERS = ("answer", "answer_key", "answer_idx", "answer_index", "label", "gold")
FIRST_INDEX = {"answer_from_0": 0, "answer_from_1": 1}
"""Our names for a column of indices, which say where it starts counting."""


@dataclass(frozen=True)
class Choices:
    """Where a file keeps its choices, and how it says which is right."""

    paths: tuple[str, ...]
    """One column that lists them, or a column for each."""
    pointer: str
    first_index: int | None
    """`None` if the pointer is a choice's label or its text."""

    @classmethod
    def find(cls, records: Sequence[Record], names: Sequence[object], columns: Mapping[str, str]) -> "Choices | None":
        """`None` unless the answers must be looked up. One that is its own text, or a letter, is scored as written."""
        paths = (columns["choices"],) if "choices" in columns else _choice_columns(names)
        declared = [ours for ours in FIRST_INDEX if columns.get(ours)]
        if not paths or not paths[0]:
            if declared:
                raise ValueError(f"{declared[0]} needs a column of choices: map it with {mapping(choices='NAME')}")
            return None
        if declared:
            return cls(paths, columns[declared[0]], FIRST_INDEX[declared[0]])

        keys = set(map(key, names))
        pointer = columns.get("answer", next((name for name in _POINTERS if key(name) in keys), ""))
        if not pointer or key(pointer).split(".")[0] in map(key, paths):
            return None
        unindexed = cls(paths, pointer, None)
        pointed = [(unindexed._pointed(record), unindexed._labelled(record)) for record in records]
        filled = [(value, choices) for value, choices in pointed if value]
        numbers = [(value, choices) for value, choices in filled if re.fullmatch(r"[0-9]{1,9}", value)]
        # A stray cell must not turn a column of indices into text, so the others decide. It is refused later.
        if 2 * len(numbers) < len(filled) or not filled:
            wanted = "choices" in columns or (key(pointer) != "answer" and "answer" not in columns)
            return unindexed if wanted and filled else None
        # With no row left, `split` says what is wrong with each.
        pointed = [(value, choices) for value, choices in numbers if choices]
        if all(value in choices for value, choices in pointed):
            return unindexed  # The file's own labels are numbers.
        first_index = _first_index(pointer, pointed)
        return None if first_index is None and "choices" not in columns else cls(paths, pointer, first_index)

    def split(self, record: Record) -> tuple[object, list[object]]:
        """The right choice, and the others."""
        choices, value = self._labelled(record), self._pointed(record)
        texts = list(choices.values())
        if len(texts) < 2:
            raise ValueError(
                f"{self.paths[0]} must be a list of two or more, in JSON; to ignore it, pass {mapping(choices='')}"
            )
        if self.first_index is not None:
            found = [index for index in range(len(texts)) if str(index + self.first_index) == value]
        else:
            # A choice may be the text "A", which then comes before the label.
            found = [index for index, text in enumerate(texts) if str(text).strip() == value][:1]
            labelled = [index for index, label in enumerate(choices) if label.casefold() == value.casefold()]
            found = labelled if key(self.pointer) == "answerkey" and labelled else found or labelled
        if not found:
            raise ValueError(f"{self.pointer} is {value[:40]!r}, which points to none of the {len(texts)} choices")
        right = texts[found[0]]
        return right, [text for text in texts if text != right]

    def _pointed(self, record: Record) -> str:
        value = plain(lookup(record, self.pointer))
        if value is ABSENT or value is None:
            return ""
        # pandas writes 1 as 1.0 in a column that has ever had a gap.
        return re.sub(r"^([0-9]+)\.0+$", r"\1", str(value).strip())

    def _labelled(self, record: Record) -> dict[str, object]:
        """The choices by their labels: the file's own, or else A, B, C."""
        cells = [plain(lookup(record, path)) for path in self.paths]
        listed = cells[0] if len(cells) == 1 else cells
        if isinstance(listed, str):
            with suppress(ValueError, RecursionError):
                listed = json.loads(listed)
        if isinstance(listed, Mapping) and "text" in listed and "label" in listed:
            return dict(zip(map(str, plain(listed["label"])), plain(listed["text"])))
        if isinstance(listed, Mapping):
            return {str(label): text for label, text in listed.items()}
        if not isinstance(listed, list):
            return {}
        if all(isinstance(item, Mapping) and "text" in item and "label" in item for item in listed):
            return {str(item["label"]): item["text"] for item in listed}
        # A row may have fewer choices than the table has columns.
        while len(cells) > 1 and listed and listed[-1] in (ABSENT, None, ""):
            listed = listed[:-1]
        return {chr(ord("A") + index): text for index, text in enumerate(listed)}


def _choice_columns(names: Sequence[object]) -> tuple[str, ...]:
    by_key = {key(name): str(name) for name in names}
    for name in _LISTS:
        if name in by_key:
            return (by_key[name],)
    for stem in ("choice", "option", "ending"):
        for endings in ("0123456789", "123456789", "abcdefgh"):
            found = list(takewhile(bool, (by_key.get(stem + ending, "") for ending in endings)))
            if len(found) > 1:
                return tuple(found)
    # Columns called a and b may well be the terms of a sum.
    letters = tuple(takewhile(names.__contains__, "ABCDEFGH"))
    return letters if len(letters) > 2 else ()


def _first_index(pointer: str, pointed: Sequence[tuple[str, dict[str, object]]]) -> int | None:
    """Whether numbers count choices from 0 or from 1. `None` if they can only be the choices' own text."""
    readings: list[int | None] = [
        first for first in (0, 1) if all(0 <= int(value) - first < len(choices) for value, choices in pointed)
    ]
    if all(value in [str(text).strip() for text in choices.values()] for value, choices in pointed):
        readings.append(None)
    if len(readings) == 1:
        return readings[0]
    raise ValueError(
        f"cannot tell whether {pointer!r} counts the choices from 0 or from 1, or is the answer's own text: pass "
        f"{mapping(answer_from_0=pointer)}, {mapping(answer_from_1=pointer)} or {mapping(choices='')}"
    )
