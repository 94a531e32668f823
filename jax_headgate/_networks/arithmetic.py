"""Count the arithmetic of a network's layers, and what removing each head or neuron would save of it.

All counts are of floating-point operations in matrix products, on rows of given lengths. Embeddings, the readout,
norms and activations are left out. Attention is counted between all pairs of a row's tokens, whatever it masks.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from .._parts.neuron import NEURON
from .attention.delta_net import DeltaNet
from .block import Block
from .experts import Experts, WithSharedExpert
from .layers import MLP, NormAcrossHeads
from .network import Network


class RowCost(NamedTuple):
    """The operations that belong to the heads, or to the neurons, of one block."""

    each: float
    """What removing any one unit saves."""
    groups: tuple[int, ...] = ()
    """Where heads share keys and values, the key-value head that each of them reads."""
    each_group: float = 0.0
    """What is saved besides, once the last head of a group is gone."""


def count_flops(network: Network, prompts: np.ndarray, decoded: np.ndarray) -> tuple[float, dict[str, RowCost]]:
    """Return the operations of all layers, and the cost of each row of heads or neurons, by the row's name.

    `prompts` has the length of each row's prompt, and `decoded` the length of what a separate decoder reads.
    """
    if any(block.ending is not None for block in network.blocks):
        raise ValueError(
            f"`flops=` is not implemented for {network.family}, whose layers can be neither counted nor rescaled one "
            "by one: find the heads that matter least with `sweep`, and name them to `prune`"
        )
    n_on_prompt = len((network.encoder or network.tower).blocks)
    total, costs = 0.0, {}
    for index, block in enumerate(network.blocks):
        queries = prompts if index < n_on_prompt else decoded
        keys = prompts if block.cross else queries
        n_tokens = float(queries.sum())

        in_attention, costs[block.layer.name] = _attention(block, queries, keys)
        total += in_attention
        if (row := block.row_of(NEURON)) is not None:
            costs[row.name] = RowCost(_per_neuron(cast(MLP, block.after.mlp), block.width) * n_tokens)
            total += costs[row.name].each * len(row.heads)
        elif block.after.has_mlp:
            total += _per_token(cast(Experts, block.after.mlp), block.width) * n_tokens
    return total, costs


def _attention(block: Block, queries: np.ndarray, keys: np.ndarray) -> tuple[float, RowCost]:
    """Count a block's attention as a whole, and by head. `queries` and `keys` count those of each row."""
    attention, n_heads = block.attention, len(block.layer.heads)
    if isinstance(attention, DeltaNet):
        return _delta_net(attention, block.width, float(queries.sum()))
    n_groups = len(set(attention.key_of))
    # A head has one projection for its queries and one for its output. Its group has one each for keys and values.
    on_queries = 2.0 * block.width * attention.head_dim * queries.sum()
    on_keys = 2.0 * block.width * attention.head_dim * keys.sum()
    mixing = 4.0 * attention.head_dim * (queries.astype(float) @ keys)
    each, each_group = 2 * on_queries + mixing, 2 * on_keys
    fixed = 0.0  # No pruning saves these operations.
    if attention.output_gate is not None:
        each += on_queries
    if isinstance(attention.query_norm, NormAcrossHeads):
        # The norms need every query and every key, so pruning leaves those two projections whole.
        per_head = block.width * attention.head_dim
        fixed = on_queries * math.prod(attention.query.weight.shape) / per_head
        fixed += on_keys * math.prod(attention.key.weight.shape) / per_head
        each, each_group = each - on_queries, each_group - on_keys

    total = fixed + n_heads * each + n_groups * each_group
    if n_groups == n_heads:
        return total, RowCost(each + each_group)
    return total, RowCost(each, attention.key_of, each_group)


def _delta_net(net: DeltaNet, width: int, n_tokens: float) -> tuple[float, RowCost]:
    """Count a delta net as a whole, and by head, as if it ran one token at a time."""
    # A head projects to its value, its output gate and two numbers, and from its output. It uses its matrix thrice.
    each = 2.0 * n_tokens * (width * (3 * net.head_dim + 2) + 3 * net.key_dim * net.head_dim)
    each_group = 2.0 * n_tokens * width * 2 * net.key_dim
    n_heads, n_groups = len(net.key_of), len(set(net.key_of))
    cost = RowCost(each + each_group) if n_groups == n_heads else RowCost(each, net.key_of, each_group)
    return n_heads * each + n_groups * each_group, cost


def _per_neuron(mlp: MLP, width: int) -> float:
    """Count the operations of one neuron on one token."""
    n_products = 2 if mlp.gate is None else 3
    return 2.0 * n_products * width


def _per_token(experts: Experts | WithSharedExpert, width: int) -> float:
    """Count the operations of a router, and of the experts that it chooses, on one token."""
    if isinstance(experts, WithSharedExpert):
        shared = experts.shared.up.weight.shape[0] * _per_neuron(experts.shared, width)
        return _per_token(experts.routed, width) + shared + 2.0 * width
    n_experts, *of_one = experts.stack.down.weight.shape
    n_neurons = math.prod(of_one) // width
    return 2.0 * n_experts * width + experts.n_chosen * n_neurons * _per_neuron(experts.stack, width)
