"""Rescale the heads and neurons that pruning leaves, so that they make up for the others (Kwon et al. 2022).

The whole network and the pruned one run side by side, half a block at a time. Unit `u` adds `h[u] @ W[u]` to the stream
at each token, so the pruned stream is linear in the scales of one row of units. Least squares finds the scales that
bring it closest to the whole network's stream. They are applied before the next row is fitted, so each row also makes
up for what those before it could not.

The streams and one row's units are kept on the host, for all tokens at once.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from .._chains.gating import project
from .._chains.programs import compiled
from .._parts.neuron import NEURON
from .block import Block
from .layers import MLP, After, Sandwich, add_bias
from .network import Network, Tower
from .padded import Encoded, Padded, PaddedTokens, apply_norm, embed
from .walk import walk

# The scales are pulled towards 1 by this share of the mean weight that the tokens give a unit. Otherwise a unit that
# is seldom active could get a large scale from a few tokens.
_RIDGE = 0.01


class FitBatch(NamedTuple):
    prompt: Padded
    decoder: Padded | None
    is_example: np.ndarray
    """This is false for rows that only fill the batch."""


class _Halfway(NamedTuple):
    """One batch between a block's attention and its MLP. These are the two results of `After.streams`."""

    stream: np.ndarray
    """The stream that the MLP adds to."""
    read: np.ndarray
    """The stream that the MLP reads."""


def fit_gates(
    network: Network, batches: Sequence[FitBatch], masks: Mapping[str, np.ndarray], advance: Callable[[float], object]
) -> dict[str, np.ndarray]:
    """Fit the scales of the units that stay.

    Args:
        network: the whole network.
        batches: the examples to fit on.
        masks: for each row of heads or neurons that may be rescaled, by its name, a mask of the units that stay.
        advance: it is called with 1 after each block.

    Returns:
        The gates of those rows: 0 for a unit that is removed, and its scale for one that stays.
    """
    fit = _Fit(network, batches, masks, advance)
    prompts, nothing = [batch.prompt for batch in batches], [None] * len(batches)
    if network.encoder is None:
        fit.run(network.tower, prompts, nothing, nothing)
        return fit.gates

    def encoded(streams: list[np.ndarray], encoder: Tower = network.encoder) -> list[Encoded]:
        return [Encoded(compiled(apply_norm)(encoder.norm, x), prompt.mask) for x, prompt in zip(streams, prompts)]

    whole, pruned = fit.run(network.encoder, prompts, nothing, nothing)
    fit.run(network.tower, [cast(Padded, batch.decoder) for batch in batches], encoded(whole), encoded(pruned))
    return fit.gates


