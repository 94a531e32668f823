"""Write the steps of one forward pass of a pack of tokens, with a site for each selected part.

This is the forward pass of `_networks/walk.py` once more, but as stages, so that the engine can rerun only those that a
gate reaches. A block is cut into no more stages than the selected parts need:

    heads        attend ─ [head] ─ feed
    q, heads     queries ─ [q] ─ keys ─ values ─ mix_vectors ─ [head] ─ feed
    heads, MLPs  attend ─ [head] ─ streams ─ branch ─ [mlp] ─ join
    neurons      attend ─ project ─ streams ─ hidden ─ [neuron] ─ from_projected ─ join

Each bracket is a site. The writer knows the points of a block, and takes the parts at each from the selection.
`writer.py` adds the metric and the references, which makes a chain of the pass.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import numpy as np

from .._ablations.passes import look_up
from .._chains.dictionaries import Decode, Encode, site_class
from .._chains.gating import NeuronProjection, ProjectionWeights, project
from .._chains.stages import Call, Key, Site, Stage
from .._networks import layers
from .._networks.block import Block
from .._networks.network import Network, Tower
from .._parts import Layer, Part, Point, part_of
from .._parts.attention import KEY, QUERY, VALUE
from .._parts.feature_rows import features_in
from .._parts.points import BEFORE_HEADS
from .._parts.stream import MLP, OUTPUT
from .._prompts.study import Study
from .._support.pytrees import PyTree
from .._transform.gate.dictionary import Dictionary
from . import steps
from .packer import Pack, Stream

# Narrowing the last layer costs more programs, so it must save a fair part of the work.
_WORTH_NARROWING = 0.75
# Every token gives keys and values, even where only the scored ones need the rest of the layer.
_AT_EVERY_TOKEN = (Point.STREAM, Point.KEYS, Point.VALUES)


class _Draft(NamedTuple):
    """A call that is being written."""

    block: Block | None
    """This is `None` for the call of an embedding."""
    steps: list[Stage | Site]


class SiteTokens(NamedTuple):
    """The tokens that a site gates: all those of a stream, or if it is `narrowed`, only the scored ones."""

    stream: Stream
    narrowed: bool


class ForwardWriter:
    """This writes a pass as a list of calls, with one for each embedding and block. Its sites have no references yet.

    For edges, the sites are put on their senders. With `narrow`, the last block may compute only the tokens that are
    scored.
    """

    def __init__(
        self,
        network: Network,
        pack: Pack,
        study: Study,
        narrow: bool = True,
        dictionaries: Mapping[str, Dictionary] | None = None,
    ) -> None:
        self._dictionaries, self._with_hosts = dictionaries or {}, study.selection.with_hosts()
        self._network, self._pack, self._study, self._selection = network, pack, study, study.selection
        self._narrow = narrow and pack.encoder is None and len(pack.asked) < _WORTH_NARROWING * len(pack.live.depth)
        self._layout = network.layout_of_parts(study.selection)
        self._rows = {layer: row for row, layer in enumerate(self._layout.layers)}
        self.given: dict[Key, PyTree] = {}
        """The weights and inputs that the calls read."""
        self._drafts: list[_Draft] = []
        self._n_keys = 0
        self._tokens_of_row: dict[int, SiteTokens] = {}
        self._receivers: dict[Key, str] = {}
        """For the result of each stage that edges lead into, the name of its row of edges, such as `q.9`."""
        self._layer_inputs: dict[Block, Key] = {}
        self._key_streams: dict[str | None, Key] = {}
        """This and `_layer_inputs` are what the pass that is being written carries beside its stream."""

    def _prefix(self) -> dict[Block, Key]:
        """Write a pass over the frozen tokens, and return the key of what each block keeps, such as keys and values."""
        stream, tower = self._pack.frozen, self._network.tower
        kept: dict[Block, Key] = {}
        if not len(stream.depth):
            return kept
        x = self._embed(tower, stream)
        for block in tower.blocks:
            heads, kept[block] = self._new_key(), self._new_key()
            attention, depth, blocks = map(self._give, (block.attention, stream.depth, stream.blocks))
            self._drafts.append(_Draft(block, []))
            if block.attends:
                reads = attention, x, depth, blocks, None, None, self._share_keys(block, x)
                stage = Stage(steps.attend_and_keep, reads, (heads, kept[block]))
            else:
                sequences = self._give(stream.sequences)
                stage = Stage(steps.recur_and_keep, (attention, x, depth, sequences, None), (heads, kept[block]))
            self._drafts[-1].steps.append(stage)
            # The last block's output is not needed, but leaving it out would take a program of its own.
            projected = self._add(project, heads, self._give(block.projection))
            x = self._add(steps.feed, self._give(block.after), self._give(block.bias), x, projected)
            x = self._end(block, x, None)
        return kept

    def _forward(self, frozen: dict[Block, Key]) -> Key:
        """Write a pass over the live tokens, with its sites, and return the key of the last residual stream."""
        x: Key = None
        for tower, stream in ((self._network.encoder, self._pack.encoder), (self._network.tower, self._pack.live)):
            if tower is None or stream is None:
                continue
            encoded, x = x, self._embed(tower, stream)
            if self._selection.at(Point.EMBEDDING):
                as_one_unit = self._add(steps.Reshape((1, -1)), x)
                gated = self._site(self._layout.layers[0], as_one_unit, SiteTokens(stream, narrowed=False))
                x = self._add(steps.Reshape((-1,)), gated)
            for block in tower.blocks:
                x = self._block(block, x, encoded, frozen.get(block))
            if tower.norm is not None:
                x = self._add(steps.apply, self._give(tower.norm), x)
        return x

    def _scored(self, x: Key) -> Key:
        """Take the last residual stream at the tokens whose logits are needed."""
        asked = self._give(self._pack.asked)
        if not self._narrow:
            x = self._add(look_up, x, asked)
        if self._selection.edges:
            self._drafts.append(_Draft(self._network.blocks[-1], []))
            x = self._add(steps.received, x, asked)
            self._receivers[x] = OUTPUT.name
        return x

    def _block(self, block: Block, x: Key, encoded: Key, earlier: Key) -> Key:
        """Write one block. `encoded` is the encoder's output, and `earlier` has the frozen tokens' keys and values."""
        self._drafts.append(_Draft(block, []))
        asked = self._give(self._pack.asked) if self._is_narrowed(block) else None
        x = self._gate(block, Point.STREAM, x, (block.width,))
        heads = self._attend(block, x, encoded, earlier, asked)
        if asked is not None:
            x = self._add(look_up, x, asked)
        by_head = len(block.layer.heads), block.layer.head_dim
        projected, bias = self._project(block, Point.HEADS, heads, by_head, block.projection), self._give(block.bias)

        if self._is_cut_at(block, Point.ATTENTION_OUTPUT):
            with_bias = self._add(steps.with_bias, projected, bias)
            projected, bias = self._gate(block, Point.ATTENTION_OUTPUT, with_bias, (block.width,)), None
        if self._rows_at(block, Point.MLP_HIDDEN) or self._is_cut_at(block, Point.MLP_OUTPUT):
            x = self._feed_in_steps(block, x, projected, bias, asked)
        else:
            x = self._add(steps.feed, self._give(block.after), bias, x, projected)
        return self._end(block, x, asked)

    def _end(self, block: Block, x: Key, asked: Key) -> Key:
        if block.ending is None:
            return x
        return self._add(steps.end, self._give(block.ending), x, self._layer_inputs.get(block), asked)

    def _share_keys(self, block: Block, x: Key) -> Key:
        """If a block lends its keys and values, note their stream. If it borrows them, return the lender's."""
        if block.lends is not None:
            self._key_streams[block.lends] = self._add(steps.key_stream, self._give(block.attention), x)
        return self._key_streams.get(block.borrows)

    def _attend(self, block: Block, x: Key, encoded: Key, earlier: Key, asked: Key) -> Key:
        """Write a block's attention, up to the outputs of its heads."""
        stream, attention = self._stream_of(block), self._give(block.attention)
        if not block.attends:
            depth, sequences = self._give(stream.depth), self._give(stream.sequences)
            return self._add(steps.recur, attention, x, depth, sequences, earlier, asked)
        blocks = stream.cross_blocks if block.cross else stream.blocks
        depth, blocks_key = self._give(stream.depth), self._give(blocks if asked is None else self._pack.asked_blocks)
        borrowed = self._share_keys(block, x)
        in_steps = self._selection.edges or self._with_hosts.at(*BEFORE_HEADS)
        if not in_steps or not block.layer.heads:
            if block.cross:
                earlier = self._add(steps.keys_values, attention, encoded)
            return self._add(steps.attend, attention, x, depth, blocks_key, earlier, asked, borrowed)

        by_head = len(block.layer.heads), block.layer.head_dim

        def vectors(part: Part, source: Key, tokens: Key, is_normed: bool) -> Key:
            made = self._receive(block, part, steps.Vectors(part.name, is_normed), attention, source, tokens)
            return self._gate(block, part.point, made, by_head)

        q = vectors(QUERY, x, asked, is_normed=False)
        normed = encoded if block.cross else borrowed
        k, v = (vectors(part, x if normed is None else normed, None, normed is not None) for part in (KEY, VALUE))
        mixed = self._add(steps.mix_vectors, *steps.MixKeys(attention, q, k, v, depth, blocks_key, asked, earlier))
        mixed = self._gate(block, Point.PATTERN, mixed, by_head)
        if block.softmax_attention.output_gate is None:
            return mixed
        return self._add(steps.gate_output, attention, mixed, x, asked)

    def _project(
        self, block: Block, point: Point, units: Key, shape: tuple[int, int], projection: ProjectionWeights
    ) -> Key:
        """Gate a block's heads or neurons, which have `shape` for each token, and project them."""
        rows = self._rows_at(block, point)
        if [_unit_shape(row) for row in rows] == [shape] and not self._features_at(block, point):
            # A site that has the projection lets the engine project just one unit's change.
            return self._block_site(block, rows[0], units, self._give(projection))
        return self._add(project, self._gate(block, point, units, shape), self._give(projection))

    def _feed_in_steps(self, block: Block, x: Key, projected: Key, bias: Key, asked: Key) -> Key:
        """Write what follows attention, with the MLP as a stage of its own."""
        after, stream, read = self._give(block.after), self._new_key(), self._new_key()
        self._drafts[-1].steps.append(Stage(steps.streams, (after, bias, x, projected), (stream, read)))
        if self._selection.edges:
            # The MLP's edges come from this layer's heads too, so there must be room for a call between them.
            self._drafts.append(_Draft(block, []))

        if self._rows_at(block, Point.MLP_HIDDEN):
            hidden, by_neuron = self._add(steps.hidden, after, read), (block.after.n_hidden or 0, 1)
            down = cast(layers.MLP, block.after.mlp).down
            projection = NeuronProjection(down.weight, down.input_axis)
            projected = self._project(block, Point.MLP_HIDDEN, hidden, by_neuron, projection)
            added = self._add(steps.from_projected, after, projected)
        else:
            added = self._receive(block, MLP, steps.branch, after, read, asked)
        return self._add(steps.join, after, stream, self._gate(block, Point.MLP_OUTPUT, added, (1, block.width)))

    def _rows_at(self, block: Block, point: Point) -> list[Layer]:
        """The rows of gates that a block has at a point. A layer whose heads are all pruned has nothing to gate."""
        rows = [block.row_of(part) for part in self._selection.at(point) if part.in_each_layer]
        return [row for row in rows if row is not None and row.heads]

    def _features_at(self, block: Block, point: Point) -> list[tuple[Layer, int, Layer]]:
        """The rows of features that a block has at a point, each after its host's row and its index in that row."""
        hosts = filter(None, map(block.row_of, self._with_hosts.at(point))) if self._selection.hosts else ()
        return [(host, column, row) for host in hosts for column, row in features_in(host, self._selection)]

    def _is_cut_at(self, block: Block, point: Point) -> bool:
        return bool(self._rows_at(block, point) or self._features_at(block, point))

    def _gate_features(self, block: Block, row: Layer, column: int, host: Key) -> Key:
        """Add the site of a dictionary's features, between the stages that encode and decode one unit of `host`."""
        dictionary, features, decoded = self._give(self._dictionaries[row.of]), self._new_key(), self._new_key()
        self._drafts[-1].steps.append(Stage(Encode(column), (dictionary, host), (features, decoded)))
        return self._add(Decode(column), dictionary, host, features, decoded, self._block_site(block, row, features))

    def _gate(self, block: Block, point: Point, value: Key, shape: tuple[int, ...]) -> Key:
        """Add a site for each selected part at a point. The value has `shape` for each token, and so has the result."""
        for host, column, row in self._features_at(block, point):
            by_unit = self._add(steps.Reshape(_unit_shape(host)), value)
            value = self._add(steps.Reshape(shape), self._gate_features(block, row, column, by_unit))
        for row in self._rows_at(block, point):
            if _unit_shape(row) == shape:
                value = self._block_site(block, row, value)
            else:
                by_unit = self._add(steps.Reshape(_unit_shape(row)), value)
                value = self._add(steps.Reshape(shape), self._block_site(block, row, by_unit))
        return value

    def _block_site(self, block: Block, row: Layer, value: Key, projection: Key = None) -> Key:
        point, stream, encoder = part_of(row).point, self._stream_of(block), self._pack.encoder
        if encoder is not None and block.cross and point in (Point.KEYS, Point.VALUES):
            stream = encoder
        tokens = SiteTokens(stream, self._is_narrowed(block) and point not in _AT_EVERY_TOKEN)
        # A decoder has the same tokens in both runs, and its first block has not yet read the encoder.
        same_in_both = encoder is not None and block is self._network.tower.blocks[0]
        return self._site(row, value, tokens, projection, same_in_both)

    def _site(
        self, row: Layer, value: Key, tokens: SiteTokens, projection: Key = None, same_in_both: bool = False
    ) -> Key:
        number, stream = self._rows[row], tokens.stream
        self._tokens_of_row[number] = tokens
        may_differ = stream.place > 0
        if self._study.ablation.changes_only_differences:
            may_differ = stream.sees_a_change & (not same_in_both)
        site = site_class(part_of(row))(
            layer=number,
            heads=value,
            result=self._new_key(),
            example=self._per_token(tokens, stream.example),
            position=self._per_token(tokens, stream.place) - 1,
            projection=projection,
            may_differ=self._per_token(tokens, may_differ),
            part=part_of(row),
        )
        self._drafts[-1].steps.append(site)
        return site.result

    def _receive(self, block: Block, receiver: Part, fn: Callable[..., tuple[PyTree]], *reads: Key) -> Key:
        """Add the stage in which a part reads the residual stream, and note it as the end of that part's edges."""
        result, row = self._add(fn, *reads), block.row_of(receiver)
        assert row is not None
        self._receivers[result] = row.name
        return result

    def _embed(self, tower: Tower, stream: Stream) -> Key:
        self._drafts.append(_Draft(None, []))
        x = self._add(steps.embed, *map(self._give, (tower.embedding, stream.prompt, stream.depth)))
        if tower.layer_inputs is not None:
            self._layer_inputs = {block: self._new_key() for block in tower.blocks}
            reads = self._give(tower.layer_inputs), self._give(stream.prompt), x
            self._drafts[-1].steps.append(Stage(steps.layer_inputs, reads, tuple(self._layer_inputs.values())))
        return x

    def _stream_of(self, block: Block) -> Stream:
        encoder = self._network.encoder
        if self._pack.encoder is not None and encoder is not None and block in encoder.blocks:
            return self._pack.encoder
        return self._pack.live

    def _is_narrowed(self, block: Block) -> bool:
        return self._narrow and block is self._network.tower.blocks[-1]

    def _per_token(self, tokens: SiteTokens, values: np.ndarray) -> np.ndarray:
        """Take one of a stream's arrays at the tokens that a site gates. The result stays zero on padding."""
        return values[self._pack.asked] * self._pack.asked_is_real if tokens.narrowed else values

    def _calls(self) -> list[Call]:
        return [tuple(draft.steps) for draft in self._drafts]

    def _give(self, value: PyTree) -> Key:
        """Add a weight or an input to `given`, and return its key. The same object always gets the same key."""
        if value is None:
            return None
        self.given[id(value)] = value
        return id(value)

    def _add(self, fn: Callable[..., tuple[PyTree]], *reads: Key) -> Key:
        """Add a stage with one result to the latest call, and return the key of that result."""
        result = self._new_key()
        self._drafts[-1].steps.append(Stage(fn, reads, (result,)))
        return result

    def _new_key(self) -> Key:
        self._n_keys += 1
        return "value", self._n_keys


def _unit_shape(row: Layer) -> tuple[int, int]:
    return len(row.heads), row.head_dim
