"""Work out what the devices of a `shard_map` divide among them, at a place inside it.

Each device holds `(examples, positions, heads, dim)` of its own. Gates, references and records are for the whole array,
so each mesh axis along which the place varies must be shown to count examples, positions or heads:

    x = shard(inputs, P("data"))              the examples of the place lead back to the axis that `data` splits
    out = psum(heads @ w_out, "model")        the projection sums over `model`, as it does over heads

If it cannot be shown, the place is refused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from .axes import LAYOUTS, Factor, Labels, Side, backward, carry, factors, forward, history, roles, sides_from
from .examples import ExampleCheck, sources
from .graph import Node, Split, Value, downstream, up_to_products
from .shards import SUMS, causes_of_variation, communicates_over, device_counts, joins, varying_axes
from .sizes import several
from .views import HeadView, marked_view


class Undivided(Exception):
    """Raised if the devices' shares of a place cannot be put together. The message gives the reason."""


@dataclass(frozen=True)
class Shares:
    """How the devices of a `shard_map` hold a place."""

    view: HeadView
    """How to read one device's array."""
    split: Split
    """The mesh axes that divide the examples, the positions and the heads."""


def across_devices(value: Value, view: HeadView, is_projected: bool, has_heads: bool) -> tuple[HeadView, Shares]:
    """Return the view of a value over all devices, and how they share it.

    Args:
        value: a value inside a `shard_map`.
        view: how to read one device's array.
        is_projected: whether the value holds head outputs, so that the next product is their projection.
        has_heads: whether its units are heads, which devices may divide.
    """
    assert value.node is not None and value.node.frame.shard_map is not None
    frame = value.node.frame.shard_map
    around = value.node.frame.lineage()[len(frame.lineage()) :]
    if frame.parent is not None and frame.parent.shard_map is not None:
        raise Undivided("that is itself inside another one")
    for inner in around:
        if inner.kind in ("cond", "while"):
            raise Undivided(f"that is in a `{inner.kind}` there, which each device may take in its own way")
    labels = view.labels(value.shape)
    varying = varying_axes(value)
    by_role = _split_by_role(value, labels, varying)
    if is_projected:
        heads, tokens = _by_projection(value, labels, varying)
    else:
        heads = by_role.get("head", ()) if has_heads else ()
        tokens = set()

    examples, positions = (
        tuple(name for name in by_role.get(role, ()) if name not in heads) for role in ("example", "position")
    )
    unknown = tuple(name for name in varying if name not in (*examples, *positions, *heads))
    tokens -= {name for role in ("head", "minor_head", "dim") for name in by_role.get(role, ())}
    if not tokens.issuperset(unknown):
        name = next(name for name in unknown if name not in tokens)
        raise Undivided(f"nothing shows whether the devices along {name!r} hold different tokens or different heads")
    split = examples, (*unknown, *positions), heads
    n_examples, n_positions, n_heads = (
        size * prod(frame.mesh_axes[name] for name in names) for size, names in zip(view.shape, split)
    )
    dim = view.shape[3]
    whole = marked_view((n_examples, n_positions, n_heads * dim), n_heads, dim)
    # Reading a share merges its token axes, after which no trial run could tell them apart.
    clear = view.clear and not unknown
    return replace(whole, clear=clear, in_order=clear), Shares(view, split)


