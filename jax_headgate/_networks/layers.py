"""The layers that families share, apart from attention. Each is a pytree of its weights.

The residual stream and all normalisation are float32. `Matrix` decides how products are computed.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from .._chains.precision import Matrix
from .._support.pytrees import Array, node, static

Norm = Callable[[jax.Array], jax.Array]
"""A norm, or any other layer from one array to one array. Like every layer here, it must be a pytree."""

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(jax.nn.gelu, approximate=True)),
    "relu": lambda x: jnp.maximum(x, 0),
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


def across(vector: jax.Array, x: jax.Array) -> jax.Array:
    """Broadcast a vector along the last axis of `x`, as float32."""
    return jnp.broadcast_to(vector.astype(jnp.float32), x.shape)


def add_bias(x: jax.Array, bias: jax.Array | None) -> jax.Array:
    x = x.astype(jnp.float32)
    return x if bias is None else x + across(bias, x)


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


@node
class Linear:
    weight: Matrix
    bias: jax.Array | None = None
    input_axis: int = static(default=1)
    """Weights stay as the checkpoint stores them: transposing would double the time to load."""

    def __call__(self, x: jax.Array, *, coarse: bool = False) -> jax.Array:
        return add_bias(self.weight.multiply(x, self.input_axis, coarse=coarse), self.bias)

    def by_head(self, head_dim: int) -> "Linear":
        """Split this layer by the heads of its output, into a stack of layers that can be indexed or mapped over."""
        pattern = "(head dim) width -> head dim width" if self.input_axis else "width (head dim) -> head width dim"
        weight = Matrix(rearrange(self.weight.array, pattern, dim=head_dim), self.weight.precision)
        return Linear(weight, None if self.bias is None else self.bias.reshape(-1, head_dim), self.input_axis)


@node
class LayerNorm:
    scale: jax.Array
    bias: jax.Array
    eps: float = static()

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        return add_bias(RMSNorm(self.scale, self.eps)(x), self.bias)

    def frozen_direction(self, direction: jax.Array, x: jax.Array) -> jax.Array:
        """Apply `RMSNorm.frozen_direction`, and then go back through the subtraction of the mean too."""
        found = RMSNorm(self.scale, self.eps).frozen_direction(direction, x - x.mean(-1, keepdims=True))
        return found - found.mean(-1, keepdims=True)


@node
class RMSNorm:
    scale: jax.Array
    eps: float = static()
    offset: float = static(default=0.0)
    """This is added to the stored scale."""

    def __call__(self, x: jax.Array) -> jax.Array:
        # Frozen, the norm multiplies each number by a factor of its own, so going forwards is the same as going back.
        return self.frozen_direction(x, x)

    def frozen_direction(self, direction: jax.Array, x: jax.Array) -> jax.Array:
        """Turn a direction in the norm's output into the direction in its input that gives the same inner product.

        The norm is *frozen*: its divisor is held as it is for `x`, which makes it linear.
        """
        scale = across(self.scale, x)
        if self.offset:
            scale += self.offset
        return direction * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.eps) * scale


@node
class NormAcrossHeads:
    """One norm over all of a layer's `(..., head, dim)` queries or keys. Heads that are pruned still count in it."""

    norm: RMSNorm
    kept: tuple[int, ...] = static()

    def __call__(self, heads: jax.Array) -> jax.Array:
        normed = self.norm(jax.lax.collapse(heads, -2)).reshape(heads.shape)
        return normed if len(self.kept) == heads.shape[-2] else normed[..., np.array(self.kept, int), :]


@node
class Activation:
    name: str = static()

    def __call__(self, x: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.name](x)


@node
class MLP:
    up: Linear
    activation: Activation
    down: Linear
    gate: Linear | None = None

    def hidden(self, x: jax.Array) -> jax.Array:
        """Return the input of the last product."""
        # The hidden layer is the largest array in a block, and its change is rounded for the next product in any case.
        hidden = self.up(x, coarse=True)
        if self.gate is None:
            return self.activation(hidden)
        return self.activation(self.gate(x, coarse=True)) * hidden

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self.hidden(x))


