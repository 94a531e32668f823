"""Evaluate a jaxpr with a change at each place.

This is an interpreter like `jax.core.eval_jaxpr`, which hands each value that is a place to a callback and goes on with
what that returns. A container, such as a scan, is rebuilt around the interpreter only if it holds a place. All other
equations are applied as they are.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from ..._support.pytrees import Array
from .. import versions
from ..find.graph import Path
from ..find.places import Place
from ..marker import MARK
from . import batching
from .piece import last_uses, read
from .segments import in_segments


@dataclass(frozen=True)
class Moment:
    """Which iteration and which branch a place is being evaluated in."""

    steps: tuple[Any, ...] = ()
    """The iteration of each scan around the place. These are Python integers if the scans are unrolled."""
    taken: Any = None
    """In an unrolled `cond`, a boolean array that says whether this branch is the one taken. Elsewhere it is `None`."""


Visit = Callable[[Place, jax.Array, Moment], jax.Array]


def evaluate(
    closed: ClosedJaxpr, args: Sequence[Array], places: Sequence[Place], visit: Visit, unroll: bool
) -> list[jax.Array]:
    """Run a jaxpr, replacing the value of each place by what `visit` returns for it.

    With `unroll`, every visit happens outside all containers: scans become straight lines, and a `cond`
    runs every branch and selects.
    """
    for place in places:
        if unroll and place.in_while:
            raise ValueError(
                f"the attention at {place.source} is in a `while_loop`, which cannot be unrolled to "
                "record or sweep its heads. Use `lax.scan`, or call `gated(fn)` with each set of gates."
            )
    with_places = {place.path[:n] for place in places for n in range(len(place.path) + 1)}
    by_name = {(place.path, place.var): place for place in places}
    return _Evaluator(by_name, with_places, visit, unroll).run(closed, args, (), Moment())


@dataclass(frozen=True)
class _Evaluator:
    places: Mapping[tuple[Path, Var], Place]
    with_places: set[Path]
    """The paths of the bodies that hold a place, at any depth."""
    visit: Visit
    unroll: bool

    def run(self, closed: ClosedJaxpr, args: Sequence[Array], path: Path, moment: Moment) -> list[jax.Array]:
        """Evaluate the body at `path`, and visit each of its places."""
        jaxpr, consts = versions.opened(closed)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        for index, (eqn, dead) in enumerate(zip(jaxpr.eqns, last_uses(jaxpr.eqns, jaxpr.outvars))):
            results = self.equation(eqn, read(env, eqn.invars), path, index, moment)
            for var, value in zip(eqn.outvars, results, strict=True):
                if place := self.places.get((path, var)):
                    with eqn.ctx.manager:
                        value = self.visit(place, value, moment)
                env[var] = value
            # Outside `jit`, this frees each array as soon as the function itself would.
            for var in dead:
                del env[var]
        return read(env, jaxpr.outvars)

    def equation(self, eqn: JaxprEqn, args: list[jax.Array], path: Path, index: int, moment: Moment) -> Sequence[Any]:
        """Evaluate the equation at `index` in the body at `path`."""
        name, params, bodies = eqn.primitive.name, eqn.params, list(versions.bodies(eqn))

        def inside(body: Any, number: int = 0) -> Callable[..., list[jax.Array]]:
            """Turn one of the equation's bodies into a function of its arguments and, optionally, the moment."""
            return lambda values, now=moment: self.run(body, values, (*path, (index, number)), now)

        holds_a_place = any((*path, (index, number)) in self.with_places for number in range(len(bodies)))
        if name == MARK:
            return args
        # Unrolling opens every call, since a jitted body keeps the weights that it closes over to itself.
        if (holds_a_place or self.unroll) and name in versions.CALLS:
            return inside(bodies[0])(args)
        if self.unroll and name == versions.REMAT:
            return inside(bodies[0])(args)
        if self.unroll and _pins_to_one_device(eqn):
            with eqn.ctx.manager:
                return [versions.sharded_as(x, versions.type_of(var)) for x, var in zip(args, eqn.outvars)]
        if self.unroll and name in versions.PYTREE_COPIES:
            # A weight that is copied together with the stream would otherwise seem to depend on the gates.
            return versions.bind_each(eqn, args)
        if not holds_a_place:
            if self.unroll:
                # An unrolled jaxpr is either recorded, or cut into stages that handle batching themselves.
                return versions.bind(eqn, args)
            return batching.bind(eqn, args)

        with eqn.ctx.manager:
            if name == "scan":
                scan = _unrolled_scan if self.unroll else _scan
                return scan(eqn, inside(params["jaxpr"]), args, moment)
            if name == "cond":
                branches = [inside(body, number) for number, body in enumerate(params["branches"])]
                if self.unroll:
                    return _every_branch(eqn, branches, args, moment)
                return lax.switch(args[0], branches, args[1:])
            if name == "while":
                # The operands are the test's constants, then the body's constants, and then the carry.
                n_test = params["cond_nconsts"]
                n_consts = n_test + params["body_nconsts"]
                return lax.while_loop(
                    lambda carry: inside(params["cond_jaxpr"], 1)([*args[:n_test], *carry])[0],
                    lambda carry: inside(params["body_jaxpr"])([*args[n_test:n_consts], *carry]),
                    args[n_consts:],
                )
            if name == "shard_map":

                def unrolled(shares: Sequence[jax.Array], pause: Visit) -> list[jax.Array]:
                    return replace(self, visit=pause, unroll=True).run(bodies[0], shares, (*path, (index, 0)), moment)

                return in_segments(eqn, args, unrolled, self.visit)
            # The only other container that can hold a place is that of `jax.checkpoint`.
            prevent_cse = params["prevent_cse"]
            if isinstance(prevent_cse, tuple):
                prevent_cse = any(prevent_cse)
            return jax.checkpoint(inside(bodies[0]), prevent_cse=prevent_cse, policy=params["policy"])(args)


