"""Attention, up to but not including the output projection."""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from ..._precision import Precision
from ..._pytrees import node, static
from ..layers import Linear, Norm
from .positions import RelativeBias, Rotary
from .scoring import Keys, Queries, Scoring, attend_whole
from .tiling import Tiling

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
    norm: Norm | None = None
    """Applied to the residual stream first."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rotary: Rotary | None = None
    relative: RelativeBias | None = None
    cap: float | None = static(default=None)
    window: int | None = static(default=None)

    @property
    def precision(self) -> Precision:
        return self.query.weight.precision

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.precision, self.scale, self.cap, self.window, self.relative)

    def normed(self, x: jax.Array) -> jax.Array:
        return x if self.norm is None else self.norm(x)

    def _heads(
        self, linear: Linear, x: jax.Array, norm: Norm | None = None, positions: jax.Array | None = None
    ) -> jax.Array:
        flat = linear(x)
        heads = flat.reshape(*flat.shape[:-1], flat.shape[-1] // self.head_dim, self.head_dim)
        if norm is not None:
            heads = norm(heads)
        if self.rotary is not None and positions is not None:
            heads = self.rotary(heads, positions)
        return heads

    def queries(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return self._heads(self.query, x, self.query_norm, positions)

    def keys_values(self, x: jax.Array, positions: jax.Array | None) -> KeysValues:
        k, v = self._heads(self.key, x, self.key_norm, positions), self._heads(self.value, x)
        # A weight of 0 times a NaN value is NaN, which would reach other prompts. In the key, the mask stops it.
        finite = jnp.isfinite(v)
        return jnp.where(finite, k, jnp.nan), jnp.where(finite, v, 0).astype(self.precision.dtype)

    def mix(
        self, q: jax.Array, k: jax.Array, v: jax.Array, queries: Queries, keys: Keys, tiling: Tiling | None
    ) -> jax.Array:
        """Each head's output, shaped as `q`: `(block, query, head, dim)`. With `tiling`, there is one block."""
        n_heads, n_kv = len(self.key_of), k.shape[2]
        if not n_heads:
            return q.astype(self.precision.dtype)
        if self.key_of != tuple(head * n_kv // n_heads for head in range(n_heads)) or n_heads % n_kv:
            # Pruning has left groups of unequal size.
            k, v, n_kv = k[:, :, np.array(self.key_of)], v[:, :, np.array(self.key_of)], n_heads
        q = rearrange(q, "block query (kv group) dim -> block query kv group dim", kv=n_kv)
        if tiling is None:
            mixed = attend_whole(q, k, v, queries, keys, self.scoring)
        else:
            queries, keys = jax.tree.map(lambda x: x[0], (queries, keys))
            mixed = tiling.attend(q[0], k[0], v[0], queries, keys, self.scoring)[None]
        return rearrange(mixed, "block query kv group dim -> block query (kv group) dim").astype(self.precision.dtype)
