"""`trace_stream`: a function whose examples come in batches that need not fit in memory together.

The batches are read once to count their examples and to trace the function for each of their shapes. After that, each
batch is one chain, whose arrays are read only when it runs.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from ..._ablations import Ablation, choose_ablation
from ..._ablations.given import GivenArrays, filled_with_means, given_settings, varies_by_token
from ..._chains.programs import under_a_transform
from ..._chains.stages import Chain, ChainRequest, Deferred
from ..._parts import PartsArgument, Selection, part_of
from ..._support.digest import digest
from ..._support.pytrees import Array, PyTree, node, static
from ..gate.selecting import selected
from ..gate.tracing import split
from . import references
from .batches import Batch, Batches, BatchReader
from .bound import BoundFunction
from .labels import Indices, checked_indices
from .method import Method
from .source import AnyFunction
from .staged import StagedFunction
from .suffixes import first_changed_position
from .tokens import Masks, PositionAxis, Templates, layer_masks, real_tokens, template_labels
from .writer import ChainWriter

# The function is traced and compiled for each shape of batch, which would never end if every batch had its own.
_MOST_SHAPES = 64


@dataclass(frozen=True)
class _BatchNote:
    """What is kept of one batch."""

    shape: int
    """The index of the function's trace for its shape."""
    first_example: int
    masks: Masks
    named: Indices
    templates: Array | None = None


@dataclass(frozen=True, eq=False)
class _Stream:
    """The batches, the function's trace for each of their shapes, and a note for each batch."""

    reader: BatchReader
    traces: Sequence[StagedFunction]
    notes: Sequence[_BatchNote]


@node
class StreamSource(AnyFunction):
    """The `Source` of a function with `batches`. Its leaves are the other arguments, and none of the batches."""

    arrays: Sequence[Array]
    consts: Sequence[Sequence[Array]]
    """For each trace, the arrays that the function closes over."""
    means: Sequence[Array]
    method: Method = static()
    stream: _Stream = static()

    @property
    def _traces(self) -> Sequence[StagedFunction]:
        return self.stream.traces

    @cached_property
    def _axis(self) -> PositionAxis:
        return PositionAxis.of(real_tokens(self._traces[note.shape], note.masks) for note in self.stream.notes)

    @cached_property
    def examples(self) -> tuple[str, ...]:
        last = self.stream.notes[-1]
        return tuple(map(str, range(last.first_example + self._traces[last.shape].n_examples)))

    def chains(self, request: ChainRequest) -> Sequence[Chain]:
        if request.one_program or under_a_transform(self):
            raise ValueError(
                "an experiment with `batches=` cannot run inside a JAX program, which would hold every batch: use "
                "sweep, or make an Experiment of each batch inside your own loop"
            )
        if request.by_position:
            self.check_positions()
        notes = self.stream.notes
        wanted = np.searchsorted([note.first_example for note in notes], request.examples, side="right") - 1
        start = self._first_changed if self._may_skip_tokens(request) else 0
        chains = []
        for index in np.unique(wanted).tolist():
            bound = self.bound(index)
            writer = ChainWriter(bound, self.method, self.means, self._axis, notes[index].first_example)
            size = bound.staged.n_examples
            chains.append(writer.chain(np.arange(size), size, request, start))
        return chains

    def identity(self) -> bytes:
        method, stream = self.method, self.stream
        programs = [staged.as_text() for staged in stream.traces]
        tokens = [digest(*note.masks, note.templates) for note in stream.notes]
        question = *method.ablation.identity(), method.restore, method.tie, method.dtype
        return digest(programs, stream.reader.digests, tokens, *question, *jax.tree.leaves(self))

    def bound(self, index: int) -> BoundFunction:
        """Bind the function to one batch, without reading that batch yet."""
        note = self.stream.notes[index]
        staged = self._traces[note.shape]
        n_own = len(staged.types) - len(self.arrays)

        def deferred(first: int) -> list[Any]:
            return [Deferred(partial(self.stream.reader.array, index, first + number)) for number in range(n_own)]

        own, other = deferred(0), deferred(n_own)
        if self.method.restore:
            own, other = other, own
        counterfactual = dict(enumerate(other, len(self.arrays))) if self.method.ablation.needs_counterfactuals else {}
        arrays, consts = [*self.arrays, *own], self.consts[note.shape]
        return BoundFunction(staged, arrays, consts, counterfactual, note.masks, note.templates, note.named)

    def each_bound(self) -> list[BoundFunction]:
        return [self.bound(index) for index in range(len(self.stream.notes))]

    @cached_property
    def _first_changed(self) -> int:
        return first_changed_position(self.each_bound(), size=None)


