"""Find a layer's queries, keys and values, and the end of its attention.

They mean what they do in a loaded model: the vectors after any norm, and before any rotation. So each is followed back
from the products of attention, through all that only rearranges, scales or rotates it:

    x @ w + b  ->  norm  ->  [ rotation  ->  scale  ->  a copy for each query head  ->  blocks ]  ->  product
                          ^ the keys

All that lies between the three and the *mixed* values is the layer's *core*, which `gate/core.py` treats as a
black box. That is why nothing here needs to know how the softmax is written.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from ..versions import type_of
from .attention import AttentionProduct
from .axes import LAYOUTS, Factor, Labels, factors, roles, size_of_role
from .graph import Node, Value, downstream, reached_from
from .pieces import PIECES
from .projection import Projected
from .sizes import descending, divides, several
from .units import (
    TOKEN_ROLES,
    Located,
    PartNotFound,
    before_layouts,
    labels_of_view,
    to_operand,
    variable,
    varies_with,
    view_of_labels,
)
from .views import HeadView

_WORDS = {"q": "queries", "k": "keys", "v": "values"}
_ROLE_IN_PRODUCT = {"batch": "example", "query": "position", "key": "position", "depth": "dim", "dim": "dim"}
# These pass on the numbers of their one operand. Rotary embeddings may be written with complex numbers.
_MOVES = LAYOUTS | {"conj", "imag", "neg", "real", "shard", "step", "tile"}
_WRITES = {"dynamic_update_slice", "scatter", "scatter-add"}
_LINEAR = _MOVES | set(PIECES) | {"add", "add_any", "sub", "reduce_sum", "carry", "carried", "merge", "unshard"}
# The walk back from a product to its vectors visits at most this many values.
_MOST_VALUES = 400


@dataclass(frozen=True)
class Vectors:
    """The queries, the keys or the values of a layer."""

    value: Value
    view: HeadView
    read_by: tuple[int, ...] | None
    """For each query head, the index of the vector that it reads. It is `None` if that is not known."""


@dataclass(frozen=True)
class AttentionCore:
    """The products that make one layer's head outputs. There are several where attention is computed in blocks."""

    heads: Located
    products: Sequence[tuple[AttentionProduct, Projected]]
    _found: dict[str, Vectors] = field(default_factory=dict, init=False, compare=False)

    def vectors(self, part: str) -> Vectors:
        """Find the part `q`, `k` or `v`, or raise `PartNotFound`."""
        if part not in self._found:
            self._found[part] = self._find(part)
        return self._found[part]

    @cached_property
    def mixed(self) -> Located:
        """The weighted sums of the values: the head outputs before any output gate, scaling or rounding."""
        if not self.products:
            return self.heads
        of_keys, of_values = (self._made_from(self._operands(part)) for part in "kv")
        mixed, view = self.heads, self.heads.view
        value, labels = mixed.value, labels_of_view(view, mixed.value.shape)
        while (node := value.node) is not None:
            data = [i for i, operand in enumerate(node.inputs) if operand in of_values]
            others = [operand for operand in node.inputs if operand not in of_values]
            is_scaling = node.name == "mul" or (node.name == "div" and data == [0])
            is_scaling = is_scaling and of_keys.isdisjoint(others)  # Dividing by the softmax's sum is part of the core.
            is_rounding = node.name in ("ceil", "clamp", "floor", "max", "min", "round")
            if len(data) != 1 or not (node.name in LAYOUTS or is_scaling or is_rounding):
                break
            value, labels = node.inputs[data[0]], to_operand(node, data[0], value, labels)
            is_known = all(part.role or not several(part.size) for part in factors(labels))
            earlier = view_of_labels(labels, view)
            if is_known and variable(value) is not None and (earlier.shape, earlier.clear) == (view.shape, view.clear):
                mixed = Located(value, earlier)
        return mixed

    def check_linear(self, values: Value) -> None:
        """Refuse a core whose result is not its attention weights times the `values`."""
        end = self.mixed.value
        of_values = self._made_from([values])
        of_keys = self._made_from(self._operands("k")) if self.products else set()
        for value in reached_from([end], stop=lambda value: value is values or value not in of_values):
            node = value.node
            if value is values or value not in of_values or node is None:
                continue
            # Where the heads are marked, the user has vouched for whatever call lies between.
            if not self.products and (node.frame.seal or node.name not in ("mul", "div")):
                continue
            others = [operand for operand in node.inputs if operand not in of_values]
            if node.name in ("mul", "div", "dot_general"):
                is_linear = len(others) == 1 and (node.name != "div" or node.inputs[0] in of_values)
                is_linear = is_linear and (others[0] in of_keys or not self.products)
            else:
                is_linear = node.name in _LINEAR or (node.name == "select_n" and node.inputs[0] not in of_values)
            if not is_linear:
                raise PartNotFound(
                    f"its values go through `{node.name}` at {node.where}, and not only through a pattern"
                )

    def _made_from(self, start: Collection[Value]) -> set[Value]:
        """Return some values, and all that is computed from them before the head outputs."""
        assert self.heads.value.node is not None
        last = self.heads.value.node.order
        return _with_results(start, stop=lambda node: node.order >= last)

    def _operands(self, part: str) -> dict[Value, Labels]:
        """Return the queries, keys or values as attention's products read them, each with its labels."""
        if not self.products:
            raise PartNotFound("its heads are marked, and the products that make them cannot be seen")
        operands = {}
        for attention, projected in self.products:
            operand = {"q": attention.queries, "k": attention.keys, "v": attention.values}[part]
            if operand is None or attention.keys is None:
                raise PartNotFound("its scores are not a product of queries and keys")
            operands[operand[0]] = tuple(_with_head_numbers(parts, projected.heads) for parts in operand[1])
        return operands

    def _find(self, part: str) -> Vectors:
        """Take the earliest array before any rotation that holds just this part, with its whole width."""
        operands, like = self._operands(part), self.heads.view
        dims = {_count(labels, "dim") for labels in operands.values()}
        others = {value for other in _WORDS if other != part for value in self._operands(other)}
        for value, known in reversed(_before_rotation(operands, part)):
            labels = _completed(known, like)
            if labels is None or {_count(labels, "dim")} != dims or variable(value) is None:
                continue
            reached = _with_results([value], stop=lambda node: bool(node.bit))
            read_by = _read_by(labels, like.shape[2])
            if reached.isdisjoint(others) and (part != "q" or len(set(read_by)) == len(read_by)):
                self._check_no_other_path(value, part, others)
                return Vectors(value, view_of_labels(labels, like), read_by)
        raise PartNotFound(f"no one array holds just its {_WORDS[part]}, before any rotation")

    def _check_no_other_path(self, source: Value, part: str, others: Collection[Value]) -> None:
        """Refuse vectors whose projection also reaches the core past them, as in some relative attention."""
        # The projection is the last product that leads to the vectors, so it has their highest bit, or 0 if none does.
        projection = (1 << source.upstream.bit_length()) >> 1
        stops = {source, *others}
        for value in reached_from([self.mixed.value], lambda value: value in stops or not value.upstream & projection):
            if value not in stops and value.node is not None and projection and value.node.bit == projection:
                raise PartNotFound(f"its {_WORDS[part]} reach the attention in several ways")


