"""`read_prompts`: records, from a file or from Python, to checked rows."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

from .cells import Cells, as_text, is_empty, is_ids
from .columns import ANSWERS, Cell, Record, Wanted, lookup, mapping, plain
from .files import read_file
from .json_files import unpack
from .layouts import ColumnMap, map_columns
from .limits import MAX_ROWS, check_row_count
from .messages import has_turns, read_turns, spells_turns, split_answer
from .positions import pointers
from .rows import Problems, Records, Row, refuse_rows

Prompts = str | os.PathLike[str] | Iterable[object]
"""A file, or a pandas frame, a dict of columns or a list of rows."""


def read_prompts(
    source: Prompts,
    *,
    columns: Mapping[str, str | int] | None = None,
    token_ids: bool = False,
    prompt: str | None = None,
    encoding: str | None = None,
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
            Multiple choice and the layouts of auto-circuit, EAP-IG, BLiMP and CounterFact are recognised.
        columns: our names to yours, such as `{"prompt": "text"}`. Dotted paths reach into JSON, numbers from 1
            read a table with no header, and `""` leaves a column out.
        token_ids: the answers are token ids of this model's tokenizer, as EAP-IG's `correct_idx` may be.
        prompt: builds each prompt from columns, as `"{premise} So {hypothesis}?"` does.
        encoding: of a text file that is not Unicode, such as `"cp1252"`.

    Raises:
        ValueError: with every bad row.
    """
    return read_rows(source, Wanted.checked(columns, token_ids, prompt), encoding, skip_bad=False)[0]


def read_rows(source: Prompts, wanted: Wanted, encoding: str | None, skip_bad: bool) -> tuple[list[Row], Problems]:
    """The good rows, and what is wrong with the others. Without `skip_bad`, or with no good row, that is raised."""
    if isinstance(source, str | os.PathLike):
        try:
            records, problems = read_file(Path(source).expanduser(), wanted, encoding)
            return _rows(records, problems, wanted, Cells(wanted.token_ids, in_file=True), skip_bad)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    items = _items(source)
    if items and all(isinstance(item, Row) for item in items):
        if wanted.pattern is not None:
            raise ValueError("these rows have been read already, and have no columns for `prompt=` to use")
        return items, []
    return _rows(list(enumerate(items, 1)), [], wanted, Cells(wanted.token_ids, in_file=False), skip_bad)


def read_reference(source: Prompts, wanted: Wanted, encoding: str | None) -> list[Row]:
    """Prompts to take means over. A table is read as the main one was; lines of text and read rows have no columns."""
    if not isinstance(source, str | os.PathLike):
        source = _items(source)
        has_columns = any(isinstance(item, Mapping) for item in source)
    else:
        has_columns = Path(source).suffix.lower() != ".txt"
    return read_rows(source, wanted if has_columns else Wanted({}), encoding, skip_bad=False)[0]


def _items(source: Cell) -> list[Cell]:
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


def _rows(
    items: Records, problems: Problems, wanted: Wanted, cells: Cells, skip_bad: bool
) -> tuple[list[Row], Problems]:
    check_row_count(len(items))
    records = _with_names(items, problems, cells)
    if not records:
        refuse_rows(problems)
        raise ValueError("there are no prompts")
    layout = map_columns([record for _, record in records], wanted)

    parsed = []
    for number, record in records:
        parts, causes = _parts(record, layout, wanted, cells)
        problems.extend((number, cause) for cause in causes)
        parsed.append((number, parts))
    # A counterfactual may be plain text in some rows, and a conversation in others.
    filled = list(dict.fromkeys(name for _, parts in parsed for name in parts if name != "counterfactual_messages"))
    for number, parts in parsed:
        if "messages" in filled and parts["prompt"] is None:
            # Turns that could not be read are reported already. They, and the answer in them, are bad and not empty.
            # Marking them in `_parts` would add them to `filled`, and so fault good rows that need neither.
            parts.setdefault("messages", None)
            parts.setdefault("answer", None)
        missing = [name for name in filled if name not in parts]
        problems.extend((number, f"{name} is empty, though other rows have one") for name in missing)

    bad = {number for number, _ in problems}
    good = [(number, parts) for number, parts in parsed if number not in bad]
    if not (skip_bad and good):
        refuse_rows(problems)
    for name, needed in (("wrong_answer", "answer"), ("counterfactual_pair", "pair")):
        if name in filled and needed not in filled:
            raise ValueError(f"there is a {name} but no {needed}: add it, or map it with {mapping(**{needed: 'NAME'})}")
    by_number, in_use = dict(records), [*layout.paths.values(), *wanted.columns, *wanted.fields]
    rows = []
    for number, parts in good:
        answers, wrong_answers = (parts.pop(name, ()) for name in ANSWERS)
        positions = pointers(by_number[number], in_use)
        rows.append(Row(number=number, answers=answers, wrong_answers=wrong_answers, positions=positions, **parts))
    return rows, problems


