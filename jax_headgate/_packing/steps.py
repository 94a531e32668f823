"""The functions that stages run on packed tokens. One of each serves every layer."""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from .._ablations.passes import look_up
from .._chains.offsets import Offsets
from .._chains.stages import Key
from .._metrics import Metric
from .._metrics.logits import AnswerTokens, Logits
from .._networks.attention.across_heads import is_normed_across_heads, normed_across_heads
from .._networks.attention.delta_net import DeltaInputs, DeltaNet
from .._networks.attention.layer import Attention, KeysValues
from .._networks.attention.scoring import Keys
from .._networks.carried import Ending, LayerInputs
from .._networks.layers import MLP, After, Embedding, Norm, Readout, add_bias
from .._support.pytrees import Array
from .blocks import Blocks
from .sequences import Sequences


def embed(embedding: Embedding, tokens: tuple[jax.Array, jax.Array], depth: jax.Array) -> tuple[jax.Array]:
    ids, segments = tokens
    return (embedding(ids, depth, segments),)


def layer_inputs(make: LayerInputs, tokens: tuple[jax.Array, jax.Array], embedded: jax.Array) -> tuple[jax.Array, ...]:
    """Return an input for each block."""
    return jnp.unstack(make(tokens[0], embedded), axis=-2)


def key_stream(attention: Attention, x: jax.Array) -> tuple[jax.Array]:
    """Return the stream that a block makes its keys and values from, for the blocks that borrow those."""
    return (attention.normed(x),)


def end(ending: Ending, x: jax.Array, layer_input: jax.Array | None, asked: jax.Array | None) -> tuple[jax.Array]:
    """Run a block's ending. If some tokens are `asked`, `x` has only those."""
    if layer_input is not None and asked is not None:
        layer_input = layer_input[asked]
    return (ending(x, layer_input),)


def attend_and_keep(
    attention: Attention,
    x: jax.Array,
    depth: jax.Array,
    blocks: Blocks,
    earlier: KeysValues | None,
    asked: jax.Array | None = None,
    borrowed: jax.Array | None = None,
) -> tuple[jax.Array, KeysValues | None]:
    """Return the `(node, head, dim)` outputs of the `asked` nodes, or of all, and this pass's keys and values.

    Those are made from `borrowed`, if the block uses the keys and values of an earlier one.
    """
    normed = attention.normed(x)
    own = None if blocks.own is None else attention.keys_values(normed if borrowed is None else borrowed, depth)
    q = attention.queries(normed, depth) if asked is None else attention.queries(normed[asked], depth[asked])
    mixed = _mix(attention, q, blocks, earlier, own)
    return attention.heads(mixed, normed if asked is None else normed[asked]), own


def recur_and_keep(
    net: DeltaNet,
    x: jax.Array,
    depth: jax.Array,
    sequences: Sequences,
    earlier: DeltaInputs | None,
    asked: jax.Array | None = None,
) -> tuple[jax.Array, DeltaInputs]:
    """Return a delta net's head outputs at the `asked` nodes, or at all, and the inputs that a later pass reads."""
    normed = net.normed(x)
    own = net.inputs(normed)

    def gathered(inputs: DeltaInputs, is_in_them: Array) -> DeltaInputs:
        rows = jnp.where(is_in_them, sequences.rows, 0)
        return DeltaInputs(*(_take(array, rows) for array in inputs)).only(is_in_them)

    inputs = gathered(own, sequences.is_own)
    if earlier is not None:
        inputs = jax.tree.map(jnp.add, inputs, gathered(earlier, sequences.is_earlier))
    mixed, _ = net.mix(inputs)
    places = sequences.sequence * mixed.shape[1] + depth
    if asked is not None:
        places, normed = places[asked], normed[asked]
    return net.heads(_take(jax.lax.collapse(mixed, 0, 2), places), normed), own


