"""A network and a study as a `Source` for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from .._calls import run
from .._engine import Runtime
from .._layout import Layout
from .._pytrees import node, static
from .._stages import Chain, Scope
from .batching import batches
from .network import Network
from .packing import for_means
from .program import Program
from .study import Study


@node
class PromptSource:
    network: Network
    study: Study = static()
    means: tuple[Any, ...] | None = None
    """For each layer, `(groups, head, dim)`."""

    @property
    def layout(self) -> Layout:
        return self.network.layout

    @property
    def examples(self) -> tuple[str, ...]:
        return self.study.labels

    @property
    def positions(self) -> tuple[int, ...]:
        return self.study.positions

    @property
    def causal(self) -> bool:
        return self.network.task == "causal"

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.study.settings

    def chains(self, scope: Scope) -> Sequence[Chain]:
        chains = []
        for packed in batches(self.network, self.study, scope):
            pack = packed.pack
            # An accelerator would wait for the host between small calls. A gradient would redo all in a call.
            program = Program(self.network, pack, joined=scope.forward_only and scope.platform != "cpu")
            output = program.metric(self.study, self.means)
            rows = len((pack.encoder or pack.live).tokens)
            sizes = rows, packed.working_bytes, packed.kept_bytes, packed.redoable_bytes
            chains.append(Chain(program.given, program.calls, output, packed.examples, *sizes))
        return chains

    def with_means(self, runtime: Runtime) -> "PromptSource":
        """Run every sample once, and average each head's output: over all, or by template and position."""
        study, blocks = for_means(self.study), self.network.blocks
        n_groups = len(study.templates) * len(study.positions) or 1
        totals: list[Any] = [np.zeros((n_groups, *block.projection.shape[:2]), np.float32) for block in blocks]
        counts = np.zeros((len(blocks), n_groups), np.float32)
        scope = runtime.scope(range(len(study.samples)), forward_only=True)
        for packed in batches(self.network, study, scope):
            program = Program(self.network, packed.pack, narrow=False)
            keys = program.sums(totals)
            given = dict(zip(program.given, runtime.workers[0].place(list(program.given.values()))))
            values = run(program.calls, given, keep=set(keys))
            totals = [values[key] for key in keys]
            for row, block in enumerate(blocks):
                stream = program.stream_of(block)
                counts[row] += np.bincount(stream.group, stream.count, n_groups)
            # One batch at a time is in memory.
            jax.block_until_ready(totals)
        # On the host, the means belong to no device, and so can follow the experiment to any.
        means = (np.asarray(total) / np.maximum(count, 1)[:, None, None] for total, count in zip(totals, counts))
        return replace(self, means=tuple(means))
