"""Tell a function's examples from its weights, where the user has not said which arrays hold them.

A length proves nothing, since a model may be as wide as there are examples. So the result's axis is followed backwards:

    result (8,)  <-  logits (8, 5, 100)  <-  tokens (40, 8) @ w (8, 100)  <-  x (8, 5, 8)
    axis 0           axis 0                  axis 0, stride 5; none of w      axis 0

Where an equation is not known here, every axis that might count examples is followed. That can only add arrays, which
makes two examples less likely to be taken for one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from .. import versions
from ..narrow.alignment import aligned_axes, shape_of
from .proof import ExampleAxis, counted_axes

# Where one of these does not keep the example axis as it is, it moves examples to other indices.
_MOVING = frozenset({"concatenate", "dynamic_slice", "pad", "reshape", "rev", "slice", "split", "stack"})


class _TrailLost(Exception):
    """Raised at an equation through which the example axis cannot be followed."""


def example_axes_of_inputs(jaxpr: Any, consts: Sequence[Any], n_examples: int) -> dict[int, ExampleAxis] | None:
    """Find the inputs that have an entry for each example.

    Returns:
        Their axes, by their indices among the jaxpr's arguments and then its constants; or `None` if they are unknown.
    """
    inputs = [*jaxpr.invars, *jaxpr.constvars]
    if n_examples == 1:
        return None
    try:
        reached = _followed_back(jaxpr, consts, [{ExampleAxis(0)}], n_examples)
    except _TrailLost:
        return None
    found = {number: min(reached[var]) for number, var in enumerate(inputs) if reached[var]}
    if not found:
        return None
    # A stream's batches may carry arrays that the function ignores, and so may these arguments.
    used = {atom for eqn in jaxpr.eqns for atom in eqn.invars if not isinstance(atom, Literal)}
    unused = [i for i, var in enumerate(jaxpr.invars) if var not in used and shape_of(var)[:1] == (n_examples,)]
    return dict(sorted((found | dict.fromkeys(unused, ExampleAxis(0))).items()))


def _followed_back(
    jaxpr: Any, consts: Sequence[Any], of_results: Sequence[set[ExampleAxis]], count: int
) -> dict[Any, set[ExampleAxis]]:
    """Return the axes of each variable that may count the `count` examples, given those of the results."""
    reached: dict[Any, set[ExampleAxis]] = defaultdict(set)

    def add(atoms: Sequence[Any], axes: Iterable[Iterable[ExampleAxis]]) -> None:
        for atom, own in zip(atoms, axes):
            if not isinstance(atom, Literal):
                reached[atom].update(own)

    add(jaxpr.outvars, of_results)
    for eqn in reversed(jaxpr.eqns):
        of_outputs = [reached[var] for var in eqn.outvars]
        if not any(of_outputs) or not eqn.invars:
            continue
        if eqn.primitive.name in versions.CALLS | versions.CUSTOM_RULES | {versions.REMAT}:
            body, body_consts = versions.opened(next(versions.bodies(eqn)))
            inside = _followed_back(body, body_consts, of_outputs, count)
            if any(inside[var] for var in body.constvars):
                raise _TrailLost  # These examples are closed over by an inner call, out of reach.
            add(eqn.invars, [inside[var] for var in body.invars])
            continue
        counted = partial(counted_axes, eqn, jaxpr, consts)
        for var, axes in zip(eqn.outvars, of_outputs):
            for axis in axes:
                add(eqn.invars, _of_operands(eqn, shape_of(var), axis, count, counted))
    return reached


def _of_operands(
    eqn: JaxprEqn, shape: Sequence[int], examples: ExampleAxis, count: int, counted: Callable[[], list[int]]
) -> list[list[ExampleAxis]]:
    """For each operand, list the axes from which a result of this `shape` may have taken its examples.

    `counted` gives a gather's `counted_axes`.
    """
    name, shapes, size = eqn.primitive.name, list(map(shape_of, eqn.invars)), shape[examples.axis]
    if (alignment := aligned_axes(eqn, examples.axis)) is not None:
        return [[] if axis is None else [examples._replace(axis=axis)] for axis in alignment]
    if name == "reshape" and eqn.params["dimensions"] is None:
        reshaped = examples.reshaped(shape, shapes[0], count)
        if reshaped is not None:
            return [[reshaped]]
    if name == "conv_general_dilated" and examples.axis == (specs := eqn.params["dimension_numbers"]).out_spec[0]:
        return [[examples._replace(axis=specs.lhs_spec[0])], []]
    if name == "gather" and examples.axis in (numbers := eqn.params["dimension_numbers"]).offset_dims:
        # The axes that a gather copies keep their order.
        indexed = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
        copied = [axis for axis in range(len(shapes[0])) if axis not in indexed]
        axis = copied[numbers.offset_dims.index(examples.axis)]
        if shapes[0][axis] == size:
            return [[examples._replace(axis=axis)], []]
    if name in _MOVING:
        raise _TrailLost

    candidates = []
    for own_shape in shapes:
        axes = [axis for axis, length in enumerate(own_shape) if length == size]
        candidates.append([examples.axis] if examples.axis in axes and len(own_shape) == len(shape) else axes)
    if name == "gather" and examples.axis not in (numbers := eqn.params["dimension_numbers"]).offset_dims:
        # The width of an embedding table is copied whole, so it counts no examples.
        chosen_along = numbers.operand_batching_dims or counted() or numbers.start_index_map
        candidates[0] = [axis for axis in chosen_along if shapes[0][axis] == size]
    if not any(candidates):
        raise _TrailLost
    return [[examples._replace(axis=axis) for axis in axes] for axes in candidates]
