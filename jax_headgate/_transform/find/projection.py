"""Follow head outputs to their projection, which says what the heads are and where to gate them.

The attention product alone cannot tell heads from examples, since both are batch axes to it. The projection can:

    heads = einsum("bhqk,bkhd->bqhd", weights, values)      b and h are both batch axes
    output = heads.reshape(b, q, h * d) @ w_out             h and d are summed over, and b is not

What the projection sums over, apart from the head width `d`, counts heads. The gate goes on the last value before it,
or before a norm across heads if `mixing.py` finds one.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp

from ..marker import MARK
from ..versions import type_of
from .attention import AttentionProduct, feature_factors
from .axes import Factor, Labels, both_orders, factors, history, history_to_products, overlaps, roles, sides_from
from .flow import INEXACT, Flow, Ungatable, is_new, spread
from .graph import Frame, Node, Value, downstream
from .mixing import mixers
from .shards import splits_width
from .sizes import descending, divides, several
from .widths import JOINED, mapped_apart

_MIXED = "a norm or a scale is taken across heads, and no gate can go before it (put the mark there)"
# Messages use these words for the nodes whose names a user would not know.
_PLAIN_NAMES = {
    MARK: "a `mark` that some of it bypasses",
    "carried": "the carry of a loop",
    "carry": "the carry of a loop",
    "step": "a scan",
    "kernel": "the results of a kernel",
    "enter": "a kernel",
    "shard": "a `shard_map`",
}
# The queries' tokens count as merged only if they had several axes within this many values of their projection.
_MOST_VALUES_TO_A_MERGE = 30


@dataclass(frozen=True)
class Projected:
    """Head outputs at the last point before their projection."""

    value: Value
    labels: Labels
    """The value's labels, without the factors of size 1."""
    heads: tuple[Factor, ...]
    """The factors that count heads, starting with the one that varies slowest."""
    projections: tuple[Node, ...]
    weights: tuple[Value, ...]
    merged: bool
    """Whether the query axis was merged from several axes, such as batch and time."""
    in_order: bool
    """False if tokens were picked out or shifted on the way from the attention."""


def follow(attention: AttentionProduct, holders: Callable[[], Collection[Value]]) -> Projected:
    """Follow an attention product to its projection, or raise `Ungatable`.

    `holders` is a function that returns the graph's `head_holders`, because few models need them to be computed.
    """
    if attention.obstacle:
        raise Ungatable(attention.obstacle)
    if not (attention.certain or attention.likely):
        return _projected(attention, spread(attention))
    # The direct way comes first: if it leads to a projection, a product at the end of a detour is only a probe.
    with suppress(Ungatable):
        return _past_any_map(attention, spread(attention), holders)
    return _past_any_map(attention, spread(attention, holders()), holders)


def _past_any_map(attention: AttentionProduct, flow: Flow, holders: Callable[[], Collection[Value]]) -> Projected:
    """Read the heads off a flow, or off a later projection if the flow ends at a product that keeps heads apart."""
    if any(mapped_apart(node, operand, flow.labels[node.inputs[operand]], attention) for node, operand in flow.uses):
        with suppress(Ungatable):
            return _projected(attention, spread(attention, holders(), through_maps=True))
    return _projected(attention, flow)


def _projected(attention: AttentionProduct, flow: Flow) -> Projected:
    """Read the heads off the products that the flow has reached, and check that those are output projections."""
    labelled, uses = flow.labels, flow.uses
    if not uses:
        ends = {user.name for value in labelled for user in value.users if not labelled.keys() & user.outputs}
        if not ends:
            raise Ungatable("no output projection follows it")
        through = " and ".join(sorted(_PLAIN_NAMES.get(name, f"`{name}`") for name in ends))
        raise Ungatable(f"its output goes into {through} before any projection")
    projections = tuple(node for node, _ in uses)
    operands = [node.inputs[operand] for node, operand in uses]
    value = _last_shared(attention.node, flow, operands, projections)

    cuts = [part for known in (value, *operands) for part in factors(flow.of_heads(known))]
    orders = {_heads(node, operand, flow.of_heads(node.inputs[operand]), cuts) for node, operand in uses}
    if len(orders) > 1:
        raise Ungatable("its projections disagree on the order of the heads")
    heads = orders.pop()
    _check_heads_are_features(attention, heads)
    if not heads and any(part.role == "batch" for part in feature_factors(attention)):
        raise Ungatable("the next product does not sum over its heads, so it is no output projection")
    if not all(overlaps(part, heads) for part in flow.mapped if several(part.size)):
        raise Ungatable("a product after it has a matrix for each of several slices that are not its heads")

    mixing = mixers(attention.node, flow, heads)
    _check_no_bypass(attention.node, projections, labelled, mixing)
    if mixing:
        value = _before_mixing(flow, value, mixing, projections)
    else:
        _check_gate_commutes(flow, value, operands)
    labels = tuple(_refined(parts, cuts) for parts in labelled[value])
    if not set(heads) <= set(factors(labels)):
        raise Ungatable(_MIXED)
    dtype = type_of(value.names[0][1]).dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise Ungatable(f"its projection reads {dtype}, which a gate cannot scale")
    if splits_width(attention, value):
        raise Ungatable("the devices of a `shard_map` hold different columns of the same heads")
    weights = tuple(node.inputs[1 - operand] for node, operand in uses)
    return Projected(value, labels, heads, projections, weights, _merged_queries(attention), value not in flow.shifted)


