"""The functions that stages run on packed tokens. One of each serves every layer."""

from typing import Any

import jax
import jax.numpy as jnp

from .._stages import project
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
        (_take(pair[0], keys.rows), _take(pair[1], keys.rows), keys.depth, keys.low, keys.high)
        for keys, pair in ((view.earlier, earlier), (view.own, own))
        if keys is not None and pair is not None
    ]
    k, v, key_depth, low, high = (jnp.concatenate(same, axis=1) for same in zip(*parts))
    mark = view.mark[:, :, None]
    visible = (low[:, None] <= mark) & (mark < high[:, None])
    mixed = attention.mix(_take(q, view.rows), k, v, visible, view.depth[:, :, None] - key_depth[:, None])
    return _take(mixed, (view.back[:, 0], view.back[:, 1])), own


def attend(*args: Any) -> tuple[jax.Array]:
    return attend_and_keep(*args)[:1]


def keys_values(attention: Attention, context: jax.Array) -> tuple[KeysValues]:
    return (attention.keys_values(context, None),)


def project_plainly(heads: jax.Array, projection: jax.Array) -> tuple[jax.Array]:
    return (project(heads, projection),)


def feed(after: Any, bias: Any, x: jax.Array, projected: jax.Array, asked: Any = None) -> tuple[jax.Array]:
    return (after(x if asked is None else x[asked], add_bias(projected, bias)),)


def apply(layer: Any, x: jax.Array) -> tuple[jax.Array]:
    return (layer(x),)


def look_up(table: jax.Array, rows: jax.Array) -> tuple[jax.Array]:
    return (_take(table, rows),)


def _take(array: jax.Array, index: Any) -> jax.Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
