"""Rerun only the tokens from the first one that patching can change.

If a prompt and its counterfactual first differ at token 9 of 14, then in a causal model no patch can change tokens 0
to 8. A site then gates only tokens 9 to 13, and its result is a *suffix*: an array that lacks its first 9 positions.

- An equation that treats positions one by one takes suffixes, and gives a suffix.
- Any other equation, such as attention's, gets whole arrays. Their first positions are taken from the baseline.
- At the next site, the first positions of the heads are compared with the baseline's, and then dropped again.

So no causal mask has to be recognised. If a comparison fails, because the function does carry a change backwards, the
chain gives NaN, and the engine runs that configuration again in full.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from .. import versions
from ..gate import batching
from ..gate.piece import read, variables
from .alignment import Alignment, aligned_axes, bind_smaller, shape_of

# The heads of a rerun and of the baseline come from different programs, which may round in different ways. On GPT-2,
# the sums of one layer differ by up to 8e-6 of the largest value.
_ROUNDING = 1e-5


class Suffix(NamedTuple):
    """Which part of an array is held: the entries from `start` on, along `axis`. All others equal the baseline's."""

    axis: int
    start: int

    def of(self, array: jax.Array) -> jax.Array:
        """Take this suffix of a whole array."""
        return lax.slice_in_dim(array, self.start, None, axis=self.axis)

    def completed(self, suffix: jax.Array, baseline: jax.Array) -> jax.Array:
        """Put the baseline's first entries before a suffix."""
        return jnp.concatenate([lax.slice_in_dim(baseline, 0, self.start, axis=self.axis), suffix], self.axis)


Form = Suffix | None
"""How a value that a gate can change is held: as a suffix, or if this is `None`, whole."""


class _Step(NamedTuple):
    eqn: JaxprEqn
    form: Form
    """The form of its results."""
    alignment: Alignment


@dataclass(frozen=True)
class SuffixPlan:
    """How a run of equations computes on suffixes."""

    inputs: Sequence[Var]
    steps: Sequence[_Step]
    outputs: Sequence[Var]
    forms: Mapping[Var, Form]
    """The form of each variable that a gate can change."""
    completed: Sequence[Var]
    """The suffixes that some equation needs whole. Their baseline values follow `inputs` as arguments."""

    @classmethod
    def of(
        cls, inputs: Sequence[Var], eqns: Sequence[JaxprEqn], outputs: Sequence[Var], forms: Mapping[Var, Form]
    ) -> "SuffixPlan":
        """Plan the equations, given the `forms` of the inputs that a gate can change."""
        forms, steps, completed = dict(forms), [], dict[Var, None]()
        for eqn in eqns:
            changing = [var for var in variables(eqn.invars) if var in forms]
            step = _on_suffixes(eqn, forms) or _Step(eqn, None, [])
            if step.form is None:
                completed.update(dict.fromkeys(var for var in changing if forms[var] is not None))
            if changing:
                forms.update(dict.fromkeys(eqn.outvars, step.form))
            steps.append(step)
        return cls(inputs, steps, outputs, forms, list(completed))

    def run(self, *args: jax.Array) -> list[jax.Array]:
        """Compute the outputs, each in its form, from the inputs and then the baseline values of `completed`."""
        values: dict[Var, Any] = dict(zip(self.inputs, args))
        baselines = dict(zip(self.completed, args[len(self.inputs) :], strict=True))

        def whole(atom: Any) -> jax.Array:
            if isinstance(atom, Literal):
                return atom.val
            form = self.forms.get(atom)
            return values[atom] if form is None else form.completed(values[atom], baselines[atom])

        def suffix(atom: Any, axis: int | None, start: int) -> jax.Array:
            if not isinstance(atom, Literal) and atom in self.forms:
                return values[atom]
            return whole(atom) if axis is None else Suffix(axis, start).of(whole(atom))

        for eqn, form, alignment in self.steps:
            if form is None:
                results = batching.bind(eqn, list(map(whole, eqn.invars)))
            else:
                shape = list(shape_of(eqn.outvars[0]))
                shape[form.axis] -= form.start
                operands = [suffix(atom, axis, form.start) for atom, axis in zip(eqn.invars, alignment)]
                results = bind_smaller(eqn, operands, tuple(shape))
            values.update(zip(eqn.outvars, results))
        return [values[var] for var in self.outputs]


def _on_suffixes(eqn: JaxprEqn, forms: Mapping[Var, Form]) -> _Step | None:
    """Find an axis of the results that is aligned with the suffix of every operand that a gate can change."""
    changing = {i: forms[atom] for i, atom in enumerate(eqn.invars) if not isinstance(atom, Literal) and atom in forms}
    suffixes = {number: form for number, form in changing.items() if form is not None}
    starts = {suffix.start for suffix in suffixes.values()}
    if len(suffixes) < len(changing) or len(starts) != 1 or not eqn.outvars:
        return None
    for axis in range(len(shape_of(eqn.outvars[0]))):
        alignment = aligned_axes(eqn, axis)
        if alignment is not None and all(alignment[number] == suffix.axis for number, suffix in suffixes.items()):
            return _Step(eqn, Suffix(axis, starts.pop()), alignment)
    return None


def without_custom_rules(
    inputs: list[Var], eqns: Sequence[JaxprEqn], outputs: list[Var]
) -> tuple[list[Var], Sequence[JaxprEqn], list[Var]]:
    """Write the equations again with each call opened, so that functions such as ReLU are seen to be elementwise.

    That loses any custom derivative, so the result must never be differentiated.
    """

    def run(inputs: Sequence[Var], eqns: Sequence[JaxprEqn], outputs: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        values = dict(zip(inputs, args, strict=True))
        for eqn in eqns:
            results = None
            if eqn.primitive.name in versions.CUSTOM_RULES | versions.CALLS:
                body, consts = versions.opened(next(versions.bodies(eqn)))
                if not consts:
                    results = run(body.invars, body.eqns, body.outvars, read(values, eqn.invars))
            values.update(zip(eqn.outvars, results or versions.bind(eqn, read(values, eqn.invars))))
        return read(values, outputs)

    traced = jax.make_jaxpr(lambda *args: run(inputs, eqns, outputs, args))(*(var.aval for var in inputs))
    jaxpr, consts = versions.opened(traced)
    if consts or any(isinstance(atom, Literal) for atom in jaxpr.outvars):
        return inputs, eqns, outputs  # A stage has no place for constants, so such equations stay as they are.
    return list(jaxpr.invars), jaxpr.eqns, list(jaxpr.outvars)


@dataclass(frozen=True)
class DropUnchanged:
    """This stage takes the suffix of a site's whole heads, and notes whether the rest is still as in the baseline."""

    start: int

    def __call__(self, heads: jax.Array, baseline: jax.Array, held_so_far: jax.Array) -> tuple[jax.Array, jax.Array]:
        now, before = (array[:, : self.start].astype(jnp.float32) for array in (heads, baseline))
        # Each vector is judged by its own size, so that one large token cannot hide a change in another.
        allowed = _ROUNDING * jnp.abs(before).max(axis=(-2, -1), keepdims=True)
        is_same = (jnp.abs(now - before) <= allowed) | (now == before) | (jnp.isnan(now) & jnp.isnan(before))
        return heads[:, self.start :], held_so_far & is_same.all()


def nan_unless(output: jax.Array, held: jax.Array) -> tuple[jax.Array]:
    """This stage turns the metric into NaN unless an assumption has `held`, such as that some tokens are unchanged."""
    return (jnp.where(held, output, jnp.nan),)
