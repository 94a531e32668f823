"""A sweep as one pure JAX program, whose size grows only in proportion to the depth of the model.

The baseline is run once. A loop then goes over chunks of configurations, each of which ablates single units of one row.
In its body, every step that a gate can reach stands under a branch on that row:

    a run of stages    the row comes before it: rerun it under `vmap`         otherwise: copy its baseline
    a site             it is of this row: gate the baseline's heads           otherwise: as for a run of stages

The row is the loop's own counter. It does not depend on any `vmap` of the caller's, so a branch stays a branch there,
and the layers before the ablated one cost nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._chains.calls import as_stages, fuse, program_of, run
from .._chains.stages import Chain, GatesOf, Key, OnlyHeadOf, Site, Stage, examples_of
from .._parts import Layout
from .._support.pytrees import PyTree
from .configs import EVERYWHERE, Sparse
from .devices import ProductCosts

_Values = dict[Key, PyTree]


class _Chunk(NamedTuple):
    """Some configurations that each ablate one unit of one row. A stack of chunks has one more axis in front."""

    row: PyTree
    columns: PyTree
    """For each configuration, the index of its unit within the row."""
    at: PyTree
    """For each configuration, a row of `Sparse.position_table`, or `EVERYWHERE`."""


@dataclass(frozen=True)
class _Rerun:
    """Stages that are skipped or rerun together."""

    stages: Sequence[Stage]
    after_rows: np.ndarray
    """A mask of the rows whose gates can change what these stages read."""
    site: Site | None = None
    """If the stages are an ungated site, that site. It is gated in the chunks of its own row."""


def single_effects(chain: Chain, layout: Layout, configs: Sparse, memory: int) -> jax.Array:
    """Compute the effect of each configuration on a chain's examples, as `(configs, examples)`.

    Args:
        chain: a chain, whose arrays may be tracers.
        layout: the layout of its gates.
        configs: configurations that each set one gate to 0.
        memory: the bytes that the chain and one chunk may take.
    """
    baseline = _in_turn(chain) if chain.slices_weights else run(chain.calls, chain.given)
    before = baseline[chain.output][: len(chain.examples)]
    width = _chunk_width(chain, configs.rows, memory)
    chunks, slots = _in_chunks(configs, width)
    body = _ChunkProgram(chain, layout, configs, baseline, width)

    # A gradient then keeps only the baseline, and runs each chunk again.
    after = jax.lax.map(jax.checkpoint(body.run, prevent_cse=False), chunks)
    effects = jax.lax.collapse(after, 0, 2)[slots, : len(chain.examples)] - before[None]
    return jnp.where(jnp.isfinite(before)[None], effects, jnp.nan)


def _in_turn(chain: Chain) -> _Values:
    """Run the baseline so that only one call's slices of stacked weights exist at a time.

    The slices depend on no activation, so XLA would make all of them first, which copies the whole model. It moves
    nothing out of a branch, and cannot see that this one is always taken.
    """
    values, always = dict(chain.given), jax.lax.optimization_barrier(jnp.ones((), bool))
    for call in chain.calls:
        stage = fuse(as_stages(call, ()))
        compute = partial(program_of(stage, traced=True), *(values[key] for key in stage.reads))
        if all(isinstance(step, Site) for step in call):
            results = compute()
        else:
            results = jax.lax.cond(always, compute, partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(compute)))
        values.update(zip(stage.writes, results))
    return values


def _chunk_width(chain: Chain, rows: np.ndarray, memory: int) -> int:
    """Choose how many configurations run together. A chunk that is not full costs as much as one that is."""
    costs, counts = ProductCosts.of(jax.default_backend()), np.unique(rows, return_counts=True)[1]
    fit_in_memory = (memory - chain.kept_bytes) // max(1, chain.working_bytes)
    widest = max(1, min(costs.rows // chain.rows, fit_in_memory, counts.max()))

    def cost(width: int) -> int:
        return sum(math.ceil(count / width) for count in counts) * (costs.overhead + width * chain.rows)

    return min(range(1, widest + 1), key=cost)


def _in_chunks(configs: Sparse, width: int) -> tuple[_Chunk, np.ndarray]:
    """Return a stack of chunks, and each configuration's index among all their slots."""
    members: list[np.ndarray] = []
    slots = np.zeros(len(configs), np.int32)
    for row in np.unique(configs.rows):
        own = np.flatnonzero(configs.rows == row)
        slots[own] = sum(map(len, members)) + np.arange(len(own))
        members.append(np.pad(own, (0, -len(own) % width), mode="edge"))
    table = np.concatenate(members).reshape(-1, width)
    arrays = configs.rows[table[:, 0]], configs.columns[table], configs.at[table]
    return _Chunk(*(array.astype(np.int32) for array in arrays)), slots


