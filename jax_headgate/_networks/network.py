"""A whole model as a pytree, and its plain forward pass over padded batches."""

from typing import Literal

import jax
import jax.numpy as jnp

from .._calls import project
from .._layout import Layer, Layout
from .._precision import Matrix, Precision
from .._pytrees import node, static
from .._transform import mark_layer
from .attention.layer import Attention
from .attention.scoring import Keys, Queries
from .attention.tiling import Tiling
from .layers import After, Embedding, Norm, Readout, add_bias

Task = Literal["causal", "masked", "classifier", "seq2seq"]


@node
class Block:
    """One attention layer and all that follows it before the next."""

    layer: Layer = static()
    attention: Attention
    projection: Matrix
    """`(head, dim, width)`."""
    bias: jax.Array | None
    after: After
    cross: bool = static(default=False)
    """Keys and values come from the encoder."""


@node
class Tower:
    embedding: Embedding
    blocks: tuple[Block, ...]
    causal: bool = static()
    norm: Norm | None = None
    """An encoder's last step, where a decoder follows."""

    def __call__(
        self,
        tokens: jax.Array,
        mask: jax.Array,
        segments: jax.Array,
        context: tuple[jax.Array, jax.Array] | None = None,
    ) -> jax.Array:
        """`(batch, time, width)`. `context` is the encoder's output and its mask."""
        positions = _positions(mask)
        x = self.embedding(tokens, positions, segments)
        for block in self.blocks:
            attention = block.attention
            normed = attention.normed(x)
            read, real = context if context and block.cross else (normed, mask)
            k, v = attention.keys_values(read, positions)
            causal = self.causal and not block.cross
            heads = _mix_rows(attention, attention.queries(normed, positions), k, v, positions, real, causal)
            # Products in terms and attention in tiles are beyond what the transform finds by itself, and so are
            # the names of stacks and the numbers of heads that pruning has left.
            heads = mark_layer(heads, block.layer)
            x = block.after(x, add_bias(project(heads, block.projection)[0], block.bias))
        return x if self.norm is None else self.norm(x)


def _positions(mask: jax.Array) -> jax.Array:
    """Each token's index among the real ones of its row."""
    return jnp.maximum(jnp.cumsum(mask.astype(jnp.int32), axis=1) - 1, 0)


def _mix_rows(
    attention: Attention, q: jax.Array, k: jax.Array, v: jax.Array, depth: jax.Array, real: jax.Array, causal: bool
) -> jax.Array:
    """Attention within each row of a padded batch, from queries at `depth` to the keys that are `real`."""
    # Each row has marks of its own, so that rows can also be laid end to end.
    span = max(q.shape[1], k.shape[1])
    first = 1 + span * jnp.arange(len(q), dtype=jnp.int32)[:, None]
    key_depth = _positions(real)
    low = first + key_depth if causal else first
    keys = Keys(low=jnp.where(real, low, 0), high=jnp.where(real, first + span, 0), depth=key_depth)
    queries = Queries(mark=first + depth, depth=depth)
    tiling = Tiling.plain(jax.default_backend())
    if span <= tiling.longest_whole:
        return attention.mix(q, k, v, queries, keys, None)
    shape = q.shape
    q, k, v, queries, keys = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[None], (q, k, v, queries, keys))
    return attention.mix(q, k, v, queries, keys, tiling).reshape(shape)


@node
class Network:
    task: Task = static()
    tower: Tower
    readout: Readout
    context: int = static()
    """The most tokens in a sequence."""
    encoder: Tower | None = None
    labels: tuple[str, ...] = static(default=())
    start_token: int | None = static(default=None)
    """The beginning-of-sequence token, or the decoder's first input."""
    end_token: int | None = static(default=None)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.encoder.blocks if self.encoder else ()) + self.tower.blocks

    @property
    def precision(self) -> Precision:
        return self.readout.weight.precision

    @property
    def layout(self) -> Layout:
        return Layout(tuple(block.layer for block in self.blocks))

    def __call__(
        self, tokens: jax.Array, mask: jax.Array, segments: jax.Array, decoder_tokens: jax.Array | None
    ) -> jax.Array:
        if self.encoder is None or decoder_tokens is None:
            x = self.tower(tokens, mask, segments)
        else:
            context = self.encoder(tokens, mask, segments), mask
            x = self.tower(decoder_tokens, jnp.ones(decoder_tokens.shape, bool), segments, context)
        if self.task == "classifier":
            x = jnp.take_along_axis(x, mask.argmax(axis=1)[:, None, None], axis=1)[:, 0]
        return self.readout(x)
