"""Which heads a model has, and their names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

DEFAULT_STACK = "attn"

HeadNames = str | Iterable[str | tuple[str, float]]
"""One text such as `"9.6,9.9"`, a list of names, or what `Scores.top` returns."""


def split_names(names: HeadNames) -> list[str]:
    """Each name on its own. A pair's, such as `9.6+9.9`, is two."""
    split = []
    for item in [names] if isinstance(names, str) else names:
        name = item[0] if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], float) else item
        if not isinstance(name, str):
            raise ValueError(f"name a head with text such as '9.10', not {name!r}: as a number, 9.10 is 9.1")
        split += name.replace(",", " ").replace("+", " ").split()
    return split


@dataclass(frozen=True)
class Layer:
    """One row of gates."""

    stack: str
    index: int
    """Counted within the stack."""
    heads: tuple[int, ...]
    """The heads' numbers, ascending. Pruning leaves gaps."""
    head_dim: int
    source: str = field(default="", compare=False)
    """`file:line`, for a layer found in a user's function."""
    shares: int | None = field(default=None, compare=False)
    """The row of the first layer that has the same output projection, if that is an earlier one."""

    @property
    def name(self) -> str:
        return str(self.index) if self.stack == DEFAULT_STACK else f"{self.stack}.{self.index}"


@dataclass(frozen=True, repr=False)
class Layout:
    """A model's attention layers, in execution order. Prints as a table.

    Gates and effects have `shape`: a row per layer, and a column per head number. Head `6` of layer `9`
    is named `"9.6"`, or `"cross.9.6"` in a model with named stacks.

    >>> layout = Layout((Layer("attn", 0, (0, 1), 8), Layer("attn", 1, (0, 1), 8)))
    >>> layout.gates(off=["1.0"]).tolist()
    [[1.0, 1.0], [0.0, 1.0]]
    """

    layers: tuple[Layer, ...]

    @property
    def shape(self) -> tuple[int, int]:
        """`(layers, heads)`."""
        return len(self.layers), max((max(layer.heads, default=0) + 1 for layer in self.layers), default=0)

    @property
    def present(self) -> np.ndarray:
        """`(layers, heads)`, false where a layer has no head of that number."""
        present = np.zeros(self.shape, bool)
        for row, layer in enumerate(self.layers):
            present[row, list(layer.heads)] = True
        return present

    @property
    def names(self) -> list[str]:
        """Every head's name, in the order of `np.argwhere(present)`."""
        return [f"{layer.name}.{head}" for layer in self.layers for head in layer.heads]

    def name(self, row: int, head: int) -> str:
        """The name of the head at `gates[row, head]`."""
        return f"{self.layers[row].name}.{head}"

    def index(self, name: str) -> tuple[int, int]:
        """Where the named head is in an array of gates or effects."""
        if not isinstance(name, str):
            raise ValueError(f"name a head with text such as '9.10', not {name!r}: as a number, 9.10 is 9.1")
        if "@" in name:
            raise ValueError(f"{name!r} names a head at one position, which only ablate takes: leave out the @ part")
        parts = re.fullmatch(r"(?:(.+)\.)?([0-9]+)\.([0-9]+)", name.strip())
        if parts:
            stack, index, head = parts[1] or DEFAULT_STACK, int(parts[2]), int(parts[3])
            for row, layer in enumerate(self.layers):
                if (layer.stack, layer.index) == (stack, index):
                    if head in layer.heads:
                        return row, head
                    raise ValueError(f"unknown head {name!r}: layer {layer.name} has heads {_span(layer.heads)}")
        stacks: dict[str, list[str]] = {}
        for layer in self.layers:
            stacks.setdefault(layer.stack, []).append(layer.name)
        known = ", ".join(f"{names[0]} to {names[-1]}" for names in stacks.values())
        raise ValueError(f"unknown head {name!r}: write LAYER.HEAD, where the layers are {known}")

    def indices(self, names: HeadNames) -> list[tuple[int, int]]:
        """`index` of each of several names, or of one text such as `"9.6,9.9"`, without repeats."""
        return list(dict.fromkeys(map(self.index, split_names(names))))

    def gates(self, *, off: HeadNames | None = None, keep: HeadNames | None = None, scale: float = 0.0) -> np.ndarray:
        """`(layers, heads)` gates: `scale` for the heads in `off`, or for all but those in `keep`; else 1."""
        if off is not None and keep is not None:
            raise ValueError("name the heads to switch off or the heads to keep, not both")
        gates = np.ones(self.shape, np.float32)
        if keep is not None:
            gates[self.present] = scale
            for index in self.indices(keep):
                gates[index] = 1
        if off is not None:
            for index in self.indices(off):
                gates[index] = scale
        return gates

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        rows = [("layer", "heads", "width", "source" if any(layer.source for layer in self.layers) else "")]
        for layer in self.layers:
            count = len(layer.heads)
            gaps = "" if layer.heads == tuple(range(count)) else f" ({_span(layer.heads)})"
            shares = "" if layer.shares is None else f" (shares weights with {self.layers[layer.shares].name})"
            rows.append((layer.name, f"{count}{gaps}", str(layer.head_dim), layer.source + shares))
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _span(heads: tuple[int, ...]) -> str:
    if len(heads) > 2 and heads[-1] - heads[0] == len(heads) - 1:
        return f"{heads[0]} to {heads[-1]}"
    return ", ".join(map(str, heads)) or "none"
