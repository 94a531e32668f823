"""Read the cells of one record.

A *record* is a row as the user stored it, under the user's column names. Its *parts* are its cells once they have been
read, under our names: `prompt`, `answer` and so on. With `columns={"prompt": "text"}`:

    record    {"text": "The capital of France is", "answer": "Paris", "source": "atlas"}
    parts     {"prompt": "The capital of France is", "answer": ("Paris",)}
"""

from collections.abc import Mapping
from typing import NamedTuple

from .cells import Cells, as_text, is_empty
from .columns import ANSWERS, INSTRUCTION, Cell, Record, Wanted, lookup, mapping, plain
from .labels import spelled_out
from .layouts import ColumnMap
from .messages import has_turns, read_turns, spells_turns, split_answer, with_system


class _Found(NamedTuple):
    """A value that was found for one part of a row, and is yet to be checked."""

    called: str
    """What an error message calls the value's source."""
    value: Cell


def parts_of(record: Record, layout: ColumnMap, wanted: Wanted, cells: Cells) -> tuple[dict[str, Cell], list[str]]:
    """Read one record. Return its parts by our names, and a list of what is wrong with it.

    A part whose cell is empty is left out. A part that is at fault is `None`.
    """
    paths = _paths_for(record, layout)
    found = {name: _Found(_called(path), plain(lookup(record, path))) for name, path in paths.items()}
    parts: dict[str, Cell] = {"prompt": ""}
    causes = []

    # A pattern and a list of choices make values that no single column holds.
    try:
        if wanted.pattern is not None:
            found["prompt"] = _Found("the prompt", _built(record, wanted))
        elif layout.continuation is not None:
            found["prompt"] = _Found(INSTRUCTION, _instruction(record, paths["prompt"], layout.continuation))
        if layout.choices is not None:
            right, wrong = layout.choices.split(record)
            found["answer"] = _Found("a choice", _numbers_as_text([right]))
            found["wrong_answer"] = _Found("a choice", _numbers_as_text(wrong))
    except ValueError as error:
        causes.append(str(error))
        if layout.choices is not None:
            parts |= dict.fromkeys(ANSWERS)

    if wanted.columns.get("system") and "prompt" in found and not layout.has_messages:
        # Only a chat has a system turn, so the prompt becomes the user's turn.
        called, text = found["prompt"]
        if isinstance(text, str) and not is_empty(text):
            found["prompt"] = _Found(called, [{"role": "user", "content": text}])

    has_answer = "answer" in found and not is_empty(found["answer"].value)
    whole_sentences = layout.sentences is not None or "prompt" not in found
    for name, (path, value) in found.items():
        if is_empty(value):
            if name == "prompt" or (whole_sentences and name in ANSWERS):
                causes.append(f"{path} is empty")
                parts[name] = None
            continue
        try:
            if _is_conversation(name, value, layout):
                parts |= _conversation(name, value, record, layout, has_answer)
            elif wanted.labels and name in ANSWERS:
                parts[name] = cells.read(name, path, spelled_out(value, wanted.labels))
            else:
                parts[name] = cells.read(name, path, value)
        except ValueError as error:
            causes.append(f"{path} {error}")
            parts[name] = None

    # If the answer only repeats the last turn, then that turn is finished, and must not become part of the prompt.
    if "begun" in parts and [str(answer).strip() for answer in parts.get("answer") or ()] == [parts["begun"].strip()]:
        causes.append(
            f"{paths['prompt']} ends with the assistant's answer, and the row has the same answer too: remove that "
            f"turn, or leave the column out with {mapping(answer='')}"
        )

    if layout.subject and isinstance(parts["prompt"], str):
        subject = lookup(record, layout.subject)
        if isinstance(subject, str) and subject and "{}" in parts["prompt"]:
            parts["prompt"] = parts["prompt"].replace("{}", subject)
        else:
            causes.append(f"{paths['prompt']} needs {{}}, and {layout.subject} to fill it")
    return parts, causes


def _paths_for(record: Record, layout: ColumnMap) -> Mapping[str, str]:
    """Return the paths of a record's parts. They are the file's, except in a row of BLiMP that has no prefix."""
    if layout.sentences is None or not is_empty(lookup(record, layout.paths["prompt"])):
        return layout.paths
    paths = {**layout.paths, **layout.sentences}
    return {name: path for name, path in paths.items() if path and name != "prompt"}


def _numbers_as_text(choices: list[object]) -> list[object]:
    """Spell the choices that are integers, so that a list of them is not taken for token ids."""
    return [str(choice) if isinstance(choice, int) else choice for choice in choices]


def _is_conversation(name: str, value: Cell, layout: ColumnMap) -> bool:
    if name == "prompt":
        return layout.has_messages or has_turns(value)
    if name == "counterfactual":
        # Even among conversations, a counterfactual may be plain text.
        return has_turns(value) or (layout.has_messages and spells_turns(value))
    return False


def _conversation(name: str, value: Cell, record: Record, layout: ColumnMap, has_answer: bool) -> dict[str, Cell]:
    """Return the parts of a row that come from a conversation. `name` is `prompt` or `counterfactual`."""
    turns = read_turns(value)
    # A counterfactual may differ from its prompt in the system turn, which it then brings itself.
    if layout.system and (name == "prompt" or turns[0].role != "system"):
        turns = with_system(turns, plain(lookup(record, layout.system)))
    turns, answer = split_answer(turns)
    if name == "counterfactual":
        return {name: turns[-1].content, "counterfactual_messages": turns, "counterfactual_begun": answer}
    if not _is_blank(lookup(record, "tools")):
        raise ValueError("comes with tools, which a template would write into the prompt, and are not implemented")
    parts: dict[str, Cell] = {name: turns[-1].content, "messages": turns}
    if answer is not None and has_answer:
        parts["begun"] = answer
    elif answer is not None:
        parts |= {"answer": (answer,), "answer_is_turn": True}
    return parts


def _is_blank(value: Cell) -> bool:
    """Whether a cell is empty, or is an empty list that has been written as text."""
    value = plain(value)
    return is_empty(value) or value == "[]"


def _called(path: str) -> str:
    """Return what an error message calls a column."""
    return f"column {path}" if path.isdecimal() else path


def _built(record: Record, wanted: Wanted) -> str:
    """Build a record's prompt from the `prompt=` pattern."""
    texts = {field: _text_at(record, field) for field in wanted.fields}
    if not any(texts.values()):
        raise ValueError(f"{_called(wanted.fields[0])} is empty")
    for field, text in texts.items():
        if not text and not wanted.may_be_empty(field):
            raise ValueError(f"{_called(field)} is empty: if it may be, write {{{field}?}} in `prompt=`")
    return "".join(before + texts.get(field or "", "") for before, field in wanted.pieces)


def _instruction(record: Record, path: str, continuation: str) -> str:
    """Return Alpaca's instruction, with its input on the next line if it has one."""
    instruction, rest = _text_at(record, path), _text_at(record, continuation)
    if not instruction:
        return ""
    return f"{instruction}\n{rest}" if rest else instruction


def _text_at(record: Record, path: str) -> str:
    """Return the text of a cell that is part of a prompt, or `""` if the cell is empty."""
    value = plain(lookup(record, path))
    if is_empty(value):
        return ""
    try:
        return as_text(value)
    except ValueError as error:
        raise ValueError(f"{_called(path)} {error}") from None
