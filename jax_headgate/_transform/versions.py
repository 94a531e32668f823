"""Everything that depends on the version of JAX, or on how that version writes an equation."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.extend.core import JaxprEqn

from .._support.pytrees import Array, PyTree

# These are the names of the primitives that do nothing but call their body, as far as its results are concerned.
CALLS = frozenset({"jit", "closed_call", "call", "eval_jaxpr"})
REMAT = "remat2"
CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# These take all the arrays of a pytree in one equation, though each result is a copy of just one operand.
PYTREE_COPIES = frozenset({"device_put", "optimization_barrier"})


def is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr and its constants. JAX 0.10 has open and closed jaxprs; later versions have one kind."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def type_of(atom: core.Var | core.Literal) -> jax.core.ShapedArray:
    """Return the shape and dtype of a variable or literal, which must hold an array."""
    return cast(jax.core.ShapedArray, atom.aval)


def bodies(eqn: JaxprEqn) -> Iterator[Any]:
    """Yield the jaxprs among an equation's parameters, such as a loop's body or a `cond`'s branches."""
    for param in eqn.params.values():
        candidates = param if isinstance(param, tuple | list) else (param,)
        yield from filter(is_jaxpr, candidates)


def identity(const: Array) -> Hashable:
    """Return a key that is equal for two constants if they are the same array in memory.

    JAX may wrap a NumPy array anew at each use, so the `id` of a NumPy array would not do.
    """
    if isinstance(const, np.ndarray):
        return const.ctypes.data, const.shape, const.strides, const.dtype
    return id(const)


def scan_split(eqn: JaxprEqn) -> tuple[int, int]:
    """Count how many of a scan's operands are constants, and how many are carried.

    The parameters that say so changed in JAX 0.11, so we compare ranks instead. In every version, an array that is
    scanned over has one axis fewer inside the body, and a carry has the same rank inside and outside.
    """
    body, _ = opened(eqn.params["jaxpr"])
    n_xs = sum(type_of(a).ndim > type_of(b).ndim for a, b in zip(eqn.invars, body.invars, strict=True))
    n_carry = sum(type_of(a).ndim == type_of(b).ndim for a, b in zip(eqn.outvars, body.outvars, strict=True))
    return len(eqn.invars) - n_xs - n_carry, n_carry


def bind(eqn: JaxprEqn, args: Sequence[PyTree]) -> Sequence[Any]:
    """Apply an equation to `args`, as `jax.core.eval_jaxpr` would, and return the list of its results."""
    if jax.sharding.get_abstract_mesh().manual_axes and not list(bodies(eqn)):
        # Under `shard_map`, a constant may differ between devices now, though it did not when it was traced.
        if eqn.primitive.name == "pvary":
            return [vary_over(arg, frozenset(eqn.params["axes"])) for arg in args]
        args = vary_over(list(args), varying_axes(args))
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def copied_operands(eqn: JaxprEqn) -> list[int]:
    """For each result of an equation of `PYTREE_COPIES`, return the index of the operand that it is a copy of."""
    if len(eqn.outvars) == len(eqn.invars):
        return list(range(len(eqn.invars)))
    # In newer releases, a barrier may take references too, and has no results for them.
    return [index for index, var in enumerate(eqn.invars) if not isinstance(var.aval, jax.ref.AbstractRef)]


def bind_each(eqn: JaxprEqn, args: Sequence[PyTree]) -> list[Any]:
    """Apply an equation of `PYTREE_COPIES` to each array by itself. Each parameter has an entry for every operand."""
    results: list[Any] = []
    for index, arg in enumerate(args):
        params = {name: entries[index : index + 1] for name, entries in eqn.params.items()}
        results += bind(eqn.replace(params=params), [arg])
    return results


def varying_axes(tree: PyTree) -> frozenset[str]:
    """Return the axes of a `shard_map` over which any of these arrays may differ between devices."""
    tracers = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in tracers))


def vary_over(tree: PyTree, axes: frozenset[str]) -> PyTree:
    """Give arrays the type of those that differ over some axes of a `shard_map`. Their values stay as they are."""

    def varied(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(varied, tree)


def manual_axes(eqn: JaxprEqn) -> dict[str, int]:
    """Return the mesh axes that a `shard_map` equation maps over, in the mesh's order, with their sizes."""
    return {name: size for name, size in eqn.params["mesh"].shape.items() if name in eqn.params["newly_manual_axes"]}


def meshes(closed: Any) -> Iterator[jax.sharding.Mesh]:
    """Yield the mesh of each `shard_map` in a jaxpr, at any depth, that names its devices."""
    for eqn in opened(closed)[0].eqns:
        if eqn.primitive.name == "shard_map" and isinstance(eqn.params["mesh"], jax.sharding.Mesh):
            yield eqn.params["mesh"]
        for body in bodies(eqn):
            yield from meshes(body)


def shard_map_like(
    eqn: JaxprEqn, fn: Callable[..., Any], in_specs: Sequence[jax.P], out_specs: Sequence[jax.P]
) -> Callable[..., Any]:
    """Map a function that returns a tuple over the same devices as a `shard_map` equation."""
    return jax.shard_map(
        fn,
        mesh=eqn.params["mesh"],
        in_specs=tuple(in_specs),
        out_specs=tuple(out_specs),
        axis_names=set(manual_axes(eqn)),
        check_vma=eqn.params["check_vma"],
    )


def sharded_as(x: jax.Array, kind: jax.core.ShapedArray) -> jax.Array:
    """Give `x` the sharding of a type. Under explicit sharding, even a mesh of one device is part of a type."""
    return jax.sharding.reshard(x, kind.sharding) if kind.sharding.mesh.explicit_axes else x


def is_derivative(eqn: JaxprEqn) -> bool:
    """Say whether `grad`, `jvp` or `vjp` made the equation. Only its name stack records that."""
    return "jvp(" in str(eqn.source_info.name_stack)


class Line(NamedTuple):
    """A line of Python source."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def call_stack(eqn: JaxprEqn) -> list[Line]:
    """Return the lines of Python that were running when an equation was traced, innermost first."""
    traceback = eqn.source_info.traceback
    if traceback is None:
        return []
    return [Line(frame.file_name, frame.line_num, frame.function_name) for frame in traceback.frames]
