"""The arithmetic at a site. These pure functions are what a `Site` turns into when it runs."""

import jax
import jax.numpy as jnp
from einops import rearrange

from .._heads import blend
from .._support.pytrees import node, static
from .precision import Matrix


@node
class NeuronProjection:
    """The matrix of an MLP's last product, as the projection of neurons, which are heads of width 1.

    It stays as the checkpoint stores it, since giving it the axes of a head's projection could take a transposed copy.
    """

    weight: Matrix
    input_axis: int = static()


ProjectionWeights = Matrix | NeuronProjection
"""The weights that map the units of a site into the residual stream."""


def project(heads: jax.Array, projection: ProjectionWeights) -> tuple[jax.Array]:
    """Multiply `(*tokens, head, dim)` by a `(head, dim, width)` projection, to give `(*tokens, width)`."""
    if isinstance(projection, NeuronProjection):
        return (projection.weight.multiply(heads[..., 0], projection.input_axis),)
    rows = Matrix(rearrange(projection.array, "head dim width -> (head dim) width"), projection.precision)
    return (rows.multiply(rearrange(heads, "... head dim -> ... (head dim)"), input_axis=0),)


def unchanged(heads: jax.Array) -> tuple[jax.Array]:
    return (heads,)


def gate(
    heads: jax.Array, gates: jax.Array, reference: jax.Array | None, projection: ProjectionWeights | None
) -> tuple[jax.Array]:
    """Blend the heads with their reference, and project them if there is a projection."""
    heads = blend(heads, gates, reference)
    return (heads,) if projection is None else project(heads, projection)


def project_change(
    heads: jax.Array,
    gates: jax.Array,
    reference: jax.Array | None,
    projection: ProjectionWeights,
    before: jax.Array,
    index: jax.Array,
) -> tuple[jax.Array]:
    """Gate only the head at `index`, and add its projected change to the ungated result, which is `before`."""
    head = heads[..., index, :].astype(jnp.float32)
    if reference is not None:
        reference = reference[..., index, :]
    change = blend(head, gates[..., index], reference) - head
    if isinstance(projection, NeuronProjection):
        row = jax.lax.dynamic_index_in_dim(projection.weight.array, index, projection.input_axis, keepdims=False)
        return (before + change * jnp.broadcast_to(row.astype(jnp.float32), before.shape),)
    rows = Matrix(projection.array[index], projection.precision)
    return (before + rows.multiply(change, input_axis=0),)


def differs(heads: jax.Array, reference: jax.Array) -> jax.Array:
    """Return a `(*tokens, head)` mask that is true where a head is not equal to its reference."""
    return (heads != jnp.broadcast_to(reference.astype(heads.dtype), heads.shape)).any(axis=-1)


def is_not_zero(units: jax.Array) -> jax.Array:
    """Return a mask without the last axis, which is true where any number along that axis is not zero."""
    return (units != 0).any(axis=-1)
