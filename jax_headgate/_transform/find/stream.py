"""Find the residual stream around one attention layer, and the *branches* that are added to it.

The stream that enters a layer is the array that the attention both reads and is added to. From there the stream is
followed from one sum to the next, also through a norm, until another layer reads it:

    x                                    the stream that enters
    y = x + heads @ w_out + b_out        the attention's branch, of two terms
    z = y + gelu(norm(y) @ w_in) @ w     another branch, which reads y, and is an MLP

Terms that read the same array are one branch, so experts that are added one by one are one MLP.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .axes import COPIES, LAYOUTS, Labels, both_orders, factors, history, roles
from .graph import Node, Value, ancestors, downstream, reached_from
from .pieces import PIECES
from .units import (
    TOKEN_ROLES,
    Located,
    PartNotFound,
    before_layouts,
    labels_of_view,
    to_operand,
    to_result,
    variable,
    varies_with,
    whole_view,
)
from .views import HeadView

_SUMS = ("add", "add_any")
_PRODUCTS = ("dot_general", "ragged_dot", "ragged_dot_general", "kernel")
_AFFINE = LAYOUTS | set(PIECES) | {*_SUMS, *_PRODUCTS, "sub", "neg"}


class Term(NamedTuple):
    """One operand of a sum."""

    node: Node
    operand: int

    @property
    def value(self) -> Value:
        return self.node.inputs[self.operand]

    @property
    def atom(self) -> Any:
        """The term's variable or literal in the jaxpr."""
        return self.node.eqn.invars[self.operand]


@dataclass(eq=False)
class Branch:
    """Terms that together are added to the stream."""

    reads: frozenset[Value]
    """The values of the stream that the terms are computed from, other than through the heads."""
    labels: Labels
    """The labels of the sums that the terms go into."""
    terms: list[Term] = field(default_factory=list)
    biases: list[Term] = field(default_factory=list)
    """Stored vectors that are added beside a term, as in `x + h @ w + b`."""


