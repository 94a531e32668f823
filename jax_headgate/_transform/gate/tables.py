"""Check the gates and references that a user gives to `gated`, and arrange them by place.

A place inside a scan stands for several layers. Their arrays are stacked into one *table*, which the scan's iteration
indexes: the gates of 12 scanned layers of 4 heads become one array of `(12, 1, 1, 4, 1)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._ablations.given import by_row
from ..._parts import Layout
from ..find.places import Place
from ..find.unclear import unclear

References = Sequence[Any] | Mapping[str, Any]


def gates_by_layer(gates: Any, layout: Layout) -> list[jax.Array]:
    """Check the user's gates, and return each layer's as `(examples or 1, positions or 1, heads, 1)`."""
    tied_rows = own_rows(layout)
    n_own = len(set(tied_rows))
    sharing = f" (or {n_own}, with one row for layers that share weights)" if n_own < len(layout) else ""
    if isinstance(gates, list | tuple):
        if len(gates) not in (len(layout), n_own):
            raise ValueError(f"got gates for {len(gates)} layers, but the function has {len(layout)}{sharing}")
        rows = [jnp.asarray(row) for row in gates]
    else:
        gates = jnp.asarray(gates)
        if gates.shape[:2] not in (layout.shape, (n_own, layout.shape[1])) or gates.ndim > 4:
            layers = f". There are {len(layout)} layers{sharing}" if sharing else ""
            raise ValueError(
                f"gates must have shape (layers, heads) = {layout.shape}, then optionally (positions,) or "
                f"(examples, positions), not {gates.shape}{layers}"
            )
        rows = list(jnp.unstack(gates))
    if len(rows) < len(layout):
        rows = [rows[row] for row in tied_rows]
    # A row as wide as the layout has a column for every head number, of which a layer may have only some.
    for index, layer in enumerate(layout.layers):
        if rows[index].shape[:1] == layout.shape[1:] and len(layer.heads) < layout.shape[1]:
            rows[index] = rows[index][np.array(layer.heads, int)]
    for row, layer in zip(rows, layout.layers):
        count = len(layer.heads)
        if row.shape[:1] != (count,) or row.ndim > 3:
            raise ValueError(
                f"the gates of layer {layer.name} must have shape ({count},), ({count}, positions) or "
                f"({count}, examples, positions), not {row.shape}"
            )
    return [_with_rank_four(jnp.moveaxis(row, 0, -1)[..., None]) for row in rows]


def own_rows(layout: Layout) -> list[int]:
    """Return each layer's row among gates that have only one row for all layers that share their weights."""
    owners = [row for row, layer in enumerate(layout.layers) if layer.shares is None]
    return [owners.index(row if layer.shares is None else layer.shares) for row, layer in enumerate(layout.layers)]


def references_by_layer(reference: References, layout: Layout, zero_if_missing: bool) -> list[jax.Array]:
    """Check the user's references, and return each layer's with four axes."""
    tied_rows = own_rows(layout)
    if isinstance(reference, Mapping):
        listed = by_row(reference, layout)
    elif len(reference) == len(set(tied_rows)):
        listed = [reference[row] for row in tied_rows]
    else:
        listed = list(reference)
    if len(listed) != len(layout):
        raise ValueError(f"got a reference for {len(listed)} layers, but the function has {len(layout)}")

    arrays = []
    for layer, array in zip(layout.layers, listed):
        if array is None and not zero_if_missing:
            raise ValueError(
                f"`reference=` has no array for {layer.name}: add one, or leave `ablation=` out to use zero"
            )
        arrays.append(_with_rank_four(jnp.asarray(0.0 if array is None else array)))
    return arrays


def _with_rank_four(x: jax.Array) -> jax.Array:
    return jnp.expand_dims(x, range(4 - x.ndim))


def table_for(place: Place, by_layer: Sequence[jax.Array], what: str) -> jax.Array:
    """Check that the arrays of a place's layers fit its head outputs, and stack them. `what` names them in messages."""
    arrays, shape = [by_layer[row] for row in place.rows.flat], place.view.shape
    for row, array in zip(place.rows.flat, arrays):
        if array.shape[:2] != (1, 1) and not place.view.clear:
            raise unclear(place, f"use {what} with an example or position axis")
        if array.ndim > 4 or any(size not in (1, full) for size, full in zip(array.shape, shape)):
            given = f"shape {array.shape}"
            if what == "gates":
                given = f"{array.shape[0]} examples and {array.shape[1]} positions"
            raise ValueError(
                f"got {what} of {given} for row {row} ({place.source}), whose head outputs are "
                f"(examples, positions, heads, dim) = {shape}; each axis must match or be 1"
            )
    return stack_by_step(place, *arrays)


def stack_by_step(place: Place, *arrays: jax.Array) -> jax.Array:
    """Stack one array for each of a place's rows, so that the steps of the scans around the place index them."""
    common = jnp.broadcast_shapes(*(array.shape for array in arrays))
    with jax.numpy_dtype_promotion("standard"):
        return jnp.stack([jnp.broadcast_to(array, common) for array in arrays]).reshape(place.rows.shape + common)
