"""Hash a function's examples, its weights and what it computes, so that a result can record them.

An example's digests come from its own rows of the arrays. They are therefore the same in a batch of any size, and
whether the arrays are whole or streamed. This reads the values of arrays, so it cannot run inside a JAX transform.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ..._chains.stages import Deferred
from ..._support.code import code_digest
from ..._support.digest import digest, sample_digest, short_digest
from ..._support.pytrees import Array
from ..._version import __version__
from ..find.signature import signature
from ..gate.dictionary import decoder_digests
from .bound import BoundFunction
from .example_arrays import example_axes_of_inputs
from .proof import ExampleAxis
from .tokens import Masks

# An array of at most this many integers is taken for part of a function's metric, as the ids of two answers are.
_MOST_INDICES = 64


class FunctionDigests:
    """The digests of one function with its arrays.

    Args:
        bound: the function, with all its examples or with one batch.
    """

    def __init__(self, bound: BoundFunction) -> None:
        self._bound, staged = bound, bound.staged
        self._jaxpr, consts = staged.plain_program
        self._consts = [bound.consts[const] if isinstance(const, int) else const for const in consts]
        self._axes = self._find_example_axes()

    def _find_example_axes(self) -> dict[int, ExampleAxis]:
        """Find the arrays that hold examples, by their indices among the arguments and then the constants."""
        staged, arrays = self._bound.staged, [*self._bound.arrays, *self._consts]
        if staged.split_arrays:
            return dict.fromkeys(sorted(staged.split_arrays), ExampleAxis(0))
        traced = example_axes_of_inputs(self._jaxpr, self._consts, staged.n_examples) or {}
        if found := {i: axis for i, axis in traced.items() if not self._counts_rows(i)}:
            return found
        # A batch of a stream is known to hold the examples, and may have only one.
        shapes = {i: staged.types[i].shape for i, array in enumerate(arrays) if isinstance(array, Deferred)}
        shapes = {i: shape for i, shape in shapes.items() if shape}
        if all(staged.n_examples in shape for shape in shapes.values()):
            return {i: ExampleAxis(shape.index(staged.n_examples)) for i, shape in shapes.items()}
        return {}

    def _counts_rows(self, number: int) -> bool:
        """Say whether an input is a constant such as `arange(n)`, which tells only where in its batch an example is."""
        if number < len(self._bound.arrays):
            return False
        const, count = self._consts[number - len(self._bound.arrays)], self._bound.staged.n_examples
        if const.size != count:
            return False
        values = _on_host(const).ravel()
        # For an index that is a NumPy array, JAX adds a mask of its negative entries.
        return not values.any() if values.dtype == bool else np.array_equal(values, np.arange(count))

    def of_examples(self, with_counterfactuals: bool) -> Iterator[dict[str, str]]:
        """Yield each example's digests, by their kind."""
        bound, count = self._bound, self._bound.staged.n_examples
        arrays = [*bound.arrays, *self._consts]
        if not self._axes:
            # An example is then known only as one result of exactly these arrays.
            everything = digest(*(digest(_on_host(array)) for array in arrays))
            for index in range(count):
                yield dict.fromkeys(("whole", "scored", "tokens", "input"), short_digest(everything, index))
            return

        own = [_by_example(_on_host(arrays[i]), axis, count) for i, axis in self._axes.items()]
        others = []
        if with_counterfactuals:
            changed: Mapping[int, Any] = bound.counterfactual
            others = [_by_example(_on_host(changed.get(i, arrays[i])), axis, count) for i, axis in self._axes.items()]
        real_by_length = _real_tokens(bound.masks, count)
        for index in range(count):
            rows = [_row(array, index) for array in own]
            scored = unpadded = short_digest(*rows)
            if real_by_length:
                unpadded = short_digest(*(_without_padding(row, real_by_length, index) for row in rows))
            whole = short_digest(scored, *(_row(array, index) for array in others))
            yield {"whole": whole, "scored": scored, "tokens": unpadded, "input": unpadded}

    def of_function(self) -> dict[str, object]:
        """Return the records of the `model` and of the `metric`, though one function is both."""
        staged = self._bound.staged
        weights, indices = list[object](), list[object]()
        for number, array in enumerate([*self._bound.arrays, *self._consts]):
            if number in self._axes or isinstance(array, Deferred) or self._counts_rows(number):
                continue
            if array.dtype == bool:
                continue  # A causal mask changes with the length of the examples, while the model stays the same.
            (indices if self._holds_indices(number, array) else weights).append(sample_digest(array))

        # Arguments that are not arrays are written into the program, just as the values in its code are.
        code = code_digest((staged.fn, *filter(np.isscalar, staged.arguments.leaves)))
        metric = signature(self._jaxpr) | {"code": code, "indices": short_digest(*indices)}
        # The program has been unrolled and cut, which another release or other views would do differently.
        metric["types"] = short_digest(metric["types"], __version__, staged.views(staged.first_size))
        found: dict[str, object] = {"model": {"weights": short_digest(*weights), "holds_examples": not self._axes}}
        if staged.selection is not None and staged.selection.features:
            found["dictionaries"] = decoder_digests(staged.selection, staged.traced.layout)
        return found | {"metric": metric}

    def _holds_indices(self, number: int, array: Array) -> bool:
        """Say whether an input that holds no examples is a few integers which choose what the function measures."""
        if array.size > _MOST_INDICES or not jax.dtypes.issubdtype(array.dtype, np.signedinteger):
            return False
        if number >= len(self._bound.arrays):
            return True
        if not self._axes:
            return False  # The argument may hold the tokens or labels of examples that were not found.
        # A training state carries its count of steps, which the function does not read.
        read = {atom for eqn in self._jaxpr.eqns for atom in eqn.invars if not isinstance(atom, Literal)}
        return self._jaxpr.invars[number] in read


