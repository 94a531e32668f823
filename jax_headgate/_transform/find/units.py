"""Carry what is known of the heads' axes to the other values of their layer.

The view of a layer's head outputs says which axes count examples, positions and heads. Here those become labels with
the roles `example`, `position`, `head` and `dim`, which are moved through the graph and then turned into a view again.
The stride of a `head` factor is its step in the heads' numbers. So where 12 query heads share 4 keys, the keys are left
with one factor, of stride 3 and size 4.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Var

from .axes import LAYOUTS, Factor, Labels, backward, carry, factors, forward, regroup, roles
from .graph import Node, Value
from .pieces import PIECES, whole_axes
from .sizes import several
from .views import HeadView

ROLES = "example", "position", "head", "dim"
TOKEN_ROLES = frozenset(ROLES[:2])


class PartNotFound(Exception):
    """Raised for a part that a layer does not show. The message gives the reason."""


class Located(NamedTuple):
    """A value of the function, and how to read it as `(examples, positions, units, dim)`."""

    value: Value
    view: HeadView


def variable(value: Value) -> Var | None:
    """Return the value's variable outside all containers, or `None` if it exists only inside one."""
    return next((var for frame, var in value.names if frame.parent is None), None)


def before_layouts(value: Value) -> Value:
    """Return the value of which this one is only a rearranged, repeated or cast copy."""
    while value.node is not None and value.node.name in LAYOUTS:
        value = value.node.inputs[0]
    return value


def varies_with(value: Value, labels: Labels) -> set[str]:
    """Return the roles along which a value has numbers of its own, and is not merely broadcast."""
    while (node := value.node) is not None and node.name in LAYOUTS:
        value, labels = node.inputs[0], to_operand(node, 0, value, labels)
    return {part.role for part in factors(labels) if several(part.size)}


def labels_of_view(view: HeadView, shape: Sequence[int]) -> Labels:
    """Label an array of this shape as the view reads it."""
    by_axis = {}
    for role, group in zip(ROLES, view.groups):
        stride = 1
        for axis in reversed(group):
            by_axis[axis] = (Factor(role, 0, stride, view.sizes[axis]),)
            stride *= view.sizes[axis]
    return regroup(tuple(by_axis[axis] for axis in range(len(view.sizes))), shape)


def view_of_labels(labels: Labels, like: HeadView) -> HeadView:
    """Make the view of an array whose factors all have a role. It is `clear` only if the view `like` is."""
    # Pruning may have left an axis with no units, which the view must still have.
    parts = [part for part in factors(labels) if part.size != 1]
    groups = {role: [i for i, part in enumerate(parts) if part.role == role] for role in ROLES}
    groups["head"].sort(key=lambda i: -parts[i].stride)

    # Neighbouring factors of examples, of positions or of the width were split only on the way here.
    sizes: list[int] = []
    joined: dict[int, int] = {}
    for i, part in enumerate(parts):
        if i and part.role != "head" and parts[i - 1].role == part.role and like.clear:
            sizes[-1] *= part.size
        else:
            sizes.append(part.size)
        joined[i] = len(sizes) - 1
    axes = tuple(tuple(dict.fromkeys(joined[i] for i in groups[role])) for role in ROLES)
    is_clear = like.clear and len(axes[0]) <= 1 and len(axes[1]) <= 1
    return HeadView(tuple(sizes), axes, is_clear, like.in_order)


def whole_view(labels: Labels, like: HeadView) -> HeadView | None:
    """Read an array as one unit for each of the tokens of the view `like`, or return `None` if it has other tokens."""
    labels = tuple(tuple(p if p.role in TOKEN_ROLES else p._replace(role="dim") for p in parts) for parts in labels)
    view = view_of_labels(labels, like)
    return view if view.shape[:2] == like.shape[:2] else None


def to_operand(node: Node, operand: int, result: Value, labels: Labels) -> Labels:
    """Compute the labels of one operand from those of one result."""
    shape = node.inputs[operand].shape
    if node.name == "tile" and any(len(parts) > 1 for parts in labels):
        return carry(labels, {}, shape)
    if node.name not in PIECES:
        return backward(node, operand, labels)
    links = {after: before for before, after in whole_axes(node, operand, result).items()}
    return _through_pieces(labels, links, shape)


def to_result(node: Node, operand: int, result: Value, labels: Labels) -> Labels:
    """Compute the labels of one result from those of one operand."""
    if node.name not in PIECES:
        return forward(node, operand, labels) if result is node.outputs[0] else carry(labels, {}, result.shape)
    return _through_pieces(labels, whole_axes(node, operand, result), result.shape)


def _through_pieces(labels: Labels, links: dict[int, int], shape: Sequence[int]) -> Labels:
    """Move labels through an operation of `PIECES`, where `links` maps the axes that it leaves whole.

    An axis that is cut or joined keeps its role, unless it counts heads, whose numbers would then be lost.
    """
    moved = list(carry(labels, links, shape))
    if len(labels) == len(shape) and all(before == after for before, after in links.items()):
        for axis in set(range(len(shape))) - set(links):
            found = roles(labels, [axis])
            if len(found) == 1 and found != {"head"}:
                moved[axis] = (Factor(found.pop(), 0, 1, shape[axis]),)
    return tuple(moved)
