"""Turn a prompt file, or records given in Python, into checked rows.

`record.py` reads each record's cells, which it calls *parts*, and this file checks the records against each other. A
bad record does not stop the reading. Its faults are collected as `Problems`, so that one error can list every bad row.
"""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from .._support.arguments import public
from .cells import Cells, is_empty, is_ids
from .choices import FIRST_INDEX
from .columns import ANSWERS, SPELLINGS, Cell, Wanted, is_turn, key, mapping, plain
from .files import read_file
from .json_files import unpack
from .labels import Labels
from .layouts import map_columns
from .limits import MAX_ROWS, check_row_count
from .messages import has_turns
from .positions import pointers
from .record import parts_of
from .rows import Problems, Records, Row, refuse_rows

Prompts = str | os.PathLike[str] | Iterable[object]
"""A prompt set: the path of a file, a pandas frame, a dict of columns or a list of rows."""

# A counterfactual may be plain text in some rows and a conversation in others, and chats may end in different ways.
_OPTIONAL_PARTS = ("counterfactual_messages", "begun", "counterfactual_begun", "answer_is_turn")
_GIVEN_BY_PAIRING = ("counterfactual", "counterfactual_pair", "wrong_answer")


@public()
def read_prompts(
    source: Prompts,
    *,
    columns: Mapping[str, str | int] | None = None,
    token_ids: bool = False,
    prompt: str | None = None,
    encoding: str | None = None,
    labels: Labels | None = None,
) -> list[Row]:
    """Read and check a prompt set.

    >>> records = [{"text": "The capital of France is", "answer": " Paris"}]
    >>> [row] = read_prompts(records, columns={"prompt": "text"})
    >>> row.prompt, row.answers
    ('The capital of France is', (' Paris',))

    Args:
        source: the path of a CSV, TSV, JSON, JSON Lines, Parquet, `.xlsx` or `.txt` file; or a list of dicts, a
            list of prompts or a pandas frame. The columns are `prompt` and, optionally, `answer`, `wrong_answer`,
            `counterfactual`, `template`, `pair` and `counterfactual_pair`; one such as `at_S2` names a position.
            In place of `prompt`, `messages` holds a chat's turns, each with a `role` and its `content`.
            Multiple choice and the layouts of auto-circuit, EAP-IG, BLiMP, CounterFact, Alpaca and ShareGPT
            are recognised.
        columns: maps those column names to the ones in your file, as `{"prompt": "text"}` does. Dotted paths reach
            into JSON, numbers from 1 read a table with no header, and `""` leaves a column out.
        token_ids: whether the answers are token ids of this model's tokenizer, as EAP-IG's `correct_idx` may be.
            Text such as `[7150, 6134]`, which is how a table holds a list, is then read as ids too.
        prompt: a pattern that builds each prompt from columns, as `"{premise} So {hypothesis}?"` does. A column
            written as `{hint?}` may be empty.
        encoding: the encoding of a text file that is not Unicode, such as `"cp1252"`.
        labels: the text of each label in the answer's column, or else in one called `label`, as in
            `{0: "False", 1: "True"}`. A row with any other label is refused.

    Returns:
        a `Row` for each row of the source that is not empty, in order. `Model.experiment` accepts this list in place
        of the source.

    Raises:
        ValueError: if the source cannot be read as prompts, or if any row is bad. One message covers all bad rows.
        OSError: if the file cannot be opened.
    """
    wanted = Wanted.checked(columns, token_ids, prompt).with_labels(labels)
    rows, _ = read_rows(source, wanted, encoding, skip_bad=False)
    return rows


