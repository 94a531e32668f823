"""Build the graph of `graph.py` from a jaxpr."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from .. import versions
from ..marker import MARK
from .graph import Frame, Node, Value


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
        self.n_bits = 0
        self.consts: dict[Hashable, Value] = {}

    def add(self, name: str, inputs: Sequence[Value], out: Sequence[Any], frame: Frame, eqn: JaxprEqn) -> list[Value]:
        """Add a node that reads `inputs`, and return its results: one value for each of the variables `out`."""
        bit = 0
        if name in ("dot_general", "conv_general_dilated", "kernel", MARK):
            bit = 1 << self.n_bits
            self.n_bits += 1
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
        if name in versions.PYTREE_COPIES:
            # With one node, every result would seem to be made from every operand.
            copies = zip(versions.copied_operands(eqn), eqn.outvars, strict=True)
            return [self.add(name, [args[operand]], [var], frame, eqn)[0] for operand, var in copies]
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
            """Add the node by which a value enters or leaves the body."""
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
