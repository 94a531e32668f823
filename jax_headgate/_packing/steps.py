"""The functions that stages run on packed tokens. One of each serves every layer."""

import jax
import jax.numpy as jnp

from .._networks.attention.layer import Attention, KeysValues
from .._networks.layers import After, Embedding, Norm, add_bias
from .._pytrees import Array
from .._references import look_up
from .blocks import Blocks


def embed(embedding: Embedding, tokens: tuple[jax.Array, jax.Array], depth: jax.Array) -> tuple[jax.Array]:
    ids, segments = tokens
    return (embedding(ids, depth, segments),)


def attend_and_keep(
    attention: Attention,
    x: jax.Array,
    depth: jax.Array,
    blocks: Blocks,
    earlier: KeysValues | None,
    asked: jax.Array | None = None,
) -> tuple[jax.Array, KeysValues | None]:
    """Head outputs `(node, head, dim)`, of the nodes `asked` or of all; and this pass's keys and values."""
    normed = attention.normed(x)
    own = None if blocks.own is None else attention.keys_values(normed, depth)
    q = attention.queries(normed, depth) if asked is None else attention.queries(normed[asked], depth[asked])

    parts = []
    for gathered, pair in ((blocks.earlier, earlier), (blocks.own, own)):
        if gathered is not None and pair is not None:
            parts.append((_take(pair[0], gathered.rows), _take(pair[1], gathered.rows), gathered.keys))
    k, v, keys = jax.tree.map(lambda *same: jnp.concatenate(same, axis=1), *parts)
    mixed = attention.mix(_take(q, blocks.rows), k, v, blocks.queries, keys, blocks.tiling)
    return _take(jax.lax.collapse(mixed, 0, 2), blocks.back), own


def attend(
    attention: Attention,
    x: jax.Array,
    depth: jax.Array,
    blocks: Blocks,
    earlier: KeysValues | None,
    asked: jax.Array | None,
) -> tuple[jax.Array]:
    return attend_and_keep(attention, x, depth, blocks, earlier, asked)[:1]


def keys_values(attention: Attention, context: jax.Array) -> tuple[KeysValues]:
    return (attention.keys_values(context, None),)


def feed(after: After, bias: jax.Array | None, x: jax.Array, projected: jax.Array) -> tuple[jax.Array]:
    return (after(x, add_bias(projected, bias)),)


def apply(norm: Norm, x: jax.Array) -> tuple[jax.Array]:
    return (norm(x),)


def _take(array: jax.Array, rows: Array) -> jax.Array:
    return look_up(array, rows)[0]
