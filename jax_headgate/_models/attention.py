"""Attention, up to but not including the output projection."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from .layers import Linear, node, soft_cap, static
from .positions import RelativeBias, Rotary

KeysValues = tuple[jax.Array, jax.Array]


@node
class Attention:
    query: Linear
    key: Linear
    value: Linear
    head_dim: int = static()
    key_of: tuple[int, ...] = static()
    """For each query head, which key-value head it reads."""
    scale: float = static()
    norm: Any = None
    """Applied to the residual stream first."""
    query_norm: Any = None
    key_norm: Any = None
    rotary: Rotary | None = None
    relative: RelativeBias | None = None
    cap: float | None = static(default=None)
    window: int | None = static(default=None)

    def normed(self, x: jax.Array) -> jax.Array:
        return x if self.norm is None else self.norm(x)

    def _heads(self, linear: Linear, x: jax.Array, norm: Any = None, positions: Any = None) -> jax.Array:
        flat = linear(x)
        heads = flat.reshape(*flat.shape[:-1], flat.shape[-1] // self.head_dim, self.head_dim)
        if norm is not None:
            heads = norm(heads)
        if self.rotary is not None and positions is not None:
            heads = self.rotary(heads, positions)
        return heads.astype(linear.weight.dtype)

    def queries(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return self._heads(self.query, x, self.query_norm, positions)

    def keys_values(self, x: jax.Array, positions: jax.Array | None) -> KeysValues:
        return self._heads(self.key, x, self.key_norm, positions), self._heads(self.value, x)

    def mix(self, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, distance: jax.Array) -> jax.Array:
        """Each head's output, shaped as `q`: `(batch, query, head, dim)`.

        `visible` and `distance` (the query's position minus the key's) are `(batch, query, key)`.
        """
        n_heads, n_keys = len(self.key_of), k.shape[2]
        if not n_heads:
            return q
        if self.key_of != tuple(head * n_keys // n_heads for head in range(n_heads)) or n_heads % n_keys:
            # Pruning has left groups of unequal size.
            k, v, n_keys = k[:, :, np.array(self.key_of)], v[:, :, np.array(self.key_of)], n_heads
        q = rearrange(q, "batch query (kv group) dim -> batch query kv group dim", kv=n_keys)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k, precision="highest", preferred_element_type=jnp.float32)
        scores = soft_cap(scores * self.scale, self.cap)
        if self.relative is not None:
            scores += rearrange(
                self.relative(distance), "batch query key (kv group) -> batch kv group query key", kv=n_keys
            )
        if self.window is not None:
            visible &= distance < self.window
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -1e30), axis=-1)
        mixed = jnp.einsum("bhgqk,bkhd->bhgqd", weights.astype(v.dtype), v, precision="highest")
        return rearrange(mixed, "batch kv group query dim -> batch query (kv group) dim")
