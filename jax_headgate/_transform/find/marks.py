"""Read the heads and other parts that the user has named with `mark`, and check that each mark can be used."""

from collections import Counter
from collections.abc import Collection, Sequence

from ..marker import MARK
from .axes import LAYOUTS, sides
from .graph import Node, downstream, up_to_products
from .places import Found
from .projection import sealed_in
from .views import marked_view


def marked(marks: Sequence[Node], projections: Collection[Node]) -> list[Found]:
    """List the heads that marks name. `projections` are the output projections of the attention that was detected."""
    readers = {mark: _readers(mark) for mark in marks}
    n_marks = Counter(reader for each in readers.values() for reader in each)
    found = []
    for mark in marks:
        _check(mark, projections)
        value, numbers = mark.outputs[0], mark.params["heads"]
        # The projection's weights are the operands that the mark does not lead to.
        operands = [side.value for reader in readers[mark] for side in sides(reader) or ()]
        weights = tuple(operand for operand in operands if not operand.upstream & mark.bit)
        found.append(
            Found(
                mark,
                value,
                marked_view(value.shape, len(numbers), mark.params["dim"]),
                # With no projection in sight, the heads stand in for it: each iteration that changes them is a layer.
                weights or (value,),
                mark.params["stack"],
                numbers=numbers,
                neurons=mark.params.get("neurons"),
                # Marks that one product reads together each have their own part of it.
                owns_weights=bool(weights) and all(n_marks[reader] == 1 for reader in readers[mark]),
            )
        )
    return found


def marked_parts(nodes: Sequence[Node], heads: Sequence[Found]) -> list[Found]:
    """List the marked parts that are not heads. No projection says which layer one is, so each pass gets a row."""
    found = []
    # The graph calls these nodes `copy`, so only their primitive shows that they are marks.
    marks = [node for node in nodes if node.eqn.primitive.name == MARK and node.name != MARK]
    for mark in marks:
        if mark.is_ungated:
            continue
        _check(mark, ())
        value, params = mark.outputs[0], mark.params
        if any(each.value is value for each in heads):
            raise ValueError(f"the mark at {mark.where} is on the outputs of heads: leave out its `part`")
        view = marked_view(value.shape, len(params["heads"]), params["dim"])
        found.append(
            Found(
                mark,
                value,
                view,
                (value,),
                params["stack"],
                numbers=params["heads"],
                owns_weights=False,
                part=params["part"],
            )
        )
    return found


def _readers(mark: Node) -> list[Node]:
    """List the first matrix products that a marked value reaches, without leaving the loop that it is in."""
    return [user for user in up_to_products(mark.outputs) if user.name == "dot_general"]


def _check(mark: Node, projections: Collection[Node]) -> None:
    """Refuse a mark that lies where no gate can go, or just after one of the output `projections`."""
    if mark.frame.seal:
        raise ValueError(f"cannot use the mark at {mark.where}: {sealed_in(mark.frame.seal)}. Move it outside.")
    # Walk back through layouts and sums, such as adding a bias, always along the activation that was computed last.
    source = mark.inputs[0].node
    while source is not None and (source.name in LAYOUTS or source.name == "add"):
        source = max(source.inputs, key=lambda value: value.node.order if value.upstream and value.node else -1).node
    if source in projections:
        raise ValueError(
            f"the mark at {mark.where} comes after the output projection, which has mixed the heads. "
            "Mark the projection's input."
        )


def is_marked(node: Node, attention: Collection[Node]) -> bool:
    """Say whether marks catch all of a node's output, before it reaches the residual stream or another layer.

    `attention` holds the nodes that are certainly attention.
    """
    reached = list(downstream(node.outputs, lambda user: user.name == MARK))
    mark_bits = sum(user.bit for user in reached if user.name == MARK)
    if not mark_bits:
        return False
    # No mark can go in the sealed container that holds the node, so what happens in there does not count.
    seal = node.frame.seal
    unmarked = [user for user in reached if user.name != MARK and not (seal and user.frame.seal is seal)]
    # One layer may be several products in a row, as the delta rule is. Between two layers, weights mix the heads.
    mixing_bits = sum(user.bit for user in unmarked if user.bit and not _keeps_heads_apart(user))
    for user in unmarked:
        bypasses_marks = any(value.upstream & mark_bits for value in user.inputs)
        is_another_layer = user in attention and user.outputs[0].upstream & mixing_bits
        if bypasses_marks or is_another_layer:
            return False
    return True


def _keeps_heads_apart(node: Node) -> bool:
    """Say whether the node is a batched product of two activations, as the products within one attention layer are."""
    both = sides(node)
    return both is not None and bool(both[0].batch) and all(side.value.upstream for side in both)
