"""Match column names, and find a record's cells by them.

"Our" names are the parts of a row, such as `prompt` and `wrong_answer`. A *path* says where the user's file keeps one
of them. It is a column's name, a dotted path into nested JSON such as `target_true.str`, or a column's number. Names
are compared by their `key`, so `Wrong Answer` and `wrong_answer` are the same column.
"""

import json
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from .labels import Labels, checked_labels

Cell = Any
"""A value as a file or a caller gave it. `cells.py` decides whether it can be used."""
Record = Mapping[Any, Cell]
"""The cells of one row, by the user's column names."""

# These are the column names that are recognised for each of ours. Names such as `clean`, `corrupt` and `correct_idx`
# come from the files of auto-circuit and EAP-IG.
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
CONVERSATIONS = (MESSAGES, "conversations", "conversation")
"""The usual names for a column of turns. The second is ShareGPT's."""
ANSWERS = ("answer", "wrong_answer")
PROMPTS = ("prompt", "counterfactual")
_INDICES = ("answer_from_0", "answer_from_1")
AS_TEXT = "_as_text"
"""With this ending, a key of `columns=` also says that a list of numbers in that column is text."""
_MAPPABLE = (*SPELLINGS, MESSAGES, "system", "choices", *_INDICES, *(name + AS_TEXT for name in PROMPTS + ANSWERS))
INSTRUCTION = "instruction"
INSTRUCTION_INPUTS = ("input", "context")
"""Alpaca's and Dolly's names for the text that follows the instruction in some rows."""
INSTRUCTION_ANSWERS = ("output", "response")
SYSTEM_KEYS = ("system", "systemprompt", "systemmessage")
"""The keys of the usual names for a column of system turns."""
# Data sets leave these columns empty wherever a row needs no more than its question.
_OPTIONAL = (*INSTRUCTION_INPUTS, "hint", *SYSTEM_KEYS)
BLIMP_PREFIX = {
    "prompt": "one_prefix_prefix",
    "answer": "one_prefix_word_good",
    "wrong_answer": "one_prefix_word_bad",
}
BLIMP_SENTENCES = {"answer": "sentence_good", "wrong_answer": "sentence_bad"}
ABSENT = object()
"""What `lookup` returns for a column that a record does not have."""


