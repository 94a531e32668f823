"""Find the products of attention weights and values.

Attention is two products: the second sums over an axis that one side of the first, the keys, brought in.

    scores = einsum("bqhd,bkhd->bhqk", queries, keys)       k comes from the keys alone
    heads = einsum("bhqk,bkhd->bqhd", softmax(scores), values)      and is summed over here

An MLP has that form too, with its hidden units as keys, and so has a router that weighs its experts. A jaxpr does not
say which arrays are weights, so the evidence is in how the axes flow. `_judge` tries each product as the second one:
it labels the axes with the roles that they would have, and follows the labels back in search of the first.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .axes import LAYOUTS, Factor, Labels, Side, both_orders, carry, factors, history, history_to_products, label, roles
from .graph import Node, Value
from .sizes import several

_FUSED = re.compile(r"attention|attn|fmha", re.IGNORECASE)
# The search for an axis's origin visits at most this many values, so that it stays near its own layer.
_MOST_VALUES_TO_AN_ORIGIN = 60


@dataclass(frozen=True)
class AttentionProduct:
    """A product that looks like attention weights times values."""

    node: Node
    """The product whose result is the head outputs, or a fused call that hides it."""
    labels: Labels | None = None
    """The roles of the result's axes: `batch`, `query` and `dim`.

    Heads are among the `batch` axes, except that query heads which share their keys are among the `query` axes.
    """
    certain: bool = True
    """If false, the product counts as attention only when a projection shows it to have several heads."""
    queries: tuple[Value, Labels] | None = None
    """The queries and their labels. These match the result's, with `depth` on the axis that meets the keys."""
    values: tuple[Value, Labels] | None = None
    """The values and their labels, which match the result's."""
    crosses: bool | None = None
    """Whether queries and keys come from different sequences, if that is known."""
    likely: bool = False
    """If true, a product that is not `certain` is still gated where that is possible, and warned of where it is not."""
    obstacle: str = ""
    """Why the product cannot be gated, if that is known before its result is followed."""
    keys: tuple[Value, Labels] | None = None
    """The keys and their labels, as for `queries`."""


def find_attention(nodes: Sequence[Node]) -> Iterator[AttentionProduct]:
    """Yield the products that may be attention, and the fused calls whose names say that they are.

    A product that is certainly attention is yielded once. Any other is yielded once for each way to read it.
    """
    for node in nodes:
        if orders := both_orders(node):
            readings = [reading for weights, values in orders for reading in _judge(node, weights, values)]
            certain = [reading for reading in readings if reading.certain]
            yield from certain[:1] or readings
        elif _FUSED.search(f"{node.name} {node.params.get('target_name', '')}"):
            yield AttentionProduct(node, obstacle="it is one fused call, which hides its heads")


def _judge(node: Node, weights: Side, values: Side) -> Iterator[AttentionProduct]:
    """Yield each way in which the product could be attention, if these sides are its weights and its values."""
    # Attention weights come from an `exp`. In linear attention they do not, but a product has made the values.
    if not (weights.summed and values.free and (weights.value.exponential or values.value.upstream)):
        return
    shape = node.outputs[0].shape
    result = result_labels(node, query_side=weights, dim_side=values)
    # A single query, as in decoding, leaves no query axis to follow.
    has_queries = any(several(shape[axis]) for axis in weights.free.values())
    needed = {"key", "query"} if has_queries else {"key"}

    def before_the_scores(value: Value, labels: Labels) -> bool:
        return needed <= roles(labels) and _scores(value, labels, needed) is None

    # Walk back from the weights to the scores, through scaling, masks and a softmax of whatever form.
    walked = history(weights.value, operand_labels(weights, result, summed_as="key"), before_the_scores)
    past = {value: labels for value, labels in walked.items() if needed <= roles(labels)}
    normalised = weights.value.exponential and any(_reduces_keys(*item) for item in past.items())
    products = [(pair, labels) for value, labels in past.items() if (pair := _scores(value, labels, needed))]
    labelled_values = values.value, operand_labels(values, result, summed_as="key")
    if not products and normalised and has_queries and weights.value.upstream and values.value.upstream:
        # No product made these scores, as in additive attention or attention by distance.
        yield AttentionProduct(node, result, values=labelled_values)

    for (queries, keys), labels in products:
        query_roles = roles(labels, queries.free.values())
        if "batch" in query_roles and "query" not in query_roles and not weights.free:
            continue  # Each token has values of its own: a router is weighing its experts.
        evidence = _Evidence.of(node, queries, keys, values, labels)
        certain = evidence.with_softmax if normalised else evidence.without_softmax
        if not (certain or normalised or (evidence.headed and evidence.computed)):
            continue
        labelled_queries = queries.value, operand_labels(queries, labels, summed_as="depth")
        labelled_keys = keys.value, operand_labels(keys, labels, summed_as="depth")
        yield AttentionProduct(
            node, result, certain, labelled_queries, labelled_values, not evidence.to_itself, keys=labelled_keys
        )
        if not certain and not normalised:
            # Linear attention multiplies keys by values first, so the two free axes swap roles.
            swapped = {"query": "dim", "dim": "query", "batch": "batch"}
            yield AttentionProduct(node, label(shape, [swapped[part.role] for part in factors(result)]), False)


