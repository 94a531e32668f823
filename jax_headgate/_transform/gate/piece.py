"""`Piece`: some equations of a jaxpr, as a function."""

import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from ..find.fingerprint import fingerprint
from . import batching


class Piece:
    """A list of equations, as a function from `inputs` to `outputs`."""

    __name__ = "stage"  # JAX names the compiled program after this.

    def __init__(self, inputs: Sequence[Var], eqns: Sequence[JaxprEqn], outputs: Sequence[Var]) -> None:
        self.inputs, self.eqns, self.outputs = inputs, eqns, outputs

    def __call__(self, *args: jax.Array) -> tuple[jax.Array, ...]:
        env = dict(zip(self.inputs, args, strict=True))
        for eqn in self.eqns:
            env.update(zip(eqn.outvars, batching.bind(eqn, read(env, eqn.invars))))
        return tuple(read(env, self.outputs))


_pieces: weakref.WeakValueDictionary[Hashable, Piece] = weakref.WeakValueDictionary()


def shared_piece(inputs: Sequence[Var], eqns: Sequence[JaxprEqn], outputs: Sequence[Var]) -> Piece:
    """Return the one `Piece` with this structure, so that layers which are alike are compiled only once."""
    return _pieces.setdefault(fingerprint(inputs, eqns, outputs), Piece(inputs, eqns, outputs))


def read(env: Mapping[Any, Any], atoms: Sequence[Any]) -> list[jax.Array]:
    """Look up the value of each variable or literal."""
    return [var.val if isinstance(var, Literal) else env[var] for var in atoms]


def variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    """List the atoms that are variables, and not literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def free_variables(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """List the variables that the equations read and do not make, in order of first use."""
    made = {var for eqn in eqns for var in eqn.outvars}
    return list(dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars) if var not in made))


def needed_for(eqns: Sequence[JaxprEqn], results: Collection[Var], keep_effects: bool) -> list[JaxprEqn]:
    """List, in order, the equations that `results` depend on. With `keep_effects`, side effects are needed too."""
    wanted, needed = set(results), []
    for eqn in reversed(eqns):
        if (keep_effects and eqn.effects) or not wanted.isdisjoint(eqn.outvars):
            needed.append(eqn)
            wanted.update(variables(eqn.invars))
    return needed[::-1]


def last_uses(eqns: Sequence[JaxprEqn], results: Sequence[Any]) -> list[list[Var]]:
    """List, for each equation, the variables that it is the last to read. `results` are never among them."""
    seen = set(variables(results))
    ends = []
    for eqn in reversed(eqns):
        ends.append(list(set(variables(eqn.invars)) - seen))
        seen.update(ends[-1])
    return ends[::-1]