class _ChunkProgram:
    """The body of the loop."""

    def __init__(self, chain: Chain, layout: Layout, configs: Sparse, baseline: _Values, width: int) -> None:
        self._chain, self._layout, self._configs, self._baseline, self._width = chain, layout, configs, baseline, width
        self._is_swept = np.isin(np.arange(len(layout)), configs.rows)
        self._reruns = self._plan()

    def run(self, chunk: _Chunk) -> jax.Array:
        """Return the chain's output under each configuration of a chunk."""
        # These values have a first axis of configurations. All others are read from the baseline.
        varied: _Values = {}
        for index, rerun in enumerate(self._reruns):
            later = {key for other in self._reruns[index + 1 :] for stage in other.stages for key in stage.reads}
            writes = [
                key for stage in rerun.stages for key in stage.writes if key in later or key == self._chain.output
            ]
            if writes:
                varied.update(zip(writes, self._step(rerun, writes, chunk, varied)))
        return varied[self._chain.output] if self._chain.output in varied else self._copies([self._chain.output])[0]

    def _plan(self) -> list[_Rerun]:
        """Group the steps that a swept row can reach, and that the output needs."""
        no_rows = np.zeros(len(self._layout), bool)
        reached_by: dict[Key, np.ndarray] = {}
        reruns: list[_Rerun] = []
        for stage, site in self._needed_steps():
            after_rows = no_rows.copy()
            for key in stage.reads:
                after_rows |= reached_by.get(key, no_rows)
            own_rows = after_rows.copy()
            if site is not None:
                own_rows[site.layer] = True
            if not own_rows.any():
                continue
            reached_by.update(dict.fromkeys(stage.writes, own_rows))
            # Stages stay under one branch for as long as the same rows reach them.
            if site is None and reruns and reruns[-1].site is None and (reruns[-1].after_rows == after_rows).all():
                reruns[-1] = _Rerun([*reruns[-1].stages, stage], after_rows)
            else:
                reruns.append(_Rerun([stage], after_rows, site))
        return reruns

    def _needed_steps(self) -> list[tuple[Stage, Site | None]]:
        """List the stages that the output needs, each with the swept site that it stands for, if it does.

        A row's first site gates the baseline's heads, so its reference need never be computed again. A later site of
        the same row gates heads that have changed, and so is always run with its gates.
        """
        first_sites = {site.layer: site for site in reversed(self._chain.sites)}
        needed, steps = {self._chain.output}, list[tuple[Stage, Site | None]]()
        for step in reversed(self._chain.steps):
            if needed.isdisjoint(step.writes):
                continue
            if not isinstance(step, Site):
                steps.append((step.again(), None))
            elif not self._is_swept[step.layer]:
                steps.append((step.ungated().again(), None))
            else:
                steps.append((step.ungated().again() if first_sites[step.layer] is step else step.gated(), step))
            needed.update(steps[-1][0].reads)
        return steps[::-1]

    def _step(self, rerun: _Rerun, writes: list[Key], chunk: _Chunk, varied: _Values) -> Sequence[PyTree]:
        """Compute `writes` for a chunk, under a branch on its row: by copying the baseline, gating it, or rerunning."""
        site, is_reached = rerun.site, jnp.asarray(rerun.after_rows)[chunk.row]
        copy = partial(self._copies, writes)
        if site is None:
            again = partial(self._mapped, rerun.stages, writes, varied)
            return again() if (rerun.after_rows == self._is_swept).all() else jax.lax.cond(is_reached, again, copy)

        is_own_row = chunk.row == site.layer
        gates = self._gates(site, chunk)
        if GatesOf(site) in rerun.stages[0].reads:
            # This is a later site of its row, which `_needed_steps` always runs with its gates.
            gated = partial(self._mapped, rerun.stages, writes, varied | gates)
            return jax.lax.cond(is_reached | is_own_row, gated, copy)
        if site.carried:
            # An ungated site of edges writes nothing. Both branches must write the same, so here it writes zeros.
            gated = partial(self._mapped, [site.gated_in_one_head(())], writes, gates)
            return jax.lax.cond(is_own_row, gated, partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(gated)))

        branches: list[Callable[[], Sequence[PyTree]]] = [copy, partial(self._mapped, [site.gated()], writes, gates)]
        if rerun.after_rows.any():
            branches.append(partial(self._mapped, rerun.stages, writes, varied))
        return jax.lax.switch(jnp.where(is_own_row, 1, jnp.where(is_reached, 2, 0)), branches)

    def _mapped(self, stages: Sequence[Stage], writes: list[Key], varied: _Values) -> list[PyTree]:
        """Run some stages for each configuration."""
        fused = fuse(stages, writes)
        axes = tuple(0 if key in varied else None for key in fused.reads)
        arguments = [varied[key] if key in varied else self._baseline[key] for key in fused.reads]
        return list(program_of(fused, axes, traced=True)(*arguments))

    def _copies(self, keys: list[Key]) -> list[PyTree]:
        """Repeat some of the baseline's values for each configuration."""
        return jax.tree.map(lambda x: jax.lax.broadcast(x, (self._width,)), [self._baseline[key] for key in keys])

    def _gates(self, site: Site, chunk: _Chunk) -> _Values:
        """Make a site's `(configs, *tokens, head)` gates, which are all 1 in a chunk of another row."""
        n_heads, token_axes = len(self._layout.layers[site.layer].heads), range(1, 1 + site.position.ndim)
        is_ablated = (chunk.columns[:, None] == jnp.arange(n_heads)[None]) & (chunk.row == site.layer)
        is_ablated = jnp.expand_dims(is_ablated, token_axes)
        if self._configs.by_position:
            example = examples_of(site) if self._configs.by_example else np.zeros((1,) * site.position.ndim, np.int32)
            wanted = jnp.asarray(self._configs.position_table, jnp.int32)[chunk.at][:, example]
            is_everywhere = jnp.expand_dims(chunk.at == EVERYWHERE, token_axes)
            acts = jnp.where(is_everywhere, site.position[None] >= 0, site.position[None] == wanted)
            is_ablated &= acts[..., None]
        gates = jnp.where(is_ablated, jnp.float32(0), jnp.float32(1))
        return {GatesOf(site): gates, OnlyHeadOf(site): jnp.minimum(chunk.columns, n_heads - 1)}