def read_rows(source: Prompts, wanted: Wanted, encoding: str | None, skip_bad: bool) -> tuple[list[Row], Problems]:
    """Return the good rows, and the problems of the others.

    The problems are raised instead if `skip_bad` is false, or if no row is good.
    """
    if isinstance(source, str | os.PathLike):
        try:
            records, problems = read_file(Path(source).expanduser(), wanted, encoding)
            return _rows(records, problems, wanted, Cells(wanted.token_ids, in_file=True), skip_bad)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    items = list_items(source)
    if items and all(isinstance(item, Row) for item in items):
        if not wanted.is_reference:
            _check_options_for_read_rows(items, wanted)
        return items, []
    return _rows(list(enumerate(items, 1)), [], wanted, Cells(wanted.token_ids, in_file=False), skip_bad)


def _check_options_for_read_rows(rows: Sequence[Row], wanted: Wanted) -> None:
    """Refuse or point out the arguments that may be meant to change these rows, and can no longer do so."""
    if wanted.pattern is not None:
        raise ValueError("these rows have been read already, and have no columns for `prompt=` to use")
    if wanted.labels:
        raise ValueError("these rows have been read already: give `labels=` to read_prompts instead")
    # `columns=` may still describe the file that the rows came from, or the reference, so it cannot be refused. It is
    # pointed out if it would leave out a part that the rows have, or put that part in another's place.
    filled = {key(name) for row in rows for name in _filled_columns(row)}
    for ours, path in wanted.columns.items():
        leaves_out = not path and key(ours) in filled
        moves = ours in SPELLINGS and key(path) != key(ours) and key(path) in filled
        if leaves_out or moves:
            warnings.warn(
                "these rows have been read already, so `columns=` does not change them: give it to read_prompts",
                stacklevel=2,
            )
            return


def _filled_columns(row: Row) -> list[str]:
    """List our names for the columns that a row fills, beside its prompt."""
    cells = {
        "answer": () if row.answer_is_turn else row.answers,
        "wrong_answer": row.wrong_answers,
        "counterfactual": row.counterfactual,
        "template": row.template,
        "pair": row.pair,
        "counterfactual_pair": row.counterfactual_pair,
    }
    return [name for name, cell in cells.items() if cell] + [f"at_{pointer.name}" for pointer in row.positions]


def read_reference(source: Prompts, wanted: Wanted, encoding: str | None, whole_sentences: bool) -> list[Row]:
    """Read the prompts over which means are taken.

    A table is read with the same columns as the main prompt set, or failing that, without its answers and then its
    templates. Few means need either, and `make_study` refuses a reference that lacks what its ablation does need.
    If the main set compares `whole_sentences`, its answers are all the text that there is, and so they stay.
    """
    if not isinstance(source, str | os.PathLike):
        source = list_items(source)
    whole = replace(wanted, is_reference=True)
    unanswered = whole.without(*ANSWERS, "choices", *FIRST_INDEX, "counterfactual", "counterfactual_pair")
    attempts = [whole, unanswered, unanswered.without("template")]
    if whole_sentences:
        no_prompt = ["prompt"] if wanted.columns.get("answer") else []
        attempts = [whole, whole.without("wrong_answer", *no_prompt)]

    for attempt in attempts:
        try:
            rows, _ = read_rows(source, attempt, encoding, skip_bad=False)
        except ValueError as error:
            refusal = error
            continue
        # Without its answers, a file of whole sentences has no text at all.
        if attempt is whole or all(row.prompt or row.answers for row in rows):
            return rows
    raise refusal


def list_items(source: Cell) -> list[Cell]:
    """List the items of a prompt set that was given in Python, with one item for each row."""
    # This recognises a pandas frame without importing pandas.
    if hasattr(source, "columns") and hasattr(source, "itertuples"):
        check_row_count(len(source))
        if len(set(source.columns)) < len(source.columns):
            raise ValueError("the frame has two columns of the same name: rename or remove one")
        # pandas has several values for a missing cell, all of which become None.
        values = source.astype(object).where(source.notna(), None)
        return [dict(zip(source.columns, row)) for row in values.itertuples(index=False, name=None)]
    if isinstance(source, Mapping):
        return unpack(source)
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise ValueError(f"prompts must be a path, a list or a pandas frame, not {type(source).__name__}")
    # An iterable may be endless. One item beyond the limit is enough to refuse it.
    return list(islice(source, MAX_ROWS + 1))


