"""Run a function a few times to check what its jaxpr cannot show: which tokens belong to which example.

Suppose that head outputs have two token axes, and both are as long as the batch. We switch the heads off at the even
indices of one axis, and then at the odd ones. If each time only the results with those indices change, that axis counts
the examples.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np

from ..._support.pytrees import Array
from ..find.views import HeadView
from ..versions import type_of
from .cut import SiteGap
from .staged import StagedFunction

# The other examples may change by this share of the change in those that are switched off, since a GPU may add in
# another order each time. A change that is infinite or NaN counts as the second number.
_NOISE, _LARGEST_CHANGE = 1e-4, 1e30


def example_axes(staged: StagedFunction, arrays: Sequence[Array], consts: Sequence[Array]) -> list[int | None]:
    """Find the example axis of each place: the axis along which switching heads off changes only the matching results.

    A batch axis of the right length proves nothing: the function may reorder its results, mix its examples, or return a
    number for each position of one sequence. A place gets `None` if the runs do not single out an axis.
    """
    size, places = staged.first_size, staged.traced.places
    axes: list[int | None] = [None] * len(places)
    if size == 1:
        return axes
    sized = staged.sized(size)
    given = staged.given(sized, arrays, consts, np.arange(size))

    def results(members: Collection[int], axis: int, off: np.ndarray) -> np.ndarray:
        """Run the function with the heads of the places `members` switched off along `axis`, where `off` is true."""

        def gates(gap: SiteGap) -> np.ndarray:
            return _token_gates(sized.views[gap.place], axis if gap.place in members else None, off)

        return np.asarray(staged.run(sized, given, gates)[sized.cut.output])

    index = np.arange(size)
    baseline = results(members=(), axis=0, off=np.zeros(size, bool))
    subsets = [index % 2 == 0, index % 2 == 1]
    if size > 2:
        subsets.append(np.random.default_rng(0).permutation(size) < size // 2)
        subsets.append(index < size // 2)

    def separates(members: Collection[int], axis: int) -> bool:
        """Say whether switching off each subset along `axis` leaves the results of the other examples alone."""
        for off in subsets:
            after = results(members, axis, off)
            same = (after == baseline) | (np.isnan(after) & np.isnan(baseline))
            with np.errstate(invalid="ignore"):
                change = np.where(same, 0, np.nan_to_num(np.abs(after - baseline), nan=np.inf, posinf=np.inf))
            if change[~off].max() > _NOISE * min(change[off].max(), _LARGEST_CHANGE):
                return False
        return True

    # Places with equal views are tried together, so the number of runs does not grow with the number of layers.
    alike = defaultdict(set)
    for number, view in enumerate(sized.views):
        alike[view].add(number)
    for view, members in alike.items():
        candidates = [axis for axis in (*view.groups[0], *view.groups[1]) if view.sizes[axis] == size]
        if view.clear and candidates[:1] == list(view.groups[0]):
            # The jaxpr already points to the first candidate, so the first one that passes is enough.
            passed = [next((axis for axis in candidates if separates(members, axis)), None)]
        else:
            passed = [axis for axis in candidates if separates(members, axis)]
        for number in members:
            axes[number] = passed[0] if len(passed) == 1 else None
    return axes


def _token_gates(view: HeadView, axis: int | None, off: np.ndarray) -> np.ndarray:
    """Make gates of `(examples, positions, 1)` that are 0 where `off` is true along `axis`, or all 1 with no axis."""
    tokens = (*view.groups[0], *view.groups[1])
    gates = np.ones([view.sizes[each] for each in tokens], np.float32)
    if axis is not None:
        np.moveaxis(gates, tokens.index(axis), 0)[off] = 0
    return gates.reshape(*view.shape[:2], 1)


def check_examples_are_independent(staged: StagedFunction, arrays: Sequence[Array], consts: Sequence[Array]) -> None:
    """Refuse a function whose result for an example depends on its batch, as with batch statistics or dropout."""
    size = staged.first_size
    if size == 1:
        return
    sized = staged.sized(size)
    # The second batch drops the first example, moves the others up by one, and ends with the last of all examples.
    batches = np.arange(size), np.append(np.arange(1, size), staged.n_examples - 1)
    one, other = (
        np.asarray(staged.run(sized, staged.given(sized, arrays, consts, batch))[sized.cut.output]) for batch in batches
    )
    dtypes = [type_of(place.var).dtype for place in staged.traced.places]
    # Results may differ by rounding, and by far more if the model computes in 16 bits.
    coarse = any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in dtypes)
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    tolerance = 2e-2 if coarse else 1e-4
    close = np.isclose(one[1:], other[:-1], rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)
    if not close.all():
        i = int(np.argmin(close))
        raise ValueError(
            f"example {i + 1} gives {one[i + 1]:.6g} in one batch and {other[i]:.6g} in another, so "
            "the examples cannot be split. Switch off dropout and batch statistics, or leave out "
            "`example_args`."
        )