class _Fit:
    """The two networks' passes, and the gates that have been fitted so far."""

    def __init__(
        self,
        network: Network,
        batches: Sequence[FitBatch],
        masks: Mapping[str, np.ndarray],
        advance: Callable[[float], object],
    ) -> None:
        self._network, self._batches, self._masks, self._advance = network, batches, masks, advance
        self.gates: dict[str, np.ndarray] = {}

    def run(
        self,
        tower: Tower,
        inputs: Sequence[Padded],
        whole_encoded: Sequence[Encoded | None],
        pruned_encoded: Sequence[Encoded | None],
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Fit each block of a tower. Return the last streams of the whole network, and those of the pruned one."""
        whole = pruned = [np.asarray(compiled(embed)(tower.embedding, batch)) for batch in inputs]
        whole_tokens = [PaddedTokens(batch.mask, each, tower.causal) for batch, each in zip(inputs, whole_encoded)]
        pruned_tokens = [PaddedTokens(batch.mask, each, tower.causal) for batch, each in zip(inputs, pruned_encoded)]
        # For each batch, this is a mask of the tokens on which the scales are fitted.
        counted = [np.asarray(batch.mask) & rows.is_example[:, None] for batch, rows in zip(inputs, self._batches)]
        for block in tower.blocks:
            if self._network.task == "classifier" and tower.norm is None and block is tower.blocks[-1]:
                # Only the first token of the last block is read, unless a last step pools the tokens.
                counted = [mask & (mask.cumsum(1) == 1) for mask in counted]
            halfway = self._through_attention(block, whole, pruned, whole_tokens, pruned_tokens, counted)
            whole, pruned = self._through_mlp(block, *halfway, counted)
            self._advance(1)
        return whole, pruned

    def _through_attention(
        self,
        block: Block,
        whole: Sequence[np.ndarray],
        pruned: Sequence[np.ndarray],
        whole_tokens: Sequence[PaddedTokens],
        pruned_tokens: Sequence[PaddedTokens],
        counted: Sequence[np.ndarray],
    ) -> tuple[list[_Halfway], list[_Halfway]]:
        """Fit a block's heads. `whole` and `pruned` have the stream that enters the block, for each batch."""
        unnamed = block.without_name()
        goals, whole_halfway = [], []
        is_normed = block.after.attention_norm is not None or block.after.scales_branches
        for whole_stream, pruned_stream, tokens in zip(whole, pruned, whole_tokens):
            added, *streams = _on_host(_whole_attention, unnamed, whole_stream, tokens)
            goals.append(added if is_normed else added + whole_stream - pruned_stream)
            whole_halfway.append(_Halfway(*streams))

        heads = [np.asarray(compiled(_heads)(unnamed, x, tokens)) for x, tokens in zip(pruned, pruned_tokens)]
        weight = np.asarray(block.projection.array, np.float32)
        gates = self._fit(block.layer.name, heads, weight, block.bias, goals, counted)
        pruned_halfway = [_Halfway(*_on_host(_after_attention, unnamed, *batch, gates)) for batch in zip(pruned, heads)]
        return whole_halfway, pruned_halfway

    def _through_mlp(
        self, block: Block, whole: Sequence[_Halfway], pruned: Sequence[_Halfway], counted: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Fit a block's neurons, if it has any. Return the streams that leave the block in the two networks."""
        after, row = block.after, block.row_of(NEURON)
        if row is None:
            whole_streams = [np.asarray(compiled(_finish)(after, *batch)) for batch in whole]
            return whole_streams, [np.asarray(compiled(_finish)(after, *batch)) for batch in pruned]

        goals, whole_streams = [], []
        is_normed = isinstance(after, Sandwich) or after.scales_branches
        for of_whole, of_pruned in zip(whole, pruned):
            added, stream = _on_host(_whole_mlp, after, *of_whole)
            goals.append(added if is_normed else added + of_whole.stream - of_pruned.stream)
            whole_streams.append(stream)

        neurons = [np.asarray(compiled(_neurons)(after, batch.read)) for batch in pruned]
        down = cast(MLP, after.mlp).down
        weight = np.moveaxis(np.asarray(down.weight.array, np.float32), down.input_axis, 0)[:, None]
        gates = self._fit(row.name, neurons, weight, down.bias, goals, counted)
        pruned_streams = [
            np.asarray(compiled(_after_mlp)(after, batch.stream, each, gates)) for batch, each in zip(pruned, neurons)
        ]
        return whole_streams, pruned_streams

    def _fit(
        self,
        name: str,
        units: Sequence[np.ndarray],
        weight: np.ndarray,
        bias: jax.Array | None,
        goals: Sequence[np.ndarray],
        counted: Sequence[np.ndarray],
    ) -> np.ndarray:
        """Return the gates with which a row's `units`, through `weight` and `bias`, come closest to `goals`.

        A goal is what the whole network adds, plus what the pruned stream has lost so far. Where a norm follows the
        projection, the stream is not linear in the gates, so the goal is only what the whole network gives that norm.
        The same goal serves where a vector scales the projection's result.
        """
        if name not in self._masks:
            return np.ones(len(weight), np.float32)
        stays = self._masks[name]
        gates = stays.astype(np.float32)
        is_exact_so_far = stays.all() and all((earlier == 1).all() for earlier in self.gates.values())
        if stays.any() and not is_exact_so_far:
            values = np.concatenate([each[mask][:, stays] for each, mask in zip(units, counted)])
            goal = np.concatenate([each[mask] for each, mask in zip(goals, counted)])
            if bias is not None:
                goal -= np.asarray(bias)
            gates[stays] = least_squares_scales(values, weight[stays], goal)
        self.gates[name] = gates
        return gates


def least_squares_scales(units: np.ndarray, weight: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Find a scale for each unit, such that the sum of what the units write is close to `goal` at every token.

    Args:
        units: the units' values, as `(token, unit, dim)`.
        weight: their projection, as `(unit, dim, width)`.
        goal: `(token, width)`.

    Returns:
        The scales, which are pulled slightly towards 1.
    """
    n_units, dim, width = weight.shape
    values, rows = units.reshape(len(units), n_units * dim), weight.reshape(n_units * dim, width)
    # The inner product of what two numbers write, over all tokens, is that of their values times that of their rows.
    # So what each unit writes, which would be `(unit, token, width)`, is never made.
    gram = ((values.T @ values) * (rows @ rows.T)).reshape(n_units, dim, n_units, dim).sum((1, 3), dtype=np.float64)
    with_goal = ((values.T @ goal) * rows).reshape(n_units, dim * width).sum(1, dtype=np.float64)
    ridge = _RIDGE * gram.diagonal().mean()
    if ridge == 0:
        return np.ones(n_units)
    return 1 + np.linalg.solve(gram + ridge * np.eye(n_units), with_goal - gram.sum(1))


def _on_host(function: Callable[..., tuple[jax.Array, ...]], *args: object) -> list[np.ndarray]:
    return [np.asarray(array) for array in compiled(function)(*args)]


def _whole_attention(block: Block, x: jax.Array, tokens: PaddedTokens) -> tuple[jax.Array, ...]:
    """Return what attention adds, before any norm, and then the two results of `After.streams`."""
    added = walk(block, x, tokens).attention_output
    return added, *block.after.streams(x, added)


def _heads(block: Block, x: jax.Array, tokens: PaddedTokens) -> jax.Array:
    return walk(block, x, tokens).heads


def _after_attention(block: Block, x: jax.Array, heads: jax.Array, gates: jax.Array) -> tuple[jax.Array, ...]:
    [projected] = project(heads * gates[None, None, :, None], block.projection)
    return block.after.streams(x, add_bias(projected, block.bias))


def _whole_mlp(after: After, stream: jax.Array, read: jax.Array) -> tuple[jax.Array, ...]:
    """Return what the MLP adds, before any norm, and the stream that leaves the block."""
    added = after.mlp(after.into_mlp(read))
    return added, after.join(stream, after.out_of_mlp(added))


def _neurons(after: After, read: jax.Array) -> jax.Array:
    return after.hidden(read)[..., None]


def _after_mlp(after: After, stream: jax.Array, neurons: jax.Array, gates: jax.Array) -> jax.Array:
    return after.join(stream, after.from_hidden(neurons[..., 0] * gates[None, None]))


def _finish(after: After, stream: jax.Array, read: jax.Array) -> jax.Array:
    """Finish a block that has no neurons to gate: it has experts, or no MLP."""
    return after.join(stream, after.branch(read)) if after.has_mlp else stream
