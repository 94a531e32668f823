"""Read the values of a pretrained model's parts.

A sweep skips every token that it can: those that prompts share, those before a counterfactual's first difference, and
in the last layer those that are not scored. A pass that is read skips none, so each of its tokens has one example.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from .._ablations.passes import ungated_copy
from .._ablations.patch import Patch
from .._ablations.zero import ZERO
from .._chains.gating import project
from .._chains.stages import Call, ChainRequest, Key
from .._chains.taps import Projection, Tap, TappedPass, projected
from .._networks.block import Block
from .._networks.layers import MLP, RMSNorm, Sandwich
from .._networks.network import Network
from .._parts import HEADS_ONLY, Layer, Layout, Point, Selection, part_of
from .._parts.layer import DEFAULT_STACK
from .._parts.stream import OUTPUT
from .._prompts.study import Study
from .._support.pytrees import Array
from . import steps
from .batching import make_batches
from .forward import SiteTokens
from .packer import Pack, Stream
from .source import PromptSource
from .writer import PackWriter


class _PatchAtEveryToken(Patch):
    """Patching that leaves no token frozen, since frozen tokens pass through no site."""

    @property
    def changes_only_differences(self) -> bool:
        return False


def layout_to_read(network: Network, selection: Selection) -> Layout:
    """Lay out the selected parts of a network, and then the stream after its last layer if that is selected."""
    rows = network.layout_of_parts(selection).layers
    if OUTPUT in selection.parts:
        rows += (Layer(DEFAULT_STACK, 0, (0,), network.blocks[-1].width, part=OUTPUT.name),)
    return Layout(rows)


@dataclass(frozen=True)
class PromptReader:
    """The `Reader` of a pretrained model. That protocol documents these methods."""

    source: PromptSource
    selection: Selection

    @cached_property
    def layout(self) -> Layout:
        return layout_to_read(self.source.network, self.selection.with_features_of(self.source.study.selection))

    def passes(self, wanted: Collection[str], gated: Collection[str], request: ChainRequest) -> Iterator[TappedPass]:
        source, study = self.source, self._study(is_gated=bool(gated))
        for batch in make_batches(source.sizes, study, replace(request, by_example=True)):
            writer = _PackTapWriter(source, batch.pack, study, gated)
            calls = writer.write_pass(source.means if gated else None)
            taps = {name: writer.tap(name) for name in wanted}
            tapped = [layer for layer in self.layout.layers if layer.name in taps]
            n_numbers = sum(len(taps[row.name].position) * len(row.heads) * row.head_dim for row in tapped)
            least_bytes = batch.footprint.working + 4 * n_numbers
            yield TappedPass(calls, writer.given, taps, source.layout.layers, len(batch.examples), least_bytes)

    def projections(self, rows: Sequence[Layer]) -> Mapping[str, tuple[Projection, int]]:
        found = {}
        for row in rows:
            part = part_of(row)
            [block] = [block for block in self.source.network.blocks if block.row_of(part) == row]
            of_part = _written_by_heads if part.point is Point.HEADS else _written_by_neurons
            found[row.name] = partial(of_part, block), block.width
        return found

    def _study(self, is_gated: bool) -> Study:
        # The last stream is no point of a block, so the writer is not asked to cut there.
        parts = tuple(part for part in self.selection.parts if part is not OUTPUT)
        selection = Selection(parts) if parts else HEADS_ONLY
        study = replace(self.source.study, selection=selection.with_features_of(self.source.study.selection))
        if not is_gated:
            return replace(study, ablation=ZERO, given_groups=None)
        if study.ablation.changes_only_differences:
            return replace(study, ablation=_PatchAtEveryToken())
        return study


class _PackTapWriter(PackWriter):
    """This writer notes the value of every selected row, and makes a site only for those that are `gated`."""

    def __init__(self, source: PromptSource, pack: Pack, study: Study, gated: Collection[str]) -> None:
        super().__init__(source.network, pack, study, narrow=False, dictionaries=source.dictionaries)
        # Means and steering vectors belong to the experiment's own rows, so the sites are numbered by those.
        self._layout, self._rows = source.layout, {layer: row for row, layer in enumerate(source.layout.layers)}
        self._gated = gated
        self._values: dict[str, tuple[Key, Stream]] = {}

    def write_pass(self, means: Sequence[Array] | None) -> tuple[Call, ...]:
        """Write the gated pass with no metric, and any pass on the counterfactual that it reads."""
        last_stream = self._forward({})
        self._values[OUTPUT.name] = self._add(steps.Reshape((1, -1)), last_stream), self._pack.live
        if not self._study.ablation.runs_counterfactual:
            return self._arrange([self._with_references(None, means)], joined=False)
        other_pass, in_counterfactual = ungated_copy(self._calls(), "counterfactual", self._counterfactual_inputs())
        return self._arrange([other_pass, self._with_references(in_counterfactual, means)], joined=False)

    def tap(self, name: str) -> Tap:
        key, stream = self._values[name]
        return Tap(key, stream.example, _positions_to_read(self._study, stream))

    def _site(
        self, row: Layer, value: Key, tokens: SiteTokens, projection: Key = None, same_in_both: bool = False
    ) -> Key:
        if row.name in self._gated:
            # A site that had the projection would give only the projected sum of its units.
            value = super()._site(row, value, tokens, None, same_in_both)
        self._values[row.name] = value, tokens.stream
        return value if projection is None else self._add(project, value, projection)


def _positions_to_read(study: Study, stream: Stream) -> np.ndarray:
    """Give each token its position, or -1 if it is padding or belongs only to a wrong or an alternative answer."""
    position = stream.place - 1
    # The first answer's tokens were packed first, so they come before any others at their positions.
    _, firsts = np.unique(np.stack([stream.example, position]), axis=1, return_index=True)
    is_first = np.zeros(len(position), bool)
    is_first[firsts] = True

    # The model reads all of an answer but its last token. A separate decoder reads a start token before those.
    n_read = np.array([len(sample.answers[0]) - 1 if sample.answers else 0 for sample in study.samples])
    if study.task == "seq2seq":
        n_read += 1
    ends = study.longest + n_read
    return np.where(is_first & (position < ends[stream.example]), position, -1)


def _written_by_heads(block: Block, value: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    return _written(value, columns, np.asarray(block.projection.array), block.bias, block.after.attention_norm)


def _written_by_neurons(block: Block, value: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    after = block.after
    down = cast(MLP, after.mlp).down
    matrix = np.moveaxis(np.asarray(down.weight.array), down.input_axis, 0)[:, None]
    return _written(value, columns, matrix, down.bias, after.after_mlp if isinstance(after, Sandwich) else None)


def _written(
    value: np.ndarray, columns: Sequence[int], matrix: np.ndarray, bias: Array | None, norm: RMSNorm | None
) -> np.ndarray:
    """Project some units of a `(token, unit, dim)` value by their rows of a `(unit, dim, width)` matrix."""
    written = projected(matrix, value, columns)
    if norm is None:
        return written
    # With its divisor held as it is for the whole sum, the norm is linear, so the units' shares still add up.
    total = np.tensordot(value, matrix.astype(np.float32), axes=2)
    if bias is not None:
        total += np.asarray(bias, np.float32)
    scale = np.asarray(norm.scale, np.float32) + np.float32(norm.offset)
    return written * (scale / np.sqrt(np.mean(total**2, axis=-1, keepdims=True) + np.float32(norm.eps)))
