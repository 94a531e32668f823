"""Find the rows of a set of images or sounds: in a table, in a folder, or in records that are given in Python."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .._prompts.cells import is_empty
from .._prompts.columns import ANSWERS, SPELLINGS, Cell, MissingColumn, Wanted, key, lookup, mapping, plain, shown_names
from .._prompts.files import read_file
from .._prompts.labels import spelled_out
from .._prompts.limits import check_row_count
from .._prompts.read import list_items
from .._prompts.request import ReadOptions
from .._prompts.rows import Problems, Records
from .._prompts.unused import refuse_unused
from .medium import Medium

COUNTERFACTUAL = "counterfactual"
_SHARED_COLUMNS = ("answer", "wrong_answer", COUNTERFACTUAL, "template")


class MediaRow(NamedTuple):
    """A row whose files are yet to be read."""

    number: int
    cells: Mapping[str, Cell]
    """The cells that are not empty, by our names for their columns."""
    folder: Path
    """Its paths start here."""


def find_rows(source: object, medium: Medium, reading: ReadOptions) -> tuple[list[MediaRow], Problems]:
    """Return the rows, and the problems of those that could not be split into cells."""
    columns = _checked_columns(reading.columns, medium)
    has_labels = reading.labels is not None
    if not isinstance(source, str | os.PathLike):
        return _rows(list(enumerate(_items(source, medium), 1)), columns, medium, Path(), has_labels), []

    path = Path(source).expanduser()
    # Rows that come from no table have our own names, so `columns=` can only leave some of their cells out.
    left_out = {name: column for name, column in columns.items() if not column}
    try:
        if path.is_dir():
            return _rows(list(enumerate(_in_folder(path, medium), 1)), left_out, medium, path), []
        if path.suffix.lower() in medium.suffixes:
            return _rows([(1, path.name)], left_out, medium, path.parent), []
        records, problems = _read_table(path, columns, medium, reading.encoding)
        return _rows(records, columns, medium, path.parent, has_labels), problems
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def check_mapping_applies(sources: Sequence[object], medium: Medium, reading: ReadOptions) -> None:
    """Refuse a `columns=` that names columns, if each of the `sources` is a folder or one file, and so has none."""

    def is_files(source: object) -> bool:
        if not isinstance(source, str | os.PathLike):
            return False
        path = Path(source).expanduser()
        return path.is_dir() or path.suffix.lower() in medium.suffixes

    if not all(map(is_files, sources)):
        return
    for name, column in _checked_columns(reading.columns, medium).items():
        if column and key(column) != key(name):
            raise ValueError(
                f"`columns=` maps {name} to {column!r}, but {sources[0]} is no table, and so has no columns: list the "
                "files in a table, or leave `columns=` out"
            )


def with_labels(rows: Sequence[MediaRow], labels: Mapping[str, str]) -> tuple[list[MediaRow], Problems]:
    """Spell out the rows' answers. Return those that can be, and the problems of the others."""
    if not any("answer" in row.cells for row in rows):
        raise ValueError(f"`labels=` has no column to spell out: map one with {mapping(answer='NAME')}")
    spelled = []
    problems: Problems = []
    for row in rows:
        try:
            answers = {name: spelled_out(plain(row.cells[name]), labels) for name in ANSWERS if name in row.cells}
        except ValueError as error:
            problems.append((row.number, f"an answer {error}"))
        else:
            spelled.append(row._replace(cells={**row.cells, **answers}))
    return spelled, problems


def _our_names(medium: Medium) -> tuple[str, ...]:
    return medium.name, *_SHARED_COLUMNS, *medium.other_columns


def _checked_columns(columns: Mapping[str, str | int] | None, medium: Medium) -> dict[str, str]:
    if not isinstance(columns, Mapping | None):
        raise ValueError(f"columns must be a dict such as {{{medium.name!r}: 'path'}}, not {columns!r}")
    ours = {key(name): name for name in _our_names(medium)}
    checked = {}
    for name, column in (columns or {}).items():
        if key(name) not in ours:
            raise ValueError(f"`columns=` maps {name!r}, which is not one of {', '.join(ours.values())}")
        checked[ours[key(name)]] = "" if column is None else str(column).strip()
    return checked


def _items(source: Cell, medium: Medium) -> Sequence[Cell]:
    """List the rows that were given in Python, as a list, a pandas frame or a dict of columns."""
    if hasattr(source, "ndim") and not hasattr(source, "columns"):
        # The rows of one image would pass for a batch of thin ones.
        raise ValueError("one array may be one example or several: give a list, as [array] or as list(arrays)")
    if not isinstance(source, Mapping):
        return list_items(source)
    if not all(isinstance(column, list | tuple) for column in source.values()):
        raise ValueError(
            f"give a list of rows, such as [{{{medium.name!r}: ...}}], or a dict with a list for each column"
        )
    if len({len(column) for column in source.values()}) > 1:
        raise ValueError("the columns differ in length")
    return [dict(zip(source, cells)) for cells in zip(*source.values())]


