"""Estimate what the baseline of a user's function keeps, so that its reruns can multiply only the changes."""

import math
from collections.abc import Iterable, Iterator

from jax.extend.core import JaxprEqn

from ..._chains.stages import Stage
from .. import versions
from ..gate.piece import Piece
from .chains import ChangeBytes
from .products import OPENED, is_plain_product


def change_bytes(steps: Iterable[object]) -> ChangeBytes:
    """Add up the products among the steps of a `Cut`. That is an upper bound, since no gate reaches some of them."""
    pieces = [step.fn for step in steps if isinstance(step, Stage) and isinstance(step.fn, Piece)]
    n_activations = n_weights = 0
    for eqn in _products(eqn for piece in pieces for eqn in piece.eqns):
        left, right, result = (versions.type_of(atom) for atom in (*eqn.invars, *eqn.outvars))
        # An input has axes for examples and positions, and so more axes than its weight has outside the sum.
        weight, x = (left, right) if left.ndim < right.ndim else (right, left)
        n_activations += math.prod(x.shape) + math.prod(result.shape)
        n_weights += math.prod(weight.shape)
    # Activations are kept in float32, and the copies of weights in bfloat16.
    return ChangeBytes(products=4 * n_activations, rounded_weights=2 * n_weights)


def _products(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for eqn in eqns:
        if is_plain_product(eqn):
            yield eqn
        elif eqn.primitive.name in OPENED:
            yield from _products(versions.opened(next(versions.bodies(eqn)))[0].eqns)
