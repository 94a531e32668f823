"""`FoundLayer`: one attention layer of an unrolled function, in which other parts are looked for on demand."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property

from ..._parts import Layer, Part, Point, part_of
from .attention import AttentionProduct, find_attention
from .axes import Labels
from .examples import ExampleCheck
from .flow import Ungatable, head_holders
from .graph import Node, Value, ancestors
from .places import Place
from .projection import Projected, follow
from .stream import Branch, Residual, entering_stream, follow_stream
from .units import Located, PartNotFound
from .vectors import AttentionCore, Vectors
from .views import detected_view

_WHAT_TO_MARK = {
    Point.STREAM: "the (..., positions, width) stream as it enters the layer",
    Point.PATTERN: "its attention weights, as (..., queries, heads * keys)",
    Point.MLP_HIDDEN: "the (..., positions, width) input of its MLP's last product",
    Point.MLP_OUTPUT: "the (..., positions, width) array that its MLP adds to the stream",
}


@dataclass(frozen=True, eq=False)
class Tagged:
    """The value that a row of heads, or of a marked part, has in the unrolled function."""

    row: Layer
    place: Place
    value: Value

    @property
    def located(self) -> Located:
        return Located(self.value, self.place.view)


@dataclass(eq=False)
class FoundLayer:
    """One attention layer. Its methods look for its other parts, and raise `PartNotFound` if it does not show them."""

    heads: Tagged
    core: AttentionCore
    neighbours: "Sequence[FoundLayer]"
    """All layers of the function, this one included."""
    marks: dict[Part, Tagged] = field(default_factory=dict)
    """The parts of this layer that the user has marked."""

    def vectors(self, part: Part) -> Vectors:
        """Return the layer's queries, keys or values, as they are marked or else as they are found."""
        if part not in self.marks:
            return self.core.vectors(part.name)
        mark, n_heads = self.marks[part], len(self.heads.row.heads)
        # A mark shows which head reads which vector only if each head has its own, or all share one.
        read_by = {n_heads: tuple(range(n_heads)), 1: (0,) * n_heads}.get(len(mark.row.heads))
        return Vectors(mark.value, mark.place.view, read_by)

    @cached_property
    def residual(self) -> Residual:
        """The residual stream, from where it enters this layer to where another layer reads it."""
        stream, labels = self._entering_stream
        of_others = set()
        for layer in self.neighbours:
            if layer is not self:
                of_others.add(layer.heads.value)
                with suppress(PartNotFound):
                    of_others.add(layer._entering_stream[0])
        # Two layers may read one stream side by side.
        of_others.discard(stream)
        return follow_stream(self.heads.located, (stream, labels), of_others)

    @property
    def _entering_stream(self) -> tuple[Value, Labels]:
        if isinstance(self._stream_search, str):
            raise PartNotFound(self._stream_search)
        return self._stream_search

    @cached_property
    def _stream_search(self) -> tuple[Value, Labels] | str:
        """The entering stream, or the reason why there is none. Every other layer asks, so a failure is kept too."""
        try:
            return entering_stream(self.heads.located)
        except PartNotFound as reason:
            return str(reason)

    def mlp(self) -> Branch | None:
        """Return the layer's MLP, or `None` if it has none."""
        return self.residual.mlp(is_vouched_for=any(part.point is Point.MLP_OUTPUT for part in self.marks))

    @contextmanager
    def looking_for(self, part: Part) -> Iterator[None]:
        """Turn a failure to find a part into an error that says what to mark."""
        try:
            yield
        except PartNotFound as reason:
            advice = how_to_mark(part)
            if part.is_over_keys and not self.core.products:
                advice += ' If a kernel hides them, mark its values with `part="v"` instead.'
            where = f"in layer {self.heads.row.name}, at {self.heads.place.source}"
            raise ValueError(f"cannot find {part.name} {where}: {reason}. {advice}") from None


def how_to_mark(part: Part) -> str:
    """Return the sentence that tells a user how to mark a part that was not found."""
    call = f'mark(x, n_heads, part="{part.name}")' if part.belongs_to_head else f'mark(x, part="{part.name}")'
    what = _WHAT_TO_MARK.get(part.point, "that (..., positions, width) array")
    return f"Name it yourself with `x = jax_headgate.{call}`, where `x` is {what}."


def find_layers(nodes: Sequence[Node], heads: Sequence[Tagged]) -> list[FoundLayer]:
    """Make a layer of each row of heads, with the products that lead to it."""
    candidates = list(find_attention(nodes))
    holders = cache(lambda: head_holders(nodes, {each.node for each in candidates if each.certain}))
    products: dict[Value, list[tuple[AttentionProduct, Projected]]] = defaultdict(list)
    for attention in candidates:
        try:
            projected = follow(attention, holders)
        except Ungatable:
            continue  # The first search has accepted the function, so this is marked, or is no attention.
        if attention.certain or projected.heads:
            products[projected.value].append((attention, projected))

    layers: list[FoundLayer] = []
    for tagged in heads:
        own = _own_products(tagged, products)
        layers.append(FoundLayer(tagged, AttentionCore(tagged.located, own), layers))
    return layers


def _own_products(
    heads: Tagged, products: dict[Value, list[tuple[AttentionProduct, Projected]]]
) -> list[tuple[AttentionProduct, Projected]]:
    """Return the products that make these heads, if the projection counts the heads as their row does."""
    own = products.get(heads.value, [])
    view, check = heads.place.view, ExampleCheck()
    return own if all(view.shared_with(detected_view(projected, check)) for _, projected in own) else []


def layer_of_mark(mark: Tagged, layers: Sequence[FoundLayer]) -> FoundLayer | None:
    """Find the layer that a marked part belongs to, by which layers' heads it comes before and after."""
    past = {layer: ancestors([layer.heads.value]) for layer in layers}
    if part_of(mark.row).point < Point.HEADS:
        return next((layer for layer in layers if mark.value in past[layer]), None)

    def last_among(values: Collection[Value], end: int) -> int:
        """Return the index of the last layer before `end` whose heads are among the values, or -1 if none is."""
        return max((i for i, layer in enumerate(layers[:end]) if layer.heads.value in values), default=-1)

    index = last_among(ancestors([mark.value]), len(layers))
    if index + 1 < len(layers):
        # In a parallel block, the MLP stands beside the next heads: both follow the same layer, and not each other.
        following = past[layers[index + 1]]
        if mark.value not in following and last_among(following, index + 1) == index:
            index += 1
    return layers[index] if index >= 0 else None
