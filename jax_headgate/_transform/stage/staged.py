"""Trace a function and cut it into stages, once for each batch size that is asked for."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from ..._chains.calls import run, with_gates
from ..._chains.stages import Call, Deferred, Key, Site, Stage
from ..._parts import Selection
from ..._support.pytrees import Array, PyTree
from .. import versions
from ..find.fingerprint import fingerprint
from ..find.places import Place
from ..find.views import HeadView
from ..gate.parts import with_selection
from ..gate.tracing import Skeleton, TracedFunction, analyse, split
from .cut import Cut, SiteGap, cut, straighten, with_narrow_end

NOWHERE = np.zeros((1, 1), np.int32)
"""The `Site.position` of a site whose positions are not known: all its tokens count as position 0."""

_ANY_BATCH_SIZE = (
    "With `example_args`, it must work for any number of examples, and every array that has an example axis "
    "must be among those arguments, not closed over."
)


@dataclass(frozen=True)
class SizedStages:
    """The stages for one batch size."""

    cut: Cut
    views: tuple[HeadView, ...]
    consts: tuple[Any, ...]
    """For each of the cut's constants, its index in `StagedFunction.consts`, or the array if only this size has it."""


def plain_calls(sized: SizedStages, site: Callable[[SiteGap], Site] | None = None) -> list[Call]:
    """Make one call of each step. Nothing needs fusing, since all that lies between two sites is one stage already.

    `site` makes the site that fills a gap. By default, a site knows nothing of examples or positions.
    """
    make_site = site or _plain_site
    return [(step if isinstance(step, Stage) else make_site(step),) for step in sized.cut.steps]


def _plain_site(gap: SiteGap) -> Site:
    return Site(gap.row, gap.heads, gap.result, None, NOWHERE)


