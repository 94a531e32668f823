"""Directional ablation: a part loses its component in the span of some directions."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._parts import Layer
from .._support.pytrees import Array, is_traced
from .ablation import register_kind
from .steering import Steering, random_directions

# Directions of length 1 that come this close to depending on each other are taken to differ only by rounding.
_DEPENDENT = 1e-5


@jax.tree_util.register_pytree_node_class
class ProjectOut(Steering):
    """Steer a part by removing directions from it: as `ablation=`, it takes away `strength` times their component.

    >>> def metric(x):
    ...     return hg.mark(x, n_heads=2).sum(axis=(1, 2))
    >>> experiment = hg.Experiment(metric, np.ones((3, 5, 4)), ablation=hg.ProjectOut([0.0, 2.0]))
    >>> hg.sweep(experiment).effect.tolist()
    [[-5.0, -5.0]]

    Args:
        directions: a `(dim,)` or `(directions, dim)` array for every part, or a dict of them by names such as
            `"resid.3"`, `"9.6"` or `"mlp.*"`. Only their span counts, so they need not be of length 1, orthogonal or
            independent, but none may be zero. Nothing is removed from a part that the dict leaves out. The arrays may
            be traced.
    """

    name = "project-out"
    stand_in = "its component along one direction"
    noun = "direction"
    fate = "taken from it"

    def __init__(self, directions: ArrayLike | Mapping[str, ArrayLike]) -> None:
        super().__init__(directions)

    def arrays(self, layer: Layer) -> Array:
        """Return `(unit, 2, direction, dim)`: the rows that read each component, and the rows that write it."""
        # Rows of zeros give every part as many directions, so that all layers share a program.
        most = max(len(directions) for directions in self.by_name.values())
        used = set(self._owners(layer).tolist())
        pairs = [
            _reading_and_writing(directions, most) if index in used else directions
            for index, directions in enumerate(self.by_name.values())
        ]
        return self._table(layer, pairs, (2, most, layer.head_dim))

    @staticmethod
    def compute(value: jax.Array, prepared: jax.Array | None, arrays: Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            components = jnp.einsum("...ud,ukd->...uk", value, arrays[:, 0], precision="highest")
            return value - jnp.einsum("...uk,ukd->...ud", components, arrays[:, 1], precision="highest")

    def describe(self, settings: Mapping[str, Any]) -> str:
        counts = sorted(record["shape"][0] for record in settings.get("steering", {}).values())
        if not counts or counts[-1] == 1:
            return self.stand_in
        if counts[0] == counts[-1]:
            return f"its component along {counts[-1]} directions"
        return f"its component along up to {counts[-1]} directions"

    def _shaped(self, array: Array, subject: str) -> Array:
        if array.ndim > 2:
            raise ValueError(f"{subject} must have shape (dim,) or (directions, dim), not {array.shape}")
        directions = array.reshape(1, -1) if array.ndim < 2 else array
        if is_traced(directions):
            return directions.astype(np.float32)
        if not directions.any(axis=-1).all():
            raise ValueError(f"{subject} is zero, or has a row of zeros, which points nowhere: leave that out")
        return _basis(np.asarray(directions))

    def _random_like(self, array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return random_directions(array.shape, rng)


def _basis(directions: np.ndarray) -> np.ndarray:
    """Find orthonormal rows with the span of `(direction, dim)` rows, none of which is zero."""
    tolerance = _DEPENDENT
    if jnp.issubdtype(directions.dtype, jnp.floating):
        tolerance = max(tolerance, float(jnp.finfo(directions.dtype).eps))
    _, singular_values, rows = np.linalg.svd(_of_length_one(directions.astype(np.float64)), full_matrices=False)
    return rows[singular_values > tolerance].astype(np.float32)


def _reading_and_writing(directions: Array, n_rows: int) -> Array:
    """Return two `(n_rows, dim)` matrices, so that `h @ reading.T @ writing` is the part of `h` in the span."""
    if is_traced(directions):
        # Unlike a basis from the singular vectors, the pseudo-inverse has a gradient where singular values are equal.
        writing = _of_length_one(directions)
        with jax.default_matmul_precision("highest"):
            pair = jnp.stack([jnp.linalg.pinv(writing, rtol=_DEPENDENT).T, writing])
        return jnp.pad(pair, ((0, 0), (0, n_rows - len(directions)), (0, 0)))
    # An optimiser may have changed the arrays since they were checked.
    basis = _basis(np.asarray(directions))
    return np.pad(np.stack([basis, basis]), ((0, 0), (0, n_rows - len(basis)), (0, 0)))


def _of_length_one(rows: Array) -> Array:
    xp = rows.__array_namespace__()
    scaled = rows / xp.abs(rows).max(axis=-1, keepdims=True)  # The squares of tiny numbers would be zero.
    return scaled / (scaled**2).sum(axis=-1, keepdims=True) ** 0.5


register_kind(ProjectOut(1.0))
