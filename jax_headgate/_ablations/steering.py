"""`Steering`: an ablation that moves a part along directions that the user gives, for every part or by name."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._parts import Layer, Layout, Part, parse_names
from .._support.arguments import WrongType
from .._support.digest import short_digest
from .._support.pytrees import Array, is_traced
from .ablation import ComputedAblation

EVERY_PART = "*"
"""The name under which one array for every part is kept."""


class Steering(ComputedAblation):
    """What `Add` and `ProjectOut` share. Each is a pytree whose leaves are its arrays, so those may be traced.

    A unit that has no array keeps its own value as its reference, so its gate does nothing.
    """

    format_version = 3
    noun: ClassVar[str]
    """What messages call the array of one part."""
    fate: ClassVar[str]
    """What a report says became of the thing that `describe` names, such as "added to it"."""

    def __init__(self, given: ArrayLike | Mapping[str, ArrayLike]) -> None:
        by_name = given if isinstance(given, Mapping) else {EVERY_PART: given}
        if not by_name:
            raise ValueError(f"the dict for {type(self).__name__} is empty: give the {self.noun} of at least one part")
        for names in by_name:
            _check_names(names)
        self.by_name: dict[str, Array] = {name: self._checked(name, array) for name, array in by_name.items()}

    def check_parts(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if part.is_over_keys:
                raise ValueError(f"steering acts on a vector, and a {part.name} is none: leave it out of `parts=`")

    def check_layout(self, layout: Layout) -> None:
        owners: dict[tuple[int, int], str] = {}
        for name, array in self.by_name.items():
            try:
                cells = layout.indices(name)
            except ValueError as error:
                raise ValueError(f"{self._subject(name)} has no part to act on: {error}") from None
            for row, unit in cells:
                layer = layout.layers[row]
                if owners.setdefault((row, unit), name) != name:
                    raise ValueError(
                        f"{layer.name_of(unit)} is named twice, by {owners[row, unit]!r} and by {name!r}: give each "
                        "part one array"
                    )
                if array.shape[-1] != layer.head_dim:
                    raise ValueError(
                        f"{self._subject(name)} has shape {array.shape}, but its last axis must have the width of "
                        f"{layer.name_of(unit)}, which is {layer.head_dim}: choose parts of that width with `parts=`, "
                        "or give a dict with an array for each name"
                    )

    def reaches(self, layer: Layer) -> np.ndarray:
        return self._owners(layer) < len(self.by_name)

    def settings(self) -> dict[str, object]:
        if is_traced(self):
            return super().settings()
        return {**super().settings(), "steering": {name: _record(array) for name, array in self.by_name.items()}}

    def identity(self) -> tuple[object, ...]:
        return self.name, self._digest

    def at_random(self, rng: np.random.Generator) -> Self:
        """Make a control: the same steering of the same parts, along random directions of the same lengths."""
        return jax.tree.map(lambda array: self._random_like(np.asarray(array), rng).astype(np.float32), self)

    def controls(self, count: int, seed: int) -> list[Self]:
        """Make several controls. The user's own arrays may come from this very seed, so each has its own stream."""
        return [self.at_random(child) for child in np.random.default_rng(seed).spawn(count)]

    def tree_flatten(self) -> tuple[tuple[Array, ...], tuple[str, ...]]:
        return tuple(self.by_name.values()), tuple(self.by_name)

    @classmethod
    def tree_unflatten(cls, names: Sequence[str], arrays: Sequence[Array]) -> Self:
        steering = object.__new__(cls)
        steering.by_name = dict(zip(names, arrays))
        return steering

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steering) and self.identity() == other.identity()

    def __hash__(self) -> int:
        return hash(self.identity())

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name!r}: {np.shape(array)}" for name, array in self.by_name.items())
        return f"{type(self).__name__}({{{shapes}}})"

    def _shaped(self, array: Array, subject: str) -> Array:
        """Check what is particular to this kind of steering, and return the array in the shape in which it is kept."""
        raise NotImplementedError

    def _random_like(self, array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw the array of a control, with the shape and the length of `array`."""
        raise NotImplementedError

    def _checked(self, name: str, given: ArrayLike) -> Array:
        subject = self._subject(name)
        try:
            array: Array = jnp.asarray(given) if is_traced(given) else np.array(given)
        except (TypeError, ValueError):
            array = np.array(None)
        if not jnp.issubdtype(array.dtype, jnp.floating) and not jnp.issubdtype(array.dtype, jnp.integer):
            raise WrongType(f"{subject} must be an array of real numbers, not this {type(given).__name__}")
        if not array.size:
            raise ValueError(f"{subject} is empty")
        with np.errstate(over="ignore"):
            if not is_traced(array) and not np.isfinite(array.astype(np.float32)).all():
                raise ValueError(f"{subject} has NaN or infinite numbers")
        return self._shaped(array, subject)

    def _subject(self, name: str) -> str:
        return f"the {self.noun}" if name == EVERY_PART else f"the {self.noun} for {name!r}"

    def _table(self, layer: Layer, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
        """Give each unit of a row its own among `arrays`, which follow `by_name`, or else zeros of `shape`."""
        used, indices = np.unique(self._owners(layer), return_inverse=True)
        choices = [*arrays, np.zeros(shape, np.float32)]
        xp = jnp if is_traced(arrays) else np
        # A row that pruning has left no units uses no array, but an empty list cannot be stacked.
        return xp.stack([choices[index] for index in used] or choices[-1:])[indices]

    def _owners(self, layer: Layer) -> np.ndarray:
        """For each unit of a row, the index in `by_name` of its array. It is past the end for a unit that has none."""
        # `tree_unflatten` does not call `__init__`, so the cache is made here.
        known: dict[Layer, np.ndarray] = vars(self).setdefault("_known_owners", {})
        if layer not in known:
            alone, owners = Layout((layer,)), dict[int, int]()
            for index, names in enumerate(self.by_name):
                owners |= dict.fromkeys(_units_named(alone, names), index)
            known[layer] = np.array([owners.get(unit, len(self.by_name)) for unit in layer.heads], int)
        return known[layer]

    @cached_property
    def _digest(self) -> object:
        if is_traced(self):
            # Tracers have no values to compare. A cache that keeps this object also keeps its `id` from being reused.
            return id(self)
        return short_digest(list(self.by_name), *self.by_name.values())


def random_directions(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw vectors of length 1 along the last axis, for which every direction is equally likely."""
    drawn = rng.standard_normal(shape)
    return drawn / np.linalg.norm(drawn, axis=-1, keepdims=True)


def _check_names(text: object) -> None:
    if not isinstance(text, str):
        raise WrongType(f"the keys of the dict must be names such as 'resid.3' or '9.10', not {text!r}")
    if not parse_names(text):
        raise ValueError(f"the keys of the dict must be names such as 'resid.3' or '9.10', not {text!r}")
    for name in parse_names(text):
        if name.position is not None:
            raise ValueError(
                f"a part has one array for all its positions, so write {name.subject!r} in place of {str(name)!r}, "
                f'and give the position where the part is steered, as in ablate(experiment, "{name}")'
            )


def _units_named(row: Layout, names: str) -> list[int]:
    """List the numbers of the units that some names stand for, in a layout of one row."""
    units: list[int] = []
    if not row.size:
        return units  # Pruning has left this row no heads.
    for name in parse_names(names):
        try:
            units += [unit for _, unit in row.indices(name.subject)]
        except ValueError:
            continue  # The name is of another row. `check_layout` has refused those that are of none.
    return units


def _record(array: Array) -> dict[str, object]:
    """What a stored run says of one array."""
    values = np.asarray(array, np.float32)
    record: dict[str, object] = {"shape": list(values.shape), "digest": short_digest(values)}
    if values.ndim == 1:
        record["length"] = float(np.linalg.norm(values.astype(np.float64)))
    return record