def _rows(
    items: Records, problems: Problems, wanted: Wanted, cells: Cells, skip_bad: bool
) -> tuple[list[Row], Problems]:
    """Check numbered items, and make rows of the good ones. The others' faults are added to `problems`."""
    check_row_count(len(items))
    records = _with_names(items, problems, cells)
    if not records:
        refuse_rows(problems)
        raise ValueError("there are no prompts")
    if wanted.is_reference and not any(isinstance(item, Mapping) for _, item in items):
        wanted = replace(wanted, columns={}, pattern=None)  # Bare prompts have no columns.
    layout = map_columns([record for _, record in records], wanted)
    cells = replace(cells, written_as_ids=layout.written_as_ids)

    parsed = []
    for number, record in records:
        parts, causes = parts_of(record, layout, wanted, cells)
        problems.extend((number, cause) for cause in causes)
        parsed.append((number, parts))
    filled = list(dict.fromkeys(name for _, parts in parsed for name in parts if name not in _OPTIONAL_PARTS))
    required = filled
    # A turn that is continued, or only averaged over, is no answer. So some chats may end with one, and others not.
    is_scored = not (wanted.continues_turns or wanted.is_reference)
    if not is_scored and all(parts.get("answer_is_turn") for _, parts in parsed if "answer" in parts):
        required = [name for name in filled if name != "answer"]
    for number, parts in parsed:
        missing = _missing_parts(parts, required)
        if wanted.will_pair and "counterfactual" not in parts:
            missing = [name for name in missing if name not in _GIVEN_BY_PAIRING]
        problems.extend((number, f"{name} is empty, though other rows have one") for name in missing)

    bad = {number for number, _ in problems}
    good = [(number, parts) for number, parts in parsed if number not in bad]
    if not skip_bad or not good:
        refuse_rows(problems)
    for name, other in (("wrong_answer", "answer"), ("counterfactual_pair", "pair")):
        if name in filled and other not in filled:
            raise ValueError(f"there is a {name} but no {other}: add it, or map it with {mapping(**{other: 'NAME'})}")

    record_of = dict(records)
    # A column that has another use is no named position, even if its name begins with `at_`.
    used_columns = [*layout.paths.values(), *wanted.columns, *wanted.fields]
    rows = []
    for number, parts in good:
        answers = parts.pop("answer", ())
        wrong_answers = parts.pop("wrong_answer", ())
        positions = pointers(record_of[number], used_columns)
        rows.append(Row(number=number, answers=answers, wrong_answers=wrong_answers, positions=positions, **parts))
    return rows, problems


def _missing_parts(parts: Mapping[str, Cell], filled: list[str]) -> list[str]:
    """Return the names that other rows have `filled`, and that this row leaves empty."""
    present = set(parts)
    if "messages" in filled and parts["prompt"] is None:
        # Turns that could not be read have been reported already. They, and the answer in them, are bad and not empty.
        # To mark them in `parts_of` would add them to `filled`, and so fault good rows that need neither.
        present |= {"messages", "answer"}
    return [name for name in filled if name not in present]


def _with_names(items: Records, problems: Problems, cells: Cells) -> Records:
    """Give every item named columns, so that a bare prompt becomes `{"prompt": item}`.

    Empty records are dropped, and do not count in the numbering. An item that can be no record goes to `problems`.
    """
    records: Records = []
    n_empty = 0
    for position, item in items:
        number = position - n_empty
        if isinstance(item, Mapping) and all(map(is_empty, item.values())):
            n_empty += 1
        elif isinstance(item, Mapping):
            records.append((number, item))
        elif has_turns(item) and is_turn(item[0]):
            records.append((number, {"messages": item}))
        elif isinstance(item, str | None) or (not cells.in_file and is_ids(plain(item))):
            records.append((number, {"prompt": item}))
        else:
            problems.append((number, "expected a prompt, or an object with named columns"))
    return records
