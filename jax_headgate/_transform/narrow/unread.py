"""Compute only what the metric reads.

A function usually computes every logit and then takes a few. The slice or gather that takes them can move back through
every equation that treats those entries one by one:

    as written   logits = norm(x) @ w                  (8, 14, 50257)
                 logits[arange(8), -1, answer]
    as run       norm(x[arange(8), -1]) · w[:, answer]      (8,)

A first pass goes backwards, and notes which windows of each variable are read. A second pass evaluates a variable in
full, or else once for each of its windows, whichever is less work.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from .. import versions
from ..find.axes import LAYOUTS
from .alignment import aligned_axes, bind_smaller, has_plain_types, shape_of
from .windows import Extent, IndexNames, Read, Window, take

# A variable is computed in windows only if they hold at most this share of its entries.
_MOST_SHARE = 0.5


def without_unread(closed: ClosedJaxpr, first: int) -> ClosedJaxpr:
    """Return a jaxpr with the same results, whose equations from index `first` on compute only what is read."""
    jaxpr, consts = versions.opened(closed)
    if not has_plain_types(jaxpr.eqns):
        return closed
    plan = _Plan(jaxpr, first)
    if not any(eqn.primitive.name == "dot_general" for eqn in plan.in_windows.values()):
        return closed
    return jax.make_jaxpr(lambda *args: _Evaluation(plan).run([*consts, *args]))(*closed.in_avals)


class _Plan:
    """Which equations are evaluated in full, and which in windows."""

    def __init__(self, jaxpr: Any, first: int) -> None:
        self.jaxpr = jaxpr
        self.in_windows: dict[Var, JaxprEqn] = {}
        """The equation of each variable that is never computed in full."""
        self.reads: dict[Var, Read] = {}
        """The slices and gathers that are computed in full, from a window of their operand, by their result."""

        names = IndexNames(jaxpr.eqns)
        wanted: defaultdict[Var, set[Window]] = defaultdict(set)

        def want(atoms: Sequence[Any], windows: Sequence[Window] | None = None) -> None:
            for number, atom in enumerate(atoms):
                if not isinstance(atom, Literal):
                    wanted[atom].add(Window.whole(shape_of(atom)) if windows is None else windows[number])

        want(jaxpr.outvars)
        for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
            # Earlier equations stay as they are, so that layers share their programs. Mere layouts, such as the
            # transpose of a tied embedding, cost nothing to move.
            may_narrow = len(eqn.outvars) == 1 and (index >= first or eqn.primitive.name in LAYOUTS)
            if may_narrow and _is_worth_windows(eqn, wanted[eqn.outvars[0]]):
                self.in_windows[eqn.outvars[0]] = eqn
                for window in wanted[eqn.outvars[0]]:
                    want(eqn.invars, _operand_windows(eqn, _computable(eqn, window)))
            elif index >= first and Read.is_one(eqn):
                read = self.reads[eqn.outvars[0]] = Read(eqn, names)
                want(eqn.invars[:1], [read.window])
                want(eqn.invars[1:])
            else:
                want(eqn.invars)


def _is_worth_windows(eqn: JaxprEqn, windows: set[Window]) -> bool:
    """Say whether computing these windows of an equation's result is much less work than computing all of it."""
    computed = {_computable(eqn, window) for window in windows}
    n_entries = math.prod(shape_of(eqn.outvars[0]))
    return bool(computed) and 0 < sum(window.n_entries for window in computed) <= _MOST_SHARE * n_entries