def _last_shared(node: Node, flow: Flow, operands: Sequence[Value], projections: Sequence[Node]) -> Value:
    """Return the last value on which one gate would act on all the projections, whose inputs are `operands`."""
    common = [value for value in flow.before_all(operands) if not flow.is_joined(value)]
    value = next((value for value in reversed(common) if _open_to(value, projections)), None)
    if value is None:
        raise Ungatable(sealed_in(projections[0].frame.seal or node.frame.seal))
    return value


def _before_mixing(flow: Flow, last: Value, mixing: dict[Node, set[Value]], projections: Sequence[Node]) -> Value:
    """Return the last value up to `last` that all mixers read the heads through."""
    common = flow.before_all([last, *(value for read in mixing.values() for value in read)])
    value = next((value for value in reversed(common) if _open_to(value, [*projections, *mixing])), None)
    # Inside a loop or a branch, or before a sum of blocks, the value may be only a part of the head outputs.
    if value is None or _containers(value) != _containers(last):
        raise Ungatable(_MIXED)
    return value


def _containers(value: Value) -> list[Frame]:
    """List the loops, branches and `shard_map`s in which a value is made."""
    return [frame for frame in value.names[0][0].lineage() if frame.kind not in ("call", "sealed")]


def _check_gate_commutes(flow: Flow, value: Value, operands: Sequence[Value]) -> None:
    """Refuse a sum or a rounding between the gate and a projection, with which the gate would not commute."""
    for later in downstream([value], lambda user: not flow.labels.keys() & user.outputs):
        if later.name in INEXACT and any(later.outputs[0] in flow.before[operand] for operand in operands):
            seal = later.frame.seal
            raise Ungatable(sealed_in(seal) if seal else "its projections read it before and after a sum or a rounding")


def sealed_in(frame: Frame | None) -> str:
    """Explain, for a message, why no gate can go in a sealed frame."""
    name = frame.eqn.primitive.name if frame else "call"
    if name.startswith("custom_"):
        return f"it is inside a `{name.removesuffix('_call')}` function, whose rule would ignore a gate"
    return f"it is inside a `{name}`, where no gate can go"


def _check_no_bypass(
    node: Node, projections: Sequence[Node], labelled: Collection[Value], mixing: Collection[Node]
) -> None:
    """Refuse head outputs that also go round their projections, where a gate would miss them.

    The gate comes before the nodes in `mixing`, so a rounding scale may go round, to be undone after the projection.
    """
    after = sum(projection.bit for projection in projections)
    for reached in downstream(node.outputs, lambda user: user in projections or user in mixing):
        rejoins = reached not in projections and any(value.upstream & after for value in reached.inputs)
        escapes = reached.name == "carried" and reached.outputs[0] not in labelled
        if rejoins or escapes or reached.name == MARK:
            raise Ungatable("its output also bypasses the output projection")


def _open_to(value: Value, projections: Sequence[Node]) -> bool:
    """Say whether a gate can be put on this value, and every projection would see it."""
    defining_frame, _ = value.names[0]
    seal = defining_frame.seal
    if seal is None:
        return True
    # A value that is made in a sealed container can be gated once it leaves, which is too late for what reads it there.
    leaves = any(frame.seal is None for frame, _ in value.names)
    return leaves and all(node.frame.seal is not seal for node in projections)


