"""Write the chain that runs one pack through a network."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .._calls import project
from .._networks.network import Block, Network, Tower
from .._prompts.study import Study
from .._pytrees import Array, PyTree
from .._references import Recording, Tally, look_up, ungated_copy, with_means, with_references
from .._stages import Call, Key, Site, Stage
from . import steps
from .metrics import Metric
from .packer import Pack, Stream

# Narrowing the last layer costs more programs, so it must save a fair part of the work.
_WORTH_NARROWING = 0.75


class _Draft(NamedTuple):
    """A call that is being written."""

    block: Block | None
    """`None` for an embedding."""
    steps: list[Stage | Site]


class ChainWriter:
    """Each pass has one call for each layer. All embeddings share one more, and the metric joins the last layer's.

    With `narrow`, the last layer may compute only the tokens that are scored.
    """

    def __init__(self, network: Network, pack: Pack, narrow: bool = True) -> None:
        self._network, self._pack = network, pack
        self._narrow = narrow and pack.encoder is None and len(pack.asked) < _WORTH_NARROWING * len(pack.live.depth)
        self.given: dict[Key, PyTree] = {}
        self._rows = {block: row for row, block in enumerate(network.blocks)}
        self._drafts: list[_Draft] = []
        self._n_keys = 0

    def write(self, study: Study, means: Sequence[Array] | None, joined: bool) -> tuple[tuple[Call, ...], Key]:
        """All that a study needs, and the metric's key.

        With `joined`, all passes through a layer are one call. That means fewer calls, but larger programs.
        """
        x = self._forward(self._prefix(), patched=study.ablation == "patch")
        if not self._narrow:
            x = self._add(look_up, x, self._give(self._pack.asked))
        metric = Metric(study.metric, study.softmax_cancels)
        reads = self._give(self._network.readout), x, self._give(self._pack.questions)

        # The passes that the gated one reads from. They are copies of it, and so share its programs.
        others: list[list[Call]] = []
        if study.metric == "kl":
            ungated, in_baseline = ungated_copy(self._calls(), "baseline", {})
            others.append(ungated)
        else:
            output = self._add(metric, *reads)
        if study.ablation == "patch":
            counterfactual, in_counterfactual = ungated_copy(
                self._calls(), "counterfactual", self._counterfactual_inputs()
            )
            others.append(counterfactual)
        if study.metric == "kl":
            output = self._add(metric, *reads, in_baseline[x])

        calls = self._calls()
        if study.ablation == "patch":
            calls = with_references(calls, lambda site: in_counterfactual[site.heads])
        elif means is not None:
            calls = with_means(calls, self.given, means, self._mean_groups)
        return self._arrange([*others, calls], joined), output

    def record(self) -> Recording:
        """A pass whose head outputs are to be averaged."""
        self._forward({}, patched=False)
        calls, tallies = self._arrange([self._calls()], joined=False), []
        for site in (step for call in calls for step in call if isinstance(step, Site)):
            stream = self._stream_of(self._network.blocks[site.layer])
            tallies.append(Tally(site.layer, site.heads, stream.mean_group, stream.mean_weight))
        return Recording(calls, self.given, tallies)

    def _arrange(self, passes: Sequence[Sequence[Call]], joined: bool) -> tuple[Call, ...]:
        """Put the calls of several passes in order, and merge those that go together."""
        merged: dict[Hashable, Call] = {None: ()}
        for index, draft in enumerate(self._drafts):
            for number, calls in enumerate(passes):
                key = draft.block if joined or draft.block is None else (index, number)
                merged[key] = merged.get(key, ()) + calls[index]
        return tuple(call for call in merged.values() if call)

    def _prefix(self) -> dict[Block, Key]:
        """A pass over the frozen tokens. Returns each layer's keys and values."""
        stream, tower = self._pack.frozen, self._network.tower
        kept: dict[Block, Key] = {}
        if len(stream.depth):
            x = self._embed(tower, stream)
            for block in tower.blocks:
                heads, kept[block] = self._new_key(), self._new_key()
                attention, depth, blocks = map(self._give, (block.attention, stream.depth, stream.blocks))
                attend = Stage(steps.attend_and_keep, (attention, x, depth, blocks, None), (heads, kept[block]))
                self._drafts.append(_Draft(block, [attend]))
                # The last layer's is not needed, but leaving it out would take a program of its own.
                x = self._feed(block, x, self._add(project, heads, self._give(block.projection)))
        return kept

    def _forward(self, frozen: dict[Block, Key], patched: bool) -> Key:
        """A pass over the live tokens, with a site in each layer. Returns the last residual stream."""
        x: Key = None
        for tower, stream in ((self._network.encoder, self._pack.encoder), (self._network.tower, self._pack.live)):
            if tower is not None and stream is not None:
                context, x = x, self._embed(tower, stream)
                for block in tower.blocks:
                    x = self._layer(block, x, context, frozen.get(block), patched)
                if tower.norm is not None:
                    x = self._add(steps.apply, self._give(tower.norm), x)
        return x

    def _layer(self, block: Block, x: Key, context: Key, earlier: Key, patched: bool) -> Key:
        """`context` is the encoder's output, and `earlier` the frozen tokens' keys and values."""
        self._drafts.append(_Draft(block, []))
        stream, attention = self._stream_of(block), self._give(block.attention)
        blocks, asked = stream.cross_blocks if block.cross else stream.blocks, None
        if block.cross:
            earlier = self._add(steps.keys_values, attention, context)
        if self._narrowed(block):
            blocks, asked = self._pack.asked_blocks, self._give(self._pack.asked)
        heads = self._add(steps.attend, attention, x, self._give(stream.depth), self._give(blocks), earlier, asked)
        if asked is not None:
            x = self._add(look_up, x, asked)
        if block.layer.heads:
            return self._feed(block, x, self._site(block, heads, patched))
        return self._feed(block, x, self._add(project, heads, self._give(block.projection)))

    def _site(self, block: Block, heads: Key, patched: bool) -> Key:
        stream = self._stream_of(block)
        may_differ = stream.sees_a_change if patched else stream.place > 0
        if patched and self._pack.encoder is not None and block is self._network.tower.blocks[0]:
            # The decoder has the same tokens in both runs, and has not yet read the encoder.
            may_differ = np.zeros_like(may_differ)
        site = Site(
            layer=self._rows[block],
            heads=heads,
            result=self._new_key(),
            example=self._per_token(block, stream.example),
            position=self._per_token(block, stream.place) - 1,
            projection=self._give(block.projection),
            may_differ=self._per_token(block, may_differ),
        )
        self._drafts[-1].steps.append(site)
        return site.result

    def _embed(self, tower: Tower, stream: Stream) -> Key:
        self._drafts.append(_Draft(None, []))
        return self._add(steps.embed, *map(self._give, (tower.embedding, stream.prompt, stream.depth)))

    def _feed(self, block: Block, x: Key, projected: Key) -> Key:
        return self._add(steps.feed, self._give(block.after), self._give(block.bias), x, projected)

    def _counterfactual_inputs(self) -> dict[Key, Key]:
        """Which tokens to read in place of the prompts'. Frozen tokens are mostly the same, and then run only once."""
        pack = self._pack
        streams = [pack.live] if pack.encoder is None else [pack.live, pack.encoder]
        if not np.array_equal(pack.frozen.prompt, pack.frozen.counterfactual):
            streams.append(pack.frozen)
        return {self._give(stream.prompt): self._give(stream.counterfactual) for stream in streams}

    def _mean_groups(self, site: Site) -> np.ndarray:
        block = self._network.blocks[site.layer]
        return self._per_token(block, self._stream_of(block).mean_group)

    def _stream_of(self, block: Block) -> Stream:
        encoder = self._network.encoder
        return self._pack.encoder if self._pack.encoder and encoder and block in encoder.blocks else self._pack.live

    def _narrowed(self, block: Block) -> bool:
        return self._narrow and block is self._network.tower.blocks[-1]

    def _per_token(self, block: Block, values: np.ndarray) -> np.ndarray:
        """A stream's array, for the tokens that this block computes. It stays zero on padding."""
        return values[self._pack.asked] * self._pack.asked_is_real if self._narrowed(block) else values

    def _calls(self) -> list[Call]:
        return [tuple(draft.steps) for draft in self._drafts]

    def _give(self, value: PyTree) -> Key:
        if value is None:
            return None
        self.given[id(value)] = value
        return id(value)

    def _add(self, fn: Callable[..., tuple[PyTree]], *reads: Key) -> Key:
        """Add a stage with one result to the latest call."""
        result = self._new_key()
        self._drafts[-1].steps.append(Stage(fn, reads, (result,)))
        return result

    def _new_key(self) -> Key:
        self._n_keys += 1
        return "value", self._n_keys
