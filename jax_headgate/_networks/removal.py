"""Work out which heads and neurons a pruned copy of a network has, from the names that a user gave."""

import numbers
from collections.abc import Mapping

import jax
import numpy as np

from .._checkpoints.pruned import Kept
from .._parts import HEADS_ONLY, HeadNames, Layout, Name, Part, Selection, gateable_parts, split_names
from .._parts.attention import HEAD
from .._parts.neuron import NEURON
from .._support.arguments import WrongType
from .network import Network

REMOVABLE = (HEAD, NEURON)

# A unit is known by the name of its row, and by its number.
_Unit = tuple[str, int]


class Removal:
    """The heads and neurons to take out of a network, and the factors for those of the rest that are rescaled."""

    def __init__(self, network: Network, names: HeadNames, scales: Mapping[str, float] | None = None) -> None:
        self._network = network
        self._layouts = {HEAD: network.layout_of_parts(HEADS_ONLY)}
        self._removed = {unit for name in split_names(names) for unit in self._find(name)}
        if scales is not None and not isinstance(scales, Mapping):
            raise WrongType('`scales=` takes a dict from names to factors, as in {"9.6": 1.2}')
        self._scales: dict[_Unit, float] = {}
        for name, scale in (scales or {}).items():
            factor = _checked_scale(name, scale)
            self._scales.update(dict.fromkeys(self._find(name), factor))

    def kept(self, part: Part) -> Kept:
        """List the heads, or the neurons, that stay."""
        kept = Kept({}, {})
        for block in self._network.blocks:
            row = block.row_of(part)
            if row is None:
                continue
            name = row.name
            staying = [number for number in row.heads if (name, number) not in self._removed]
            is_whole_mlp = part is NEURON and block.neurons is None and len(staying) == len(row.heads)
            if not is_whole_mlp:
                kept.numbers[block.layer.name] = staying
            factors = np.array([self._scales.get((name, number), 1.0) for number in staying])
            if (factors != 1).any():
                kept.scales[block.layer.name] = factors
        return kept

    def __str__(self) -> str:
        """Count what is removed, as in `3 of 12 heads and 20 of 96 neurons`."""
        counts = []
        for part, layout in self._layouts.items():
            rows = {layer.name for layer in layout.layers}
            count = sum(row in rows for row, _ in self._removed)
            if count or len(self._layouts) == 1:
                counts.append(f"{count:,} of {layout.size:,} {part.unit}s")
        return " and ".join(counts) or "any head or neuron"

    def _find(self, text: str) -> list[_Unit]:
        name = Name.parse(text)
        first_word = name.subject.partition(".")[0]
        part = gateable_parts().get(first_word, HEAD)
        if part not in REMOVABLE or name.ends is not None:
            raise ValueError("prune takes only heads and neurons: leave out the other parts")
        # A pattern such as `*.1` thus means heads alone. Neurons are matched only by a name that says so.
        layout = self._layout(part)
        return [(layout.layers[row].name, number) for row, number in layout.indices([text])]

    def _layout(self, part: Part) -> Layout:
        if part not in self._layouts:
            self._layouts[part] = self._network.layout_of_parts(Selection((part,)))
        return self._layouts[part]


def _checked_scale(name: str, scale: object) -> float:
    """Return a user's scale as a float. It may be one element of an array of gates."""
    if isinstance(scale, np.ndarray | jax.Array) and scale.ndim == 0:
        scale = scale.item()
    if not isinstance(scale, numbers.Real) or not np.isfinite(float(scale)):
        raise ValueError(f"the scale of {name} must be a finite number, not {scale!r}")
    return float(scale)
