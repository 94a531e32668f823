"""Write the chain that runs one pack of tokens through a network.

`forward.py` writes the gated pass. This file adds the metric, gives each site its reference, and copies the pass
without gates where the ablation needs a run on the counterfactual, or the metric needs the baseline's logits.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .._ablations.averaging import Recording, Tally
from .._ablations.passes import ungated_copy, with_computed_references, with_means, with_references
from .._chains.stages import Call, Key, Site
from .._support.pytrees import Array
from . import steps
from .edges import Wiring, with_edges
from .forward import ForwardWriter
from .patterns import pattern_key, with_mean_patterns, with_patched_patterns, with_recorded_patterns


class WrittenChain(NamedTuple):
    """The fields of a `Chain` that depend on how its calls were written."""

    calls: tuple[Call, ...]
    output: Key
    other_output: Key | None


class PackWriter(ForwardWriter):
    """Each pass has one call for each block. All embeddings share one more, and the metric joins the last block's.

    For edges, `edges.py` then moves the sites from the senders to the edges themselves.
    """

    def write(self, means: Sequence[Array] | None, joined: bool) -> WrittenChain:
        """Write the gated pass, and the ungated passes that its metric and its references read.

        With `joined`, all passes through a block are one call. That means fewer calls, but larger programs.
        """
        study, metric = self._study, self._study.metric
        assert metric is not None
        stream = self._scored(self._forward(self._prefix()))
        measure = steps.Measure(metric, study.softmax_cancels)
        readout, answers = self._give(self._network.readout), self._give(self._pack.answers)

        # The other passes are copies of the gated one, and so share its programs. A metric that needs only its own
        # pass is written first, so that the copies include it.
        other_passes: list[list[Call]] = []
        if metric.needs_baseline:
            baseline_pass, in_baseline = ungated_copy(self._calls(), "baseline", {})
            other_passes.append(baseline_pass)
        else:
            output = self._add(measure, readout, stream, answers)
        in_counterfactual = None
        if study.ablation.runs_counterfactual:
            other_pass, in_counterfactual = ungated_copy(self._calls(), "counterfactual", self._counterfactual_inputs())
            other_passes.append(other_pass)
        if metric.needs_baseline:
            output = self._add(measure, readout, stream, answers, in_baseline[stream])

        other_output = None
        if in_counterfactual is not None and metric.needs_baseline:
            other_output = self._add(measure, readout, in_counterfactual[stream], answers, in_baseline[stream])
        elif in_counterfactual is not None:
            other_output = in_counterfactual[output]

        passes = [*other_passes, self._with_references(in_counterfactual, means)]
        if self._selection.edges:
            return WrittenChain(with_edges(self._arrange(passes, joined=False), self._wiring()), output, other_output)
        return WrittenChain(self._arrange(passes, joined), output, other_output)

    def record(self) -> Recording:
        """Write a pass in which the value at each site is to be averaged."""
        self._forward({})
        with_patterns = with_recorded_patterns(self._calls(), len(self._study.positions))
        calls, tallies = self._arrange([with_patterns], joined=False), []
        for site in (step for call in calls for step in call if isinstance(step, Site)):
            stream = self._tokens_of_row[site.layer].stream
            averaged = pattern_key(site) if site.part is not None and site.part.is_over_keys else site.heads
            tallies.append(Tally(site.layer, averaged, stream.mean_group, stream.mean_weight))
        return Recording(calls, self.given, tallies)

    def _with_references(self, in_counterfactual: dict[Key, Key] | None, means: Sequence[Array] | None) -> list[Call]:
        """The gated pass, with a reference at each site. `in_counterfactual` has each value's key in that run."""
        calls = self._calls()
        if in_counterfactual is not None:
            calls = with_references(calls, lambda site: in_counterfactual[site.heads])
            calls = with_patched_patterns(calls, in_counterfactual)
        elif means is not None:
            calls = with_mean_patterns(with_means(calls, self.given, means, self._mean_groups))
        return with_computed_references(calls, self.given, self._study.ablation, self._layout)

    def _wiring(self) -> Wiring:
        live = self._pack.live
        normed = [block for block in self._network.blocks if block.after.attention_norm is not None]
        return Wiring(
            layout=self._network.edge_layout(),
            receivers=self._receivers,
            norms={
                block.layer.name: (self._give(block.after.attention_norm), self._give(block.bias)) for block in normed
            },
            example=live.example,
            position=live.place - 1,
            asked=self._give(self._pack.asked),
            asked_is_real=self._give(self._pack.asked_is_real),
        )

    def _arrange(self, passes: Sequence[Sequence[Call]], joined: bool) -> tuple[Call, ...]:
        """Put the calls of several passes in order, and merge those that go together."""
        merged: dict[Hashable, Call] = {None: ()}
        for index, draft in enumerate(self._drafts):
            for number, calls in enumerate(passes):
                key = draft.block if joined or draft.block is None else (index, number)
                merged[key] = merged.get(key, ()) + calls[index]
        return tuple(call for call in merged.values() if call)

    def _counterfactual_inputs(self) -> dict[Key, Key]:
        """Which tokens to read in place of the prompts'. Frozen tokens are mostly the same, and then run only once."""
        pack = self._pack
        streams = [pack.live] if pack.encoder is None else [pack.live, pack.encoder]
        if not np.array_equal(pack.frozen.prompt, pack.frozen.counterfactual):
            streams.append(pack.frozen)
        return {self._give(stream.prompt): self._give(stream.counterfactual) for stream in streams}

    def _mean_groups(self, site: Site) -> np.ndarray:
        tokens = self._tokens_of_row[site.layer]
        return self._per_token(tokens, tokens.stream.mean_group)
