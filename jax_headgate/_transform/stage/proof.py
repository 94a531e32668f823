"""Show from a jaxpr alone that row `i` of every site reaches only result `i`.

Outside a transform, `trials.py` finds this out by running the function. Inside one, the arrays have no values yet. So
the example axis is followed forwards from each site, through every equation that a gate can reach:

    heads (8, 5, 4, 16)  ->  stream (8, 5, 64)  ->  tokens (40, 64)  ->  logits (8, 5, 100)  ->  result (8,)
    axis 0                   axis 0                 axis 0, stride 5     axis 0                  axis 0

The proof fails at the first equation that mixes along that axis, or that is not known here.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from ..._support.pytrees import is_traced
from .. import versions
from ..find.axes import COPIES
from ..gate.wires import is_wire
from ..narrow.alignment import aligned_axes, joined_column, shape_of
from .cut import is_cut
from .staged import StagedFunction

# Within one device's share of a `shard_map`, these act on each entry by itself.
_COLLECTIVES = ("pmax", "pmin", "psum", "psum_invariant", "pvary")


class ExampleAxis(NamedTuple):
    """Where an array has its examples: index `i` along `axis` belongs to example `i // stride % n_examples`."""

    axis: int
    stride: int = 1

    def reshaped(self, before: Sequence[int], after: Sequence[int], n_examples: int) -> "ExampleAxis | None":
        """Follow the examples from one shape to another. Return `None` unless they lie within one of its axes."""
        flat_stride = self.stride * math.prod(before[self.axis + 1 :])
        for axis, size in enumerate(after):
            stride, remainder = divmod(flat_stride, math.prod(after[axis + 1 :]))
            if stride and not remainder and size % (stride * n_examples) == 0:
                return ExampleAxis(axis, stride)
        return None


class _Unproven(Exception):
    """Raised where the jaxpr does not show that the examples stay apart."""


def proven_example_axes(staged: StagedFunction) -> list[int | None]:
    """Find the example axis of each place from the jaxpr. Every place gets `None` unless the proof holds for all."""
    size = staged.first_size
    candidates = [view.clear_example_axis(size) for view in staged.views(size)]
    if None not in candidates:
        jaxpr, consts = versions.opened(staged.unrolled(size))
        with suppress(_Unproven):
            if _Proof(size).through(jaxpr, [None] * len(jaxpr.invars), consts) == [ExampleAxis(0)]:
                return candidates
    return [None] * len(candidates)


class _Proof:
    def __init__(self, n_examples: int) -> None:
        self._n_examples = n_examples

    def through(
        self, jaxpr: Any, inputs: Sequence[ExampleAxis | None], consts: Sequence[Any] = ()
    ) -> list[ExampleAxis | None]:
        """Follow the examples through a jaxpr. `None` stands for a value that no gate can change."""
        labels: dict[Var, ExampleAxis | None] = dict(zip(jaxpr.invars, inputs))
        indices = _Indices(jaxpr, dict(zip(jaxpr.constvars, consts)))

        def read(atoms: Sequence[Any]) -> list[ExampleAxis | None]:
            return [None if isinstance(atom, Literal) else labels.get(atom) for atom in atoms]

        for eqn in jaxpr.eqns:
            operands = read(eqn.invars)
            if is_cut(eqn):
                if operands[0] not in (None, ExampleAxis(0)) or any(operands[1:]):
                    raise _Unproven
                labels[eqn.outvars[0]] = ExampleAxis(0)
            elif is_wire(eqn):
                labels[eqn.outvars[0]] = operands[0]
            elif any(operands) and eqn.primitive.name in versions.CUSTOM_RULES | versions.CALLS:
                body, body_consts = versions.opened(next(versions.bodies(eqn)))
                labels.update(zip(eqn.outvars, self.through(body, operands, body_consts)))
            elif any(operands) and eqn.outvars:
                labels.update(dict.fromkeys(eqn.outvars, self._of_results(eqn, operands, indices)))
        return read(jaxpr.outvars)

    def _of_results(self, eqn: JaxprEqn, operands: list[ExampleAxis | None], indices: "_Indices") -> ExampleAxis:
        """Say where an equation's results have their examples, or raise `_Unproven` if it may mix them."""
        name, first = eqn.primitive.name, operands[0]
        if first is not None and not any(operands[1:]):
            if name in COPIES or (name in _COLLECTIVES and len(operands) == 1):
                return first
            if name == "reshape" and eqn.params["dimensions"] is None:
                reshaped = first.reshaped(shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), self._n_examples)
                if reshaped is None:
                    raise _Unproven
                return reshaped
            if name == "gather":
                return _gathered(eqn, first, indices)
            if name == "conv_general_dilated" and eqn.params["batch_group_count"] == 1:
                axes = eqn.params["dimension_numbers"]
                if first.axis == axes.lhs_spec[0]:
                    return first._replace(axis=axes.out_spec[0])

        labelled = {number: label for number, label in enumerate(operands) if label is not None}
        strides = {label.stride for label in labelled.values()}
        for axis in range(len(shape_of(eqn.outvars[0]))):
            alignment = aligned_axes(eqn, axis)
            if alignment and len(strides) == 1 and all(alignment[i] == label.axis for i, label in labelled.items()):
                return ExampleAxis(axis, strides.pop())
        raise _Unproven


