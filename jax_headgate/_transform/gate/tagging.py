"""`Tagger`: write an unrolled function again, with a tag on each array that is to have gates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from ..._parts import BlockShape, Layer, Layout, Part, Point, part_of
from ..find.layers import FoundLayer, Tagged
from ..find.places import Place
from ..find.stream import Branch
from ..find.units import Located
from ..find.views import HeadView, marked_view
from ..marker import tag
from .core import variable_of
from .editing import Editor
from .piece import read
from .tracing import TracedFunction
from .unrolling import Unrolled, tags_of


@dataclass(frozen=True)
class _Row:
    """A row of the new layout, with how to read its tag."""

    layer: Layer
    view: HeadView
    like: Place
    """The place of its layer's heads, or of its own mark."""
    owner: FoundLayer | None


class Tagger:
    """A collection of edits to an unrolled function. The methods prepare them, and `traced` carries them out."""

    def __init__(self, unrolled: Unrolled) -> None:
        self.unrolled, self.editor = unrolled, Editor(unrolled.jaxpr)
        self._tagged: list[_Row] = []

    def keep(self, tagged: Tagged, row: Layer, owner: FoundLayer | None) -> None:
        """Keep the tag of some heads or of a mark, under the name of `row`."""
        kept = _Row(row, tagged.place.view, tagged.place, owner)
        self.editor.after[variable_of(tagged.located)].append(partial(self._tag, kept))

    def edit(self, located: Located, change: Callable[[HeadView, jax.Array], jax.Array]) -> None:
        """Pass a value through `change(view, array)` before anything reads it."""
        self.editor.after[variable_of(located)].append(partial(change, located.view))

    def tag_value(self, layer: FoundLayer, part: Part, located: Located) -> None:
        """Tag a value as a part of a layer."""
        self.edit(located, partial(self.as_part, layer, part))

    def tag_branch(
        self,
        layer: FoundLayer,
        parts: Sequence[Part],
        branch: Branch,
        compute: Callable[[list[Var]], list[jax.Array]] | None = None,
    ) -> None:
        """Tag the sum of a branch's terms and biases. It is added in place of the last, and the others become zeros.

        `compute` gives the values of those addends, if they are not to be the function's own.
        """
        view = layer.residual.view(branch.labels)
        addends = sorted([*branch.terms, *branch.biases], key=lambda term: term.node.order)
        names = [addend.atom for addend in addends]

        def total(_: jax.Array) -> jax.Array:
            values = read(self.editor.values, names) if compute is None else compute(names)
            x = jnp.broadcast_to(reduce(jax.lax.add, values), addends[-1].node.outputs[0].shape)
            for part in parts:
                x = self.as_part(layer, part, view, x)
            return x

        for addend in addends:
            edit = total if addend is addends[-1] else jnp.zeros_like
            self.editor.operands[addend.node.eqn.outvars[0], addend.operand] = edit

    def as_part(self, layer: FoundLayer, part: Part, view: HeadView, x: jax.Array) -> jax.Array:
        """While tracing, tag an array as a part of a layer. `view` reads the array."""
        own, (*tokens, n_units, dim) = layer.heads.row, view.shape
        size = n_units * dim
        units = part.units(BlockShape(own.heads, dim, width=size, hidden=size, neurons=layer.heads.place.neurons))
        assert units is not None
        numbers, unit_dim = units
        if (len(numbers), unit_dim) != (n_units, dim):
            # The part divides the array in its own way, as neurons divide an MLP's hidden vector.
            divided = view.read(x).reshape(*tokens, len(numbers), unit_dim)
            divided = self.as_part(layer, part, plain_view(divided.shape, view), divided)
            return view.write(divided.reshape(view.shape), x.shape)
        row = Layer(own.stack, own.index, numbers, unit_dim, own.source, part=part.name)
        return self._tag(_Row(row, view, layer.heads.place, layer), x)

    def traced(self) -> TracedFunction:
        """Carry out the edits. The rows go by layer, and within a layer as in a loaded model."""
        before, owners = self.unrolled.traced, [*self.unrolled.layers, None]
        closed = jax.make_jaxpr(self.editor.run)(*self.unrolled.jaxpr.in_avals)
        # A marked value that is computed again has two tags, of which only the later is read.
        latest = {row.layer.name: (row, var) for row, var in zip(self._tagged, tags_of(closed), strict=True)}

        def order(tagged: tuple[_Row, Var]) -> tuple[int, Point]:
            row, _ = tagged
            return owners.index(row.owner), part_of(row.layer).point

        rows = sorted(latest.values(), key=order)
        numbers = {row.layer.name: number for number, (row, _) in enumerate(rows)}

        layers, places = [], []
        for number, (row, var) in enumerate(rows):
            layer = row.layer
            if layer.shares is not None:
                layer = replace(layer, shares=numbers[before.layout.layers[layer.shares].name])
            layers.append(layer)
            places.append(replace(row.like, path=(), var=var, view=row.view, rows=np.array(number)))
        return TracedFunction(closed, before.results, tuple(places), Layout(tuple(layers)))

    def _tag(self, row: _Row, x: jax.Array) -> jax.Array:
        self._tagged.append(row)
        return tag(x)


def plain_view(shape: Sequence[int], like: HeadView) -> HeadView:
    """Return the view of an `(examples, positions, units, dim)` array that was read by the view `like`."""
    *tokens, n_units, dim = shape
    view = marked_view((*tokens, n_units * dim), n_units, dim)
    # Reading has merged any token axes that were not told apart, so no later trial can tell them apart either.
    return view if like.clear else replace(view, clear=False, in_order=False)
