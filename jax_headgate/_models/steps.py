"""The functions that stages run on packed tokens. One of each serves every layer."""

from typing import Any

import jax
import jax.numpy as jnp

from .attention import Attention, KeysValues
from .forest import View
from .layers import Embedding, add_bias


def embed(embedding: Embedding, tokens: jax.Array, depth: jax.Array, segments: jax.Array) -> tuple[jax.Array]:
    return (embedding(tokens, depth, segments),)


def attend_and_keep(
    attention: Attention,
    x: jax.Array,
    depth: jax.Array,
    view: View,
    earlier: KeysValues | None,
    asked: Any = None,
) -> tuple[jax.Array, KeysValues | None]:
    """Head outputs `(node, head, dim)`, of the nodes `asked` or of all; and this pass's keys and values."""
    normed = attention.normed(x)
    own = None if view.own is None else attention.keys_values(normed, depth)
    q = attention.queries(normed, depth) if asked is None else attention.queries(normed[asked], depth[asked])
    parts = [
        (_take(pair[0], gathered.rows), _take(pair[1], gathered.rows), gathered.keys)
        for gathered, pair in ((view.earlier, earlier), (view.own, own))
        if gathered is not None and pair is not None
    ]
    k, v, keys = jax.tree.map(lambda *same: jnp.concatenate(same, axis=1), *parts)
    mixed = attention.mix(_take(q, view.rows), k, v, view.queries, keys, view.tiling)
    return _take(jax.lax.collapse(mixed, 0, 2), view.back), own


def attend(*args: Any) -> tuple[jax.Array]:
    return attend_and_keep(*args)[:1]


def keys_values(attention: Attention, context: jax.Array) -> tuple[KeysValues]:
    return (attention.keys_values(context, None),)


def feed(after: Any, bias: Any, x: jax.Array, projected: jax.Array) -> tuple[jax.Array]:
    return (after(x, add_bias(projected, bias)),)


def apply(layer: Any, x: jax.Array) -> tuple[jax.Array]:
    return (layer(x),)


def look_up(table: jax.Array, rows: jax.Array) -> tuple[jax.Array]:
    return (_take(table, rows),)


def accumulate(total: jax.Array, heads: jax.Array, group: jax.Array, count: jax.Array) -> tuple[jax.Array]:
    """Add each token's heads to its group's row of `total`, `count` times."""
    weighted = heads.astype(jnp.float32) * count[:, None, None]
    return (total + weighted.sum(0, keepdims=True) if len(total) == 1 else total.at[group].add(weighted),)


def _take(array: jax.Array, index: Any) -> jax.Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