def trace_stream(
    fn: Callable[..., PyTree],
    args: Sequence[PyTree],
    batches: Batches,
    *,
    ablation: str | Ablation | None = None,
    restore: bool = False,
    reference: GivenArrays | None = None,
    tie: bool = False,
    dtype: str = "float32",
    parts: PartsArgument | None = None,
) -> StreamSource:
    """Cut into stages a function that takes its last arguments from `batches`. The keywords are `Experiment`'s."""
    if under_a_transform(args):
        raise ValueError("`batches=` cannot be read inside a JAX transform: make an Experiment of each batch instead")
    method = Method(choose_ablation(ablation, restore, reference is not None), restore, tie, dtype)
    fn, selection = selected(fn, parts)
    method.check_selection(selection)
    survey = _Survey(fn, args, method, selection)
    reader = BatchReader(batches, fn, len(args))
    for index, batch in enumerate(reader.first_pass()):
        try:
            survey.add(batch)
        except ValueError as error:
            raise ValueError(f"in batch {index}, {error}") from error

    notes, n_templates = survey.with_templates() if method.ablation.by_template else (survey.notes, None)
    method = replace(method, masked=any(mask is not None for note in notes for mask in note.masks))
    source = StreamSource(survey.arrays, survey.consts, (), method, _Stream(reader, survey.traces, notes))
    layout = survey.traces[0].traced.layout

    def means() -> Sequence[Array]:
        return references.means_over([bound.on_counterfactual() for bound in source.each_bound()], n_templates)

    if reference is None:
        method.ablation.check_parts(map(part_of, layout.layers))
        method.ablation.check_layout(method.named_rows(survey.traces[0]))
        return replace(source, means=tuple(means())) if method.ablation.takes_means else source
    tables = references.checked_tables(survey.traces[0], reference, method.ablation, tie)
    if varies_by_token(tables):
        raise ValueError("with `batches=`, each array in `reference=` must be (heads, dim), the same for every token")
    method.ablation.check_parts(part_of(layer) for layer, table in zip(layout.layers, tables) if table is None)
    method = method.with_reference(given_settings(tables, layout))
    return replace(source, means=filled_with_means(tables, means), method=method)


class _Survey:
    """What the first pass over the batches finds."""

    def __init__(
        self, fn: Callable[..., PyTree], args: Sequence[PyTree], method: Method, selection: Selection | None
    ) -> None:
        self._selection = selection
        arrays, skeleton = split(tuple(args))
        self.arrays: list[Array] = [jax.numpy.asarray(array) for array in arrays]
        self._fn, self._args, self._method = fn, skeleton.fill(self.arrays), method
        self.traces: list[StagedFunction] = []
        self.consts: list[Sequence[Array]] = []
        self.notes: list[_BatchNote] = []
        self._labels: list[Hashable] = []
        self._n_examples = 0

    def add(self, batch: Batch) -> None:
        """Check the next batch, trace the function if its shape is new, and keep a note of it."""
        self._method.check_arguments(batch.counterfactual, batch.templates)
        shape = self._shape_of(batch)
        staged = self.traces[shape]
        named = checked_indices(staged, batch.positions)
        if self.notes and list(named) != list(self.notes[0].named):
            raise ValueError(f"the positions must have the names of the first batch's, {list(self.notes[0].named)}")
        self.notes.append(_BatchNote(shape, self._n_examples, layer_masks(staged, batch.mask), named))
        self._n_examples += staged.n_examples
        if batch.templates is not None:
            self._labels += template_labels(staged, batch.templates)

    def with_templates(self) -> tuple[list[_BatchNote], int]:
        """Number the templates over the whole stream. Return the notes with those numbers, and how many there are."""
        by_batch = [real_tokens(self.traces[note.shape], note.masks) for note in self.notes]
        if len({tuple(mask.shape[1] for mask in masks) for masks in by_batch}) > 1:
            raise ValueError("template ablation needs every batch padded to one length, so that positions line up")
        sizes = [self.traces[note.shape].n_examples for note in self.notes]
        masks = [
            np.concatenate([np.broadcast_to(mask, (size, mask.shape[1])) for mask, size in zip(of_layer, sizes)])
            for of_layer in zip(*by_batch)
        ]
        templates = Templates.of(self._labels, masks)
        by_note = np.split(np.asarray(templates.numbers), np.cumsum(sizes)[:-1])
        return [replace(note, templates=numbers) for note, numbers in zip(self.notes, by_note)], templates.n_templates

    def _shape_of(self, batch: Batch) -> int:
        """Return the index of the trace for this batch, which is made if no earlier batch was like it."""
        counterfactual = batch.counterfactual
        if counterfactual is not None and (
            not isinstance(counterfactual, tuple | list) or len(counterfactual) != len(batch.args)
        ):
            raise ValueError(f"the counterfactual must be a tuple of {len(batch.args)} arguments, like the batch's")
        calls = [(*self._args, *each) for each in (batch.args, counterfactual) if each is not None]
        for index, staged in enumerate(self.traces):
            if all(map(staged.takes, calls)):
                return index
        if len(self.traces) == _MOST_SHAPES:
            raise ValueError(
                f"the batches have more than {_MOST_SHAPES} different shapes or values that are not arrays: pad them "
                "to a few lengths, and leave out any text"
            )

        other = None
        if counterfactual is not None:
            # As copies, all of the batch's arrays count as changed, even those that this one batch shares.
            arrays, skeleton = split(tuple(counterfactual))
            other = (*self._args, *skeleton.fill([array.copy() for array in arrays]))
        bound = BoundFunction.of(
            self._fn, calls[0], other, self._method.restore, mask=None, example_args=None, selection=self._selection
        )
        if self.traces and bound.staged.traced.layout != self.traces[0].traced.layout:
            raise ValueError("the function has other heads than it has for the first batch")
        if not self.traces:
            self.arrays = list(bound.arrays[: len(self.arrays)])  # Binding may have copied them to a mesh.
        self.traces.append(bound.staged)
        self.consts.append(self._shared(bound))
        return len(self.traces) - 1

    def _shared(self, bound: BoundFunction) -> Sequence[Array]:
        """Return the constants of the latest trace, with no second copy of weights that the first closes over too."""
        if not self.consts:
            return bound.consts
        return bound.staged.consts_like(self.traces[0], self.consts[0])
