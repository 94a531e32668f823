"""Look inside a network's plain pass over a padded batch: where heads attend, and what each part adds to a logit.

The pass runs one block at a time, in programs that all blocks share, so only one block's values are ever in memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from .._chains.programs import compiled
from .._support.pytrees import Array, PyTree
from .attention.scoring import Scoring
from .block import Block
from .carried import NOTHING_CARRIED, Carried, first_carried
from .layers import LayerNorm, Readout, RMSNorm, add_bias, rows_of
from .network import Network
from .padded import Encoded, Padded, PaddedTokens, apply_norm, embed
from .walk import AttentionInputs, BlockValues, walk

_Reader = Callable[[Block, BlockValues, PyTree], PyTree]
"""A hashable function that takes what is wanted from a block's values. Its last argument belongs to the tower."""


@dataclass(frozen=True)
class _ReadBlock:
    """Run one block, and return the next stream, what is carried beside it, and what `read` takes from its values."""

    read: _Reader

    def __call__(
        self, block: Block, x: jax.Array, carried: Carried, tokens: PaddedTokens, extra: PyTree
    ) -> tuple[jax.Array, Carried, PyTree]:
        values = walk(block, x, tokens, carried=carried)
        return values.stream, values.carried, self.read(block, values, extra)


def _read_each_block(
    network: Network, prompt: Padded, decoder: Padded | None, read: _Reader, extras: Sequence[PyTree] = (None, None)
) -> Iterator[tuple[Block, Padded, PyTree]]:
    """Yield each block in turn, with the batch that it runs on and the result of `read`.

    `extras` has the last argument of `read` for each tower: first for the prompt's, and then for any decoder's.
    """
    towers = [(network.tower, prompt)]
    if network.encoder is not None and decoder is not None:
        towers = [(network.encoder, prompt), (network.tower, decoder)]
    encoded = None
    for (tower, batch), extra in zip(towers, extras):
        x, tokens = compiled(embed)(tower.embedding, batch), PaddedTokens(batch.mask, encoded, tower.causal)
        carried = NOTHING_CARRIED
        if tower.layer_inputs is not None:
            carried = compiled(first_carried)(tower.layer_inputs, batch.tokens, x)
        for block in tower.blocks:
            x, carried, found = compiled(_ReadBlock(read))(block.without_name(), x, carried, tokens, extra)
            yield block, batch, found
        if tower.norm is not None:
            encoded = Encoded(compiled(apply_norm)(tower.norm, x), batch.mask)


