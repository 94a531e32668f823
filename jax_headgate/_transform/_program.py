"""Trace a function whose arguments and results may have static leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .._layout import Layout
from ._places import Place, locate

_ARRAY = object()


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays."""

    tree: Any
    leaves: tuple[Any, ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.tree.unflatten([next(rest) if leaf is _ARRAY else leaf for leaf in self.leaves])

    def matches(self, other: "Skeleton") -> bool:
        same = (a is b or np.array_equal(a, b) for a, b in zip(self.leaves, other.leaves))
        return self.tree == other.tree and all(same)


def split(tree: Any) -> tuple[list[Any], Skeleton]:
    """The arrays of a pytree, and the rest. Python numbers stay static, so a model may branch on them."""
    leaves, structure = jax.tree.flatten(tree)
    rest = tuple(_ARRAY if _is_array(leaf) else leaf for leaf in leaves)
    return list(filter(_is_array, leaves)), Skeleton(structure, rest)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


@dataclass(frozen=True, eq=False)
class Program:
    """A function's jaxpr, over the arrays in its arguments, and its heads."""

    jaxpr: Any
    results: Skeleton
    places: tuple[Place, ...]
    layout: Layout


def analyse(fn: Callable[..., Any], arrays: Sequence[Any], arguments: Skeleton) -> Program:
    """`arguments` is the skeleton of `(args, kwargs)`."""
    skeletons = []

    def on_arrays(*arrays: Any) -> list[Any]:
        args, kwargs = arguments.fill(arrays)
        results, skeleton = split(fn(*args, **kwargs))
        skeletons.append(skeleton)
        return results

    jaxpr = jax.make_jaxpr(on_arrays)(*arrays)
    return Program(jaxpr, skeletons[0], *locate(jaxpr))
