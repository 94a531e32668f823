"""`Layer`, which is one row of gates, and `Unit`, which is what one gate in such a row belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .attention import HEAD
from .features import feature_part
from .part import Part, part_named

DEFAULT_STACK = "attn"
"""The stack of a model that has only one. Names leave it out."""


@dataclass(frozen=True)
class Layer:
    """One row of a `Layout`: the heads of one attention layer, or one other part of a layer.

    >>> layer = hg.load_model(CHECKPOINT).layout.layers[1]
    >>> layer.name, layer.heads, layer.name_of(2)
    ('1', (0, 1, 2, 3), '1.2')

    Attributes:
        stack: the stack of layers that this one is in, such as `"encoder"`. Most models have only `"attn"`.
        index: the number of the layer within its stack.
        heads: the numbers of the heads, ascending. Pruning leaves gaps. A whole part, such as an MLP, has only 0.
        head_dim: the width of one head.
        source: the `file:line` of a layer that was found in a user's function.
        shares: the row of an earlier layer that has the same output projection, if there is one.
        part: what the row gates, such as `"head"`, `"mlp"` or `"q"`.
    """

    stack: str
    index: int
    heads: Sequence[int]
    head_dim: int
    source: str = field(default="", compare=False)
    shares: int | None = field(default=None, compare=False)
    part: str = field(default=HEAD.name, kw_only=True)
    # Only a `FeatureRow` has a host, so this is no field of other rows, and is not stored with them.
    of = ""

    @property
    def name(self) -> str:
        """The name of the row, such as `"9"`, `"cross.9"` or `"mlp.9"`."""
        part = part_of(self)
        if not part.in_each_layer:
            return part.name
        words = [str(self.index)]
        if self.stack != DEFAULT_STACK:
            words.insert(0, self.stack)
        if part is not HEAD:
            words.insert(0, part.name)
        return ".".join(words)

    def name_of(self, head: int) -> str:
        """Name one head of this row.

        Args:
            head: one of the numbers in `heads`.

        Returns:
            A name such as `"9.6"`. A whole part has the name of its row.
        """
        return self.name if part_of(self).is_whole else f"{self.name}.{head}"


def part_of(layer: Layer) -> Part:
    """Return the kind of part that a row gates."""
    return feature_part(layer.of) if layer.of else part_named(layer.part)


class Unit(NamedTuple):
    """What a name such as `9.6`, `q.9.6` or `mlp.9` stands for, once a layout has found it."""

    layer: Layer
    number: int

    @property
    def part(self) -> Part:
        return part_of(self.layer)

    @property
    def name(self) -> str:
        return self.layer.name_of(self.number)

    @property
    def owner(self) -> "Unit":
        """The head that this query, key, value or pattern belongs to. Any other unit is its own owner."""
        if self.part.belongs_to_head:
            return Unit(replace(self.layer, part=HEAD.name), self.number)
        return self
