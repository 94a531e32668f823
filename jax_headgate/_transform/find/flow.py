"""Find the values that still hold a product's head outputs, on their way to the projection.

Most models only rearrange and scale them. Others take *detours*, such as this one through blocks:

    total = total * shrink + weights @ values      a sum of head outputs, perhaps the carry of a loop
    heads = concatenate(blocks_of_queries)[:, :n]  joined and cut along tokens
    heads = round(heads * 64) / 64

A detour leaves each head in its own columns, so the projection still shows what the heads are. Adding anything else,
such as the residual stream, does not, and neither does cutting or joining along the heads. `widths.py` has the
detours that change the heads' width.
"""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from .attention import AttentionProduct
from .axes import LAYOUTS, Factor, Labels, factors, forward, history_to_products, overlaps, token_factors
from .graph import Node, Value, downstream
from .pieces import PIECES, keeps_order, whole_axes
from .shards import joined_shares, joins
from .sizes import several
from .widths import JOINED, cut_narrower, joined_beside, mapped_apart


class Ungatable(Exception):
    """Raised for attention that was found but cannot be gated. The message gives the reason."""


# An axis that a detour made has one of these as its `Factor.axis`. The first says that it was made from tokens. The
# second says that its origin is not known, so it may come from a loop over heads.
_OF_TOKENS, _UNEXPLAINED = -1, -2

_SUMS = {"add", "add_any", "sub"}
_ROUNDINGS = {"ceil", "floor", "neg", "round"}
INEXACT = _SUMS | _ROUNDINGS | {"clamp", "max", "min"}
"""Operations that do not commute with scaling: a gate before one of them may act differently from a gate after it."""


def is_new(part: Factor) -> bool:
    """Say whether a detour made this factor. Its role is `token` if it could count either examples or positions."""
    return part.axis < 0


@dataclass
class Flow:
    """Where the head outputs of one product go."""

    labels: dict[Value, Labels]
    """The labels of each value that holds the head outputs."""
    before: dict[Value, list[Value]]
    """For each of those values, the values that every path to it crosses, in order, ending with itself."""
    uses: list[tuple[Node, int]] = field(default_factory=list)
    """The matrix products that were reached, each with the index of the operand that holds the head outputs."""
    shifted: set[Value] = field(default_factory=set)
    """The values whose tokens no longer start at the first and go in order."""
    joined: dict[Factor, tuple[Factor, ...]] = field(default_factory=dict)
    """For each axis on which the head outputs lie beside something else, the factors that they have there."""
    mapped: list[Factor] = field(default_factory=list)
    """The factors for which a product on the way had a matrix each."""

    def of_heads(self, value: Value) -> Labels:
        """Return a value's labels as if nothing lay beside the head outputs."""
        return tuple(
            tuple(each for part in parts for each in self.joined.get(part, [part])) for parts in self.labels[value]
        )

    def is_joined(self, value: Value) -> bool:
        """Say whether something else lies beside the head outputs in this value."""
        return any(part.role == JOINED for part in factors(self.labels[value]))

    def before_all(self, values: Sequence[Value]) -> list[Value]:
        """List, in order, the values that every path to every one of `values` crosses."""
        return [value for value in self.before[values[0]] if all(value in self.before[other] for other in values)]


def spread(attention: AttentionProduct, holders: Collection[Value] | None = None, through_maps: bool = False) -> Flow:
    """Follow a product's result forwards, through every operation that leaves it head outputs.

    Detours are followed only if `holders` is given, which is the result of `head_holders`. With `through_maps`, a
    product that keeps the heads apart is one more detour, and no projection.
    """
    assert attention.labels is not None
    start = attention.node.outputs[0]
    flow = Flow({start: attention.labels}, {start: [start]})
    seen = set(start.users)
    # Nodes are visited in execution order, so that all of a node's operands have been labelled before it.
    pending = sorted((node.order, node) for node in seen)
    while pending:
        _, node = heapq.heappop(pending)
        operands = [i for i, value in enumerate(node.inputs) if value in flow.labels]
        widened = {}
        if holders is not None and len(operands) == 1:
            widened = _other_width(node, operands[0], flow, attention, holders, through_maps)
        if node.name == "dot_general" and len(operands) == 1 and not widened:
            flow.uses.append((node, operands[0]))
        if holders is None:
            operands = [i for i in operands if _passes_directly(node, i)]
        elif not widened and not _sums_blocks_of_keys(node, flow, attention):
            operands = [i for i in operands if _passes(node, i, holders)]
        if not operands:
            continue

        inputs = [node.inputs[i] for i in operands]
        crossed = flow.before_all(inputs)
        for result in node.outputs:
            if result in widened:
                found = {widened[result]}
            elif joins(node) is not None:
                found = {joined_shares(node, flow.labels[node.inputs[0]], attention)}
            elif holders is None:
                found = {forward(node, i, flow.labels[node.inputs[i]]) for i in operands}
            else:
                found = {_moved(node, i, flow.labels[node.inputs[i]], result, attention) for i in operands}
            if len(found) > 1:
                raise Ungatable("its output is combined with a rearranged copy of itself")
            flow.labels[result] = found.pop()
            flow.before[result] = [*crossed, result]
            if not flow.shifted.isdisjoint(inputs) or not (result in widened or keeps_order(node, result)):
                flow.shifted.add(result)
            for user in set(result.users) - seen:
                seen.add(user)
                heapq.heappush(pending, (user.order, user))
    return flow


