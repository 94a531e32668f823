"""Parquet files and Excel workbooks as records."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from .cells import Unreadable
from .columns import Cell, Wanted
from .limits import MAX_BYTES, MAX_TITLE_LINES, check_row_count
from .rows import Problems, Records
from .tables import as_records, find_header, numbered, without_empty_end


def read_parquet(data: bytes) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        check_row_count(file.metadata.num_rows)
        _check_unpacked(sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
        return list(enumerate(file.read().to_pylist(), 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is not a Parquet file, or is damaged: {error}") from None


def read_workbook(data: bytes, wanted: Wanted) -> tuple[Records, Problems]:
    """The one sheet that holds prompts."""
    import openpyxl

    try:
        _check_unpacked(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which play no part here.
            # A cell's formula and its last value cannot be had from one reading.
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=only) for only in (True, False)
            )
            visible = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
            sheets = {title: list(_rows(values[title], formulas[title])) for title in visible}
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise ValueError(f"it is not an .xlsx workbook, or is damaged or has a password: {error}") from None

    tables, refusals = {}, []
    for title, rows in sheets.items():
        if rows:
            try:
                tables[title] = _read_sheet(rows, wanted)
            except ValueError as error:
                refusals.append(error)
    if len(tables) > 1:
        raise ValueError(f"several sheets hold prompts ({', '.join(map(repr, tables))}): keep one")
    if not tables:
        raise refusals[0] if refusals else ValueError("the file is empty")
    return next(iter(tables.values()))


def _check_unpacked(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"unpacked, the file is larger than {MAX_BYTES >> 20} MiB, which is the limit")


def _read_sheet(rows: list[list[Cell]], wanted: Wanted) -> tuple[Records, Problems]:
    top = [[str(cell).strip() for cell in row] for row in rows[: MAX_TITLE_LINES + 1]]
    start = find_header(top, wanted)
    if start is None:
        return [(number, numbered(row)) for number, row in enumerate(rows, 1)], []
    problems: Problems = []
    return as_records(without_empty_end(top[start]), enumerate(rows[start + 1 :], 1), problems), problems


def _rows(values: Any, formulas: Any) -> Iterator[list[Cell]]:
    """Those that are not empty."""
    # Some programs record the wrong size for a sheet, which would cut it short.
    values.reset_dimensions()
    formulas.reset_dimensions()
    count = 0
    for row, written in zip(values.iter_rows(), formulas.iter_rows()):
        cells = [_as_typed(cell, source.data_type == "f") for cell, source in zip(row, written)]
        if any(str(cell).strip() for cell in cells):
            check_row_count(count - MAX_TITLE_LINES)
            count += 1
            yield cells


def _as_typed(cell: Any, is_formula: bool) -> Cell:
    """A cell's text. Excel turns what looks like a number or a date into one, and may lose how it was written."""
    from openpyxl.utils.escape import unescape

    if cell.value is None:
        never_computed = is_formula and cell.data_type == "n"
        return Unreadable("is a formula with no value: open the file in Excel and save it") if never_computed else ""
    if cell.data_type == "e":
        return Unreadable(f"holds the error {cell.value}")
    if isinstance(cell.value, str):
        # A line break inside a cell is a line feed, as in a CSV file.
        return unescape(cell.value).replace("\r\n", "\n")
    if cell.data_type == "n" and cell.number_format in ("General", "@", "0"):
        if cell.value == int(cell.value):
            return str(int(cell.value))
        if cell.number_format != "0":
            return f"{cell.value:.15g}"
    return Unreadable("is a date, a boolean or a formatted number, whose spelling is lost: format the column as text")
