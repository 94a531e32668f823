"""Run the prompts, and keep each block's keys and values, or a delta net's state.

Prompts are padded at the start, so that all rows write their next token to the same place. The pass goes one block
at a time, in programs that all blocks share. A stream is `(set, prompt, time, width)`, and has only one set until
the first block in which the sets of gates differ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange

from .._chains.programs import compiled
from .._networks.attention.delta_net import DeltaState
from .._networks.block import Block
from .._networks.carried import Carried, LayerInputs, first_carried
from .._networks.layers import Embedding
from .._networks.network import Network, Tower
from .._networks.padded import Encoded, Padded, PaddedTokens, apply_norm, embed
from .._networks.walk import AttentionInputs, walk
from .._support.pytrees import Array, node, static
from .gating import BlockGates


class LayerCache(NamedTuple):
    """One block's keys and values. Each is `(set * prompt, head, place, dim)`, so that a head's keys lie together."""

    k: jax.Array
    v: jax.Array


Cache = LayerCache | DeltaState


@node
class Prefilled:
    """What running the prompts leaves for the loop that writes new tokens."""

    x: jax.Array
    """The last stream at the last token, as `(set, prompt, width)`."""
    caches: tuple[Cache, ...]
    """A cache for each block of the decoder. Those of cross-attention hold the encoder's tokens."""
    room: int = static()
    """How many more tokens the caches can hold."""


def prefill(
    network: Network, gates: Sequence[BlockGates], n_sets: int, prompt: Padded, start: Padded | None, room: int
) -> Prefilled:
    """Run the prompts under each set of gates, into caches that have `room` for so many more tokens.

    If the network has an encoder, that reads `prompt`, and the decoder reads `start`.
    """
    encoded = None
    if network.encoder is not None and start is not None:
        x, _ = _through(network.encoder, gates, prompt, None, _PrefillBlock(n_sets=None, room=0))
        encoded = Encoded(compiled(apply_norm)(network.encoder.norm, x), prompt.mask)
        gates, prompt = gates[len(network.encoder.blocks) :], start
    x, caches = _through(network.tower, gates, prompt, encoded, _PrefillBlock(n_sets, room))
    return Prefilled(compiled(_LastToken(n_sets))(x), caches, room)


@dataclass(frozen=True)
class _PrefillBlock:
    """Run one block on a stream, and return the next stream, what is carried beside it, and the block's cache."""

    n_sets: int | None
    """The number of sets in the cache. It is `None` for an encoder, which keeps no cache."""
    room: int

    def __call__(
        self, block: Block, x: jax.Array, carried: Carried, tokens: PaddedTokens, gates: BlockGates
    ) -> tuple[jax.Array, Carried, Cache | None]:
        def for_one_set(by_set: tuple) -> tuple[jax.Array, Carried, Cache]:
            stream, own_carried, encoded_stream, own_gates = by_set
            encoded = tokens.encoded and tokens.encoded._replace(stream=encoded_stream)
            tap = replace(gates, gates=own_gates).with_gates(lambda one: one[None]).tap
            values = walk(block, stream, replace(tokens, encoded=encoded), gates.selection, tap, own_carried)
            if isinstance(values.inputs, AttentionInputs):
                return values.stream, values.carried, LayerCache(values.inputs.k, values.inputs.v)
            return values.stream, values.carried, values.inputs

        # An array with one set is not mapped, so all that comes before the first difference is computed only once.
        by_set = x, carried, tokens.encoded and tokens.encoded.stream, gates.gates
        count = max(map(len, jax.tree.leaves(by_set)))
        axes = jax.tree.map(lambda array: 0 if len(array) > 1 else None, by_set)
        arguments = jax.tree.map(lambda array: array if len(array) > 1 else array[0], by_set)
        x, carried, kept = jax.vmap(for_one_set, in_axes=(axes,), axis_size=count)(arguments)
        if self.n_sets is None:
            return x, carried, None

        def cached(array: jax.Array) -> jax.Array:
            array = jnp.broadcast_to(array, (self.n_sets, *array.shape[1:]))
            if not block.attends:
                return jax.lax.collapse(array, 0, 2)
            array = rearrange(array, "set prompt place head dim -> (set prompt) head place dim")
            return jnp.pad(array, ((0, 0), (0, 0), (0, 0 if block.cross else self.room), (0, 0)))

        return x, carried, jax.tree.map(cached, kept)


def _through(
    tower: Tower, gates: Sequence[BlockGates], batch: Padded, encoded: Encoded | None, step: _PrefillBlock
) -> tuple[jax.Array, tuple[Cache, ...]]:
    """Run a tower, and return its last stream and its caches."""
    x, carried = compiled(_embed)(tower.embedding, tower.layer_inputs, batch)
    caches = []
    for block, own in zip(tower.blocks, gates):
        if len(x) == 1:
            own = own.with_gates(_one_set_if_equal)
        tokens = PaddedTokens(batch.mask, encoded if block.cross else None, tower.causal)
        x, carried, cache = compiled(step)(block.without_name(), x, carried, tokens, own)
        caches.append(cache)
    return x, tuple(caches)


def _one_set_if_equal(gates: Array) -> Array:
    return gates[:1] if (gates == gates[0]).all() else gates


@dataclass(frozen=True)
class _LastToken:
    n_sets: int

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x[:, :, -1], (self.n_sets, x.shape[1], x.shape[3]))


def _embed(embedding: Embedding, layer_inputs: LayerInputs | None, batch: Padded) -> tuple[jax.Array, Carried]:
    x = embed(embedding, batch)
    return jax.tree.map(lambda array: array[None], (x, first_carried(layer_inputs, batch.tokens, x)))
