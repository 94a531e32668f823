"""Where a jaxpr's heads are, and which row of gates each takes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Var

from .._layout import DEFAULT_STACK, Layer, Layout
from .attention import AttentionProduct, find_attention
from .axes import LAYOUTS, sides
from .graph import Frame, Node, Path, Value, downstream, flatten
from .marker import MARK
from .projection import Projected, Ungatable, follow, sealed_in

HOW_TO_MARK = (
    "Name the heads yourself with `x = jax_headgate.mark(x, n_heads)`, where `x` is the "
    "(..., positions, width) input of the output projection."
)


@dataclass(frozen=True)
class HeadView:
    """How to read an array as `(examples, positions, heads, dim)`."""

    sizes: tuple[int, ...]
    """The array, reshaped so that each axis has one role."""
    groups: tuple[tuple[int, ...], ...]
    """For examples, positions, heads and dim in turn, the axes of `sizes` that make it up."""
    clear: bool
    """Whether examples could be told from positions. Heads and dim always are."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in self.groups)

    def read(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.sizes).transpose(sum(self.groups, ())).reshape(self.shape)

    def write(self, heads: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        order: tuple[int, ...] = sum(self.groups, ())
        spread = heads.reshape([self.sizes[axis] for axis in order])
        return spread.transpose(np.argsort(order).tolist()).reshape(shape)

    def with_examples(self, axis: int | None) -> "HeadView":
        """The view in which this axis of `sizes` is known to count examples; `None` if there is just one."""
        rest = tuple(sorted({*self.groups[0], *self.groups[1]} - {axis}))
        return HeadView(self.sizes, (() if axis is None else (axis,), rest, *self.groups[2:]), len(rest) <= 1)


@dataclass(frozen=True, eq=False)
class Place:
    """A variable that holds head outputs."""

    path: Path
    var: Var
    view: HeadView
    rows: np.ndarray
    """Its row of gates, with an axis for each scan around it: the iterations in order, or 1 if they share."""
    repeats: bool
    """A loop runs it several times with the same row."""
    in_while: bool
    crosses: bool | None
    source: str

    def row(self, steps: Sequence[int]) -> int:
        return int(self.rows[tuple(step if n > 1 else 0 for step, n in zip(steps, self.rows.shape))])


@dataclass(frozen=True)
class _Found:
    node: Node
    value: Value
    view: HeadView
    weights: tuple[Value, ...]
    stack: str = DEFAULT_STACK
    crosses: bool | None = None
    numbers: tuple[int, ...] | None = None
    """Of the heads, if a mark gives them."""

    @property
    def name(self) -> tuple[Frame, Var]:
        return next(name for name in self.value.names if name[0].seal is None)


def locate(closed: ClosedJaxpr) -> tuple[tuple[Place, ...], Layout]:
    """Every place of a jaxpr. Raises unless all the attention in it can be gated."""
    nodes = flatten(closed)
    marks = [node for node in nodes if node.name == MARK]
    candidates = list(find_attention(nodes))
    certain = {attention.node for attention in candidates if attention.certain}
    for node in sorted([*marks, *certain], key=lambda node: node.order):
        if node.is_derivative:
            raise ValueError(
                f"the attention at {node.source} is differentiated inside the function, where its backward "
                "pass cannot be gated to match. Write `grad(gated(fn))` instead of `gated(grad(fn))`."
            )

    found: dict[Value, _Found] = {}
    projections: set[Node] = set()
    for attention in candidates:
        try:
            projected = follow(attention)
        except Ungatable as reason:
            if attention.certain and not _is_marked(attention.node, certain):
                raise _refusal(attention.node, str(reason)) from None
            continue
        if attention.certain or projected.heads:
            new = _detected(attention, projected)
            # The branches of a `cond` or `where` may each compute the heads that one projection reads.
            if found.setdefault(new.value, new).view != new.view:
                raise _refusal(attention.node, "it meets other attention whose heads are laid out differently")
            projections.update(projected.projections)
    if len(projections) < sum(len(each.weights) for each in found.values()):
        raise _refusal(next(iter(found.values())).node, "it shares a projection with other attention")
    everything = [*found.values(), *(_marked(node, projections) for node in marks)]
    if not everything:
        products = [node for node in nodes if node.name == "dot_general"]
        last = f" (its last matrix product is at {products[-1].source})" if products else ""
        raise ValueError(f"found no attention in the function{last}. {HOW_TO_MARK}")
    return _numbered(sorted(everything, key=lambda each: each.node.order))


def _refusal(node: Node, reason: str) -> ValueError:
    return ValueError(f"found attention at {node.source} but cannot gate it: {reason}. {HOW_TO_MARK}")


def _is_marked(node: Node, attention: set[Node]) -> bool:
    """Whether marks catch all of this attention's output, before the residual stream or another layer."""
    reached = list(downstream(node.outputs, lambda user: user.name == MARK))
    marks = sum(user.bit for user in reached if user.name == MARK)
    return marks > 0 and not any(
        user in attention or any(value.upstream & marks for value in user.inputs)
        for user in reached
        if user.name != MARK and not (user.frame.seal and user.frame.seal is node.frame.seal)
    )


def _detected(attention: AttentionProduct, projected: Projected) -> _Found:
    parts = projected.parts
    examples, positions, dim = (
        tuple(i for i, part in enumerate(parts) if part.role == role and part not in projected.heads)
        for role in ("batch", "query", "dim")
    )
    heads = tuple(map(parts.index, projected.heads))
    # With keys shared across the batch, examples and positions are both just queries.
    clear = len(examples) <= 1 and len(positions) <= 1 and not (projected.merged and not examples)
    view = HeadView(tuple(part.size for part in parts), (examples, positions, heads, dim), clear)
    return _Found(attention.node, projected.value, view, projected.weights, crosses=attention.crosses)


def _marked(node: Node, projections: set[Node]) -> _Found:
    if node.frame.seal:
        raise ValueError(f"cannot use the mark at {node.source}: {sealed_in(node.frame.seal)}. Move it outside.")
    source = node.inputs[0].node
    while source is not None and (source.name in LAYOUTS or source.name == "add"):
        source = max(source.inputs, key=lambda value: value.node.order if value.upstream and value.node else -1).node
    if source in projections:
        raise ValueError(
            f"the mark at {node.source} comes after the output projection, which has mixed the heads. "
            "Mark the projection's input."
        )
    value, numbers = node.outputs[0], node.params["heads"]
    *leading, length, _ = value.shape
    shape = (*leading, length, len(numbers), node.params["dim"])
    groups = [range(len(leading)), *([len(leading) + i] for i in range(3))]
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    view = HeadView(
        tuple(shape[axis] for axis in kept),
        tuple(tuple(kept.index(axis) for axis in group if axis in kept) for group in groups),
        clear=True,
    )
    weights = [
        side.value
        for user in downstream([value], lambda user: bool(user.bit) or user.name in ("carried", "stacked"))
        if user.name == "dot_general"
        for side in sides(user) or ()
        if not side.value.upstream & node.bit
    ]
    # With no projection in sight, the heads stand in for it: each iteration that changes them is a layer.
    return _Found(node, value, view, tuple(weights) or (value,), node.params["stack"], numbers=numbers)


def _stored(weight: Value) -> Value:
    while weight.node is not None and weight.node.name in LAYOUTS:
        weight = weight.node.inputs[0]
    return weight


def _are_alternatives(a: _Found, b: _Found) -> bool:
    """Whether two places are one layer, computed in two ways by the branches of a `cond`."""
    forks = [(x, y) for x, y in zip(a.name[0].lineage(), b.name[0].lineage()) if x is not y]
    return (
        bool(forks)
        and forks[0][0].kind == "cond"
        and forks[0][0].path[-1][0] == forks[0][1].path[-1][0]
        and (a.stack, a.view.shape, _iterations(a)) == (b.stack, b.view.shape, _iterations(b))
        and set(map(_stored, a.weights)) == set(map(_stored, b.weights))
    )


def _iterations(found: _Found) -> tuple[int, ...]:
    """For each scan around a place, its length if the projection differs between iterations, else 1."""
    counts = []
    for frame in found.name[0].lineage():
        differs = any(frame in weight.loops for weight in found.weights)
        if frame.kind == "while" and differs:
            raise ValueError(
                f"the attention at {found.node.source} is in a `while_loop` whose iterations use different "
                "weights, so its layers cannot be counted, with or without `mark`. Use `lax.scan`, or "
                "`lax.fori_loop` with Python integers as bounds."
            )
        if frame.kind == "scan":
            counts.append(frame.eqn.params["length"] if differs else min(1, frame.eqn.params["length"]))
    return tuple(counts)


def _numbered(everything: Sequence[_Found]) -> tuple[tuple[Place, ...], Layout]:
    groups: list[list[_Found]] = []
    for found in everything:
        group = next((g for g in groups if all(_are_alternatives(found, other) for other in g)), None)
        groups.append([found]) if group is None else group.append(found)

    runs = []
    tables = [np.zeros(_iterations(group[0]), int) for group in groups]
    for number, (group, table) in enumerate(zip(groups, tables)):
        for steps in np.ndindex(table.shape):
            # A scan's body is in the graph once, so a node's order places it only within one iteration.
            scans = [frame for frame in group[0].name[0].lineage() if frame.kind == "scan"]
            starts = [min(_first_in(frame, everything)) for frame in scans]
            when = (*(x for pair in zip(starts, steps) for x in pair), group[0].node.order)
            runs.append((when, number, steps))

    layers, counts = [], Counter[str]()
    sources = [group[0].node.source for group in groups]
    for row, (_, number, steps) in enumerate(sorted(runs)):
        first = groups[number][0]
        tables[number][steps] = row
        _, _, n_heads, dim = first.view.shape
        heads = tuple(range(n_heads)) if first.numbers is None else first.numbers
        layers.append(Layer(first.stack, counts[first.stack], heads, dim, sources[number]))
        counts[first.stack] += 1

    places = []
    for group, table, source in zip(groups, tables, sources):
        for found in group:
            frame, var = found.name
            lengths = [each.eqn.params["length"] for each in frame.lineage() if each.kind == "scan"]
            in_while = any(each.kind == "while" for each in frame.lineage())
            repeats = in_while or math.prod(lengths) > table.size
            view = replace(found.view, clear=found.view.clear and not repeats)
            if table.size:
                places.append(Place(frame.path, var, view, table, repeats, in_while, found.crosses, source))
    return tuple(places), Layout(tuple(layers))


def _first_in(frame: Frame, everything: Sequence[_Found]) -> list[int]:
    return [found.node.order for found in everything if frame in found.name[0].lineage()]
