"""Decide which row of gates each array of head outputs takes.

A *run* is one array in one iteration of each scan whose projection changes. Runs are layers of their own, in execution
order, except where the same projection shows that one layer is reached in several ways:

- by the branches of a `cond`;
- both inside and outside a loop that repeats it, as in prefill and decoding, or in chunks and their remainder.

A block that Python calls twice has a row for each call, and the layout says that the two share their weights.

For example, a model of two layers may call them one by one in prefill, and scan over them in each step of decoding:

    run                            projection    row
    prefill, first layer           weights[0]    0
    prefill, second layer          weights[1]    1
    decoding, scan iteration 0     weights[0]    0
    decoding, scan iteration 1     weights[1]    1
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jax.extend.core import Var

from ..._parts import Layer, Layout
from ..._parts.layer import DEFAULT_STACK
from ..._parts.part import part_named
from .devices import Shares, Undivided, across_devices
from .graph import Frame, Node, Path, Value
from .sharing import weight_name
from .sizes import several
from .views import HeadView


@dataclass(frozen=True, eq=False)
class Place:
    """A variable of the jaxpr that holds head outputs, or another marked part, with its rows of gates."""

    path: Path
    var: Var
    view: HeadView
    rows: np.ndarray
    """The place's rows of gates, as an array with an axis for each scan around it, outermost first.

    An axis runs over the scan's iterations in execution order, or has size 1 if they all share a row.
    """
    repeats: bool
    """Whether one of its rows is used several times in one forward pass, or for arrays of different shapes."""
    in_while: bool
    crosses: bool | None
    """Whether this is cross-attention, if that is known."""
    source: str
    """The place's location for messages, as `Node.where` gives it."""
    shares: Shares | None = None
    """Inside a `shard_map`, how the devices hold the place. `view` is then that of the array over all devices."""
    neurons: tuple[int, ...] | None = None
    """The numbers of the neurons in the same layer, if a pruned model's mark gives them."""

    def row(self, steps: Sequence[int]) -> int:
        """Return the row of gates for the given iteration of each scan around the place."""
        return int(self.rows[self.index_at(steps)])

    def index_at(self, steps: Sequence[int]) -> tuple[int, ...]:
        """Return the index into `rows` for those iterations, which may be traced."""
        return tuple(step if n > 1 else 0 for step, n in zip(steps, self.rows.shape))


@dataclass(frozen=True, eq=False)
class Found:
    """Head outputs that were detected or marked, before they have a row."""

    node: Node
    value: Value
    view: HeadView
    weights: tuple[Value, ...]
    """The weights of the output projections that read the value."""
    stack: str = DEFAULT_STACK
    crosses: bool | None = None
    numbers: tuple[int, ...] | None = None
    """The numbers of the heads, if a mark gives them."""
    owns_weights: bool = True
    """If false, the weights do not tell which layer this is."""
    part: str = "head"
    shares: Shares | None = None
    neurons: tuple[int, ...] | None = None
    """The numbers of the neurons in the same layer, if a pruned model's mark gives them."""

    @property
    def target(self) -> tuple[Frame, Var]:
        """The value's first frame and variable outside any sealed container. The gate goes there."""
        return next(name for name in self.value.names if name[0].seal is None)

    @property
    def heads(self) -> tuple[int, ...]:
        return tuple(range(self.view.shape[2])) if self.numbers is None else self.numbers

    @cached_property
    def frames(self) -> list[Frame]:
        """The frames around the gate, outermost first."""
        return self.target[0].lineage()

    @cached_property
    def scans(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.kind == "scan"]

    @cached_property
    def repeating(self) -> tuple[Frame, ...]:
        """The loops around the value whose iterations all use the same projection."""
        loops = [frame for frame in self.frames if frame.kind in ("scan", "while")]
        return tuple(frame for frame in loops if not any(frame in weight.loops for weight in self.weights))


@dataclass(frozen=True, eq=False)
class _Run:
    """An array of head outputs in one iteration of each scan around it."""

    found: Found
    steps: tuple[int, ...]

    @cached_property
    def projection(self) -> Hashable:
        """A key that is equal for runs that have the same heads and project them with the same weights."""
        found = self.found
        if not found.owns_weights:
            return self
        steps = dict(zip(found.scans, self.steps))
        weights = frozenset(weight_name(weight, steps) for weight in found.weights)
        return found.stack, found.heads, found.view.shape[3], weights