@dataclass(frozen=True)
class Wanted:
    """What the user has said of a prompt set's columns."""

    columns: Mapping[str, str]
    """Maps our names to the user's paths. An empty path leaves that part out."""
    token_ids: bool = False
    """Whether the answers are token ids."""
    pattern: str | None = None
    """The `prompt=` argument, which builds the prompt from columns, as `"{premise} So {hypothesis}?"` does."""
    continues_turns: bool = False
    """Whether an assistant's last turn will be continued. It is then no answer, and so only some rows may have one."""
    as_chats: bool = False
    """Whether each plain prompt will become a user's turn."""
    as_text: frozenset[str] = frozenset()
    """Our names for the columns in which a list of numbers is text, and not token ids."""
    is_reference: bool = False
    """Whether the rows are only averaged over. They may then be bare prompts, whatever `columns` says."""
    labels: Mapping[str, str] | None = None
    """The answer for each value of the answer's column, if that holds labels."""
    will_pair: bool = False
    """Whether a row that has no counterfactual will be given one, with a wrong answer."""

    @classmethod
    def checked(cls, columns: Mapping[str, str | int] | None, token_ids: bool, pattern: str | None) -> "Wanted":
        """Check the user's arguments, and respell the keys of `columns` as our names."""
        if not isinstance(columns, Mapping | None):
            raise ValueError(f"columns must be a dict such as {{'prompt': 'text'}}, not {columns!r}")
        ours_by_key = {key(name): name for name in _MAPPABLE}
        mapped: dict[str, str] = {}
        as_text = set()
        for name, path in (columns or {}).items():
            if re.match("(?i)at_", str(name)) and not path:
                mapped[name] = ""  # This column is not to be read as a named position.
                continue
            if key(name) not in ours_by_key:
                raise ValueError(f"`columns=` maps {name!r}, which is not one of {', '.join(_MAPPABLE)}")
            ours = ours_by_key[key(name)]
            if ours.endswith(AS_TEXT):
                ours = ours.removesuffix(AS_TEXT)
                as_text.add(ours)
            path = "" if path is None else str(path).strip()
            if key(mapped.setdefault(ours, path)) != key(path):
                raise ValueError(f"`columns=` maps {ours} to both {mapped[ours]!r} and {path!r}: keep one")
        _check_one_answer(mapped)
        if mapped.get(MESSAGES):
            if mapped.get("prompt"):
                raise ValueError("`columns=` maps both prompt and messages, of which a row has one")
            mapped["prompt"] = mapped[MESSAGES]
        wanted = cls(mapped, token_ids, pattern, as_text=frozenset(as_text))
        if pattern is not None and (mapped.get("prompt") or not wanted.fields):
            raise ValueError('`prompt=` must name columns in braces, as "{premise} So" does, and be the only prompt')
        return wanted

    def with_labels(self, labels: Labels | None) -> "Wanted":
        """Check the user's `labels=`, and add them."""
        if labels is None:
            return self
        if self.token_ids:
            raise ValueError("`labels=` spells the answers as text, so it cannot go with `token_ids=True`")
        if any(self.columns.get(ours) for ours in ("choices", *_INDICES)):
            raise ValueError("both `labels=` and the choices that `columns=` maps would give the answers: keep one")
        return replace(self, labels=checked_labels(labels))

    @cached_property
    def pieces(self) -> list[tuple[str, str | None]]:
        """The pattern as pairs of a literal text and the column that follows it, if one does."""
        try:
            parsed = list(string.Formatter().parse(self.pattern or ""))
        except ValueError:
            raise ValueError("`prompt=` has a brace that is not matched: write {{ or }} for a plain one") from None
        if any(field == "" or spec or conversion for _, field, spec, conversion in parsed):
            raise ValueError("`prompt=` may have only a column's name in braces: write {{ or }} for a plain one")
        return [(text, field and field.removesuffix("?")) for text, field, _, _ in parsed]

    def may_be_empty(self, field: str) -> bool:
        """Whether the pattern does without this column in a row that leaves it empty.

        Elsewhere an empty cell would leave a gap in a sentence, and is more likely a fault in the file.
        """
        lines = (self.pattern or "").split("\n")
        has_own_line = "{" + field + "}" in [line.strip() for line in lines[1:]]
        is_marked = any("{" + field + "?}" in line for line in lines)
        return has_own_line or is_marked or key(field) in _OPTIONAL

    def without(self, *names: str) -> "Wanted":
        """Leave these parts of a row out."""
        return replace(self, columns={**self.columns, **dict.fromkeys(names, "")})

    @property
    def fields(self) -> list[str]:
        """The columns that the pattern uses."""
        return [field for _, field in self.pieces if field]

    @property
    def numbers(self) -> list[int]:
        """The numbers of the user's columns. The list is empty unless every column is given by number."""
        paths = [path for path in self.columns.values() if path] + self.fields
        if not all(path.isdecimal() for path in paths):
            return []
        return [int(path) for path in paths]

    def header_score(self, names: Sequence[str]) -> int:
        """Count the known column names among a line's cells. A line that names no source of prompts scores 0."""
        keys = set(map(key, names))
        prompt_columns = self._prompt_columns()
        beside_instruction = keys & {*INSTRUCTION_INPUTS, *INSTRUCTION_ANSWERS}
        if beside_instruction and not self.fields and not self.columns.get("prompt"):
            prompt_columns.append(INSTRUCTION)
        if keys.isdisjoint(map(key, prompt_columns)):
            return 0
        known = [*prompt_columns, *self.columns.values(), "completion"]
        if INSTRUCTION in keys:
            known += beside_instruction
        for spellings in SPELLINGS.values():
            known += spellings
        known_keys = set(map(key, known)) - {""}
        return len(keys & known_keys)

    def _prompt_columns(self) -> list[str]:
        """Return the names of the columns from which the prompts could come."""
        if self.fields:
            return self.fields
        if self.columns.get("prompt"):
            return [self.columns["prompt"]]
        names = [*SPELLINGS["prompt"], *CONVERSATIONS]
        names += [BLIMP_PREFIX["prompt"], "sentence_good", "requested_rewrite.prompt"]
        # A file that compares whole sentences has no prompt, so its answer column stands in for one.
        if self.columns.get("answer") and (self.columns.get("wrong_answer") or "prompt" in self.columns):
            names.append(self.columns["answer"])
        return names

    def is_answer(self, name: str) -> bool:
        """Whether a column of this name could hold an answer or a wrong answer."""
        spellings = ["completion", "continuation", *INSTRUCTION_ANSWERS]
        for ours in ANSWERS:
            spellings += [*SPELLINGS[ours], BLIMP_PREFIX[ours], self.columns.get(ours, "")]
        return key(name) in map(key, spellings)


