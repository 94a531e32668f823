"""A network and a study as a `Source` for the engine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np

from .._checkpoints.loading import checkpoint_digest
from .._digest import digest
from .._engine import Devices, show_bytes
from .._layout import Layout
from .._networks.network import Network
from .._prompts.doubts import doubts
from .._prompts.study import Study
from .._pytrees import Array, node, static
from .._references import average
from .._stages import Chain, ChainRequest
from .batching import make_batches
from .footprint import NetworkSizes
from .writer import ChainWriter


@node
class PromptSource:
    network: Network
    study: Study = static()
    sizes: NetworkSizes = static()
    means: tuple[Array, ...] | None = None
    """For each layer, `(groups, head, dim)`."""

    @classmethod
    def of(cls, network: Network, study: Study) -> "PromptSource":
        return cls(network, study, NetworkSizes.of(network))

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
    def settings(self) -> Mapping[str, object]:
        return {**self.study.settings, "dtype": self.network.precision.dtype.name}

    def chains(self, request: ChainRequest) -> Sequence[Chain]:
        # An accelerator would wait for the host between small calls. A gradient would redo all in a call.
        joined = request.forward_only and request.platform != "cpu"
        chains = []
        for batch in make_batches(self.sizes, self.study, request):
            writer = ChainWriter(self.network, batch.pack)
            calls, output = writer.write(self.study, self.means, joined)
            chain = Chain(
                given=writer.given,
                calls=calls,
                output=output,
                examples=batch.examples,
                rows=len((batch.pack.encoder or batch.pack.live).depth),
                working_bytes=batch.footprint.working,
                kept_bytes=batch.footprint.kept,
                redoable_bytes=batch.footprint.redoable,
            )
            chains.append(chain)
        return chains

    def with_means(self, devices: Devices) -> "PromptSource":
        """Run every sample once, and average each head's output: over all, or by template and position."""
        study = self.study.of_counterfactuals() if self.study.ablation == "template" else self.study
        shapes = [(study.n_groups, len(layer.heads), layer.head_dim) for layer in self.layout.layers]
        # The totals are held twice while they are added to, and the means have a copy on the host.
        table_bytes = 2 * 4 * sum(map(math.prod, shapes))
        if table_bytes >= devices.memory:
            raise MemoryError(
                f"the means need {show_bytes(table_bytes)}, but the budget leaves {show_bytes(devices.memory)} "
                "beside the weights: raise `memory=`, or use fewer templates"
            )
        request = devices.request(range(len(study.samples)), forward_only=True)
        batches = make_batches(self.sizes, study, replace(request, memory=request.memory - table_bytes))
        devices.require_bytes(table_bytes + max(batch.footprint.working for batch in batches))
        recordings = (ChainWriter(self.network, batch.pack, narrow=False).record() for batch in batches)
        return replace(self, means=average(recordings, shapes, devices.workers[0].place))

    def identity(self) -> bytes:
        # Hashing weights takes a second for each gigabyte, so it is left for those that have been edited.
        weights = checkpoint_digest(self.network) or digest(
            jax.tree.structure(self.network), *jax.tree.leaves(self.network)
        )
        metric = self.study.metric if isinstance(self.study.metric, str) else self.study.metric.as_text()
        return digest(
            weights, self.network.precision, self.study.samples, self.study.row_indices, self.study.ablation, metric
        )

    def position_tokens(self) -> list[str] | None:
        study = self.study
        try:
            tokens = study.spell(study.samples[0].prompt.tokens)
        except ValueError:
            return None  # Prompts that are token ids need no tokenizer, and the checkpoint may have none.
        return [""] * (study.longest - len(tokens)) + tokens + [""] * (len(study.positions) - study.longest)

    def doubts(self, baseline: np.ndarray) -> list[str]:
        return doubts(self.study, baseline)