def _other_width(
    node: Node, operand: int, flow: Flow, attention: AttentionProduct, holders: Collection[Value], through_maps: bool
) -> dict[Value, Labels]:
    """If the node changes the width of the heads in one of the ways of `widths.py`, return its results' labels."""
    labels = flow.labels[node.inputs[operand]]
    if through_maps and (mapped := mapped_apart(node, operand, labels, attention)):
        flow.mapped += factors(labels, node.params["dimension_numbers"][1][operand])
        return {node.outputs[0]: mapped}
    if joined := joined_beside(node, operand, labels, attention, holders):
        axis = node.params["dimension"]
        flow.joined[joined[axis][0]] = labels[axis]
        return {node.outputs[0]: joined}
    cuts = {result: cut_narrower(node, labels, result) for result in node.outputs if operand == 0}
    return {result: cut for result, cut in cuts.items() if cut}


def head_holders(nodes: Sequence[Node], products: Collection[Node]) -> set[Value]:
    """Return the values that may be added to head outputs: the head outputs of any of the `products`, and zeros."""
    holders: set[Value] = set()
    for node in nodes:
        holders.update(value for value in node.inputs if value.constant is not None and not np.any(value.constant))
        holding = [i for i, value in enumerate(node.inputs) if value in holders]
        if node in products or any(_hands_on(node, i, holders) for i in holding):
            holders.update(node.outputs)
    return holders


def _hands_on(node: Node, operand: int, holders: Collection[Value]) -> bool:
    """Say whether a node's results belong among the `holders`, given that this operand does."""
    is_zero = not node.inputs[operand].upstream
    if node.name == "reduce_sum":
        return not is_zero
    if is_zero and node.name not in ("div", "mul"):
        # Zeros that mask or pad the residual stream do not make that head outputs.
        data = [value for i, value in enumerate(node.inputs) if _passes(node, i, holders)]
        if not all(value in holders for value in data):
            return False
    return _passes(node, operand, holders)


def _passes_directly(node: Node, operand: int) -> bool:
    """Say whether the node only rearranges, selects or scales this operand."""
    if node.name == "select_n":
        return operand > 0
    if node.name == "div":
        return operand == 0
    return node.name in LAYOUTS or node.name in ("mul", "merge") or joins(node) is not None


def _passes(node: Node, operand: int, holders: Collection[Value]) -> bool:
    """Say whether head outputs in this operand are still head outputs in the node's result, if detours are allowed."""
    if node.name in _SUMS:
        return all(value in holders or not value.shape for value in node.inputs)
    if node.name == "scatter-add":
        return operand != 1 and node.inputs[0] in holders and node.inputs[2] in holders
    if node.name in ("clamp", "max", "min"):
        bounds = [value for i, value in enumerate(node.inputs) if i != operand]
        return all(value.size == 1 or value in holders for value in bounds)
    if node.name in ("carry", "carried"):
        return _only_accumulates(node)
    if node.name in PIECES:
        data_operands = PIECES[node.name]
        return data_operands is None or operand in data_operands
    return node.name in _ROUNDINGS or _passes_directly(node, operand)


def _only_accumulates(node: Node) -> bool:
    """Say whether later iterations only add to the carry that a `carry` or `carried` node belongs to.

    If they used it in a product or in another carry, a gate after the loop would come too late.
    """
    carry = node.outputs[0] if node.name == "carry" else node.outputs[0].carry
    if carry is None:
        return True
    for reached in downstream([carry], lambda user: bool(user.bit) or _ends(user, node)):
        is_a_last_carry = reached.name == "carried" and _ends(reached, node)
        if reached.bit or (is_a_last_carry and reached.outputs[0].carry is not carry):
            return False
    return True


