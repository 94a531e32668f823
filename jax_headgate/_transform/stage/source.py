"""`trace`: any function, with all its examples at hand, as a source of chains for the engine."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._ablations import Ablation, choose_ablation
from ..._ablations.given import GivenArrays, filled_with_means, given_settings, varies_by_token
from ..._chains.stages import Chain, ChainRequest, Source
from ..._parts import EDGES, Layer, Layout, PartsArgument, part_of
from ..._support.digest import digest
from ..._support.pytrees import Array, PyTree, is_traced, node, static
from ..find.unclear import unclear
from ..gate.selecting import selected
from . import references
from .bound import BoundFunction
from .digests import FunctionDigests, by_kind, record_of_positions
from .labels import TokenTexts, checked_indices, on_axis
from .method import Method
from .patterns import FunctionPatterns
from .staged import StagedFunction
from .suffixes import first_changed_position
from .tokens import PositionAxis, Templates, real_tokens, template_labels
from .writer import ChainWriter


class AnyFunction:
    """The members of `Source` that are the same for every function, however its examples are given."""

    method: Method

    @property
    def _traces(self) -> Sequence[StagedFunction]:
        """The function, as it was traced for each shape of its arguments."""
        raise NotImplementedError

    @property
    def _axis(self) -> PositionAxis | None:
        raise NotImplementedError

    def each_bound(self) -> list[BoundFunction]:
        """Bind the function to each batch of its examples, without reading any yet."""
        raise NotImplementedError

    @cached_property
    def layout(self) -> Layout:
        return self.method.layout(self._traces[0])

    @property
    def settings(self) -> Mapping[str, object]:
        return self.method.settings(self._traces[0])

    @property
    def positions(self) -> tuple[int, ...]:
        if self._axis is None:
            raise ValueError(
                "this experiment's mask is traced, so its positions are not known: to gate by position, make the "
                "experiment outside the transform, or give it a NumPy mask"
            )
        return self._axis.labels

    @property
    def n_prompt_positions(self) -> int:
        return len(self.positions)

    def check_positions(self) -> None:
        for staged in self._traces:
            for place, view in zip(staged.traced.places, staged.views(staged.first_size)):
                if place.repeats or not view.clear:
                    raise unclear(place, "gate by position")

    def named_positions(self) -> Mapping[str, np.ndarray]:
        by_batch = [on_axis(each.staged, each.masks, each.named, self._axis) for each in self.each_bound()]
        return {name: np.concatenate([each[name] for each in by_batch]) for name in by_batch[0]}

    def with_edges(self, devices: object = None) -> Source:
        """Return the same function, examples and ablation, with gates on the edges."""
        if self._traces[0].traced.edges is None:
            raise ValueError('with `batches=`, the edges must be asked for at the start: add `parts="edge"`')
        return cast(Source, self)

    @property
    def causal(self) -> bool:
        return False

    def example_digests(self) -> Mapping[str, Sequence[str]]:
        return self._example_digests

    @cached_property
    def _example_digests(self) -> Mapping[str, Sequence[str]]:
        patches = self.method.ablation.runs_counterfactual
        return by_kind(each for bound in self.each_bound() for each in FunctionDigests(bound).of_examples(patches))

    def provenance(self) -> Mapping[str, object]:
        return self._provenance

    @cached_property
    def _provenance(self) -> Mapping[str, object]:
        return FunctionDigests(self.each_bound()[0]).of_function()

    def position_record(self) -> Mapping[str, object]:
        return record_of_positions([real_tokens(bound.staged, bound.masks) for bound in self.each_bound()])

    def position_tokens(self) -> list[str] | None:
        return None

    def task(self) -> Mapping[str, object]:
        return {}

    def warnings(self, baseline: np.ndarray) -> list[str]:
        return []

    def _may_skip_tokens(self, request: ChainRequest) -> bool:
        return request.may_speculate and self.method.ablation.changes_only_differences


@dataclass(frozen=True)
class _FirstAxis:
    """The position axis of the masks that an experiment was made with, for use while they are traced.

    Instances all compare equal, so that experiments with different masks have one pytree structure.
    """

    axis: PositionAxis | None = field(compare=False)


@node
class FunctionSource(AnyFunction):
    """The `Source` of a function. Two of them have the same pytree structure if they differ only in their arrays."""

    bound: BoundFunction
    means: Sequence[Array]
    method: Method = static()
    first_axis: _FirstAxis = static()
    texts: TokenTexts = static()

    @property
    def _traces(self) -> Sequence[StagedFunction]:
        return [self.bound.staged]

    @cached_property
    def _axis(self) -> PositionAxis | None:
        return _axis_of(self.bound) or self.first_axis.axis

    @cached_property
    def examples(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.bound.staged.n_examples)))

    def each_bound(self) -> list[BoundFunction]:
        return [self.bound]

    def chains(self, request: ChainRequest) -> Sequence[Chain]:
        if request.by_position:
            self.check_positions()
        bound = self.bound.inside_shard_map(request.gate_axes)
        writer = ChainWriter(bound, self.method, self.means, self._axis)
        wanted = np.array(request.examples, int) if bound.staged.split_arrays else np.arange(bound.staged.n_examples)
        size = writer.batch_size(request, max(1, len(wanted)))
        start = self._first_changed(size) if self._may_skip_tokens(request) else 0
        return [writer.chain(wanted[at : at + size], size, request, start) for at in range(0, len(wanted), size)]

    def position_tokens(self) -> list[str] | None:
        # With `restore`, the run is that of the counterfactual, whose tokens have no labels.
        if self.texts.rows is None or self._axis is None or self.method.restore:
            return None
        indices = self._axis.indices(real_tokens(self.bound.staged, self.bound.masks)[0])[0]
        by_index = dict(zip(indices.tolist(), self.texts.rows[0]))
        return [by_index.get(index, "") for index in range(self._axis.length)]

    def with_edges(self, devices: object = None) -> "FunctionSource":
        if self.bound.staged.traced.edges is not None:
            return self
        if self.method.reference_settings:
            raise ValueError('edges need a given reference for every sender: make the experiment with `parts="edge"`')
        self.method.check_selection(EDGES)
        bound = self.bound.with_parts(EDGES)
        self.method.ablation.check_layout(bound.staged.traced.layout)
        means: Sequence[Array] = ()
        if self.method.ablation.by_template:
            means = references.means_over([bound.on_counterfactual()], int(np.max(bound.templates)) + 1)  # type: ignore[arg-type]
        elif self.method.ablation.takes_means:
            means = references.means_over([bound], None)
        return replace(self, bound=bound, means=tuple(means))

    def patterns(self) -> FunctionPatterns:
        """Prepare to read the attention on the arguments, which are what `tokens=` labels, also with `restore`."""
        return FunctionPatterns.of(self.bound.on_counterfactual() if self.method.restore else self.bound)

    def identity(self) -> bytes:
        method, bound = self.method, self.bound
        arrays = *bound.counterfactual, [mask is None for mask in bound.masks], *jax.tree.leaves(self)
        return digest(bound.staged.as_text(), *method.ablation.identity(), method.tie, method.dtype, *arrays)

    def _first_changed(self, size: int) -> int:
        """Return the first position that patching can change. Finding it takes two passes, so it is kept."""
        if "first_changed" not in vars(self):
            vars(self)["first_changed"] = first_changed_position([self.bound], size)
        return vars(self)["first_changed"]


def _axis_of(bound: BoundFunction) -> PositionAxis | None:
    return None if is_traced(bound.masks) else PositionAxis.of([real_tokens(bound.staged, bound.masks)])


def trace(
    fn: Callable[..., PyTree],
    args: Sequence[PyTree],
    *,
    ablation: str | Ablation | None = None,
    counterfactual: Sequence[PyTree] | None = None,
    restore: bool = False,
    reference: GivenArrays | None = None,
    mask: PyTree = None,
    templates: Sequence[Hashable] | None = None,
    example_args: Sequence[int] | int | None = None,
    tie: bool = False,
    dtype: str = "float32",
    parts: PartsArgument | None = None,
    positions: Mapping[str, ArrayLike] | None = None,
    tokens: Sequence[Sequence[object]] | None = None,
) -> FunctionSource:
    """Cut `fn(*args)`, which returns one number for each example, into stages. The keywords are `Experiment`'s."""
    chosen = choose_ablation(ablation, restore, reference is not None)
    method = Method(chosen, restore, tie, dtype, masked=mask is not None)
    method.check_arguments(counterfactual, templates)
    fn, selection = selected(fn, parts)
    method.check_selection(selection)
    bound = BoundFunction.of(fn, args, counterfactual, restore, mask, example_args, selection)
    bound = replace(bound, named=checked_indices(bound.staged, positions))
    texts = TokenTexts.checked(bound.staged, tokens)
    staged, layout = bound.staged, bound.staged.traced.layout

    def check_parts(layers: Sequence[Layer]) -> None:
        method.ablation.check_parts(map(part_of, layers))

    means: Sequence[Array] = ()
    if reference is not None:
        tables = references.checked_tables(staged, reference, method.ablation, tie)
        check_parts([layer for layer, table in zip(layout.layers, tables) if table is None])
        means = filled_with_means(tables, lambda: references.means_over([bound], None))
        method = method.with_reference(given_settings(tables, layout))
        if varies_by_token(tables):
            # Each example then has references of its own, as if it were alone in its template.
            bound = replace(bound, templates=np.arange(staged.n_examples, dtype=np.float32))
    else:
        check_parts(layout.layers)
        method.ablation.check_layout(method.named_rows(staged))
        if templates is not None:
            numbered = Templates.of(template_labels(staged, templates), bound.masks)
            bound = replace(bound, templates=numbered.numbers)
            means = references.means_over([bound.on_counterfactual()], numbered.n_templates)
            if numbered.line_up is not True:
                means = [jnp.where(numbered.line_up, table, jnp.nan) for table in means]
        elif method.ablation.takes_means:
            means = references.means_over([bound], None)

    return FunctionSource(bound, tuple(means), method, _FirstAxis(_axis_of(bound)), texts)