def _split_by_role(value: Value, labels: Labels, varying: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Follow a value's axes back to the arguments of the `shard_map`, and return the mesh axes that split each role."""
    found: dict[str, set[tuple[str, ...]]] = {}
    exchanged: set[tuple[str, str]] = set()
    with_positions: dict[Node, Labels] = {}
    # A value may be reached with several labellings: positions lead to the stream by the queries, and not by the keys.
    pending, seen = [(value, labels)], {(value, labels)}
    for known, its_labels in pending:
        node = known.node
        if node is None:
            continue
        if node.name == "shard":
            if "position" in roles(its_labels):
                with_positions[node] = its_labels
            for parts, names in zip(its_labels, node.params["split"]):
                slowest = next((part.role for part in parts if several(part.size)), "")
                if slowest and (names := tuple(name for name in names if name in varying)):
                    found.setdefault(slowest, set()).add(names)
            continue
        exchanged.update((role, name) for role in roles(its_labels) for name in communicates_over(node))
        for operand, earlier in sources(known, its_labels):
            state = operand, tuple(tuple(Factor(part.role, 0, 1, part.size) for part in parts) for parts in earlier)
            if state not in seen and any(roles(earlier)):
                seen.add(state)
                pending.append(state)

    if "example" not in roles(labels) and (names := _one_example_each(value, labels, varying, with_positions)):
        found["example"] = {names}
    # An exchange between devices may have dealt an axis out anew, and a mesh axis with two roles has no certain one.
    claims = [name for splits in found.values() for names in splits for name in names]
    certain = {}
    for role, (names, *other_splits) in found.items():
        if not other_splits and all(claims.count(name) == 1 and (role, name) not in exchanged for name in names):
            certain[role] = names
    return certain


def _one_example_each(
    value: Value, labels: Labels, varying: Sequence[str], with_positions: dict[Node, Labels]
) -> tuple[str, ...]:
    """Return the mesh axes that give each device one example, which leaves it no axis of examples to follow back.

    `with_positions` has the labels of the arguments to which the value's positions lead back.
    """
    for name in varying:
        causes = causes_of_variation(value, name)
        # The devices may draw their own random numbers, but must not exchange tokens.
        arguments = [node for node in causes if node.name != "axis_index"]
        if not all(node.name == "shard" and node.outputs[0].shape[:1] == (1,) for node in arguments):
            continue
        splits = {node.params["split"][0] for node in arguments}
        followed = [node for node in arguments if node in with_positions]
        has_positions = "position" in roles(labels)
        if len(splits) != 1 or name not in (names := splits.pop()) or (has_positions and not followed):
            continue
        if all(_counts_examples(node, with_positions.get(node, ())) for node in followed or arguments):
            return names
    return ()


def _counts_examples(shard: Node, of_share: Labels) -> bool:
    """Say whether the first axis of an argument of a `shard_map` counts the function's examples, and not windows."""
    [argument] = shard.inputs
    labels = backward(shard, 0, of_share)
    examples = (Factor("example", 0, 1, argument.shape[0]),)
    return ExampleCheck().counts_examples(argument, (examples, *labels[1:]))


def _by_projection(value: Value, labels: Labels, varying: Sequence[str]) -> tuple[tuple[str, ...], set[str]]:
    """Return the mesh axes that the projections of head outputs sum over, in order, and those that they keep apart."""
    orders, tokens = set(), set()
    for product, operand, known in next_products(value, labels):
        heads, weight = sides_from(product, operand)
        # A mesh axis whose shares were joined on the way is now a factor with its name as the role.
        in_weight_order = [axis for _, axis in sorted(zip(weight.summed, heads.summed))]
        summed = [part.role for part in factors(known, in_weight_order) if several(part.size)]
        joined = [role for role in summed if role in varying]
        if summed[: len(joined)] != joined:
            raise Undivided("the devices do not hold whole heads that follow one another")
        tokens |= roles(known, heads.free).intersection(varying)

        apart = [name for name in varying if name not in roles(known)]
        own_weights = [name for name in apart if causes_of_variation(weight.value, name)]
        for name in own_weights:
            if not _is_summed(product, name):
                raise Undivided(
                    f"the devices along {name!r} have projections of their own, with no `psum` after them, so they "
                    "may hold different layers or models"
                )
        if product.frame.shard_map is not None:
            tokens.update(name for name in apart if not _is_summed(product, name))
        orders.add((*_in_order_of_rows(weight, heads, known, own_weights), *joined))
    if len(orders) > 1:
        raise Undivided("its projections disagree on which devices hold which heads")
    head_axes = orders.pop() if orders else ()
    return head_axes, tokens


def next_products(value: Value, labels: Labels) -> Iterator[tuple[Node, int, Labels]]:
    """Yield the first matrix products that a value reaches in its loop, each with the operand and that one's labels."""
    labelled = {value: labels}
    for node in sorted(up_to_products([value]), key=lambda node: node.order):
        operands = [i for i, operand in enumerate(node.inputs) if operand in labelled]
        if not operands:
            continue
        operand = operands[0]
        known = labelled[node.inputs[operand]]
        if node.name == "dot_general":
            yield node, operand, known
        elif (split := joins(node)) is not None:
            counts = device_counts(node)
            devices = [tuple(Factor(name, 0, 1, counts[name]) for name in names) for names in split]
            labelled[node.outputs[0]] = tuple((*first, *parts) for first, parts in zip(devices, known))
        elif not node.bit and node.outputs:
            labelled[node.outputs[0]] = forward(node, operand, known)


def _is_summed(product: Node, mesh_axis: str) -> bool:
    """Say whether a product's result is added up along a mesh axis, before anything that is not linear."""

    def stops(node: Node) -> bool:
        if node.name == "dot_general":
            # The second matrix of a low-rank adapter is the same on every device.
            return all(causes_of_variation(operand, mesh_axis) for operand in node.inputs)
        return node.name not in LAYOUTS | SUMS | {"add", "add_any", "div", "mul"}

    return any(
        node.name in SUMS and mesh_axis in communicates_over(node) for node in downstream(product.outputs, stops)
    )


def _in_order_of_rows(weight: Side, heads: Side, labels: Labels, names: Sequence[str]) -> tuple[str, ...]:
    """Order the mesh axes that split a projection's rows. Each device must have one run of the heads."""
    if not names:
        return ()
    causes = {node for name in names for node in causes_of_variation(weight.value, name)}
    if any(node.name != "shard" for node in causes):
        raise Undivided("its projection is not divided by `in_specs`, so nothing says which heads a device holds")
    rows = carry(labels, dict(zip(heads.summed, weight.summed)), weight.value.shape)
    past = history(weight.value, rows, lambda *_: True)
    orders = set()
    for node in causes:
        split = [[name for name in each if name in names] for each in node.params["split"]]
        last = max(axis for axis, each in enumerate(split) if each)
        stored = past.get(node.outputs[0])
        if stored is not None and roles(stored, range(last)) & {"head", "minor_head"}:
            raise Undivided("the devices do not hold whole heads that follow one another")
        orders.add(tuple(name for each in split for name in each))
    if len(orders) > 1:
        raise Undivided("its projections disagree on which devices hold which heads")
    return orders.pop()
