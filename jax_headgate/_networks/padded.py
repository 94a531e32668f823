"""A padded batch of tokens, and who attends to whom in it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._support.pytrees import Array, node, static
from .attention.delta_net import DeltaInputs, DeltaNet, DeltaState
from .attention.layer import KeysValues
from .attention.scoring import Keys, Queries
from .block import Block
from .layers import Embedding, Norm
from .walk import AttentionInputs


class Padded(NamedTuple):
    """A batch of inputs. Each array is `(batch, time)`, and `mask` is true on real tokens."""

    tokens: Array
    mask: Array
    segments: Array


class Encoded(NamedTuple):
    """The output of an encoder, which cross-attention reads."""

    stream: jax.Array
    mask: Array


@node
class PaddedTokens:
    """The `Tokens` of a pass over a whole padded batch."""

    mask: Array
    encoded: Encoded | None
    causal: bool = static()

    def key_source(self, block: Block, normed: jax.Array) -> jax.Array:
        return self.encoded.stream if block.cross and self.encoded is not None else normed

    def attention_inputs(self, block: Block, q: jax.Array, new: KeysValues | None) -> AttentionInputs:
        assert new is not None
        is_key = self.encoded.mask if block.cross and self.encoded is not None else self.mask
        depth, key_depth = positions_of(self.mask), positions_of(is_key)

        # `scoring.py` explains marks. Each row has a range of its own, so that rows can also be laid end to end.
        span = max(self.mask.shape[1], is_key.shape[1])
        first = 1 + span * jnp.arange(len(self.mask), dtype=jnp.int32)[:, None]
        low = first + key_depth if self.causal and not block.cross else first
        keys = Keys(low=jnp.where(is_key, low, 0), high=jnp.where(is_key, first + span, 0), depth=key_depth)

        attention = block.softmax_attention
        k, v = attention.paired(*new, key_depth)
        return AttentionInputs(attention.rotated(q, depth), k, v, Queries(mark=first + depth, depth=depth), keys)

    def recur(self, net: DeltaNet, inputs: DeltaInputs) -> tuple[jax.Array, DeltaState]:
        # All padding is moved to the start of its row, the only place where it reaches no convolution and no state.
        mask = jnp.asarray(self.mask)
        rows, order = jnp.arange(len(mask))[:, None], jnp.argsort(mask, axis=1, stable=True)
        mixed, state = net.mix(DeltaInputs(*(array[rows, order] for array in inputs.only(mask))))
        return mixed[rows, jnp.argsort(order, axis=1)], state


def positions_of(mask: Array) -> jax.Array:
    """Each token's index among the real tokens of its row."""
    return jnp.maximum(jnp.cumsum(mask.astype(jnp.int32), axis=1) - 1, 0)


def embed(embedding: Embedding, batch: Padded) -> jax.Array:
    """The `(batch, time, width)` stream that enters the first block."""
    tokens, mask, segments = map(jnp.asarray, batch)
    return embedding(tokens, positions_of(mask), segments)


def apply_norm(norm: Norm, x: jax.Array) -> jax.Array:
    """Apply a layer. As a plain function, this can be compiled once for all layers of one kind."""
    return norm(x)
