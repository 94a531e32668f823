"""`BoundFunction`: a traced function together with the arrays that it is called on."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace

import jax
import jax.numpy as jnp
import numpy as np

from ..._chains.programs import under_a_transform
from ..._chains.stages import Key, loaded
from ..._parts import Selection
from ..._support.pytrees import Array, PyTree, node, static
from .. import versions
from ..gate.selecting import selected
from ..gate.tracing import Skeleton, split
from .labels import Indices
from .proof import proven_example_axes
from .staged import SizedStages, StagedFunction
from .tokens import Masks, layer_masks, masks_like
from .trials import check_examples_are_independent, example_axes


@node
class BoundFunction:
    """One call of a function: its stages, its arrays, and what is known of its tokens.

    In a stream of batches, the arrays of a batch are `Deferred`, and are read only when a chain runs.
    """

    staged: StagedFunction = static()
    arrays: Sequence[Array]
    consts: Sequence[Array]
    """The arrays that the function closes over."""
    counterfactual: Mapping[int, Array]
    """The arrays that differ in the counterfactual, by their index in `arrays`."""
    masks: Masks
    templates: Array | None = None
    """For each example, the number of the group of examples that it shares its references with, by position."""
    named: Indices = field(default_factory=dict)
    """The positions that have names."""

    @classmethod
    def of(
        cls,
        fn: Callable[..., PyTree],
        args: Sequence[PyTree],
        counterfactual: Sequence[PyTree] | None,
        restore: bool,
        mask: PyTree,
        example_args: Sequence[int] | int | None,
        selection: Selection | None,
    ) -> "BoundFunction":
        """Trace a function, and check the arguments of `Experiment` that have these names."""
        originals, arguments = split((tuple(args), {}))
        split_arrays = _example_arrays(args, example_args)
        arrays = [_as_array(array, number in split_arrays) for number, array in enumerate(originals)]
        changed = {} if counterfactual is None else _changed(counterfactual, originals, arguments, split_arrays)
        if restore:
            arrays, changed = [changed.get(i, x) for i, x in enumerate(arrays)], {i: arrays[i] for i in changed}

        staged = StagedFunction(
            fn, arguments, tuple(map(_type_of, arrays)), split_arrays, frozenset(changed), selection
        )
        consts = [jnp.asarray(const) for const in staged.consts]
        if not under_a_transform((arrays, consts)):
            arrays, consts, changed = _on_its_mesh(staged, (arrays, consts, changed))
            if split_arrays and not _keeps_examples_apart(staged):
                check_examples_are_independent(staged, arrays, consts)
        _settle(staged, arrays, consts)
        return cls(staged, arrays, consts, changed, layer_masks(staged, mask))

    def read(self) -> "BoundFunction":
        """Return the same call, with any `Deferred` arguments read."""
        return replace(self, arrays=list(loaded(dict(enumerate(self.arrays))).values()))

    def with_parts(self, selection: Selection) -> "BoundFunction":
        """Return the same call, with gates on other parts."""
        # A loaded model marks the parts itself, and so is traced again.
        fn, _ = selected(self.staged.fn, selection)  # type: ignore[arg-type]
        as_written = self.staged.as_written if fn is self.staged.fn else {}
        staged = replace(self.staged, fn=fn, selection=selection, as_written=as_written)
        consts = staged.consts_like(self.staged, self.consts)
        _settle(staged, self.arrays, consts)
        return replace(self, staged=staged, consts=consts, masks=masks_like(staged, self.staged, self.masks))

    def given(self, sized: SizedStages, picked: np.ndarray) -> dict[Key, PyTree]:
        """Return the values that a pass over the examples `picked` starts from."""
        return self.staged.given(sized, self.arrays, self.consts, picked)

    def on_counterfactual(self) -> "BoundFunction":
        """Return the same function, called on the counterfactual."""
        arrays = [self.counterfactual.get(number, array) for number, array in enumerate(self.arrays)]
        return replace(self, arrays=arrays, counterfactual={})

    def inside_shard_map(self, gate_axes: frozenset[str]) -> "BoundFunction":
        """Trace the function again if `shard_map` has changed the types of its arrays.

        There, an array's type says which axes of the mesh it varies over, and a jaxpr serves only the types that it was
        traced for. `gate_axes` are those that the gates vary over.
        """
        staged = self.staged
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return self
        axes = gate_axes | versions.varying_axes(self)
        arrays, counterfactual = versions.vary_over((self.arrays, self.counterfactual), axes)
        retraced = staged.for_types(tuple(map(jax.typeof, arrays)))
        consts = self.consts if retraced is staged else retraced.consts_like(staged, self.consts)
        return replace(self, staged=retraced, arrays=arrays, consts=consts, counterfactual=counterfactual)


def _settle(staged: StagedFunction, arrays: Sequence[Array], consts: Sequence[Array]) -> None:
    """Find which axis of each place counts the examples."""
    candidates = [place.view.clear_example_axis(staged.first_size) for place in staged.traced.places]
    if _keeps_examples_apart(staged) and None not in candidates:
        staged.settle(candidates, has_been_run=True)
    elif under_a_transform((arrays, consts)):
        staged.settle(proven_example_axes(staged), has_been_run=False)
    else:
        staged.settle(example_axes(staged, arrays, consts), has_been_run=True)


def _keeps_examples_apart(staged: StagedFunction) -> bool:
    """Say whether the function is one of our own, whose examples never mix, and so needs no trial runs to show that."""
    return getattr(staged.fn, "_keeps_examples_apart", False)


def _as_array(array: Array, has_examples: bool) -> Array:
    """Put an argument on a device. Examples that are mapped from a file stay there, and are read a batch at a time."""
    return array if has_examples and isinstance(array, np.memmap) else jnp.asarray(array)


def _on_its_mesh(staged: StagedFunction, arrays: PyTree) -> PyTree:
    """If the function has a `shard_map`, copy to all its devices the arrays that are on only one, as a call would.

    The engine then takes those devices as one worker, and does not send each of them configurations of its own.
    """
    mesh = next(versions.meshes(staged.traced.jaxpr), None)
    if mesh is None or mesh.size == 1:
        return arrays
    everywhere = jax.NamedSharding(jax.sharding.Mesh(mesh.devices, mesh.axis_names), jax.P())

    def copied(array: Array) -> Array:
        is_on_one = isinstance(array, jax.Array) and len(array.devices()) == 1
        return jax.device_put(array, everywhere) if is_on_one else array

    return jax.tree.map(copied, arrays)


def _type_of(array: Array) -> jax.core.ShapedArray:
    """Return the type that JAX gives an array, without reading all of one that is mapped from a file."""
    if isinstance(array, np.memmap):
        return jax.typeof(jnp.asarray(array[:1])).update(shape=array.shape)
    return jax.typeof(array)


def _changed(
    counterfactual: object, arrays: Sequence[Array], arguments: Skeleton, split_arrays: frozenset[int]
) -> dict[int, Array]:
    """Return the counterfactual's arrays by number, except those that it shares with the arguments."""
    args = arguments.fill(arrays)[0]
    if not isinstance(counterfactual, tuple | list) or len(counterfactual) != len(args):
        raise ValueError(f"counterfactual must be a tuple of {len(args)} arguments, like those of the function")
    others, skeleton = split((tuple(counterfactual), {}))
    if not skeleton.matches(arguments):
        raise ValueError("counterfactual must have the structure of the arguments, and differ only in its arrays")

    owners = [i for i, arg in enumerate(args) for _ in split(arg)[0]]
    changed = {i: _as_array(other, i in split_arrays) for i, other in enumerate(others) if other is not arrays[i]}
    for i, other in changed.items():
        kind, other_kind = _type_of(arrays[i]), _type_of(other)
        if (kind.shape, kind.dtype) != (other_kind.shape, other_kind.dtype):
            raise ValueError(
                f"argument {owners[i]} holds {kind.dtype} of shape {kind.shape}, but its counterfactual "
                f"holds {other_kind.dtype} of shape {other_kind.shape}. They must match, so that positions line up."
            )
        if kind.sharding.mesh.explicit_axes:
            is_tracer = isinstance(arrays[i], jax.core.Tracer)
            changed[i] = jax.sharding.reshard(other, kind.sharding if is_tracer else jnp.asarray(arrays[i]).sharding)
    return changed


def _example_arrays(args: Sequence[PyTree], example_args: Sequence[int] | int | None) -> frozenset[int]:
    """Turn indices of arguments into the indices of the arrays in them."""
    if example_args is None:
        return frozenset()
    chosen = [operator.index(i) for i in np.atleast_1d(example_args)]
    if not chosen or not all(-len(args) <= i < len(args) for i in chosen):
        raise ValueError(f"example_args must be indices among the {len(args)} arguments, not {example_args}")
    owned = [(i, array) for i, arg in enumerate(args) for array in split(arg)[0]]
    indices = {i % len(args) for i in chosen}
    shapes = {number: array.shape for number, (i, array) in enumerate(owned) if i in indices}
    counts = {shape[:1] for shape in shapes.values()}
    if len(counts) != 1 or counts & {(), (0,)} or not indices <= {i for i, _ in owned}:
        raise ValueError(
            f"the arguments {sorted(indices)} must hold arrays with one leading example axis, but their "
            f"shapes are {list(shapes.values())}"
        )
    return frozenset(shapes)