@dataclass(eq=False)
class StagedFunction:
    """A function that returns one number for each example, with its traces and stages at each batch size.

    It holds the types of the arrays in the function's arguments, and refers to those arrays by their indices. The
    first trace, at `first_size`, fixes the layout and the constants. Traces at other sizes must agree with it.
    """

    fn: Callable[..., PyTree]
    arguments: Skeleton
    types: tuple[jax.core.ShapedArray, ...]
    split_arrays: frozenset[int]
    """The indices of the arrays that have a leading example axis. If there are none, the examples run as one batch."""
    changed_arrays: frozenset[int]
    """The indices of the arrays that differ in the counterfactual."""
    selection: Selection | None = None
    """The parts that have gates. `None` stands for the heads and whatever is marked."""
    as_written: dict[int | None, TracedFunction] = field(default_factory=dict)
    """The traces by batch size, before any parts are selected. Other selections share them, and so their weights."""
    mesh: Any = field(default_factory=jax.sharding.get_abstract_mesh)

    def __post_init__(self) -> None:
        self.multiple = math.lcm(*(_shards(self.types[i]) for i in self.split_arrays))
        """Batch sizes are multiples of this, so that a sharded example axis still divides."""
        self._traces: dict[int, TracedFunction] = {}
        self._straight: dict[int, tuple[ClosedJaxpr, tuple[HeadView, ...]]] = {}
        self._sized: dict[tuple[int, bool], SizedStages] = {}
        if self.split_arrays:
            self.n_examples = self.types[min(self.split_arrays)].shape[0]
            # It takes two examples to show the example axis, since a view has no axes of size 1.
            self.first_size = min(self.n_examples, max(2, self.multiple))
            self.traced = self._trace(self.first_size)
        else:
            self.traced = self._trace(None)
            self.n_examples = self.first_size = self.traced.jaxpr.out_avals[0].shape[0]
        self._traces[self.first_size] = self.traced
        self.example_axes: tuple[int | None, ...] = (None,) * len(self.traced.places)
        """For each place, the axis of `HeadView.sizes` that is known to count examples."""
        self.has_been_run = False
        """Whether those axes were found by running the function, which is impossible inside a transform."""
        self.consts = self._straightened(self.first_size)[0].consts

    def __getstate__(self) -> dict[str, object]:
        """Leave out the jaxprs, which cannot be pickled. Unpickling traces the function again."""
        names = [each.name for each in fields(self)]
        return {name: getattr(self, name) for name in (*names, "example_axes", "has_been_run")} | {"as_written": {}}

    def __setstate__(self, state: dict[str, PyTree]) -> None:
        vars(self).update(state)
        self.__post_init__()
        self.settle(state["example_axes"], state["has_been_run"])

    def __eq__(self, other: object) -> bool:
        """Two traces are equal if they compute the same from their arrays, so that they can share a program."""
        if not isinstance(other, StagedFunction):
            return NotImplemented
        # Split examples are traced again for other batch sizes, at which two functions might no longer agree.
        is_traced_alike = not self.split_arrays or self.fn == other.fn
        return self is other or (is_traced_alike and self._structure == other._structure)

    def __hash__(self) -> int:
        return hash((self.n_examples, self.traced.layout))

    @cached_property
    def _structure(self) -> Hashable:
        """A key that is equal for two functions only if one compiled program serves both."""
        straight, views = self._straightened(self.first_size)
        jaxpr, _ = versions.opened(straight)
        with self._tracing():
            program = fingerprint([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
        layout = self.traced.layout
        rows = (
            layout,
            tuple(layer.shares for layer in layout.layers),
            tuple(place.repeats for place in self.traced.places),
        )
        examples = self.n_examples, self.split_arrays, self.changed_arrays, self.example_axes
        return self.name, self.selection, program, views, rows, examples

    @property
    def name(self) -> str:
        return getattr(self.fn, "__qualname__", type(self.fn).__qualname__)

    @property
    def scans_over_layers(self) -> bool:
        return any(place.rows.size > 1 for traced in self.as_written.values() for place in traced.places)

    @cached_property
    def layer_places(self) -> list[int]:
        """The index of each layer's place. Where the branches of a `cond` share a layer, it is the first."""
        found: dict[int, int] = {}
        for number, place in enumerate(self.traced.places):
            for row in place.rows.ravel().tolist():
                found.setdefault(row, number)
        return [found[row] for row in range(len(self.traced.layout))]

    def follows_examples(self, place: int) -> bool:
        """Say whether row `i` of a place's head outputs belongs to example `i`."""
        has_one_example = self.n_examples == 1 and self.views(1)[place].shape[0] == 1
        return has_one_example or self.example_axes[place] is not None

    def takes(self, args: tuple[PyTree, ...]) -> bool:
        """Say whether these arguments are like those that the function was traced for."""
        arrays, skeleton = split((args, {}))
        kinds = [(array.shape, jax.dtypes.canonicalize_dtype(array.dtype, True)) for array in arrays]
        return skeleton.matches(self.arguments) and kinds == [(kind.shape, kind.dtype) for kind in self.types]

    def for_types(self, types: tuple[jax.core.ShapedArray, ...]) -> "StagedFunction":
        """Return the function as traced for arrays of the same shapes, but on the present mesh and of these types."""
        mesh = jax.sharding.get_abstract_mesh()
        if (mesh, types) == (self.mesh, self.types):
            return self
        retraced = replace(self, types=types, as_written={}, mesh=mesh)
        retraced.settle(self.example_axes, self.has_been_run)
        return retraced

    def consts_like(self, other: "StagedFunction", values: Sequence[Array]) -> list[Array]:
        """Return this trace's constants. Those that another trace has too are taken from its `values`."""
        known = {versions.identity(const): value for const, value in zip(other.consts, values)}
        keys = map(versions.identity, self.consts)
        return [known[key] if key in known else jnp.asarray(const) for key, const in zip(keys, self.consts)]

    def settle(self, example_axes: Sequence[int | None], has_been_run: bool) -> None:
        """Adopt the example axes that the trial runs have shown, and forget stages that were cut with other views."""
        before = self.views(self.first_size)
        self.example_axes, self.has_been_run = tuple(example_axes), has_been_run
        if self.views(self.first_size) != before:
            self._straight.clear()
            self._sized.clear()

    def views(self, size: int) -> tuple[HeadView, ...]:
        """Return the view of each place at this batch size, with its example axis where that is known."""
        if size not in self._traces:
            traced = self._trace(size)
            if traced.layout != self.traced.layout or len(traced.places) != len(self.traced.places):
                raise ValueError(f"the function has other heads for {size} examples; leave out `example_args`")
            self._traces[size] = traced
        views = []
        for place, first, axis in zip(self._traces[size].places, self.traced.places, self.example_axes):
            view = place.view
            if axis is not None:
                expected = list(first.view.sizes)
                if size > 1:
                    expected[axis] = size
                else:
                    del expected[axis]  # A view has no axes of size 1.
                if view.sizes != tuple(expected):
                    raise ValueError(
                        f"the attention at {place.source} changes its layout with the number of examples; "
                        "leave out `example_args`"
                    )
                view = view.with_examples(axis if size > 1 else None)
            views.append(view)
        return tuple(views)

    def sized(self, size: int, lean: bool = True) -> SizedStages:
        """Return the stages for batches of `size` examples. `lean` saves memory at some cost in time: see `cut`."""
        if (size, lean) not in self._sized:
            straight, views = self._straightened(size)
            with self._tracing():
                pieces = cut(straight, self.split_arrays | self.changed_arrays, lean)
            self._sized[size, lean] = SizedStages(pieces, views, self._matched(pieces.consts))
        return self._sized[size, lean]

    def batches(self, size: int) -> list[np.ndarray]:
        """Cut the examples into batches of `size`. The last is filled up with repeats of its last example."""
        starts = range(0, self.n_examples, size)
        return [np.minimum(np.arange(start, start + size), self.n_examples - 1) for start in starts]

    def given(
        self, sized: SizedStages, arrays: Sequence[Array], consts: Sequence[Array], picked: np.ndarray
    ) -> dict[Key, PyTree]:
        """Return, by key, the arrays and constants that a pass over the examples `picked` starts from."""
        values = [self.pick(i, array, picked) for i, array in enumerate(arrays)]
        values += [consts[const] if isinstance(const, int) else const for const in sized.consts]
        return dict(enumerate(values))

    def pick(self, number: int, array: Any, picked: np.ndarray) -> Any:
        """Take the examples `picked` from the array with index `number`, if it has an example axis."""
        if number in self.split_arrays and isinstance(array, np.memmap):
            return Deferred(lambda: np.array(array[picked]))
        if number not in self.split_arrays or np.array_equal(picked, np.arange(self.n_examples)):
            return array
        sharding = jax.typeof(array).sharding
        if not sharding.mesh.explicit_axes:
            return array[picked]
        # Under explicit sharding, a gather must be told how to shard its result. Only a tracer has no devices.
        if not isinstance(array, jax.core.Tracer):
            sharding = array.sharding
        return array.at[picked].get(out_sharding=sharding)

    def run(
        self,
        sized: SizedStages,
        given: Mapping[Key, PyTree],
        gates: Callable[[SiteGap], np.ndarray | None] = lambda _: None,
    ) -> dict[Key, PyTree]:
        """Run one pass without the engine, and return its output and every place's head outputs by key.

        `gates(gap)` returns that site's gates as `(examples, positions, 1)`, or `None` to leave it ungated.
        """
        gaps: dict[Key, SiteGap] = {gap.result: gap for gap in sized.cut.gaps}
        calls = plain_calls(sized)
        sites = [step for (step,) in calls if isinstance(step, Site)]
        keep = {sized.cut.output, *(key for gap in gaps.values() for key in (gap.heads, gap.taken))}
        return run(calls, with_gates(given, sites, lambda site: gates(gaps[site.result])), keep)

    def as_text(self) -> str:
        """Describe all that the function computes: its lowered program, with `consts` as arguments, and its places."""
        jaxpr, consts = versions.opened(self.traced.jaxpr)
        with self._tracing():
            lowered = jax.jit(partial(jax.core.eval_jaxpr, jaxpr)).lower(consts, *self.traced.jaxpr.in_avals)
        places = [(place.path, place.rows.tolist()) for place in self.traced.places]
        return f"{lowered.as_text()} {places} {self.views(self.first_size)} {self.selection}"

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        # By default GPUs and TPUs multiply float32 in lower precision, which drowns small effects.
        with jax.default_matmul_precision("highest"), jax.sharding.use_abstract_mesh(self.mesh):
            yield

    def unrolled(self, size: int) -> ClosedJaxpr:
        """Return the function on `size` examples as one straight jaxpr, with a cut for each site."""
        views = self.views(size)
        with self._tracing():
            return straighten(self._traces[size], views)

    @cached_property
    def plain_program(self) -> tuple[Any, tuple[Any, ...]]:
        """The first trace as one straight jaxpr, and its constants in the form of `SizedStages.consts`."""
        jaxpr, consts = versions.opened(self.unrolled(self.first_size))
        return jaxpr, self._matched(consts)

    def _straightened(self, size: int) -> tuple[ClosedJaxpr, tuple[HeadView, ...]]:
        if size not in self._straight:
            unrolled = self.unrolled(size)
            with self._tracing():
                self._straight[size] = with_narrow_end(unrolled), self.views(size)
        return self._straight[size]

    def _trace(self, size: int | None) -> TracedFunction:
        """Trace the function for `size` examples, or for its arguments as they are if none of them is split."""
        shapes = [
            jax.ShapeDtypeStruct(
                (size, *kind.shape[1:]) if i in self.split_arrays else kind.shape,
                kind.dtype,
                sharding=kind.sharding if kind.sharding.mesh.explicit_axes or kind.sharding.mesh.manual_axes else None,
                weak_type=kind.weak_type,
                manual_axis_type=kind.manual_axis_type if kind.sharding.mesh.manual_axes else None,
            )
            for i, kind in enumerate(self.types)
        ]
        try:
            with self._tracing():
                if size not in self.as_written:
                    self.as_written[size] = analyse(self.fn, shapes, self.arguments)
        except (TypeError, ValueError, IndexError) as error:
            if size is not None and size != self.n_examples:
                error.add_note(
                    f"The function was traced for {size} of the {self.n_examples} examples. {_ANY_BATCH_SIZE}"
                )
            raise
        _check_metric(self.as_written[size], size)
        traced = self.as_written[size]
        if traced.jaxpr.out_avals[0].shape == (1,):
            traced = replace(traced, places=tuple(map(_of_one_example, traced.places)))
        with self._tracing():
            return with_selection(traced, self.selection, for_a_chain=True)

    def _matched(self, consts: Sequence[Array]) -> tuple[Any, ...]:
        """Match the constants of one batch size with those of the first, to make `SizedStages.consts`.

        All sizes then share the weights that the function closes over. Masks and the like may belong to one size.
        """
        known = {versions.identity(const): i for i, const in enumerate(self.consts)}
        matched = []
        for i, const in enumerate(consts):
            if versions.identity(const) in known:
                matched.append(known[versions.identity(const)])
            elif len(consts) == len(self.consts):
                # Two traces with equally many constants are taken to have them in the same order.
                matched.append(self._twin(const, among=[i]))
            else:
                matched.append(self._twin(const, among=range(len(self.consts))))
        return tuple(matched)

    def _twin(self, const: Any, among: Sequence[int]) -> Any:
        """Return the index, out of `among`, of a first constant that equals `const`.

        If none has its type, return `const` itself. If some do and none is equal, the array must have been changed.
        """
        alike = [i for i in among if jax.typeof(self.consts[i]) == jax.typeof(const)]
        inexact = jnp.issubdtype(const.dtype, jnp.inexact)
        with jax.ensure_compile_time_eval():
            twin = next((i for i in alike if jnp.array_equal(self.consts[i], const, equal_nan=inexact)), None)
        if alike and twin is None:
            raise ValueError(
                f"an array of shape {const.shape} that the function closes over has changed since the "
                "experiment was made. Make a new experiment, or pass the array as an argument."
            )
        return const if twin is None else twin


def _of_one_example(place: Place) -> Place:
    """Read a place's lone axis of tokens as the positions of one example, even if it merges an image's rows."""
    if place.repeats or place.view.groups[0]:
        return place
    return replace(place, view=place.view.with_examples(None))


def _shards(kind: jax.core.ShapedArray) -> int:
    """Count the parts into which an array of this type is sharded along its first axis."""
    spec = kind.sharding.spec
    if not len(spec) or spec[0] is None:
        return 1
    mesh_axes: Collection[str] = [spec[0]] if isinstance(spec[0], str) else spec[0]
    return math.prod(kind.sharding.mesh.shape[name] for name in mesh_axes)


def _check_metric(traced: TracedFunction, size: int | None) -> None:
    """Refuse a function unless it returns one real number for each example, precise enough to show small effects."""
    results, tree = traced.jaxpr.out_avals, traced.results.tree
    if len(results) != 1 or not jax.tree_util.treedef_is_leaf(tree):
        raise ValueError(f"the function must return one array, of a number for each example, not {tree}")
    shape, dtype = results[0].shape, results[0].dtype
    if len(shape) != 1 or not shape[0]:
        raise ValueError(
            f"the function must return one number for each example, with shape (examples,), not {shape}. "
            "Reduce over everything else, and leave the mean over examples to the analysis."
        )
    if size is not None and shape[0] != size:
        raise ValueError(f"the function returned {shape[0]} numbers for {size} examples. {_ANY_BATCH_SIZE}")
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise ValueError(f"the function must return real numbers, not {dtype}")
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise ValueError(
            f"the function returns {dtype}, which is too coarse to tell small effects apart. Compute the "
            "metric in float32: cast the last hidden state or the logits, not the final number."
        )
