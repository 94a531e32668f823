"""A network and a study as a `Source` for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._layout import Layout
from .._stages import Chain, Scope, run
from .batching import batches
from .layers import node, static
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
            program = Program(self.network, pack)
            output = program.metric(self.study, self.means)
            rows = len((pack.encoder or pack.live).tokens)
            sizes = rows, packed.working_bytes, packed.kept_bytes
            chains.append(Chain(program.given, tuple(program.steps), output, packed.examples, *sizes))
        return chains

    def with_means(self, scope: Scope) -> "PromptSource":
        """Run every sample once, and average each head's output: over all, or by template and position."""
        study, blocks = for_means(self.study), self.network.blocks
        n_groups = len(study.templates) * len(study.positions) or 1
        totals: list[Any] = [jnp.zeros((n_groups, *block.projection.shape[:2]), jnp.float32) for block in blocks]
        counts = np.zeros((len(blocks), n_groups), np.float32)
        for packed in batches(self.network, study, scope):
            program = Program(self.network, packed.pack, narrow=False)
            heads = program.forward(False, {})[1]
            values = run(program.steps, program.given, keep=set(heads.values()))
            for row, block in enumerate(blocks):
                stream = program.stream_of(block)
                totals[row] = _accumulate(totals[row], values[heads[block]], stream.group, stream.count)
                counts[row] += np.bincount(stream.group, stream.count, n_groups)
            jax.block_until_ready(totals)
        return replace(self, means=tuple(total / np.maximum(n, 1)[:, None, None] for total, n in zip(totals, counts)))


@partial(jax.jit, donate_argnums=0)
def _accumulate(total: jax.Array, heads: jax.Array, group: jax.Array, count: jax.Array) -> jax.Array:
    weighted = heads.astype(jnp.float32) * count[:, None, None]
    return total + weighted.sum(0, keepdims=True) if len(total) == 1 else total.at[group].add(weighted)
