"""Write the chains of one call of a function."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._ablations import ComputedAblation
from ..._ablations.passes import at_sites, ungated_copy, with_computed_references, with_means, with_references
from ..._chains.dictionaries import site_class
from ..._chains.stages import Call, Chain, ChainRequest, Key, Site, Stage
from ..._parts import part_of
from ..._support.pytrees import Array, PyTree, is_traced
from ..changes.chains import multiplies_changes, with_changes
from ..changes.sizes import change_bytes
from ..find.unclear import unclear
from ..gate.tables import own_rows
from ..narrow.unchanged import nan_unless
from . import references
from .bound import BoundFunction
from .cut import SiteGap
from .edges import edge_bytes, with_edges
from .method import Method
from .staged import NOWHERE, SizedStages, StagedFunction, plain_calls
from .suffixes import SuffixWriter
from .tokens import PositionAxis, real_tokens


@dataclass(frozen=True)
class ChainWriter:
    """A writer of the chains for one call of a function, under one method of ablation."""

    bound: BoundFunction
    method: Method
    means: Sequence[Array]
    axis: PositionAxis | None
    """The position axis of gates. It is `None` only where the masks are traced, and gates do not vary by position."""
    first_example: int = 0
    """The index of the call's first example among all of the experiment's."""

    def batch_size(self, request: ChainRequest, count: int) -> int:
        """Choose one size for all batches of `count` examples, so that they share their programs."""
        staged = self.bound.staged
        if not staged.split_arrays:
            return staged.n_examples
        length = max(view.shape[1] for view in staged.views(staged.first_size))
        most = request.rows // length
        while True:
            most = max(1, most // staged.multiple) * staged.multiple
            # The batches are as even as they can be.
            size = math.ceil(count / math.ceil(count / most) / staged.multiple) * staged.multiple
            sized = staged.sized(size)
            need = self._needed_bytes(sized)
            if self._multiplies_changes(request):
                need = max(need, change_bytes(sized.cut.steps).wanted(self._kept_bytes(sized), sized.cut.working_bytes))
            if need <= request.memory or size == staged.multiple:
                return size
            most = min(size - 1, size * max(request.memory, 0) // need)

    def chain(self, examples: np.ndarray, size: int, request: ChainRequest, first_changed: int = 0) -> Chain:
        """Write the chain for some of the call's examples, filled up to `size` with repeats.

        With `first_changed`, reruns skip the positions before that one.
        """
        bound, ablation = self.bound, self.method.ablation
        picked = np.pad(examples, (0, size - len(examples)), mode="edge")
        sized = self._sized(size, request)
        given, sites = bound.given(sized, picked), self._sites(sized, picked, request)
        output: Key
        calls, output = plain_calls(sized, sites.__getitem__), sized.cut.output
        kept_bytes, other_output, n_skipped = self._kept_bytes(sized), None, 0
        rows = max(view.shape[0] * view.shape[1] for view in sized.views)

        if ablation.runs_counterfactual:
            other_pass, calls, other_output = self._with_counterfactual(calls, sized, given, picked)
            # The unchanged pass keeps a copy of the stream, and the keys and values too.
            with_suffixes = kept_bytes + 2 * (sized.cut.kept_bytes - sized.cut.shared_bytes)
            if first_changed and with_suffixes + 2 * sized.cut.working_bytes <= request.memory:
                calls, output = self._on_suffixes(calls, sized, given, first_changed)
                kept_bytes, rows = with_suffixes, rows - first_changed * sized.views[0].shape[0]
                n_skipped = first_changed
            calls = other_pass + calls
        elif ablation.takes_means:
            shapes: dict[Key, tuple[int, ...]] = {gap.result: sized.views[gap.place].shape for gap in sized.cut.gaps}
            calls = with_means(
                calls,
                given,
                self.means,
                lambda site: references.token_groups(bound.templates, picked, shapes[site.result]),
            )
        calls = with_computed_references(calls, given, ablation, self.method.named_rows(bound.staged))
        if edges := bound.staged.traced.edges:
            _check_wires_fit(bound.staged)
            n_examples, n_positions = sized.views[0].shape[:2]
            calls = with_edges(calls, edges, sized.cut.wires, (n_examples, n_positions - n_skipped))
        if self.method.tie:
            # Until here, each pass through a layer has had references of its own.
            tied_rows = own_rows(bound.staged.traced.layout)
            calls = at_sites(calls, lambda site: (replace(site, layer=tied_rows[site.layer]),))

        is_speculative = output != sized.cut.output
        if request.by_position and self.axis is not None and is_traced(bound.masks):
            # The axis is that of the masks that the experiment was made with. Others may have taken their place.
            given["the axis fits"] = self.axis.fits(real_tokens(bound.staged, bound.masks))
            calls.append((Stage(nan_unless, (output, "the axis fits"), ("output if the axis fits",)),))
            output = "output if the axis fits"

        read = {key for call in calls for step in call for key in step.reads}
        chain = Chain(
            {key: value for key, value in given.items() if key in read},
            tuple(calls),
            output,
            self.first_example + examples,
            rows=rows,
            working_bytes=sized.cut.working_bytes + self._edge_bytes(sized)[1],
            kept_bytes=kept_bytes,
            other_output=other_output,
            is_speculative=is_speculative,
            slices_weights=bound.staged.scans_over_layers,
        )
        if self._multiplies_changes(request):
            return with_changes(chain, change_bytes(sized.cut.steps), request)
        return chain

    def _multiplies_changes(self, request: ChainRequest) -> bool:
        return self.method.dtype == "bfloat16" and multiplies_changes(request)

    def _sized(self, size: int, request: ChainRequest) -> SizedStages:
        """Choose the stages for batches of `size` examples.

        Slicing a scan's weights once is faster, but their copy must leave most of the memory to configurations.
        """
        staged = self.bound.staged
        if not request.one_program:
            sized = staged.sized(size, lean=False)
            if self._needed_bytes(sized) <= request.memory and sized.cut.shared_bytes <= request.memory // 4:
                return sized
        return staged.sized(size, lean=True)

    def _kept_bytes(self, sized: SizedStages) -> int:
        """Estimate the memory that the baseline keeps, with its references and edges."""
        ablation, kept = self.method.ablation, sized.cut.kept_bytes
        # References that differ between tokens take at most as much as all the values that depend on the examples.
        of_examples = sized.cut.kept_bytes - sized.cut.shared_bytes
        if ablation.runs_counterfactual:
            kept += sized.cut.kept_bytes
        if ablation.by_template:
            kept += of_examples
        if isinstance(ablation, ComputedAblation):
            kept += of_examples
        return kept + self._edge_bytes(sized)[0]

    def _edge_bytes(self, sized: SizedStages) -> tuple[int, int]:
        """Estimate what edges add to the memory that the baseline keeps, and to that of one configuration."""
        edges, (n_examples, n_positions, _, _) = self.bound.staged.traced.edges, sized.views[0].shape
        return (0, 0) if edges is None else edge_bytes(edges, (n_examples, n_positions))

    def _needed_bytes(self, sized: SizedStages) -> int:
        """Estimate the memory that a batch needs: room for two baselines and three configurations."""
        return 2 * self._kept_bytes(sized) + 3 * (sized.cut.working_bytes + self._edge_bytes(sized)[1])

    def _sites(self, sized: SizedStages, picked: np.ndarray, request: ChainRequest) -> dict[SiteGap, Site]:
        """Make the site of each gap, with the examples and positions of its tokens, but no reference yet."""
        staged, sites = self.bound.staged, {}
        real = real_tokens(staged, self.bound.masks)
        examples = (self.first_example + picked[:, None]).astype(np.int32)
        for gap in sized.cut.gaps:
            knows_examples = staged.follows_examples(gap.place) or staged.n_examples == 1
            knows_positions = sized.views[gap.place].clear and not staged.traced.places[gap.place].repeats
            position: Array = NOWHERE
            if knows_positions and self.axis is not None and (request.by_position or not is_traced(real[gap.row])):
                own = real[gap.row]
                position = self.axis.indices(own[picked] if len(own) > 1 else own)
            part = part_of(staged.traced.layout.layers[gap.row])
            example = examples if knows_examples else None
            sites[gap] = site_class(part)(gap.row, gap.heads, gap.result, example, position, part=part)  # type: ignore[arg-type]
        return sites

    def _with_counterfactual(
        self, calls: list[Call], sized: SizedStages, given: dict[Key, PyTree], picked: np.ndarray
    ) -> tuple[list[Call], list[Call], Key]:
        """Write a pass on the counterfactual, whose arrays are added to `given`.

        Returns that pass, the rest of `calls` with each site reading its heads from it, and the key of its output.
        """
        staged, gaps = self.bound.staged, sized.cut.gaps
        replaced: Mapping[Key, Key] = {number: ("other", number) for number in self.bound.counterfactual}
        for number, array in self.bound.counterfactual.items():
            given[replaced[number]] = staged.pick(number, array, picked)
        copies, renamed = ungated_copy(calls, "counterfactual", replaced)
        reference_of: dict[Key, Key] = {gap.result: renamed[gap.result] for gap in gaps}

        # In a `cond`, the counterfactual may take another branch than the arguments do.
        choices: list[Call] = []
        for row in range(len(staged.traced.layout)):
            branches = sized.cut.gaps_of(row)
            if len({gap.place for gap in branches}) > 1 and any(gap.taken is not None for gap in branches):
                for place in (staged.traced.places[gap.place] for gap in branches):
                    if place.repeats:
                        raise unclear(place, "patch it across the branches of a `cond`")
                reads = tuple(renamed.get(key, key) for gap in branches for key in (gap.heads, gap.taken))
                choices.append((Stage(references.choose, reads, (("chosen", row),)),))
                reference_of.update({gap.result: ("chosen", row) for gap in branches})

        # Both passes read the calls that were not copied, such as those that prepare the weights.
        shared = [call for call, copy in zip(calls, copies) if not copy]
        own = with_references([call for call in calls if call not in shared], lambda site: reference_of[site.result])
        return [*shared, *filter(None, copies), *choices], own, renamed.get(sized.cut.output, sized.cut.output)

    def _on_suffixes(
        self, calls: list[Call], sized: SizedStages, given: dict[Key, PyTree], start: int
    ) -> tuple[list[Call], Key]:
        """Rewrite the gated pass to skip the positions before `start`, and return the key of its output too."""
        writer = SuffixWriter(start)
        output = writer.write([step for call in calls for step in call], sized.cut.output)
        given.update(writer.given)
        return writer.fixed + writer.gated, output


def _check_wires_fit(staged: StagedFunction) -> None:
    """Refuse edges if the trial runs showed other example axes than the jaxpr did, since the wires go by the jaxpr."""
    for place, view in zip(staged.traced.places, staged.views(staged.first_size)):
        if view != place.view:
            raise ValueError(f"the function has no edges: the attention at {place.source} runs across its examples")