def _pins_to_one_device(eqn: JaxprEqn) -> bool:
    """Say whether the equation only places arrays on a mesh of one device.

    Such a placement shards nothing, and would keep a sweep from using any other device.
    """
    if eqn.primitive.name == "sharding_constraint":
        targets = [eqn.params["sharding"]]
    elif eqn.primitive.name == "device_put":
        targets = eqn.params["devices"]
    else:
        return False
    memories = {versions.type_of(var).memory_space for var in (*eqn.invars, *eqn.outvars)}
    return len(memories) == 1 and all(isinstance(each, jax.NamedSharding) and each.mesh.size == 1 for each in targets)


def _operands(eqn: JaxprEqn, args: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array], list[jax.Array]]:
    """Split a scan's operands into its constants, its carry and the arrays that it scans over."""
    n_consts, n_carry = versions.scan_split(eqn)
    return args[:n_consts], args[n_consts : n_consts + n_carry], args[n_consts + n_carry :]


def _scan(
    eqn: JaxprEqn, body: Callable[..., list[jax.Array]], args: list[jax.Array], moment: Moment
) -> list[jax.Array]:
    """Rebuild a scan so that it also scans over the number of the iteration, by which `body` picks its gates."""
    consts, carry, xs = _operands(eqn, args)
    length, reverse = eqn.params["length"], eqn.params["reverse"]

    def step(carry: list[jax.Array], scanned: tuple[Any, list[jax.Array]]) -> tuple[list[jax.Array], list[jax.Array]]:
        iteration, sliced = scanned
        results = body([*consts, *carry, *sliced], replace(moment, steps=(*moment.steps, iteration)))
        return results[: len(carry)], results[len(carry) :]

    # Iterations are numbered in execution order, and a reversed scan starts at the end of its arrays.
    steps = jnp.arange(length)[::-1] if reverse else jnp.arange(length)
    carry, ys = lax.scan(step, carry, (steps, xs), reverse=reverse, unroll=eqn.params["unroll"])
    return [*carry, *ys]


def _unrolled_scan(
    eqn: JaxprEqn, body: Callable[..., list[jax.Array]], args: list[jax.Array], moment: Moment
) -> list[jax.Array]:
    """Evaluate a scan as a Python loop."""
    consts, carry, xs = _operands(eqn, args)
    order = range(eqn.params["length"])
    if eqn.params["reverse"]:
        order = order[::-1]
    # An index that is a value, not a literal, leaves every iteration with the same equations.
    indices = jnp.unstack(lax.iota(jnp.int32, len(order)))
    ys = {}
    for step, i in enumerate(order):
        sliced = [_slice(x, indices[i]) for x in xs]
        results = body([*consts, *carry, *sliced], replace(moment, steps=(*moment.steps, step)))
        carry, ys[i] = results[: len(carry)], results[len(carry) :]
    by_index = [ys[i] for i in sorted(ys)]
    stacked = [jnp.stack(each) for each in zip(*by_index)]
    return [*carry, *stacked]


def _slice(x: Any, index: jax.Array) -> jax.Array:
    # `dynamic_index_in_dim` is jitted, which would hide from `cut` that this is only a slice.
    start: list[Any] = [index, *[np.int32(0)] * (np.ndim(x) - 1)]
    return lax.squeeze(lax.dynamic_slice(x, start, (1, *np.shape(x)[1:]), allow_negative_indices=False), [0])


def _every_branch(
    eqn: JaxprEqn, branches: Sequence[Callable[..., list[jax.Array]]], args: list[jax.Array], moment: Moment
) -> list[jax.Array]:
    """Evaluate a `cond` by running all its branches and selecting the results of the one that is taken."""
    if eqn.effects:
        raise ValueError(
            "a `cond` holds both attention and a side effect, such as a print. Recording or sweeping runs "
            "every branch, so move the effect out of it."
        )
    index, *operands = args
    results = []
    for number, branch in enumerate(branches):
        taken = index == number
        # A NaN in a branch that is not taken must not reach the gradient.
        guarded = [
            lax.select(taken, x, lax.stop_gradient(x)) if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact) else x
            for x in operands
        ]
        if moment.taken is not None:
            taken = taken & moment.taken  # The `cond` is itself in a branch of another.
        results.append(branch(guarded, replace(moment, taken=taken)))
    return [lax.select_n(index, *each) for each in zip(*results)]