def _is_plain_slice(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "slice" and Read.is_one(eqn)


def _computable(eqn: JaxprEqn, window: Window) -> Window:
    """Widen a window of an equation's result along every axis that the equation mixes."""
    if _is_plain_slice(eqn):
        return window
    spans = []
    for axis, (span, size) in enumerate(zip(window.spans, shape_of(eqn.outvars[0]))):
        is_cut = span != Extent(size)
        spans.append(span if is_cut and aligned_axes(eqn, axis) is not None else Extent(size))
    return Window.of(tuple(spans), window.n_points)


def _operand_windows(eqn: JaxprEqn, window: Window) -> list[Window]:
    """Return the window of each operand that a computable window of the result needs."""
    if _is_plain_slice(eqn):
        starts = eqn.params["start_indices"]
        moved = tuple(span._replace(offset=span.offset + start) for span, start in zip(window.spans, starts))
        return [Window(moved, window.n_points)]

    spans_by_operand = [list(map(Extent, shape_of(atom))) for atom in eqn.invars]
    for axis, (span, size) in enumerate(zip(window.spans, shape_of(eqn.outvars[0]))):
        if span != Extent(size):
            for spans, operand_axis in zip(spans_by_operand, aligned_axes(eqn, axis) or ()):
                if operand_axis is not None:
                    spans[operand_axis] = span
    return [Window.of(tuple(spans), window.n_points) for spans in spans_by_operand]


class _Evaluation:
    """One evaluation of a plan. A window is computed when it is first read, since its indices exist only by then."""

    def __init__(self, plan: _Plan) -> None:
        self._plan = plan
        self._order = {eqn.outvars[0]: index for index, eqn in enumerate(plan.jaxpr.eqns) if eqn.outvars}
        self._whole: dict[Var, jax.Array] = {}
        self._windows: dict[tuple[Var, Window], jax.Array] = {}
        self._columns: dict[Hashable, jax.Array] = {}

    def run(self, inputs: Sequence[Any]) -> list[jax.Array]:
        jaxpr = self._plan.jaxpr
        self._whole.update(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        for eqn in jaxpr.eqns:
            result = eqn.outvars[0] if eqn.outvars else None
            if result in self._plan.reads:
                self._whole[result] = self._read(eqn, self._plan.reads[result])
            elif result not in self._plan.in_windows:
                self._whole.update(zip(eqn.outvars, versions.bind(eqn, list(map(self._value, eqn.invars)))))
        return list(map(self._value, jaxpr.outvars))

    def _value(self, atom: Any) -> jax.Array:
        return atom.val if isinstance(atom, Literal) else self._whole[atom]

    def _read(self, eqn: JaxprEqn, read: Read) -> jax.Array:
        """Evaluate a slice or gather, after computing the windows that it needs."""
        operand, *others = eqn.invars
        indices = list(map(self._value, others))
        if not self._is_in_windows(operand):
            return versions.bind(eqn, [self._value(operand), *indices])[0]
        self._columns |= read.columns(indices)
        missing = dict.fromkeys(self._missing(operand, read.window))
        for var, window in sorted(missing, key=lambda pair: self._order[pair[0]]):
            self._windows[var, window] = self._compute(self._plan.in_windows[var], window)
        return read.result(self._window(operand, read.window), indices)

    def _is_in_windows(self, atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in self._plan.in_windows

    def _missing(self, atom: Any, window: Window) -> Iterator[tuple[Var, Window]]:
        """Yield the windows that must still be computed before this one can be read."""
        waiting, seen = [(atom, window)], set(self._windows)
        while waiting:
            var, window = waiting.pop()
            if not self._is_in_windows(var):
                continue
            eqn = self._plan.in_windows[var]
            computable = _computable(eqn, window)
            if (var, computable) not in seen:
                seen.add((var, computable))
                yield var, computable
                waiting += zip(eqn.invars, _operand_windows(eqn, computable))

    def _window(self, atom: Any, window: Window) -> jax.Array:
        """Cut a window out of a value that has been computed, in full or in a wider window."""
        if not self._is_in_windows(atom):
            return take(self._value(atom), Window.whole(shape_of(atom)), window, self._columns)
        computed = _computable(self._plan.in_windows[atom], window)
        return take(self._windows[atom, computed], computed, window, self._columns)

    def _compute(self, eqn: JaxprEqn, window: Window) -> jax.Array:
        """Compute a window of an equation's result from windows of its operands."""
        windows = _operand_windows(eqn, window)
        operands = list(map(self._window, eqn.invars, windows))
        if _is_plain_slice(eqn):
            return operands[0]

        def of_one_point(*operands: jax.Array) -> jax.Array:
            return bind_smaller(eqn, operands, window.shape)[0]

        if window.n_points is None:
            return of_one_point(*operands)
        axes = tuple(None if each.n_points is None else 0 for each in windows)
        return jax.vmap(of_one_point, axes, axis_size=window.n_points)(*operands)
