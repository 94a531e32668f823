"""Column names: ours, the user's, and how to find a cell by one."""

import json
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

Cell = Any
"""Whatever a file or a caller put there. `cells.py` decides whether it can be used."""
Record = Mapping[Any, Cell]

# The later spellings are auto-circuit's and EAP-IG's.
SPELLINGS = {
    "prompt": ("prompt", "prompts", "clean"),
    "answer": ("answer", "answers", "correct_idx"),
    "wrong_answer": ("wrong_answer", "wrong_answers", "incorrect_idx"),
    "counterfactual": ("counterfactual", "counterfactuals", "corrupt", "corrupted"),
    "template": ("template",),
    "pair": ("pair",),
    "counterfactual_pair": ("counterfactual_pair",),
}
MESSAGES = "messages"
_MAPPABLE = (*SPELLINGS, MESSAGES, "choices", "answer_from_0", "answer_from_1")
ANSWERS = ("answer", "wrong_answer")
BLIMP_PREFIX = {
    "prompt": "one_prefix_prefix",
    "answer": "one_prefix_word_good",
    "wrong_answer": "one_prefix_word_bad",
}
BLIMP_SENTENCES = {"answer": "sentence_good", "wrong_answer": "sentence_bad"}
ABSENT = object()


@dataclass(frozen=True)
class Wanted:
    """What the user has said of a prompt set's columns."""

    columns: Mapping[str, str]
    """Our names to theirs."""
    token_ids: bool = False
    pattern: str | None = None
    """Builds the prompt from columns, as `"{premise} So {hypothesis}?"` does."""

    @classmethod
    def checked(cls, columns: Mapping[str, str | int] | None, token_ids: bool, pattern: str | None) -> "Wanted":
        if not isinstance(columns, Mapping | None):
            raise ValueError(f"columns must be a dict such as {{'prompt': 'text'}}, not {columns!r}")
        ours, mapped = {key(name): name for name in _MAPPABLE}, {}
        for name, path in (columns or {}).items():
            if re.match("(?i)at_", str(name)) and not path:
                mapped[name] = ""  # A column that is not to be read as a named position.
                continue
            if key(name) not in ours:
                raise ValueError(f"`columns=` maps {name!r}, which is not one of {', '.join(_MAPPABLE)}")
            mapped[ours[key(name)]] = "" if path is None else str(path).strip()
        if mapped.get(MESSAGES):
            if mapped.get("prompt"):
                raise ValueError("`columns=` maps both prompt and messages, of which a row has one")
            mapped["prompt"] = mapped[MESSAGES]
        wanted = cls(mapped, token_ids, pattern)
        if pattern is not None and (mapped.get("prompt") or not wanted.fields):
            raise ValueError('`prompt=` must name columns in braces, as "{premise} So" does, and be the only prompt')
        return wanted

    @cached_property
    def pieces(self) -> list[tuple[str, str | None]]:
        """The pattern, as plain texts and the column that follows each."""
        try:
            parsed = list(string.Formatter().parse(self.pattern or ""))
        except ValueError:
            raise ValueError("`prompt=` has a brace that is not matched: write {{ or }} for a plain one") from None
        if any(field == "" or spec or conversion for _, field, spec, conversion in parsed):
            raise ValueError("`prompt=` may have only a column's name in braces: write {{ or }} for a plain one")
        return [(text, field) for text, field, _, _ in parsed]

    @property
    def fields(self) -> list[str]:
        return [field for _, field in self.pieces if field]

    @property
    def numbers(self) -> list[int]:
        """The columns' numbers, if all are given by number."""
        paths = [*filter(None, self.columns.values()), *self.fields]
        return list(map(int, paths)) if all(map(str.isdecimal, paths)) else []

    def header_score(self, names: Sequence[str]) -> int:
        """How many of a line's cells are known column names; 0 unless one of them leads to a prompt."""
        leads = [*SPELLINGS["prompt"], MESSAGES, BLIMP_PREFIX["prompt"], "sentence_good", "requested_rewrite.prompt"]
        if self.fields or self.columns.get("prompt"):
            leads = self.fields or [self.columns["prompt"]]
        elif self.columns.get("answer") and (self.columns.get("wrong_answer") or "prompt" in self.columns):
            leads.append(self.columns["answer"])  # Whole sentences.
        keys = set(map(key, names))
        if keys.isdisjoint(map(key, leads)):
            return 0
        known = [*leads, *self.columns.values(), *(name for spellings in SPELLINGS.values() for name in spellings)]
        return len(keys.intersection(map(key, [*known, "completion"])) - {""})

    def is_answer(self, name: str) -> bool:
        spellings = (n for ours in ANSWERS for n in (*SPELLINGS[ours], BLIMP_PREFIX[ours], self.columns.get(ours, "")))
        return key(name) in map(key, (*spellings, "completion", "continuation"))


def key(name: object) -> str:
    """A column name without its case, spacing, hyphens and underscores."""
    return _key(name) if isinstance(name, str) and len(name) < 200 else str(name)


@lru_cache(maxsize=1024)
def _key(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).casefold()


def lookup(record: Cell, path: str) -> Cell:
    """The value at a column name or a dotted path, or `ABSENT`."""
    if isinstance(record, list):
        record = dict(enumerate(record))
    if not isinstance(record, Mapping):
        return ABSENT
    wanted = key(path)
    found = [name for name in record if key(name) == wanted]
    if len(found) > 1:
        raise ValueError(f"two columns are named {path!r}: rename or remove one")
    if found:
        return record[found[0]]
    for name, value in record.items():
        if wanted.startswith(f"{key(name)}."):
            return lookup(value, wanted[len(key(name)) + 1 :])
    return ABSENT


def plain(value: Cell) -> Cell:
    """Arrays and tuples as lists, and array scalars as Python's, two levels deep."""

    def one_level(item: Cell) -> Cell:
        if hasattr(item, "tolist"):
            return item.tolist()
        return list(item) if isinstance(item, tuple) else item

    value = one_level(value)
    return list(map(one_level, value)) if isinstance(value, list) else value


def mapping(**columns: object) -> str:
    """The argument that maps these columns, for a message."""
    return f"`columns={json.dumps(columns, ensure_ascii=False, default=str)}`"


def missing_prompt(names: Iterable[object], columns: Mapping[str, str]) -> ValueError:
    if columns.get("prompt"):
        return missing_column("`columns=` maps prompt to", columns["prompt"], names)
    return ValueError(
        f"there is no 'prompt' column among {_shown(names)}: name the columns in a header, or map yours with "
        f"{mapping(prompt='NAME', answer='NAME')}, by number from 1 if there is no header; for whole sentences, "
        f"use {mapping(prompt='', answer='NAME', wrong_answer='NAME')}"
    )


def missing_column(asking: str, path: str, names: Iterable[object]) -> ValueError:
    return ValueError(f"{asking} {path!r}, but there is no such column among {_shown(names)}")


def _shown(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:40]) for name in names if name != ""]
    return ", ".join(shown[:12]) + (" and more" if len(shown) > 12 else "") or "none"
