"""Delimited text as records, and what it shares with a workbook: finding the header."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from .columns import Cell, Wanted, key, missing_column, missing_prompt
from .limits import MAX_LENGTH, MAX_LINES, MAX_TITLE_LINES, check_row_count
from .rows import Problems, Records

_DELIMITERS = ",;\t|"
_SNIFFED = 4096


def find_header(top: Sequence[Sequence[str]], wanted: Wanted) -> int | None:
    """Which of a table's first lines names its columns. `None` if they are given by number, and none does."""
    first = next((line for line in top if any(line)), [])
    if wanted.numbers and not _is_numbering(first):
        if 0 in wanted.numbers:
            raise ValueError("columns are numbered from 1, not from 0")
        if Wanted({}).header_score(first):
            raise ValueError("the first line looks like a header: map its columns by name, not by number")
        return None
    # The line that names most columns, since a title can be the word "Prompt".
    start = max(range(len(top)), key=lambda index: wanted.header_score(top[index]))
    score, header = wanted.header_score(top[start]), without_empty_end(top[start])
    if not score:
        names = max(top, key=len)
        raise (
            missing_column("`prompt=` uses", wanted.fields[0], names)
            if wanted.fields
            else missing_prompt(names, wanted.columns)
        )
    # In a file with no header, one cell such as "clean" must not turn the rows above it into a title.
    for number, above in enumerate(top[:start], 1):
        if score < 2 and sum(map(bool, above)) >= len(header) > 1:
            raise ValueError(
                f"line {start + 1} looks like the header, but line {number} above it is as wide: "
                "put the column names on the first line"
            )
    return start


def _is_numbering(cells: Sequence[str]) -> bool:
    """pandas calls columns 0, 1, 2 if they have no names, and writes that as a header."""
    names = [cell for cell in cells if cell]
    return any(names == [str(number) for number in range(start, start + len(names))] for start in (0, 1))


def without_empty_end(cells: Sequence[str]) -> list[str]:
    names = list(cells)
    while names and not names[-1]:
        names.pop()
    return names


def as_records(header: Sequence[str], rows: Iterable[tuple[int, Sequence[Cell]]], problems: Problems) -> Records:
    """Numbered rows under their column names. One that repeats the header is added to `problems` instead."""
    # A repeated name gets a space, so that it is refused as a second spelling if it is used.
    names = [f"{name} " if name and name in header[:index] else name for index, name in enumerate(header)]
    keys, records = list(map(key, header)), []
    for number, row in rows:
        if list(map(key, row[: len(header)])) == keys:
            problems.append((number, "it repeats the header"))
        else:
            records.append((number, dict(zip(names, [*row, *[""] * len(names)]))))
    return records


def split_roughly(text: str) -> list[list[str]]:
    """The first lines of a text, cut at every possible delimiter. That is enough to tell which is a header."""
    top = islice(io.StringIO(text, newline=None), MAX_TITLE_LINES + 1)
    return [[cell.strip('" \n') for cell in re.split(f"[{_DELIMITERS}]", line[:MAX_LENGTH])] for line in top]


def read_table(text: str, wanted: Wanted, suffix: str) -> tuple[Records, Problems]:
    top = split_roughly(text)
    start = find_header(top, wanted)
    if start is None:
        return _read_numbered(text, max(wanted.numbers), suffix), []

    # Only the header is sniffed: commas, apostrophes and leading spaces in prompts mislead the sniffer.
    # One column has no delimiter to find, and its commas are the prompts' own.
    delimiter = "\t"
    if len(top[start]) > 1:
        line = next(islice(io.StringIO(text, newline=None), start, None))
        try:
            delimiter = csv.Sniffer().sniff(line[:_SNIFFED], _DELIMITERS).delimiter
        except csv.Error:
            raise ValueError(f"cannot tell what separates the columns of the header on line {start + 1}") from None
    table = _Delimited(text, start, delimiter)
    if delimiter == "\t" and (len(top[start]) > 1 or suffix == ".tsv"):
        table = _settle_quoting(table)

    header = without_empty_end([name.strip() for name in next(table.rows(skip_spaces=True))])
    # Spaces after the header's delimiters mean padding. An answer's space can be its own, though, so it is
    # padding only if every cell in the file has one.
    spaced = (all(cell[:1] in ("", " ") for cell in row[1:]) for row in table.rows())
    padded_header = next(spaced) and len(header) > 1
    all_padded = padded_header and all(spaced)
    trim = [padded_header and not wanted.is_answer(name) for name in header]

    rows: list[tuple[int, Sequence[str]]] = []
    problems: Problems = []
    both_ways = zip(table.rows(skip_spaces=all_padded), table.rows(skip_spaces=True))
    for number, (row, trimmed) in enumerate(islice(both_ways, 1, None), 1):
        if [cell.lstrip(" ") for cell in row] != [cell.lstrip(" ") for cell in trimmed]:
            problems.append((number, "a space comes before an opening quote: put it inside the quotes"))
        elif "".join(row[len(header) :]).strip():
            problems.append((number, f"more cells than the header has names: quote any text that holds {delimiter!r}"))
        else:
            rows.append((number, [short if cut else whole for whole, short, cut in zip(row, trimmed, trim)]))
    return as_records(header, rows, problems), problems


