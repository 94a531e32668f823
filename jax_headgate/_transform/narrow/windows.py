"""`Window`: the part of an array that a slice or a gather reads."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from ..find.fingerprint import parameters
from .alignment import Shape, joined_column, shape_of

Columns = Mapping[Hashable, jax.Array]
"""The vectors of indices that windows start at, by name. Each has one index for each point."""


class Extent(NamedTuple):
    """A window along one axis. It starts at `offset`, plus each point's index in the `column` if there is one."""

    size: int
    offset: int = 0
    column: Hashable = None


class Window(NamedTuple):
    """A box in an array, or one box for each of several points.

    `logits[:, -1]` reads one box. `logits[arange(8), last]` reads 8 boxes of shape `(1, 1, vocabulary)`, whose starts
    are in two columns. The value of a window with points has a leading axis for them.
    """

    spans: tuple[Extent, ...]
    n_points: int | None = None

    @classmethod
    def of(cls, spans: tuple[Extent, ...], n_points: int | None) -> "Window":
        """Make a window that has points only if some axis needs them."""
        return cls(spans, n_points if any(span.column is not None for span in spans) else None)

    @classmethod
    def whole(cls, shape: Shape) -> "Window":
        return cls(tuple(map(Extent, shape)))

    @property
    def shape(self) -> Shape:
        return tuple(span.size for span in self.spans)

    @property
    def n_entries(self) -> int:
        return math.prod(self.shape) * (self.n_points or 1)


def take(value: jax.Array, held: Window, wanted: Window, columns: Columns) -> jax.Array:
    """Cut a window out of the value of another. Along each axis, `held` must be whole or the same as `wanted`."""
    if held == wanted:
        return value
    spans = [Extent(want.size) if have == want else want for have, want in zip(held.spans, wanted.spans)]
    if wanted.n_points is None:
        return lax.slice(value, [span.offset for span in spans], [span.offset + span.size for span in spans])

    def of_one_point(array: jax.Array, indices: dict[int, jax.Array]) -> jax.Array:
        starts = [jnp.int32(span.offset) + indices.get(axis, 0) for axis, span in enumerate(spans)]
        return lax.dynamic_slice(array, starts, wanted.shape, allow_negative_indices=False)

    indices = {axis: columns[span.column] for axis, span in enumerate(spans) if span.column is not None}
    value_axis = None if held.n_points is None else 0
    return jax.vmap(of_one_point, (value_axis, 0), axis_size=wanted.n_points)(value, indices)


