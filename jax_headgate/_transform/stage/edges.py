"""Turn a function's chain, whose sites are the senders, into one that gates their edges.

This does for the wires of `gate/wires.py` what `_packing/edges.py` does for a loaded model. Each sender's site gives
way to a stage that finds its *change*, which is `r-h` as it would add to the stream. Each receiver's wire gains a site
that sums those changes into offsets, and reads the stream plus its offset.

A chain that skips tokens holds the changes of the last positions only. The first positions then have no offset.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from ..._chains.offsets import Offsets
from ..._chains.stages import Call, EdgeSite, Key, Site, Stage
from ..._parts.edges import EdgeLayout
from ..._support.pytrees import Array, PyTree
from ..gate.wires import ProjectionWire, VectorsWire
from ..versions import type_of


def with_edges(
    calls: Sequence[Call], layout: EdgeLayout, wires: Mapping[Key, str], tokens: tuple[int, int]
) -> list[Call]:
    """Replace the senders' sites by sites on their edges. `tokens` is the `(examples, positions)` shape of a site."""
    start = next(index for index, call in enumerate(calls) if any(isinstance(step, Site) for step in call))
    first = next(step for step in calls[start] if isinstance(step, Site))
    example = None if first.example is None else _flat(first.example, tokens)
    position = _flat(first.position, tokens)
    rows = {layer.name: row for row, layer in enumerate(layout.layers)}
    # A receiver reads whole rows of senders. This counts the senders up to the end of each row.
    n_sent = np.cumsum([len(layer.heads) for layer in layout.senders.layers]).tolist()

    # All that lies between two senders is one call, and the sites of its receivers are a small call before it.
    result, sites, steps = list(calls[:start]), list[Stage | Site](), list[Stage | Site]()
    for step in (step for call in calls[start:] for step in call):
        if isinstance(step, Site):
            name = layout.senders.layers[step.layer].name
            is_projected = name in wires.values() and step.part is not None and not step.part.is_whole
            matrix = ("projection", name) if is_projected else None
            change = Stage(_change, (step.heads, step.reference, matrix), (("change", step.layer),))
            if sites:
                result.append(tuple(sites))
            result += [(*steps, step.ungated()), (change,)]
            sites, steps = [], []
        elif isinstance(step.fn, ProjectionWire):
            result.append((Stage(MatrixOfWire(step.fn), step.reads[1:], (("projection", wires[step.writes[0]]),)),))
            steps.append(replace(step, reads=step.reads[:1]))
        elif step.writes[0] in wires:
            row = rows[wires[step.writes[0]]]
            n_sending_rows = n_sent.index(layout.n_senders(row)) + 1
            changes = tuple(("change", sender) for sender in range(n_sending_rows))
            sites.append(EdgeSite(row, None, ("offsets", row), example, position, changes=changes))
            receive = _ReceiveVectors(step.fn) if isinstance(step.fn, VectorsWire) else _receive_stream
            steps.append(Stage(receive, (("offsets", row), *step.reads), step.writes))
        else:
            steps.append(step)
    return [*result, tuple(sites), tuple(steps)]


def edge_bytes(layout: EdgeLayout, tokens: tuple[int, int]) -> tuple[int, int]:
    """Estimate the memory that edges add: to what the baseline keeps, and to what one configuration works with."""
    senders, width = layout.senders, layout.senders.layers[0].head_dim
    stream = 4 * math.prod(tokens) * width
    matrices = 4 * width * sum(len(layer.heads) * layer.head_dim for layer in senders.layers)
    # Each head of a layer may read its own copy of the stream, and compute all heads' vectors from it.
    return senders.size * stream + matrices, (2 * senders.size + 9 * senders.shape[1]) * stream


def _flat(array: Array, tokens: tuple[int, int]) -> np.ndarray:
    """Broadcast a site's examples or positions to all its tokens, and flatten them. They may be traced."""
    return array.__array_namespace__().broadcast_to(array, tokens).reshape(-1)


@dataclass(frozen=True)
class MatrixOfWire:
    """This stage finds the `(head, dim, width)` matrix of a projection, by projecting one unit vector at each token."""

    wire: ProjectionWire

    def __call__(self, *weights: jax.Array) -> tuple[jax.Array]:
        wire, kind = self.wire, type_of(self.wire.piece.inputs[0])
        n_examples, n_positions, n_heads, dim = wire.view.shape
        n_runs = math.ceil(n_heads * dim / (n_examples * n_positions))
        units = jnp.eye(n_runs * n_examples * n_positions, n_heads * dim, dtype=kind.dtype)

        def project(heads: jax.Array) -> jax.Array:
            terms = wire.piece(wire.view.write(heads, kind.shape), *weights)
            return sum(wire.stream_view.read(term).astype(jnp.float32) for term in terms)  # type: ignore[return-value]

        def without_bias(heads: jax.Array) -> jax.Array:
            return jax.jvp(project, [jnp.zeros_like(heads)], [heads])[1]

        rows = jax.lax.collapse(jax.vmap(without_bias)(units.reshape(n_runs, *wire.view.shape)), 0, 4)
        return (rows[: n_heads * dim].reshape(n_heads, dim, -1),)


def _change(sent: jax.Array, reference: jax.Array | None, matrix: jax.Array | None) -> tuple[jax.Array]:
    """Turn a site's `(examples, positions, sender, dim)` value into its `(sender, token, width)` change."""
    change = -sent.astype(jnp.float32)
    if reference is not None:
        # A reference is rounded as `blend` would round it.
        change += jnp.broadcast_to(reference.astype(sent.dtype), sent.shape).astype(jnp.float32)
    change = jax.lax.collapse(change, 0, 2).swapaxes(0, 1)
    return (change if matrix is None else jnp.einsum("htd,hdw->htw", change, matrix, precision="highest"),)


def _plus(stream: jax.Array, offset: jax.Array) -> jax.Array:
    """Add a `(token, width)` offset to the last positions of an `(examples, positions, 1, width)` stream."""
    n_examples, n_positions, _, width = stream.shape
    offset = offset.reshape(n_examples, -1, 1, width)
    offset = jnp.pad(offset, [(0, 0), (n_positions - offset.shape[1], 0), (0, 0), (0, 0)])
    return (stream.astype(jnp.float32) + offset).astype(stream.dtype)


def _receive_stream(offsets: Offsets | None, stream: jax.Array) -> tuple[jax.Array]:
    return (stream if offsets is None else _plus(stream, offsets.array),)


@dataclass(frozen=True)
class _ReceiveVectors:
    """This stage computes again the vectors of each head that has an offset, from its own copy of the stream."""

    wire: VectorsWire

    def __call__(
        self, offsets: Offsets | None, vectors: jax.Array, stream: jax.Array, *weights: PyTree
    ) -> tuple[jax.Array]:
        if offsets is None:
            return (vectors,)
        wire, read_by = self.wire, jnp.array(self.wire.read_by)

        def of_head(offset: jax.Array, index: jax.Array) -> jax.Array:
            own_stream = wire.stream_view.write(_plus(stream, offset), type_of(wire.piece.inputs[0]).shape)
            return wire.view.read(wire.piece(own_stream, *weights)[0])[:, :, index]

        if offsets.receiver is None:
            return (jax.vmap(of_head, out_axes=2)(offsets.array, read_by),)
        return (vectors.at[:, :, offsets.receiver].set(of_head(offsets.array, read_by[offsets.receiver])),)