class After:
    """What follows attention in a block. It turns the stream and attention's output into the next stream.

    It comes in small steps, so that what the MLP reads and what it adds can be gated. A family may change any of them.
    """

    mlp: Norm
    """An `MLP`, or `Experts`."""
    has_mlp: ClassVar[bool] = True
    parallel: ClassVar[bool] = False
    """Whether the MLP reads the stream from before attention."""
    keeps_sums: ClassVar[bool] = True
    """Whether the stream is the sum of all that was added to it, with no norm on the stream itself."""
    scales_branches: ClassVar[bool] = False
    """Whether what attention and the MLP give is multiplied by a vector before it is added."""

    @property
    def attention_norm(self) -> "RMSNorm | None":
        """The norm that attention's output goes through before it is added, if there is one."""
        return None

    @property
    def n_hidden(self) -> int | None:
        """The number of the MLP's hidden units. It is `None` for a mixture of experts, and where there is no MLP."""
        if not self.has_mlp or not isinstance(self.mlp, MLP):
            return None
        return self.mlp.down.weight.shape[self.mlp.down.input_axis]

    def streams(self, x: jax.Array, attended: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the stream that the MLP adds to, and the one that it reads."""
        if self.attention_norm is not None:
            attended = self.attention_norm(attended)
        joined = x + attended
        return joined, x if self.parallel else joined

    def into_mlp(self, read: jax.Array) -> jax.Array:
        """Turn the stream that the MLP reads into its input, usually with a norm."""
        return read

    def out_of_mlp(self, output: jax.Array) -> jax.Array:
        """Turn the MLP's output into what is added to the stream."""
        return output

    def branch(self, read: jax.Array) -> jax.Array:
        """Return what the MLP adds to the stream."""
        return self.out_of_mlp(self.mlp(self.into_mlp(read)))

    def hidden(self, read: jax.Array) -> jax.Array:
        """Run the first half of `branch`, up to the MLP's hidden units."""
        return cast(MLP, self.mlp).hidden(self.into_mlp(read))

    def from_hidden(self, hidden: jax.Array) -> jax.Array:
        """Run the second half of `branch`."""
        return self.out_of_mlp(cast(MLP, self.mlp).down(hidden))

    def join(self, stream: jax.Array, added: jax.Array) -> jax.Array:
        """Return the stream that leaves the block, given what `branch` adds."""
        return stream + added

    def __call__(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        stream, read = self.streams(x, attended)
        return self.join(stream, self.branch(read)) if self.has_mlp else stream


@node
class PreNorm(After):
    """Attention is added to the stream, and then an MLP of the normalised result, as in most decoders."""

    norm: Norm
    mlp: Norm

    def into_mlp(self, read: jax.Array) -> jax.Array:
        return self.norm(read)


@node
class Parallel(PreNorm):
    """Attention and the MLP read the same stream, and both are added to it, as in GPT-NeoX and GPT-J."""

    parallel = True


@node
class Residual(After):
    """Only the residual sum follows attention. In a decoder with cross-attention, the MLP comes after that."""

    has_mlp = False


@node
class Sandwich(After):
    """A norm follows attention and the MLP, before either is added to the stream."""

    after_attention: RMSNorm
    before_mlp: RMSNorm | None
    after_mlp: RMSNorm
    mlp: MLP

    @property
    def attention_norm(self) -> RMSNorm:
        return self.after_attention

    def into_mlp(self, read: jax.Array) -> jax.Array:
        return read if self.before_mlp is None else self.before_mlp(read)

    def out_of_mlp(self, output: jax.Array) -> jax.Array:
        return self.after_mlp(output)


@node
class PostNorm(After):
    """The stream itself is normalised after each sum."""

    first: LayerNorm
    mlp: MLP
    second: LayerNorm

    keeps_sums = False

    def streams(self, x: jax.Array, attended: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = self.first(x + attended)
        return x, x

    def join(self, stream: jax.Array, added: jax.Array) -> jax.Array:
        return self.second(stream + added)


@node
class Embedding:
    tokens: Matrix
    positions: Matrix | None = None
    segments: Matrix | None = None
    norm: Norm | None = None
    scale: float = static(default=1.0)
    first_position: int = static(default=0)
    widen: Linear | None = None
    """This projects from the width of the token embeddings to that of the stream, where the two differ."""

    def __call__(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        x = rows_of(self.tokens, tokens) * self.scale
        if self.widen is not None:
            x = self.widen(x)
        if self.positions is not None:
            x += rows_of(self.positions, positions + self.first_position)
        if self.segments is not None:
            x += rows_of(self.segments, segments)
        return x if self.norm is None else self.norm(x)


def rows_of(table: Matrix | jax.Array, index: Array) -> jax.Array:
    """Look up rows of a table, such as the embeddings of some tokens, as float32."""
    array = jnp.asarray(table.array if isinstance(table, Matrix) else table)
    # An index past the table gives NaN. JAX's default is the last row, which would look plausible.
    return array.at[index].get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)


@node
class Readout:
    """The last step, which turns the residual stream into float32 logits over a vocabulary or over class labels."""

    before: tuple[Norm, ...]
    weight: Matrix
    """The output matrix, as `(outputs, width)`."""
    bias: jax.Array | None = None
    scale: float = static(default=1.0)
    cap: float | None = static(default=None)

    def features(self, x: jax.Array) -> jax.Array:
        """Return what the output matrix multiplies."""
        for layer in self.before:
            x = layer(x)
        return x * self.scale

    def __call__(self, x: jax.Array) -> jax.Array:
        logits = self.weight.multiply(self.features(x), input_axis=1)
        return soft_cap(add_bias(logits, self.bias), self.cap)

    def pick(self, x: jax.Array, rows: Array, outputs: Array) -> jax.Array:
        """Return `self(x)[rows, outputs]`, without computing the other logits."""
        logits = (self.features(x)[rows] * rows_of(self.weight, outputs)).sum(-1)
        return soft_cap(logits if self.bias is None else logits + rows_of(self.bias, outputs), self.cap)
