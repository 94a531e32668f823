"""A run's CSV files, in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable

from .._scores import Scores, reading, table


def effects_csv(scores: Scores) -> bytes:
    columns = table.columns(scores)
    columns["stderr"] = [None if value != value else value for value in columns["stderr"]]
    return _written([list(columns), *(map(_effect_cell, row) for row in zip(*columns.values()))])


def texts_csv(scores: Scores) -> bytes:
    """A row for each prompt, and a column of what was written for each set of gates."""
    details = scores.details
    rows: list[Iterable[object]] = [["row", "prompt", "answer", *details["rates"]]]
    for (number, prompt), answers, *texts in zip(reading.example_rows(scores), details["answers"], *details["texts"]):
        rows.append([number, *map(_as_text, (prompt, " | ".join(answers), *texts))])
    # The mark makes Excel read the file as UTF-8.
    return "\ufeff".encode() + _written(rows, "\r\n")


def _written(rows: Iterable[Iterable[object]], line_end: str = "\n") -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows(rows)
    return text.getvalue().encode(errors="replace")


def _effect_cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would turn a set called "9.10" into 9.1, or into a date.
        return f"heads {value}" if re.fullmatch(r"[0-9][0-9.,+ ]*", value) else _as_text(value)
    return f"{value:.9g}" if isinstance(value, float) else value


def _as_text(text: str) -> str:
    """An apostrophe stops a spreadsheet from running the text as a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text
