"""Tell when two projections are the same weights.

Prefill may read `weights[1]`, while decoding scans over `weights` and is in its second iteration. Both are the same
run of elements of one argument, so a weight is named by following its elements back through slices, scans and stacks.
One that is computed, say by dequantising, is named by its operation and the names of that operation's operands.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from .axes import COPIES, LAYOUTS
from .fingerprint import parameters
from .graph import Frame, Node, Value

Steps = Mapping[Frame, int]
"""The iteration of each scan around a value, in execution order."""

# A weight is a few operations away from stored arrays. Beyond that, a value stands for itself.
_MOST_OPERATIONS = 8


def weight_name(weight: Value, steps: Steps) -> Hashable:
    """Return a key that is equal for two weights only if they hold the same numbers, up to layout and precision."""
    while weight.node is not None and weight.node.name in LAYOUTS:
        weight = weight.node.inputs[0]
    return _name(weight, steps, _MOST_OPERATIONS)


def _name(value: Value, steps: Steps, depth: int) -> Hashable:
    """Name a value by the array that it was cut from, and by its start and size in that array when flattened.

    An array that is computed is itself named by its operation, for at most `depth` operations back.
    """
    start, size = 0, value.size
    while value.node is not None and (source := _source(value, start, size, steps)):
        value, start = source
    node = value.node
    if node is None and value.constant is not None and not value.shape:
        return np.asarray(value.constant).tobytes()
    # Such an array stands for itself. If it changes in a loop, the iteration is part of its name.
    if node is None or not depth or node.name in ("carried", "carry", "enter", "kernel", "merge", "stacked", "step"):
        return value, frozenset((frame, steps.get(frame)) for frame in value.loops), start, size
    operands = tuple((operand.shape, _name(operand, steps, depth - 1)) for operand in node.inputs)
    params = node.params["split"] if node.name in ("shard", "unshard") else parameters(node.eqn)
    return node.name, params, operands, node.outputs.index(value), start, size


def _source(value: Value, start: int, size: int, steps: Steps) -> tuple[Value, int] | None:
    """Follow `size` consecutive elements of a flattened value, from `start` on, back through one operation.

    Returns the operand that holds them consecutively too and their start there, or `None` if there is none.
    """
    node = value.node
    assert node is not None
    if not node.inputs or not all(isinstance(n, int) for each in (value, *node.inputs) for n in each.shape):
        return None  # Offsets cannot be compared if a size is symbolic.
    name, operand = node.name, node.inputs[0]
    if name in COPIES:
        return operand, start
    if name in ("broadcast_in_dim", "reshape", "squeeze"):
        in_place = name == "squeeze" or node.params.get("dimensions") is None
        return (operand, start) if in_place and operand.size == value.size else None
    if name in ("concatenate", "stack") and node.params.get("axis", node.params.get("dimension")) == 0:
        for operand in node.inputs:
            if 0 <= start <= operand.size - size:
                return operand, start
            start -= operand.size
        return None
    row = _first_row(node, value, steps)
    return None if row is None else (operand, start + row * math.prod(operand.shape[1:]))


def _first_row(node: Node, value: Value, steps: Steps) -> int | None:
    """If a value is consecutive rows of the node's first operand, return the index of the first of them."""
    shape = node.inputs[0].shape
    if node.name == "step":
        return _scanned_index(node.frame, steps)
    if node.name == "unstack" and node.params["axis"] == 0:
        return node.outputs.index(value)
    if not shape or value.shape[1:] != shape[1:]:
        return None
    if node.name == "split" and node.params["axis"] == 0:
        return sum(piece.shape[0] for piece in node.outputs[: node.outputs.index(value)])
    if node.name == "slice" and set(node.params["strides"] or [1]) == {1}:
        return int(node.params["start_indices"][0])
    if node.name == "dynamic_slice" and (index := _integers(node.inputs[1], steps)) is not None:
        return int(np.clip(index, 0, shape[0] - value.shape[0]))
    return None


def _scanned_index(frame: Frame, steps: Steps) -> int | None:
    """Return the index at which a scan reads its arrays in the current iteration, if that iteration is known."""
    if frame not in steps:
        return None
    if frame.eqn.params["reverse"]:
        return frame.eqn.params["length"] - 1 - steps[frame]
    return steps[frame]


# The operations with which an index is usually computed, including those that wrap a negative index around.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "convert_element_type": np.asarray,
    "lt": np.less,
    "mul": np.multiply,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "sub": np.subtract,
}


def _integers(value: Value, steps: Steps) -> Any:
    """Evaluate an index, such as the counter of a `fori_loop`. Return `None` if it is not known while tracing."""
    node = value.node
    if node is None:
        is_integer = value.constant is not None and np.asarray(value.constant).dtype.kind in "iu"
        return np.asarray(value.constant) if is_integer else None
    if node.name == "iota" and len(value.shape) == 1:
        return np.arange(value.shape[0])
    if node.name == "carry":
        return _counter(value, steps)
    if node.name != "step" and node.name not in _ARITHMETIC:
        return None
    operands = [_integers(operand, steps) for operand in node.inputs]
    if any(operand is None for operand in operands):
        return None
    if node.name == "step":
        index = _scanned_index(node.frame, steps)
        return None if index is None else operands[0][index]
    return _ARITHMETIC[node.name](*operands)


def _counter(carry: Value, steps: Steps) -> Any:
    """Evaluate a carry to which each iteration adds the same number. Return `None` for any other carry."""
    assert carry.node is not None and carry.fed_back is not None
    frame, update = carry.node.frame, carry.fed_back.node
    if frame not in steps or update is None or update.name != "add" or update.inputs[0] is not carry:
        return None
    if frame in update.inputs[1].loops:
        return None
    first, stride = _integers(carry.node.inputs[0], steps), _integers(update.inputs[1], steps)
    return None if first is None or stride is None else first + steps[frame] * stride
