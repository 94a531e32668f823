"""Batches for the analyses that run a network one block at a time, outside the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from .._chains.programs import compiled
from .._networks.arrays import ArrayEmbedding, array_embedding
from .._networks.layers import Embedding
from .._networks.network import Network
from .._networks.padded import Padded
from .._support.pytrees import node
from .source import MediaSource

# A block's values take at most about this many floats for each number of its stream, beside its attention's scores.
_FLOATS_PER_NUMBER = 24
_MOST_TOKENS = 2048


def array_batches(source: MediaSource, examples: Sequence[int], memory: int) -> Iterator[tuple[list[int], Padded]]:
    """Yield the examples a few at a time, each time with their batch. The model must have no decoder.

    The last batch repeats its examples until it is as large as the others, so that all share one compiled program.
    """
    study, embedding, block = source.study, array_embedding(source.network), source.network.blocks[0]
    assert embedding is not None and source.network.encoder is None
    n_tokens = len(source.positions)
    bytes_each = 4 * n_tokens * (_FLOATS_PER_NUMBER * block.width + 3 * len(block.layer.heads) * n_tokens)
    size = max(1, min(len(examples), _MOST_TOKENS // n_tokens, memory // bytes_each))
    for start in range(0, len(examples), size):
        chosen = list(examples[start : start + size])
        floats = compiled(study.medium.as_floats)(np.array(study.inputs[np.resize(chosen, size)]))
        yield chosen, jax.device_get(embedding.batch(floats))


@node
class _FirstTokenLast:
    embedding: Embedding | ArrayEmbedding

    def __call__(self, arrays: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        return jnp.roll(self.embedding(arrays, positions, segments), -1, axis=1)


def with_class_token_last(network: Network) -> Network:
    """Return a vision transformer that computes the same, but whose answer is read where a decoder's is.

    Its tokens carry their positions from the embedding on, and all attend to all, so their order changes nothing.
    """
    return replace(network, tower=replace(network.tower, embedding=_FirstTokenLast(network.tower.embedding)))  # type: ignore[arg-type]
