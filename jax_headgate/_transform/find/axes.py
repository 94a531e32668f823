"""Follow axes through operations, forwards or backwards.

Sizes cannot tell one axis from another, since a model may have 8 heads, 8 tokens and a batch of 8. So we *label* each
axis of one value with a role, and move the labels through the graph. A reshape may merge or split axes, so the label of
an axis is a tuple of *factors*, each of which is a part of one of the first value's axes:

    x of (2, 5, 3, 4)         (batch 2)   (query 5)   (batch 3)   (dim 4)      one factor for each axis
    x.transpose(1, 0, 2, 3)   (query 5)   (batch 2)   (batch 3)   (dim 4)
     .reshape(5, 2, 12)       (query 5)   (batch 2)   (batch 3, dim 4)         a merged axis has two factors
     .reshape(5, 2, 6, 2)     (query 5)   (batch 2)   (batch 3, dim 2)   (dim 2)

In the last line `dim` is split in two: the first part has stride 2, and the second has stride 1.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .graph import Node, Value
from .pieces import whole_axes
from .sizes import divides, several


class Factor(NamedTuple):
    """The part `index // stride % size` of the index along a labelled axis."""

    role: str
    """What the axis counts, such as `query`. It is empty if nothing is known of the axis."""
    axis: int
    """The number of the axis in the value that was labelled first."""
    stride: int
    size: int


Labels = tuple[tuple[Factor, ...], ...]
"""For each axis of a value, its factors, from the one that varies slowest to the one that varies fastest."""

_PLACEMENTS = {"device_put", "layout_constraint", "optimization_barrier", "reshard", "sharding_constraint"}
COPIES = _PLACEMENTS | {"convert_element_type", "copy", "name", "reduce_precision", "stop_gradient"}
"""Operations that change at most the dtype or placement of an array."""
LAYOUTS = COPIES | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
"""Operations that at most rearrange or repeat the elements of an array."""
# These change the length of an axis, but not what it counts.
_RESIZES = {"concatenate", "dynamic_slice", "dynamic_update_slice", "pad", "slice", "split", "tile"}
_SHARDS = {"shard", "unshard"}
# The roles of a head's width: `depth` in queries and keys, and `dim` in values and head outputs.
_WIDTHS = {"depth", "dim"}
# A walk backwards visits at most this many values, in case it strays into the residual stream.
_MOST_VALUES = 200


def label(shape: Sequence[int], roles: Sequence[str]) -> Labels:
    """Label each axis of `shape` as one whole factor, with the matching role."""
    return tuple((Factor(role, axis, 1, size),) for axis, (role, size) in enumerate(zip(roles, shape)))


def factors(labels: Labels, axes: Iterable[int] | None = None) -> list[Factor]:
    """List the factors of the given axes in order, or those of all axes."""
    if axes is None:
        axes = range(len(labels))
    return [factor for axis in axes for factor in labels[axis]]


def roles(labels: Labels, axes: Iterable[int] | None = None) -> set[str]:
    """Return the roles that occur on the given axes, or on any axis."""
    return {factor.role for factor in factors(labels, axes)}


def size_of_role(parts: Iterable[Factor], role: str) -> int:
    """Multiply the sizes of the factors that have a role."""
    return math.prod(part.size for part in parts if part.role == role)


def overlaps(part: Factor, others: Iterable[Factor]) -> bool:
    """Say whether a factor covers some of the same part of the same labelled axis as any of the `others`."""
    return any(
        (part.role, part.axis) == (other.role, other.axis)
        and not divides(part.stride * part.size, other.stride)
        and not divides(other.stride * other.size, part.stride)
        for other in others
    )


@dataclass(frozen=True)
class Side:
    """One operand of a matrix product, with its axes sorted by what the product does to them."""

    value: Value
    batch: dict[int, int]
    """A map from the axes that both operands and the result have, to their axes in the result."""
    free: dict[int, int]
    """A map from the axes that only this operand and the result have, to their axes in the result."""
    summed: tuple[int, ...]
    """The axes that the product sums over."""


def sides(node: Node) -> tuple[Side, Side] | None:
    """Return the two operands if the node is a matrix product, written as one or as `(a * b).sum(axis)`."""
    if node.name == "dot_general":
        return _sides_of_dot(node)
    if node.name == "reduce_sum":
        return _sides_of_sum(node)
    return None


def sides_from(product: Node, operand: int) -> tuple[Side, Side]:
    """Return the operands of a node that is known to be a matrix product, with the one at index `operand` first."""
    return both_orders(product)[operand]


def both_orders(node: Node | None) -> list[tuple[Side, Side]]:
    """List the operands of a matrix product in both orders. The list is empty for anything else."""
    both = None if node is None else sides(node)
    if both is None:
        return []
    left, right = both
    return [(left, right), (right, left)]


def _sides_of_dot(node: Node) -> tuple[Side, Side]:
    summed, batch = node.params["dimension_numbers"]
    # The result has the batch axes first, then the left operand's free axes, and then the right one's.
    found, start = [], len(batch[0])
    for value, gone, shared in zip(node.inputs, summed, batch):
        free = [axis for axis in range(len(value.shape)) if axis not in (*gone, *shared)]
        found.append(Side(value, _numbered(shared), _numbered(free, start), tuple(map(int, gone))))
        start += len(free)
    return found[0], found[1]


def _sides_of_sum(node: Node) -> tuple[Side, Side] | None:
    source = node.inputs[0].node
    while source is not None and source.name in COPIES:
        source = source.inputs[0].node
    if source is None or source.name != "mul" or not all(value.shape for value in source.inputs):
        return None
    shape, summed = source.outputs[0].shape, tuple(map(int, node.params["axes"]))
    kept = _without(shape, summed)

    def side(value: Value, other: Value) -> Side:
        # An axis is free if only the other operand is broadcast along it.
        absent_here, absent_there = _absent(value, shape), _absent(other, shape)
        batch = {axis: out for axis, out in kept.items() if (axis in absent_here) == (axis in absent_there)}
        free = {axis: out for axis, out in kept.items() if axis in absent_there - absent_here}
        return Side(value, batch, free, summed)

    left, right = source.inputs
    return side(left, right), side(right, left)


def _absent(value: Value, shape: tuple[int, ...]) -> set[int]:
    """Return the axes along which an operand of an elementwise operation is only broadcast to `shape`."""
    absent = {axis for axis, size in enumerate(value.shape) if size != shape[axis]}
    if value.node is not None and value.node.name == "broadcast_in_dim":
        absent |= set(range(len(shape))) - set(_links(value.node, 0).values())
    return absent


def _numbered(axes: Iterable[int], start: int = 0) -> dict[int, int]:
    """Map the given axes to consecutive numbers, from `start` on."""
    return {int(axis): out for out, axis in enumerate(axes, start)}


def _without(shape: Sequence[int], gone: Sequence[int]) -> dict[int, int]:
    """Map each axis to its new number once the axes `gone` are removed."""
    return _numbered(axis for axis in range(len(shape)) if axis not in gone)


def _product(node: Node, operand: int) -> dict[int, int]:
    side, _ = sides_from(node, operand)
    return side.batch | side.free


def _in_place(node: Node, operand: int) -> dict[int, int]:
    rank = len(node.inputs[operand].shape)
    return _numbered(range(rank)) if rank == len(node.outputs[0].shape) else {}


def _reduced(node: Node, operand: int) -> dict[int, int]:
    return _without(node.inputs[operand].shape, node.params["axes"])


def _nothing(node: Node, operand: int) -> dict[int, int]:
    return {}


# Each rule maps the axes of one operand to those of the result. An operation with no rule is taken as elementwise.
_RULES: dict[str, Callable[[Node, int], dict[int, int]]] = {
    "broadcast_in_dim": lambda node, _: dict(enumerate(map(int, node.params["broadcast_dimensions"]))),
    "dot_general": _product,
    "squeeze": lambda node, _: _without(node.inputs[0].shape, node.params["dimensions"]),
    "stack": lambda node, _: dict(enumerate(_without(node.outputs[0].shape, [node.params["axis"]]))),
    "stacked": lambda node, _: _numbered(range(len(node.inputs[0].shape)), 1),
    "step": lambda node, _: _without(node.inputs[0].shape, [0]),
    "transpose": lambda node, _: _numbered(node.params["permutation"]),
    "unstack": lambda node, _: _without(node.inputs[0].shape, [node.params["axis"]]),
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_sum"), _reduced),
    **dict.fromkeys(("conv_general_dilated", "enter", "gather", "kernel"), _nothing),
}


def _links(node: Node, operand: int) -> dict[int, int]:
    """Map the axes of one operand to those of the node's result, leaving out those that are broadcast."""
    links = _RULES.get(node.name, _in_place)(node, operand)
    before, after = node.inputs[operand].shape, node.outputs[0].shape
    return {a: b for a, b in links.items() if before[a] == after[b] or node.name in _RESIZES}


