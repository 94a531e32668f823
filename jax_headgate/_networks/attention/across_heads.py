"""Queries and keys that are normalised across heads, as in OLMo, when heads read their own copies of the stream."""

from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from ..layers import Linear, NormAcrossHeads
from .layer import Attention


def is_normed_across_heads(attention: Attention, part: str) -> bool:
    return part != "v" and isinstance(attention.query_norm, NormAcrossHeads)


def normed_across_heads(
    attention: Attention, part: str, stream: jax.Array, copies: jax.Array, heads: jax.Array
) -> jax.Array:
    """Let each head project the stream that it reads, and then normalise all their vectors together.

    A shared key counts in the norm once for each query head of its group. Pruned heads count too, as in the plain pass.

    Args:
        attention: a layer for which `is_normed_across_heads` holds.
        part: `"q"` or `"k"`.
        stream: the true `(token, width)` stream.
        copies: the `(head, token, width)` streams that some query heads read in its place.
        heads: the indices of those heads.

    Returns:
        The `(token, head, dim)` vectors that each query head reads, before any rotation.
    """
    linear, across = (attention.query, attention.query_norm) if part == "q" else (attention.key, attention.key_norm)
    norm, dim = cast(NormAcrossHeads, across).norm, attention.head_dim
    of_queries = cast(NormAcrossHeads, attention.query_norm)
    n_heads = of_queries.norm.scale.size // dim
    # For each query head of the unpruned layer, `owners` has the head of this projection that it reads.
    heads_per_owner = of_queries.norm.scale.size // norm.scale.size
    owners = np.arange(n_heads) // heads_per_owner
    numbers = jnp.array(of_queries.kept)[heads]

    linears = jax.tree.map(lambda stack: stack[jnp.asarray(owners)[numbers]], linear.by_head(dim))
    of_copies = jax.vmap(Linear.__call__, out_axes=1)(linears, attention.normed(copies))
    if len(heads) == n_heads:
        vectors = jnp.zeros_like(of_copies)
    else:
        vectors = linear(attention.normed(stream)).reshape(len(stream), -1, dim)[:, owners]

    for_each_query = replace(norm, scale=norm.scale.reshape(-1, dim)[owners].reshape(-1))
    return replace(of_queries, norm=for_each_query)(vectors.at[:, numbers].set(of_copies))
