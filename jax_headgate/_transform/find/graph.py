"""A jaxpr as one graph, in which the body of every call, loop and branch is written out once.

`flattening.py` builds it. An equation that has a body is called a *container*. Most nodes of the graph are named after
their primitive. These others stand where values enter or leave a container:

    carry      a loop's carry, as the body receives it
    step       the slice of a scanned array that one iteration receives
    carried    the last value of a carry, after the loop
    stacked    the outputs of a scan's iterations, stacked
    merge      one result of a `cond`, which may come from any branch
    shard      one device's share of an argument of `shard_map`
    unshard    a result of `shard_map`, joined from the devices' shares
    enter      the arguments of a kernel's body
    kernel     the results of a kernel

For example, `y, _ = lax.scan(lambda h, w: (h @ w, None), x, weights)` becomes

    h = carry(x)    w = step(weights)    product = dot_general(h, w)    y = carried(product)

The graph has no cycle. That the next iteration's `h` is `product` is recorded apart, in `Value.fed_back`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import JaxprEqn, Var

from .. import versions
from ..marker import UNGATED
from . import locations

Path = tuple[tuple[int, int], ...]
"""Where a body lies in a jaxpr: for each container entered, the index of its equation and the index of the body.

Calls of a jitted function share one body, so it takes a path as well as a variable to name a value.
"""

Split = tuple[tuple[str, ...], ...]
"""For each axis of an array, the mesh axes that divide it, slowest first. Mesh axes of one device are left out."""


@dataclass(eq=False)
class Frame:
    """One body of one container, such as a branch of a `cond`. The whole function is the outermost frame."""

    kind: str
    """One of `call`, `scan`, `while`, `cond`, `shard_map`, `sealed` and `kernel`.

    The first five can be rebuilt with a gate inside. A `sealed` body, such as that of a `custom_jvp` function, cannot.
    Nor can a `kernel`, which does not even show how its operands and results relate to those of its body.
    """
    eqn: Any = None
    """The container's equation, or `None` for the outermost frame."""
    parent: "Frame | None" = None
    path: Path = ()

    def lineage(self) -> list["Frame"]:
        """Return the frames around this one, outermost first, followed by this one."""
        if self.parent is None:
            return [self]
        return [*self.parent.lineage(), self]

    @property
    def seal(self) -> "Frame | None":
        """The outermost container that keeps a gate out of this frame, or `None` if a gate can go here."""
        return next((frame for frame in self.lineage() if frame.kind in ("sealed", "kernel")), None)

    @property
    def shard_map(self) -> "Frame | None":
        """The innermost `shard_map` that this frame is in, if any."""
        return next((frame for frame in reversed(self.lineage()) if frame.kind == "shard_map"), None)

    @property
    def mesh_axes(self) -> dict[str, int]:
        """For the body of a `shard_map`, the axes of several devices that it maps over, with their sizes."""
        return {name: size for name, size in versions.manual_axes(self.eqn).items() if size > 1}


@dataclass(eq=False)
class Value:
    """An array in the graph."""

    shape: tuple[int, ...]
    node: "Node | None" = None
    """The node that computes the value, or `None` for an argument or a constant."""
    users: list["Node"] = field(default_factory=list)
    names: list[tuple[Frame, Var]] = field(default_factory=list)
    """The value's variable in each frame that it passes through, starting with the frame that defines it."""
    upstream: int = 0
    """The union of the `Node.bit` of every node that leads to the value.

    It is zero for a stored weight. Otherwise the value is an activation, or a weight that a product computed.
    """
    loops: frozenset[Frame] = frozenset()
    """The loops in which the value differs from one iteration to the next."""
    exponential: bool = False
    """Whether an `exp` leads to the value with no matrix product in between, as for attention weights."""
    constant: Any = None
    """The value's numbers, if it is a literal or a NumPy array that the function closes over."""
    fed_back: "Value | None" = None
    """If the value is a loop's carry, the value that the next iteration receives in its place."""
    carry: "Value | None" = None
    """If the value is a loop's result, the carry whose last value it is."""
    is_result: bool = False
    """Whether the function returns the value."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Node:
    """An operation in the graph."""

    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    params: Mapping[str, Any]
    frame: Frame
    eqn: JaxprEqn
    order: int
    """The node's index in execution order."""
    bit: int
    """A power of two that identifies a matrix product, a convolution, a kernel or a mark. Other nodes have 0.

    A set of such nodes is then one integer, so `value.upstream & node.bit` asks whether the node leads to a value.
    """

    def _equations(self) -> list[Any]:
        """Return the node's own equation, and then those of the containers around it, innermost first."""
        return [self.eqn, *(frame.eqn for frame in reversed(self.frame.lineage()) if frame.eqn)]

    @property
    def is_derivative(self) -> bool:
        """Whether the node comes from differentiating something inside the function."""
        return any(map(versions.is_derivative, self._equations()))

    @property
    def is_ungated(self) -> bool:
        """Whether the node comes from a call of a function that the user wrapped in `ungated`."""
        return any(UNGATED in str(eqn.source_info.name_stack) for eqn in self._equations())

    @property
    def source(self) -> str:
        """The node's `file:line` in the user's code, or failing that in a library's."""
        return locations.user_line(self._equations())

    @property
    def where(self) -> str:
        """The location of a node of attention, for messages: a library's line, if any, and the user's line."""
        return locations.describe(self._equations(), in_attention=True)

    @property
    def line(self) -> str:
        """The location of any other node, for messages."""
        return locations.describe(self._equations(), in_attention=False)


def downstream(start: Iterable[Value], stop: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield every node that the values `start` reach, without going round a loop.

    A node for which `stop` is true is yielded too, but the walk does not go past it.
    """
    pending, seen = list(start), set()
    while pending:
        for node in pending.pop().users:
            if node not in seen:
                seen.add(node)
                yield node
                if not stop(node):
                    pending.extend(node.outputs)


def up_to_products(start: Iterable[Value]) -> Iterator[Node]:
    """Yield the nodes that the values reach, as far as the first products, kernels and marks, or their loop's end."""
    return downstream(start, lambda node: bool(node.bit) or node.name in ("carried", "stacked"))


def ancestors(start: Iterable[Value]) -> set[Value]:
    """Return the values `start` and all that they are computed from, in any iteration of a loop."""
    return reached_from(start, stop=lambda value: False)


def reached_from(start: Iterable[Value], stop: Callable[[Value], bool]) -> set[Value]:
    """Return the values `start` and their ancestors, without going back past a value for which `stop` is true."""
    pending = list(start)
    seen = set(pending)
    while pending:
        value = pending.pop()
        if value.node is not None and not stop(value):
            earlier = {*value.node.inputs, value.fed_back or value} - seen
            seen |= earlier
            pending += earlier
    return seen
