"""Evaluate an unrolled jaxpr with edits, some of which need a part of it to be computed again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from .. import versions
from ..marker import MARK
from .piece import Piece, free_variables, needed_for, read, shared_piece, variables


class Editor:
    """An interpreter that keeps every value. Add the edits first, and then call `run` while tracing."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self._jaxpr, self._consts = versions.opened(closed)
        self._order = {var: index for index, eqn in enumerate(self._jaxpr.eqns) for var in eqn.outvars}
        self.after: dict[Var, list[Callable[[jax.Array], jax.Array]]] = defaultdict(list)
        """For a variable, the functions that its value goes through before anything reads it."""
        self.operands: dict[tuple[Var, int], Callable[[jax.Array], jax.Array]] = {}
        """For an equation's result and the index of an operand, a function that gives what only that equation reads."""
        self.values: dict[Var, Any] = {}

    def run(self, *args: jax.Array) -> list[jax.Array]:
        """Evaluate the jaxpr with all its edits, and return its results."""
        jaxpr = self._jaxpr
        self._write(self.values, [*jaxpr.constvars, *jaxpr.invars], [*self._consts, *args], self.after)
        for eqn in jaxpr.eqns:
            operands = read(self.values, eqn.invars)
            for i, operand in enumerate(operands):
                if eqn.outvars and (edit := self.operands.get((eqn.outvars[0], i))):
                    operands[i] = edit(operand)
            self._write(self.values, eqn.outvars, _apply(eqn, operands), self.after)
        return read(self.values, jaxpr.outvars)

    def again(
        self, targets: Sequence[Var], replaced: Mapping[Var, jax.Array], edited: Collection[Var] = ()
    ) -> list[jax.Array]:
        """Compute some variables again from new values of earlier ones. Only the variables `edited` get their edits."""
        # Under explicit sharding, the equations take only arrays that are sharded as they were traced.
        values = self.values | {var: versions.sharded_as(x, versions.type_of(var)) for var, x in replaced.items()}
        edits = {var: self.after[var] for var in edited}
        for eqn in self._between(replaced, targets):
            self._write(values, eqn.outvars, _apply(eqn, read(values, eqn.invars)), edits)
        return read(values, targets)

    def excerpt(self, source: Var, targets: Sequence[Var]) -> tuple[Piece, list[jax.Array]]:
        """Return the function from one variable to some later ones, and the values of its further arguments."""
        eqns = self._between([source], targets)
        others = [var for var in free_variables(eqns) if var is not source]
        return shared_piece([source, *others], eqns, targets), list(map(self._ahead, others))

    def _ahead(self, atom: Any) -> jax.Array:
        """Return a value that no edit affects, such as a reshaped weight, even if `run` has not reached it yet."""
        if isinstance(atom, Literal) or atom in self.values:
            return read(self.values, [atom])[0]
        eqn = self._jaxpr.eqns[self._order[atom]]
        return _apply(eqn, list(map(self._ahead, eqn.invars)))[eqn.outvars.index(atom)]

    def _between(self, sources: Collection[Var], targets: Sequence[Var]) -> list[JaxprEqn]:
        """List, in order, the equations by which the targets are computed from the sources."""
        first = min(self._order.get(var, -1) for var in sources) + 1
        last = max(self._order.get(var, -1) for var in targets)
        changed, reached = set(sources), []
        for eqn in self._jaxpr.eqns[first : last + 1]:
            if not changed.isdisjoint(variables(eqn.invars)) and not any(var in sources for var in eqn.outvars):
                changed.update(eqn.outvars)
                reached.append(eqn)
        return needed_for(reached, targets, keep_effects=False)

    @staticmethod
    def _write(
        values: dict[Var, Any],
        names: Sequence[Var],
        results: Sequence[Any],
        edits: Mapping[Var, Sequence[Callable[[jax.Array], jax.Array]]],
    ) -> None:
        """Store each result under its variable, after passing it through the edits of that variable."""
        for var, value in zip(names, results, strict=True):
            values[var] = value
            for edit in edits.get(var, ()):
                values[var] = edit(values[var])


def _apply(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Apply an equation, unless it is one of the old tags, which are dropped."""
    return operands if eqn.primitive.name == MARK else versions.bind(eqn, operands)
