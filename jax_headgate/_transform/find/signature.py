"""Hash what a jaxpr computes, in a way that holds in another process and on another machine.

Each value gets a digest of the primitive that made it, and of its operands' digests. So names of variables, unused
values, and the order of independent steps make no difference. Calls are looked through, so `jit` makes none either.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ..._support.digest import sample_digest, short_digest
from .. import versions

_LOOKED_THROUGH = versions.CALLS | versions.CUSTOM_RULES | {versions.REMAT}
_COPIES = frozenset({"copy", "device_put", "name", "sharding_constraint", "stop_gradient"})
# Whether JAX writes one of these depends on the shapes and types of the arrays.
_LAYOUTS = frozenset({"broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze", "transpose"})


def signature(jaxpr: Any) -> dict[str, str]:
    """Describe a jaxpr by three digests. The contents of its own constants count in none of them.

    Returns:
        `types`, of its inputs and of the release of JAX; `program`, which is of all that it computes from inputs of
        those types; and `outline`, which is of its arithmetic alone, with no shapes, types or literals.
    """
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = list(map(str, range(len(inputs))))
    return {
        "types": short_digest(jax.__version__, len(jaxpr.constvars), list(map(_type, inputs))),
        "program": short_digest(_results(jaxpr, numbers, in_full=True)),
        "outline": short_digest(_results(jaxpr, ["input"] * len(inputs), in_full=False)),
    }


def depends_on(jaxpr: Any, argument: int) -> bool:
    """Say whether a jaxpr's results are computed from one of its arguments."""
    inputs = ["input"] * (len(jaxpr.constvars) + len(jaxpr.invars))
    marked = inputs.copy()
    marked[len(jaxpr.constvars) + argument] = "marked"
    return _results(jaxpr, inputs, in_full=True) != _results(jaxpr, marked, in_full=True)


def _results(jaxpr: Any, inputs: Sequence[str], in_full: bool) -> list[str]:
    """Return a digest of each result, given those of the jaxpr's constants and then of its arguments.

    Without `in_full`, the digests are those of the outline, which ignores shapes, types and literals.
    """
    digests = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> str:
        if isinstance(atom, Literal):
            return short_digest(np.asarray(atom.val)) if in_full else "input"
        return digests[atom]

    for eqn in jaxpr.eqns:
        digests.update(zip(eqn.outvars, _applied(eqn, list(map(read, eqn.invars)), in_full)))
    return list(map(read, jaxpr.outvars))


def _applied(eqn: JaxprEqn, operands: list[str], in_full: bool) -> list[str]:
    """Return a digest of each of an equation's results, given those of its operands."""
    name = eqn.primitive.name
    if name in _COPIES or (name in _LAYOUTS and not in_full):
        return operands
    if name in _LOOKED_THROUGH:
        return _of_body(next(versions.bodies(eqn)), operands, in_full)

    bodies = []
    for body in versions.bodies(eqn):
        n_arguments = len(versions.opened(body)[0].invars)
        bodies.append(_of_body(body, [str(i) if in_full else "input" for i in range(n_arguments)], in_full))
    if not in_full:
        exponent = eqn.params["y"] if name == "integer_pow" else None
        return [short_digest(name, exponent, operands, bodies, number) for number in range(len(eqn.outvars))]
    params = [(key, _param(value)) for key, value in sorted(eqn.params.items()) if key != "name"]
    return [short_digest(name, operands, bodies, params, number, _type(var)) for number, var in enumerate(eqn.outvars)]


def _of_body(body: Any, operands: list[str], in_full: bool) -> list[str]:
    """Return a digest of each result of a body. Its constants are no inputs of the whole, so their contents count."""
    jaxpr, consts = versions.opened(body)
    of_consts = [sample_digest(const).hex() if in_full else "input" for const in consts]
    return _results(jaxpr, of_consts + operands, in_full)


def _type(var: Any) -> str:
    return f"{getattr(var.aval, 'dtype', None)}{getattr(var.aval, 'shape', None)}"


def _param(value: object) -> object:
    """Keep the plain values in a parameter. Others, such as shardings and functions, do not outlive a process."""
    if isinstance(value, tuple | list):
        return list(map(_param, value))
    return str(value) if isinstance(value, int | float | str | np.generic | np.dtype | enum.Enum) else None
