"""Follow head outputs to their projection, which says what the heads are and where to gate them."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from .attention import AttentionProduct
from .axes import LAYOUTS, Factor, Labels, factors, forward, history, roles, sides
from .graph import Frame, Node, Value, downstream
from .marker import MARK


class Ungatable(Exception):
    """Why attention that was found cannot be gated."""


@dataclass(frozen=True)
class Projected:
    """Head outputs at the last point before their projection."""

    value: Value
    parts: tuple[Factor, ...]
    """The value's factors above size 1, in memory order."""
    heads: tuple[Factor, ...]
    """Those that count heads, major first."""
    projections: tuple[Node, ...]
    weights: tuple[Value, ...]
    merged: bool
    """The query axis was merged from several."""


def follow(attention: AttentionProduct) -> Projected:
    if attention.labels is None:
        raise Ungatable("it is one fused call, which hides its heads")
    labelled, before, uses = _spread(attention.node.outputs[0], attention.labels)
    if not uses:
        ends = {user.name for value in labelled for user in value.users if user.outputs[0] not in labelled}
        through = " and ".join(sorted(_PLAIN_NAMES.get(name, f"`{name}`") for name in ends))
        raise Ungatable(f"its output goes into {through} before any projection" if ends else _NO_PROJECTION)
    projections = tuple(node for node, _ in uses)

    operands = [node.inputs[operand] for node, operand in uses]
    common = [value for value in before[operands[0]] if all(value in before[other] for other in operands)]
    value = next((value for value in reversed(common) if _open_to(value, projections)), None)
    if value is None:
        raise Ungatable(sealed_in(projections[0].frame.seal or attention.node.frame.seal))
    _check_no_bypass(attention.node, projections)

    cuts = [part for known in (value, *operands) for part in factors(labelled[known])]
    orders = {_heads(node, operand, labelled[node.inputs[operand]], cuts) for node, operand in uses}
    if len(orders) > 1:
        raise Ungatable("its projections disagree on the order of the heads")
    parts, heads = _refined(factors(labelled[value]), cuts), orders.pop()
    _check_heads_are_features(attention, heads)
    weights = tuple(node.inputs[1 - operand] for node, operand in uses)
    return Projected(value, parts, heads, projections, weights, _merged_queries(attention))


def sealed_in(frame: Frame | None) -> str:
    name = frame.eqn.primitive.name if frame else "call"
    if name.startswith("custom_"):
        return f"it is inside a `{name.removesuffix('_call')}` function, whose rule would ignore a gate"
    return f"it is inside a `{name}`, where no gate can go"


_NO_PROJECTION = "no output projection follows it"
_PLAIN_NAMES = {
    MARK: "a `mark` that some of it bypasses",
    "carried": "the carry of a loop",
    "stacked": "the stacked results of a scan",
    "kernel": "the results of a kernel or `shard_map`",
    "enter": "a kernel or `shard_map`",
}


def _passes(node: Node, operand: int) -> bool:
    """Whether a head switched off before the node is still off after it. Adding would undo that."""
    if node.name == "select_n":
        return operand > 0
    if node.name == "div":
        return operand == 0
    return len(node.outputs) == 1 and (node.name in LAYOUTS or node.name in ("mul", "merge"))


def _spread(
    start: Value, labels: Labels
) -> tuple[dict[Value, Labels], dict[Value, list[Value]], list[tuple[Node, int]]]:
    """The values that hold the heads; for each, those that every path to it crosses; the products reached."""
    labelled, before = {start: labels}, {start: [start]}
    uses, seen = [], set(start.users)
    pending = sorted((node.order, node) for node in seen)
    while pending:
        _, node = heapq.heappop(pending)
        operands = [i for i, value in enumerate(node.inputs) if value in labelled]
        if node.name == "dot_general" and len(operands) == 1:
            uses.append((node, operands[0]))
        operands = [i for i in operands if _passes(node, i)]
        if not operands:
            continue
        result, inputs = node.outputs[0], [node.inputs[i] for i in operands]
        found = {forward(node, i, labelled[node.inputs[i]]) for i in operands}
        if len(found) > 1:
            raise Ungatable("its output is combined with a rearranged copy of itself")
        labelled[result] = found.pop()
        before[result] = [*(v for v in before[inputs[0]] if all(v in before[w] for w in inputs)), result]
        for user in set(result.users) - seen:
            seen.add(user)
            heapq.heappush(pending, (user.order, user))
    return labelled, before, uses


