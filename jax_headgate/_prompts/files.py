"""A CSV, TSV, JSON or JSON Lines file, as numbered records."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from .columns import is_answer, is_header, key, missing_prompt
from .limits import MAX_BYTES, MAX_LENGTH, MAX_LINES, MAX_NESTING, MAX_TITLE_LINES, check_row_count

Records = list[tuple[int, Any]]
Problems = list[tuple[int, str]]

_DELIMITERS = ",;\t|"
_SNIFFED = 4096
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".arrow", ".pkl", ".pt", ".gz", ".zip")
_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} levels deep, which is the limit"
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")


def read_file(path: Path, columns: Mapping[str, str]) -> tuple[Records, Problems]:
    """The file's records, and its rows that could not be split into cells."""
    suffix = path.suffix.lower()
    if suffix in _NOT_TEXT:
        raise ValueError(f"{suffix} files are not read: save it as CSV UTF-8, TSV, JSON or JSON Lines")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise type(error)(f"cannot read the prompt file {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES >> 20} MiB, which is the limit")
    try:
        # Unicode identifies itself. A guess among 8-bit code pages could silently change a prompt.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not UTF-8 or UTF-16 text (byte {error.object[error.start]:#04x}): "
            "save the file with that encoding, which Excel calls 'CSV UTF-8'"
        ) from None
    if not text.strip():
        raise ValueError("the file is empty")
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and re.match(r"\s*[\[{]", text)):
        return list(enumerate(_json(text), 1)), []
    return _table(text, columns)


def _table(text: str, columns: Mapping[str, str]) -> tuple[Records, Problems]:
    top = list(islice(io.StringIO(text, newline=None), MAX_TITLE_LINES + 1))
    names = [[cell.strip('" \n') for cell in re.split(f"[{_DELIMITERS}]", line[:MAX_LENGTH])] for line in top]
    # The line that names most columns, since a title can be the word "Prompt".
    start = max(range(len(top)), key=lambda i: is_header(names[i], columns))
    if not is_header(names[start], columns):
        longest = max(names, key=len)
        raise missing_prompt(longest, columns)
    # Only the header is sniffed: commas, apostrophes and leading spaces in prompts mislead the sniffer.
    # One column has no delimiter to find, and its commas are the prompts' own.
    try:
        dialect = csv.Sniffer().sniff(top[start][:_SNIFFED], _DELIMITERS) if len(names[start]) > 1 else csv.excel_tab
    except csv.Error:
        raise ValueError(f"cannot tell what separates the columns of the header on line {start + 1}") from None

    def cells(skip_spaces: bool) -> Iterator[list[str]]:
        return _cells(text, start, dialect.delimiter, skip_spaces)

    header = [name.strip() for name in next(cells(True))]
    while header and not header[-1]:
        header.pop()
    # In a file with no header, one cell such as "clean" must not turn the rows above it into a title.
    for number, above in enumerate(names[:start], 1):
        if is_header(header, columns) < 2 and sum(map(bool, above)) >= len(header) > 1:
            raise ValueError(
                f"line {start + 1} looks like the header, but line {number} above it is as wide: "
                "put the column names on the first line"
            )
    # Spaces after the header's delimiters mean padding. An answer's space can be its own, though, so it is
    # padding only if every cell in the file has one.
    spaced = (all(cell[:1] in ("", " ") for cell in row[1:]) for row in cells(False))
    padded_header = next(spaced) and len(header) > 1
    padded = padded_header and all(spaced)
    trim = [padded_header and not is_answer(name, columns) for name in header]

    records: Records = []
    problems: Problems = []
    for number, (row, trimmed) in enumerate(islice(zip(cells(padded), cells(True)), 1, None), 1):
        if [cell.lstrip(" ") for cell in row] != [cell.lstrip(" ") for cell in trimmed]:
            problems.append((number, "a space comes before an opening quote: put it inside the quotes"))
        elif "".join(row[len(header) :]).strip():
            cause = f"more cells than the header has names: quote any text that holds {dialect.delimiter!r}"
            problems.append((number, cause))
        elif [key(cell) for cell in row[: len(header)]] == [key(name) for name in header]:
            problems.append((number, "it repeats the header"))
        else:
            # A repeated name gets a space, so that it is refused as a second spelling if it is used.
            record: dict[str, str] = {}
            for i, name in enumerate(header):
                cell = "" if i >= len(row) else trimmed[i] if trim[i] else row[i]
                record[f"{name} " if name and name in record else name] = cell
            records.append((number, record))
    return records, problems


def _cells(text: str, start: int, delimiter: str, skip_spaces: bool) -> Iterator[list[str]]:
    lines = islice(io.StringIO(text, newline=None), start, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    number, line = 0, start + 1
    try:
        for row in reader:
            if "".join(row).strip():
                check_row_count(number)
                yield row
                number += 1
            elif reader.line_num > MAX_LINES:
                raise ValueError(f"there are more than {MAX_LINES:,} lines, which is the limit")
            line = start + reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"a cell is longer than {MAX_LENGTH:,} characters, which is the limit, or a quote is not closed"
            if "limit" in str(error)
            else 'a quote is not closed, or text follows it: quote the whole cell, and double each " in it'
        )
        raise ValueError(f"{f'row {number}' if number else 'the header'} (line {line}): {cause}") from None


def _json(text: str) -> list[Any]:
    # Decimal keeps `1.50` as it was written.
    decoder = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object)
    values: list[Any] = []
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


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        names = [name for name, _ in pairs]
        twice = next(name for name, first in zip(names, [*result, None]) if name != first)
        raise ValueError(f"a JSON object has the key {twice!r} twice")
    return result


def unpack(value: Any) -> list[Any]:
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
    if tables == ["requested_rewrite"]:
        return [value]
    if len(tables) == 1 or "prompts" in tables:
        return value["prompts" if "prompts" in tables else tables[0]]
    if tables:
        raise ValueError(f"there are several lists of rows ({', '.join(map(repr, tables))}): keep one")
    if parts and all(isinstance(part, list) for part in parts):
        if len({len(part) for part in parts}) > 1:
            lengths = ", ".join(f"{name!r} has {len(part)}" for name, part in value.items())
            raise ValueError(f"the columns differ in length: {lengths}")
        return [dict(zip(value, row)) for row in zip(*parts)]
    return [value]
