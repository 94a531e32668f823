"""A whole model as a pytree, and its plain forward pass over a padded batch."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

from .._chains.precision import Precision
from .._parts import EDGES, Layer, Layout, Part, Point, Selection
from .._parts.edges import EdgeLayout
from .._parts.layer import DEFAULT_STACK
from .._parts.layout import with_feature_rows
from .._parts.stream import EMBEDDING
from .._support.pytrees import node, static
from .._transform import mark_layer
from .._transform.gate.dictionary import with_feature_counts
from .block import Block
from .carried import LayerInputs, first_carried
from .layers import Embedding, Norm, Readout
from .padded import Encoded, Padded, PaddedTokens, embed
from .walk import walk

Task = Literal["causal", "masked", "classifier", "seq2seq"]


@node
class Tower:
    """An embedding and the blocks after it: a whole encoder, or a whole decoder."""

    embedding: Embedding
    blocks: tuple[Block, ...]
    causal: bool = static()
    norm: Norm | None = None
    """The last step of an encoder that has a decoder after it."""
    layer_inputs: LayerInputs | None = None

    def __call__(self, batch: Padded, encoded: Encoded | None, selection: Selection) -> jax.Array:
        """Return the last `(batch, time, width)` stream. The selected parts are marked, so that `gated` finds them."""
        x, tokens = embed(self.embedding, batch), PaddedTokens(batch.mask, encoded, self.causal)
        carried = first_carried(self.layer_inputs, batch.tokens, x)
        for block in self.blocks:
            values = walk(block, x, tokens, selection, partial(_marked, block), carried)
            x, carried = values.stream, values.carried
        return x if self.norm is None else self.norm(x)


def _marked(block: Block, part: Part, array: jax.Array) -> jax.Array:
    # The transform could not find these by itself: products may be split into terms, and attention into tiles. Nor
    # could it know the names of stacks, or the numbers of the heads that pruning has left.
    row = block.row_of(part)
    assert row is not None
    return mark_layer(array, row, block.neurons)


@node
class Network:
    """A whole model. Its `tower` feeds the readout, so in a model that has an `encoder`, it is the decoder."""

    task: Task = static()
    tower: Tower
    readout: Readout
    context: int = static()
    """The most tokens in a sequence."""
    encoder: Tower | None = None
    labels: tuple[str, ...] = static(default=())
    """The names of a classifier's outputs."""
    start_token: int | None = static(default=None)
    """The beginning-of-sequence token, or the decoder's first input."""
    end_token: int | None = static(default=None)
    family: str = static(default="")
    """The `model_type` of its config."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.encoder.blocks if self.encoder else ()) + self.tower.blocks

    @property
    def precision(self) -> Precision:
        return self.readout.weight.precision

    @property
    def layout(self) -> Layout:
        """The layout of the heads alone."""
        return Layout(tuple(block.layer for block in self.blocks))

    @property
    def attending_layout(self) -> Layout:
        """The layout of the heads that have attention patterns, which leaves out the layers that are delta nets."""
        return Layout(tuple(block.layer for block in self.blocks if block.attends))

    def layout_of_parts(self, selection: Selection) -> Layout:
        """A layout with a row for each selected part in each block. For edges, these parts are the senders."""
        if selection.hosts:
            return with_feature_rows(self.layout_of_parts(selection.with_hosts()), self.counted(selection))
        rows = []
        if EMBEDDING in selection.parts:
            rows.append(Layer(DEFAULT_STACK, 0, (0,), self.blocks[0].width, part=EMBEDDING.name))
        parts = [part for part in selection.parts if part.in_each_layer]
        # A mixture may have some plain MLPs too. Gating only their neurons would pass for gating all of the model's.
        has_experts = any(block.after.has_mlp and block.after.n_hidden is None for block in self.blocks)
        if has_experts and selection.at(Point.MLP_HIDDEN):
            raise ValueError(
                f"this {self.family} model is a mixture of experts, whose neurons cannot be gated, since each token "
                'runs other ones: gate each layer\'s experts together, with `parts="mlp"`'
            )
        for block in self.blocks:
            rows += [row for row in map(block.row_of, parts) if row is not None]
        for part in parts:
            if not any(row.part == part.name for row in rows):
                raise ValueError(f"no layer of this {self.family} model has the part {part.name}")
        return Layout(tuple(rows))

    def counted(self, selection: Selection) -> Selection:
        """Check a selection's dictionaries against this network, and return it with their numbers of features."""
        if selection.feature_counts or not selection.features:
            return selection
        return with_feature_counts(selection, self.layout_of_parts(selection.with_hosts()))

    def layout_of_gates(self, selection: Selection) -> Layout:
        """The layout of an experiment that gates this selection."""
        return self.edge_layout() if selection.edges else self.layout_of_parts(selection)

    def edge_layout(self) -> EdgeLayout:
        """The layout of all edges. This refuses a model whose stream is not the sum of what its layers add."""
        is_vision_transformer = self.encoder is None and not isinstance(self.tower.embedding, Embedding)
        if self.task != "causal" and not is_vision_transformer:
            raise ValueError(f"{self.family} has no edges: they are for decoder-only models")
        if not all(block.after.keeps_sums for block in self.blocks):
            raise ValueError(
                f"{self.family} has no edges: its residual stream is not the sum of what its layers add. Gate what "
                'each head reads instead, with `parts="q,k,v"`'
            )
        if not all(block.attends for block in self.blocks):
            raise ValueError(
                f"{self.family} has no edges: they are not implemented for delta-net layers. Gate whole heads and "
                'MLPs, with `parts="head,mlp"`'
            )
        return EdgeLayout.of(self.layout_of_parts(EDGES), parallel=self.blocks[0].after.parallel)


@dataclass(frozen=True)
class Forward:
    """A network's forward pass with some parts marked. It is hashable, so that each selection is compiled once."""

    selection: Selection

    def __call__(self, network: Network, prompt: Padded, decoder_tokens: jax.Array | None) -> jax.Array:
        """Return the logits of every token, or for a classifier, of every row."""
        if network.encoder is None or decoder_tokens is None:
            x = network.tower(prompt, None, self.selection)
        else:
            encoded = Encoded(network.encoder(prompt, None, self.selection), prompt.mask)
            decoder = Padded(decoder_tokens, jnp.ones(decoder_tokens.shape, bool), jnp.zeros_like(decoder_tokens))
            x = network.tower(decoder, encoded, self.selection)
        if network.task == "classifier":
            first_real = prompt.mask.argmax(axis=1)
            x = jnp.take_along_axis(x, first_real[:, None, None], axis=1)[:, 0]
        return network.readout(x)
