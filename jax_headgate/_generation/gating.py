"""The gates of one block, as a tap for its walk."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import jax
import numpy as np

from .._ablations import Ablation
from .._chains.dictionaries import Decode, Encode
from .._heads import blend
from .._networks.description import ModelDescription
from .._networks.network import Network
from .._parts import Part, Selection
from .._parts.feature_rows import features_in
from .._support.pytrees import Array, PyTree, node, static
from .._transform.gate.dictionary import Dictionary


class GatedModel(Protocol):
    """What a study of text and a study of sounds both say of their gates."""

    @property
    def model(self) -> ModelDescription: ...

    @property
    def selection(self) -> Selection: ...

    @property
    def ablation(self) -> Ablation: ...


@node
class BlockGates:
    """All that is needed to gate one block.

    Each dict has an entry for the name of each part that is gated, and one such as `head:6` for each row of features.
    """

    gates: dict[str, Array]
    """The gates of each part, as `(set, unit)`."""
    means: dict[str, Array | None]
    """The `(unit, dim)` mean of each part, if the ablation has one."""
    arrays: dict[str, PyTree]
    """The ablation's own arrays for each part."""
    dictionaries: dict[str, dict[int, Dictionary]]
    """For each part, the dictionaries of its units, by the index of the unit."""
    selection: Selection = static()
    """The parts that the walk must pass to `tap`, which include the hosts of dictionaries."""
    compute: Callable[[jax.Array, jax.Array | None, PyTree], jax.Array | None] = static()

    def tap(self, part: Part, value: jax.Array) -> jax.Array:
        """Gate a `(row, time, unit, dim)` value. The gates must by now have a set for each row, or one for all rows."""
        for column, dictionary in self.dictionaries.get(part.name, {}).items():
            features, decoded = Encode(column)(dictionary, value)
            gated = self._gated(f"{part.name}:{column}", features)
            [value] = Decode(column)(dictionary, value, features, decoded, gated)
        return self._gated(part.name, value) if part.name in self.gates else value

    def _gated(self, name: str, value: jax.Array) -> jax.Array:
        reference = self.compute(value, self.means[name], self.arrays[name])  # type: ignore[arg-type]
        return blend(value, self.gates[name][:, None], reference)

    def with_gates(self, change: Callable[[Array], Array]) -> "BlockGates":
        return replace(self, gates={name: change(gates) for name, gates in self.gates.items()})


def gates_by_block(
    network: Network,
    study: GatedModel,
    gates: np.ndarray,
    means: Sequence[Array] | None,
    dictionaries: Mapping[str, Dictionary],
) -> list[BlockGates]:
    """Divide `(sets, layers, heads)` gates, and the table of means of each row, among the network's blocks."""
    row_numbers = {layer: row for row, layer in enumerate(network.layout_of_parts(study.selection).layers)}
    tapped, found = study.selection.with_hosts(), []
    for block in network.blocks:
        own = BlockGates({}, {}, {}, {}, tapped, study.ablation.compute)
        layers = {layer.part: layer for layer in filter(None, map(block.row_of, study.selection.parts))}
        for host in filter(None, map(block.row_of, tapped.parts)):
            for column, layer in features_in(host, study.selection):
                layers[f"{host.part}:{column}"] = layer
                own.dictionaries.setdefault(host.part, {})[column] = dictionaries[layer.of]
        for name, layer in layers.items():
            row = row_numbers[layer]
            own.gates[name] = gates[:, row, list(layer.heads)]
            own.means[name] = None if means is None else means[row][0]
            own.arrays[name] = study.ablation.arrays(layer)
        found.append(own)
    return found
