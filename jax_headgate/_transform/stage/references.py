"""The references of a function's layers: their means, or the arrays that a user gives in their place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..._ablations import Ablation
from ..._ablations.averaging import Recording, Tally, average
from ..._ablations.given import GivenArrays, GivenTables, are_arrays, given_tables, varies_by_token
from ..._chains.stages import Key, Stage
from ..._support.pytrees import Array, is_traced
from ..find.unclear import unclear
from ..gate.tables import own_rows
from .bound import BoundFunction
from .cut import replicated
from .staged import StagedFunction, plain_calls

_TOKENS_PER_BATCH = 2048


def choose(*pairs: jax.Array) -> tuple[jax.Array]:
    """Return the heads of the branch that is taken. The arguments are each branch's heads and flag, in turn."""
    heads = pairs[0]
    for other, taken in zip(pairs[2::2], pairs[3::2]):
        heads = jnp.where(taken, other, heads)
    return (heads,)


def token_groups(templates: Array | None, picked: np.ndarray, shape: tuple[int, ...]) -> Array:
    """Return each token's index in a table of means, for heads of this `shape`. With no templates, it is 0."""
    if templates is None:
        return np.zeros(shape[:2], np.int32)
    numbers = (templates if is_traced(templates) else np.asarray(templates)).astype(np.int32)
    return numbers[picked, None] * shape[1] + np.arange(shape[1], dtype=np.int32)[None]


def checked_tables(staged: StagedFunction, arrays: GivenArrays, ablation: Ablation, tie: bool) -> GivenTables:
    """Check the arrays that a user gives in place of means. With `tie`, one may serve all layers that share weights."""
    if ablation.by_template or not are_arrays(arrays):
        raise ValueError("for a function, `reference=` is arrays of floats that stand in for a plain mean")
    layout, views = staged.traced.layout, staged.views(staged.first_size)
    tied_rows = own_rows(layout)
    if tie and isinstance(arrays, Mapping):
        shared = {layer.name: layout.layers[layer.shares].name for layer in layout.layers if layer.shares is not None}
        arrays = {name: arrays[first] for name, first in shared.items() if first in arrays} | dict(arrays)
    elif tie and len(arrays) == len(set(tied_rows)):  # type: ignore[arg-type]
        arrays = [arrays[row] for row in tied_rows]  # type: ignore[index]

    tables = given_tables(arrays, layout, [(staged.n_examples, views[place].shape[1]) for place in staged.layer_places])
    if varies_by_token(tables):
        for number, place in enumerate(staged.traced.places):
            if place.repeats or not views[number].clear or not staged.follows_examples(number):
                raise unclear(place, "use a reference that varies by token")
    return tables


def means_over(calls: Sequence[BoundFunction], n_templates: int | None) -> tuple[Array, ...]:
    """Average each layer over some calls of a function: over all real tokens, or by template and position."""
    staged, shapes = calls[0].staged, []
    for place in staged.layer_places:
        _, n_positions, n_heads, dim = staged.views(staged.first_size)[place].shape
        shapes.append((1 if n_templates is None else n_templates * n_positions, n_heads, dim))
    return average(_recordings(calls), shapes)


def _recordings(calls: Iterable[BoundFunction]) -> Iterator[Recording]:
    """Yield a pass over each batch of the examples, in which each layer's heads are tallied."""
    for bound in calls:
        staged = bound.staged
        for place in staged.traced.places:
            if place.repeats:
                raise unclear(place, "take one mean of its heads")
        size = staged.n_examples
        if staged.split_arrays:
            length = max(view.shape[1] for view in staged.views(staged.first_size))
            size = max(1, _TOKENS_PER_BATCH // length // staged.multiple) * staged.multiple
        for start in range(0, staged.n_examples, size):
            yield _recording(bound, np.arange(start, min(start + size, staged.n_examples)))


def _recording(bound: BoundFunction, picked: np.ndarray) -> Recording:
    sized = bound.staged.sized(len(picked))
    calls, tallies = plain_calls(sized), []
    for row, mask in enumerate(bound.masks):
        branches = sized.cut.gaps_of(row)
        reads = tuple(key for gap in branches for key in (gap.heads, gap.taken))
        heads: Key = ("to average", row)
        calls.append((Stage(_to_average, reads, (heads,)),))

        shape = sized.views[branches[0].place].shape
        weight: Array = np.ones(shape[:2], np.float32)
        # A template has a mean at every position, padding included.
        if mask is not None and bound.templates is None:
            weight = weight * (mask[picked] if len(mask) > 1 else mask)
        tallies.append(Tally(row, heads, token_groups(bound.templates, picked, shape), weight))
    return Recording(calls, bound.given(sized, picked), tallies)


def _to_average(*pairs: jax.Array) -> tuple[jax.Array]:
    return (replicated(choose(*pairs)[0]),)
