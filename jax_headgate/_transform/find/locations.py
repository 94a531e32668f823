"""Say where in the model's source code an equation comes from, for messages.

Each function takes the equation followed by those of the containers around it, innermost first, since an equation in a
jitted function does not know who called that function.
"""

import os
import re
import sysconfig
from collections.abc import Sequence
from itertools import takewhile

import jax
from jax.extend.core import JaxprEqn

from .. import versions

_TRANSFORM_FOLDER = os.path.dirname(os.path.dirname(__file__))
_TRACING_FILE = os.path.join(_TRANSFORM_FOLDER, "gate", "tracing.py")
_NEVER_THE_MODEL = (os.path.dirname(jax.__file__) + os.sep, _TRANSFORM_FOLDER)
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
_ATTENTION = re.compile(r"attention|attn", re.IGNORECASE)
_UNKNOWN = "an unknown line"


def user_line(equations: Sequence[JaxprEqn]) -> str:
    """Return the innermost `file:line` in the user's code, or failing that in a library's."""
    lines = _model_lines(equations)
    if not lines:
        return _UNKNOWN
    of_user = [line for line in lines if not line.file.startswith(_LIBRARIES)]
    return str((of_user or lines)[0])


def describe(equations: Sequence[JaxprEqn], in_attention: bool) -> str:
    """Name the user's line, and before it a library's line if the equation is in a library.

    With `in_attention`, that is the innermost line whose file or function is named after attention, if there is one.
    """
    lines = _model_lines(equations)
    if not lines:
        return _UNKNOWN
    in_library = list(takewhile(lambda line: line.file.startswith(_LIBRARIES), lines))
    if not in_library:
        return str(lines[0])
    # The innermost line is often a library's wrapper of `einsum`, which would tell nobody what to mark.
    named = [line for line in in_library if _ATTENTION.search(f"{os.path.basename(line.file)} {line.function}")]
    library_line = named[0] if named and in_attention else in_library[0]
    callers = lines[len(in_library) :]
    if not callers:
        return str(library_line)
    return f"{library_line} (called from {callers[0]})"


def _model_lines(equations: Sequence[JaxprEqn]) -> list[versions.Line]:
    """Return the lines of the model's code that led to the equation, innermost first."""
    lines = []
    for eqn in equations:
        for line in versions.call_stack(eqn):
            if line.file == _TRACING_FILE:
                break  # What lies beyond called the transform, and is no part of the model.
            if not line.file.startswith(_NEVER_THE_MODEL):
                lines.append(line)
    return lines
