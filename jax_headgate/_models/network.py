"""A whole model as a pytree, and its plain forward pass over padded batches."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from .._layout import Layer, Layout
from .._stages import project
from .attention import Attention
from .layers import Embedding, Readout, add_bias, node, static

Task = Literal["causal", "masked", "classifier", "seq2seq"]


@node
class Block:
    """One attention layer and all that follows it before the next."""

    layer: Layer = static()
    attention: Attention
    projection: Any
    """`(head, dim, width)`."""
    bias: Any
    after: Any
    """`after(stream, projected attention)` is the next residual stream."""
    cross: bool = static(default=False)
    """Keys and values come from the encoder."""


@node
class Tower:
    embedding: Embedding
    blocks: tuple[Block, ...]
    causal: bool = static()
    norm: Any = None
    """An encoder's last step, where a decoder follows."""

    def __call__(self, tokens: jax.Array, mask: jax.Array, segments: jax.Array, context: Any = None) -> jax.Array:
        """`(batch, time, width)`. `context` is the encoder's output and its mask."""
        positions = jnp.maximum(jnp.cumsum(mask.astype(jnp.int32), axis=1) - 1, 0)
        distance = positions[:, :, None] - positions[:, None, :]
        visible = mask[:, None, :] & ((distance >= 0) | (not self.causal))
        x = self.embedding(tokens, positions, segments)
        for block in self.blocks:
            attention = block.attention
            normed = attention.normed(x)
            k, v = attention.keys_values(context[0] if block.cross else normed, positions)
            seen = context[1][:, None, :] if block.cross else visible
            heads = attention.mix(attention.queries(normed, positions), k, v, seen, distance)
            x = block.after(x, add_bias(project(heads, block.projection), block.bias))
        return x if self.norm is None else self.norm(x)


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
    def layout(self) -> Layout:
        return Layout(tuple(block.layer for block in self.blocks))

    def __call__(self, tokens: jax.Array, mask: jax.Array, segments: jax.Array, decoder_tokens: Any) -> jax.Array:
        if self.encoder is None:
            x = self.tower(tokens, mask, segments)
        else:
            context = self.encoder(tokens, mask, segments), mask
            x = self.tower(decoder_tokens, jnp.ones(decoder_tokens.shape, bool), segments, context)
        if self.task == "classifier":
            x = jnp.take_along_axis(x, mask.argmax(axis=1)[:, None, None], axis=1)[:, 0]
        return self.readout(x)
