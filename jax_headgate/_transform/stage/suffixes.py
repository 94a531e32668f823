"""Write a function's chain so that reruns skip the tokens that patching cannot change.

`narrow/unchanged.py` explains the method for one stage. The chain has two passes besides the counterfactual's:

    unchanged    the whole function with no gates, which is run once, and keeps the first positions of keys and values
    gated        the same stages on suffixes, with a check before each site that the first positions are unchanged
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import numpy as np

from ..._chains.stages import Call, Key, Site, Stage
from ..._parts.attention import HEAD
from ..._support.pytrees import PyTree
from ..gate.piece import Piece
from ..gate.wires import HeadsWire, ProjectionWire, VectorsWire, Wire
from ..narrow.alignment import has_plain_types
from ..narrow.unchanged import DropUnchanged, Form, Suffix, SuffixPlan, nan_unless, without_custom_rules
from .bound import BoundFunction
from .staged import SizedStages

# The unchanged pass and the checks are extra work, which fewer skipped tokens than this share would not repay.
_LEAST_SHARE = 0.15
_ALL_HELD: Key = "no check has failed"


def first_changed_position(calls: Sequence[BoundFunction], size: int | None) -> int:
    """Find the first position at which any site's value differs in the counterfactual, by running both.

    Each call runs in batches of `size`, or as a whole if that is `None`. The result is 0 if the positions before it
    cannot be skipped, or are too few to be worth it.
    """
    first, longest = sys.maxsize, 0
    for bound in calls:
        staged, other = bound.staged, bound.on_counterfactual()
        sized = staged.sized(size or staged.n_examples)
        # With no cut at the heads, the stream would have all its positions from the first attention on.
        is_cut_at_heads = sized.cut.wires or any(layer.part == HEAD.name for layer in staged.traced.layout.layers)
        if not is_cut_at_heads or not _can_skip(sized):
            return 0
        length = sized.views[0].shape[1]
        first, longest = min(first, length - 1), max(longest, length)
        for picked in staged.batches(size or staged.n_examples):
            own_values, other_values = (staged.run(sized, each.given(sized, picked)) for each in (bound, other))
            for gap in sized.cut.gaps:
                differs = np.asarray(own_values[gap.heads]) != np.asarray(other_values[gap.heads])
                first = int(np.flatnonzero(differs.any(axis=(0, 2, 3))).min(initial=first))
            if first < _LEAST_SHARE * longest:
                return 0
    return first


def _can_skip(sized: SizedStages) -> bool:
    """Say whether all sites have the same positions, and no equation has an effect or a sharded type."""
    pieces = [step.fn for step in sized.cut.steps if isinstance(step, Stage) and isinstance(step.fn, Piece)]
    eqns = [eqn for piece in pieces for eqn in piece.eqns]
    return (
        len({view.shape[:2] for view in sized.views}) == 1
        and all(view.clear for view in sized.views)
        and all(shape == sized.views[0].shape[:2] for shape in sized.cut.wire_tokens)
        and all(gap.taken is None for gap in sized.cut.gaps)
        and has_plain_types(eqns)
        and not any(eqn.effects for eqn in eqns)
    )


class _Narrowed(NamedTuple):
    """One stage's piece, as it runs in each of the two passes."""

    unchanged: Piece
    """A function that gives the piece's outputs, and then the inner values whose first positions `gated` needs."""
    gated: Callable[..., tuple[PyTree, ...]]
    """A function that takes the piece's inputs, and then values of the unchanged pass."""
    baselines: list[int]
    """Where each of those values is, among the inputs and then the results of `unchanged`."""
    forms: list[Form]
    """The form of each output."""


