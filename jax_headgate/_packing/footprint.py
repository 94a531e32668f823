"""How much memory a pack takes in a network, estimated from shapes. Every value counts as float32."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from .._ablations import ComputedAblation
from .._chains.precision import Matrix, Precision
from .._metrics.logits import rows_at_once
from .._networks.attention.delta_net import DeltaNet, DeltaSizes
from .._networks.attention.tiling import AttentionKind
from .._networks.block import Block
from .._networks.experts import Experts
from .._networks.layers import MLP
from .._networks.network import Network, Tower
from .._parts import HEADS_ONLY, BlockShape, Point, Selection
from .._prompts.study import Study
from .._support.pytrees import PyTree
from .._transform.changes.chains import ChangeBytes
from .blocks import Blocks
from .packer import Pack, Stream

_BYTES_PER_NUMBER = 4
# A rerun holds a dictionary's features, their gates, their gated copy, and the encoder's own arrays.
_WORKING_COPIES_OF_FEATURES = 5


@dataclass(frozen=True)
class NetworkSizes:
    """All that batching needs to know of a network. It holds no weights, so it can be a cache's key."""

    width: int
    hidden: int
    """The number of hidden units in the widest MLP."""
    n_heads: int
    head_dim: int
    n_layers: int
    """The number of blocks in the last tower."""
    n_encoder_layers: int
    n_outputs: int
    precision: Precision
    attention: frozenset[AttentionKind]
    in_products: int
    """The numbers that enter and leave the products with weights, for one token in the largest block."""
    norms_attention: bool
    """Whether a norm follows attention."""
    rounded_bytes: int
    """The size of a copy in bfloat16 of the matrices that are multiplied, and are held in another type."""
    delta: DeltaSizes | None = None
    """The largest sizes of the layers that are delta nets, if there are any."""
    carried: int = 0
    """The numbers that one token carries beside the stream: its layer inputs, and the streams that blocks lend."""

    @classmethod
    def of(cls, network: Network) -> "NetworkSizes":
        parts = jax.tree.leaves(network.blocks, is_leaf=lambda part: isinstance(part, MLP | Experts))
        n_outputs, width = network.readout.weight.shape[0], network.blocks[0].width
        hidden = [max(part.up.weight.shape) for part in parts if isinstance(part, MLP)]
        # Experts hold a token's output from each that it chose, in padded blocks and then in order.
        hidden += [
            max(2 * part.n_chosen * width, *part.stack.up.weight.shape) for part in parts if isinstance(part, Experts)
        ]
        multiplied = [network.readout.weight, *_matrices(network.blocks)]
        nets = [block.attention.sizes for block in network.blocks if isinstance(block.attention, DeltaNet)]
        scorings = [(b.softmax_attention.scoring, b.layer.head_dim) for b in network.blocks if b.attends]
        return cls(
            width=width,
            hidden=max(hidden, default=width),
            n_heads=max(len(block.layer.heads) for block in network.blocks),
            head_dim=max(block.layer.head_dim for block in network.blocks),
            n_layers=len(network.tower.blocks),
            n_encoder_layers=len(network.encoder.blocks) if network.encoder else 0,
            n_outputs=n_outputs,
            precision=network.precision,
            attention=frozenset(AttentionKind.of(*each) for each in scorings),
            delta=DeltaSizes(*map(max, zip(*nets))) if nets else None,
            carried=_carried(network.tower),
            in_products=max(map(_in_products, network.blocks)),
            norms_attention=any(block.after.attention_norm is not None for block in network.blocks),
            rounded_bytes=sum(2 * math.prod(each.shape) for each in multiplied if each.array.dtype != jnp.bfloat16),
        )

    @property
    def merged(self) -> int:
        """The width of all heads side by side."""
        return self.n_heads * self.head_dim

    def kept_for(self, selection: Selection) -> dict[Point, int]:
        """The numbers that each token keeps in the largest block because it is cut open at these parts, by point."""
        largest = BlockShape(range(self.n_heads), self.head_dim, self.width, self.hidden)
        kept: dict[Point, int] = {}
        for part in selection.with_hosts().parts:
            kept |= part.kept_values(largest)
        return kept


