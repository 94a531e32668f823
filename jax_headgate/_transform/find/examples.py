"""Check that the batch axis of attention counts the function's examples.

Attention within windows has a batch axis too:

    windows = x.reshape(-1, 4, width)       from (2, 8, width), so four windows and two examples

So the axis is followed back to the function's inputs, where it must be one whole axis. Here it would be the first
axis together with a part of the second. Reshapes on the way, such as flattening tokens for a product, do not matter.
"""

import math
from collections.abc import Iterator

from .axes import LAYOUTS, Factor, Labels, backward, carry, factors, label, roles
from .graph import Node, Value
from .pieces import PIECES, whole_axes
from .shards import causes_of_variation
from .sizes import several


class ExampleCheck:
    """Checks the batch axis of one layer after another.

    It remembers the values that have passed, so each layer need only be followed back as far as the one before.
    """

    def __init__(self) -> None:
        self._sound: set[tuple[Value, Labels, int]] = set()

    def counts_examples(self, value: Value, labels: Labels) -> bool:
        """Say whether the factor labelled `example` counts the function's examples, and not windows of tokens.

        `labels` must have exactly one such factor, and may have one whose role is `position`.
        """
        [count] = [part.size for part in factors(labels) if part.role == "example"]
        labels = tuple(tuple(part._replace(stride=1) for part in parts) for parts in labels)
        pending = [(value, _simplified(labels), count)]
        seen = set(pending)
        while pending:
            value, labels, count = pending.pop()
            if _shows_windows(value, labels, count):
                return False
            for operand, earlier in (*sources(value, labels), *_split_alike(value, labels)):
                # A device of a `shard_map` holds only some of the examples.
                crosses = value.node is not None and value.node.name in ("shard", "unshard")
                state = operand, _simplified(earlier), math.prod(_example_sizes(earlier)) if crosses else count
                if "example" in roles(state[1]) and state not in seen and state not in self._sound:
                    seen.add(state)
                    pending.append(state)
        self._sound |= seen
        return True


def _simplified(labels: Labels) -> Labels:
    """Forget all roles but `example` and `position`, and join neighbouring factors of one role.

    Two labellings that mean the same then compare as equal, so the walk visits each value only once for them.
    """
    simplified = []
    for parts in labels:
        joined: list[Factor] = []
        for part in parts:
            if not several(part.size):
                continue
            role = part.role if part.role in ("example", "position") else ""
            part = Factor(role, 0, part.stride if role == "example" else 1, part.size)
            if joined and joined[-1].role == role:
                # Two parts of the example axis make one only if they are adjacent in it, and in order.
                is_adjacent = joined[-1].stride == part.stride * part.size
                if role != "example" or is_adjacent:
                    part = part._replace(size=joined.pop().size * part.size)
            joined.append(part)
        simplified.append(tuple(joined))
    return tuple(simplified)


def _example_axes(labels: Labels) -> list[int]:
    return [axis for axis in range(len(labels)) if "example" in roles(labels, [axis])]


def _shows_windows(value: Value, labels: Labels, count: int) -> bool:
    """Say whether this value shows that the supposed axis of `count` examples really counts groups of tokens."""
    node, axes = value.node, _example_axes(labels)
    is_split = _example_sizes(labels) != [count]
    with_positions = "position" in roles(labels, axes)
    # In an image of `(1, rows, columns, width)` where each row attends to itself, the rows only look like examples.
    after_a_batch_of_one = axes[0] > 0 and set(value.shape[: axes[0]]) == {1}

    # In an argument or the result of a convolution, the examples must be one whole axis.
    if node is None or node.name == "conv_general_dilated":
        return is_split or with_positions or after_a_batch_of_one
    if node.name == "cumsum":
        # A running sum of activations goes along tokens or chunks of them, and never along examples.
        return node.params["axis"] in axes and not with_positions and bool(value.upstream)
    if node.name not in PIECES or set(axes) <= set(whole_axes(node, 0, value).values()):
        return False

    # The array is cut or joined along the axis. Examples do not read their neighbours, as tokens do.
    source = node.inputs[0]
    if node.name == "gather":
        # Tokens are often flattened to be looked up or sorted, so that alone shows nothing.
        takes_neighbours = bool(source.upstream) and len(value.shape) > len(source.shape) and not with_positions
        return is_split or after_a_batch_of_one or takes_neighbours
    if node.name in ("concatenate", "stack"):
        return is_split or with_positions or any(map(_is_cut_from_sequences, node.inputs))
    return is_split or with_positions or (bool(source.upstream) and node.name in ("pad", "slice"))


def _is_cut_from_sequences(value: Value) -> bool:
    """Say whether a value is a slice of another along an axis other than the first."""
    while value.node is not None and value.node.name in LAYOUTS:
        value = value.node.inputs[0]
    if value.node is None or value.node.name not in ("dynamic_slice", "slice", "split"):
        return False
    return value.shape[1:] != value.node.inputs[0].shape[1:]


def _split_alike(value: Value, labels: Labels) -> Iterator[tuple[Value, Labels]]:
    """If a result of `shard_map` has one example from each device, yield the arguments that were split likewise.

    Inside, no axis is left to follow.
    """
    node, axes = value.node, _example_axes(labels)
    if node is None or node.name != "unshard" or len(axes) != 1 or several(node.inputs[0].shape[axes[0]]):
        return
    names = node.params["split"][axes[0]]
    if not names:
        return
    for cause in causes_of_variation(node.inputs[0], names[0]):
        if cause.name == "shard" and names in cause.params["split"]:
            [argument], axis = cause.inputs, cause.params["split"].index(names)
            if argument.shape[axis] == value.shape[axes[0]]:
                earlier = list(label(argument.shape, [""] * len(argument.shape)))
                earlier[axis] = labels[axes[0]]
                yield argument, tuple(earlier)


def sources(value: Value, labels: Labels) -> Iterator[tuple[Value, Labels]]:
    """Yield the operands from which a value has its examples, each with its labels."""
    node = value.node
    if node is None:
        return
    for i, operand in enumerate(node.inputs):
        if not operand.shape:
            continue
        links = _links(node, i, value)
        earlier = backward(node, i, labels) if links is None else carry(labels, links, operand.shape)
        # Copies of an example, as `repeat` makes, are examples too, so the walk ends where they are made.
        is_copied = node.name in ("broadcast_in_dim", "tile") and _example_sizes(earlier) != _example_sizes(labels)
        if not is_copied:
            yield operand, earlier


def _example_sizes(labels: Labels) -> list[int]:
    return [part.size for part in factors(labels) if part.role == "example"]


def _links(node: Node, operand: int, result: Value) -> dict[int, int] | None:
    """Map a result's axes to an operand's, for the operations that `backward` does not follow or follows too far.

    For every other operation, return `None`.
    """
    if node.name == "conv_general_dilated":
        numbers = node.params["dimension_numbers"]
        return {numbers.out_spec[0]: numbers.lhs_spec[0]} if operand == 0 else {}
    if node.name not in PIECES:
        return None
    data = PIECES[node.name]
    if node.name != "gather" and data is not None and operand not in data:
        return {}
    return {after: before for before, after in whole_axes(node, operand, result).items()}
