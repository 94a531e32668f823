"""Evaluate a `shard_map` that holds places, by dividing it at each of them.

    shard_map(attend; project)      becomes      shard_map(attend); visit(heads); shard_map(project)

Between two segments the head outputs are one array over all devices, still sharded as they were. So gates, references,
records and the stages of a sweep need to know nothing of devices. Whatever else a later segment needs is handed on with
a leading axis of devices, and so stays where it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.extend.core import JaxprEqn, Primitive, Var

from .. import versions
from ..find.places import Place
from .piece import free_variables, read, variables

_pause_p = Primitive("headgate_pause")
_pause_p.def_abstract_eval(lambda heads: heads)


def in_segments(
    eqn: JaxprEqn,
    args: Sequence[jax.Array],
    body: Callable[[Sequence[jax.Array], Callable[..., jax.Array]], list[jax.Array]],
    visit: Callable[..., jax.Array],
) -> list[jax.Array]:
    """Evaluate the `shard_map` equation `eqn`, and visit each of its places outside it.

    Args:
        eqn: the equation.
        args: its operands.
        body: a function that unrolls the equation's body, given its arguments and what to call at each place.
        visit: what `evaluate` calls at each place. It is given `(examples, positions, heads, dim)` over all devices.
    """
    stops: list[tuple[Place, Any]] = []

    def pause(place: Place, x: jax.Array, moment: Any) -> jax.Array:
        assert place.shares is not None
        stops.append((place, moment))
        return place.shares.view.write(_pause_p.bind(place.shares.view.read(x)), x.shape)

    specs = eqn.params["in_specs"], eqn.params["out_specs"]
    unrolled = versions.shard_map_like(eqn, lambda *shares: tuple(body(shares, pause)), *specs)
    jaxpr, consts = versions.opened(jax.make_jaxpr(unrolled)(*args))
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    for each in jaxpr.eqns:
        operands = read(env, each.invars)
        if each.primitive is eqn.primitive:
            env.update(zip(each.outvars, _Segments(each, operands).run(stops, visit)))
        else:
            env.update(zip(each.outvars, versions.bind(each, operands)))
    return read(env, jaxpr.outvars)


class _Held:
    """How a variable of the body is held outside the `shard_map`. This base class holds it by one of the user's specs.

    A device's share goes through `leave` at the end of one segment, and through `enter` at the start of another.
    """

    def __init__(self, spec: P) -> None:
        self.spec = spec

    def leave(self, share: jax.Array) -> jax.Array:
        return share

    def enter(self, share: jax.Array) -> jax.Array:
        return share


class _Stacked(_Held):
    """A variable that is held as a stack of the devices' shares."""

    def leave(self, share: jax.Array) -> jax.Array:
        return lax.expand_dims(share, [0])

    def enter(self, share: jax.Array) -> jax.Array:
        return lax.squeeze(share, [0])


class _Whole(_Held):
    """A place, which is held as one array. Along the mesh axes `repeated`, only its type says that it varies."""

    def __init__(self, spec: P, repeated: tuple[str, ...]) -> None:
        super().__init__(spec)
        self.repeated = repeated

    def leave(self, share: jax.Array) -> jax.Array:
        if not self.repeated:
            return share
        is_first = lax.axis_index(self.repeated) == 0
        return lax.psum(jnp.where(is_first, share, jnp.zeros_like(share)), self.repeated)

    def enter(self, share: jax.Array) -> jax.Array:
        return versions.vary_over(share, frozenset(self.repeated))


class _Segments:
    """A `shard_map` whose body is one straight line, with a `_pause_p` equation at each place."""

    def __init__(self, eqn: JaxprEqn, args: Sequence[jax.Array]) -> None:
        self._eqn = eqn
        self._body, _ = versions.opened(eqn.params["jaxpr"])
        self._arrays = dict(zip(self._body.invars, args, strict=True))
        self._held = {var: _Held(spec) for var, spec in zip(self._body.invars, eqn.params["in_specs"])}

    def run(self, stops: Sequence[tuple[Place, Any]], visit: Callable[..., jax.Array]) -> list[jax.Array]:
        """Run the segments in turn, visit the place after each, and return the results of the `shard_map`."""
        eqns, start = self._body.eqns, 0
        last_use = {var: index for index, eqn in enumerate(eqns) for var in variables(eqn.invars)}
        last_use |= dict.fromkeys(variables(self._body.outvars), len(eqns))
        pauses = [index for index, eqn in enumerate(eqns) if eqn.primitive is _pause_p]
        for end, (place, moment) in zip(pauses, stops, strict=True):
            [before], [after] = eqns[end].invars, eqns[end].outvars
            kept = [var for eqn in eqns[start:end] for var in eqn.outvars if last_use.get(var, 0) > end]
            self._held.update((var, _Stacked(P(self._typed_as_varying(var) or None))) for var in kept)
            self._held[after] = self._whole(place, after)
            ways = [self._held[var] for var in (after, *kept)]
            heads, *others = self._segment(eqns[start:end], [before, *kept], ways)
            self._arrays.update(zip(kept, others))
            self._arrays[after] = versions.sharded_as(visit(place, heads, moment), jax.typeof(heads))
            start = end + 1
        return self._segment(eqns[start:], self._body.outvars, [_Held(spec) for spec in self._eqn.params["out_specs"]])

    def _typed_as_varying(self, var: Any) -> tuple[str, ...]:
        """Return the mesh axes along which a variable may differ. Where types do not say, that is all of them."""
        varying = versions.type_of(var).manual_axis_type.varying
        return tuple(name for name in versions.manual_axes(self._eqn) if name in varying or not self._is_typed)

    @property
    def _is_typed(self) -> bool:
        return self._eqn.params["check_vma"]

    def _whole(self, place: Place, var: Var) -> _Whole:
        assert place.shares is not None
        split = place.shares.split
        repeated = [name for name in self._typed_as_varying(var) if not any(name in names for names in split)]
        return _Whole(P(*(names or None for names in split)), tuple(repeated) if self._is_typed else ())

    def _segment(self, eqns: Sequence[JaxprEqn], results: Sequence[Any], ways: Sequence[_Held]) -> list[jax.Array]:
        """Run some of the body's equations in a `shard_map` of their own, and return `results`, held in these ways."""
        made = {var for eqn in eqns for var in eqn.outvars}
        inputs = [var for var in dict.fromkeys([*free_variables(eqns), *variables(results)]) if var not in made]

        def segment(*shares: jax.Array) -> tuple[jax.Array, ...]:
            env = {var: self._held[var].enter(share) for var, share in zip(inputs, shares)}
            for eqn in eqns:
                env.update(zip(eqn.outvars, versions.bind(eqn, read(env, eqn.invars))))
            return tuple(way.leave(share) for way, share in zip(ways, read(env, results)))

        in_specs, out_specs = [self._held[var].spec for var in inputs], [way.spec for way in ways]
        mapped = versions.shard_map_like(self._eqn, segment, in_specs, out_specs)
        return list(mapped(*(self._arrays[var] for var in inputs)))
