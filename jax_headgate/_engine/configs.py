"""Stacks of gate configurations. A sweep's are too many to hold as one array, so it has its own kind."""

from dataclasses import dataclass

import numpy as np

from .._layout import Layout
from .._stages import Gates


def full_gates(gates: Gates, layout: Layout, examples: int, positions: int, stacked: bool = False) -> Gates:
    """Check a user's gates, and give them both an example axis and a position axis.

    `examples` and `positions` are the experiment's counts. If `stacked`, the gates have a first axis of configurations.
    """
    shape = gates.shape[stacked:]
    extra = (1,) * (4 - len(shape)) + shape[2:]
    fits = 2 <= len(shape) <= 4 and shape[:2] == layout.shape
    if not (fits and extra[0] in (1, examples) and extra[1] in (1, positions)):
        layers, heads = layout.shape
        start = f"{'configs, ' if stacked else ''}{layers}, {heads}"
        raise ValueError(
            f"gates must have shape ({start}), ({start}, {positions}) to vary by position, or "
            f"({start}, {examples}, {positions} or 1) to vary by example, not {gates.shape}"
        )
    return gates.reshape(*gates.shape[: stacked + 2], *extra)


@dataclass(frozen=True)
class Dense:
    """Any configurations: `(configs, layers, heads, examples or 1, positions or 1)`."""

    array: np.ndarray

    def __len__(self) -> int:
        return len(self.array)

    @property
    def by_example(self) -> bool:
        return self.array.shape[3] > 1

    @property
    def n_positions(self) -> int:
        return self.array.shape[4]

    @property
    def by_position(self) -> bool:
        return self.n_positions > 1

    def first_positions(self) -> np.ndarray:
        """For each configuration, the first position at which a gate is not 1."""
        return (self.array != 1).any(axis=(1, 2, 3)).argmax(axis=1)

    def touches(self, layer: int, movable: np.ndarray) -> np.ndarray:
        """Which configurations gate a `(heads, positions or 1)` entry of `layer` that is `movable`."""
        return ((self.array[:, layer] != 1).any(axis=2) & movable).any(axis=(1, 2))

    def gated_layers(self, configs: np.ndarray) -> set[int]:
        """The layers in which any of these configurations has a gate that is not 1."""
        return set(np.flatnonzero((self.array[configs] != 1).any(axis=(0, 2, 3, 4))).tolist())

    def gates(self, configs: np.ndarray, layer: int) -> np.ndarray:
        """`(configs, heads, examples or 1, positions or 1)`."""
        return self.array[configs, layer]

    def only_heads(self, configs: np.ndarray, layer: int) -> np.ndarray | None:
        """The one head of `layer` that each configuration gates; `None` if any gates several."""
        gated = (self.array[configs, layer] != 1).any(axis=(2, 3))
        return gated.argmax(axis=1) if (gated.sum(axis=1) == 1).all() else None


@dataclass(frozen=True)
class Singles:
    """Configurations that each ablate one head, everywhere or at one position. Methods as in `Dense`."""

    layers: np.ndarray
    heads: np.ndarray
    positions: np.ndarray
    n_heads: int
    n_positions: int
    by_example = False

    @classmethod
    def of(cls, heads: np.ndarray, n_heads: int, n_positions: int = 1) -> "Singles":
        """For each `(row, head)` in `heads`, one configuration for each position."""
        layers, numbers = np.repeat(heads, n_positions, axis=0).T
        return cls(layers, numbers, np.tile(np.arange(n_positions), len(heads)), n_heads, n_positions)

    def __len__(self) -> int:
        return len(self.layers)

    @property
    def by_position(self) -> bool:
        return self.n_positions > 1

    def first_positions(self) -> np.ndarray:
        return self.positions

    def touches(self, layer: int, movable: np.ndarray) -> np.ndarray:
        return (self.layers == layer) & movable[self.heads, self.positions]

    def gated_layers(self, configs: np.ndarray) -> set[int]:
        return set(self.layers[configs].tolist())

    def gates(self, configs: np.ndarray, layer: int) -> np.ndarray:
        (here,) = np.nonzero(self.layers[configs] == layer)
        gates = np.ones((len(configs), self.n_heads, 1, self.n_positions), np.float32)
        gates[here, self.heads[configs[here]], 0, self.positions[configs[here]]] = 0
        return gates

    def only_heads(self, configs: np.ndarray, layer: int) -> np.ndarray | None:
        return self.heads[configs] if (self.layers[configs] == layer).all() else None


Configs = Dense | Singles