def forward(node: Node, operand: int, labels: Labels) -> Labels:
    """Compute the labels of a node's result from those of one operand."""
    shape = node.outputs[0].shape
    if node.name in _SHARDS:
        return _across_devices(labels, node.inputs[0].shape, shape)
    if node.name != "reshape":
        return carry(labels, _links(node, operand), shape)
    if node.params["dimensions"] is None:
        return regroup(labels, shape)
    return _unknown(shape)  # A reshape that also transposes is not followed.


def backward(node: Node, operand: int, labels: Labels) -> Labels:
    """Compute the labels of one operand from those of the node's result."""
    shape = node.inputs[operand].shape
    if node.name in _SHARDS and len(labels) == len(shape):
        return _across_devices(labels, node.outputs[0].shape, shape)
    if node.name == "reshape" and node.params["dimensions"] is None:
        return regroup(labels, shape)
    if node.name == "reshape" or len(labels) != len(node.outputs[0].shape):
        return _unknown(shape)
    return carry(labels, {after: before for before, after in _links(node, operand).items()}, shape)


def _across_devices(labels: Labels, before: Sequence[int], after: Sequence[int]) -> Labels:
    """Move labels between an array and one device's share of it. Devices divide the slowest factors of an axis."""
    moved = list(_unknown(after))
    for axis, (parts, old, new) in enumerate(zip(labels, before, after)):
        long = [part for part in parts if several(part.size)]
        if old == new:
            moved[axis] = parts
        elif long and divides(new, old):
            moved[axis] = regroup((parts,), (old // new, new))[1]
        elif long:
            moved[axis] = (long[0]._replace(size=long[0].size * (new // old)), *long[1:])
    return tuple(moved)


def _unknown(shape: Sequence[int]) -> Labels:
    return label(shape, [""] * len(shape))


def carry(labels: Labels, links: dict[int, int], shape: Sequence[int]) -> Labels:
    """Move labels to a value of `shape`, where `links` maps the old axes to the new ones.

    An axis that is cut or padded keeps its role, if it has only one. An axis that no link leads to gets no role.
    """
    moved = list(_unknown(shape))
    for before, after in links.items():
        parts = labels[before]
        if math.prod(part.size for part in parts) == shape[after]:
            moved[after] = parts
        elif len({part.role for part in parts}) == 1:
            moved[after] = (parts[0]._replace(size=shape[after]),)
    return tuple(moved)


def regroup(labels: Labels, shape: Sequence[int]) -> Labels:
    """Deal the factors out to the axes of a reshaped value. If they do not fit those axes, every role is lost."""
    # Axes that stay as they are keep their labels even at size 1, where nothing else could place them.
    if labels and shape and math.prod(part.size for part in labels[-1]) == shape[-1]:
        return (*regroup(labels[:-1], shape[:-1]), labels[-1])
    if labels and shape and math.prod(part.size for part in labels[0]) == shape[0]:
        return (labels[0], *regroup(labels[1:], shape[1:]))
    parts = [part for part in factors(labels) if several(part.size)]
    grouped = []
    for size in shape:
        group = []
        while several(size) and parts:
            part = parts.pop(0)
            if part.size != size and divides(size, part.size):
                # The new axis ends within this factor. It takes the major part, and leaves the rest for the next.
                parts.insert(0, part._replace(size=part.size // size))
                part = part._replace(stride=part.stride * parts[0].size, size=size)
            if not divides(part.size, size):
                return _unknown(shape)
            group.append(part)
            size //= part.size
        grouped.append(tuple(group))
    return tuple(grouped)


def history(
    value: Value, labels: Labels, onward: Callable[[Value, Labels], bool], limit: int = _MOST_VALUES
) -> dict[Value, Labels]:
    """Follow labels backwards from a value. Return the labels of every value reached, nearest first.

    The walk goes on to a value's operands if `onward(value, labels)` is true, and skips those that keep no role.
    It stops once it has reached `limit` values.
    """
    found, pending = {value: labels}, [value]
    for value in pending:
        if value.node is not None and len(found) < limit and onward(value, found[value]):
            for operand, earlier in enumerate(value.node.inputs):
                labels = backward(value.node, operand, found[value])
                if earlier not in found and any(roles(labels)):
                    found[earlier] = labels
                    pending.append(earlier)
    return found


def history_to_products(value: Value, labels: Labels) -> dict[Value, Labels]:
    """Follow labels backwards from a value, as far as the results of the nearest products, kernels and marks."""
    return history(value, labels, lambda value, _: not (value.node and value.node.bit))


def token_factors(value: Value, labels: Labels) -> list[Factor]:
    """List the factors of queries or values that count tokens, as shown by the projection that made them.

    In `x @ w`, the tokens come from `x`, while the heads and their width both come from `w`. So the free axes of the
    side that brings no width are tokens.
    """
    tokens = []
    pending, seen = [(value, labels)], {value}
    for value, labels in pending:
        node = value.node
        if node is None or len(pending) > _MOST_VALUES:
            continue
        if node.bit:
            for side in sides(node) or ():
                if not roles(labels, side.free.values()) & _WIDTHS:
                    tokens += factors(labels, side.free.values())
            continue
        for operand, earlier in enumerate(node.inputs):
            known = _before_gather(node, operand, labels) if node.name == "gather" else backward(node, operand, labels)
            # Heads without their width would pass for tokens. Cutting up a fused projection loses both at once.
            loses_width = roles(labels) & _WIDTHS and not roles(known) & _WIDTHS and node.name not in _RESIZES
            if earlier not in seen and any(roles(known)) and not loses_width:
                seen.add(earlier)
                pending.append((earlier, known))
    return tokens


def _before_gather(node: Node, operand: int, labels: Labels) -> Labels:
    """Compute the labels of a gather's operand from those of its result.

    A gather that indexes along one axis, such as one that picks a block of queries, keeps the role of that axis.
    """
    shape = node.inputs[operand].shape
    if operand != 0:
        return _unknown(shape)  # These are the indices.
    links = {after: before for before, after in whole_axes(node, 0, node.outputs[0]).items()}
    if links and len(links) == len(shape) - 1 == len(labels) - 1:
        [indexed] = set(range(len(shape))) - set(links.values())
        [picked] = set(range(len(labels))) - set(links)
        links[picked] = indexed
    return carry(labels, links, shape)