def _carried(tower: Tower) -> int:
    of_inputs = 0 if tower.layer_inputs is None else tower.layer_inputs.table.shape[1]
    return of_inputs + sum(block.width for block in tower.blocks if block.lends is not None)


def _matrices(tree: PyTree) -> list[Matrix]:
    """List the matrices that a part of a network multiplies outside any loop, which leaves out those of experts."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Matrix | Experts))
    routers = [part.router.weight for part in parts if isinstance(part, Experts)]
    return routers + [part for part in parts if isinstance(part, Matrix)]


def _in_products(block: Block) -> int:
    """Count each matrix's inputs and outputs. Matrices that share their input count it again, so this is the most."""
    return sum(math.prod(matrix.shape[:-1]) + matrix.shape[-1] for matrix in _matrices(block))


@dataclass(frozen=True)
class Footprint:
    """The `working_bytes`, `kept_bytes` and `redoable_bytes` of a `Chain`."""

    working: int
    kept: int
    redoable: int
    changes: ChangeBytes | None
    """What the baseline keeps besides, if reruns are to multiply only the changes."""

    @property
    def wanted(self) -> int:
        """The memory in which any analysis runs on the pack at full speed."""
        for_gradient = 2 * self.kept + 3 * self.working
        if self.changes is None:
            return for_gradient
        return max(for_gradient, self.changes.wanted(self.kept, self.working))

    @classmethod
    def of(cls, sizes: NetworkSizes, study: Study, pack: Pack, with_changes: bool = False) -> "Footprint":
        """Count the numbers that a pack needs, and turn them into bytes. `with_changes` is for `dtype="bfloat16"`."""
        streams = [stream for stream in (pack.live, pack.frozen, pack.encoder) if stream is not None]
        working = max(_logits(sizes, study, pack), *(_one_layer(sizes, stream) for stream in streams))

        n_encoded = 0 if pack.encoder is None else len(pack.encoder.depth)
        token_layers = sizes.n_layers * len(pack.live.depth) + sizes.n_encoder_layers * n_encoded
        # A site's heads and their projection can be computed again. The block's result and any reference cannot.
        redoable = token_layers * (sizes.merged + sizes.width)
        kept = redoable + token_layers * (sizes.width + sizes.merged * _n_references(study))
        # The frozen tokens keep their keys and values in every block, and the encoder's tokens in every other one.
        kept += sizes.n_layers * sizes.merged * (2 * len(pack.frozen.depth) + n_encoded)
        kept += sizes.carried * (len(pack.live.depth) + len(pack.frozen.depth))
        if sizes.delta is not None:
            kept += sizes.n_layers * sizes.delta.inputs * len(pack.frozen.depth)
        if sizes.precision is not Precision.FULL:
            # A weight is widened, or its terms are set side by side, for each product, once for all configurations.
            kept += 2 * sizes.width * sizes.hidden
        if study.selection != HEADS_ONLY:
            # Only a layer whose one site is its heads can compute them again.
            redoable = 0
            kept += token_layers * _kept_for_parts(sizes, study)
            working += (len(pack.live.depth) + n_encoded) * _working_for_parts(sizes, study)
        if counts := [count for _, count in study.selection.feature_counts]:
            n_tokens = len(pack.live.depth) + n_encoded
            # Features are kept as any site's value is.
            kept += n_tokens * sum(counts) * (2 + _n_references(study))
            working += n_tokens * max(counts) * _WORKING_COPIES_OF_FEATURES
        changes = _change_bytes(sizes, study, pack, token_layers) if with_changes else None
        return cls(_BYTES_PER_NUMBER * working, _BYTES_PER_NUMBER * kept, _BYTES_PER_NUMBER * redoable, changes)