def _in_folder(folder: Path, medium: Medium) -> Iterator[dict[str, str]]:
    """Yield a record for each file of the medium. If folders are answers, the one just under `folder` names it."""
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        if any(Path(parent).samefile(folder / above) for above in Path(parent).relative_to(folder).parents):
            raise ValueError(f"{parent} is a link to a folder that holds it: remove the link")
        # File managers and archivers leave hidden copies and previews, which are no examples.
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        within = Path(parent).relative_to(folder)
        for name in sorted(files):
            if not name.startswith(".") and Path(name).suffix.lower() in medium.suffixes:
                answer = {"answer": within.parts[0]} if within.parts and medium.folders_are_answers else {}
                yield {medium.name: (within / name).as_posix(), **answer}


def _read_table(
    path: Path, columns: Mapping[str, str], medium: Medium, encoding: str | None
) -> tuple[Records, Problems]:
    # The readers find a table's header by its column of prompts, whose place the inputs take.
    column = columns.get(medium.name) or medium.name
    try:
        return read_file(path, Wanted({**columns, "prompt": column}), encoding)
    except MissingColumn as error:
        if path.suffix.lower() != ".txt" or columns:
            raise _no_such_column(medium.name, column, error.names) from None
    return read_file(path, Wanted({}), encoding)  # Each line is a path.


def _no_such_column(name: str, column: str, names: Iterable[object]) -> ValueError:
    return ValueError(
        f"there is no {column!r} column among {shown_names(names)}: name it in a header, or map yours with "
        + mapping(**{name: "NAME"})
    )


def _rows(
    items: Records, columns: Mapping[str, str], medium: Medium, folder: Path, has_labels: bool = False
) -> list[MediaRow]:
    """Make a row of each numbered item, which is either a record or a bare input."""
    check_row_count(len(items))
    records: Records = []
    n_empty = 0  # As with prompts, an empty record does not count in the numbering.
    for position, item in items:
        if not isinstance(item, Mapping):
            records.append((position - n_empty, {medium.name: item}))
        elif all(map(is_empty, item.values())):
            n_empty += 1
        else:
            records.append((position - n_empty, item))
    if not records:
        raise ValueError(f"there is no {medium.name} in it: files that end in {', '.join(medium.suffixes)} are read")

    names = list(dict.fromkeys(str(name) for _, record in records for name in record))
    paths = _find_columns(names, columns, medium, has_labels)
    if "answer" in paths and medium.model.outline.task == "classifier":
        _refuse_unused_wrong_answers(records, names, paths, columns)
    rows = []
    for number, record in records:
        cells = {name: lookup(record, path) for name, path in paths.items()}
        rows.append(MediaRow(number, {name: cell for name, cell in cells.items() if not is_empty(cell)}, folder))
    return rows


def _find_columns(names: Sequence[str], columns: Mapping[str, str], medium: Medium, has_labels: bool) -> dict[str, str]:
    """Map each of our names to the path of its column, if the records' column `names` include one."""
    keys = set(map(key, names))

    def is_there(path: str) -> bool:
        outermost, _, _ = path.partition(".")
        return bool(path) and (key(path) in keys or key(outermost) in keys)

    paths = {}
    for name in _our_names(medium):
        if name in columns:
            candidates = [columns[name]]
        else:
            # These are the singular and the plural. The other spellings come from files of text.
            candidates = list(SPELLINGS.get(name, (name,))[:2])
            if name == "answer" and has_labels:
                candidates.append("label")
        if found := list(filter(is_there, candidates)):
            paths[name] = found[0]
        elif name == medium.name or columns.get(name):
            raise _no_such_column(name, candidates[0], names)
    return paths


def _refuse_unused_wrong_answers(
    records: Records, names: Sequence[str], paths: Mapping[str, str], columns: Mapping[str, str]
) -> None:
    """Refuse an unused column such as `wrong_label`, since to ignore it would silently change the metric."""

    def filled_texts(path: str) -> list[str]:
        cells = (plain(lookup(record, path)) for _, record in records)
        return [str(cell) for cell in cells if not is_empty(cell)]

    # `refuse_unused` passes over each of our names that the user has mapped.
    settled = {name: "" for name in SPELLINGS if name != "wrong_answer"}
    refuse_unused(names, paths, paths.values(), Wanted({**settled, **columns}), filled_texts)