def _gathered(eqn: JaxprEqn, label: ExampleAxis, indices: "_Indices") -> ExampleAxis:
    """A gather keeps examples apart if it takes their axis whole, is batched over it, or counts along it."""
    axes, shape = eqn.params["dimension_numbers"], shape_of(eqn.invars[0])
    point_axes = [axis for axis in range(len(shape_of(eqn.outvars[0]))) if axis not in axes.offset_dims]
    if label.axis in axes.operand_batching_dims:
        point_axis = axes.start_indices_batching_dims[axes.operand_batching_dims.index(label.axis)]
        return label._replace(axis=point_axes[point_axis])

    dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    if label.axis not in dropped and eqn.params["slice_sizes"][label.axis] == shape[label.axis]:
        kept = [axis for axis in range(len(shape)) if axis not in dropped]
        return label._replace(axis=axes.offset_dims[kept.index(label.axis)])

    if label.axis in axes.collapsed_slice_dims and label.axis in axes.start_index_map:
        column = indices.column(eqn.invars[1], axes.start_index_map.index(label.axis))
        for point_axis, counting in enumerate(np.indices(np.shape(column))):
            if np.shape(column)[point_axis] == shape[label.axis] and np.array_equal(column, counting):
                return label._replace(axis=point_axes[point_axis])
    raise _Unproven


def counted_axes(gather: JaxprEqn, jaxpr: Any, consts: Sequence[Any]) -> list[int]:
    """List the axes of a gather's operand that its indices count along, as in `x[arange(n), answers]` the first."""
    indices, found = _Indices(jaxpr, dict(zip(jaxpr.constvars, consts))), []
    for number, axis in enumerate(gather.params["dimension_numbers"].start_index_map):
        with suppress(_Unproven):
            column = indices.column(gather.invars[1], number)
            if np.array_equal(column.ravel(), np.arange(shape_of(gather.invars[0])[axis])):
                found.append(axis)
    return found


class _Indices:
    """The values of a gather's indices that depend on no argument, such as the rows in `x[arange(n), answers]`."""

    def __init__(self, jaxpr: Any, consts: Mapping[Var, Any]) -> None:
        self._makers = {eqn.outvars[0]: eqn for eqn in jaxpr.eqns if len(eqn.outvars) == 1}
        self._consts = consts

    def column(self, atom: Any, number: int) -> np.ndarray:
        """Return `atom[..., number]`, even if the other columns are not known."""
        maker = None if isinstance(atom, Literal) else self._makers.get(atom)
        if (column := joined_column(maker, number)) is not None:
            return self._value(column)[..., 0]
        return self._value(atom)[..., number]

    def _value(self, atom: Any) -> np.ndarray:
        if isinstance(atom, Literal):
            return np.asarray(atom.val)
        if atom in self._consts and not is_traced(self._consts[atom]):
            return np.asarray(self._consts[atom])
        if atom not in self._makers:
            raise _Unproven
        eqn, shape = self._makers[atom], shape_of(atom)
        name, operands = eqn.primitive.name, [self._value(each) for each in eqn.invars]
        if name == "iota":
            return np.indices(shape)[eqn.params["dimension"]]
        if name == "broadcast_in_dim":
            new_axes = [axis for axis in range(len(shape)) if axis not in eqn.params["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(operands[0], tuple(new_axes)), shape)
        if name in ("convert_element_type", "copy", "device_put", "pvary", "reshape", "squeeze"):
            return operands[0].reshape(shape)
        # JAX wraps negative indices around with these three.
        if name == "lt":
            return operands[0] < operands[1]
        if name == "add":
            return operands[0] + operands[1]
        if name == "select_n":
            return np.choose(operands[0].astype(int), operands[1:])
        raise _Unproven
