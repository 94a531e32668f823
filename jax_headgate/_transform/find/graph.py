"""Flatten a jaxpr into one graph, in which the body of every call, loop and branch is written out once.

An equation that has a body is called a *container*. Most nodes of the graph are named after their primitive. These
others stand where values enter or leave a container:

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

import os
import re
import sysconfig
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from .. import versions
from ..marker import MARK, UNGATED

Path = tuple[tuple[int, int], ...]
"""Where a body lies in a jaxpr: for each container entered, the index of its equation and the index of the body.

Calls of a jitted function share one body, so it takes a path as well as a variable to name a value.
"""

Split = tuple[tuple[str, ...], ...]
"""For each axis of an array, the mesh axes that divide it, slowest first. Mesh axes of one device are left out."""

_TRANSFORM_FOLDER = os.path.dirname(os.path.dirname(__file__))
_TRACING_FILE = os.path.join(_TRANSFORM_FOLDER, "gate", "tracing.py")
_NEVER_THE_MODEL = (os.path.dirname(jax.__file__) + os.sep, _TRANSFORM_FOLDER)
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
_ATTENTION = re.compile(r"attention|attn", re.IGNORECASE)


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
        return any(map(versions.is_derivative, self._equations()))

    @property
    def is_ungated(self) -> bool:
        """Whether the node comes from a call of a function that the user wrapped in `ungated`."""
        return any(UNGATED in str(eqn.source_info.name_stack) for eqn in self._equations())

    def _lines(self) -> list[versions.Line]:
        """Return the lines of the model's code that led to the node, innermost first."""
        lines = []
        for eqn in self._equations():
            for line in versions.call_stack(eqn):
                if line.file == _TRACING_FILE:
                    break  # What lies beyond called the transform, and is no part of the model.
                if not line.file.startswith(_NEVER_THE_MODEL):
                    lines.append(line)
        return lines

    @property
    def source(self) -> str:
        """The node's `file:line` in the user's code, or failing that in a library's."""
        lines = self._lines()
        if not lines:
            return "an unknown line"
        of_user = [line for line in lines if not line.file.startswith(_LIBRARIES)]
        return str((of_user or lines)[0])

    @property
    def where(self) -> str:
        """The node's location for messages: a library's line that holds it, if any, and the user's line."""
        return self._location(in_attention=True)

    @property
    def line(self) -> str:
        """This is like `where`, for an operation that need not be a part of attention."""
        return self._location(in_attention=False)

    def _location(self, in_attention: bool) -> str:
        lines = self._lines()
        if not lines:
            return "an unknown line"
        in_library = list(takewhile(lambda line: line.file.startswith(_LIBRARIES), lines))
        if not in_library:
            return str(lines[0])
        # The innermost line is often a library's wrapper of `einsum`, which would tell nobody what to mark.
        named = [line for line in in_library if _ATTENTION.search(f"{os.path.basename(line.file)} {line.function}")]
        library_line = named[0] if named and in_attention else in_library[0]
        callers = lines[len(in_library) :]
        if not callers:
            return str(library_line)
        return f"{library_line} (called from {callers[0]})"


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


def ancestors(start: Iterable[Value]) -> set[Value]:
    """Return the values `start` and all that they are computed from, in any iteration of a loop."""
    return reached_from(start, stop=lambda value: False)


def reached_from(start: Iterable[Value], stop: Callable[[Value], bool]) -> set[Value]:
    """Do what `ancestors` does, but do not go back past a value for which `stop` is true."""
    pending = list(start)
    seen = set(pending)
    while pending:
        value = pending.pop()
        if value.node is not None and not stop(value):
            earlier = {*value.node.inputs, value.fed_back or value} - seen
            seen |= earlier
            pending += earlier
    return seen


def flatten(closed: ClosedJaxpr) -> tuple[list[Node], list[Value]]:
    """Return the nodes of a jaxpr in execution order, and the values that it returns."""
    builder = _Builder()
    jaxpr, _ = versions.opened(closed)
    arguments = [Value(_shape(var)) for var in jaxpr.invars]
    results = builder.walk(closed, arguments, Frame("call"))
    for value in results:
        value.is_result = True
    return builder.nodes, results