def _refined(parts: Sequence[Factor], cuts: Sequence[Factor]) -> tuple[Factor, ...]:
    """Split factors wherever any of `cuts` does, so that the labels of two values can be compared.

    For example, an axis of 12 heads becomes two factors if another value holds it as 3 groups of 4. Factors of size 1
    are dropped.
    """
    refined = []
    for part in parts:
        if not several(part.size):
            continue
        if part.role in ("", JOINED):
            raise Ungatable("its output is repeated or reshaped across heads before the projection")
        if is_new(part):
            refined.append(part)
            continue
        top = part.stride * part.size
        inner = {cut.stride for cut in cuts if several(cut.size) and overlaps(cut, [part])}
        strides = {top, part.stride} | {stride for stride in inner if not divides(stride, part.stride)}
        for high, low in pairwise(descending(strides)):
            if not divides(low, high):
                raise Ungatable("its projections split it into heads in different ways")
            refined.append(part._replace(stride=low, size=high // low))
    return tuple(refined)


def _heads(node: Node, operand: int, labels: Labels, cuts: Sequence[Factor]) -> tuple[Factor, ...]:
    """Return the factors that a projection sums over besides the head width, in the order of the weight's axes."""
    heads, weight = sides_from(node, operand)
    if apart := _refined(factors(labels, heads.batch), cuts):
        raise Ungatable(
            f"the next product has its own matrix for each of {apart[0].size} slices, which may be heads or "
            "the members of an ensemble (for an ensemble, apply `vmap` to `gated(fn)`, not inside it)"
        )
    if any(part.role == "dim" for part in _refined(factors(labels, heads.free), cuts)):
        raise Ungatable("the next product does not sum over the head width, so it is no output projection")
    in_weight_order = [axis for _, axis in sorted(zip(weight.summed, heads.summed))]
    summed = factors(labels, in_weight_order)
    if any(is_new(part) and several(part.size) for part in summed):
        raise Ungatable("the next product sums over pieces that were joined or repeated, as by a loop over heads")
    return tuple(part for part in _refined(summed, cuts) if part.role != "dim")


def _query_products(attention: AttentionProduct) -> list[tuple[Value, Labels]]:
    """List the results of the matrix products that made the queries, with their labels."""
    if attention.queries is None:
        return []
    past = history_to_products(*attention.queries)
    return [(value, labels) for value, labels in past.items() if value.node and value.node.name == "dot_general"]


def _check_heads_are_features(attention: AttentionProduct, heads: Sequence[Factor]) -> None:
    """Refuse supposed heads that are really positions.

    A classifier on flattened tokens sums over positions, just as a projection sums over heads. Heads differ in that
    they came from the query weights, together with the head width.
    """

    def counts_heads(part: Factor) -> bool:
        return any(
            (part.role, part.axis) == (head.role, head.axis)
            and divides(head.stride, part.stride)
            and divides(part.stride * part.size, head.stride * head.size)
            for head in heads
        )

    decided = False
    for value, labels in _query_products(attention):
        for tokens, weight in both_orders(value.node):
            if "depth" in roles(labels, weight.free.values()):
                decided = True
                if any(several(part.size) and overlaps(part, heads) for part in factors(labels, tokens.free.values())):
                    raise Ungatable("the next product sums over positions, so it is no output projection")
    # If no query weights were found, at least one query axis must be left over to count the positions.
    assert attention.labels is not None
    queries = [part for part in factors(attention.labels) if part.role == "query"]
    if not decided and any(several(part.size) for part in queries) and all(map(counts_heads, queries)):
        raise Ungatable("the next product sums over every query axis, so heads cannot be told from positions")


def _merged_queries(attention: AttentionProduct) -> bool:
    """Say whether the queries' tokens had more than one axis shortly before, as in `(batch * time, width)`."""
    for value, labels in _query_products(attention):
        # Only the axes that the projection takes from the tokens are followed further back.
        token_axes: set[int] = set()
        for side, _ in both_orders(value.node):
            if "depth" not in roles(labels, side.free.values()):
                token_axes.update(side.free.values())
        start = tuple(parts if axis in token_axes else () for axis, parts in enumerate(labels))
        for earlier in history(value, start, lambda *_: True, limit=_MOST_VALUES_TO_A_MERGE).values():
            if sum(part.role == "query" and several(part.size) for part in factors(earlier)) > 1:
                return True
    return False