def by_kind(examples: Iterator[Mapping[str, str]]) -> dict[str, list[str]]:
    """Turn each example's dict of digests into one dict that has a list of digests for each kind."""
    found: dict[str, list[str]] = {}
    for example in examples:
        for kind, value in example.items():
            found.setdefault(kind, []).append(value)
    return found


def _on_host(array: Array | Deferred) -> np.ndarray:
    """Return an array as a NumPy array. One that is mapped from a file stays there."""
    read = array.read() if isinstance(array, Deferred) else array
    return np.asarray(jax.random.key_data(read) if jax.dtypes.issubdtype(read.dtype, jax.dtypes.prng_key) else read)


def _by_example(array: np.ndarray, examples: ExampleAxis, count: int) -> np.ndarray:
    """Give an array a first axis with one entry for each example."""
    moved = np.moveaxis(array, examples.axis, 0)
    if len(moved) == count:
        return moved
    return np.moveaxis(moved.reshape(-1, count, examples.stride, *moved.shape[1:]), 1, 0)


def _row(array: np.ndarray, index: int) -> np.ndarray:
    """Read one example in the type that JAX would give it, since a stream's 64-bit arrays have not been converted."""
    return np.asarray(array[index], jax.dtypes.canonicalize_dtype(array.dtype))


def _real_tokens(masks: Masks, count: int) -> dict[int, np.ndarray]:
    """For each length of mask, mark the tokens of each example that are real in any layer of that length."""
    found: dict[int, np.ndarray] = {}
    for mask in masks:
        if mask is not None:
            length = mask.shape[1]
            found[length] = found.get(length, np.zeros((count, length), bool)) | (np.asarray(mask) != 0)
    return found


def _without_padding(row: np.ndarray, real_by_length: Mapping[int, np.ndarray], index: int) -> np.ndarray:
    return row[real_by_length[len(row)][index]] if row.ndim and len(row) in real_by_length else row


def record_of_positions(real_tokens: Sequence[Sequence[Array]]) -> dict[str, object]:
    """Say what a function's position axis is like, given each batch's mask of real tokens for each layer."""
    by_layer = zip(*([mask.sum(axis=1) for mask in masks] for masks in real_tokens))
    lengths = {frozenset(np.concatenate(counts).tolist()) for counts in by_layer}
    # Layers of different lengths begin together on the axis, unless the examples differ in length too.
    return {
        "layers_end_together": len(lengths) == 1 or any(len(each) > 1 for each in lengths),
        "padded": not all(mask.all() for masks in real_tokens for mask in masks),
    }
