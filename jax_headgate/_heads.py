"""Split, gate and merge attention heads."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import ArrayLike

Values = ArrayLike | Sequence[Any]


def split_heads(x: Values, n_heads: int) -> jax.Array:
    """Turn `(batch, time, width)` into `(batch, head, time, width / n_heads)`.

    >>> split_heads([[[0, 1, 2, 3], [4, 5, 6, 7]]], 2)[0, 1].tolist()
    [[2, 3], [6, 7]]
    """
    x = jnp.asarray(x)
    _check_width(x, n_heads)
    return rearrange(x, "batch time (head dim) -> batch head time dim", head=operator.index(n_heads))


def merge_heads(heads: Values) -> jax.Array:
    """Turn `(batch, head, time, dim)` into `(batch, time, head * dim)`.

    >>> merge_heads([[[[0, 1]], [[2, 3]]]]).tolist()
    [[[0, 1, 2, 3]]]
    """
    heads = jnp.asarray(heads)
    if heads.ndim != 4:
        raise ValueError(f"heads must have 4 axes (batch, head, time, dim), but its shape is {heads.shape}")
    return rearrange(heads, "batch head time dim -> batch time (head dim)")


def gate_heads(x: Values, n_heads: int, gates: Values) -> tuple[jax.Array, jax.Array]:
    """Multiply each attention head by its gate.

    >>> heads, merged = gate_heads([[[0, 1, 2, 3], [4, 5, 6, 7]]], 2, [1.0, 0.0])
    >>> merged.tolist()
    [[[0.0, 1.0, 0.0, 0.0], [4.0, 5.0, 0.0, 0.0]]]

    Args:
        x: `(batch, time, width)`, the attention output *before* its final projection.
        n_heads: a Python integer that divides `width`.
        gates: `(n_heads,)`, any floats.

    Returns:
        `heads`, `(batch, n_heads, time, width / n_heads)`, not gated, and `merged`,
        `(batch, time, width)`, gated. Both keep a float dtype; integers become the default float.
    """
    x, gates = _checked(x, n_heads, gates, rank=1)
    return _gate(x, gates)


def gate_heads_batched(x: Values, n_heads: int, gates: Values) -> tuple[jax.Array, jax.Array]:
    """`gate_heads` for `(configs, n_heads)` gates: `heads` once, `merged` as `(configs, batch, time, width)`.

    >>> gate_heads_batched([[[1, 2]]], 2, gate_sets(2))[1].tolist()
    [[[[0.0, 2.0]]], [[[1.0, 0.0]]]]
    """
    x, gates = _checked(x, n_heads, gates, rank=2)
    return _gate_each(x, gates)


def gate_sets(n_heads: int, kind: Literal["leave_one_out", "keep_one"] = "leave_one_out") -> jax.Array:
    """`(n_heads, n_heads)` gates whose row `h` drops only head `h`, or keeps only head `h`.

    >>> gate_sets(2, "keep_one").tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    _check_count(n_heads)
    if kind not in ("leave_one_out", "keep_one"):
        raise ValueError(f"kind must be 'leave_one_out' or 'keep_one', not {kind!r}")
    return jnp.eye(n_heads) if kind == "keep_one" else 1 - jnp.eye(n_heads)


def blend(heads: jax.Array, gates: ArrayLike, reference: ArrayLike | None = None) -> jax.Array:
    """`g*h + (1-g)*r` for `heads` of `(..., head, dim)`; the other two broadcast from the right.

    `gates` has no `dim` axis. The shorter `r + g*(h-r)` would change a third of float32 values at `g = 1`.
    """
    # At least float32, so that a gate such as 0.999 is not rounded to 1 before it acts on bfloat16.
    wide = heads.dtype if heads.dtype.itemsize >= 4 else jnp.float32
    g = jnp.broadcast_to(jnp.asarray(gates).astype(wide)[..., None], heads.shape)
    mixed = g * heads.astype(wide)
    if reference is not None:
        mixed += (1 - g) * jnp.broadcast_to(jnp.asarray(reference).astype(wide), heads.shape)
    return mixed.astype(heads.dtype)


@jax.jit
def _gate(x: jax.Array, gates: jax.Array) -> tuple[jax.Array, jax.Array]:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(float)
    n_heads = len(gates)
    # Gating with time ahead of head leaves `merged` one pass over memory, with no transpose.
    by_head = rearrange(x, "batch time (head dim) -> batch time head dim", head=n_heads)
    merged = rearrange(blend(by_head, gates), "batch time head dim -> batch time (head dim)")
    return split_heads(x, n_heads), merged


_gate_each = jax.jit(jax.vmap(_gate, in_axes=(None, 0), out_axes=(None, 0)))


def _check_count(n_heads: int) -> None:
    if operator.index(n_heads) < 1:
        raise ValueError(f"n_heads must be at least 1, not {n_heads}")


def _check_width(x: jax.Array, n_heads: int) -> None:
    _check_count(n_heads)
    if x.ndim != 3:
        raise ValueError(f"x must have 3 axes (batch, time, width), but it has {x.ndim}: shape {x.shape}")
    if x.shape[-1] % n_heads:
        raise ValueError(f"n_heads={n_heads} does not divide the width of x, {x.shape[-1]}")


def _checked(x: Values, n_heads: int, gates: Values, rank: int) -> tuple[jax.Array, jax.Array]:
    x, gates = jnp.asarray(x), jnp.asarray(gates, dtype=float)
    _check_width(x, n_heads)
    if gates.ndim != rank or gates.shape[-1] != n_heads:
        wanted = f"({n_heads},)" if rank == 1 else f"(configs, {n_heads})"
        raise ValueError(f"gates must have shape {wanted} for {n_heads} heads, not {gates.shape}")
    return x, gates
