"""Find linear attention that keeps its keys and values in a state.

    state = decay * state + keys[..., None] * values[..., None, :]      (batch, head, depth, dim)
    heads = (state * queries[..., None]).sum(-2)

No axis of keys is ever summed over, so `attention.py` does not see it. The sign is a product that *reads* a state, to
which products of keys and values were *written*: in a loop, by `cumsum`, one chunk at a time, or all at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .attention import AttentionProduct, operand_labels, origins, result_labels
from .axes import LAYOUTS, Labels, Side, backward, both_orders, factors, overlaps, roles, sides, token_factors
from .graph import Node, Value, downstream
from .pieces import PIECES
from .sizes import several

_ACCUMULATES = {"add", "carry", "cumsum", "sub"}
# A state may pass through these operations between a write and a read.
_LINEAR = {*LAYOUTS, *PIECES, *_ACCUMULATES, "carried", "div", "merge", "mul", "neg", "select_n", "step"}
# The walk from a read back to its writes visits at most this many values.
_MOST_STEPS = 200


@dataclass(frozen=True)
class _Write:
    """A product of keys and values that goes into a state."""

    node: Node
    values: tuple[Value, Labels]
    accumulated: bool
    """Whether the product is added to something, or carried by a loop, on its way to the read."""


def find_linear_attention(nodes: Sequence[Node]) -> list[AttentionProduct]:
    """List the products that read a state with queries. `nodes` leaves out what is already known to be attention."""
    reads: list[AttentionProduct] = []
    writes: set[Node] = set()
    for node in nodes:
        for state, queries in both_orders(node):
            if found := _as_read(node, state, queries):
                read, its_writes = found
                reads.append(read)
                writes.update(write.node for write in its_writes)
                break
    # The delta rule also reads the state with its keys, but only to correct what it then writes.
    return [read for read in reads if not _feeds(read.node, writes)]


def _as_read(node: Node, state: Side, queries: Side) -> tuple[AttentionProduct, list[_Write]] | None:
    """If the product reads `state` with `queries`, return it as attention, with the writes that made the state."""
    if not (state.summed and state.free and queries.value.upstream):
        return None
    result = result_labels(node, query_side=queries, dim_side=state)
    writes = list(_writes(state.value, operand_labels(state, result, summed_as="depth")))
    if not writes:
        return None

    labelled_queries = queries.value, operand_labels(queries, result, summed_as="depth")
    tokens = [*token_factors(*labelled_queries), *token_factors(*writes[0].values)]
    long = [part for part in factors(result) if several(part.size)]
    # An axis that counts neither tokens nor the head width must count heads.
    headed = any(part.role != "dim" and not overlaps(part, tokens) for part in long)
    if not headed and not any(write.accumulated for write in writes):
        return None
    # With one head, this is as much a state-space layer as attention, so it is not certain.
    read = AttentionProduct(
        node, result, certain=headed, queries=labelled_queries, values=writes[0].values, likely=True
    )
    if sum(part.role == "dim" for part in long) > 1:
        obstacle = "its heads share their queries, and so cannot be told from their width"
        read = replace(read, certain=True, obstacle=obstacle)
    return read, writes


def _writes(state: Value, labels: Labels) -> Iterator[_Write]:
    """Walk back from a state, and yield the products of keys and values of which it is a weighted sum."""
    pending, seen = [(state, labels, False)], {state}
    for value, labels, accumulated in pending:
        node = value.node
        if node is None or len(pending) > _MOST_STEPS:
            continue
        earlier = [(operand, backward(node, i, labels)) for i, operand in enumerate(node.inputs)]
        if value.fed_back is not None:
            earlier.append((value.fed_back, labels))
        # An operand with both widths is still the state. A product with no such operand is where both first meet.
        matrices = [(operand, each) for operand, each in earlier if {"depth", "dim"} <= _long_roles(operand, each)]
        if node.name in ("mul", "dot_general") and not matrices:
            if values := _values(node, earlier, accumulated):
                yield _Write(node, values, accumulated)
        elif node.name in _LINEAR:
            if node.name == "mul" and len(matrices) > 1:
                # One of the two is a decay, or else this is no state but, say, a normalised residual stream.
                matrices = [(operand, each) for operand, each in matrices if operand.fed_back is not None]
            for operand, each in matrices:
                if operand not in seen:
                    seen.add(operand)
                    pending.append((operand, each, accumulated or node.name in _ACCUMULATES))


def _long_roles(value: Value, labels: Labels) -> set[str]:
    """Return the roles of the axes along which a value really varies, and is not just broadcast."""
    if value.node is not None and value.node.name == "broadcast_in_dim":
        labels = backward(value.node, 0, labels)
    return {part.role for part in factors(labels) if several(part.size)}


def _values(node: Node, operands: Sequence[tuple[Value, Labels]], accumulated: bool) -> tuple[Value, Labels] | None:
    """If the node multiplies keys by values, return the values with their labels."""
    keys = [each for each in operands if "depth" in _long_roles(*each)]
    values = [each for each in operands if "dim" in _long_roles(*each)]
    if not (keys and values and all(value.upstream for value, _ in operands)):
        return None
    both = sides(node)
    if both is None or not both[0].summed:
        # An outer product holds one token, so it makes a state only if it is added to others.
        return values[0] if accumulated else None
    # What a matrix product sums over must be the same tokens on both sides, or one side is a weight.
    paired = origins(both[0].value, both[0].summed) & origins(both[1].value, both[1].summed)
    _, key_labels = keys[0]
    return values[0] if paired and "batch" in roles(key_labels) else None


def _feeds(read: Node, writes: set[Node]) -> bool:
    """Say whether the result of a read reaches a write with no projection in between."""
    return any(node in writes for node in downstream(read.outputs, lambda node: bool(node.bit)))
