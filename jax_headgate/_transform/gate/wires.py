"""Wires show in a jaxpr where edges begin and end. Each is an identity until `stage/edges.py` connects it."""

from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from ..find.views import HeadView
from .piece import Piece


@dataclass(frozen=True)
class Wire:
    """As the function of a stage, a wire passes on its first argument, which is `(examples, positions, units, dim)`.

    This class itself is a receiver that reads a copy of the stream: an MLP, or the output.
    """

    def __call__(self, value: jax.Array, *others: jax.Array) -> tuple[jax.Array]:
        return (value,)


@dataclass(frozen=True)
class VectorsWire(Wire):
    """The queries, keys or values of a layer. Its further arguments are the stream, and then those of `piece`."""

    piece: Piece
    """The function that computes the vectors from the stream, both in the model's own layout."""
    stream_view: HeadView
    view: HeadView
    read_by: tuple[int, ...]
    """For each query head, the index of the vector that it reads."""


@dataclass(frozen=True)
class ProjectionWire(Wire):
    """The head outputs of a layer. Its further arguments are those of `piece`."""

    piece: Piece
    """The function that computes the terms that the heads add to the stream, all in the model's own layout."""
    view: HeadView
    stream_view: HeadView


@dataclass(frozen=True)
class HeadsWire(Wire):
    """Head outputs that have no gates. Attention needs all tokens, so a chain that skips some resumes doing so here."""


def through(wire: Wire, row: str, view: HeadView, x: jax.Array, *others: jax.Array) -> jax.Array:
    """Put a wire on an array in the model's own layout, which `view` reads."""
    return view.write(wired(wire, row, view.read(x), *others), x.shape)


def wired(wire: Wire, row: str, value: jax.Array, *others: jax.Array) -> jax.Array:
    """Put a wire on an `(examples, positions, units, dim)` value. `row` names its row of receivers or senders."""
    return _wire_p.bind(value, *others, wire=wire, row=row)


def is_wire(eqn: JaxprEqn) -> bool:
    return eqn.primitive is _wire_p


def _first(value: Any, *others: Any, **params: Any) -> Any:
    return value


_wire_p = Primitive("headgate_wire")
_wire_p.def_impl(_first)
_wire_p.def_abstract_eval(_first)
mlir.register_lowering(_wire_p, lambda context, value, *others, **params: [value])
