"""One chain on one worker: its baseline, and the reruns that start from it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._heads import blend
from .._stages import Chain, Key, Site, Source, Stage, bind, compiled, run, site_gates
from .chunks import Chunk
from .configs import Configs
from .runtime import Worker


class Batch:
    def __init__(self, source: Source, chain: Chain, worker: Worker) -> None:
        self.source, self.chain, self.worker = source, chain, worker
        self.sites = [step for step in chain.steps if isinstance(step, Site)]
        self.fixed_steps: list[Stage | Site] = []
        self.gated_steps: list[Stage | Site] = []
        self.gated_keys: set[Key] = set()
        for step in chain.steps:
            if isinstance(step, Site) or self.gated_keys.intersection(step.reads):
                self.gated_steps.append(step)
                self.gated_keys.update(step.writes)
            else:
                self.fixed_steps.append(step)
        self._last_read = {key: step for step in self.gated_steps for key in step.reads}

    @cached_property
    def fixed(self) -> dict[Key, Any]:
        """The values that no gate can change."""
        given = dict(zip(self.chain.given, self.worker.place(list(self.chain.given.values()))))
        return run(self.fixed_steps, given, keep={*self._last_read, self.chain.output})

    @cached_property
    def baseline(self) -> dict[Key, Any]:
        return run(self.gated_steps, self.fixed)

    def metric(self, output: jax.Array) -> np.ndarray:
        """An output without its padding, on the host."""
        return np.asarray(output, np.float32)[..., : len(self.chain.examples)]

    def head_numbers(self, site: Site) -> list[int]:
        return list(self.source.layout.layers[site.layer].heads)

    def movable(self, by_position: bool) -> np.ndarray:
        """`(sites, heads, positions or 1)`: false where the head is absent, or already equals its reference.

        A gate there changes nothing while all before it is unchanged, so it is not run and its effect is
        exactly zero.
        """
        n_positions = len(self.source.positions) if by_position else 1
        movable = np.zeros((len(self.sites), self.source.layout.shape[1], n_positions), bool)
        values = self.baseline
        flags = [None if s.reference is None else _differs(values[s.heads], values[s.reference]) for s in self.sites]
        for index, (site, flag) in enumerate(zip(self.sites, jax.device_get(flags))):
            shape = values[site.heads].shape[:-1]
            differs = np.broadcast_to(True if flag is None else flag, shape)
            position = np.broadcast_to(site.position if by_position else 0, shape[:-1])
            *tokens, heads = np.nonzero(differs & (position >= 0)[..., None])
            movable[index, np.array(self.head_numbers(site), int)[heads], position[tuple(tokens)]] = True
        return movable

    def launch(self, configs: Configs, chunk: Chunk) -> jax.Array:
        """Start a chunk's rerun, and return its output: `(width, examples)`, or `(examples,)` at width 1."""
        indices = np.resize(chunk.configs, chunk.width)
        first = self.sites[chunk.start]
        values = dict(self.baseline)
        changed: set[Key] = set()
        for step in self.gated_steps[self.gated_steps.index(first) :]:
            gates = configs.gates(indices, step.layer) if isinstance(step, Site) else None
            if gates is None and changed.isdisjoint(step.reads):
                continue
            if isinstance(step, Site):
                results = self._gate(step, values, changed, gates, configs, indices)
            else:
                results = self._compute(step, values, changed, chunk.width)
            values.update(zip(step.writes, results))
            changed.update(step.writes)
            for key in step.reads:
                if self._last_read[key] is step and key != self.chain.output:
                    values.pop(key, None)
        return values[self.chain.output]

    def _gate(
        self,
        site: Site,
        values: dict[Key, Any],
        changed: set[Key],
        gates: np.ndarray | None,
        configs: Configs,
        indices: np.ndarray,
    ) -> Sequence[Any]:
        wide = len(indices) > 1
        if gates is None and site.projection is None:
            return [values[site.heads]]
        if gates is not None:
            gates = site_gates(site, gates[:, self.head_numbers(site)])
        fn, args = bind(site, values, gates if wide or gates is None else gates[0])
        if site.projection is not None and site.heads not in changed:
            heads = configs.only_heads(indices, site.layer)
            if heads is not None and np.isin(heads, self.head_numbers(site)).all():
                slots = np.searchsorted(self.head_numbers(site), heads).astype(np.int32)
                program = compiled(_project_change, (None, 0, None, None, None, 0) if wide else None)
                return program(*args, values[site.result], slots if wide else slots[0])
        axes = (0 if site.heads in changed else None, None if gates is None else 0, None, None)
        return compiled(fn, axes if wide else None)(*args)

    def _compute(self, stage: Stage, values: dict[Key, Any], changed: set[Key], width: int) -> Sequence[Any]:
        fn, args = bind(stage, values)
        if width == 1:
            return compiled(fn)(*args)
        # A stage is entered with its residual stream unchanged, and passed through with it changed.
        # Copying such an input lets both cases share one program.
        sizes = {_size(values[key]) // width for key in stage.reads if key in changed}
        axes: list[int | None] = []
        for index, key in enumerate(stage.reads):
            copy = key not in changed and key in self.streams and _size(args[index]) in sizes
            if copy:
                args[index] = _repeat(width)(args[index])
            axes.append(0 if copy or key in changed else None)
        return compiled(fn, tuple(axes))(*args)

    @cached_property
    def streams(self) -> set[Key]:
        """The keys read in a place where this stage, or one with the same program, reads a gated value."""
        stages = [step for step in self.gated_steps if isinstance(step, Stage)]
        slots = {(s.fn, i) for s in stages for i, key in enumerate(s.reads) if key in self.gated_keys}
        return {key for s in stages for i, key in enumerate(s.reads) if (s.fn, i) in slots}


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@lru_cache(maxsize=64)
def _repeat(width: int) -> Any:
    return jax.jit(lambda tree: jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, (width,)), tree))


@jax.jit
def _differs(heads: jax.Array, reference: jax.Array) -> jax.Array:
    return (heads != jnp.broadcast_to(reference.astype(heads.dtype), heads.shape)).any(axis=-1)


def _project_change(
    heads: jax.Array,
    gates: jax.Array,
    reference: Any,
    projection: jax.Array,
    before: jax.Array,
    slot: jax.Array,
) -> tuple[jax.Array]:
    """A site's result when only the head in `slot` is gated, from the baseline's result `before`."""
    head = heads[..., slot, :].astype(jnp.float32)
    if reference is not None:
        reference = reference[..., slot, :]
    change = (blend(head, gates[..., slot], reference) - head).astype(heads.dtype)
    added = jnp.tensordot(change, projection[slot], 1, precision="highest", preferred_element_type=jnp.float32)
    return ((before.astype(jnp.float32) + added).astype(before.dtype),)