@dataclass(eq=False)
class Residual:
    """The stream from where it enters a layer to where it leaves."""

    heads: Located
    labels: dict[Value, Labels]
    """The labels of each value of the stream in order, and of all that is computed from them without a product."""
    values: list[Value]
    attention: Branch | None = None
    others: list[Branch] = field(default_factory=list)
    obstacle: Node | None = None
    """The first operation, such as a norm, by which the stream is not the plain sum of its branches."""
    shared_bias: Node | None = None
    """The sum that adds a bias to the attention and an MLP together, as in `x + (attention + mlp) + b`."""
    partial_sum: Node | None = None
    """The sum that adds a branch to only some of the tokens, as where the last MLP is run on the last token alone."""

    def located(self, value: Value) -> Located:
        """Return a value of the stream with its view."""
        return Located(value, self.view(self.labels[value]))

    def view(self, labels: Labels) -> HeadView:
        """Return the view that reads an array with these labels as one unit for each token of the heads."""
        view = whole_view(labels, self.heads.view)
        if view is None:
            raise PartNotFound("the stream has other tokens than the heads")
        return view

    def attention_branch(self) -> Branch:
        """Return what the attention adds to the stream, if that can be told from what the MLP adds."""
        if self.attention is None or self.attention.reads:
            raise PartNotFound(
                "its heads and its MLP share a product, a function or a bias before they are added to the stream"
            )
        self._check_biases_have_owners(self.attention)
        return self._checked(self.attention)

    def mlp(self, is_vouched_for: bool = False) -> Branch | None:
        """Return the layer's MLP, or `None` if it has none. A mark vouches for a branch that does not look like one."""
        self.attention_branch()  # This raises if the MLP cannot be told from the attention.
        if not self.others and self.partial_sum:
            raise PartNotFound(f"a branch is added to only some of the stream's tokens at {self.partial_sum.line}")
        if not self.others:
            return None
        if len(self.others) > 1:
            raise PartNotFound(f"a further branch is added to the stream at {self.others[1].terms[0].node.line}")
        [branch] = self.others
        if not is_vouched_for:
            self._check_is_mlp(branch)
        return self._checked(branch)

    def hidden(self, mlp: Branch) -> Located:
        """Find the input of an MLP's last product."""
        products = [node for node in self._nodes(mlp) if node.name in _PRODUCTS]
        operands = [value for product in products for value in product.inputs]
        last = [product for product in products if not any(product.bit & value.upstream for value in operands)]
        if len(last) != 1 or last[0].name != "dot_general":
            raise PartNotFound("its MLP has no one last product, as in a mixture of experts")
        # The other operand is the weight, which fewer products lead to.
        hidden = max(last[0].inputs, key=lambda value: value.upstream)
        past = history(mlp.terms[0].value, mlp.labels, lambda value, _: bool(value.upstream & last[0].bit))
        if hidden not in past or variable(hidden) is None:
            raise PartNotFound("its MLP's hidden units are not held by token, or are inside a loop or a custom rule")
        return Located(hidden, self.view(past[hidden]))

    def _check_biases_have_owners(self, attention: Branch) -> None:
        """Refuse a bias in a parallel block unless its place in the sum shows which branch it belongs to."""
        doubtful = [self.shared_bias] if self.shared_bias else []
        if any(other.reads == {self.values[0]} for other in self.others):
            for branch in (attention, *self.others):
                n_without_bias = sum(not _ends_in_a_bias(term.value) for term in branch.terms)
                doubtful += [bias.node for bias in branch.biases[n_without_bias:]]
                doubtful += [bias.node for bias in branch.biases if _is_a_sum(before_layouts(bias.value))]
        if doubtful:
            raise PartNotFound(
                f"the bias that is added at {doubtful[0].line} may be the attention's or the MLP's, since it is not "
                "added straight to its own product"
            )

    def _checked(self, branch: Branch) -> Branch:
        """Return the branch, or refuse it if its sums lie where they cannot be edited."""
        sums = [term.node for term in (*branch.terms, *branch.biases)]
        if any(node.frame.parent is not None for node in sums) or len({node.outputs[0].shape for node in sums}) > 1:
            raise PartNotFound(f"the sum at {sums[-1].line} is inside a loop or a custom rule, or changes its layout")
        return branch

    def _nodes(self, branch: Branch) -> list[Node]:
        """List the operations by which a branch is computed from the stream."""
        past = reached_from([term.value for term in branch.terms], lambda value: value in branch.reads)
        nodes = downstream(branch.reads, lambda node: past.isdisjoint(node.outputs))
        return sorted((node for node in nodes if not past.isdisjoint(node.outputs)), key=lambda node: node.order)

    def _check_is_mlp(self, branch: Branch) -> None:
        """Refuse a branch that mixes tokens, or that is not two products with a nonlinear function between them."""
        nodes, where = self._nodes(branch), branch.terms[0].node.line
        for node in nodes:
            if node.name in ("carry", "conv_general_dilated") or self._sums_over_positions(node):
                raise PartNotFound(f"the branch that is added at {where} may mix tokens, at {node.line}")

        is_after_a_product, is_after_a_function = set[Value](), set[Value]()
        for node in nodes:
            n_activations = sum(value in is_after_a_product for value in node.inputs)
            is_affine = node.name in _AFFINE or (node.name in ("mul", "div") and n_activations < 2)
            has_function = not is_after_a_function.isdisjoint(node.inputs)
            if node.name in _PRODUCTS and has_function:
                return
            if has_function or (n_activations and not is_affine):
                is_after_a_function.update(node.outputs)
            if node.name in _PRODUCTS or n_activations:
                is_after_a_product.update(node.outputs)
        raise PartNotFound(f"the branch that is added at {where} is not two products with a function between them")

    def _sums_over_positions(self, node: Node) -> bool:
        # A router's dispatch sums over positions too, but with weights that depend on the tokens.
        return node.name == "dot_general" and any(
            tokens.value in self.labels
            and not weight.value.upstream
            and "position" in roles(self.labels[tokens.value], tokens.summed)
            for tokens, weight in both_orders(node)
        )


def entering_stream(heads: Located) -> tuple[Value, Labels]:
    """Find the stream that a layer reads and that its projection is added to, with the stream's labels."""
    before = ancestors([heads.value])
    labels = {heads.value: labels_of_view(heads.view, heads.value.shape)}

    def is_a_later_product(node: Node) -> bool:
        return bool(node.bit) and any(
            value.upstream != heads.value.upstream for value in node.inputs if value in labels
        )

    for node in _spread(labels, heads.value, is_a_later_product):
        if node.name not in _SUMS:
            continue
        [result] = node.outputs
        for i, operand in enumerate(node.inputs):
            if operand not in labels and not _is_after(operand, heads.value):
                found = list(_streams_in(operand, to_operand(node, i, result, labels[result]), before, result.size))
                if len(found) > 1 or (found and variable(found[0][0]) is None):
                    raise PartNotFound(f"no one array holds the stream that it is added to at {node.line}")
                if found:
                    return found[0]
    raise PartNotFound("its projection is not added to an array that it reads")


