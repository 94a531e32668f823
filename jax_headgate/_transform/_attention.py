"""Find the products of attention weights and values.

Attention is two products: the second sums over an axis that one side of the first, the keys, brought in.
An MLP and a mixture-of-experts router have that form too. A jaxpr does not say which arrays are weights,
so the evidence is in how the axes flow: see `_judge`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ._axes import LAYOUTS, Labels, Side, carry, factors, history, label, roles, sides
from ._graph import Node, Value

_FUSED = re.compile(r"attention|attn|fmha", re.IGNORECASE)


@dataclass(frozen=True)
class Attention:
    node: Node
    """The product whose result is the head outputs, or a fused call that hides it."""
    labels: Labels | None = None
    """The result's axes: `batch` (heads among them), `query` (grouped heads among them) and `dim`."""
    certain: bool = True
    """If false, it counts as attention only when a projection shows it to have several heads."""
    queries: tuple[Value, Labels] | None = None
    """The queries, with the result's labels, and `depth` on the axis that meets the keys."""
    crosses: bool | None = None
    """Whether queries and keys come from different sequences, if that is known."""


def find_attention(nodes: Sequence[Node]) -> Iterator[Attention]:
    for node in nodes:
        if both := sides(node):
            found = [*_judge(node, *both), *_judge(node, *both[::-1])]
            yield from [attention for attention in found if attention.certain][:1] or found
        elif _FUSED.search(f"{node.name} {node.params.get('target_name', '')}"):
            yield Attention(node)


def _judge(node: Node, weights: Side, values: Side) -> Iterator[Attention]:
    """Read a product as attention weights times values."""
    if not (weights.summed and values.free and (weights.value.exponential or values.value.upstream)):
        return
    shape = node.outputs[0].shape
    named = dict.fromkeys(weights.free.values(), "query") | dict.fromkeys(values.free.values(), "dim")
    result = label(shape, [named.get(axis, "batch") for axis in range(len(shape))])
    start = list(carry(result, _inverse(weights), weights.value.shape))
    for axis in weights.summed:
        start[axis] = (start[axis][0]._replace(role="key"),)
    needed = {"key", "query"} if any(shape[axis] > 1 for axis in weights.free.values()) else {"key"}

    def onward(value: Value, labels: Labels) -> bool:
        return needed <= roles(labels) and _scores(value, labels, needed) is None

    past = {v: ls for v, ls in history(weights.value, tuple(start), onward).items() if needed <= roles(ls)}
    normalised = weights.value.exponential and any(_reduces_keys(*item) for item in past.items())
    pairs = [(pair, labels) for value, labels in past.items() if (pair := _scores(value, labels, needed))]
    if not pairs and normalised and "query" in needed and weights.value.upstream and values.value.upstream:
        yield Attention(node, result)  # Scores that are no product: additive attention, or distances.

    for (queries, keys), labels in pairs:
        asked = roles(labels, queries.free.values())
        if "batch" in asked and "query" not in asked and not weights.free:
            continue  # Each token has values of its own: a router is weighing its experts.
        key_axes = [axis for axis, out in keys.free.items() if "key" in roles(labels, [out])]
        key_origins = _origins(keys.value, key_axes)
        query_axes = [axis for axis, out in queries.free.items() if "query" in roles(labels, [out])]
        to_itself = bool(key_origins & _origins(queries.value, query_axes))
        computed = all(side.value.upstream for side in (queries, keys, values))
        headed = bool(queries.batch)
        if normalised:
            # One matrix against every token is a router's first product, whichever side it is on.
            plain = computed and len(key_axes) == len(keys.free)
            certain = headed or plain or to_itself or _in_kernel(node)
        else:
            paired = bool(key_origins & _origins(values.value, values.summed))
            certain = (to_itself and paired) or (paired and headed and computed)
            if not certain and not (headed and computed):
                continue
        asking = list(carry(labels, _inverse(queries), queries.value.shape))
        for axis in queries.summed:
            asking[axis] = (asking[axis][0]._replace(role="depth"),)
        yield Attention(node, result, certain, (queries.value, tuple(asking)), not to_itself)
        if not certain and not normalised:
            # Linear attention multiplies keys by values first, so the two free axes swap roles.
            swapped = {"query": "dim", "dim": "query", "batch": "batch"}
            yield Attention(node, label(shape, [swapped[part.role] for part in factors(result)]), False)


def _inverse(side: Side) -> dict[int, int]:
    return {out: axis for axis, out in (side.batch | side.free).items()}


def _scores(value: Value, labels: Labels, needed: set[str]) -> tuple[Side, Side] | None:
    """Queries and keys, if this value is a product in which the key axis comes from one side alone."""
    both = sides(value.node) if value.node is not None else None
    for queries, keys in (both, both[::-1]) if both else ():
        elsewhere = roles(labels, [*queries.free.values(), *queries.batch.values()])
        if "key" in roles(labels, keys.free.values()) and needed & elsewhere == needed - {"key"}:
            return queries, keys
    return None


def _reduces_keys(value: Value, labels: Labels) -> bool:
    """Whether anything is totalled over the keys here, as any form of softmax must."""
    return any(
        _reduces_keys(user.outputs[0], labels)
        if user.name == "convert_element_type"
        else (user.name == "reduce_max" or (user.name == "reduce_sum" and value.exponential))
        and "key" in roles(labels, user.params["axes"])
        for user in value.users
    )


def _in_kernel(node: Node) -> bool:
    return any(frame.kind == "kernel" for frame in node.frame.lineage())


def _origins(value: Value, axes: Sequence[int]) -> set[tuple[Value, int]]:
    """The axes that these came from, in the operands of the nearest products.

    Two axes with an origin in common run over the same tokens. A table of position embeddings that two
    sequences share is added, not multiplied, and so is no origin.
    """
    start = label(value.shape, ["token" if axis in axes else "" for axis in range(len(value.shape))])
    past = history(value, start, lambda *_: True, limit=60)
    operands = {value}
    for known in past:
        if known.node and (known.node.name == "dot_general" or (known in operands and known.node.name in LAYOUTS)):
            operands.update(known.node.inputs)
    return {
        (known, axis)
        for known, labels in past.items()
        if known in operands
        for axis in range(len(labels))
        if "token" in roles(labels, [axis])
    }
