"""Read the values of a function's parts. The function is traced again for any that the experiment does not gate."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from ..._ablations.passes import at_sites, with_computed_references, with_means
from ..._chains.stages import Call, ChainRequest, Key, Site, Stage
from ..._chains.taps import Projection, Tap, TappedPass, projected
from ..._parts import Layer, Layout, Selection, part_of
from ..._support.pytrees import Array
from ..find.unclear import unclear
from . import references
from .bound import BoundFunction
from .cut import SiteGap, replicated
from .projections import projection_matrices
from .source import AnyFunction, FunctionSource
from .staged import StagedFunction, plain_calls
from .stream import StreamSource
from .tokens import PositionAxis, known_masks, masks_like, real_tokens
from .writer import ChainWriter


class FunctionReader:
    """The `Reader` of a function. That protocol documents these methods."""

    def __init__(self, source: AnyFunction, selection: Selection) -> None:
        self._source, self._bounds = source, source.each_bound()
        self._own = self._bounds[0].staged
        traced = self._own.traced
        if traced.edges is not None or not set(selection.parts) <= set(map(part_of, traced.layout.layers)):
            self._bounds = _with_parts(self._bounds, selection.with_features_of(self._own.selection))

    @property
    def layout(self) -> Layout:
        return self._bounds[0].staged.traced.layout

    def passes(self, wanted: Collection[str], gated: Collection[str], request: ChainRequest) -> Iterator[TappedPass]:
        source, first_example = cast(FunctionSource | StreamSource, self._source), 0
        axis = PositionAxis(len(source.positions), from_end=source.positions[0] < 0)
        for bound, own in zip(self._bounds, source.each_bound()):
            _check_masks_are_known(bound, own, wanted)
            _check_tokens_are_known(bound, wanted, axis)
            writer = _TapWriter(bound, source.method, source.means, axis, first_example, own=self._own)
            examples = np.arange(bound.staged.n_examples)
            size = writer.batch_size(request, len(examples))
            for start in range(0, len(examples), size):
                yield writer.tapped_pass(examples[start : start + size], size, request, wanted, gated)
            first_example += len(examples)

    def projections(self, rows: Sequence[Layer]) -> Mapping[str, tuple[Projection, int]]:
        matrices = projection_matrices(self._bounds[0], rows) if rows else {}
        return {name: (partial(projected, matrix), matrix.shape[-1]) for name, matrix in matrices.items()}


def _with_parts(bounds: Sequence[BoundFunction], selection: Selection) -> list[BoundFunction]:
    """Trace the function with other parts, once for each shape of its batches."""
    traced: dict[int, BoundFunction] = {}
    result = []
    for bound in bounds:
        if id(bound.staged) not in traced:
            traced[id(bound.staged)] = bound.read().with_parts(selection)
        like = traced[id(bound.staged)]
        masks = masks_like(like.staged, bound.staged, bound.masks)
        result.append(replace(bound, staged=like.staged, consts=like.consts, masks=masks))
    return result


def _check_masks_are_known(bound: BoundFunction, own: BoundFunction, wanted: Collection[str]) -> None:
    """Refuse a row whose padding does not follow from the masks of `own`, which has the experiment's own parts."""
    known = known_masks(bound.staged, own.staged, own.masks)
    for layer in bound.staged.traced.layout.layers:
        if layer.name in wanted and layer.name not in known:
            raise ValueError(
                f"{layer.name} is of cross-attention, so the masks do not say which of its tokens are real: make the "
                f'experiment with "{layer.part}" among its `parts=`, and a list with a mask for each row of the layout'
            )


def _check_tokens_are_known(bound: BoundFunction, wanted: Collection[str], axis: PositionAxis) -> None:
    """Refuse a row in which it is not known which example and position each token has."""
    staged = bound.staged
    views, real = staged.views(staged.first_size), real_tokens(staged, bound.masks)
    for layer, number, mask in zip(staged.traced.layout.layers, staged.layer_places, real):
        if layer.name not in wanted:
            continue
        place = staged.traced.places[number]
        if place.repeats or not views[number].clear:
            raise unclear(place, f"record {layer.name}")
        if not staged.follows_examples(number):
            raise ValueError(
                f"cannot record {layer.name} by example, since its batch axis is not the example axis: use record_heads"
            )
        if mask.sum(axis=1).max() > axis.length:
            raise ValueError(
                f"{layer.name} runs over more tokens than the experiment has positions: make the experiment with "
                f'"{layer.part}" among its `parts=`'
            )


@dataclass(frozen=True, kw_only=True)
class _TapWriter(ChainWriter):
    """A writer of passes that skip no token, and that keep the values of some rows."""

    own: StagedFunction
    """The function with the experiment's own parts. Means and steering vectors belong to its rows."""

    def tapped_pass(
        self, examples: np.ndarray, size: int, request: ChainRequest, wanted: Collection[str], gated: Collection[str]
    ) -> TappedPass:
        """Write the pass over some of the call's examples, filled up to `size` with repeats."""
        bound, ablation, layout = self.bound, self.method.ablation, self.bound.staged.traced.layout
        picked = np.pad(examples, (0, size - len(examples)), mode="edge")
        sized = self._sized(size, request)
        given, sites = bound.given(sized, picked), self._sites(sized, picked, request)
        calls = plain_calls(sized, sites.__getitem__)

        other_pass: list[Call] = []
        if gated and ablation.runs_counterfactual:
            other_pass, calls, _ = self._with_counterfactual(calls, sized, given, picked)
        own_rows = self.own.traced.layout.layers
        numbers = {layer.name: row for row, layer in enumerate(own_rows)}

        def if_gated(site: Site) -> Call:
            name = layout.layers[site.layer].name
            return (replace(site, layer=numbers[name]) if name in gated else site.ungated(),)

        calls = at_sites(calls, if_gated)
        if ablation.takes_means:
            shapes: dict[Key, tuple[int, ...]] = {gap.result: sized.views[gap.place].shape for gap in sized.cut.gaps}

            def groups(site: Site) -> Array:
                return references.token_groups(bound.templates, picked, shapes[site.result])

            calls = with_means(calls, given, self.means, groups)
        calls = other_pass + with_computed_references(calls, given, ablation, self.method.named_rows(self.own))

        taps = {}
        for row, layer in enumerate(layout.layers):
            if layer.name in wanted:
                branches = sized.cut.gaps_of(row)
                key = _add_tap(calls, branches)
                taps[layer.name] = Tap(key, self.first_example + picked[:, None], sites[branches[0]].position)
        return TappedPass(
            calls, given, taps, own_rows, len(examples), self._kept_bytes(sized) + sized.cut.working_bytes
        )


def _add_tap(calls: list[Call], branches: Sequence[SiteGap]) -> Key:
    """Add a call that gives one row's gated value from the gaps of its `branches`, and return its key."""
    reads, key = tuple(key for gap in branches for key in (gap.result, gap.taken)), ("tap", branches[0].row)
    # The value is taken as soon as it exists, so that the pass can end there.
    writers = [index for index, call in enumerate(calls) for step in call if not set(reads).isdisjoint(step.writes)]
    calls.insert(max(writers) + 1, (Stage(_of_branch_taken, reads, (key,)),))
    return key


def _of_branch_taken(*pairs: jax.Array) -> tuple[jax.Array]:
    """Return the value of the branch that is taken, or NaN if none is. The arguments are as for `choose`."""
    [value], flags = references.choose(*pairs), pairs[1::2]
    if all(flag is not None for flag in flags):
        value = jnp.where(jnp.stack(flags).any(), value, jnp.nan)
    return (replicated(value),)
