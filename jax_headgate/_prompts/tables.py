"""Read delimited text, such as CSV, as records. Workbooks share the functions that find and apply a header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, repeat
from statistics import median_low

from .columns import Cell, Wanted, kept_apart, key, missing_column, missing_prompt
from .limits import MAX_LENGTH, MAX_LINES, MAX_TITLE_LINES, check_row_count
from .rows import Problems, Records

_DELIMITERS = ",;\t|"
_SNIFFED = 4096  # Only this many characters of a header are searched for its delimiter.
_MOST_WORDS_IN_NAME = 4  # A cell with more words is taken for prose.


def find_header(top: Sequence[Sequence[str]], wanted: Wanted, text: str | None = None) -> int | None:
    """Return the index of the header among a table's first lines, which may begin with a title.

    The result is `None` if the user gave the columns by number, and the table has no header. `text` is the table's
    text, if `top` was only cut roughly from that.
    """
    first = next((line for line in top if any(line)), [])
    if wanted.numbers and not _is_numbering(first):
        if 0 in wanted.numbers:
            raise ValueError("columns are numbered from 1, not from 0")
        if Wanted({}).header_score(first):
            raise ValueError("the first line looks like a header: map its columns by name, not by number")
        return None
    # The header is the line that names most columns. The first to name any could be a title, such as "Prompt".
    start = max(range(len(top)), key=lambda index: wanted.header_score(top[index]))
    score = wanted.header_score(top[start])
    if not score:
        names = _likely_header(top if text is None else _split_evenly(text), wanted)
        if wanted.fields:
            raise missing_column("`prompt=` uses", wanted.fields[0], names)
        raise missing_prompt(names, wanted.columns)
    # In a file with no header, one cell such as "clean" must not turn the rows above it into a title.
    width = len(without_empty_end(top[start]))
    is_doubtful = score < 2 and width > 1
    for number, above in enumerate(top[:start], 1):
        n_filled = len([cell for cell in above if cell])
        if is_doubtful and n_filled >= width:
            raise ValueError(
                f"line {start + 1} looks like the header, but line {number} above it is as wide: "
                "put the column names on the first line"
            )
    return start


def _likely_header(top: Sequence[Sequence[str]], wanted: Wanted) -> Sequence[str]:
    """Choose the line that an error lists as the columns, when no line names a source of prompts.

    That is the first line that is about as wide as the rows, since a title is narrower.
    """
    lines = [cells for line in top if (cells := [cell for cell in line if cell])]
    if not lines:
        return []
    mapped = {key(path) for path in wanted.columns.values() if path}
    usual_width = median_low(map(len, lines))
    for line in lines:
        is_title = len(line) < usual_width or len(line) == 1 < len(lines[-1])
        if not is_title or not mapped.isdisjoint(map(key, line)):
            # In a single column, commas that are not quoted make the prompts look wider than their header.
            is_prose = any(len(cell.split()) > _MOST_WORDS_IN_NAME or cell[-1] in ".?!" for cell in line)
            first_is_one_name = len(lines[0]) == 1 and " " not in lines[0][0]
            return lines[0] if is_prose and first_is_one_name else line
    return lines[0]


def _split_evenly(text: str) -> list[list[str]]:
    """Return a text's first rows, cut at the delimiter that gives most of them one width, and not inside quotes."""

    def rows(delimiter: str) -> list[list[str]]:
        found: list[list[str]] = []
        with suppress(csv.Error):
            for row in islice(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter), MAX_TITLE_LINES + 1):
                found.append([cell.strip() for cell in row])
        return found

    def n_alike(reading: list[list[str]]) -> int:
        return max(Counter(len(row) for row in reading if len(row) > 1).values(), default=0)

    # Prose has commas but no tabs, so of two readings that are as even, the one at commas is taken last.
    return max(map(rows, reversed(_DELIMITERS)), key=n_alike)


def _is_numbering(cells: Sequence[str]) -> bool:
    """Whether a line counts up from 0 or 1. pandas writes such a header for columns that have no names."""
    names = [cell for cell in cells if cell]
    return any(names == [str(number) for number in range(start, start + len(names))] for start in (0, 1))


def without_empty_end(cells: Sequence[str]) -> list[str]:
    names = list(cells)
    while names and not names[-1]:
        names.pop()
    return names


def as_records(header: Sequence[str], rows: Iterable[tuple[int, Sequence[Cell]]], problems: Problems) -> Records:
    """Put numbered rows under the header's names. A row that repeats the header is added to `problems` instead."""
    names = kept_apart(header)
    header_keys = list(map(key, header))
    records = []
    for number, row in rows:
        if list(map(key, row[: len(header)])) == header_keys:
            problems.append((number, "it repeats the header"))
        else:
            padded_row = chain(row, repeat(""))
            records.append((number, dict(zip(names, padded_row))))
    return records


def split_roughly(text: str) -> list[list[str]]:
    """Return a text's first lines, cut at every possible delimiter. That is enough to tell which is a header."""
    top = islice(io.StringIO(text, newline=None), MAX_TITLE_LINES + 1)
    return [[cell.strip('" \n') for cell in re.split(f"[{_DELIMITERS}]", line[:MAX_LENGTH])] for line in top]


