"""Read an array of head outputs as `(examples, positions, heads, dim)`, whatever its own layout.

Suppose that 2 examples of 5 tokens have 3 heads of width 4, which the model holds as `(5, 2, 12)`, with time first:

    sizes    (5, 2, 3, 4)                  the array is reshaped so that each axis has one role
    groups   ((1,), (0,), (2,), (3,))      the examples are axis 1 of that, the positions axis 0, and so on
    shape    (2, 5, 3, 4)                  `read` returns this, and `write` takes it back to (5, 2, 12)
"""

import math
from dataclasses import dataclass, replace

import jax
import numpy as np

from .axes import Factor, Labels, factors, label, regroup
from .examples import ExampleCheck
from .projection import Projected
from .sizes import several


@dataclass(frozen=True)
class HeadView:
    """How to read an array as `(examples, positions, heads, dim)`."""

    sizes: tuple[int, ...]
    """A shape for the array in which each axis has one role. Axes of size 1 are left out."""
    groups: tuple[tuple[int, ...], ...]
    """For examples, positions, heads and dim in turn, the axes of `sizes` that are merged to make that axis."""
    clear: bool
    """Whether each token's example and position are known. The heads and their width are always known."""
    in_order: bool = True
    """False if tokens were picked out or shifted after the attention. Such a view can never become `clear`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape `(examples, positions, heads, dim)` that `read` returns."""
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in self.groups)

    def clear_example_axis(self, n_examples: int) -> int | None:
        """Return the axis of `sizes` that counts examples, if the view is clear and has one such axis of this size."""
        axes = self.groups[0]
        return axes[0] if self.clear and [self.sizes[axis] for axis in axes] == [n_examples] else None

    def read(self, x: jax.Array) -> jax.Array:
        """Rearrange the model's array into `(examples, positions, heads, dim)`."""
        order: tuple[int, ...] = sum(self.groups, ())
        return x.reshape(self.sizes).transpose(order).reshape(self.shape)

    def write(self, heads: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Undo `read`, for an array whose shape in the model is `shape`."""
        order: tuple[int, ...] = sum(self.groups, ())
        spread = heads.reshape([self.sizes[axis] for axis in order])
        return spread.transpose(np.argsort(order).tolist()).reshape(shape)

    def labels(self, shape: tuple[int, ...]) -> Labels:
        """Label the model's array. Where several factors count heads, all but the slowest are `minor_head`."""
        examples, positions, heads, dim = self.groups
        named = {"example": examples, "position": positions, "head": heads[:1], "minor_head": heads[1:], "dim": dim}
        by_axis = {axis: role for role, axes in named.items() for axis in axes}
        return regroup(label(self.sizes, [by_axis[axis] for axis in range(len(self.sizes))]), shape)

    def with_examples(self, axis: int | None) -> "HeadView":
        """Return the view in which this axis of `sizes` counts examples. `None` means that there is one example."""
        examples = () if axis is None else (axis,)
        positions = tuple(sorted({*self.groups[0], *self.groups[1]} - {axis}))
        groups = (examples, positions, *self.groups[2:])
        return replace(self, groups=groups, clear=self.in_order and len(positions) <= 1)

    def shared_with(self, other: "HeadView") -> "HeadView | None":
        """Return what two views of one array agree on, or `None` if they do not even agree on the heads."""
        if (self.sizes, self.groups[2:]) != (other.sizes, other.groups[2:]):
            return None
        clear = self.clear and other.clear and self.groups == other.groups
        return replace(self, clear=clear, in_order=self.in_order and other.in_order)


def marked_view(shape: tuple[int, ...], n_heads: int, dim: int) -> HeadView:
    """Return the view of a marked array of `(..., positions, width)`, whose leading axes count as examples."""
    *leading, length, _ = shape
    sizes = (*leading, length, n_heads, dim)
    n_leading = len(leading)
    groups = [range(n_leading), [n_leading], [n_leading + 1], [n_leading + 2]]
    # A view has no axes of size 1, so the others are numbered again.
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    return HeadView(
        tuple(sizes[axis] for axis in kept),
        tuple(tuple(kept.index(axis) for axis in group if axis in kept) for group in groups),
        clear=True,
    )


# What a factor counts if it does not count heads, by its role in the attention product.
_ROLES = {"batch": "example", "query": "position", "token": "position", "dim": "dim"}


def detected_view(projected: Projected, check: ExampleCheck) -> HeadView:
    """Return the view of head outputs that were found without a mark.

    An axis that has keys of its own and does not count heads is taken to count examples. If there is a reason to doubt
    that, the view is not `clear`.
    """
    labels = tuple(
        tuple(part if part in projected.heads else part._replace(role=_ROLES[part.role]) for part in parts)
        for parts in projected.labels
    )
    guessed = any(part.role == "token" for part in factors(projected.labels))
    labels, clear = _with_one_position_axis(labels, projected, guessed)

    parts = factors(labels)

    def axes_of(role: str) -> tuple[int, ...]:
        return tuple(i for i, part in enumerate(parts) if part.role == role)

    examples, positions, dim = axes_of("example"), axes_of("position"), axes_of("dim")
    heads = tuple(map(parts.index, projected.heads))
    clear = clear and projected.in_order and len(examples) <= 1
    if clear and examples:
        clear = check.counts_examples(projected.value, labels)
    return HeadView(tuple(part.size for part in parts), (examples, positions, heads, dim), clear, projected.in_order)


def _with_one_position_axis(labels: Labels, projected: Projected, guessed: bool) -> tuple[Labels, bool]:
    """Join blocks of positions into one factor, where the model itself has joined them into one axis.

    `guessed` says that some factor was only assumed to count positions. Returns the new labels, and whether they tell
    examples from positions.
    """
    roles = [part.role for part in factors(labels)]
    if roles.count("position") <= 1 and not guessed:
        # With keys shared across the batch, examples and positions are both just queries.
        return labels, "example" in roles or not projected.merged

    # Blocks, or an axis of a loop, are positions only as the `time` of a `(batch, time, ...)` array.
    axes = [axis for axis, parts in enumerate(labels) if any(part.role == "position" for part in parts)]
    if "example" in roles:
        after_the_batch = roles.index("example") < roles.index("position")
    else:
        after_the_batch = not several(projected.value.shape[0])
    if len(axes) > 1 or not after_the_batch or any(part.role != "position" for part in labels[axes[0]]):
        return labels, False
    joined = (Factor("position", 0, 1, projected.value.shape[axes[0]]),)
    return tuple(joined if axis == axes[0] else parts for axis, parts in enumerate(labels)), True