@dataclass(frozen=True)
class _Evidence:
    """The facts about two products that set attention apart from an MLP or a router."""

    computed: bool
    """Queries, keys and values all come from earlier products, so none is a stored weight."""
    headed: bool
    """The scores have a batch axis, so there are keys for each head or example. An MLP has one matrix for all."""
    to_itself: bool
    """Queries and keys run over the same tokens."""
    paired: bool
    """Keys and values run over the same tokens."""
    only_keys: bool
    """The keys bring in no axis but the one that is summed over. A router's tokens would bring in more."""
    in_kernel: bool
    """The products are inside a kernel, where the other evidence cannot be seen."""

    @classmethod
    def of(cls, node: Node, queries: Side, keys: Side, values: Side, scores: Labels) -> "_Evidence":
        key_axes = [axis for axis, out in keys.free.items() if "key" in roles(scores, [out])]
        query_axes = [axis for axis, out in queries.free.items() if "query" in roles(scores, [out])]
        key_origins = origins(keys.value, key_axes)
        return cls(
            computed=all(side.value.upstream for side in (queries, keys, values)),
            headed=bool(queries.batch),
            to_itself=bool(key_origins & origins(queries.value, query_axes)),
            paired=bool(key_origins & origins(values.value, values.summed)),
            only_keys=len(key_axes) == len(keys.free),
            in_kernel=any(frame.kind == "kernel" for frame in node.frame.lineage()),
        )

    @property
    def with_softmax(self) -> bool:
        """Whether the products are certainly attention, given a softmax over the keys. Only a router also has one."""
        return self.headed or self.to_itself or self.in_kernel or (self.computed and self.only_keys)

    @property
    def without_softmax(self) -> bool:
        """Whether the products are certainly attention without a softmax, when they could as well be an MLP."""
        return self.paired and (self.to_itself or (self.headed and self.computed))


def result_labels(node: Node, query_side: Side, dim_side: Side) -> Labels:
    """Label a product's result as head outputs: one side's free axes are `query`, and the other's are `dim`."""
    shape = node.outputs[0].shape
    named = dict.fromkeys(query_side.free.values(), "query") | dict.fromkeys(dim_side.free.values(), "dim")
    return label(shape, [named.get(axis, "batch") for axis in range(len(shape))])


def operand_labels(side: Side, result: Labels, summed_as: str) -> Labels:
    """Compute the labels of a product's operand from those of its result. Summed axes get the role `summed_as`."""
    to_operand = {out: axis for axis, out in (side.batch | side.free).items()}
    labels = list(carry(result, to_operand, side.value.shape))
    for axis in side.summed:
        labels[axis] = (labels[axis][0]._replace(role=summed_as),)
    return tuple(labels)


def weights_and_values(attention: AttentionProduct) -> tuple[Side, Side]:
    """Return the two operands of the product. In linear attention, they are the queries and the state."""
    labels = attention.labels
    assert labels is not None
    return next(pair for pair in both_orders(attention.node) if "dim" in roles(labels, pair[1].free.values()))


def feature_factors(attention: AttentionProduct) -> list[Factor]:
    """List the factors that the weights which made the queries or values bring in besides the width: their heads."""
    found = []
    for operand, width in ((attention.queries, "depth"), (attention.values, "dim")):
        if operand is None:
            continue
        for value, labels in history_to_products(*operand).items():
            for weight, _ in both_orders(value.node):
                # An activation has a width too, as where a product shortens the sequence of values.
                if width in roles(labels, weight.free.values()) and not weight.value.upstream:
                    found += factors(labels, weight.free.values())
    # An axis that holds one head looks longer before a fused projection is cut up, so the result's own sizes decide.
    long_axes = {part.axis for part in factors(attention.labels or ()) if several(part.size)}
    return [part for part in found if part.role in ("batch", "query") and several(part.size) and part.axis in long_axes]


def _scores(value: Value, labels: Labels, needed: set[str]) -> tuple[Side, Side] | None:
    """Return the queries and keys if the value is attention scores, and otherwise `None`.

    Scores are a product whose key axis comes from one side alone. The other `needed` roles come from the other side.
    """
    for queries, keys in both_orders(value.node):
        elsewhere = roles(labels, [*queries.free.values(), *queries.batch.values()])
        if "key" in roles(labels, keys.free.values()) and needed & elsewhere == needed - {"key"}:
            return queries, keys
    return None


def _reduces_keys(value: Value, labels: Labels) -> bool:
    """Say whether the value's maximum or its sum of exponentials is taken over the keys, as in any softmax."""
    for user in value.users:
        if user.name == "convert_element_type" and _reduces_keys(user.outputs[0], labels):
            return True
        normalises = user.name == "reduce_max" or (user.name == "reduce_sum" and value.exponential)
        if normalises and "key" in roles(labels, user.params["axes"]):
            return True
    return False


def origins(value: Value, axes: Sequence[int]) -> set[tuple[Value, int]]:
    """Find where some axes of a value came from, as pairs of an earlier product's operand and one of its axes.

    Two axes with an origin in common run over the same tokens. A table of position embeddings that two
    sequences share is added, not multiplied, and so is no origin.
    """
    start = label(value.shape, ["token" if axis in axes else "" for axis in range(len(value.shape))])
    past = history(value, start, lambda *_: True, limit=_MOST_VALUES_TO_AN_ORIGIN)
    # Models often reshape or cast an array just before a product, so what an operand was made from counts too.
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
