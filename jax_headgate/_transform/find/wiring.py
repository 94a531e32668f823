"""Check that a function has edges: its stream is a plain sum, which nothing reads but the receivers."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from ..._parts.attention import KEY, QUERY, VALUE
from .axes import LAYOUTS, Labels
from .graph import Node, Value, reached_from
from .layers import FoundLayer
from .stream import Branch, Residual, first_change
from .units import (
    TOKEN_ROLES,
    Located,
    PartNotFound,
    before_layouts,
    labels_of_view,
    to_operand,
    to_result,
    varies_with,
)


def check_edges(layers: Sequence[FoundLayer], results: Sequence[Value]) -> bool:
    """Raise `PartNotFound` unless the layers have edges. Return whether each MLP stands beside its attention."""
    heads = [layer.heads for layer in layers]
    for tagged in heads:
        view = tagged.place.view
        if not view.clear or view.shape[:2] != heads[0].place.view.shape[:2] or tagged.row.stack != heads[0].row.stack:
            raise PartNotFound(
                f"the attention at {tagged.place.source} is over other tokens, or tokens that are not known"
            )

    residuals = [layer.residual for layer in layers]
    obstacles = [residual.obstacle for residual in residuals]
    obstacles += [first_change(later.values[0], earlier.values[-1]) for earlier, later in pairwise(residuals)]
    if obstacle := min(filter(None, obstacles), key=lambda node: node.order, default=None):
        raise PartNotFound(f"its stream is no plain sum, since it goes through `{obstacle.name}` at {obstacle.line}")

    inside = {value for residual in residuals for value in residual.values} | {tagged.value for tagged in heads}
    parallel = set()
    for layer, residual in zip(layers, residuals):
        vectors = [layer.vectors(part) for part in (QUERY, KEY, VALUE)]
        if any(each.read_by is None or each.view.shape[:2] != layer.heads.place.view.shape[:2] for each in vectors):
            raise PartNotFound(f"the attention at {layer.heads.place.source} has keys that are not its own tokens'")
        _check_reads_only([each.value for each in vectors], [residual.values[0]], inside)
        assert layer.heads.value.node is not None
        _check_reads_only(layer.heads.value.node.inputs, [each.value for each in vectors], inside)
        check_is_projection(layer.heads.located, residual.attention_branch(), residual, "the heads")
        if mlp := layer.mlp():
            if len(mlp.reads) > 1:
                raise PartNotFound(f"the MLP at {mlp.terms[0].node.line} reads the stream twice")
            [read] = mlp.reads
            parallel.add(layer.heads.value not in reached_from([read], {residual.values[0]}.__contains__))
    if len(parallel) > 1:
        raise PartNotFound("some of its MLPs stand beside their attention, and others after it")
    _check_reads_only(results, [residuals[-1].values[-1]], inside)
    return True in parallel


def _check_reads_only(start: Sequence[Value], allowed: Collection[Value], inside: Collection[Value]) -> None:
    """Refuse values that read the stream or the heads, which are `inside`, other than through `allowed`."""
    past = reached_from(start, lambda value: value in allowed or value in inside)
    for value in past:
        if value in inside and value not in allowed:
            readers = [node for node in value.users if not past.isdisjoint(node.outputs)]
            where = readers[0].line if readers else "its result"
            raise PartNotFound(f"what reads the stream at {where} is no query, key, value, MLP or output")
    for value in allowed:
        if value not in past and value.node is not None:
            raise PartNotFound(f"what is computed at {value.node.line} is not read where an edge would lead")


def check_is_projection(units: Located, branch: Branch, residual: Residual, subject: str) -> None:
    """Refuse a branch unless it is one matrix times some heads or neurons, and a bias, at every token."""
    heads, width = units.value, residual.view(branch.labels).shape[3]
    past = reached_from([term.value for term in branch.terms], lambda value: value is heads)
    of_heads = {heads: labels_of_view(units.view, heads.shape)}
    for node in sorted({value.node for value in past if value.node is not None}, key=lambda node: node.order):
        operand = next((i for i, value in enumerate(node.inputs) if value in of_heads), None)
        if operand is None:
            continue
        for result in node.outputs:
            of_heads[result] = to_result(node, operand, result, of_heads[node.inputs[operand]])
        if not _is_affine(node, of_heads, width) or _differs_by_token(node, of_heads):
            raise PartNotFound(f"{subject} go through `{node.name}` at {node.line} before they are added up")


def _differs_by_token(node: Node, of_heads: Mapping[Value, Labels]) -> bool:
    """Say whether the heads are multiplied by something that is not the same for all tokens, such as a mask."""
    if node.name not in ("mul", "div", "dot_general"):
        return False
    [result] = node.outputs
    return any(
        not TOKEN_ROLES.isdisjoint(varies_with(value, to_operand(node, i, result, of_heads[result])))
        for i, value in enumerate(node.inputs)
        if value not in of_heads
    )


def _is_affine(node: Node, of_heads: Collection[Value], width: int) -> bool:
    """Say whether a node only rearranges the heads, adds to them, or multiplies them by a weight."""
    others = [value for value in node.inputs if value not in of_heads]
    if node.name in LAYOUTS or node.name in ("add", "add_any", "sub", "neg"):
        return True
    if node.name == "dot_general":
        return len(others) == 1
    is_scaling = node.name == "mul" or (node.name == "div" and node.inputs[0] in of_heads)
    return is_scaling and len(others) == 1 and before_layouts(others[0]).size in (1, width) and not others[0].upstream