def _is_after(value: Value, heads: Value) -> bool:
    """Say whether a value is computed from the heads."""

    def ends_the_walk(earlier: Value) -> bool:
        # Whatever is computed from the heads has all their products upstream, so nothing else need be searched.
        return earlier is heads or (earlier.upstream & heads.upstream) != heads.upstream

    return heads in reached_from([value], ends_the_walk)


def _streams_in(value: Value, labels: Labels, before: Collection[Value], count: int) -> Iterator[tuple[Value, Labels]]:
    """Yield the largest parts of a sum that are among the values `before`, and that have `count` numbers."""
    node = value.node
    if value.size != count or before_layouts(value).size != count:
        return
    if value in before:
        yield value, labels
    elif node is not None and (node.name in (*LAYOUTS, *_SUMS) or _scales(node)):
        for i, operand in enumerate(node.inputs):
            yield from _streams_in(operand, to_operand(node, i, value, labels), before, count)


def _is_a_sum(value: Value) -> bool:
    return value.node is not None and value.node.name in _SUMS


def _ends_in_a_bias(term: Value) -> bool:
    node = before_layouts(term).node
    return node is not None and node.name in _SUMS and not all(value.upstream for value in node.inputs)


def _scales(node: Node) -> bool:
    """Say whether the node multiplies an array by one number."""
    return node.name == "mul" and any(before_layouts(value).size == 1 for value in node.inputs)


