"""`Block`: the weights of one attention layer and of all that follows it before the next."""

from dataclasses import replace

import jax

from .._chains.precision import Matrix
from .._parts import BlockShape, Layer, Part
from .._support.pytrees import node, static
from .attention.delta_net import DeltaNet
from .attention.layer import Attention
from .carried import Ending
from .layers import After


@node
class Block:
    """Attention, its output projection, and what comes `after`. A decoder layer with cross-attention is two blocks."""

    layer: Layer = static()
    attention: Attention | DeltaNet
    projection: Matrix
    """The output projection of the heads, as `(head, dim, width)`."""
    bias: jax.Array | None
    after: After
    width: int = static()
    """The width of the residual stream."""
    cross: bool = static(default=False)
    """Whether the keys and values come from the encoder."""
    neurons: tuple[int, ...] | None = static(default=None)
    """The numbers of the MLP's hidden units, if pruning has removed any."""
    ending: Ending | None = None
    """Gemma 4's last step. `carried.py` explains this, and the next two fields."""
    lends: str | None = static(default=None)
    """If later blocks use this one's keys and values, the name under which they ask for them."""
    borrows: str | None = static(default=None)
    """The `lends` of the earlier block whose keys and values this one uses."""

    @property
    def attends(self) -> bool:
        """Whether the heads have attention patterns, which those of a delta net do not."""
        return isinstance(self.attention, Attention)

    @property
    def softmax_attention(self) -> Attention:
        """The layer of a block that `attends`."""
        assert isinstance(self.attention, Attention)
        return self.attention

    @property
    def shape(self) -> BlockShape:
        return BlockShape(
            heads=self.layer.heads,
            head_dim=self.layer.head_dim,
            width=self.width,
            hidden=self.after.n_hidden,
            has_mlp=self.after.has_mlp,
            starts_layer=not self.cross,
            neurons=self.neurons,
            attends=self.attends,
        )

    def row_of(self, part: Part) -> Layer | None:
        """The row of gates that a part has in this block, or `None` if the block does not have the part."""
        units = part.units(self.shape)
        if units is None:
            return None
        stack = self.layer.stack
        if self.cross and not part.point.is_in_attention:
            # Cross-attention is the middle of a decoder's layer, so the MLP that follows it is the decoder's.
            stack = "decoder"
        numbers, width = units
        return replace(self.layer, stack=stack, heads=numbers, head_dim=width, part=part.name)

    def without_name(self) -> "Block":
        """A copy that can share a compiled program with other blocks. A block's name is static, and prevents that."""
        anonymous = Layer("", 0, tuple(range(len(self.layer.heads))), self.layer.head_dim)
        return replace(self, layer=anonymous, neurons=None)