def recur(
    net: DeltaNet,
    x: jax.Array,
    depth: jax.Array,
    sequences: Sequences,
    earlier: DeltaInputs | None,
    asked: jax.Array | None,
) -> tuple[jax.Array]:
    return recur_and_keep(net, x, depth, sequences, earlier, asked)[:1]


def _mix(
    attention: Attention, q: jax.Array, blocks: Blocks, earlier: KeysValues | None, own: KeysValues | None
) -> jax.Array:
    k, v, keys = keys_of_blocks(blocks, earlier, own)
    return out_of_blocks(attention.mix(_take(q, blocks.rows), k, v, blocks.queries, keys, blocks.tiling), blocks)


def keys_of_blocks(
    blocks: Blocks, earlier: KeysValues | None, own: KeysValues | None
) -> tuple[jax.Array, jax.Array, Keys]:
    """Gather the keys and values that each block of queries sees, as `(block, key, head, dim)`, and who sees which."""
    parts = []
    for gathered, pair in ((blocks.earlier, earlier), (blocks.own, own)):
        if gathered is not None and pair is not None:
            parts.append((_take(pair[0], gathered.rows), _take(pair[1], gathered.rows), gathered.keys))
    return jax.tree.map(lambda *same: jnp.concatenate(same, axis=1), *parts)


def out_of_blocks(array: jax.Array, blocks: Blocks) -> jax.Array:
    """Turn a `(block, query, ...)` array back into `(node, ...)`."""
    return _take(jax.lax.collapse(array, 0, 2), blocks.back)


def attend(
    attention: Attention,
    x: jax.Array,
    depth: jax.Array,
    blocks: Blocks,
    earlier: KeysValues | None,
    asked: jax.Array | None,
    borrowed: jax.Array | None = None,
) -> tuple[jax.Array]:
    return attend_and_keep(attention, x, depth, blocks, earlier, asked, borrowed)[:1]


def keys_values(attention: Attention, context: jax.Array) -> tuple[KeysValues]:
    return (attention.keys_values(context, None),)


def feed(after: After, bias: jax.Array | None, x: jax.Array, projected: jax.Array) -> tuple[jax.Array]:
    """Run all that follows attention's projection in a block, which includes its MLP, and return the next stream."""
    return (after(x, add_bias(projected, bias)),)


# The functions below run the same layer in smaller steps, for an experiment that gates what passes between them. Those
# that read the residual stream take `offsets` last: what the edges into them add to it.


@dataclass(frozen=True)
class Vectors:
    """This stage makes the queries, keys or values that each query head reads, before any rotation."""

    part: str
    is_normed: bool = False
    """Whether the stream is normalised already, as an encoder's output is, and a stream that is borrowed."""

    def __call__(
        self, attention: Attention, x: jax.Array, asked: jax.Array | None, offsets: Offsets | None = None
    ) -> tuple[jax.Array]:
        if asked is not None:
            x, offsets = x[asked], _of_tokens(offsets, asked)
        if offsets is not None:
            copies = offsets.added_to(x).reshape(-1, *x.shape)
            heads = jnp.arange(len(copies)) if offsets.receiver is None else offsets.receiver[None]
            if is_normed_across_heads(attention, self.part):
                return (normed_across_heads(attention, self.part, x, copies, heads),)
            if offsets.receiver is None:
                return (attention.vectors_of_heads(self.part, copies, heads),)

        normed = x if self.is_normed else attention.normed(x)
        vectors = attention.for_each_query(attention.vectors(self.part, normed))
        if offsets is None or offsets.receiver is None:
            return (vectors,)
        # Under `vmap`, the other heads are the same for every configuration, and so are computed once.
        one = attention.vectors_of_heads(self.part, copies, heads)
        return (jnp.where(jnp.arange(vectors.shape[1])[None, :, None] == offsets.receiver, one, vectors),)


class MixKeys(NamedTuple):
    """The keys of the arguments of `mix_vectors`, in their order."""

    attention: Key
    q: Key
    k: Key
    v: Key
    depth: Key
    blocks: Key
    asked: Key
    earlier: Key


