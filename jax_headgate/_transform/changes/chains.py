"""Rewrite a chain so that its baseline keeps each product with a weight, and its reruns multiply only the changes."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import jax

from ..._chains import gating
from ..._chains.calls import fuse
from ..._chains.precision import gains_from_bfloat16
from ..._chains.stages import Chain, ChainRequest, GatesOf, Key, Site, Stage
from ..._parts.attention import HEAD
from .products import FromKept, Keeping

# A batch should leave room for two chunks of four configurations, which share the cost of reading what is kept.
_RERUNS_WANTED = 8
# A chain that has no room for this many is left as it is.
_RERUNS_NEEDED = 2


class ChangeBytes(NamedTuple):
    """Upper estimates of what a baseline keeps so that reruns can multiply only the changes."""

    products: int
    """The input and the result of each product with a weight."""
    rounded_weights: int
    """A copy in bfloat16 of each of those weights that is not held in bfloat16 already."""

    def wanted(self, kept_bytes: int, working_bytes: int) -> int:
        """Return the memory in which a chain of these sizes runs at full speed. A larger batch should be divided."""
        return kept_bytes + self.products + _RERUNS_WANTED * working_bytes


def multiplies_changes(request: ChainRequest) -> bool:
    """Say whether the chains for a request would be faster for `with_changes`."""
    return request.has_baseline and gains_from_bfloat16(request.device or jax.local_devices()[0])


def with_changes(chain: Chain, sizes: ChangeBytes, request: ChainRequest, has_normed_edges: bool = False) -> Chain:
    """Return a chain whose reruns multiply only the changes. One that has no room for that is returned as it is.

    `has_normed_edges` says that the chain gates the edges of a model in which a norm follows attention and the MLP.
    """
    kept_bytes = chain.kept_bytes + sizes.products
    if kept_bytes + _RERUNS_NEEDED * chain.working_bytes > request.memory:
        return chain

    # A CPU's chunks have few rows, so rounding a weight in each would be costly. An accelerator's are far wider.
    has_room = sizes.wanted(chain.kept_bytes, chain.working_bytes) + sizes.rounded_weights <= request.memory
    # A sweep that is one program promises to hold only one layer of stacked weights at a time.
    is_lean = request.one_program and chain.slices_weights
    rounds_weights = request.platform == "cpu" and has_room and not is_lean
    if rounds_weights:
        kept_bytes += sizes.rounded_weights

    # Looking for an input that has shrunk takes one more pass over it. Gates on heads can shrink only the input of
    # their projection. Other gates can shrink any input, but for edges that matters only if a norm follows.
    any_may_shrink = has_normed_edges or any(site.part not in (HEAD, None) for site in chain.sites)
    unprojected = {site.result for site in chain.sites if site.part is HEAD and site.projection is None}
    changing: set[Key] = set()

    def rewritten(step: Stage | Site) -> Stage | Site:
        if isinstance(step, Site):
            changing.update(step.writes)
            if step.projection is None:
                return step
            settings = {field.name: getattr(step, field.name) for field in fields(step)}
            return _ProjectingSite(**settings, rounds_weights=rounds_weights)
        if changing.isdisjoint(step.reads):
            return step
        changing.update(step.writes)
        projects_heads = step.fn is gating.project or not unprojected.isdisjoint(step.reads)
        n_shrinking = math.inf if any_may_shrink else int(projects_heads)
        return _keeping_products(step, changing, rounds_weights, n_shrinking)

    calls = tuple(tuple(map(rewritten, call)) for call in chain.calls)
    return replace(chain, calls=calls, kept_bytes=kept_bytes, redoable_bytes=0)


def _keeping_products(stage: Stage, changing: Collection[Key], rounds_weights: bool, n_shrinking: float) -> Stage:
    """Return a stage that also writes its products, and whose `rerun` reads them."""
    can_change, kept = tuple(key in changing for key in stage.reads), ("products", stage.writes)
    rerun = Stage(FromKept(stage.fn, can_change, n_shrinking), (*stage.reads, kept), stage.writes)
    return Stage(Keeping(stage.fn, can_change, rounds_weights), stage.reads, (*stage.writes, kept), rerun)


@dataclass(frozen=True, eq=False, kw_only=True)
class _ProjectingSite(Site):
    """A site whose projection is computed from the baseline's, as any other product is."""

    rounds_weights: bool

    def ungated(self) -> Stage:
        return self._projecting(self.heads)

    def gated(self) -> Stage:
        blended = "blended", self.result
        blend = Stage(gating.gate, (self.heads, GatesOf(self), self.reference, None), (blended,))
        return fuse([blend, self._projecting(blended).again()], wanted=self.writes)

    def _projecting(self, heads: Key) -> Stage:
        project = Stage(gating.project, (heads, self.projection), self.writes)
        return _keeping_products(project, [heads], self.rounds_weights, n_shrinking=1)