def _with_names(items: Records, problems: Problems, cells: Cells) -> Records:
    """The items as objects with named columns, numbered without the empty ones. The rest go to `problems`."""
    records: Records = []
    n_empty = 0
    for position, item in items:
        number = position - n_empty
        if isinstance(item, Mapping) and all(map(is_empty, item.values())):
            n_empty += 1
        elif isinstance(item, Mapping):
            records.append((number, item))
        elif has_turns(item) and "role" in item[0]:
            records.append((number, {"messages": item}))
        elif isinstance(item, str | None) or (not cells.in_file and is_ids(plain(item))):
            records.append((number, {"prompt": item}))
        else:
            problems.append((number, "expected a prompt, or an object with named columns"))
    return records


def _parts(record: Record, layout: ColumnMap, wanted: Wanted, cells: Cells) -> tuple[dict[str, Cell], list[str]]:
    """A record's filled parts by our names (None for a bad one), and what is wrong with it."""
    paths, causes = layout.paths, []
    if layout.sentences is not None and is_empty(lookup(record, paths["prompt"])):
        paths = {name: path for name, path in {**paths, **layout.sentences}.items() if path and name != "prompt"}
    found = {name: (_called(path), plain(lookup(record, path))) for name, path in paths.items()}
    parts: dict[str, Cell] = {"prompt": ""}

    try:
        if wanted.pattern is not None:
            found["prompt"] = "the prompt", _built(record, wanted)
        if layout.choices is not None:
            right, wrong = layout.choices.split(record)
            # As text, choices that are numbers cannot be taken for token ids.
            for name, chosen in zip(ANSWERS, ([right], wrong)):
                found[name] = "a choice", [str(each) if isinstance(each, int) else each for each in chosen]
    except ValueError as error:
        causes.append(str(error))
        parts |= dict.fromkeys(ANSWERS if layout.choices else ())

    has_answer = "answer" in found and not is_empty(found["answer"][1])
    whole_sentences = layout.sentences is not None or "prompt" not in found
    for name, (path, value) in found.items():
        if is_empty(value):
            if name == "prompt" or (whole_sentences and name in ANSWERS):
                causes.append(f"{path} is empty")
                parts[name] = None
            continue
        try:
            if _is_conversation(name, value, layout):
                parts |= _conversation(name, value, record, has_answer)
            else:
                parts[name] = cells.read(name, path, value)
        except ValueError as error:
            causes.append(f"{path} {error}")
            parts[name] = None

    if layout.subject and isinstance(parts["prompt"], str):
        subject = lookup(record, layout.subject)
        if isinstance(subject, str) and subject and "{}" in parts["prompt"]:
            parts["prompt"] = parts["prompt"].replace("{}", subject)
        else:
            causes.append(f"{paths['prompt']} needs {{}}, and {layout.subject} to fill it")
    return parts, causes


def _is_conversation(name: str, value: Cell, layout: ColumnMap) -> bool:
    if name == "prompt":
        return layout.has_messages or has_turns(value)
    return name == "counterfactual" and (has_turns(value) or (layout.has_messages and spells_turns(value)))


def _conversation(name: str, value: Cell, record: Record, has_answer: bool) -> dict[str, Cell]:
    """The parts of a row that the prompt's turns give, or the counterfactual's."""
    turns, answer = split_answer(read_turns(value))
    if name == "counterfactual":
        return {name: turns[-1].content, "counterfactual_messages": turns}
    if not is_empty(plain(lookup(record, "tools"))):
        raise ValueError("comes with tools, which a template would write into the prompt, and are not implemented")
    if answer is not None and has_answer:
        raise ValueError(
            "ends with the assistant's answer, and the row has an answer too: remove that turn, or leave the column "
            f"out with {mapping(answer='')}"
        )
    return {name: turns[-1].content, "messages": turns} | ({} if answer is None else {"answer": (answer,)})


def _called(path: str) -> str:
    """A column's name in a message."""
    return f"column {path}" if path.isdecimal() else path


def _built(record: Record, wanted: Wanted) -> str:
    """The pattern, with each column's text in its place."""
    text = ""
    for before, field in wanted.pieces:
        text += before
        if field is not None:
            value = plain(lookup(record, field))
            if is_empty(value):
                raise ValueError(f"{_called(field)} is empty")
            try:
                text += as_text(value)
            except ValueError as error:
                raise ValueError(f"{_called(field)} {error}") from None
    return text
