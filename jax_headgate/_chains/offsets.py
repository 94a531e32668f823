"""The arithmetic at a site of edges: from the senders' changes to what each receiver adds to the stream.

Most senders add to the stream directly, so a receiver's offset is the sum of their changes, each times `1 - gate`.
Where a norm follows attention, a layer's heads reach the stream only together. Each receiver then repeats that norm. If
the edge from the first of two heads has gate 0, that layer's part of the offset is

    norm(reference_0 + head_1 + bias) - norm(head_0 + head_1 + bias)
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from .._support.pytrees import PyTree, node, static
from .gating import is_not_zero

# A sum that is this small beside its terms holds nothing but their rounding errors.
_CANCELLED = 1e-5


@node
class NormedSum:
    """The norm that follows a layer's attention, with two `(token, width)` inputs of it, which include any bias."""

    norm: Callable[[jax.Array], jax.Array]
    of_heads: jax.Array
    of_references: jax.Array

    def offset(self, change: jax.Array, from_references: jax.Array) -> jax.Array:
        """Return how the norm's output moves if its input is one of the two sums plus `change`."""
        start = jnp.where(from_references, self.of_references, self.of_heads)
        own = jnp.broadcast_to(self.of_heads, change.shape)
        return self.norm(start + change) - self.norm(own)


@node
class NormedChanges:
    """The `(head, token, width)` changes of a layer's heads, as they would add to the input of the norm after them."""

    array: jax.Array
    summed: NormedSum


Changes = jax.Array | NormedChanges
"""The changes of some senders. A bare `(sender, token, width)` array adds to the stream as it is."""


@node
class Offsets:
    """What some receivers must add to the residual stream that they read, because edges into them are gated."""

    array: jax.Array
    """Its shape is `(receiver, token, width)`, or `(token, width)` if just one receiver has an offset."""
    receiver: jax.Array | None = None
    """The index of that one receiver."""
    has_normed_senders: bool = static(default=False)

    def added_to(self, stream: jax.Array) -> jax.Array:
        """Return the `(token, width)` stream as each receiver sees it, in the shape of `array`."""
        seen = jnp.broadcast_to(stream, self.array.shape) + self.array
        if not self.has_normed_senders:
            return seen
        # Zeroing every edge into a receiver leaves only rounding errors. The norms before and after the receiver would
        # together scale those up to an output of ordinary size, so we remove them.
        largest_term = jnp.abs(self.array).max(-1, keepdims=True)
        is_cancelled = jnp.abs(seen).max(-1, keepdims=True) < _CANCELLED * largest_term
        return seen - jax.lax.stop_gradient(jnp.where(is_cancelled, seen, 0))


def no_offsets() -> tuple[None]:
    return (None,)


def offsets(gates: jax.Array, *blocks: Changes) -> tuple[Offsets]:
    """Find each receiver's offset, from `(token or 1, edge)` gates and the changes of all its senders."""
    starts = np.cumsum([0, *(len(_array_of(block)) for block in blocks)])
    shares = rearrange(1 - gates, "token (receiver sender) -> token receiver sender", sender=int(starts[-1]))
    plain = [index for index, block in enumerate(blocks) if not isinstance(block, NormedChanges)]
    if len(plain) == len(blocks):
        return (Offsets(_weighted_sum(shares, [_array_of(block) for block in blocks])),)

    senders = [np.arange(start, stop) for start, stop in pairwise(starts)]
    plain_senders = np.concatenate([senders[index] for index in plain])
    total = _weighted_sum(shares[..., plain_senders], [_array_of(blocks[index]) for index in plain])

    # Layers with equally many heads are computed as one, so that a deep model's program stays small.
    layers_of_size: dict[int, list[int]] = {}
    for index, block in enumerate(blocks):
        if isinstance(block, NormedChanges):
            layers_of_size.setdefault(len(block.array), []).append(index)
    for layers in layers_of_size.values():
        by_layer = shares[..., np.stack([senders[index] for index in layers])]
        stacked = _stacked([blocks[index] for index in layers])
        total += jax.vmap(_through_norm, in_axes=(2, 0))(by_layer, stacked).sum(0)
    return (Offsets(total, has_normed_senders=True),)


def _weighted_sum(shares: jax.Array, blocks: Sequence[jax.Array]) -> jax.Array:
    """Sum the senders' changes by their `(token or 1, receiver, sender)` shares, to give `(receiver, token, width)`."""
    if len(shares) > 1:
        return jnp.einsum("trs,stw->rtw", shares, jnp.concatenate(blocks), precision="highest")
    # As plain matrices, XLA differentiates this on a CPU in little over half the time.
    changes = jnp.concatenate([jax.lax.collapse(block, 1) for block in blocks])
    return jnp.matmul(shares[0], changes, precision="highest").reshape(-1, *blocks[0].shape[1:])


def _through_norm(shares: jax.Array, heads: NormedChanges) -> jax.Array:
    """Sum the changes of one layer's heads by their shares, and find how that moves the norm that follows them."""
    # We start from the nearer of the two sums. Subtracting every head from their own sum would leave rounding errors in
    # place of zero, and the norm would magnify them.
    from_references = shares.mean(-1, keepdims=True) > 0.5
    change = _weighted_sum(jnp.where(from_references, shares - 1, shares), [heads.array])
    return heads.summed.offset(change, from_references.swapaxes(0, 1))


def one_offset(gates: jax.Array, index: jax.Array, *blocks: Changes) -> tuple[Offsets]:
    """Find the offset of one receiver, for gates in which only the edge at `index` is not 1."""
    changes = jnp.concatenate([_array_of(block) for block in blocks])
    receiver, sender = jnp.divmod(index, len(changes))
    share, change = 1 - gates[:, index, None], changes[sender]
    normed = [block for block in blocks if isinstance(block, NormedChanges)]
    if not normed:
        return (Offsets(share * change, receiver),)

    sizes = [len(_array_of(block)) for block in blocks]
    is_normed = np.array([isinstance(block, NormedChanges) for block in blocks])

    def of_sender(by_block: np.ndarray) -> jax.Array:
        return jnp.asarray(np.repeat(by_block, sizes))[sender]

    # This is the sender's layer, counted among those with a norm. For any other sender, the result goes unused.
    layer = of_sender(np.maximum(np.cumsum(is_normed) - 1, 0))
    summed = jax.tree.map(lambda stack: stack[layer], _stacked([block.summed for block in normed]))
    # We start from the nearer sum, as `_through_norm` does. One edge is most of a layer only if that has one head.
    from_references = of_sender(np.equal(sizes, 1)) & (share > 0.5)
    through_norm = summed.offset(jnp.where(from_references, share - 1, share) * change, from_references)
    return (Offsets(jnp.where(of_sender(is_normed), through_norm, share * change), receiver, has_normed_senders=True),)


def has_changed(changes: Changes) -> jax.Array:
    """Return a `(sender, token)` mask that is true where a sender's change is not zero."""
    return is_not_zero(_array_of(changes))


def _array_of(changes: Changes) -> jax.Array:
    return changes.array if isinstance(changes, NormedChanges) else changes


def _stacked(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