def _spread(labels: dict[Value, Labels], start: Value, stops: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield the nodes that follow a value in execution order, and label their results, except where it `stops`."""
    pending = set(start.users)
    while pending:
        node = min(pending, key=lambda node: node.order)
        pending.remove(node)
        if stops(node):
            continue
        operands = [i for i, value in enumerate(node.inputs) if value in labels]
        for result in node.outputs:
            options = [to_result(node, i, result, labels[node.inputs[i]]) for i in operands]
            labels[result] = max(options, key=lambda each: sum(part.role in TOKEN_ROLES for part in factors(each)))
            pending.update(result.users)
        yield node


def follow_stream(heads: Located, stream: tuple[Value, Labels], of_other_layers: Collection[Value]) -> Residual:
    """Follow the stream through one layer. `of_other_layers` holds the other layers' heads and entering streams."""
    current, labels = stream
    residual = Residual(heads, {current: labels}, [current])
    while current not in of_other_layers and (step := _next_sum(residual, current, of_other_layers)):
        node, operand = step
        before, leading_biases = _without_biases(residual, node.inputs[operand])
        if before is not current:
            residual.values.append(before)
            residual.obstacle = residual.obstacle or first_change(before, current)

        terms = list(_terms(residual, Term(node, 1 - operand)))
        for term in terms:
            branch = _branch_of(residual, term, residual.labels[node.outputs[0]])
            branch.terms.append(term)
        n_biases = len(branch.biases)
        branch.biases += leading_biases
        [current] = node.outputs
        while len(current.users) == 1 and current not in of_other_layers and (bias := _bias(residual, current)):
            branch.biases.append(bias)
            residual.labels[bias.node.outputs[0]] = residual.labels[current]
            [current] = bias.node.outputs
        if len(terms) > 1 and len(branch.biases) > n_biases:
            residual.shared_bias = branch.biases[-1].node
        residual.values.append(current)
    return residual


def first_change(value: Value, origin: Value) -> Node | None:
    """Return the last operation on the way from `origin` to `value` that does more than rearrange, if there is one."""
    while value is not origin:
        node = value.node
        if node is None or node.name not in LAYOUTS:
            return node or origin.node
        value = node.inputs[0]
    return None


def _next_sum(residual: Residual, current: Value, of_other_layers: Collection[Value]) -> tuple[Node, int] | None:
    """Find the first sum of the stream and a branch, and the operand of it that is the stream."""
    own = {current}  # The values that are computed from the stream alone, such as its norm.

    def leaves_the_layer(node: Node) -> bool:
        return bool(node.bit) or node.name in _PRODUCTS or any(v in of_other_layers for v in node.inputs if v in own)

    for node in _spread(residual.labels, current, leaves_the_layer):
        operands = [i for i, value in enumerate(node.inputs) if value in own]
        if node.name in _SUMS and len(operands) == 1:
            stream, term = node.inputs[operands[0]], node.inputs[1 - operands[0]]
            is_new = term.upstream & ~current.upstream or _is_after(term, residual.heads.value)
            if is_new and stream.size == term.size == current.size:
                sources = _sources(residual, term, of_other_layers)
                if not sources.isdisjoint(of_other_layers):
                    return None
                if sources:
                    return node, operands[0]
        partial_term = _term_on_some_tokens(node, operands, current)
        if partial_term and _sources(residual, partial_term, of_other_layers) == {current}:
            residual.partial_sum = node
        # A value that a branch also leads to, such as the stream times a learned gate, is no longer the stream alone.
        own.update(value for value in node.outputs if operands and value.upstream == current.upstream)
    return None


def _term_on_some_tokens(node: Node, operands: Sequence[int], current: Value) -> Value | None:
    """Return what a node adds to a cut of the stream, or scatters into it. Its `operands` are those of the stream."""
    if len(operands) != 1:
        return None
    stream, term = node.inputs[operands[0]], node.inputs[-1 - operands[0]]
    is_cut = node.name in _SUMS and stream.size != current.size and stream.shape[-1:] == current.shape[-1:]
    is_new = term.upstream & ~current.upstream
    return term if is_new and (is_cut or node.name == "scatter-add") else None


def _sources(residual: Residual, term: Value, others: Collection[Value] = ()) -> frozenset[Value]:
    """Return the nearest values that a term is made from, among the heads, the stream so far, and `others`."""
    stops = {residual.heads.value, *residual.values, *others}
    return frozenset(stops & reached_from([term], stops.__contains__))


def _terms(residual: Residual, term: Term) -> Iterator[Term]:
    """Split a term that is the sum of the attention and an MLP, as in a parallel block."""
    value, sources = term.value, _sources(residual, term.value)
    while value.node is not None and value.node.name in COPIES:
        value = value.node.inputs[0]
    is_mixed = residual.heads.value in sources and len(sources) > 1
    node = value.node
    if is_mixed and node is not None and node.name in _SUMS and all(_sources(residual, each) for each in node.inputs):
        for operand in (0, 1):
            yield from _terms(residual, Term(node, operand))
    else:
        yield term


def _branch_of(residual: Residual, term: Term, labels: Labels) -> Branch:
    """Return the branch that a term belongs to, which is made if it is the first."""
    sources = _sources(residual, term.value)
    reads = sources - {residual.heads.value}
    if residual.heads.value in sources:
        residual.attention = residual.attention or Branch(reads, labels)
        residual.attention.reads |= reads
        return residual.attention
    if not residual.others or residual.others[-1].reads != reads:
        residual.others.append(Branch(reads, labels))
    return residual.others[-1]


def _bias(residual: Residual, stream: Value) -> Term | None:
    """Return the bias that the first user of this value of the stream adds to it, or `None` if it adds none."""
    node = stream.users[0]
    if node.name not in _SUMS:
        return None
    term = Term(node, 1 - node.inputs.index(stream))
    return term if _is_a_bias(residual, term, stream) else None


def _is_a_bias(residual: Residual, term: Term, stream: Value) -> bool:
    """Say whether a term that is added to this value of the stream is stored, and is the same for all tokens."""
    labels = residual.labels[stream]
    view = whole_view(labels, residual.heads.view)
    is_vector = view is not None and before_layouts(term.value).size == view.shape[3]
    own_labels = to_operand(term.node, term.operand, term.node.outputs[0], labels)
    return is_vector and not term.value.upstream and TOKEN_ROLES.isdisjoint(varies_with(term.value, own_labels))


def _without_biases(residual: Residual, stream: Value) -> tuple[Value, Sequence[Term]]:
    """Split off a bias that is added just before a branch, as in `x + b + h @ w`. Return `x` and that bias, if any."""
    node = stream.node
    if node is None or node.name not in _SUMS or len(stream.users) > 1 or stream in residual.values:
        return stream, ()
    for operand, earlier in enumerate(node.inputs):
        if earlier in residual.values and _is_a_bias(residual, Term(node, 1 - operand), earlier):
            return earlier, [Term(node, 1 - operand)]
    return stream, ()
