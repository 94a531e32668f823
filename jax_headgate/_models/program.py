"""Write the chain that runs one pack through a network."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._stages import Key, Site, Stage
from . import steps
from .network import Block, Network, Tower
from .packing import Pack, Stream
from .study import Study

# Narrowing the last layer costs two more programs, so it must save a fair part of the work.
_WORTH_NARROWING = 0.75


class Program:
    """`narrow` lets the last layer compute only the tokens that are scored."""

    def __init__(self, network: Network, pack: Pack, narrow: bool = True) -> None:
        self.network, self.pack = network, pack
        self.narrow = narrow and pack.encoder is None and len(pack.asked) < _WORTH_NARROWING * len(pack.live.tokens)
        self.given: dict[Key, Any] = {}
        self.steps: list[Stage | Site] = []
        self._rows = {block: row for row, block in enumerate(network.blocks)}

    def give(self, value: Any) -> Key:
        self.given[id(value)] = value
        return id(value)

    def add(self, fn: Callable[..., Any], *reads: Key, count: int = 1) -> tuple[Key, ...]:
        writes = tuple((len(self.steps), index) for index in range(count))
        self.steps.append(Stage(fn, reads, writes))
        return writes

    def metric(self, study: Study, means: Sequence[Any] | None) -> Key:
        """Add all that a study needs, and return the metric's key."""
        frozen = self.prefix(False)
        references: dict[Block, Key] = {}
        if study.ablation == "patch":
            same = np.array_equal(self.pack.frozen.tokens, self.pack.frozen.other_tokens)
            references = self.forward(True, frozen if same else self.prefix(True))[1]
        elif means is not None:
            references = {block: self._mean(block, table) for block, table in zip(self.network.blocks, means)}
        baseline = [self._scored(self.forward(False, frozen)[0])] if study.kind == "kl" else []
        x = self._scored(self.forward(False, frozen, references)[0])
        return self.add(study.metric, self.give(self.network.readout), x, self.give(self.pack.questions), *baseline)[0]

    def stream_of(self, block: Block) -> Stream:
        encoder = self.network.encoder
        return self.pack.encoder if self.pack.encoder and encoder and block in encoder.blocks else self.pack.live

    def prefix(self, other: bool) -> dict[Block, Key]:
        """Each layer's keys and values for the frozen tokens, of the counterfactual if `other`."""
        stream, tower, kept = self.pack.frozen, self.network.tower, dict[Block, Key]()
        if len(stream.tokens):
            x = self._embed(tower, stream, other)
            for block in tower.blocks:
                reads = (
                    self.give(block.attention),
                    x,
                    self.give(stream.depth),
                    self.give(stream.view),
                    self.give(None),
                )
                heads, kept[block] = self.add(steps.attend_and_keep, *reads, count=2)
                if block is not tower.blocks[-1]:
                    x = self._feed(block, x, self._project(block, heads))
        return kept

    def forward(
        self, other: bool, frozen: dict[Block, Key], references: dict[Block, Key] | None = None
    ) -> tuple[Key, dict[Block, Key]]:
        """A pass over the live tokens, gated unless `references` is `None`: its end, and each layer's heads."""
        outputs: dict[Block, Key] = {}
        x: Key = None
        for tower, stream in (
            (self.network.encoder, self.pack.encoder),
            (self.network.tower, self.pack.live),
        ):
            if tower is None or stream is None:
                continue
            context, x = x, self._embed(tower, stream, other)
            for block in tower.blocks:
                attention, earlier = self.give(block.attention), frozen.get(block, self.give(None))
                if block.cross:
                    (earlier,) = self.add(steps.keys_values, attention, context)
                asked = [self.give(self.pack.asked)] if self._narrowed(block) else []
                view = self.pack.asked_view if asked else stream.cross_view if block.cross else stream.view
                (heads,) = self.add(
                    steps.attend, attention, x, self.give(stream.depth), self.give(view), earlier, *asked
                )
                outputs[block] = heads
                gated = references is not None and block.layer.heads
                projected = self._site(block, heads, references) if gated else self._project(block, heads)
                x = self._feed(block, x, projected, *asked)
            if tower.norm is not None:
                (x,) = self.add(steps.apply, self.give(tower.norm), x)
        return x, outputs

    def _narrowed(self, block: Block) -> bool:
        return self.narrow and block is self.network.tower.blocks[-1]

    def _per_token(self, block: Block, values: np.ndarray) -> np.ndarray:
        return values[self.pack.asked] if self._narrowed(block) else values

    def _embed(self, tower: Tower, stream: Stream, other: bool) -> Key:
        tokens, segments = (stream.other_tokens, stream.other_segments) if other else (stream.tokens, stream.segments)
        return self.add(steps.embed, *map(self.give, (tower.embedding, tokens, stream.depth, segments)))[0]

    def _project(self, block: Block, heads: Key) -> Key:
        return self.add(steps.project_plainly, heads, self.give(block.projection))[0]

    def _site(self, block: Block, heads: Key, references: Any) -> Key:
        stream, result = self.stream_of(block), (len(self.steps), 0)
        example, position = self._per_token(block, stream.example), self._per_token(block, stream.place) - 1
        projection = self.give(block.projection)
        self.steps.append(Site(self._rows[block], heads, result, example, position, references.get(block), projection))
        return result

    def _feed(self, block: Block, x: Key, projected: Key, *asked: Key) -> Key:
        return self.add(steps.feed, self.give(block.after), self.give(block.bias), x, projected, *asked)[0]

    def _mean(self, block: Block, table: Any) -> Key:
        if len(table) == 1:
            return self.give(table)
        rows = self._per_token(block, self.stream_of(block).group)
        return self.add(steps.look_up, self.give(table), self.give(rows))[0]

    def _scored(self, x: Key) -> Key:
        return x if self.narrow else self.add(steps.look_up, x, self.give(self.pack.asked))[0]
