"""Find the words of a recorded command that may name files, and replace some of them.

A command from Python is whatever its author typed, which need not be in a shell's syntax. So all that stands between
the replaced words is kept as it is.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# A word is made of quoted runs, escaped characters and plain ones. A quotation mark is plain if it is never closed,
# or if it is an apostrophe, which follows a letter.
_WORD = re.compile(r"""(?:(?<![^\W\d])'[^']*'|"[^"]*"|\\.|[^\s;&|<>()`])+""")
_NAME_BEFORE_VALUE = re.compile(r"[\w.+-]+=")
# What follows one of these flags is text, even if it looks like a path.
_FLAGS_OF_TEXT = "--prompt", "--stop", "--labels", "--columns", "--chat-option"


class Argument(NamedTuple):
    word: re.Match[str]
    """Where the argument stands in the command, with any quotation marks."""
    flag: str
    """The flag that it follows, or the name before its `=`. This is empty if there is neither."""
    prefix: str
    """What the word has before the value, such as `--out=`."""
    value: str


def arguments_of(command: str) -> Iterator[Argument]:
    """Yield each argument that is not a user's text."""
    previous = ""
    for word in _WORD.finditer(command):
        text = _unquoted(word[0])
        flag, prefix = previous if previous.startswith("-") else "", ""
        if flag not in _FLAGS_OF_TEXT and (named := _NAME_BEFORE_VALUE.match(text)):
            flag, prefix = named[0].removesuffix("="), named[0]
        if flag not in _FLAGS_OF_TEXT:
            yield Argument(word, flag, prefix, text.removeprefix(prefix))
        previous = text


def with_values_replaced(command: str, replacements: Mapping[str, str]) -> str:
    """Replace the value of each argument that is a key of `replacements`.

    >>> with_values_replaced("run '--out=/a/my b' /c/*.csv --prompt /a", {"/a/my b": "my b", "/c/*.csv": "*.csv"})
    "run '--out=my b' *.csv --prompt /a"
    """
    # Going from the end leaves the earlier words where they were found.
    for word, _, prefix, value in reversed(list(arguments_of(command))):
        if value in replacements:
            new = prefix + replacements[value]
            if word[0] != prefix + value:
                new = shlex.quote(new)  # A word that had no quotes gets none, since it may be a shell's pattern.
            command = command[: word.start()] + new + command[word.end() :]
    return command


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word
