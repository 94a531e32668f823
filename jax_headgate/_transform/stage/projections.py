"""Find the matrices by which a function's heads and neurons write to its residual stream."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from ..._chains.stages import loaded
from ..._parts import Layer, Point, part_of
from .. import versions
from ..find.layers import FoundLayer
from ..find.stream import Branch
from ..find.units import Located, PartNotFound
from ..find.wiring import check_is_projection
from ..gate.core import variable_of
from ..gate.editing import Editor
from ..gate.unrolling import Unrolled, unroll
from ..gate.wires import ProjectionWire
from .bound import BoundFunction
from .edges import MatrixOfWire


def projection_matrices(bound: BoundFunction, rows: Sequence[Layer]) -> dict[str, np.ndarray]:
    """Return the `(unit, dim, width)` matrix of each row of heads or neurons, by the row's name."""
    staged = bound.staged
    unrolled = unroll(staged.as_written[staged.first_size if staged.split_arrays else None])
    writers = {row.name: _writer_of(unrolled, row) for row in rows}
    jaxpr, consts = versions.opened(unrolled.jaxpr)

    def matrices(consts: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> dict[str, jax.Array]:
        editor, found = Editor(unrolled.jaxpr), {}
        for var, const in zip(jaxpr.constvars, consts):
            editor.after[var].append(partial(_in_place_of, const))
        editor.run(*arrays)
        for name, (layer, units, branch) in writers.items():
            piece, weights = editor.excerpt(variable_of(units), [term.atom for term in branch.terms])
            wire = ProjectionWire(piece, units.view, layer.residual.view(branch.labels))
            [found[name]] = MatrixOfWire(wire)(*weights)
        return found

    # An experiment is a pytree, so its weights may no longer be those that the function was traced with.
    present = {versions.identity(traced): const for traced, const in zip(staged.consts, bound.consts)}
    consts = [present.get(versions.identity(const), const) for const in consts]
    first_examples = np.arange(staged.first_size)
    arrays = loaded({number: staged.pick(number, array, first_examples) for number, array in enumerate(bound.arrays)})
    # The matrices depend on the weights alone, so the compiler drops the rest of the function.
    with jax.default_matmul_precision("highest"), jax.sharding.use_abstract_mesh(staged.mesh):
        found = jax.jit(matrices)(consts, list(arrays.values()))
    return {row.name: np.asarray(found[row.name]).reshape(len(row.heads), row.head_dim, -1) for row in rows}


def _in_place_of(value: jax.Array, _: jax.Array) -> jax.Array:
    return value


def _writer_of(unrolled: Unrolled, row: Layer) -> tuple[FoundLayer, Located, Branch]:
    """Find a row's layer, its units, and the branch of the stream that is their projection."""
    part = part_of(row)
    layers = [layer for mark, layer in unrolled.complete_marks if mark.row.name == row.name]
    layers += [layer for layer in unrolled.layers if replace(layer.heads.row, part=row.part).name == row.name]
    try:
        if not layers or (layer := layers[0]) is None:
            raise PartNotFound("it belongs to no attention layer")
        if part.point is Point.HEADS:
            units, branch = layer.heads.located, layer.residual.attention_branch()
        elif (mlp := layer.mlp()) is None:
            raise PartNotFound("its layer adds no MLP to the stream")
        elif part in layer.marks:
            units, branch = layer.marks[part].located, mlp
        else:
            units, branch = layer.residual.hidden(mlp), mlp
        check_is_projection(units, branch, layer.residual, f"the {part.unit}s")
    except PartNotFound as reason:
        raise ValueError(
            f"cannot tell what {row.name_of(row.heads[0])} adds to the stream: {reason}. Leave out `written=True`, and "
            "apply the projection yourself."
        ) from None
    return layer, units, branch
