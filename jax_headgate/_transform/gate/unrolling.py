"""Unroll a traced function, with a tag on the heads of each layer and on each marked part, and find its layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.extend.core import ClosedJaxpr, Var

from ..._parts import Layout, Part, part_of
from ..._parts.attention import HEAD
from .. import versions
from ..find.flattening import flatten
from ..find.graph import Value
from ..find.layers import FoundLayer, Tagged, find_layers, layer_of_mark
from ..find.places import Place
from ..find.units import variable
from ..marker import MARK, tag
from .rewrite import Moment, evaluate
from .tracing import TracedFunction


@dataclass(frozen=True)
class Unrolled:
    """A function as one straight jaxpr, with its attention layers."""

    traced: TracedFunction
    """The function as it was written."""
    jaxpr: ClosedJaxpr
    results: Sequence[Value]
    layers: Sequence[FoundLayer]
    complete_marks: Sequence[tuple[Tagged, FoundLayer | None]]
    """The marks of those parts that are marked everywhere, each with its layer. They keep the names that they had."""


def unroll(traced: TracedFunction) -> Unrolled:
    """Unroll a function and find its layers. Raises if a place is in a `cond` or in a loop that repeats it."""
    for place in traced.places:
        if place.repeats:
            raise _not_straight(place)
    visits: list[tuple[Place, int]] = []

    def visit(place: Place, x: jax.Array, moment: Moment) -> jax.Array:
        if moment.taken is not None:
            raise _not_straight(place)
        visits.append((place, place.row(moment.steps)))
        return tag(x)

    def straight(*arrays: jax.Array) -> list[jax.Array]:
        return evaluate(traced.jaxpr, arrays, traced.places, visit, unroll=True)

    closed = jax.make_jaxpr(straight)(*traced.jaxpr.in_avals)
    nodes, results = flatten(closed)
    by_variable = {variable(value): value for node in nodes for value in node.outputs}
    tagged = [
        Tagged(traced.layout.layers[row], place, by_variable[var])
        for (place, row), var in zip(visits, tags_of(closed), strict=True)
    ]
    layers = find_layers(nodes, [each for each in tagged if each.row.part == HEAD.name])

    complete_marks = []
    for mark in (each for each in tagged if each.row.part != HEAD.name):
        part, layer = part_of(mark.row), layer_of_mark(mark, layers)
        if is_named_everywhere(traced.layout, part):
            complete_marks.append((mark, layer))
        elif layer is None or part in layer.marks:
            raise ValueError(
                f"cannot tell which layer the mark at {mark.place.source} belongs to: mark {part.name} once in every "
                "layer"
            )
        if layer is not None:
            layer.marks.setdefault(part, mark)
    return Unrolled(traced, closed, results, layers, complete_marks)


def is_named_everywhere(layout: Layout, part: Part) -> bool:
    """Say whether the function's own rows are all that there is of a part, so that none need be looked for."""
    own, heads = ([layer for layer in layout.layers if layer.part == each.name] for each in (part, HEAD))
    has_own_stacks = not {layer.stack for layer in own} <= {layer.stack for layer in heads}
    if not part.point.is_in_attention and not any(layer.stack == "cross" for layer in own):
        # Cross-attention is the middle of a decoder's layer, and has no stream or MLP of its own.
        heads = [layer for layer in heads if layer.stack != "cross"]
    return bool(own) and (len(own) >= len(heads) or has_own_stacks)


def tags_of(closed: ClosedJaxpr) -> list[Var]:
    """List the variables of a jaxpr's tags, in the order in which they were made."""
    return [eqn.outvars[0] for eqn in versions.opened(closed)[0].eqns if eqn.primitive.name == MARK]


def _not_straight(place: Place) -> ValueError:
    return ValueError(
        f"the attention at {place.source} is in a `cond`, a `while_loop` or a loop that repeats one layer, where only "
        "heads are found. Name other parts yourself, in every layer, with `jax_headgate.mark(x, part=...)`."
    )
