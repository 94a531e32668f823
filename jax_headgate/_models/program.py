"""Write the chain that runs one pack through a network."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .._calls import project
from .._stages import Call, Key, Site, Stage
from . import steps
from .network import Block, Network, Tower
from .packing import Pack, Stream
from .study import Study

# Narrowing the last layer costs more programs, so it must save a fair part of the work.
_WORTH_NARROWING = 0.75


class _Pass(enum.Enum):
    """The passes through the network that a study may need."""

    PREFIX = enum.auto()
    COUNTERFACTUAL_PREFIX = enum.auto()
    COUNTERFACTUAL = enum.auto()
    UNGATED = enum.auto()
    GATED = enum.auto()


class Program:
    """Each pass has one call for each layer. All embeddings share one more, and the metric joins the last layer's.

    Args:
        narrow: let the last layer compute only the tokens that are scored.
        joined: give all passes through a layer one call. That means fewer calls, but larger programs.
    """

    def __init__(self, network: Network, pack: Pack, narrow: bool = True, joined: bool = False) -> None:
        self.network, self.pack = network, pack
        self.narrow = narrow and pack.encoder is None and len(pack.asked) < _WORTH_NARROWING * len(pack.live.tokens)
        self.given: dict[Key, Any] = {}
        self._joined = joined
        self._rows = {block: row for row, block in enumerate(network.blocks)}
        self._embeddings: list[Stage | Site] = []
        self._calls: dict[Hashable, list[Stage | Site]] = {}
        self._current = self._embeddings
        self._n_keys = 0

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(self._embeddings), *map(tuple, self._calls.values())

    def metric(self, study: Study, means: Sequence[Any] | None) -> Key:
        """Add all that a study needs, and return the metric's key."""
        frozen = self._prefix(_Pass.PREFIX)
        references: dict[Block, Key] = {}
        if study.ablation == "patch":
            same = np.array_equal(self.pack.frozen.tokens, self.pack.frozen.other_tokens)
            x, references = self._forward(
                _Pass.COUNTERFACTUAL, frozen if same else self._prefix(_Pass.COUNTERFACTUAL_PREFIX)
            )
            # Nothing reads this, but ending as the next pass does lets the two share their last program.
            if not self._joined:
                self._end(study, x, metric=study.kind != "kl")
        baseline = []
        if study.kind == "kl":
            baseline = [self._end(study, self._forward(_Pass.UNGATED, frozen)[0], metric=False)]
        if means is not None:
            references = {block: self._mean(block, table) for block, table in zip(self.network.blocks, means)}
        x, _ = self._forward(_Pass.GATED, frozen, references, patched=study.ablation == "patch")
        return self._end(study, x, *baseline, metric=True)

    def sums(self, totals: Sequence[Any]) -> list[Key]:
        """Add a pass that adds each layer's head outputs to its `(groups, head, dim)` total. Return the new totals."""
        heads = self._forward(_Pass.UNGATED, {})[1]
        keys: list[Key] = []
        for block, total in zip(self.network.blocks, totals):
            stream = self.stream_of(block)
            self._enter(_Pass.UNGATED, block)
            keys += self._add(
                steps.accumulate, self._give(total), heads[block], *map(self._give, (stream.group, stream.count))
            )
        return keys

    def stream_of(self, block: Block) -> Stream:
        return self.pack.encoder if self.pack.encoder and block.layer.stack == "encoder" else self.pack.live

    def _prefix(self, which: _Pass) -> dict[Block, Key]:
        """Each layer's keys and values for the frozen tokens."""
        stream, tower = self.pack.frozen, self.network.tower
        kept: dict[Block, Key] = {}
        if len(stream.tokens):
            x = self._embed(tower, stream, which)
            for block in tower.blocks:
                self._enter(which, block)
                attention, depth, view = map(self._give, (block.attention, stream.depth, stream.view))
                heads, kept[block] = self._add(steps.attend_and_keep, attention, x, depth, view, None, count=2)
                # The last layer's is not needed either, but leaving it out would take a program of its own.
                x = self._feed(block, x, self._project(block, heads))
        return kept

    def _forward(
        self, which: _Pass, frozen: dict[Block, Key], references: dict[Block, Key] | None = None, patched: bool = False
    ) -> tuple[Key, dict[Block, Key]]:
        """A pass over the live tokens: its end, and each layer's heads."""
        outputs: dict[Block, Key] = {}
        x: Key = None
        for tower, stream in ((self.network.encoder, self.pack.encoder), (self.network.tower, self.pack.live)):
            if tower is None or stream is None:
                continue
            context, x = x, self._embed(tower, stream, which)
            for block in tower.blocks:
                self._enter(which, block)
                attention, depth, earlier = self._give(block.attention), self._give(stream.depth), frozen.get(block)
                view, asked = stream.cross_view if block.cross else stream.view, None
                if block.cross:
                    (earlier,) = self._add(steps.keys_values, attention, context)
                if self._narrowed(block):
                    view, asked = self.pack.asked_view, self._give(self.pack.asked)
                (outputs[block],) = self._add(steps.attend, attention, x, depth, self._give(view), earlier, asked)
                if asked is not None:
                    (x,) = self._add(steps.look_up, x, asked)
                if references is not None and block.layer.heads:
                    projected = self._site(block, outputs[block], references.get(block), patched)
                else:
                    projected = self._project(block, outputs[block])
                x = self._feed(block, x, projected)
            if tower.norm is not None:
                (x,) = self._add(steps.apply, self._give(tower.norm), x)
        return x, outputs

    def _end(self, study: Study, x: Key, *baseline: Key, metric: bool) -> Key:
        """The scored tokens' stream, or with `metric` the metric of it."""
        if not self.narrow:
            (x,) = self._add(steps.look_up, x, self._give(self.pack.asked))
        if not metric:
            return x
        return self._add(study.metric, self._give(self.network.readout), x, self._give(self.pack.questions), *baseline)[
            0
        ]

    def _narrowed(self, block: Block) -> bool:
        return self.narrow and block is self.network.tower.blocks[-1]

    def _per_token(self, block: Block, values: np.ndarray) -> np.ndarray:
        """A stream's array, for the tokens that this block computes. It stays zero on padding."""
        return values[self.pack.asked] * self.pack.asked_is_real if self._narrowed(block) else values

    def _embed(self, tower: Tower, stream: Stream, which: _Pass) -> Key:
        tokens, segments = stream.tokens, stream.segments
        if which in (_Pass.COUNTERFACTUAL, _Pass.COUNTERFACTUAL_PREFIX):
            tokens, segments = stream.other_tokens, stream.other_segments
        self._current = self._embeddings
        return self._add(steps.embed, *map(self._give, (tower.embedding, tokens, stream.depth, segments)))[0]

    def _project(self, block: Block, heads: Key) -> Key:
        return self._add(project, heads, self._give(block.projection))[0]

    def _site(self, block: Block, heads: Key, reference: Key, patched: bool) -> Key:
        stream, (result,) = self.stream_of(block), self._new_keys(1)
        may_differ = stream.sees_a_change if patched else stream.place > 0
        if patched and self.pack.encoder is not None and block is self.network.tower.blocks[0]:
            # The decoder has the same tokens in both runs, and has not yet read the encoder.
            may_differ = np.zeros_like(may_differ)
        site = Site(
            self._rows[block],
            heads,
            result,
            example=self._per_token(block, stream.example),
            position=self._per_token(block, stream.place) - 1,
            reference=reference,
            projection=self._give(block.projection),
            may_differ=self._per_token(block, may_differ),
        )
        self._current.append(site)
        return result

    def _feed(self, block: Block, x: Key, projected: Key) -> Key:
        return self._add(steps.feed, self._give(block.after), self._give(block.bias), x, projected)[0]

    def _mean(self, block: Block, table: Any) -> Key:
        if len(table) == 1:
            return self._give(table)
        self._enter(_Pass.GATED, block)
        rows = self._per_token(block, self.stream_of(block).group)
        return self._add(steps.look_up, self._give(table), self._give(rows))[0]

    def _enter(self, which: _Pass, block: Block) -> None:
        """Add the next steps to the call of this pass and layer."""
        self._current = self._calls.setdefault(block if self._joined else (which, block), [])

    def _give(self, value: Any) -> Key:
        if value is None:
            return None
        self.given[id(value)] = value
        return id(value)

    def _add(self, fn: Callable[..., Any], *reads: Key, count: int = 1) -> tuple[Key, ...]:
        writes = self._new_keys(count)
        self._current.append(Stage(fn, reads, writes))
        return writes

    def _new_keys(self, count: int) -> tuple[Key, ...]:
        self._n_keys += count
        return tuple(("value", number) for number in range(self._n_keys - count, self._n_keys))