def _with_results(start: Collection[Value], stop: Callable[[Node], bool]) -> set[Value]:
    """Return some values, and the results of all nodes that are `downstream` of them."""
    return {*start, *(value for node in downstream(start, stop) for value in node.outputs)}


def _count(labels: Labels, role: str) -> int:
    return size_of_role(factors(labels), role)


def _with_head_numbers(parts: Sequence[Factor], heads: Sequence[Factor]) -> tuple[Factor, ...]:
    """Turn the factors of one axis of a product's operand into those of `units.py`."""
    steps = {head: math.prod(later.size for later in heads[i + 1 :]) for i, head in enumerate(heads)}
    renamed = []
    for part in parts:
        top = part.stride * part.size
        own = [head for head in heads if (head.role, head.axis) == (part.role, part.axis)]
        ends = {end for head in own for end in (head.stride, head.stride * head.size)}
        strides = {top, part.stride} | {end for end in ends if divides(part.stride, end) and divides(end, top)}
        for high, low in pairwise(descending(strides)):
            head = next(
                (each for each in own if divides(each.stride, low) and divides(high, each.stride * each.size)), None
            )
            if head is None:
                renamed.append(Factor(_ROLE_IN_PRODUCT.get(part.role, ""), 0, 1, high // low))
            else:
                renamed.append(Factor("head", 0, steps[head] * low // head.stride, high // low))
    return tuple(renamed)


def _before_rotation(operands: dict[Value, Labels], part: str) -> list[tuple[Value, Labels]]:
    """List the values that all the operands are made from alone and that come before any rotation, nearest first."""
    frontier, found = dict(operands), []
    for _ in range(_MOST_VALUES):
        value = max(frontier, key=lambda value: -1 if value.node is None else value.node.order)
        is_alone, labels = len(frontier) == 1, frontier.pop(value)
        if is_alone:
            found.append((value, labels))
        node = value.node
        if node is None:
            break
        if node.name == "dot_general" and part != "v":
            _check_is_no_rotation(node, labels, part)
        data = _data_operands(node, value, labels, part)
        if node.name in ("mul", "div") and data:
            table = 1 - data[0]
            if _depends_on_position(node.inputs[table], to_operand(node, table, value, labels)):
                found.clear()  # This is a rotation, so all that was found so far comes after one.
            elif is_alone and not _is_a_number(node.inputs[table]):
                break  # This is the weight of a norm.
        if not data:
            break
        for i in data:
            earlier = to_operand(node, i, value, labels)
            known = frontier.setdefault(node.inputs[i], earlier)
            if _count(known, "") > _count(earlier, ""):
                frontier[node.inputs[i]] = earlier
    return found


def _check_is_no_rotation(product: Node, labels: Labels, part: str) -> None:
    """Refuse a product with a stored matrix for each position, which would otherwise pass for the projection."""
    [result] = product.outputs
    both_vary = all(
        "position" in varies_with(operand, to_operand(product, i, result, labels))
        for i, operand in enumerate(product.inputs)
    )
    if both_vary and sum(map(_is_stored, product.inputs)) == 1:
        raise PartNotFound(f"its {_WORDS[part]} are multiplied by a matrix for each position at {product.where}")


def _data_operands(node: Node, result: Value, labels: Labels, part: str) -> list[int]:
    """List the operands that a result is only a rearranged, scaled or rotated copy of."""
    if node.name in _MOVES:
        return [0]
    stored = [_is_stored(operand) for operand in node.inputs]
    if node.name in PIECES:
        data = list(PIECES[node.name] or range(len(node.inputs)))
        writes_some_tokens = node.name in _WRITES and part != "q"
        if node.name in _WRITES and _has_all_tokens(to_operand(node, data[1], result, labels), labels):
            # This writes some of the width, as a rotation may: over the vectors themselves, or over zeros.
            data, writes_some_tokens = [i for i in data if not _is_a_number(node.inputs[i])], False
        if len({stored[i] for i in data}) > 1 or writes_some_tokens:
            raise PartNotFound(f"its {_WORDS[part]} are joined with others at {node.where}, as in a cache")
        return data
    if part == "v":
        return []
    if node.name in ("add", "sub", "complex") and not any(stored):
        return [0, 1]
    if node.name in ("select_n", "merge"):
        # A flag may choose between rotations, or between a rotation and none. A mask may put zeros on padding.
        flag = 0 if node.name == "select_n" else len(node.inputs) - 1
        choices = [i for i, operand in enumerate(node.inputs) if i != flag and not _is_a_number(operand)]
        return choices if stored[flag] and not any(stored[i] for i in choices) else []
    if node.name in ("mul", "div"):
        may_be_scaled = [0] if node.name == "div" else [0, 1]
        for scaled in may_be_scaled:
            if stored[1 - scaled] and (_is_a_number(node.inputs[1 - scaled]) or not stored[scaled]):
                return [scaled]
    return []


def _is_a_number(value: Value) -> bool:
    return before_layouts(value).size == 1


def _has_all_tokens(piece: Labels, whole: Labels) -> bool:
    return all(_count(piece, role) == _count(whole, role) for role in TOKEN_ROLES)


def _is_stored(value: Value) -> bool:
    """Say whether a value is a weight, a constant, or a table of sines and cosines, whose angles may be a product."""
    past = reached_from(
        [value], lambda value: not value.upstream or _is_wave(value) or bool(value.node and value.node.bit)
    )
    return not any(each.node is not None and each.node.bit for each in past)


def _is_wave(value: Value) -> bool:
    """Say whether a value is a sine, a cosine or a complex exponential, as the tables of a rotary embedding are."""
    node = value.node
    if node is not None and node.name == "exp":
        return type_of(node.eqn.outvars[0]).dtype.kind == "c"
    return node is not None and node.name in ("cos", "sin")


def _depends_on_position(table: Value, labels: Labels) -> bool:
    return "position" in varies_with(table, labels) or any(map(_is_wave, reached_from([table], _is_wave)))


def _completed(labels: Labels, like: HeadView) -> Labels | None:
    """Give a role to each factor that lost its own, as the number of a block does. Return `None` if that is a guess."""
    labels = tuple(tuple(part for part in parts if several(part.size)) for parts in labels)
    lacks_examples = _count(labels, "example") != like.shape[0]
    by_axis, has_lost_tokens = [], False
    for axis, parts in enumerate(labels):
        beside = roles(labels, [axis])
        if "dim" in beside:
            role = "dim"
        elif lacks_examples and "position" not in beside:
            role = "example"
        else:
            role = "position"
        has_lost_tokens |= "" in beside and role != "dim"
        by_axis.append(tuple(part if part.role else part._replace(role=role) for part in parts))

    completed = tuple(by_axis)
    tokens = _count(completed, "example"), _count(completed, "position")
    if like.clear:
        # Keys may have other positions than the heads, but a role that was given here must make the counts agree.
        fits = tokens[0] == like.shape[0] and (not has_lost_tokens or tokens == like.shape[:2])
    else:
        fits = not has_lost_tokens or math.prod(tokens) == math.prod(like.shape[:2])
    return completed if fits else None


def _read_by(labels: Labels, n_heads: int) -> tuple[int, ...]:
    """For each query head, compute the index of its vector among those of an array with these labels."""
    index = np.zeros(n_heads, int)
    for part in sorted((part for part in factors(labels) if part.role == "head"), key=lambda part: -part.stride):
        index = index * part.size + np.arange(n_heads) // part.stride % part.size
    return tuple(index.tolist())
