"""JSON and JSON Lines as records."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal

from .columns import Cell, key
from .limits import MAX_NESTING, check_row_count

_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} levels deep, which is the limit"
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")


def read_json(text: str) -> list[Cell]:
    # Decimal keeps `1.50` as it was written.
    decoder = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object)
    values: list[Cell] = []
    end = 0
    while found := _NEXT_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        values.append(value)
        check_row_count(len(values))
    level = values
    for _ in range(MAX_NESTING + 1):
        level = [value for value in level if isinstance(value, dict | list)]
        if not level:
            return unpack(values[0]) if len(values) == 1 else values
        level = [item for value in level for item in (value.values() if isinstance(value, dict) else value)]
    raise ValueError(_TOO_DEEP)


def _object(pairs: list[tuple[str, Cell]]) -> dict[str, Cell]:
    result = dict(pairs)
    if len(result) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(name for name, first in zip(names, [*result, None]) if name != first)
        raise ValueError(f"a JSON object has the key {twice!r} twice")
    return result


def unpack(value: Cell) -> list[Cell]:
    """The records in a list, under a key, or in one of the orientations that pandas saves."""
    if not isinstance(value, Mapping):
        return value if isinstance(value, list) else [value]
    parts = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        if any(not isinstance(row, list) or len(row) != len(value["columns"]) for row in value["data"]):
            raise ValueError("each row under 'data' must be a list as long as 'columns'")
        return [dict(zip(map(str, value["columns"]), row)) for row in value["data"]]
    if parts and all(isinstance(part, Mapping) for part in parts):
        if not all(str(label).isdigit() for label in parts[0]):
            return [value] if "requested_rewrite" in value else parts
        labels = dict.fromkeys(label for part in parts for label in part)
        return [{name: part.get(label) for name, part in value.items()} for label in labels]
    if any(isinstance(value[name], str) for name in value if key(name) in ("prompt", "clean")):
        return [value]
    tables = [name for name, part in value.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
    if tables == ["requested_rewrite"] or any("role" in value[name][0] for name in tables):
        return [value]  # One row, with a list in it.
    if len(tables) == 1 or "prompts" in tables:
        records = value["prompts" if "prompts" in tables else tables[0]]
        # auto-circuit names positions once for all its prompts.
        shared = {"word_idxs": value["word_idxs"]} if value.get("word_idxs") else {}
        return [shared | record if isinstance(record, dict) and record else record for record in records]
    if tables:
        raise ValueError(f"there are several lists of rows ({', '.join(map(repr, tables))}): keep one")
    if parts and all(isinstance(part, list) for part in parts):
        if len({len(part) for part in parts}) > 1:
            lengths = ", ".join(f"{name!r} has {len(part)}" for name, part in value.items())
            raise ValueError(f"the columns differ in length: {lengths}")
        return [dict(zip(value, row)) for row in zip(*parts)]
    return [value]
