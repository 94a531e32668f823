"""The attention of `tiles.py`, as one fused kernel for NVIDIA GPUs. It has no derivative, relative bias or sinks.

It is written in Pallas, for Triton. cuDNN's kernel does not serve: it takes a tree's mask only as a quadratic array,
has no soft cap, and rounds queries and keys to 16 bits, which scrambles the effects of Pythia's heads.
"""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from ..._chains.terms import split, term_pairs
from ..._support.pytrees import Array
from ..layers import soft_cap
from .scoring import HIDDEN, Keys, Queries, Scoring
from .tiles import into_tiles, overlap

# The numbers of queries and keys that a tile may have, fastest first. A Triton product needs 16 along each axis.
_TILES = (128, 64), (64, 64), (64, 32), (32, 32), (32, 16), (16, 16)
# How many key tiles are in shared memory at once, so that one loads while another is multiplied.
_STAGES = 2
# How many bfloat16 terms stand for queries and keys, and how many for attention weights and values. Scores can be small
# differences of large numbers: with two terms, the effects of patching Pythia's median head are wrong by a sixth.
_SCORE_TERMS, _VALUE_TERMS = 3, 2


@dataclass(frozen=True)
class Kernel:
    """The fused kernel, for tiles of `n_queries` by `n_keys` scores."""

    n_queries: int
    n_keys: int
    interpret: bool = False
    """Whether to run the kernel with ordinary JAX operations, which works on any device."""

    @classmethod
    def fitting(cls, shared_bytes: int, head_dim: int) -> "Kernel":
        """Return the kernel with the largest tiles that fit `shared_bytes` of shared memory, or else the smallest."""
        for n_queries, n_keys in _TILES:
            # Shared memory holds a tile of queries and `_STAGES` tiles of keys and values, at 2 bytes a number.
            rows = n_queries * _SCORE_TERMS + _STAGES * n_keys * (_SCORE_TERMS + _VALUE_TERMS)
            if 2 * _padded_dim(head_dim) * rows <= 0.9 * shared_bytes:
                break
        return cls(n_queries, n_keys)

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, queries: Queries, keys: Keys, scoring: Scoring
    ) -> jax.Array:
        """Compute the head outputs. The arguments and the result are those of `attend_in_tiles`."""
        from jax.experimental import pallas
        from jax.experimental.pallas import triton

        n_queries, n_kv, n_group, head_dim = q.shape
        dim, n_heads = _padded_dim(head_dim), n_kv * n_group

        def prepare(x: jax.Array, count: int, tile: int) -> list[jax.Array]:
            """Pad `(token, head, dim)` to whole tiles and to the kernel's width, and split it into `count` terms."""
            return split(jnp.pad(x, [(0, -len(x) % tile), (0, 0), (0, dim - head_dim)]), count)

        # Scores are scaled by log2(e), so that the softmax can use 2**x, which is one instruction on a GPU.
        bits = math.log2(math.e)
        q_terms = prepare(
            q.reshape(n_queries, n_heads, head_dim) * (scoring.scale * bits), _SCORE_TERMS, self.n_queries
        )
        k_terms, v_terms = prepare(k, _SCORE_TERMS, self.n_keys), prepare(v, _VALUE_TERMS, self.n_keys)
        queries, keys = into_tiles(queries, self.n_queries), into_tiles(keys, self.n_keys)

        # Each query tile visits the key tiles that need no mask, then those that do, and never the rest.
        some, every = overlap(queries, keys, scoring.window)
        turn = jnp.where(every, 0, jnp.where(some, 1, 2))
        order = jnp.argsort(turn, axis=1).astype(jnp.int32)
        stops = jnp.stack([every, some], axis=1).sum(axis=2, dtype=jnp.int32)

        # One instance of the kernel serves one tile of queries, for one head.
        own_rows = pallas.BlockSpec((self.n_queries, None, dim), lambda tile, head: (tile, head, 0))
        all_keys = pallas.BlockSpec((len(k_terms[0]), None, dim), lambda tile, head: (0, head // n_group, 0))

        def own_row(table: Array) -> pallas.BlockSpec:
            return pallas.BlockSpec((None, table.shape[1]), lambda tile, head: (tile, 0))

        def whole(table: Array) -> pallas.BlockSpec:
            return pallas.BlockSpec(table.shape, lambda tile, head: (0, 0))

        by_tile = order, stops, queries.mark, queries.depth
        by_key = keys.low, keys.high, keys.depth
        cap = None if scoring.cap is None else scoring.cap * bits
        mixed = pallas.pallas_call(
            partial(_one_tile, cap=cap, window=scoring.window),
            out_shape=jax.ShapeDtypeStruct(q_terms[0].shape, jnp.float32),
            grid=(len(order), n_heads),
            in_specs=[
                [own_rows] * _SCORE_TERMS,
                [all_keys] * _SCORE_TERMS,
                [all_keys] * _VALUE_TERMS,
                tuple(map(own_row, by_tile)),
                tuple(map(whole, by_key)),
            ],
            out_specs=own_rows,
            compiler_params=triton.CompilerParams(num_warps=8 if self.n_queries == 128 else 4, num_stages=_STAGES),
            interpret=self.interpret,
            name="attention",
        )(q_terms, k_terms, v_terms, by_tile, by_key)
        return mixed[:n_queries, :, :head_dim].reshape(q.shape)


def _padded_dim(head_dim: int) -> int:
    """Round a head's width up to a size that Triton can multiply: a power of two, and at least 16."""
    return max(16, 1 << (head_dim - 1).bit_length())


def _one_tile(
    q_refs: list[jax.Ref],
    k_refs: list[jax.Ref],
    v_refs: list[jax.Ref],
    by_tile: tuple[jax.Ref, ...],
    by_key: tuple[jax.Ref, ...],
    out_ref: jax.Ref,
    *,
    cap: float | None,
    window: int | None,
) -> None:
    """Compute one head's outputs for one tile of queries, with a running softmax over the tiles of keys.

    Each positional argument holds references to device memory, which are loaded by indexing them. Queries, keys and
    values have one reference for each bfloat16 term.
    """
    from jax.experimental import pallas

    order_ref, stops_ref, mark_ref, depth_ref = by_tile
    low_ref, high_ref, key_depth_ref = by_key
    q_terms = [ref[...] for ref in q_refs]
    n_keys = low_ref.shape[1]

    def product(left: list[jax.Array], right: list[jax.Array], axis: int) -> jax.Array:
        """Multiply two matrices that are given as terms, summing over `axis` of the right one."""
        axes = ((1,), (axis,)), ((), ())
        pairs = term_pairs(left, right)
        first, *rest = (jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32) for a, b in pairs)
        return sum(rest, first)

    def add(step: jax.Array, so_far: tuple[jax.Array, ...], masked: bool) -> tuple[jax.Array, ...]:
        """Fold one more tile of keys into the running softmax."""
        old_peak, total, weighted = so_far
        tile = order_ref[step]
        rows = pallas.ds(tile * n_keys, n_keys)
        scores = soft_cap(product(q_terms, [ref[rows, :] for ref in k_refs], axis=1), cap)
        if masked:
            mark = mark_ref[...][:, None]
            visible = (low_ref[tile, :][None] <= mark) & (mark < high_ref[tile, :][None])
            if window is not None:
                visible &= depth_ref[...][:, None] - key_depth_ref[tile, :][None] < window
            scores = jnp.where(visible, scores, HIDDEN)

        peak = jnp.maximum(old_peak, scores.max(axis=1))
        weights, rescale = jnp.exp2(scores - peak[:, None]), jnp.exp2(old_peak - peak)
        # Plain casts split the weights into terms here, since Triton, unlike XLA, keeps a cast to bfloat16 and back.
        high = weights.astype(jnp.bfloat16)
        terms = [high, (weights - high.astype(jnp.float32)).astype(jnp.bfloat16)]
        added = product(terms, [ref[rows, :] for ref in v_refs], axis=0)
        return peak, total * rescale + weights.sum(axis=1), weighted * rescale[:, None] + added

    zeros = jnp.zeros(out_ref.shape[:1], jnp.float32)
    so_far: tuple[jax.Array, ...] = zeros + HIDDEN, zeros, jnp.zeros(out_ref.shape, jnp.float32)
    n_unmasked, n_needed = stops_ref[0], stops_ref[1]
    so_far = jax.lax.fori_loop(jnp.int32(0), n_unmasked, partial(add, masked=False), so_far)
    _, total, weighted = jax.lax.fori_loop(n_unmasked, n_needed, partial(add, masked=True), so_far)
    out_ref[...] = weighted / jnp.where(total == 0, 1, total)[:, None]