def _check_one_answer(mapped: Mapping[str, str]) -> None:
    """Refuse two sources of the answer, of which one would be ignored."""
    given = [ours for ours in ("answer", *_INDICES) if mapped.get(ours)]
    if set(_INDICES) <= set(given) or len({key(mapped[ours]) for ours in given}) > 1:
        raise ValueError(f"`columns=` maps both {given[-2]} and {given[-1]}, and a row has one answer: keep one")


def key(name: object) -> str:
    """Return a column name without its case, spacing, hyphens and underscores."""
    # Whole cells are tried as names too. Long ones are no names, and would only fill the cache.
    if isinstance(name, str) and len(name) < 200:
        return _key(name)
    return str(name)


@lru_cache(maxsize=1024)
def _key(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).casefold()


def kept_apart(names: Sequence[str]) -> list[str]:
    """Add a space to each repeated name, so that a record keeps both cells. `lookup` refuses the pair if it is used."""
    return [f"{name} " if name and name in names[:index] else name for index, name in enumerate(names)]


def lookup(record: Cell, path: str) -> Cell:
    """Return the value at a column name or a dotted path, or `ABSENT`. In a path, a number indexes a list."""
    record = plain(record)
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
    # A column's own name may hold dots, as in a flattened table, so the path is not simply split at them.
    for name, value in record.items():
        prefix = f"{key(name)}."
        if wanted.startswith(prefix):
            return lookup(value, wanted.removeprefix(prefix))
    return ABSENT


def is_turn(value: Record) -> bool:
    """Whether an object is a turn of a chat, in OpenAI's form or in ShareGPT's."""
    return "role" in value or ("from" in value and "value" in value)


def plain(value: Cell) -> Cell:
    """Convert arrays and tuples to lists, and array scalars to Python's, in a value and in its items."""

    def one_level(item: Cell) -> Cell:
        if hasattr(item, "tolist"):
            return item.tolist()
        return list(item) if isinstance(item, tuple) else item

    value = one_level(value)
    return list(map(one_level, value)) if isinstance(value, list) else value


def mapping(**columns: object) -> str:
    """Spell the `columns=` argument that maps these columns, for an error message to suggest."""
    return f"`columns={json.dumps(columns, ensure_ascii=False, default=str)}`"


def missing_prompt(names: Iterable[object], columns: Mapping[str, str]) -> ValueError:
    """Make the error for a file with no prompts among its columns, which are `names`."""
    if columns.get("prompt"):
        return missing_column("`columns=` maps prompt to", columns["prompt"], names)
    return ValueError(
        f"there is no 'prompt' column among {shown_names(names)}: name the columns in a header, or map yours with "
        f"{mapping(prompt='NAME', answer='NAME')}, by number from 1 if there is no header; for whole sentences, "
        f"use {mapping(prompt='', answer='NAME', wrong_answer='NAME')}"
    )


class MissingColumn(ValueError):
    """The user named a column that the file lacks. `names` are the columns that it does have."""

    names: list[object]


def missing_column(asking: str, path: str, names: Iterable[object]) -> MissingColumn:
    """Make the error for a column that the user named and the file lacks. `asking` says which argument named it."""
    names = list(names)
    error = MissingColumn(f"{asking} {path!r}, but there is no such column among {shown_names(names)}")
    error.names = names
    return error


def shown_names(names: Iterable[object]) -> str:
    """List the first of a file's column names, for an error message."""
    shown = [repr(str(name)[:40]) for name in names if name != ""]
    if not shown:
        return "none"
    if len(shown) > 12:
        return ", ".join(shown[:12]) + " and more"
    return ", ".join(shown)