def number(everything: Sequence[Found]) -> tuple[tuple[Place, ...], Layout]:
    """Give each run a row of gates, and return the places and their layout. `everything` is in execution order."""
    everything = [_over_all_devices(found) for found in everything]
    # These become `Place.rows`, and are filled in below.
    tables = {found: np.zeros(_iterations(found), int) for found in everything}
    runs = [_Run(found, steps) for found, table in tables.items() for steps in np.ndindex(table.shape)]
    runs = _in_execution_order(runs)
    by_projection = defaultdict(list)
    for run in runs:
        by_projection[run.projection].append(run)

    # A layer is a list of passes. A pass is a list of runs in different branches, so only one of them happens.
    when = {run: index for index, run in enumerate(runs)}
    layers = [layer for alike in by_projection.values() for layer in _layers(_passes(alike))]
    layers.sort(key=lambda passes: min(when[each[0]] for each in passes))

    described, counts = [], Counter[tuple[str, str]]()
    first_rows: dict[Hashable, int] = {}
    repeated: set[Found] = set()
    sources = {found: found.node.source for found in everything}
    for row, passes in enumerate(layers):
        members = sorted((run for each in passes for run in each), key=when.__getitem__)
        for run in members:
            tables[run.found][run.steps] = row
        if len(passes) > 1 or len({run.found.view.shape for run in members}) > 1:
            repeated.update(run.found for run in members)
        first = members[0].found
        # A layer whose projection an earlier layer has used shares that layer's weights.
        first_row = first_rows.setdefault(members[0].projection, row)
        shares = None if first_row == row else first_row
        index = counts[first.stack, first.part]
        described.append(
            Layer(first.stack, index, first.heads, first.view.shape[3], sources[first], shares, part=first.part)
        )
        counts[first.stack, first.part] += 1

    if len({layer.name for layer in described}) < len(described):
        raise ValueError(
            "a stack has the name of a part that is marked too, so names would be ambiguous: rename the stack"
        )
    places = [_place(found, table, found in repeated) for found, table in tables.items() if table.size]
    return tuple(places), Layout(tuple(described))


def _over_all_devices(found: Found) -> Found:
    """If the value is inside a `shard_map`, count its heads and tokens on all devices."""
    if found.target[0].shard_map is None:
        return found
    is_head = found.part == "head"
    try:
        view, shares = across_devices(found.value, found.view, is_head, part_named(found.part).belongs_to_head)
    except Undivided as reason:
        raise ValueError(
            f"cannot gate the {'heads' if is_head else found.part} at {found.node.where} inside a `shard_map`: "
            f"{reason}. Call `gated` inside the `shard_map`, where it takes each device's own gates, or return the "
            "array from the `shard_map` and `mark` it outside."
        ) from None
    # A mark numbers the heads of one device.
    numbers = found.numbers if view.shape[2] == found.view.shape[2] else None
    return replace(found, view=view, shares=shares, numbers=numbers)


def _iterations(found: Found) -> tuple[int, ...]:
    """Count the rows that each scan around a place needs: one for each iteration, unless they share a projection."""
    if any(frame.kind == "while" and frame not in found.repeating for frame in found.frames):
        raise ValueError(
            f"the attention at {found.node.where} is in a `while_loop` whose iterations use different "
            "weights, so its layers cannot be counted, with or without `mark`. Use `lax.scan`, or "
            "`lax.fori_loop` with Python integers as bounds."
        )
    counts = []
    for frame in found.scans:
        length = frame.eqn.params["length"]
        shares_one_row = frame in found.repeating and length != 0
        counts.append(1 if shares_one_row else length)
    return tuple(counts)


def _in_execution_order(runs: Sequence[_Run]) -> list[_Run]:
    # A scan's body is in the graph once, so a node's order places it only within one iteration.
    starts: dict[Frame, int] = {}
    for run in runs:
        for frame in run.found.scans:
            starts.setdefault(frame, run.found.node.order)

    def when(run: _Run) -> tuple[int, ...]:
        key: list[int] = []
        for frame, step in zip(run.found.scans, run.steps):
            key += [starts[frame], step]
        return (*key, run.found.node.order)

    return sorted(runs, key=when)


def _passes(runs: Sequence[_Run]) -> list[list[_Run]]:
    """Group the runs of one projection into passes: runs in different branches of a `cond` go together."""
    passes: list[list[_Run]] = []
    for run in runs:
        for alternatives in passes:
            if all(_exclude_each_other(run, other) for other in alternatives):
                alternatives.append(run)
                break
        else:
            passes.append([run])
    return passes


def _exclude_each_other(a: _Run, b: _Run) -> bool:
    """Say whether two runs lie in different branches of one `cond`, in the same iteration of the scans around it."""
    n_scans = 0
    for mine, other in zip(a.found.frames, b.found.frames):
        if mine is not other:
            # Here the two part ways. The last entry of a path starts with the index of the container's equation.
            same_cond = mine.kind == "cond" and mine.path[-1][0] == other.path[-1][0]
            return same_cond and a.steps[:n_scans] == b.steps[:n_scans]
        if mine.kind == "scan":
            n_scans += 1
    return False


def _layers(passes: Sequence[list[_Run]]) -> list[list[list[_Run]]]:
    """Divide the passes through one projection into layers.

    The passes are grouped by the loops that repeat them. If all groups are equally long, the n-th pass of each is the
    n-th layer. Otherwise they cannot be matched up, and all are one layer.
    """
    by_loops = defaultdict(list)
    for each in passes:
        loops = frozenset(frame for run in each for frame in run.found.repeating)
        by_loops[loops].append(each)
    # A model that calls one block three times does so in prefill and again in decoding, and has three layers in both.
    if len({len(alike) for alike in by_loops.values()}) == 1:
        return [list(matching) for matching in zip(*by_loops.values())]
    return [list(passes)]


def _place(found: Found, table: np.ndarray, shares_a_row: bool) -> Place:
    frame, var = found.target
    in_while = any(each.kind == "while" for each in found.frames)
    n_repeats = math.prod(each.eqn.params["length"] for each in found.scans if each in found.repeating)
    repeats = shares_a_row or in_while or several(n_repeats)
    # Each repetition may see other tokens, so a repeated place has no fixed examples or positions.
    view = replace(found.view, clear=found.view.clear and not repeats)
    source = found.node.where
    return Place(frame.path, var, view, table, repeats, in_while, found.crosses, source, found.shares, found.neurons)