def patterns(
    network: Network, prompt: Padded, decoder: Padded | None, wanted: Mapping[int, Sequence[int]]
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the row, the number and the `(batch, query, key)` pattern of each head. `wanted` has the numbers by row."""
    blocks = _read_each_block(network, prompt, decoder, _read_inputs)
    for row, (block, batch, inputs) in zip(range(max(wanted) + 1), blocks):
        for head in wanted.get(row, ()):
            index = np.int32(block.layer.heads.index(head))
            yield row, head, np.asarray(compiled(_pattern)(block.softmax_attention.scoring, inputs, batch.mask, index))


def _read_inputs(block: Block, values: BlockValues, _: None) -> AttentionInputs | None:
    if not isinstance(values.inputs, AttentionInputs):
        return None
    return values.inputs._replace(k=block.softmax_attention.for_each_query(values.inputs.k))


def _pattern(scoring: Scoring, inputs: AttentionInputs, mask: jax.Array, head: jax.Array) -> jax.Array:
    """The pattern of one head. A query that is padding attends to nothing."""
    if scoring.relative is not None:
        table = scoring.relative.table
        own_column = replace(table, array=jnp.asarray(table.array)[:, head, None])
        scoring = replace(scoring, relative=replace(scoring.relative, table=own_column))
    if scoring.sinks is not None:
        scoring = replace(scoring, sinks=jnp.asarray(scoring.sinks)[head, None])
    weights = scoring.weights(inputs.q[:, :, head, None, None], inputs.k[:, :, head, None], inputs.queries, inputs.keys)
    return jnp.where(mask[:, :, None], weights[:, 0, 0], 0)


def strongest_keys(
    network: Network, prompt: Padded, decoder: Padded | None, queries: Sequence[np.ndarray], count: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each block that attends, yield its row, its `count` largest weights, and the places of their keys.

    Both arrays are `(batch, head, query, count)`. `queries` has the `(batch, query)` places to look from, for the
    prompt and then for any decoder.
    """
    for row, (_, _, found) in enumerate(_read_each_block(network, prompt, decoder, _ReadStrongest(count), queries)):
        if found is not None:
            yield row, np.asarray(found[0]), np.asarray(found[1])


@dataclass(frozen=True)
class _ReadStrongest:
    count: int

    def __call__(self, block: Block, values: BlockValues, places: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        if not isinstance(values.inputs, AttentionInputs):
            return None
        inputs, rows = values.inputs, jnp.arange(len(places))[:, None]
        q, queries = jax.tree.map(lambda array: array[rows, places], (inputs.q, inputs.queries))
        pattern = block.softmax_attention.pattern(q, inputs.k, queries, inputs.keys).swapaxes(1, 2)
        weights, keys = jax.lax.top_k(pattern, min(self.count, pattern.shape[-1]))
        return weights, keys


class DirectShares(NamedTuple):
    """What each sender adds to the difference between two logits, at the last token of each row."""

    embedding: np.ndarray
    heads: list[np.ndarray]
    """A `(head, batch)` array for each layer."""
    mlps: list[np.ndarray]
    biases: np.ndarray
    total: np.ndarray
    """The difference itself, as the model computes it."""


class _AtLastToken(NamedTuple):
    """Some of a block's values, at the last token of each row."""

    stream: jax.Array
    heads: jax.Array
    attention_output: jax.Array
    mlp_output: jax.Array


def direct_shares(network: Network, batch: Padded, outputs: Array) -> DirectShares:
    """Divide a difference of two logits among the embedding, the heads, the MLPs and the biases.

    `outputs` is `(batch, 2)`: the id of the logit that is added, and that of the one that is subtracted.
    """
    layers = [(block, found) for block, _, found in _read_each_block(network, batch, None, _read_last_token)]
    embedded = compiled(embed)(network.tower.embedding, batch)
    _, of_last_block = layers[-1]
    last_stream = of_last_block.stream
    direction, of_embedding, of_biases, total = compiled(_read_back)(network.readout, last_stream, embedded, outputs)

    by_layer = [compiled(_layer_shares)(block.without_name(), found, direction) for block, found in layers]
    heads, mlps, biases = (list(map(np.asarray, column)) for column in zip(*by_layer))
    return DirectShares(np.asarray(of_embedding), heads, mlps, np.asarray(of_biases) + sum(biases), np.asarray(total))


def _read_last_token(block: Block, values: BlockValues, _: None) -> _AtLastToken:
    mlp_output = jnp.zeros_like(values.stream) if values.mlp_output is None else values.mlp_output
    return _AtLastToken(values.stream[:, -1], values.heads[:, -1], values.attention_output[:, -1], mlp_output[:, -1])


def _read_back(readout: Readout, x: jax.Array, embedded: jax.Array, outputs: jax.Array) -> tuple[jax.Array, ...]:
    """Find the direction in the last stream `x` that the difference of logits reads.

    Returns that direction, the share of the embedding, the share of the readout's biases, and the difference itself.
    """

    def difference(pair: jax.Array) -> jax.Array:
        return pair[:, 0] - pair[:, 1]

    norm = cast(LayerNorm | RMSNorm, readout.before[0])
    after_norm = difference(rows_of(readout.weight, outputs)) * readout.scale
    direction = norm.frozen_direction(after_norm, x)
    # A norm turns zeros into its own bias.
    biases = (after_norm * norm(jnp.zeros_like(x))).sum(-1)
    if readout.bias is not None:
        biases += difference(rows_of(readout.bias, outputs))
    total = difference(readout.pick(x, jnp.arange(len(x))[:, None], outputs))
    return direction, (embedded[:, -1] * direction).sum(-1), biases, total


def _layer_shares(block: Block, values: _AtLastToken, direction: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the shares of each head, of the MLP, and of the projection's bias."""
    norm = block.after.attention_norm
    projected = direction if norm is None else norm.frozen_direction(direction, values.attention_output)
    in_heads = jnp.einsum("hdw,bw->bhd", block.projection.array.astype(jnp.float32), projected, precision="highest")
    of_heads = (in_heads * values.heads.astype(jnp.float32)).sum(-1).T
    of_bias = (add_bias(jnp.zeros_like(projected), block.bias) * projected).sum(-1)
    return of_heads, (values.mlp_output * direction).sum(-1), of_bias
