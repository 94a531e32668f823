"""Which equations treat the entries along an axis one by one, and how to apply such an equation to fewer of them.

In `y = x @ w`, with `x` of shape `(batch, time, width)`, row `t` of `y` needs only row `t` of `x`, and all of `w`. So
axis 1 of the result is *aligned* with axis 1 of the first operand, and with no axis of the second. That makes it safe
to cut `x` along that axis first, and to get the same cut of `y`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from .. import versions

Shape = tuple[int, ...]
Alignment = list[int | None]
"""For each operand, its axis that is aligned with one axis of the result, or `None` if the operand is needed whole."""

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj convert_element_type copy
    cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max
    min mul name ne neg not or pow real reduce_precision rem round rsqrt select_n sign sin sinh sqrt square
    stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = ("argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum")
_CUMULATIVE = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")


def shape_of(atom: Any) -> Shape:
    return getattr(atom.aval, "shape", ())


def aligned_axes(eqn: JaxprEqn, axis: int) -> Alignment | None:
    """Find the operands' axes that are aligned with one of the results, or `None` if the equation mixes along it."""
    rule = _RULES.get(eqn.primitive.name)
    if rule is None or eqn.effects:
        return None
    return rule(eqn, axis)


def bind_smaller(eqn: JaxprEqn, operands: Sequence[jax.Array], shape: Shape) -> Sequence[jax.Array]:
    """Apply an equation to operands that were cut along aligned axes, so that its first result has `shape`."""
    name, params, full = eqn.primitive.name, dict(eqn.params), shape_of(eqn.outvars[0])
    if name == "broadcast_in_dim":
        params["shape"] = shape
    elif name == "reshape":
        params["new_sizes"] = shape
    elif name == "dynamic_slice":
        params["slice_sizes"] = shape
    elif name == "slice":
        limits = zip(params["limit_indices"], shape, full)
        params["limit_indices"] = tuple(limit if size == whole else size for limit, size, whole in limits)
    return versions.bind(eqn.replace(params=params), operands)


def has_plain_types(eqns: Sequence[JaxprEqn]) -> bool:
    """Say whether every result has a fixed shape and no sharding in its type, which a cut would have to respect."""
    for eqn in eqns:
        for var in eqn.outvars:
            if not isinstance(var.aval, jax.core.ShapedArray):
                return False
            kind = versions.type_of(var)
            if not kind.sharding.mesh.empty or not all(isinstance(size, int) for size in kind.shape):
                return False
    return True


def joined_column(maker: JaxprEqn | None, number: int) -> Any:
    """If an equation joins columns, as JAX does to build a gather's indices, return one of them, and else `None`."""
    if maker is None or maker.primitive.name != "concatenate":
        return None
    is_along_last_axis = maker.params["dimension"] == len(shape_of(maker.outvars[0])) - 1
    if is_along_last_axis and all(shape_of(each)[-1] == 1 for each in maker.invars):
        return maker.invars[number]
    return None


def _elementwise(eqn: JaxprEqn, axis: int) -> Alignment:
    # An operand may be a scalar, or have a size of 1 that is broadcast.
    size = shape_of(eqn.outvars[0])[axis]
    return [axis if shape_of(atom)[axis : axis + 1] == (size,) else None for atom in eqn.invars]


def _broadcast(eqn: JaxprEqn, axis: int) -> Alignment:
    kept, size = eqn.params["broadcast_dimensions"], shape_of(eqn.outvars[0])[axis]
    if axis in kept and shape_of(eqn.invars[0])[kept.index(axis)] == size:
        return [kept.index(axis)]
    return [None]


def _reshape(eqn: JaxprEqn, axis: int) -> Alignment | None:
    """An axis survives a reshape if it has the same size, and the same number of entries before it."""
    if eqn.params["dimensions"] is not None:
        return None
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    for candidate, size in enumerate(before):
        if size == after[axis] and math.prod(before[:candidate]) == math.prod(after[:axis]):
            return [candidate]
    return None


def _dropping(param: str) -> Callable[[JaxprEqn, int], Alignment]:
    """Make the rule of an equation that removes the axes that are listed in one of its parameters."""

    def rule(eqn: JaxprEqn, axis: int) -> Alignment:
        kept = [each for each in range(len(shape_of(eqn.invars[0]))) if each not in eqn.params[param]]
        return [kept[axis]]

    return rule


def _along(param: str) -> Callable[[JaxprEqn, int], Alignment | None]:
    """Make the rule of an equation that mixes only along the axis or axes in one of its parameters."""

    def rule(eqn: JaxprEqn, axis: int) -> Alignment | None:
        mixed = eqn.params[param]
        if axis in (mixed if isinstance(mixed, tuple | list) else (mixed,)):
            return None
        return [axis] * len(eqn.invars)

    return rule


def _stack(eqn: JaxprEqn, axis: int) -> Alignment | None:
    new_axis = eqn.params["axis"]
    if axis == new_axis:
        return None
    return [axis if axis < new_axis else axis - 1] * len(eqn.invars)


def _unstack(eqn: JaxprEqn, axis: int) -> Alignment:
    return [axis if axis < eqn.params["axis"] else axis + 1]


def _slice(eqn: JaxprEqn, axis: int) -> Alignment | None:
    """A slice, static or dynamic, is aligned along the axes that it takes whole. Its other operands are scalars."""
    if shape_of(eqn.invars[0])[axis] != shape_of(eqn.outvars[0])[axis]:
        return None
    return [axis] + [None] * (len(eqn.invars) - 1)


def _pad(eqn: JaxprEqn, axis: int) -> Alignment | None:
    return None if any(eqn.params["padding_config"][axis]) else [axis, None]


def _product(eqn: JaxprEqn, axis: int) -> Alignment:
    """The result of `dot_general` has the batch axes, then the free axes of the left side, then those of the right."""
    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    left_rank, right_rank = (len(shape_of(atom)) for atom in eqn.invars)
    alignments: list[Alignment] = [[left, right] for left, right in zip(left_batch, right_batch)]
    alignments += [[each, None] for each in range(left_rank) if each not in (*left_summed, *left_batch)]
    alignments += [[None, each] for each in range(right_rank) if each not in (*right_summed, *right_batch)]
    return alignments[axis]


_RULES: dict[str, Callable[[JaxprEqn, int], Alignment | None]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _dropping("axes")),
    **dict.fromkeys(_CUMULATIVE, _along("axis")),
    "broadcast_in_dim": _broadcast,
    "concatenate": _along("dimension"),
    "dot_general": _product,
    "dynamic_slice": _slice,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "slice": _slice,
    "split": _along("axis"),
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "transpose": lambda eqn, axis: [eqn.params["permutation"][axis]],
    "unstack": _unstack,
}