def _check_no_bypass(node: Node, projections: Sequence[Node]) -> None:
    after = sum(projection.bit for projection in projections)
    for reached in downstream(node.outputs, lambda user: user in projections):
        rejoins = reached not in projections and any(value.upstream & after for value in reached.inputs)
        if rejoins or reached.name in ("carried", MARK):
            raise Ungatable("its output also bypasses the output projection")


def _open_to(value: Value, projections: Sequence[Node]) -> bool:
    """Whether a gate can be put on this value, and every projection would see it."""
    home = value.names[0][0].seal
    outside = any(frame.seal is None for frame, _ in value.names)
    return outside and (home is None or all(node.frame.seal is not home for node in projections))


def _refined(parts: Sequence[Factor], cuts: Sequence[Factor]) -> tuple[Factor, ...]:
    """Split factors wherever any of `cuts` does, so that two values' labels can be compared."""
    refined = []
    for part in parts:
        if part.size > 1 and not part.role:
            raise Ungatable("its output is repeated or reshaped across heads before the projection")
        top = part.stride * part.size
        inner = {cut.stride for cut in cuts if cut[:2] == part[:2] and part.stride < cut.stride < top}
        for high, low in pairwise(sorted({top, part.stride} | inner, reverse=True)):
            if high % low:
                raise Ungatable("its projections split it into heads in different ways")
            refined.append(part._replace(stride=low, size=high // low))
    return tuple(refined)


def _heads(node: Node, operand: int, labels: Labels, cuts: Sequence[Factor]) -> tuple[Factor, ...]:
    """What the projection sums over besides the head width, in the order of the weight's axes."""
    both = sides(node)
    assert both is not None
    heads, weight = both[operand], both[1 - operand]
    if apart := _refined(factors(labels, heads.batch), cuts):
        raise Ungatable(
            f"the next product has its own matrix for each of {apart[0].size} slices, which may be heads or "
            "the members of an ensemble (for an ensemble, apply `vmap` to `gated(fn)`, not inside it)"
        )
    if any(part.role == "dim" for part in _refined(factors(labels, heads.free), cuts)):
        raise Ungatable("the next product does not sum over the head width, so it is no output projection")
    summed = factors(labels, [axis for _, axis in sorted(zip(weight.summed, heads.summed))])
    return tuple(part for part in _refined(summed, cuts) if part.role != "dim")


def _query_products(attention: AttentionProduct) -> list[tuple[Value, Labels]]:
    """The history of the queries, up to the products that made them."""
    if attention.queries is None:
        return []
    past = history(*attention.queries, lambda value, _: not (value.node and value.node.bit))
    return list(past.items())


def _check_heads_are_features(attention: AttentionProduct, heads: Sequence[Factor]) -> None:
    """A classifier on flattened tokens sums over positions, just as a projection sums over heads.

    Heads differ in that they came from the query weights, together with the head width.
    """

    def counts_heads(part: Factor) -> bool:
        return any(
            part[:2] == head[:2] and head.stride <= part.stride and part.stride * part.size <= head.stride * head.size
            for head in heads
        )

    decided = False
    for value, labels in _query_products(attention):
        both = sides(value.node) if value.node and value.node.name == "dot_general" else None
        for tokens, weight in (both, both[::-1]) if both else ():
            if "depth" in roles(labels, weight.free.values()):
                decided = True
                if any(part.size > 1 and counts_heads(part) for part in factors(labels, tokens.free.values())):
                    raise Ungatable("the next product sums over positions, so it is no output projection")
    assert attention.labels is not None
    queries = [part for part in factors(attention.labels) if part.role == "query"]
    if not decided and any(part.size > 1 for part in queries) and all(map(counts_heads, queries)):
        raise Ungatable("the next product sums over every query axis, so heads cannot be told from positions")


def _merged_queries(attention: AttentionProduct) -> bool:
    """Whether the queries' tokens had more than one axis shortly before, as `(batch * time, width)` has."""
    for value, labels in _query_products(attention):
        if value.node and value.node.name == "dot_general":
            both = sides(value.node)
            assert both is not None
            tokens = [side for side in both if "depth" not in roles(labels, side.free.values())]
            kept = {out for side in tokens for out in side.free.values()}
            start = tuple(parts if axis in kept else () for axis, parts in enumerate(labels))
            for earlier in history(value, start, lambda *_: True, limit=30).values():
                if sum(part.role == "query" and part.size > 1 for part in factors(earlier)) > 1:
                    return True
    return False