class _OnSuffixes:
    """A `SuffixPlan` as the function of a stage."""

    __name__ = "stage_on_suffixes"

    def __init__(self, plan: SuffixPlan) -> None:
        self._plan = plan

    def __call__(self, *args: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(self._plan.run(*args))


# Layers that share a piece share these too, and so their compiled programs.
_narrowed_pieces: weakref.WeakKeyDictionary[Piece, dict[object, _Narrowed]] = weakref.WeakKeyDictionary()


def _narrowed(piece: Piece, forms: dict[int, Form]) -> _Narrowed:
    """Prepare a piece for both passes, given the form of each input that a gate can change, by its index."""
    known, case = _narrowed_pieces.setdefault(piece, {}), tuple(forms.items())
    if case not in known:
        inputs, eqns, outputs = without_custom_rules(list(piece.inputs), piece.eqns, list(piece.outputs))
        plan = SuffixPlan.of(inputs, eqns, outputs, {inputs[index]: form for index, form in forms.items()})
        results = outputs + [var for var in plan.completed if var not in (*inputs, *outputs)]
        known[case] = _Narrowed(
            unchanged=Piece(inputs, eqns, results),
            gated=_OnSuffixes(plan),
            baselines=[(inputs + results).index(var) for var in plan.completed],
            forms=[plan.forms.get(var) for var in outputs],
        )
    return known[case]


class SuffixWriter:
    """A writer of the two passes. Keys that are plain numbers belong to the gated one, or else to no pass at all."""

    def __init__(self, start: int) -> None:
        self._suffix = Suffix(axis=1, start=start)
        self.given: dict[Key, PyTree] = {_ALL_HELD: np.ones((), bool)}
        self.fixed: list[Call] = []
        """The calls that no gate can change."""
        self.gated: list[Call] = []
        self._forms: dict[Key, Form] = {}
        """The form of each value that a gate can change."""
        self._unchanged: dict[Key, Key] = {}
        """The key of each of those values in the unchanged pass."""
        self._held = _ALL_HELD

    def write(self, steps: Sequence[Stage | Site], output: Key) -> Key:
        """Rewrite the steps of a gated pass over all positions, and return the key that its `output` then has."""
        for step in steps:
            if isinstance(step, Site):
                self._site(step)
            elif self._forms.keys().isdisjoint(step.reads):
                self.fixed.append((step,))
            elif isinstance(step.fn, Wire):
                self._wire(step)
            else:
                self._stage(step)
        reads = self._whole(output), self._held
        self.gated.append((Stage(nan_unless, reads, ("checked output",)),))
        return "checked output"

    def _stage(self, stage: Stage) -> None:
        """Add a stage that a gate can reach to both passes."""
        forms = {index: self._forms[key] for index, key in enumerate(stage.reads) if key in self._forms}
        narrowed = _narrowed(cast(Piece, stage.fn), forms)

        reads = tuple(self._unchanged.get(key, key) for key in stage.reads)
        writes = tuple(("unchanged", stage.writes, index) for index in range(len(narrowed.unchanged.outputs)))
        self.fixed.append((Stage(narrowed.unchanged, reads, writes),))
        self._unchanged.update(zip(stage.writes, writes))

        baselines = tuple((reads + writes)[index] for index in narrowed.baselines)
        self.gated.append((Stage(narrowed.gated, stage.reads + baselines, stage.writes),))
        self._forms.update(zip(stage.writes, narrowed.forms))

    def _wire(self, stage: Stage) -> None:
        """Add a wire to the gated pass. One that computes vectors again needs all positions, and others do not."""
        value, [result] = stage.reads[0], stage.writes
        is_by_token = not isinstance(stage.fn, VectorsWire) and self._forms.get(value) == self._suffix
        if isinstance(stage.fn, HeadsWire):
            stage = replace(stage, reads=(self._checked_suffix(value, ("suffix", result)),))
            self._forms[result] = self._suffix
        elif is_by_token or isinstance(stage.fn, ProjectionWire):
            self._forms[result] = self._forms.get(value)
        else:
            stage = replace(stage, reads=tuple(map(self._whole, stage.reads)))
            self._forms[result] = None
        self.gated.append((stage,))
        self._unchanged[result] = self._unchanged.get(value, value)

    def _site(self, site: Site) -> None:
        """Add a site that gates only the suffix of its heads."""
        suffix, reference = self._suffix, ("reference's suffix", site.result)
        self.fixed.append((Stage(_Take(suffix), (site.reference,), (reference,)),))
        heads = self._checked_suffix(site.heads, ("suffix", site.result))
        position = site.position[:, suffix.start :]
        self.gated.append((replace(site, heads=heads, reference=reference, position=position),))
        self._forms[site.result] = suffix
        self._unchanged[site.result] = self._unchanged.get(site.heads, site.heads)

    def _checked_suffix(self, key: Key, name: Key) -> Key:
        """Return the key of a value's suffix, which is `name` if it has to be taken, after a check of the rest."""
        if key not in self._forms:
            self.fixed.append((Stage(_Take(self._suffix), (key,), (name,)),))
        elif self._forms[key] == self._suffix:
            return key
        else:
            reads, held = (self._whole(key), self._unchanged[key], self._held), ("held", name)
            # The check joins the call that makes the value, so that a rerun never writes it out whole.
            self.gated[-1] += (Stage(DropUnchanged(self._suffix.start), reads, (name, held)),)
            self._held = held
        return name

    def _whole(self, key: Key) -> Key:
        """Return the key of a value with all its positions, and add a stage that completes it if need be."""
        form = self._forms.get(key)
        if form is None:
            return key
        whole = "whole", key, len(self.gated)
        self.gated[-1] += (Stage(_Complete(form), (key, self._unchanged[key]), (whole,)),)
        return whole


@dataclass(frozen=True)
class _Take:
    suffix: Suffix

    def __call__(self, array: jax.Array) -> tuple[jax.Array]:
        return (self.suffix.of(array),)


@dataclass(frozen=True)
class _Complete:
    suffix: Suffix

    def __call__(self, array: jax.Array, baseline: jax.Array) -> tuple[jax.Array]:
        return (self.suffix.completed(array, baseline),)
