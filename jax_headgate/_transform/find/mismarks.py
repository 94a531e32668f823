"""Refuse a mark whose last axis does not hold the heads side by side.

`mark(x, 2)` cuts the last axis of `x` in two. If `x` is `(batch, time, 2, dim)`, that gates half of every head, and
nothing fails. Shapes cannot tell that from `(batch, windows, 2, width)`, so the evidence comes from the graph:

1. the attention that the array belongs to, which shows where its head width is;
2. where a kernel hides that, the product that reads the array or made it, which shows which axes are features;
3. where there is no such product either, an axis of `n_heads` in an array of four or more axes.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

from ..._parts.layer import DEFAULT_STACK
from .attention import AttentionProduct, feature_factors, operand_labels, weights_and_values
from .axes import (
    Factor,
    Labels,
    both_orders,
    factors,
    history_to_products,
    label,
    overlaps,
    roles,
    sides_from,
    size_of_role,
    token_factors,
)
from .devices import next_products
from .flow import Ungatable, spread
from .graph import Node, Value
from .shards import splits_width
from .sizes import divides, several

# The role of the axis that each head of a part has whole.
_WIDTH = {"head": "dim", "q": "depth", "k": "depth", "v": "dim", "pattern": "key"}


def check_layouts(
    marks: Sequence[Node], attention: Sequence[AttentionProduct], holders: Callable[[], Collection[Value]]
) -> None:
    """Raise `ValueError` for a mark that would not gate whole heads. `holders` returns the graph's `head_holders`."""
    by_part: dict[str, list[Node]] = {}
    for mark in marks:
        if mark.params["part"] in _WIDTH and mark.params["rank"] is not None:
            by_part.setdefault(mark.params["part"], []).append(mark)
    for part, its_marks in by_part.items():
        known = [(each, *found) for each in attention for found in _labelled(each, part, holders)]
        for mark in its_marks:
            [marked] = mark.inputs
            # Sizes differ where the attention takes a slice of the array, whose labels then show nothing.
            readings = [
                (each, labelled[marked])
                for each, width, labelled in known
                if marked in labelled and size_of_role(factors(labelled[marked]), _WIDTH[part]) == width
            ]
            faults = [_fault(mark, *reading) for reading in readings] or [_fault_by_products(mark)]
            if fault := next(filter(None, faults), None):
                raise ValueError(f"cannot use the mark at {mark.where}: {fault}")


def _labelled(
    attention: AttentionProduct, part: str, holders: Callable[[], Collection[Value]]
) -> Iterator[tuple[int, dict[Value, Labels]]]:
    """Yield the width of one head of a part, with the labels of every value that holds this attention's part."""
    if attention.labels is None:
        return
    if part == "head":
        for detours in (None, holders()):
            with suppress(Ungatable):
                yield size_of_role(factors(attention.labels), "dim"), spread(attention, detours).labels
        return
    weights, _ = weights_and_values(attention)
    pattern = weights.value, operand_labels(weights, attention.labels, summed_as="key")
    start = {"q": attention.queries, "k": attention.keys, "v": attention.values, "pattern": pattern}[part]
    if start is not None:
        yield size_of_role(factors(start[1]), _WIDTH[part]), history_to_products(*start)


def _fault(mark: Node, attention: AttentionProduct, labels: Labels) -> str | None:
    """Say what is wrong with a mark, given the labels that its attention gives the array."""
    role, n_heads = _WIDTH[mark.params["part"]], len(mark.params["heads"])
    *leading, last = ([part for part in parts if several(part.size)] for parts in labels)
    if any(part.role != role for part in last):
        # The last axis has heads, so an axis that `vmap` added may count the members of an ensemble.
        leading = leading[len(labels) - mark.params["rank"] :]
    outside = [part for parts in leading for part in parts]
    tokens = [each for side in (attention.queries, attention.values) if side for each in token_factors(*side)]
    tokens = [part for part in tokens if part.role]  # Two factors of no known role need not be the same.
    width = size_of_role(last, role)
    if mark.params["part"] == "head" and splits_width(attention, mark.inputs[0]):
        return "the devices hold different columns of the same heads. Mark the result of the `shard_map`."
    if any(part.role == role or overlaps(part, feature_factors(attention)) for part in outside):
        return _not_side_by_side(mark)
    if any(part.role != role and overlaps(part, tokens) for part in last):
        return _not_side_by_side(mark)
    if not several(n_heads):
        return None

    is_width = [part.role == role for part in last]
    if is_width != sorted(is_width):
        return _not_side_by_side(mark)  # The heads are interleaved.
    if divides(width, mark.params["dim"]):
        return None
    if all(is_width) and not all(overlaps(part, tokens) for part in outside):
        return _not_side_by_side(mark)
    # Slices of heads may be meant, as units of another kind, but must not pass for the attention's own heads.
    if mark.params["stack"] != DEFAULT_STACK:
        return None
    return (
        f"n_heads={n_heads} would gate slices of heads, since the attention at {attention.node.where} has "
        f"{mark.inputs[0].shape[-1] // width} of width {width} in this array. Correct n_heads, or if the slices are "
        "meant, give them a `stack` of their own."
    )


def _fault_by_products(mark: Node) -> str | None:
    """Say what is wrong with a mark whose attention cannot be seen."""
    shape, n_heads = mark.inputs[0].shape, len(mark.params["heads"])
    if not several(n_heads):
        return None
    rank = mark.params["rank"]
    by_axis = ["mapped"] * (len(shape) - rank) + ["leading"] * (rank - 1) + ["last"]
    together = list(_features(mark, label(shape, by_axis)))
    if together:
        others = [size_of_role(parts, "leading") for parts in together]
        is_wrong = any(size == n_heads or (several(size) and rank > 3) for size in others)
    else:
        is_wrong = rank > 3 and n_heads in shape[-3:-1]
    return _not_side_by_side(mark) if is_wrong else None


def _features(mark: Node, labels: Labels) -> Iterator[list[Factor]]:
    """Yield, for each product next to a mark, the factors that it treats as features together with the last axis."""
    if mark.params["part"] == "head":
        for product, operand, known in next_products(mark.outputs[0], labels):
            heads, weight = sides_from(product, operand)
            # A product that reads a slice of the array may be one of many, each for one head.
            reads_all = size_of_role(factors(known), "leading") == size_of_role(factors(labels), "leading")
            if reads_all and "last" in roles(known, heads.summed):
                # A stored weight with a batch axis has a matrix for each head.
                own_matrix = () if weight.value.upstream else heads.batch
                yield factors(known, [*heads.summed, *own_matrix])
    elif mark.params["part"] != "pattern":
        for value, known in history_to_products(mark.inputs[0], labels).items():
            # A fused projection is cut up on the way, so only the reshape that split the heads is left to see.
            yield from (list(parts) for parts in known if {"last", "leading"} <= {part.role for part in parts})
            for side, _ in both_orders(value.node):
                if "last" in roles(known, side.free.values()) and not side.value.upstream:
                    yield factors(known, side.free.values())


def _not_side_by_side(mark: Node) -> str:
    width = "keys" if mark.params["part"] == "pattern" else "dim"
    return (
        f"the last axis of its array, of shape {mark.inputs[0].shape}, does not hold the heads side by side, so it "
        f"would gate slices of every head. Transpose and reshape the array to (examples, positions, heads * {width}), "
        "mark that, and undo both."
    )