def read_table(text: str, wanted: Wanted, suffix: str) -> tuple[Records, Problems]:
    """Return the records of a delimited text, and the problems of any rows that could not be split into cells."""
    top = split_roughly(text)
    start = find_header(top, wanted, text)
    if start is None:
        return _read_numbered(text, max(wanted.numbers), suffix), []

    # A single column has no delimiter to find, and its commas are the prompts' own.
    has_several_columns = len(top[start]) > 1
    delimiter = _sniff_delimiter(text, start) if has_several_columns else "\t"
    table = _Delimited(text, start, delimiter)
    if delimiter == "\t" and (has_several_columns or suffix == ".tsv"):
        table = _settle_quoting(table)

    header = without_empty_end([name.strip() for name in next(table.rows(skip_spaces=True))])
    # Spaces after the header's delimiters, as in `prompt, answer`, show that cells are padded. An answer's leading
    # space may be its own, though, so that counts as padding only if every cell in the file has one.
    is_padded = map(_is_padded, table.rows())
    padded_header = next(is_padded) and len(header) > 1
    all_padded = padded_header and all(is_padded)
    trim_column = [padded_header and not wanted.is_answer(name) for name in header]

    rows: list[tuple[int, Sequence[str]]] = []
    problems: Problems = []
    # Each row is read twice, once with its leading spaces and once without. A quote opens a cell only if it comes
    # first, so the two readings differ by more than spaces wherever a space precedes a quote.
    both_readings = zip(table.rows(skip_spaces=all_padded), table.rows(skip_spaces=True))
    for number, (row, trimmed_row) in enumerate(islice(both_readings, 1, None), 1):
        if [cell.lstrip(" ") for cell in row] != [cell.lstrip(" ") for cell in trimmed_row]:
            problems.append((number, "a space comes before an opening quote: put it inside the quotes"))
        elif "".join(row[len(header) :]).strip():
            problems.append((number, f"more cells than the header has names: quote any text that holds {delimiter!r}"))
        else:
            cells = [trimmed if trim else cell for cell, trimmed, trim in zip(row, trimmed_row, trim_column)]
            rows.append((number, cells))
    return as_records(header, rows, problems), problems


def _sniff_delimiter(text: str, start: int) -> str:
    """Find the delimiter from the header alone, since the commas, apostrophes and spaces in prompts would mislead."""
    header_line = next(islice(io.StringIO(text, newline=None), start, None))
    try:
        return csv.Sniffer().sniff(header_line[:_SNIFFED], _DELIMITERS).delimiter
    except csv.Error:
        raise ValueError(f"cannot tell what separates the columns of the header on line {start + 1}") from None


def _is_padded(row: Sequence[str]) -> bool:
    """Whether every cell after the first is empty or begins with a space."""
    return all(cell[:1] in ("", " ") for cell in row[1:])


class _BadQuote(ValueError):
    """A text cannot be split into cells with the delimiter and the quoting that were tried."""


@dataclass(frozen=True)
class _Delimited:
    """One way to read a text as a table."""

    text: str
    start: int
    """The number of lines before the table."""
    delimiter: str
    quoted: bool = True
    """Whether `"` encloses a cell. Otherwise it is ordinary text."""

    def rows(self, skip_spaces: bool = False) -> Iterator[list[str]]:
        """Yield the rows that are not empty, including the header. `skip_spaces` drops each cell's leading spaces."""
        lines = islice(io.StringIO(self.text, newline=None), self.start, None)
        mark = '"' if self.quoted else None
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=skip_spaces, quotechar=mark, strict=True)
        # An error names the row that is being read, and the line on which that row began.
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
            where = f"row {number}" if number else "the header"
            raise _BadQuote(f"{where} (line {line}): {cause}") from None


def _settle_quoting(table: _Delimited) -> _Delimited:
    """Decide whether the quote marks in a TSV enclose cells.

    Spreadsheets quote the cells of a TSV as they do in a CSV. But most data sets never quote, and their quote marks
    are text. We read the table as quoted if that works, and refuse it if the two readings give different rows.
    """
    if '"' not in table.text:
        return table
    unquoted = _Delimited(table.text, table.start, table.delimiter, quoted=False)
    lines = list(unquoted.rows())
    every_line_is_a_row = len({len(line) for line in lines}) == 1
    try:
        rows = list(table.rows())
        list(table.rows(skip_spaces=True))  # `read_table` needs this reading to work too.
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
    """Read a table with no header. Its delimiter is the one that cuts every row into the same number of cells."""
    readings = {}
    candidates = "\t" if suffix == ".tsv" else _DELIMITERS
    for delimiter in candidates:
        table = _Delimited(text, 0, delimiter)
        try:
            if delimiter == "\t":
                table = _settle_quoting(table)
            rows = list(table.rows())
        except _BadQuote:
            continue
        if len({len(row) for row in rows}) == 1 and len(rows[0]) >= n_columns:
            readings[delimiter] = rows

    splitting = [delimiter for delimiter, rows in readings.items() if len(rows[0]) > 1]
    if "\t" in splitting:
        chosen = ["\t"]  # Prose has commas, but no tabs.
    elif splitting:
        chosen = splitting
    else:
        chosen = list(readings)[:1]  # The table has a single column, so any of the readings will do.
    if len(chosen) != 1:
        problem = f"both {chosen[0]!r} and {chosen[1]!r} cut" if chosen else "no delimiter cuts"
        raise ValueError(f"{problem} every row into the same number of cells, {n_columns} or more: add a header")
    return [(number, numbered(row)) for number, row in enumerate(readings[chosen[0]], 1)]


def numbered(row: Sequence[Cell]) -> dict[str, Cell]:
    """Make a record whose column names are "1", "2" and so on."""
    return {str(number): cell for number, cell in enumerate(row, 1)}