def _shape(var: Var | Literal) -> tuple[int, ...]:
    return tuple(getattr(var.aval, "shape", ()))


class _Builder:
    """Collects the nodes of the graph while it walks a jaxpr."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.bits = 0
        self.consts: dict[Hashable, Value] = {}

    def add(self, name: str, inputs: Sequence[Value], out: Sequence[Any], frame: Frame, eqn: JaxprEqn) -> list[Value]:
        """Add a node that reads `inputs`, and return its results: one value for each of the variables `out`."""
        bit = 0
        if name in ("dot_general", "conv_general_dilated", "kernel", MARK):
            bit = 1 << self.bits
            self.bits += 1
        upstream = bit
        for value in inputs:
            upstream |= value.upstream
        loops = frozenset().union(*(value.loops for value in inputs))
        exponential = name in ("exp", "exp2") or any(value.exponential for value in inputs)
        outputs = [Value(_shape(var), upstream=upstream, loops=loops, exponential=exponential) for var in out]
        node = Node(name, inputs, outputs, eqn.params, frame, eqn, len(self.nodes), bit)
        for value in outputs:
            value.node = node
            if bit and not self._mixes_heads(node):
                value.exponential = False
        for value in inputs:
            value.users.append(node)
        self.nodes.append(node)
        return outputs

    @staticmethod
    def _mixes_heads(node: Node) -> bool:
        """Say whether the node multiplies an array of three or more axes by a matrix that no `exp` leads to.

        Talking-heads attention mixes its attention weights in that way, and the result is still attention weights.
        """
        if node.name != "dot_general":
            return False
        matrix, other = sorted(node.inputs, key=lambda value: len(value.shape))
        return len(matrix.shape) == 2 and not matrix.exponential and len(other.shape) > 2

    def constant(self, var: Any, const: Any) -> Value:
        """Return the value of a literal or constant. All uses of one array get the same value."""
        if isinstance(var, Literal) and not _shape(var):
            return Value((), constant=const)
        known = const if isinstance(const, np.ndarray) else None
        identity = versions.identity(var if const is None else const)
        return self.consts.setdefault(identity, Value(_shape(var), constant=known))

    def walk(self, closed: ClosedJaxpr, args: Sequence[Value], frame: Frame) -> list[Value]:
        """Add the nodes of one body, given the values of its arguments, and return the values of its results."""
        jaxpr, consts = versions.opened(closed)
        env: dict[Any, Value] = {}

        def read(var: Var) -> Value:
            return self.constant(var, var.val) if isinstance(var, Literal) else env[var]

        def write(variables: Sequence[Any], values: Sequence[Value]) -> None:
            for var, value in zip(variables, values, strict=True):
                env[var] = value
                value.names.append((frame, var))

        for var, const in zip_longest(jaxpr.constvars, consts):
            write([var], [self.constant(var, const)])
        write(jaxpr.invars, args)
        for index, eqn in enumerate(jaxpr.eqns):
            write(eqn.outvars, self.equation(eqn, [read(var) for var in eqn.invars], frame, index))
        return [read(var) for var in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame, index: int) -> list[Value]:
        """Add the nodes for the equation at `index` in a frame, and return the values of its results."""
        name, params, bodies = eqn.primitive.name, eqn.params, list(versions.bodies(eqn))

        def inside(kind: str, body: int = 0) -> Frame:
            return Frame(kind, eqn, frame, (*frame.path, (index, body)))

        if name == "scan":
            n_consts, n_carry = versions.scan_split(eqn)
            return self.loop(eqn, params["jaxpr"], args, n_consts, n_carry, inside("scan"))
        if name == "while":
            n_test, n_consts = params["cond_nconsts"], params["body_nconsts"]
            # The operands are the test's constants, the body's constants and the carry. No gate goes in the test.
            self.walk(params["cond_jaxpr"], args[:n_test] + args[n_test + n_consts :], inside("sealed", 1))
            n_carry = len(eqn.outvars)
            return self.loop(eqn, params["body_jaxpr"], args[n_test:], n_consts, n_carry, inside("while"))
        if name == "cond":
            # A branch for another platform may not even lower on this one.
            kind = "sealed" if params.get("branches_platforms") else "cond"
            selector, *operands = args
            by_branch = [self.walk(body, operands, inside(kind, i)) for i, body in enumerate(params["branches"])]
            merged = []
            for var, alternatives in zip(eqn.outvars, zip(*by_branch)):
                merged += self.add("merge", [*alternatives, selector], [var], frame, eqn)
            return merged
        if name in versions.CALLS or name == versions.REMAT:
            return self.walk(bodies[0], args, inside("call"))
        if name in versions.CUSTOM_RULES:
            return self.walk(params["call_jaxpr"], args, inside("sealed"))
        if name == "pvary":
            return args  # It changes only the type.
        if name in ("device_put", "optimization_barrier"):
            # These take a whole pytree, and copy each array by itself. One node would make all depend on each other.
            return [self.add(name, [arg], [var], frame, eqn)[0] for arg, var in zip(args, eqn.outvars)]
        if name == "shard_map":
            return self.sharded(eqn, bodies[0], args, inside("shard_map"))
        if name == "pallas_call" or _has_product(bodies):
            first = len(self.nodes)
            for i, body in enumerate(bodies):
                kernel = inside("kernel", i)
                entered = self.add("enter", args, versions.opened(body)[0].invars, kernel, eqn)
                self.walk(body, entered, kernel)
            # A kernel writes its results to references, so anything in it may reach them.
            written = [value for node in self.nodes[first:] for value in node.outputs]
            return self.add("kernel", [*args, *written], eqn.outvars, frame, eqn)
        if name == MARK and params["part"] != "head":
            # To the search for attention, the mark of another part is only a copy: it neither hides nor names any.
            name = "copy"
        return self.add(name, args, eqn.outvars, frame, eqn)

    def sharded(self, eqn: JaxprEqn, body: ClosedJaxpr, args: list[Value], frame: Frame) -> list[Value]:
        """Add the nodes of a `shard_map`. Those at its boundary have one parameter, `split`."""
        assert frame.parent is not None

        def cross(name: str, value: Value, var: Var, spec: jax.P, where: Frame) -> Value:
            entries = [entry if isinstance(entry, tuple) else (entry,) for entry in spec]
            entries += [()] * (len(value.shape) - len(entries))
            split = tuple(tuple(name for name in entry if name in frame.mesh_axes) for entry in entries)
            [result] = self.add(name, [value], [var], where, eqn)
            self.nodes[-1].params = {"split": split}
            return result

        arguments = zip(args, versions.opened(body)[0].invars, eqn.params["in_specs"])
        shares = [cross("shard", *each, frame) for each in arguments]
        results = zip(self.walk(body, shares, frame), eqn.outvars, eqn.params["out_specs"])
        return [cross("unshard", *each, frame.parent) for each in results]

    def loop(
        self, eqn: JaxprEqn, closed: ClosedJaxpr, args: list[Value], n_consts: int, n_carry: int, frame: Frame
    ) -> list[Value]:
        """Add the nodes of a `scan` or `while`, whose `args` are its constants, its carry and what it scans over."""
        assert frame.parent is not None
        body, _ = versions.opened(closed)
        inputs = list(args)
        for i in range(n_consts, len(args)):
            is_carry = i < n_consts + n_carry
            if is_carry and body.outvars[i - n_consts] is body.invars[i]:
                continue  # A carry that the body returns unchanged is a constant.
            [inputs[i]] = self.add("carry" if is_carry else "step", [args[i]], [body.invars[i]], frame, eqn)
            inputs[i].loops |= {frame}

        outputs = []
        for i, (result, var) in enumerate(zip(self.walk(closed, inputs, frame), eqn.outvars)):
            is_carry = i < n_carry
            [output] = self.add("carried" if is_carry else "stacked", [result], [var], frame.parent, eqn)
            output.loops -= {frame}
            if is_carry and inputs[n_consts + i] is not args[n_consts + i]:
                output.carry = inputs[n_consts + i]
                output.carry.fed_back = result
            outputs.append(output)
        return outputs


def _has_product(bodies: Iterable[Any]) -> bool:
    """Say whether any of the jaxprs holds a matrix product or a mark, at any depth."""
    return any(
        eqn.primitive.name in ("dot_general", MARK) or _has_product(versions.bodies(eqn))
        for body in bodies
        for eqn in versions.opened(body)[0].eqns
    )
