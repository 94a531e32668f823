"""A cell that holds a conversation."""

import ast
import json
import re
from collections.abc import Mapping

from .._checkpoints.chat import Turn
from .cells import as_text, is_empty
from .columns import Cell, plain

_FORM = 'a list of turns, each like {"role": "user", "content": "Hello"}'
_ROLES = ("system", "developer", "user", "assistant", "tool")


def has_turns(value: Cell) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, Mapping) for turn in value)


def spells_turns(value: Cell) -> bool:
    """A table's cell holds a list as text."""
    return isinstance(value, str) and bool(re.match(r"""\s*\[\s*\{\s*['"]""", value))


def read_turns(value: Cell) -> tuple[Turn, ...]:
    """An error's text follows the column's name."""
    if spells_turns(value):
        value = _parsed(as_text(value))
    if not has_turns(value):
        raise ValueError(f"must be {_FORM}")
    return tuple(map(_turn, value))


def split_answer(turns: tuple[Turn, ...]) -> tuple[tuple[Turn, ...], str | None]:
    """The turns before the answer, and the answer, if the assistant has the last word."""
    answer = None
    if turns[-1].role == "assistant":
        turns, answer = turns[:-1], turns[-1].content
    if not turns or turns[-1].role == "assistant" or is_empty(turns[-1].content):
        raise ValueError("must have a turn for the assistant to answer")
    return turns, None if is_empty(answer) else answer


def _parsed(text: str) -> Cell:
    """pandas writes a list as Python does."""
    try:
        return json.loads(text) if re.match(r'\W*"', text.partition(":")[0]) else ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"is neither JSON nor a Python list: write {_FORM}, or save the file as JSON") from None


def _turn(record: Mapping[str, Cell]) -> Turn:
    role, content = record.get("role"), plain(record.get("content"))
    if role is None or content is None:
        raise ValueError(f"must be {_FORM}, but a turn has only {', '.join(map(str, record)) or 'braces'}")
    # A template would write these out, so to drop them would change the prompt.
    if others := [name for name, cell in record.items() if name not in Turn._fields and not is_empty(plain(cell))]:
        raise ValueError(f"has a turn with {others[0]!r}, but only role and content are implemented")
    # Many templates write any role as it is spelt, and the model has seen only these.
    if role not in _ROLES:
        raise ValueError(f"has the role {role!r}, which is not one of {', '.join(_ROLES)}")
    if has_turns(content):
        if len(content) > 1 or content[0].get("type") != "text":
            raise ValueError("has a turn of several parts, or one that is not text: give its content as one text")
        content = content[0].get("text")
    return Turn(role, "" if is_empty(content) else as_text(content))
