"""Cut a jaxpr into stages at its places.

`straighten` first unrolls the jaxpr, and puts a `cut` equation wherever heads are to be gated. `cut` then sorts the
equations into stages. For one layer:

    w = dequantise(stored)          first stage: it depends on the weights alone
    heads = attend(x, w)            second stage: it depends on the inputs, but on no gate
    gated = cut(heads)              a gap, where a site will gate the heads
    y = metric(x + gated @ w)       third stage: all that lies between this cut and the next

A sweep runs the first two stages once, and reruns only those after the site whose gates it changes.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var

from ..._chains.stages import Key, Stage
from ..._support.pytrees import Array
from .. import versions
from ..find.axes import LAYOUTS
from ..find.places import Place
from ..find.views import HeadView
from ..gate.piece import free_variables, last_uses, needed_for, shared_piece, variables
from ..gate.rewrite import Moment, evaluate
from ..gate.tracing import TracedFunction
from ..gate.wires import is_wire
from ..narrow.unread import without_unread

_cut_p = Primitive("headgate_cut")
_cut_p.def_abstract_eval(lambda heads, *taken, **_: heads)


@dataclass(frozen=True)
class SiteGap:
    """The gap between two stages, where a site will gate the head outputs."""

    place: int
    """The index of the place in `TracedFunction.places`."""
    row: int
    heads: int
    """The key of the head outputs that the site reads."""
    result: int
    """The key under which the site writes the gated head outputs."""
    taken: int | None
    """In a `cond`, the key of the boolean that says whether this branch is taken."""


@dataclass(frozen=True)
class Cut:
    """A function as stages and gaps, which name their values by integer keys.

    The first keys stand for the arrays in the function's arguments, and the next for `consts`.
    """

    steps: tuple[Stage | SiteGap, ...]
    consts: Sequence[Array]
    output: int
    working_bytes: int
    """An estimate of the most memory that any one stage needs while it runs."""
    kept_bytes: int
    """The size of all the values that are passed from one step to another."""
    shared_bytes: int
    """The part of `kept_bytes` that is computed from the weights alone."""
    wires: Mapping[Key, str]
    """For the result of each stage that is a `Wire`, the name of its row."""
    wire_tokens: Collection[tuple[int, ...]]
    """The `(examples, positions)` shapes that occur among the wires."""

    @property
    def gaps(self) -> list[SiteGap]:
        return [step for step in self.steps if isinstance(step, SiteGap)]

    def gaps_of(self, row: int) -> list[SiteGap]:
        """List the gaps of one row of gates. In a `cond`, a row has a gap in each branch."""
        return [gap for gap in self.gaps if gap.row == row]


def is_cut(eqn: JaxprEqn) -> bool:
    return eqn.primitive is _cut_p


def straighten(traced: TracedFunction, views: Sequence[HeadView]) -> ClosedJaxpr:
    """Unroll a function into a jaxpr with one float32 result, and a `_cut_p` equation for each run of a place.

    The cuts are all outside any container. Each takes `(examples, positions, heads, dim)`, as `views` reads its place.
    """
    numbers = {place: number for number, place in enumerate(traced.places)}

    def cut_here(place: Place, x: jax.Array, moment: Moment) -> jax.Array:
        view = views[numbers[place]]
        where = {"place": numbers[place], "row": place.row(moment.steps)}
        if moment.taken is None:
            return view.write(_cut_p.bind(view.read(x), **where), x.shape)
        # A branch that is not taken may compute NaN, which must reach no reference and no gradient.
        heads = view.read(jnp.where(moment.taken | jnp.isfinite(x), x, 0))
        x = view.write(_cut_p.bind(heads, moment.taken, **where), x.shape)
        return jax.lax.select(moment.taken, x, jax.lax.stop_gradient(x))

    def straight(*arrays: Any) -> jax.Array:
        [result] = evaluate(traced.jaxpr, arrays, traced.places, cut_here, unroll=True)
        return jnp.array(replicated(result), jnp.float32, copy=True)

    return jax.make_jaxpr(straight)(*traced.jaxpr.in_avals)


def with_narrow_end(unrolled: ClosedJaxpr) -> ClosedJaxpr:
    """Rewrite a jaxpr from `straighten`, so that after its last cut it computes only what its result reads."""
    last_cut = max((index for index, eqn in enumerate(unrolled.eqns) if is_cut(eqn)), default=len(unrolled.eqns))
    return without_unread(unrolled, first=last_cut + 1)


def replicated(x: Any) -> Any:
    """Replicate an explicitly sharded array, which allows no gather or scatter along a sharded axis."""
    if not jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    # The mesh in an array's type names no devices, and a tracer has no other.
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    return jax.sharding.reshard(x, jax.NamedSharding(sharding.mesh, jax.P()))


def cut(closed: ClosedJaxpr, inputs: Collection[int], lean: bool) -> Cut:
    """Cut a jaxpr that `straighten` made into stages.

    What depends on no gate goes into two stages at the start: one for what is computed from the weights alone, and
    one for what also depends on the inputs.

    Args:
        closed: the straightened jaxpr.
        inputs: the indices of the arguments that are inputs, and not weights.
        lean: if true, a stage that uses one layer of a scan's stacked weights slices it out each time that it runs,
            so that no second copy of the weights is kept.
    """
    jaxpr, consts = versions.opened(closed)
    of_inputs = {jaxpr.invars[i] for i in inputs}
    of_gates: set[Var] = set()
    ungated_makers: dict[Var, JaxprEqn] = {}
    weights_only, ungated, cuts = [], [], []
    # There is a list of equations after each cut. The first list is for what comes before any, and stays empty.
    after_cuts: list[list[JaxprEqn]] = [[]]
    for eqn in _needed(jaxpr):
        operands = variables(eqn.invars)
        if is_cut(eqn) or is_wire(eqn):
            cuts.append(eqn)
            after_cuts.append([])
            of_gates.update(eqn.outvars)
        elif not of_gates.isdisjoint(operands):
            after_cuts[-1].append(eqn)
            of_gates.update(eqn.outvars)
        else:
            ungated_makers.update(dict.fromkeys(eqn.outvars, eqn))
            if of_inputs.isdisjoint(operands):
                weights_only.append(eqn)
            else:
                ungated.append(eqn)
                of_inputs.update(eqn.outvars)

    # Each stage repeats the cheap equations that it needs. XLA fuses these into their consumers, whereas keeping
    # their results would copy weights and masks.
    cheap = LAYOUTS | {"dynamic_slice"} if lean else LAYOUTS
    gated_groups = [_with_cheap(eqns, ungated_makers, cheap) for eqns in after_cuts]
    wanted = {var for eqn in cuts for var in variables(eqn.invars)} | set(jaxpr.outvars)
    for group in gated_groups:
        wanted.update(free_variables(group))
    # The first two stages are put together last, since they make only what the others turned out to want.
    weight_makers = {var: eqn for eqn in weights_only for var in eqn.outvars}
    input_group = _with_cheap(needed_for(ungated, wanted, keep_effects=True), weight_makers, cheap)
    wanted.update(free_variables(input_group))
    groups = [needed_for(weights_only, wanted, keep_effects=True), input_group, *gated_groups]

    keys = {var: key for key, var in enumerate([*jaxpr.invars, *jaxpr.constvars])}
    activations = of_gates | (of_inputs - set(jaxpr.invars))
    steps: list[Stage | SiteGap] = []
    working, kept = [0], []
    wires: dict[Key, str] = {}

    def key(var: Var) -> int:
        if not isinstance(var.aval, jax.core.ShapedArray):
            raise ValueError(f"a mutable `{var.aval}` is used across attention layers; pass plain arrays instead")
        return keys.setdefault(var, len(keys))

    # A cut follows every group but the first two and the last.
    for group, next_cut in zip(groups, [None, None, *cuts, None], strict=True):
        reads = free_variables(group)
        writes = [var for eqn in group for var in eqn.outvars if var in wanted and var not in keys]
        kept.append(sum(map(_bytes, writes)))
        if writes:
            steps.append(Stage(shared_piece(reads, group, writes), tuple(map(key, reads)), tuple(map(key, writes))))
            working.append(_peak(group, writes, activations))
        if next_cut is not None and is_wire(next_cut):
            operands = variables(next_cut.invars)
            wire = Stage(next_cut.params["wire"], tuple(map(key, operands)), (key(next_cut.outvars[0]),))
            steps.append(wire)
            wires[wire.writes[0]] = next_cut.params["row"]
            kept.append(_bytes(next_cut.outvars[0]))
        elif next_cut is not None:
            heads, *taken = variables(next_cut.invars)
            place, row = next_cut.params["place"], next_cut.params["row"]
            steps.append(SiteGap(place, row, key(heads), key(next_cut.outvars[0]), key(taken[0]) if taken else None))
            kept.append(_bytes(heads))
    output = key(jaxpr.outvars[0])
    wire_tokens = {versions.type_of(eqn.outvars[0]).shape[:2] for eqn in cuts if is_wire(eqn)}
    return Cut(
        tuple(steps),
        consts,
        output,
        max(working),
        sum(kept),
        shared_bytes=kept[0],
        wires=wires,
        wire_tokens=wire_tokens,
    )


def _needed(jaxpr: Any) -> list[JaxprEqn]:
    """Remove dead code from a jaxpr. Every cut stays, so that a layer which the result ignores still has a site."""
    cuts = [eqn.outvars[0] for eqn in jaxpr.eqns if is_cut(eqn)]
    return needed_for(jaxpr.eqns, {*jaxpr.outvars, *cuts}, keep_effects=True)


def _with_cheap(eqns: Sequence[JaxprEqn], maker: dict[Var, JaxprEqn], cheap: Collection[str]) -> list[JaxprEqn]:
    """Return `eqns`, with the equations that make their operands put in before them wherever those are `cheap`.

    `maker` maps a variable to the equation that makes it, and `cheap` holds the names of primitives.
    """
    result, made = [], set()

    def add(eqn: JaxprEqn) -> None:
        for var in variables(eqn.invars):
            if var not in made and var in maker and maker[var].primitive.name in cheap:
                add(maker[var])
        made.update(eqn.outvars)
        result.append(eqn)

    for eqn in eqns:
        add(eqn)
    return result


def _bytes(var: Var) -> int:
    kind = versions.type_of(var)
    return math.prod(kind.shape) * kind.dtype.itemsize if hasattr(kind, "dtype") else 0


def _peak(eqns: Sequence[JaxprEqn], results: Sequence[Var], counted: Collection[Var] | None = None) -> int:
    """Estimate the most bytes that are alive at once while the equations run, as if XLA fused nothing.

    If `counted` is given, only those variables count, whether the equations read them or make them. Otherwise all that
    the equations make counts.
    """

    def size(names: Sequence[Var]) -> int:
        return sum(_bytes(var) for var in names if counted is None or var in counted)

    peak = alive = 0 if counted is None else size(free_variables(eqns))
    made = {var for eqn in eqns for var in eqn.outvars}
    for eqn, dead in zip(eqns, last_uses(eqns, results)):
        alive += size(eqn.outvars)
        bodies = [versions.opened(body)[0] for body in versions.bodies(eqn)]
        inside = max((_peak(body.eqns, body.outvars) for body in bodies), default=0)
        peak = max(peak, alive + inside)
        alive -= size([var for var in dead if var in made])
    return peak
