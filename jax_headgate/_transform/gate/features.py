"""Give a traced function a place for the features of each of a user's dictionaries.

The function comes with a place on every part of the hosts' kinds. It is written once more, with each dictionary around
its host, and with a tag on just what has gates. The dictionaries' weights become constants of the function, like any
others that it closes over.
"""

from dataclasses import replace

import jax
import numpy as np

from ..._chains.dictionaries import Decode, Encode, wide_dtype
from ..._parts import Layer, Layout, Selection, part_of
from ..find.places import Place
from ..marker import tag
from .dictionary import feature_row, find_hosts
from .rewrite import Moment, evaluate
from .tagging import plain_view
from .tracing import TracedFunction
from .unrolling import tags_of


def with_features(traced: TracedFunction, selection: Selection) -> TracedFunction:
    """Return the function with the rows of `selection`. `traced` has those of `selection.with_hosts()`."""
    hosts = find_hosts(selection.features, traced.layout)
    dictionaries = sorted(zip(hosts, selection.features), key=lambda each: each[0])
    tagged: list[tuple[Layer, Place]] = []

    def visit(place: Place, x: jax.Array, moment: Moment) -> jax.Array:
        row = place.row(moment.steps)
        layer, view = traced.layout.layers[row], place.view
        own = [(number, features) for (host, number), features in dictionaries if host == row]
        has_gates = part_of(layer) in selection.parts
        if (own or has_gates) and (place.repeats or moment.taken is not None):
            raise ValueError(
                f"the part at {place.source} is in a `cond`, a `while_loop` or a loop that repeats one layer, so it "
                "cannot be gated in a function with a dictionary: use a Python loop or `if` there"
            )

        for number, features in own:
            host, column = view.read(x), layer.heads.index(number)
            own_row = feature_row(features, layer, number, wide_dtype(x.dtype))
            activations, decoded = Encode(column)(features, host)
            tagged.append((own_row, replace(place, view=plain_view(activations.shape, view))))
            [host] = Decode(column)(features, host, activations, decoded, tag(activations))
            x = view.write(host, x.shape)
        if not has_gates:
            return x
        tagged.append((layer, place))
        return tag(x)

    def rewritten(*arrays: jax.Array) -> list[jax.Array]:
        return evaluate(traced.jaxpr, arrays, traced.places, visit, unroll=True)

    closed = jax.make_jaxpr(rewritten)(*traced.jaxpr.in_avals)

    # The rows keep the order that they had, and the features of a host come just before it.
    old_rows = {layer.name: row for row, layer in enumerate(traced.layout.layers)}

    def order(each: tuple[tuple[Layer, Place], object]) -> int:
        (layer, _), _ = each
        return traced.layout.index(layer.of)[0] if layer.of else old_rows[layer.name]

    rows = sorted(zip(tagged, tags_of(closed), strict=True), key=order)
    new_rows = {layer.name: row for row, ((layer, _), _) in enumerate(rows)}
    layers, places = [], []
    for row, ((layer, place), var) in enumerate(rows):
        if layer.shares is not None:
            layer = replace(layer, shares=new_rows[traced.layout.layers[layer.shares].name])
        layers.append(layer)
        places.append(replace(place, path=(), var=var, rows=np.array(row)))
    return TracedFunction(closed, traced.results, tuple(places), Layout(tuple(layers)))