class IndexNames:
    """Names for integer variables, which are equal if the variables are computed alike from the same values.

    `logits[rows, -1, right]` and `logits[rows, -1, wrong]` each build their own indices. With these names, both are
    seen to read the same tokens, which are then computed only once.
    """

    def __init__(self, eqns: list[JaxprEqn]) -> None:
        self._names: dict[Var, Hashable] = {}
        self._makers: dict[Var, JaxprEqn] = {}
        numbers: dict[Hashable, int] = {}
        for eqn in eqns:
            if len(eqn.outvars) == 1 and not eqn.effects and _is_integer(eqn.outvars[0]):
                recipe = eqn.primitive, parameters(eqn), tuple(map(self.name, eqn.invars))
                self._names[eqn.outvars[0]] = numbers.setdefault(recipe, len(numbers))
                self._makers[eqn.outvars[0]] = eqn

    def name(self, atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            contents = id(atom) if shape_of(atom) else repr(atom.val)
            return atom.aval, contents
        return self._names.get(atom, atom)

    def column(self, indices: Any, number: int) -> Hashable:
        """Return the name of `indices[..., number]`."""
        maker = None if isinstance(indices, Literal) else self._makers.get(indices)
        if (column := joined_column(maker, number)) is not None:
            return self.name(column), 0
        return self.name(indices), number


def _is_integer(var: Var) -> bool:
    dtype = getattr(var.aval, "dtype", None)
    return dtype is not None and (jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.bool_)


class Read:
    """An equation that only reads a window of its first operand: a slice, a dynamic slice or a gather."""

    def __init__(self, eqn: JaxprEqn, names: IndexNames) -> None:
        self._eqn, self._operand_shape = eqn, shape_of(eqn.invars[0])
        if eqn.primitive.name == "slice":
            starts, sizes = eqn.params["start_indices"], shape_of(eqn.outvars[0])
            self.window = Window(tuple(map(Extent, sizes, starts)))
            return

        sizes, starts_by_axis = eqn.params["slice_sizes"], dict[int, Hashable]()
        if eqn.primitive.name == "dynamic_slice":
            self._points_shape: Shape = ()
            starts_by_axis = dict(enumerate(map(names.name, eqn.invars[1:])))
        else:
            self._points_shape, axes = shape_of(eqn.invars[1])[:-1], eqn.params["dimension_numbers"]
            for number, axis in enumerate(axes.start_index_map):
                starts_by_axis[axis] = names.column(eqn.invars[1], number)
            for axis, points_axis in zip(axes.operand_batching_dims, axes.start_indices_batching_dims):
                starts_by_axis[axis] = "counting", self._points_shape, points_axis

        spans = []
        for axis, size in enumerate(sizes):
            # Indices are clipped so that the window fits, so a column's name includes its largest value.
            largest = self._operand_shape[axis] - size
            column = (starts_by_axis[axis], largest) if largest and axis in starts_by_axis else None
            spans.append(Extent(size, 0, column))
        self.window = Window.of(tuple(spans), math.prod(self._points_shape))

    @staticmethod
    def is_one(eqn: JaxprEqn) -> bool:
        """Say whether an equation can be made a `Read`."""
        name = eqn.primitive.name
        if name == "slice":
            return all(stride == 1 for stride in eqn.params["strides"] or ())
        if name == "gather":
            return eqn.params["mode"] != lax.GatherScatterMode.ONE_HOT and 0 not in shape_of(eqn.outvars[0])
        return name == "dynamic_slice"

    def columns(self, indices: list[jax.Array]) -> dict[Hashable, jax.Array]:
        """Compute the columns of the window from the equation's other operands."""
        columns = {}
        for axis, start in self._starts(indices).items():
            span = self.window.spans[axis]
            if span.column is not None:
                largest = self._operand_shape[axis] - span.size
                columns[span.column] = jnp.clip(start, 0, largest).astype(jnp.int32).ravel()
        return columns

    def result(self, value: jax.Array, indices: list[jax.Array]) -> jax.Array:
        """Turn the value of the window into the equation's result."""
        eqn, shape = self._eqn, shape_of(self._eqn.outvars[0])
        if eqn.primitive.name != "gather":
            return value.reshape(shape)

        axes, n_points = eqn.params["dimension_numbers"], math.prod(self._points_shape)
        by_point = jnp.broadcast_to(value, (n_points, *self.window.shape))
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            fits = jnp.ones(n_points, bool)
            for axis, start in self._starts(indices).items():
                fits &= ((start >= 0) & (start <= self._operand_shape[axis] - self.window.shape[axis])).ravel()
            fits = jnp.expand_dims(fits, range(1, by_point.ndim))
            by_point = jnp.where(fits, by_point, jnp.array(eqn.params["fill_value"], value.dtype))
        box = [shape[axis] for axis in axes.offset_dims]
        box_axes = range(len(self._points_shape), len(shape))
        return jnp.moveaxis(by_point.reshape(*self._points_shape, *box), box_axes, axes.offset_dims)

    def _starts(self, indices: list[jax.Array]) -> dict[int, jax.Array]:
        """Return where each point's box starts, for the axes of the operand that have indices."""
        if self._eqn.primitive.name != "gather":
            return {axis: jnp.asarray(start) for axis, start in enumerate(indices)}
        axes = self._eqn.params["dimension_numbers"]
        starts = {axis: jnp.asarray(indices[0])[..., number] for number, axis in enumerate(axes.start_index_map)}
        for axis, points_axis in zip(axes.operand_batching_dims, axes.start_indices_batching_dims):
            starts[axis] = lax.broadcasted_iota(jnp.int32, self._points_shape, points_axis)
        return starts
