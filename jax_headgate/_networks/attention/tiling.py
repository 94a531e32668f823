"""Choose how a device computes attention over long sequences: with the fused kernel, or in tiles of plain JAX."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import numpy as np

from ..._chains.precision import multiplies_bfloat16
from ..._chains.programs import jit_alone
from .kernel import Kernel
from .scoring import Keys, Queries, Scoring, attend_whole
from .tiles import attend_in_tiles

# A CPU's tile should stay in its cache. An accelerator's must be large enough to hide the cost of a loop's step.
_CPU_TILE, _ACCELERATOR_TILE = 256, 512
# Up to this length, tiles in plain JAX are no faster than computing all scores at once.
_LONGEST_WHOLE = 512
# Up to this length, the kernel is no faster either.
_LONGEST_WITHOUT_KERNEL = 128
# The bytes of shared memory that one instance of a kernel may use, by compute capability.
_SHARED_MEMORY = {"8.0": 163 * 1024, "9.0": 227 * 1024, "10.0": 227 * 1024}
_SHARED_MEMORY_OF_OTHERS = 99 * 1024


class AttentionKind(NamedTuple):
    """The properties of a layer that decide whether the kernel can compute it."""

    head_dim: int
    capped: bool
    windowed: bool
    biased: bool
    """Whether the layer has learned scores, which the kernel does not take: a relative bias, or sinks."""

    @classmethod
    def of(cls, scoring: Scoring, head_dim: int) -> "AttentionKind":
        return cls(
            head_dim,
            capped=scoring.cap is not None,
            windowed=scoring.window is not None,
            biased=scoring.relative is not None or scoring.sinks is not None,
        )


@dataclass(frozen=True)
class Tiling:
    """When attention is computed in tiles, and how."""

    longest_whole: int
    """Only sequences longer than this are computed in tiles."""
    size: int
    """The most tokens in a tile, in plain JAX."""
    kernel: Kernel | None = None

    @classmethod
    def plain(cls, platform: str) -> "Tiling":
        """Return the tiling in plain JAX, which works on any device and under any transform."""
        return cls(_LONGEST_WHOLE, _CPU_TILE if platform == "cpu" else _ACCELERATOR_TILE)

    @classmethod
    def fastest(cls, device: jax.Device, kinds: Collection[AttentionKind], length: int) -> "Tiling":
        """Return the fastest tiling for up to `length` tokens and layers of these `kinds`.

        It may use the kernel, so it serves only forward passes that run on `device` alone.
        """
        suitable = device.platform == "gpu" and multiplies_bfloat16(device) and not any(kind.biased for kind in kinds)
        if suitable and length > _LONGEST_WITHOUT_KERNEL:
            widest = max(kinds, key=lambda kind: kind.head_dim)
            shared_bytes = _SHARED_MEMORY.get(device.compute_capability, _SHARED_MEMORY_OF_OTHERS)
            kernel = Kernel.fitting(shared_bytes, widest.head_dim)
            if all(passes_trial(kernel, device, kind) for kind in kinds):
                return cls(_LONGEST_WITHOUT_KERNEL, _LONGEST_WITHOUT_KERNEL, kernel)
        return cls.plain(device.platform)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, queries: Queries, keys: Keys, scoring: Scoring
    ) -> jax.Array:
        if self.kernel is not None:
            return self.kernel(q, k, v, queries, keys, scoring)
        return attend_in_tiles(q, k, v, queries, keys, scoring, self.size)


@cache
def passes_trial(kernel: Kernel, device: jax.Device, kind: AttentionKind) -> bool:
    """Say whether the kernel compiles for `device`, and there agrees with plain attention on a small tree.

    GPUs and their compilers vary, and JAX has deprecated its Triton backend. Neither may lead to a wrong result, so a
    kernel that fails here is not used, and a warning says so.
    """
    head_dim, capped, windowed, _ = kind
    # The tree is a stem of 200 tokens, with two branches of 50.
    mark = np.arange(1, 301, dtype=np.int32)
    depth = np.where(mark > 250, mark - 51, mark - 1)
    in_first_branch = (mark > 200) & (mark <= 250)
    keys = Keys(low=mark, high=np.where(in_first_branch, 251, 301).astype(np.int32), depth=depth)
    draw = np.random.default_rng(0).standard_normal
    q, k, v = (draw((300, *shape, head_dim), np.float32) for shape in ((2, 2), (2,), (2,)))
    scoring = Scoring(head_dim**-0.5, cap=2.0 if capped else None, window=150 if windowed else None)
    try:
        arguments = jax.device_put((q, k, v, Queries(mark, depth), keys, scoring), device)
        found, wanted = (np.asarray(jit_alone(fn)(*arguments), np.float32) for fn in (kernel, attend_whole))
    except Exception as error:  # A compiler may raise any kind of error.
        first_line = str(error).partition("\n")[0]
        problem = f"does not compile ({first_line})"
    else:
        if np.allclose(found, wanted, rtol=0, atol=1e-3):
            return True
        problem = "gives wrong numbers"
    warnings.warn(
        f"on {device.device_kind}, the fused attention kernel {problem}; using slower plain JAX", stacklevel=2
    )
    return False
