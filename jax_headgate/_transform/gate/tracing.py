"""Trace a function whose arguments and results may have static leaves."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from ..._parts import Layout
from ..._parts.edges import EdgeLayout
from ..._support.pytrees import Array, PyTree
from ..find.locate import locate
from ..find.places import Place


class _Hole(enum.Enum):
    """The leaf that a skeleton has in place of an array. As an enumeration, it keeps its identity through pickling."""

    ARRAY = enum.auto()


_ARRAY = _Hole.ARRAY


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays."""

    tree: jax.tree_util.PyTreeDef
    leaves: tuple[PyTree, ...]

    def fill(self, arrays: Sequence[Array]) -> PyTree:
        """Rebuild the pytree with these arrays, in the order in which `split` returned them."""
        rest = iter(arrays)
        return self.tree.unflatten([next(rest) if leaf is _ARRAY else leaf for leaf in self.leaves])

    def matches(self, other: "Skeleton") -> bool:
        """Say whether two skeletons have the same structure and equal static leaves."""
        same = (a is b or np.array_equal(a, b) for a, b in zip(self.leaves, other.leaves))
        return self.tree == other.tree and all(same)


def split(tree: PyTree) -> tuple[list[Any], Skeleton]:
    """Split a pytree into its arrays and the rest. Python numbers stay static, so a model may branch on them."""
    leaves, structure = jax.tree.flatten(tree)
    rest = tuple(_ARRAY if _is_array(leaf) else leaf for leaf in leaves)
    return list(filter(_is_array, leaves)), Skeleton(structure, rest)


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"  # JAX cannot trace arrays of objects, bytes or strings.
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


@dataclass(frozen=True, eq=False)
class TracedFunction:
    """A function's jaxpr, which takes and returns only arrays, and the places in it that can be gated."""

    jaxpr: ClosedJaxpr
    results: Skeleton
    places: tuple[Place, ...]
    layout: Layout
    edges: EdgeLayout | None = None
    """If the jaxpr has wires, the edges between them. The rows of `layout` are then the senders."""


def analyse(
    fn: Callable[..., PyTree], arrays: Sequence[Array | jax.ShapeDtypeStruct], arguments: Skeleton
) -> TracedFunction:
    """Trace a function and find its heads. `arrays` and `arguments` are what `split((args, kwargs))` returns."""
    skeletons = []

    def on_arrays(*arrays: Any) -> list[Any]:
        args, kwargs = arguments.fill(arrays)
        results, skeleton = split(fn(*args, **kwargs))
        skeletons.append(skeleton)
        return results

    jaxpr = jax.make_jaxpr(on_arrays)(*arrays)
    try:
        places, layout = locate(jaxpr)
    except ValueError:
        # One of this library's own objects says what to do, since a user cannot put a mark inside it.
        if hasattr(fn, "_in_place_of_marking"):
            raise ValueError(fn._in_place_of_marking) from None
        raise
    return TracedFunction(jaxpr, skeletons[0], places, layout)