class _BadQuote(ValueError):
    pass


@dataclass(frozen=True)
class _Delimited:
    text: str
    start: int
    """The number of lines before the table."""
    delimiter: str
    quoted: bool = True

    def rows(self, skip_spaces: bool = False) -> Iterator[list[str]]:
        """Those that are not empty."""
        lines = islice(io.StringIO(self.text, newline=None), self.start, None)
        mark = '"' if self.quoted else None
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=skip_spaces, quotechar=mark, strict=True)
        number, line = 0, self.start + 1
        try:
            for row in reader:
                if "".join(row).strip():
                    check_row_count(number)
                    yield row
                    number += 1
                elif reader.line_num > MAX_LINES:
                    raise ValueError(f"there are more than {MAX_LINES:,} lines, which is the limit")
                line = self.start + reader.line_num + 1
        except csv.Error as error:
            cause = 'a quote is not closed, or text follows it: quote the whole cell, and double each " in it'
            if "limit" in str(error):
                cause = f"a cell is longer than {MAX_LENGTH:,} characters, which is the limit, or a quote is not closed"
            raise _BadQuote(f"{f'row {number}' if number else 'the header'} (line {line}): {cause}") from None


def _settle_quoting(table: _Delimited) -> _Delimited:
    """Spreadsheets quote cells in a TSV as in a CSV. Most data sets never quote, and their quote marks are text."""
    if '"' not in table.text:
        return table
    unquoted = _Delimited(table.text, table.start, table.delimiter, quoted=False)
    lines = list(unquoted.rows())
    every_line_is_a_row = len({len(line) for line in lines}) == 1
    try:
        rows = list(table.rows())
        list(table.rows(skip_spaces=True))
    except _BadQuote:
        # A quoted header shows that the file means to quote, and has a mistake.
        if every_line_is_a_row and not lines[0][0].startswith('"'):
            return unquoted
        raise
    if every_line_is_a_row and len(lines[0]) > 1 and len(rows) != len(lines):
        number = next(number for number, row in enumerate(rows) if any("\n" in cell for cell in row))
        raise ValueError(
            f"row {number}: a quote mark opens here and another closes it lines later, but each of those lines is "
            'also a whole row: quote every cell that holds a ", and double each " in it'
        )
    return table


def _read_numbered(text: str, n_columns: int, suffix: str) -> Records:
    """A table with no header. Its delimiter is the one that cuts every row into the same number of cells."""
    readings = {}
    for delimiter in "\t" if suffix == ".tsv" else _DELIMITERS:
        table = _Delimited(text, 0, delimiter)
        try:
            rows = list((_settle_quoting(table) if delimiter == "\t" else table).rows())
        except _BadQuote:
            continue
        if len({len(row) for row in rows}) == 1 and len(rows[0]) >= n_columns:
            readings[delimiter] = rows
    splitting = [delimiter for delimiter, rows in readings.items() if len(rows[0]) > 1]
    # Prose has commas, but no tabs.
    chosen = ["\t"] if "\t" in splitting else splitting or list(readings)[:1]
    if len(chosen) != 1:
        problem = f"both {chosen[0]!r} and {chosen[1]!r} cut" if chosen else "no delimiter cuts"
        raise ValueError(f"{problem} every row into the same number of cells, {n_columns} or more: add a header")
    return [(number, numbered(row)) for number, row in enumerate(readings[chosen[0]], 1)]


def numbered(row: Sequence[Cell]) -> dict[str, Cell]:
    return {str(number): cell for number, cell in enumerate(row, 1)}
