"""`read_prompts`: records, from a file or from Python, to checked rows."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from .columns import ABSENT, ANSWERS, ColumnMap, check_mapping, key, lookup, map_columns, mapping
from .files import Problems, Records, read_file, unpack
from .limits import MAX_LENGTH, MAX_ROWS, check_row_count
from .rows import Row, Text, refuse_rows

Prompts = str | os.PathLike[str] | Iterable[object]
"""A file, or a pandas frame, a dict of columns or a list of rows."""


def read_prompts(source: Prompts, *, columns: Mapping[str, str] | None = None, token_ids: bool = False) -> list[Row]:
    """Read and check a prompt set.

    >>> records = [{"text": "The capital of France is", "answer": " Paris"}]
    >>> [row] = read_prompts(records, columns={"prompt": "text"})
    >>> row.prompt, row.answers
    ('The capital of France is', (' Paris',))

    Args:
        source: the path of a CSV, TSV, JSON or JSON Lines file; or a list of dicts, a list of prompts or a
            pandas frame. The columns are `prompt` and, optionally, `answer`, `wrong_answer`,
            `counterfactual`, `template`, `pair` and `counterfactual_pair`. The layouts of auto-circuit,
            EAP-IG, BLiMP and CounterFact are recognised.
        columns: our names to yours, such as `{"prompt": "text"}`. Dotted paths reach into JSON, and `""`
            leaves a column out.
        token_ids: the answers are token ids of this model's tokenizer, as EAP-IG's `correct_idx` may be.

    Raises:
        ValueError: with every bad row.
    """
    columns = check_mapping(columns)
    if isinstance(source, str | os.PathLike):
        try:
            records, problems = read_file(Path(source).expanduser(), columns)
            return _rows(records, problems, columns, _Cells(token_ids, in_file=True))
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    items = _items(source)
    if items and all(isinstance(item, Row) for item in items):
        return items
    return _rows(list(enumerate(items, 1)), [], columns, _Cells(token_ids, in_file=False))


def _items(source: Any) -> list[Any]:
    if hasattr(source, "columns") and hasattr(source, "itertuples"):
        check_row_count(len(source))
        if len(set(source.columns)) < len(source.columns):
            raise ValueError("the frame has two columns of the same name: rename or remove one")
        values = source.astype(object).where(source.notna(), None)
        return [dict(zip(source.columns, row)) for row in values.itertuples(index=False, name=None)]
    if isinstance(source, Mapping):
        return unpack(source)
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise ValueError(f"prompts must be a path, a list or a pandas frame, not {type(source).__name__}")
    return list(islice(source, MAX_ROWS + 1))


def _rows(numbered: Records, problems: Problems, columns: Mapping[str, str], cells: "_Cells") -> list[Row]:
    check_row_count(len(numbered))
    records: Records = []
    empty = 0
    for position, item in numbered:
        number = position - empty
        if isinstance(item, Mapping) and all(map(_is_empty, item.values())):
            empty += 1
        elif isinstance(item, Mapping):
            records.append((number, item))
        elif isinstance(item, str | None) or (not cells.in_file and _is_ids(_plain(item))):
            records.append((number, {"prompt": item}))
        else:
            problems.append((number, "expected a prompt, or an object with named columns"))
    if not records:
        refuse_rows(problems)
        raise ValueError("there are no prompts")
    layout = map_columns([record for _, record in records], columns, cells.token_ids)

    parsed = []
    for number, record in records:
        parts, causes = _parts(record, layout, cells)
        problems.extend((number, cause) for cause in causes)
        parsed.append((number, parts))
    for name in dict.fromkeys(name for _, parts in parsed for name in parts if name != "prompt"):
        cause = f"{name} is empty, though other rows have one"
        problems.extend((number, cause) for number, parts in parsed if name not in parts)
    refuse_rows(problems)
    first = parsed[0][1]
    for name, needed in (("wrong_answer", "answer"), ("counterfactual_pair", "pair")):
        if name in first and needed not in first:
            raise ValueError(f"there is a {name} but no {needed}: add it, or map it with {mapping(**{needed: 'NAME'})}")
    return [
        Row(
            number=number,
            answers=parts.pop("answer", ()),
            wrong_answers=parts.pop("wrong_answer", ()),
            **parts,
        )
        for number, parts in parsed
    ]


def _parts(record: Mapping[Any, Any], layout: ColumnMap, cells: "_Cells") -> tuple[dict[str, Any], list[str]]:
    """A record's filled parts by our names (None for a bad one), and what is wrong with it."""
    paths, causes = layout.paths, []
    parts: dict[str, Any] = {}
    if layout.sentences is not None and _is_empty(lookup(record, paths["prompt"])):
        paths = {name: path for name, path in {**paths, **layout.sentences}.items() if path and name != "prompt"}
        parts["prompt"] = ""
    for name, path in paths.items():
        value = _plain(lookup(record, path))
        if _is_empty(value):
            if name == "prompt" or (layout.sentences is not None and name in ANSWERS):
                causes.append(f"{path} is empty")
                parts[name] = None
            continue
        try:
            parts[name] = cells.read(name, path, value)
        except ValueError as error:
            causes.append(f"{path} {error}")
            parts[name] = None
    if layout.subject and isinstance(parts.get("prompt"), str):
        subject = lookup(record, layout.subject)
        if isinstance(subject, str) and subject and "{}" in parts["prompt"]:
            parts["prompt"] = parts["prompt"].replace("{}", subject)
        else:
            causes.append(f"{paths['prompt']} needs {{}}, and {layout.subject} to fill it")
    return parts, causes


@dataclass(frozen=True)
class _Cells:
    """Turns a filled cell into text or token ids. An error's text follows the column's name."""

    token_ids: bool
    in_file: bool

    def read(self, name: str, path: str, value: Any) -> Text | tuple[Text, ...]:
        if name not in ANSWERS:
            return self.ids(value) if name in ("prompt", "counterfactual") and _is_ids(value) else _text(value)
        if key(path).endswith("idx") and isinstance(value, list):
            raise ValueError("must be one token id")
        alternatives = [value] if _is_ids(value) or not isinstance(value, list) else value
        # A repeated alternative would be counted twice.
        return tuple(dict.fromkeys(map(self.answer, alternatives)))

    def answer(self, value: Any) -> Text:
        if _is_ids(value):
            return self.ids(value)
        text = _text(value)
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


def _text(value: Any) -> str:
    if _is_empty(value):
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


def _plain(value: Any) -> Any:
    """Arrays and tuples as lists, and array scalars as Python's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [
            item.tolist() if hasattr(item, "tolist") else list(item) if isinstance(item, tuple) else item
            for item in value
        ]
    return value


def _is_ids(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(i, Integral) and not isinstance(i, bool) for i in value)
    )


def _is_empty(value: Any) -> bool:
    # A line break is a token that a model can be asked for; spaces alone are a blank cell.
    if isinstance(value, str):
        return not value.strip(" \N{NO-BREAK SPACE}")
    if isinstance(value, float):
        return value != value
    return value is None or value is ABSENT or (isinstance(value, list) and not value)
