"""The forward pass of one block. Logits, recording, inspection and generation all go through `walk`.

Two arguments say all that differs between those. `tokens` knows which tokens attend to which, whether in a padded batch
or in a cache. `tap` sees each selected part as it is computed, and returns what the block goes on with:

    def halve_mlps(part, array):            # array is (batch, time, unit, dim)
        return array / 2 if part is MLP else array

Sweeps do not come here. `_packing/forward.py` cuts the same arithmetic into stages that the engine can rerun singly.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax

from .._chains.gating import project
from .._parts import NOTHING, Part, Point, Selection
from .attention.delta_net import DeltaInputs, DeltaNet, DeltaState
from .attention.layer import Attention, KeysValues
from .attention.scoring import Keys, Queries
from .attention.tiling import Tiling
from .block import Block
from .carried import NOTHING_CARRIED, Carried
from .layers import add_bias

Tap = Callable[[Part, jax.Array], jax.Array]
"""A pure function from a part and its `(batch, time, unit, dim)` value to the value that takes its place."""


class AttentionInputs(NamedTuple):
    """What attention takes within each row of a batch. These are the first arguments of `Attention.mix`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    queries: Queries
    keys: Keys


class Tokens(Protocol):
    """The tokens that a block runs on, and those that they attend to."""

    def key_source(self, block: Block, normed: jax.Array) -> jax.Array | None:
        """The stream that new keys and values are made from, or `None` if all of them are known already."""

    def attention_inputs(self, block: Block, q: jax.Array, new: KeysValues | None) -> AttentionInputs:
        """Rotate the queries and the new keys, add any that were kept, and say which query sees which key."""

    def recur(self, net: DeltaNet, inputs: DeltaInputs) -> tuple[jax.Array, DeltaState]:
        """Run `DeltaNet.mix` on the real tokens of each row, from any state that was kept."""


class BlockValues(NamedTuple):
    """What a block computes, after any tap. A compiled program drops the values that its caller does not use."""

    stream: jax.Array
    """The residual stream that leaves the block."""
    inputs: AttentionInputs | DeltaState
    """What attention took, or for a delta net, its state after these tokens."""
    heads: jax.Array
    attention_output: jax.Array
    mlp_output: jax.Array | None
    carried: Carried = NOTHING_CARRIED
    """What goes on to the next block beside the stream."""


def unchanged(part: Part, array: jax.Array) -> jax.Array:
    return array


def walk(
    block: Block,
    x: jax.Array,
    tokens: Tokens,
    selection: Selection = NOTHING,
    tap: Tap = unchanged,
    carried: Carried = NOTHING_CARRIED,
) -> BlockValues:
    """Run a block on a `(batch, time, width)` stream, and pass each part in `selection` through `tap`."""
    attention, after = block.attention, block.after

    def at(point: Point, array: jax.Array) -> jax.Array:
        """Pass the array at a point of the block through `tap`, once for each part that is selected there."""
        for part in selection.at(point):
            units = part.units(block.shape)
            if units is not None:
                numbers, dim = units
                by_unit = array.reshape(*array.shape[:2], len(numbers), dim)
                array = tap(part, by_unit).reshape(array.shape)
        return array

    def attend(attention: Attention, normed: jax.Array) -> tuple[jax.Array, AttentionInputs]:
        q = at(Point.QUERIES, attention.vectors("q", normed))
        new, source = None, tokens.key_source(block, normed)
        if block.borrows is not None:
            source = carried.borrow(block.borrows)
        if source is not None:
            k, v = attention.vectors("k", source), attention.vectors("v", source)
            if copies_shared_keys(selection):
                k, v = attention.for_each_query(k), attention.for_each_query(v)
            new = at(Point.KEYS, k), at(Point.VALUES, v)
        inputs = tokens.attention_inputs(block, q, new)

        if selection.at(Point.PATTERN):
            pattern = attention.pattern(inputs.q, inputs.k, inputs.queries, inputs.keys)
            for part in selection.at(Point.PATTERN):
                pattern = tap(part, pattern)
            return attention.weigh(pattern, inputs.v), inputs
        return _mix(attention, inputs), inputs

    x = at(Point.STREAM, x)
    normed = attention.normed(x)
    if block.lends is not None:
        carried = carried.lending(block.lends, normed)
    inputs: AttentionInputs | DeltaState
    if isinstance(attention, DeltaNet):
        mixed, inputs = tokens.recur(attention, attention.inputs(normed))
    else:
        mixed, inputs = attend(attention, normed)
    heads = at(Point.HEADS, attention.heads(mixed, normed))
    attention_output = at(Point.ATTENTION_OUTPUT, add_bias(project(heads, block.projection)[0], block.bias))

    stream, mlp_input = after.streams(x, attention_output)
    if not after.has_mlp:
        return BlockValues(stream, inputs, heads, attention_output, None, carried)
    if after.n_hidden is None:
        mlp_output = after.branch(mlp_input)
    else:
        mlp_output = after.from_hidden(at(Point.MLP_HIDDEN, after.hidden(mlp_input)))
    mlp_output = at(Point.MLP_OUTPUT, mlp_output)
    stream = after.join(stream, mlp_output)
    if block.ending is not None:
        layer_input = None
        if block.ending.reader is not None:
            layer_input, carried = carried.next_input()
        stream = block.ending(stream, layer_input)
    return BlockValues(stream, inputs, heads, attention_output, mlp_output, carried)


def copies_shared_keys(selection: Selection) -> bool:
    """Whether each query head gets its own copy of the keys and values that it shares, so that it can be gated."""
    return bool(selection.at(Point.KEYS, Point.VALUES))


def _mix(attention: Attention, inputs: AttentionInputs) -> jax.Array:
    """The heads' outputs. Long sequences are laid end to end and tiled, so that their scores never exist whole."""
    tiling = Tiling.plain(jax.default_backend())
    n_queries, n_keys = inputs.q.shape[1], inputs.k.shape[1]
    if n_queries == 1 or max(n_queries, n_keys) <= tiling.longest_whole:
        return attention.mix(*inputs, None)
    end_to_end: AttentionInputs = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2)[None], inputs)
    return attention.mix(*end_to_end, tiling).reshape(inputs.q.shape)