def _ends(node: Node, part_of_loop: Node) -> bool:
    """Say whether `node` makes a result of the loop to which the node `part_of_loop` belongs."""
    return node.eqn is part_of_loop.eqn and node.name in ("carried", "stacked")


def _sums_blocks_of_keys(node: Node, flow: Flow, attention: AttentionProduct) -> bool:
    """Say whether the node sums over tokens that the values have and the queries lack, and not over heads."""
    if node.name != "reduce_sum" or attention.queries is None or attention.values is None:
        return False
    of_values = token_factors(*attention.values)
    of_queries = factors(attention.queries[1])
    labels = flow.labels[node.inputs[0]]
    summed = [part for part in factors(labels, node.params["axes"]) if several(part.size)]
    return all(overlaps(part, of_values) and not overlaps(part, of_queries) for part in summed)


def _moved(node: Node, operand: int, labels: Labels, result: Value, attention: AttentionProduct) -> Labels:
    """Compute the labels of one of a node's results, after a step that may be a detour."""
    if node.name in PIECES:
        return _cut_or_joined(node, operand, labels, result, attention)
    moved = forward(node, operand, labels)
    was_unknown = any(not part.role and several(part.size) for part in factors(labels))
    if node.name == "reshape" or was_unknown:
        return moved
    # An axis that has no role only now comes from broadcasting, as against a gate for each token.
    return tuple(
        tuple(part if part.role else Factor("token", _UNEXPLAINED, 1, part.size) for part in parts) for parts in moved
    )


def _cut_or_joined(node: Node, operand: int, labels: Labels, result: Value, attention: AttentionProduct) -> Labels:
    """Compute the labels after an operation of `PIECES`. Raises `Ungatable` unless it works along tokens."""
    whole = whole_axes(node, operand, result)
    cut = [part for part in factors(labels, set(range(len(labels))) - set(whole)) if several(part.size)]
    new_sizes = {axis: size for axis, size in enumerate(result.shape) if axis not in whole.values()}
    tokens = [part for part in cut if _counts_tokens(part, attention)]
    undecided = []
    if tokens or any(map(several, new_sizes.values())):
        # What is left of an unexplained axis goes on to the projection, which shows whether it counts heads.
        undecided = [part for part in cut if part.axis == _UNEXPLAINED]
    if len(tokens) + len(undecided) < len(cut):
        raise Ungatable(f"its output goes into `{node.name}` along what may be its heads or their width")

    # A single new axis that was made from a single role keeps that role.
    roles = {part.role for part in cut}
    role = roles.pop() if len(roles) == 1 and len(new_sizes) == 1 else "token"
    explained = bool(tokens) or (node.name == "stacked" and _scans_over_tokens(node, attention))
    moved: dict[int, tuple[Factor, ...]] = {after: labels[before] for before, after in whole.items()}
    for axis, size in new_sizes.items():
        moved[axis] = (Factor(role, _OF_TOKENS if explained else _UNEXPLAINED, 1, size),)
    return tuple(moved[axis] for axis in range(len(result.shape)))


def _scans_over_tokens(stacked: Node, attention: AttentionProduct) -> bool:
    """Say whether the scan that ends in the node `stacked` takes its queries from an axis that counts tokens."""
    if attention.queries is None:
        return False
    for value, labels in history_to_products(*attention.queries).items():
        if value.node is not None and value.node.name == "step" and value.node.eqn is stacked.eqn:
            [scanned] = value.node.inputs
            loop = Factor("loop", 0, 1, scanned.shape[0])
            if overlaps(loop, token_factors(scanned, ((loop,), *labels))):
                return True
    return False


def _counts_tokens(part: Factor, attention: AttentionProduct) -> bool:
    """Say whether a factor of the head outputs is known to count tokens, and so cannot count heads or their width."""
    if is_new(part):
        return part.axis == _OF_TOKENS
    known = [each for side in (attention.queries, attention.values) if side for each in token_factors(*side)]
    if overlaps(part, known):
        return True
    # If no product made the queries, no projection shows their tokens. A lone query axis must then be the tokens.
    assert attention.labels is not None
    queries = [each for each in factors(attention.labels) if each.role == "query"]
    not_projected = attention.queries is None or not attention.queries[0].upstream
    return not_projected and part.role == "query" and len(queries) == 1
