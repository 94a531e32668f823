"""A gated delta net, up to but not including the output projection. It stands in a block in place of attention.

Its heads have no pattern. They pass a state from each token to the next, so the layer runs in three steps:

    inputs    each token alone, with all but one of the products with weights
    mix       whole sequences: a short convolution, and then the delta rule
    heads     each token alone: a norm, and a gate

Only `mix` needs sequences, so the tokens that prompts share still go through the weights once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._support.pytrees import Array, node, static
from ..._transform import ungated
from ..layers import Activation, Linear, Norm, across
from .delta_rule import CHUNK, delta_rule

# This is added to the squared length of each query and key. The config has no setting for it.
_EPS = 1e-6


class DeltaInputs(NamedTuple):
    """What tokens bring to `DeltaNet.mix`. Each array is `(*tokens, size)`."""

    channels: jax.Array
    """All queries, then all keys, then all values, before the convolution."""
    strength: jax.Array
    log_decay: jax.Array

    def only(self, is_kept: Array) -> "DeltaInputs":
        """Put zeros in place of the other tokens. Before a sequence, such tokens leave no trace in its state."""
        return DeltaInputs(*(jnp.where(is_kept[..., None], array, 0) for array in self))


class DeltaState(NamedTuple):
    """All that a layer remembers of each sequence."""

    recent: jax.Array
    """The channels of the last few tokens, which the convolution will read again, as `(batch, time, channel)`."""
    matrix: jax.Array
    """Each head's map from keys to values, as `(batch, head, key dim, value dim)`."""


class DeltaSizes(NamedTuple):
    """How many numbers a layer holds, for estimates of memory."""

    inputs: int
    """Those of one token's `DeltaInputs`."""
    state: int
    """Those of one sequence's `DeltaState`."""
    by_head: int
    """Those of one token's queries, keys, values, outputs, and overlaps within its chunk."""

    def working(self, length: int) -> int:
        """The most numbers alive at once while `mix` runs one sequence."""
        return length * 3 * (self.inputs + self.by_head) + self.state * (2 + length // CHUNK)


@node
class DeltaNet:
    norm: Norm
    """This is applied to the residual stream first."""
    projections: tuple[Linear, ...]
    """Those to the queries, the keys and the values."""
    filters: tuple[jax.Array, ...]
    """The convolution's weights for the same three, as `(channel, 1, time)`. The last is for the token itself."""
    activation: Activation
    strength: Linear
    step: Linear
    """A head decays by `exp(-exp(log_rate) * softplus(step))` at each token."""
    log_rate: jax.Array
    output_norm: Norm
    output_gate: Linear
    key_dim: int = static()
    head_dim: int = static()
    key_of: tuple[int, ...] = static()
    """For each head, the index of the query and key that it reads. Its value is its own."""

    @property
    def sizes(self) -> DeltaSizes:
        n_heads, n_channels = len(self.key_of), sum(weights.shape[0] for weights in self.filters)
        return DeltaSizes(
            inputs=n_channels + 2 * n_heads,
            state=n_channels * (self.filters[0].shape[-1] - 1) + n_heads * self.key_dim * self.head_dim,
            by_head=n_heads * (2 * self.key_dim + 2 * self.head_dim + 4 * CHUNK),
        )

    def normed(self, x: jax.Array) -> jax.Array:
        return self.norm(x)

    def inputs(self, normed: jax.Array) -> DeltaInputs:
        channels = jnp.concatenate([projection(normed) for projection in self.projections], -1)
        step = jax.nn.softplus(self.step(normed))
        strength = jax.nn.sigmoid(self.strength(normed))
        log_decay = -jnp.exp(across(self.log_rate, step)) * step
        return DeltaInputs(channels, strength, log_decay)

    def mix(self, inputs: DeltaInputs, state: DeltaState | None = None) -> tuple[jax.Array, DeltaState]:
        """Run `(batch, time)` tokens, from the start of their sequences or else from `state`.

        Returns what the heads read from their matrices, as `(batch, time, head, dim)`, and the state after that.
        """
        # A chunk multiplies later tokens by 0, which would not stop a NaN. It would reach the tokens before it, which
        # other prompts may share. So such a token is left out, and every output from there on is NaN.
        is_finite = jnp.isfinite(jnp.concatenate(inputs, -1)).all(-1)
        is_spoilt = (jnp.cumsum(~is_finite, axis=1, dtype=jnp.int32) > 0)[:, :, None, None]
        inputs = inputs.only(is_finite)

        convolved, recent = self._convolve(inputs.channels, None if state is None else state.recent)
        q, k, v = self._vectors(convolved)
        start = None if state is None else state.matrix
        # The heads are marked later, after the gate. The transform must not take the rule's products for more layers.
        mixed, matrix = ungated(delta_rule)(q, k, v, inputs.strength, inputs.log_decay, start)
        return jnp.where(is_spoilt, jnp.nan, mixed), DeltaState(recent, jnp.where(is_spoilt[:, -1:], jnp.nan, matrix))

    def heads(self, mixed: jax.Array, normed: jax.Array) -> jax.Array:
        """Turn the result of `mix` into the heads' outputs, as `(*tokens, head, dim)`."""
        return self.output_norm(mixed) * jax.nn.silu(self.output_gate(normed)).reshape(mixed.shape)

    def _convolve(self, channels: jax.Array, recent: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Return each channel filtered over its last few tokens, and the tokens that the next call needs."""
        taps = jnp.concatenate([weights[:, 0].astype(jnp.float32) for weights in self.filters]).T
        batch, length, n_channels = channels.shape
        if recent is None:
            recent = jnp.zeros((batch, len(taps) - 1, n_channels), jnp.float32)
        extended = jnp.concatenate([recent, channels], axis=1)
        terms = [extended[:, start : start + length] * across(tap, channels) for start, tap in enumerate(taps)]
        return self.activation(sum(terms[1:], terms[0])), extended[:, length:]

    def _vectors(self, channels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Split the channels into each head's query, key and value."""
        tokens, n_keys = channels.shape[:2], len(set(self.key_of))
        q, k, v = jnp.split(channels, [n_keys * self.key_dim, 2 * n_keys * self.key_dim], axis=-1)

        def of_length_one(flat: jax.Array) -> jax.Array:
            shared = flat.reshape(*tokens, n_keys, self.key_dim)
            shared *= jax.lax.rsqrt((shared * shared).sum(-1, keepdims=True) + _EPS)
            return shared if n_keys == len(self.key_of) else shared[:, :, np.array(self.key_of)]

        values = v.reshape(*tokens, len(self.key_of), self.head_dim)
        return of_length_one(q) * self.key_dim**-0.5, of_length_one(k), values
