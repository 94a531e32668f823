"""A mixture of experts, in which each token goes through only the experts that it chooses.

Tokens are sorted into blocks that each belong to one expert, and a loop multiplies each block by that expert's
weights. With three experts, blocks of two, and the tokens a to d choosing one expert each:

    choices    a: 2   b: 0   c: 2   d: 2
    blocks     [b -]  [a c]  [d -]
    expert       0      2      2

`jax.lax.ragged_dot` would do this, but on a CPU it multiplies every token by every expert, and `vmap` cannot batch it.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from .._checkpoints.config import Config
from .._support.pytrees import PyTree, node, static
from .layers import MLP, Linear

# A small block reads an expert's weights for few tokens. A large one is mostly padding.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 8, 512


@node
class Experts:
    """An MLP whose output for a token is a weighted sum over the `n_chosen` experts that the router scores highest."""

    router: Linear
    stack: MLP
    """All the experts as one MLP, each of whose arrays has a first axis that counts them."""
    n_chosen: int = static()
    renormalised: bool = static()
    """Whether the weights of a token's chosen experts are scaled to sum to 1."""
    scales: jax.Array | None = None
    """A factor for each expert's output."""

    def __call__(self, x: jax.Array, routed_by: jax.Array | None = None) -> jax.Array:
        """Run each token of `x` through its experts. The router reads `routed_by` if that is given, and else `x`."""
        tokens = x.reshape(-1, x.shape[-1])
        scores = self.router(tokens if routed_by is None else routed_by.reshape(tokens.shape))
        weights, chosen = jax.lax.top_k(jax.nn.softmax(scores), self.n_chosen)
        if self.renormalised:
            weights /= weights.sum(-1, keepdims=True)
        if self.scales is not None:
            weights *= jnp.asarray(self.scales)[chosen]
        outputs = _through_experts(self.stack, tokens, chosen)
        return (outputs * weights[:, :, None]).sum(1).reshape(x.shape)


@node
class WithSharedExpert:
    """A mixture of experts with one more expert, which every token goes through."""

    routed: Experts
    shared: MLP
    gate: Linear
    """This gives one number for each token, whose sigmoid scales the shared expert's output."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.routed(x) + jax.nn.sigmoid(self.gate(x)) * self.shared(x)


def n_chosen(config: Config, setting: str, n_experts: int) -> int:
    """Read the setting that says how many experts each token goes through."""
    count = config.get(setting)
    if count > n_experts:
        raise ValueError(f"config.json gives each token {count} experts, of {n_experts}")
    return count


def _in_blocks(stack: MLP, tokens: jax.Array, chosen: jax.Array, skips: bool = False) -> jax.Array:
    """Run each token through its chosen experts, and return their outputs as `(token, choice, width)`.

    `tokens` is `(token, width)`, and `chosen` holds the experts' numbers as `(token, choice)`. Shapes must be static,
    so there are enough blocks for any choices. With `skips`, the blocks that stay empty are not computed.
    """
    n_experts = stack.up.weight.shape[0]
    n_pairs = chosen.size  # A pair is one token with one of its experts.
    experts = chosen.ravel()
    # A block holds half of an expert's average share of the pairs, within limits.
    size = min(len(tokens), max(_SMALLEST_BLOCK, min(n_pairs // (2 * n_experts), _LARGEST_BLOCK)))
    # However tokens choose, only the last block of each expert has padding.
    n_blocks = min(n_pairs, (n_pairs + n_experts * (size - 1)) // size)

    counts = jnp.zeros(n_experts, jnp.int32).at[experts].add(1)
    blocks_each = -(-counts // size)  # This divides and rounds up.
    block_ends = jnp.cumsum(blocks_each)
    # A pair's slot is its rank among the pairs sorted by expert, plus the padding of all earlier experts.
    order = jnp.argsort(experts)
    padding_before = (block_ends - blocks_each) * size - (jnp.cumsum(counts) - counts)
    slots = jnp.zeros_like(experts).at[order].set(jnp.arange(n_pairs) + padding_before[experts[order]])
    # A slot of padding computes token 0, and its result is never read.
    token_of_slot = jnp.zeros(n_blocks * size, jnp.int32).at[slots].set(jnp.arange(n_pairs) // chosen.shape[1])
    # An empty block gets the number `n_experts`.
    expert_of_block = (block_ends[None] <= jnp.arange(n_blocks)[:, None]).sum(1)

    # Without the checkpoint, a gradient would keep a copy of an expert's weights for each block.
    @jax.checkpoint
    def one_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        expert, rows = block

        def compute() -> jax.Array:
            mlp = jax.tree.map(lambda array: jnp.asarray(array).at[expert].get(mode="clip"), stack)
            return mlp(tokens[rows])

        if not skips:
            return compute()
        return jax.lax.cond(expert < n_experts, compute, lambda: jnp.zeros((size, tokens.shape[1]), jnp.float32))

    outputs = jax.lax.map(one_block, (expert_of_block, token_of_slot.reshape(n_blocks, size)))
    return jax.lax.collapse(outputs, 0, 2)[slots].reshape(*chosen.shape, -1)


@custom_vmap
def _in_shared_blocks(stack: MLP, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    return _in_blocks(stack, tokens, chosen, skips=True)


@_in_shared_blocks.def_vmap
def _share_blocks(
    count: int, is_batched: PyTree, stack: MLP, tokens: jax.Array, chosen: jax.Array
) -> tuple[jax.Array, bool]:
    """The rule for `vmap`, which pools the tokens of all configurations of gates.

    Configurations choose different experts, so a plain `vmap` would gather an expert's weights for each of them. As one
    set of tokens, they share their blocks. That is not possible if the weights themselves are mapped.
    """
    if any(jax.tree.leaves(is_batched[0])):
        axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
        return jax.vmap(_in_blocks, axes)(stack, tokens, chosen), True
    tokens, chosen = (jnp.broadcast_to(array, (count, *array.shape[-2:])) for array in (tokens, chosen))
    outputs = _in_shared_blocks(stack, jax.lax.collapse(tokens, 0, 2), jax.lax.collapse(chosen, 0, 2))
    return outputs.reshape(*chosen.shape, -1), True


@jax.custom_jvp
def _through_experts(stack: MLP, tokens: jax.Array, chosen: jax.Array) -> jax.Array:
    return _in_shared_blocks(stack, tokens, chosen)


@partial(_through_experts.defjvp, symbolic_zeros=True)
def _through_experts_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    """Differentiate plain `_in_blocks`, since JAX can transpose neither `custom_vmap` nor a batched `cond`."""
    leaves, structure = jax.tree.flatten(primals)
    # Mostly only the tokens change. Zero tangents for the weights would double the work.
    changes = {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangents)) if not isinstance(leaf, SymbolicZero)}

    def of_changing(changing: dict[int, jax.Array]) -> jax.Array:
        stack, tokens, chosen = jax.tree.unflatten(structure, [changing.get(i, leaf) for i, leaf in enumerate(leaves)])
        return _in_blocks(stack, tokens, chosen)

    return jax.jvp(of_changing, ({i: leaves[i] for i in changes},), (changes,))