def mix_vectors(
    attention: Attention,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    depth: jax.Array,
    blocks: Blocks,
    asked: jax.Array | None,
    earlier: KeysValues | None,
) -> tuple[jax.Array]:
    """Compute the heads' outputs from the results of `Vectors`."""
    q = attention.rotated(q, depth if asked is None else depth[asked])
    return (_mix(attention, q, blocks, *paired_for_blocks(attention, k, v, depth, blocks, earlier)),)


def paired_for_blocks(
    attention: Attention, k: jax.Array, v: jax.Array, depth: jax.Array, blocks: Blocks, earlier: KeysValues | None
) -> tuple[KeysValues | None, KeysValues | None]:
    """Return the keys and values of another pass and of this one, each with a copy for every query head."""
    if blocks.own is None:
        return attention.paired(k, v, None), None
    return jax.tree.map(attention.for_each_query, earlier), attention.paired(k, v, depth)


def gate_output(attention: Attention, mixed: jax.Array, x: jax.Array, asked: jax.Array | None) -> tuple[jax.Array]:
    """Pass the result of `mix_vectors` through the layer's own output gate."""
    return (attention.heads(mixed, attention.normed(x if asked is None else x[asked])),)


def with_bias(projected: jax.Array, bias: jax.Array | None) -> tuple[jax.Array]:
    return (add_bias(projected, bias),)


def streams(after: After, bias: jax.Array | None, x: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the stream that the MLP adds to, and the one that it reads."""
    return after.streams(x, add_bias(projected, bias))


def branch(after: After, read: jax.Array, asked: jax.Array | None, offsets: Offsets | None = None) -> tuple[jax.Array]:
    """Return what the MLP adds, as `(token, 1, width)`. If some tokens are `asked`, `read` has only those."""
    return (after.branch(received(read, asked, offsets)[0])[:, None],)


def hidden(after: After, read: jax.Array) -> tuple[jax.Array]:
    """Return the MLP's hidden units, as `(token, unit, 1)`."""
    return (after.hidden(read)[:, :, None],)


def from_projected(after: After, projected: jax.Array) -> tuple[jax.Array]:
    """Finish the MLP from the projection of its hidden units, with the same result as `branch`."""
    return (after.out_of_mlp(add_bias(projected, cast(MLP, after.mlp).down.bias))[:, None],)


def join(after: After, stream: jax.Array, added: jax.Array) -> tuple[jax.Array]:
    return (after.join(stream, added[:, 0]),)


def received(x: jax.Array, asked: jax.Array | None, offsets: Offsets | None = None) -> tuple[jax.Array]:
    """Return the stream as a lone receiver sees it. If some tokens are `asked`, `x` has only those."""
    offsets = _of_tokens(offsets, asked)
    return (x if offsets is None else offsets.added_to(x).reshape(x.shape),)


@dataclass(frozen=True)
class Reshape:
    """This stage gives each token's array another shape."""

    shape: tuple[int, ...]

    def __call__(self, x: jax.Array) -> tuple[jax.Array]:
        return (x.reshape(len(x), *self.shape),)


@dataclass(frozen=True)
class Measure:
    """This stage computes the metric from the last residual stream, and from the baseline's if it needs that."""

    metric: Metric
    softmax_cancels: bool

    def __call__(
        self, readout: Readout, x: jax.Array, answers: AnswerTokens, baseline: jax.Array | None = None
    ) -> tuple[jax.Array]:
        return (self.metric(Logits(readout, x, answers, self.softmax_cancels, baseline)),)


def _of_tokens(offsets: Offsets | None, asked: jax.Array | None) -> Offsets | None:
    return offsets if offsets is None or asked is None else replace(offsets, array=offsets.array[..., asked, :])


def apply(norm: Norm, x: jax.Array) -> tuple[jax.Array]:
    return (norm(x),)


def _take(array: jax.Array, rows: Array) -> jax.Array:
    return look_up(array, rows)[0]
