"""Find every place in a jaxpr that holds head outputs, or say why its attention cannot be gated."""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache

from jax.extend.core import ClosedJaxpr

from ..._parts import Layout
from ..marker import MARK
from .attention import AttentionProduct, find_attention
from .examples import ExampleCheck
from .flattening import flatten
from .flow import Ungatable, head_holders
from .graph import Node, Value, ancestors
from .linear import find_linear_attention
from .marks import is_marked, marked, marked_parts
from .mismarks import check_layouts
from .opaque import could_hide_attention
from .places import Found, Place, number
from .projection import Projected, follow
from .views import detected_view

HOW_TO_MARK = (
    "Name the heads yourself with `x = jax_headgate.mark(x, n_heads)`, where `x` is the "
    "(..., positions, width) input of the output projection."
)


def locate(closed: ClosedJaxpr) -> tuple[tuple[Place, ...], Layout]:
    """Return every place of a jaxpr, and the layout of their gates. Raises unless all its attention can be gated."""
    nodes, results = flatten(closed)
    marks = [node for node in nodes if node.name == MARK and not node.is_ungated]
    candidates = [attention for attention in _candidates(nodes) if not attention.node.is_ungated]
    certain = {attention.node for attention in candidates if attention.certain}
    _check_not_differentiated([*marks, *certain])

    # Few models need the holders, so they are computed only on demand.
    holders = cache(lambda: head_holders(nodes, {each.node for each in candidates if each.certain or each.likely}))
    detected, projections = _detected(candidates, certain, holders)
    marks_of_any_part = [node for node in nodes if node.eqn.primitive.name == MARK and not node.is_ungated]
    check_layouts(marks_of_any_part, [each for each in candidates if each.certain], holders)
    everything = _without_initialisation([*detected, *marked(marks, projections)], nodes, results)
    parts = marked_parts(nodes, everything)
    everything += parts
    _check_not_differentiated(each.node for each in parts)
    opaque = _opaque_calls(nodes, certain)
    if not everything:
        raise _nothing_found(nodes, opaque)
    for call in dict.fromkeys(opaque):
        _warn(f"cannot see into {call}. If it holds attention, that")
    return number(sorted(everything, key=lambda each: each.node.order))


def _opaque_calls(nodes: Sequence[Node], certain: Collection[Node]) -> list[str]:
    """Describe the calls that could hide attention, except those that are marked, ungated or known to be attention."""
    calls = []
    for node in nodes:
        kind = could_hide_attention(node)
        if kind and node not in certain and not node.is_ungated and not is_marked(node, certain):
            calls.append(f"the call of {kind} at {node.where}")
    return calls


def _nothing_found(nodes: Sequence[Node], opaque: Sequence[str]) -> ValueError:
    products = [node for node in nodes if node.name == "dot_general"]
    last = f" (its last matrix product is at {products[-1].where})" if products else ""
    hidden = f" It cannot see into {opaque[0]}." if opaque else ""
    return ValueError(f"found no attention in the function{last}.{hidden} {HOW_TO_MARK}")


def _check_not_differentiated(nodes: Iterable[Node]) -> None:
    for node in sorted(nodes, key=lambda node: node.order):
        if node.is_derivative:
            raise ValueError(
                f"the attention at {node.where} is differentiated inside the function, where its backward "
                "pass cannot be gated to match. Write `grad(gated(fn))` instead of `gated(grad(fn))`."
            )


def _warn(beginning: str) -> None:
    """Warn that some attention is left without gates. `beginning` ends with the subject of that sentence."""
    warnings.warn(f"{beginning} has no gates, and the layers are numbered without it.", stacklevel=2)


def _candidates(nodes: Sequence[Node]) -> list[AttentionProduct]:
    """List the products that may be attention of either kind, in execution order."""
    found = list(find_attention(nodes))
    certain = {attention.node for attention in found if attention.certain}
    linear = {each.node: each for each in find_linear_attention([node for node in nodes if node not in certain])}
    # Where an uncertain product also reads a state, that reading replaces the others.
    found = [attention for attention in found if attention.node not in linear]
    return sorted([*found, *linear.values()], key=lambda attention: attention.node.order)


def _detected(
    candidates: Sequence[AttentionProduct], certain: Collection[Node], holders: Callable[[], Collection[Value]]
) -> tuple[list[Found], set[Node]]:
    """Follow each candidate to its projection. Return the head outputs that were found, and all their projections."""
    check = ExampleCheck()
    found: dict[Value, Found] = {}
    projections: dict[Node, Value] = {}  # The head outputs that each projection reads.
    products: dict[Value, int] = {}  # The bits of the attention products that lead to each array of head outputs.
    for attention in candidates:
        projected = _followed(attention, holders, certain)
        if projected is None:
            continue
        node, value = attention.node, projected.value
        new = Found(node, value, detected_view(projected, check), projected.weights, crosses=attention.crosses)
        # Blocks of keys or queries, and the branches of a `cond` or `where`, each compute some of the same heads.
        if value in found:
            view = found[value].view.shared_with(new.view)
            if view is None:
                raise _refusal(node, "it meets other attention whose heads are laid out differently")
            if any(operand.upstream & products[value] for operand in node.inputs):
                raise _refusal(node, "it reads other attention, with which it then shares a projection")
            new = replace(found[value], view=view)
        found[value] = new
        products[value] = products.get(value, 0) | node.bit
        for projection in projected.projections:
            if projections.setdefault(projection, value) is not value:
                raise _refusal(node, "it shares a projection with other attention")
    return list(found.values()), set(projections)


def _followed(
    attention: AttentionProduct, holders: Callable[[], Collection[Value]], certain: Collection[Node]
) -> Projected | None:
    """Follow one candidate to its projection, or return `None` if it is marked or turns out not to be attention.

    A candidate that cannot be gated is refused if it is certainly attention, and warned of if that is only likely.
    """
    is_expected = attention.certain or attention.likely
    try:
        projected = follow(attention, holders)
    except Ungatable as reason:
        if not is_expected or is_marked(attention.node, certain):
            return None
        if attention.certain:
            raise _refusal(attention.node, str(reason)) from None
        _warn(f"the recurrence at {attention.node.where} looks like linear attention with one head, but {reason}. It")
        return None
    return projected if is_expected or projected.heads else None


def _refusal(node: Node, reason: str) -> ValueError:
    return ValueError(f"found attention at {node.where} but cannot gate it: {reason}. {HOW_TO_MARK}")


def _without_initialisation(everything: list[Found], nodes: Sequence[Node], results: Sequence[Value]) -> list[Found]:
    """Leave out attention that has freshly drawn weights and that no result depends on.

    Flax makes an empty cache by running a model with new random weights, and keeps nothing that those computed. Other
    attention that no result depends on, such as the layers after the one that a probe reads, keeps its row.
    """
    if not any(node.name == "random_bits" for node in nodes):
        return everything
    needed = ancestors(results)

    def is_drawn(weight: Value) -> bool:
        past = ancestors([weight])
        is_stored = any(value.node is None and len(value.shape) > 1 for value in past)
        return not is_stored and any(value.node and value.node.name == "random_bits" for value in past)

    return [found for found in everything if found.value in needed or not all(map(is_drawn, found.weights))]
