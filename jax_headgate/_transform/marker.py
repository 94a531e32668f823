"""`mark`: name attention heads, or other parts, by hand."""

import operator
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from .._parts import Layer, gateable_parts
from .._parts.layer import DEFAULT_STACK
from .._parts.neuron import NEURON

MARK = "headgate_mark"
UNGATED = "headgate_ungated"
"""The name of the scope that `ungated` traces a function in."""

P = ParamSpec("P")
T = TypeVar("T")


def mark(x: ArrayLike, n_heads: int | None = None, *, stack: str = DEFAULT_STACK, part: str = "head") -> jax.Array:
    """Say that `x` holds the outputs of `n_heads` heads, side by side, or another part to gate.

    >>> hg.gated(lambda x: hg.mark(x, 2))([[1.0, 0.0]], jnp.ones((1, 4))).tolist()
    [[1.0, 1.0, 0.0, 0.0]]
    >>> hg.find_heads(lambda x: x + hg.mark(jnp.tanh(x), part="mlp"), jnp.ones((1, 4))).names
    ['mlp.0']

    Args:
        x: `(..., positions, width)`; for heads, just *before* the output projection. Use the result in its place.
            An array with an axis of heads, such as `(batch, time, heads, dim)`, must be merged first.
        n_heads: a Python integer that divides `width`. An MLP or a residual stream is one unit, and takes none.
            Neurons need none either, since each is one number.
        stack: layers are counted within their stack, so that a head can be named `"cross.3.5"`.
        part: `"head"`, `"mlp"`, `"neuron"`, `"resid"`, `"q"`, `"k"`, `"v"` or `"pattern"`. Each is counted on its
            own.

    Returns:
        `x`, unchanged. The mark shows only to `gated`, `find_heads`, `record_heads` and `Experiment`.
    """
    parts = gateable_parts()
    if not isinstance(part, str) or part not in parts:
        raise ValueError(f"part must be one of {', '.join(parts)}, not {part!r}")
    if parts[part].is_whole and n_heads not in (None, 1):
        raise ValueError(f"{part} is gated as one unit, so it takes no n_heads")
    are_neurons = parts[part] is NEURON
    if not parts[part].is_whole and not are_neurons and n_heads is None:
        raise TypeError("mark needs n_heads, the number of heads that x holds side by side")
    x = jnp.asarray(x)
    if x.ndim < 2 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"mark takes floats of shape (..., positions, width), not {x.dtype} of {x.shape}")
    if are_neurons:
        if n_heads not in (None, x.shape[-1]):
            raise ValueError(f"a neuron is one number, so x holds {x.shape[-1]} and not {n_heads}: leave n_heads out")
        n_heads = x.shape[-1]
    n_heads = operator.index(1 if n_heads is None else n_heads)
    if n_heads < 1 or x.shape[-1] % n_heads:
        raise ValueError(
            f"n_heads={n_heads} does not divide the width of x, {x.shape[-1]}. The heads must lie side by side on the "
            "last axis, as in (examples, positions, heads * dim)."
        )
    if not isinstance(stack, str) or not re.fullmatch(r"[A-Za-z_][\w-]*", stack):
        raise ValueError(f"stack must be a name such as 'encoder', without dots or spaces, not {stack!r}")
    # Neurons come in thousands, so their numbers stay a range.
    heads = range(n_heads) if are_neurons else tuple(range(n_heads))
    # `vmap` may add axes later, so the mark notes how many its caller saw, for the check of its layout.
    return _mark_p.bind(x, heads=heads, dim=x.shape[-1] // n_heads, stack=stack, part=part, rank=x.ndim)


def ungated(fn: Callable[P, T]) -> Callable[P, T]:
    """Keep the calls of a function out of the gating: their attention gets no gates, and no rows in the layout.

    >>> def distance(x):  # from the unchanged model
    ...     model = lambda x: mark(x, 2)
    ...     return jnp.abs(model(x) - ungated(model)(x)).sum(axis=(1, 2))
    >>> hg.sweep(hg.Experiment(distance, jnp.ones((3, 5, 4)))).effect.tolist()
    [[10.0, 10.0]]

    Args:
        fn: any function, such as a teacher or the unchanged copy of a model.

    Returns:
        A function that computes the same.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.named_scope(UNGATED):
            return fn(*args, **kwargs)

    return call


def mark_layer(heads: jax.Array, layer: Layer, neurons: tuple[int, ...] | None = None) -> jax.Array:
    """Mark a pretrained model's `(..., positions, unit, dim)` array. Pruning may have left gaps, or no heads at all.

    If it has narrowed the layer's MLP, `neurons` numbers those that are left, in case they are searched for.
    """
    *tokens, n_units, dim = heads.shape
    merged = heads.reshape(*tokens, n_units * dim)
    # Without a rank, the mark's layout is not checked.
    marked = _mark_p.bind(
        merged, heads=layer.heads, dim=dim, stack=layer.stack, part=layer.part, rank=None, neurons=neurons
    )
    return marked.reshape(heads.shape)


def tag(x: jax.Array) -> jax.Array:
    """Give a value a variable of its own in the jaxpr. The search for attention takes the tag for a copy."""
    return _mark_p.bind(x, heads=(), dim=0, stack="", part="tag")


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return _mark_p.bind(*primals, **params), tangents[0]


def _batch(args: Any, axes: Any, **params: Any) -> tuple[Any, int]:
    # In front, the mapped axis leaves positions and width where the mark says they are.
    return _mark_p.bind(jnp.moveaxis(args[0], axes[0], 0), **params), 0


_mark_p = Primitive(MARK)
_mark_p.def_impl(lambda x, **_: x)
_mark_p.def_abstract_eval(lambda x, **_: x)
ad.primitive_jvps[_mark_p] = _jvp
ad.primitive_transposes[_mark_p] = lambda cotangent, _, **params: [cotangent]
batching.primitive_batchers[_mark_p] = _batch
mlir.register_lowering(_mark_p, lambda context, x, **_: [x])
