"""Attention, up to but not including the output projection."""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from ..._support.pytrees import node, static
from ..layers import Linear, Norm
from .positions import RelativeBias, Rotary
from .scoring import Keys, Queries, Scoring, attend_whole
from .tiling import Tiling

KeysValues = tuple[jax.Array, jax.Array]


@node
class Attention:
    """A layer's projections and settings. A pass calls `normed`, `queries` and `keys_values`, `mix`, and `heads`.

    In shapes, a `block` is a set of queries with the keys that they may see, such as one row of a padded batch.
    """

    query: Linear
    key: Linear
    value: Linear
    head_dim: int = static()
    key_of: tuple[int, ...] = static()
    """For each query head, the index of the key-value head that it reads."""
    scale: float = static()
    norm: Norm | None = None
    """This is applied to the residual stream first."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rotary: Rotary | None = None
    relative: RelativeBias | None = None
    cap: float | None = static(default=None)
    window: int | None = static(default=None)
    sinks: jax.Array | None = None
    value_norm: Norm | None = None
    output_gate: Linear | None = None
    """The sigmoid of this multiplies each number of the heads' outputs."""

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale, self.cap, self.window, self.relative, self.sinks)

    def normed(self, x: jax.Array) -> jax.Array:
        return x if self.norm is None else self.norm(x)

    def vectors(self, part: str, normed: jax.Array) -> jax.Array:
        """Return the queries, keys or values, by their first letter, as `(*tokens, head, dim)` before any rotation."""
        linear, norm = self._makers(part)
        flat = linear(normed)
        heads = flat.reshape(*flat.shape[:-1], flat.shape[-1] // self.head_dim, self.head_dim)
        return heads if norm is None else norm(heads)

    def vectors_of_heads(self, part: str, x: jax.Array, heads: jax.Array) -> jax.Array:
        """Return `vectors` for some query heads, each of which reads its own `(token, width)` stream in `x`."""
        linear, norm = self._makers(part)
        owners = heads if part == "q" else jnp.array(self.key_of)[heads]
        linears = jax.tree.map(lambda stack: stack[owners], linear.by_head(self.head_dim))
        found = jax.vmap(Linear.__call__, out_axes=1)(linears, self.normed(x))
        return found if norm is None else norm(found)

    def _makers(self, part: str) -> tuple[Linear, Norm | None]:
        """Return the projection and the norm that make the queries, the keys or the values."""
        by_part = {
            "q": (self.query, self.query_norm),
            "k": (self.key, self.key_norm),
            "v": (self.value, self.value_norm),
        }
        return by_part[part]

    def rotated(self, heads: jax.Array, positions: jax.Array | None) -> jax.Array:
        return heads if self.rotary is None or positions is None else self.rotary(heads, positions)

    def queries(self, normed: jax.Array, positions: jax.Array) -> jax.Array:
        return self.rotated(self.vectors("q", normed), positions)

    def keys_values(self, normed: jax.Array, positions: jax.Array | None) -> KeysValues:
        return self.paired(self.vectors("k", normed), self.vectors("v", normed), positions)

    def paired(self, k: jax.Array, v: jax.Array, positions: jax.Array | None) -> KeysValues:
        """Prepare the keys and values from `vectors` for `mix`."""
        # A weight of 0 times a NaN value is NaN, which would reach other prompts. In the key, the mask stops it.
        finite = jnp.isfinite(v)
        k = jnp.where(finite, self.rotated(k, positions), jnp.nan)
        return k, jnp.where(finite, v, 0)

    def for_each_query(self, shared: jax.Array) -> jax.Array:
        """Copy `(..., head, dim)` keys or values for each query head that reads them."""
        return shared if shared.shape[-2] == len(self.key_of) else shared[..., np.array(self.key_of), :]

    def heads(self, mixed: jax.Array, normed: jax.Array) -> jax.Array:
        """Turn the result of `mix` into the heads' outputs, which differ from it only if there is an output gate."""
        if self.output_gate is None:
            return mixed
        return mixed * jax.nn.sigmoid(self.output_gate(normed)).reshape(mixed.shape)

    def pattern(self, q: jax.Array, k: jax.Array, queries: Queries, keys: Keys) -> jax.Array:
        """Return the attention weights, as `(block, query, head, key)`. With `weigh`, this is `mix` in two steps."""
        if not self.key_of:
            return jnp.zeros((*q.shape[:3], k.shape[1]), jnp.float32)
        weights = self.scoring.weights(q[:, :, :, None], self.for_each_query(k), queries, keys)
        return rearrange(weights, "block head 1 query key -> block query head key")

    def weigh(self, pattern: jax.Array, v: jax.Array) -> jax.Array:
        """Return each head's output under a `(block, query, head, key)` pattern, as `(block, query, head, dim)`."""
        mixed = self.scoring.weigh(pattern.swapaxes(1, 2)[:, :, None], self.for_each_query(v))
        return mixed[:, :, 0].swapaxes(1, 2)

    def mix(
        self, q: jax.Array, k: jax.Array, v: jax.Array, queries: Queries, keys: Keys, tiling: Tiling | None
    ) -> jax.Array:
        """Return each head's output, as `(block, query, head, dim)`. With `tiling`, there must be one block."""
        n_heads, n_kv = len(self.key_of), k.shape[2]
        if not n_heads:
            return q
        if self.key_of != tuple(head * n_kv // n_heads for head in range(n_heads)) or n_heads % n_kv:
            # Pruning has left groups of unequal size, or each head has its own copy already.
            k, v, n_kv = self.for_each_query(k), self.for_each_query(v), n_heads
        q = rearrange(q, "block query (kv group) dim -> block query kv group dim", kv=n_kv)
        if tiling is None:
            mixed = attend_whole(q, k, v, queries, keys, self.scoring)
        else:
            queries, keys = jax.tree.map(lambda x: x[0], (queries, keys))
            mixed = tiling.attend(q[0], k[0], v[0], queries, keys, self.scoring)[None]
        return rearrange(mixed, "block query kv group dim -> block query (kv group) dim")