def _change_bytes(sizes: NetworkSizes, study: Study, pack: Pack, token_layers: int) -> ChangeBytes:
    for_each_token = sizes.in_products
    if study.selection.edges:
        # On tensor cores, the product that gives each head's change is kept too.
        for_each_token += sizes.merged + sizes.n_heads * sizes.width
    numbers = token_layers * for_each_token
    # A dictionary has a product that encodes, and two that decode.
    n_tokens = max(len(stream.depth) for stream in (pack.live, pack.encoder) if stream is not None)
    numbers += n_tokens * sum(3 * (count + sizes.width) for _, count in study.selection.feature_counts)
    of_dictionaries = sum(3 * 2 * count * sizes.width for _, count in study.selection.feature_counts)
    if pack.encoder is not None:
        # Cross-attention makes its keys and values from the encoder's tokens.
        numbers += sizes.n_layers * len(pack.encoder.depth) * (sizes.width + sizes.merged)
    numbers += 2 * _logits(sizes, study, pack)
    return ChangeBytes(_BYTES_PER_NUMBER * numbers, sizes.rounded_bytes + of_dictionaries)


def _n_references(study: Study) -> int:
    """The number of arrays, each as large as a site's value, that its references take."""
    ablation = study.ablation
    is_prepared_by_token = ablation.needs_counterfactuals or study.references_by_token
    return int(is_prepared_by_token) + int(isinstance(ablation, ComputedAblation))


def _kept_for_parts(sizes: NetworkSizes, study: Study) -> int:
    """The numbers that each token adds in each block, where the block is cut into more steps."""
    # A site keeps what enters it, what leaves it, and its references.
    copies = 2 + _n_references(study)
    if study.selection.edges:
        # Each sender's change is kept too, and for a gradient each receiver's offset.
        streams = 4 * sizes.n_heads + 2
        if sizes.norms_attention:
            streams += 2  # These are the two sums of a `NormedSum`.
        return copies * 3 * (sizes.merged + sizes.width) + streams * sizes.width
    return copies * sum(sizes.kept_for(study.selection).values())


def _working_for_parts(sizes: NetworkSizes, study: Study) -> int:
    """The numbers that each token adds while one configuration runs."""
    if study.selection.edges:
        # All changes exist apart and side by side. Each receiver's stream exists as an offset and normalised.
        streams = 2 * sizes.n_layers * (sizes.n_heads + 1) + 6 * sizes.n_heads
        if sizes.norms_attention:
            # Each receiver has its own input and output of every earlier layer's norm.
            streams += 2 * sizes.n_layers * (sizes.n_heads + 2)
        return streams * sizes.width
    return max(4 * sizes.merged + 2 * sizes.width, *sizes.kept_for(study.selection).values())


def _one_layer(sizes: NetworkSizes, stream: Stream) -> int:
    """The most numbers alive at once: a few copies of the residual stream, and either the MLP's or attention's."""
    n_tokens = len(stream.depth)
    gathered = max(_attention(sizes, blocks) for blocks in (stream.blocks, stream.cross_blocks) if blocks is not None)
    if sizes.delta is not None and stream.sequences is not None:
        n_sequences, length = stream.sequences.rows.shape
        gathered = max(gathered, n_sequences * sizes.delta.working(length))
    streams = (4 * sizes.width + sizes.carried) * n_tokens
    return streams + max(3 * sizes.hidden * n_tokens, 4 * sizes.merged * n_tokens + gathered)


def _attention(sizes: NetworkSizes, blocks: Blocks) -> int:
    n_blocks, n_queries = blocks.rows.shape
    n_keys = sum(part.rows.shape[1] for part in (blocks.own, blocks.earlier) if part is not None)
    n_scores = n_queries * n_keys if blocks.tiling is None else blocks.tiling.size**2
    return n_blocks * (3 * sizes.n_heads * n_scores + sizes.merged * (4 * n_keys + 3 * n_queries))


def _logits(sizes: NetworkSizes, study: Study, pack: Pack) -> int:
    """The most numbers alive at once in the metric."""
    if study.metric is None:
        return 0
    if study.softmax_cancels:
        # Only each answer's row of the output matrix is read, and the stream that it meets.
        return 2 * pack.answers.rows.size * sizes.width
    # A metric that reads no answers has one row for each example, even where examples share their prompt.
    n_rows = len(pack.asked) if study.metric.reads_answers else len(pack.answers.first)
    return min(n_rows, rows_at_once(sizes.n_outputs)) * study.metric.working_numbers(sizes.n_outputs)
