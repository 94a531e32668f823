"""Write a function again with a tag on each sender, and a wire on each receiver."""

from dataclasses import replace
from functools import partial

import jax
from jax.extend.core import Var

from ..._parts.attention import KEY, QUERY, VALUE
from ..._parts.edges import EdgeLayout
from ..._parts.stream import EMBEDDING, MLP, OUTPUT
from ..find.layers import FoundLayer
from ..find.stream import Branch
from ..find.units import PartNotFound
from ..find.views import HeadView
from ..find.wiring import check_edges
from .core import Rerun, for_each_head, members_of_groups, variable_of
from .tagging import Tagger
from .tracing import TracedFunction
from .unrolling import Unrolled
from .wires import ProjectionWire, VectorsWire, Wire, through, wired


def with_wires(unrolled: Unrolled) -> TracedFunction:
    """Return the function with a row for each sender, and with its edges. Raises if it has none."""
    tagger, layers = Tagger(unrolled), unrolled.layers
    try:
        if not layers:
            raise PartNotFound("it has no attention")
        parallel = check_edges(layers, unrolled.results)
        first, last = layers[0].residual, layers[-1].residual
        tagger.tag_value(layers[0], EMBEDDING, first.located(first.values[0]))
        for layer in layers:
            _wire_attention(tagger, layer)
            if mlp := layer.mlp():
                _wire_mlp(tagger, layer, mlp)
        tagger.edit(last.located(last.values[-1]), partial(through, Wire(), OUTPUT.name))
    except PartNotFound as reason:
        raise ValueError(f"the function has no edges: {reason}") from None
    traced = tagger.traced()
    return replace(traced, edges=EdgeLayout.of(traced.layout, parallel))


def _wire_attention(tagger: Tagger, layer: FoundLayer) -> None:
    """Put a wire on a layer's queries, keys and values, which receive, and on its heads, which send."""
    editor, residual, own = tagger.editor, layer.residual, layer.heads.row
    stream, mixed, branch = residual.located(residual.values[0]), layer.core.mixed, residual.attention_branch()
    found = {part: layer.vectors(part) for part in (QUERY, KEY, VALUE)}
    members_of_groups(list(found.values()), len(own.heads))  # This refuses keys and values that are shared unalike.

    def receive(_: jax.Array) -> jax.Array:
        entering, replaced = stream.view.read(editor.values[variable_of(stream)]), {}
        for part, vectors in found.items():
            assert vectors.read_by is not None
            piece, weights = editor.excerpt(variable_of(stream), [variable_of(vectors)])
            wire = VectorsWire(piece, stream.view, vectors.view, vectors.read_by)
            array = for_each_head(vectors, editor.values[variable_of(vectors)])
            replaced[vectors] = wired(wire, replace(own, part=part.name).name, array, entering, *weights)
        return mixed.view.write(Rerun(editor, mixed, replaced).heads(), mixed.value.shape)

    def send(view: HeadView, heads: jax.Array) -> jax.Array:
        piece, weights = editor.excerpt(variable_of(layer.heads.located), [term.atom for term in branch.terms])
        wire = ProjectionWire(piece, view, residual.view(branch.labels))
        return through(wire, own.name, view, heads, *weights)

    editor.after[variable_of(mixed)].append(receive)
    tagger.edit(layer.heads.located, send)
    tagger.keep(layer.heads, own, layer)


def _wire_mlp(tagger: Tagger, layer: FoundLayer, mlp: Branch) -> None:
    """Compute the MLP from a copy of the stream. The attention may share its norm, and must not see the wire."""
    [read] = mlp.reads
    stream, row = layer.residual.located(read), replace(layer.heads.row, part=MLP.name).name

    def from_a_copy(addends: list[Var]) -> list[jax.Array]:
        copy = through(Wire(), row, stream.view, tagger.editor.values[variable_of(stream)])
        return tagger.editor.again(addends, {variable_of(stream): copy})

    tagger.tag_branch(layer, [MLP], mlp, from_a_copy)
