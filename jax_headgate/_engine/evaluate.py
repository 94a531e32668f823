"""The sweep loop: the effect of each gate configuration on each example."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from .._stages import Chain, Scope, Source
from .batch import Batch
from .chunks import Chunk, deal, plan
from .configs import Configs
from .experiment import Experiment
from .journal import digest
from .runtime import Runtime, Worker

# Configurations are grouped by the first position that they gate, so that the tokens before it need not run.
# Each group has shapes of its own, and so about seven programs.
_POSITION_GROUPS = 4
# More would gain nothing, and would be lost to an interruption.
_MOST_IN_FLIGHT = 16


@dataclass(frozen=True)
class Effects:
    baseline: np.ndarray
    """`(examples,)`."""
    per_example: np.ndarray
    """`(configs, examples)`, ablated minus baseline."""


@dataclass(frozen=True)
class _Job:
    """One batch of examples, under the configurations of one group."""

    scope: Scope
    chain: Chain
    members: np.ndarray
    """`(configs,)`: true for those of the group."""


def evaluate(
    experiment: Experiment, configs: Configs, examples: Sequence[int] | None = None, label: str = "ablating"
) -> Effects:
    """Run every configuration on `examples` (all by default). `label` titles the progress bar."""
    source, runtime = experiment._source, experiment._runtime
    wanted = list(range(len(source.examples)) if examples is None else examples)
    scope = runtime.scope(wanted, by_example=configs.by_example, by_position=configs.by_position, forward_only=True)
    jobs = _jobs(source, scope, configs)
    runtime.require(max(job.chain.least_bytes for job in jobs))

    baseline = np.zeros(len(source.examples), np.float32)
    effects = np.zeros((len(configs), len(source.examples)), np.float32)
    n_parts = runtime.parts(len(jobs))
    name = digest(*vars(configs).values())
    layout = source.layout

    def work(worker: Worker, index: int, parts: list[int]) -> bool:
        job = jobs[index]
        batch = Batch(layout, job.chain, worker, runtime.memory)
        if runtime.latest is not None:
            if runtime.latest.get(worker, (None,))[0] != (job.scope, index):
                runtime.latest[worker] = (job.scope, index), batch
            batch = runtime.latest[worker][1]
        run = _Run(runtime, batch, configs, digest(name, job.chain.examples, job.scope.first_position))

        chunks = run.plan(job.members, n_parts)
        total_cost = sum(chunk.cost for chunk in chunks)
        mine = [chunk for chunk, part in zip(chunks, deal(chunks, n_parts)) if part in parts]

        def record(chunk: Chunk, after: np.ndarray) -> None:
            with np.errstate(invalid="ignore"):
                effects[np.ix_(chunk.configs, job.chain.examples)] = after - run.before
            bar.update(chunk.cost / total_cost / runtime.local_share)

        run.complete(mine, record)
        if 0 in parts and job.scope == jobs[0].scope:
            baseline[job.chain.examples] = run.before
        return bool(mine)

    with runtime.bar(label, len(jobs)) as bar:
        runtime.share(len(jobs), work)
    baseline, effects = runtime.combine(baseline, effects)
    # Configurations that were not run differ by nothing from the baseline, unless that is not a number.
    effects[:, ~np.isfinite(baseline)] = np.nan
    return Effects(baseline[wanted], effects[:, wanted])


def _jobs(source: Source, scope: Scope, configs: Configs) -> list[_Job]:
    chains = source.chains(scope)
    if not (source.causal and configs.by_position):
        return [_Job(scope, chain, np.ones(len(configs), bool)) for chain in chains]

    # Before a counterfactual first differs, nothing runs anyway: spend the groups on the positions after it.
    lowest = min(_first_movable(chain, configs.n_positions) for chain in chains)
    step = max(1, math.ceil((configs.n_positions - lowest) / _POSITION_GROUPS))
    groups = np.maximum(configs.first_positions() - lowest, 0) // step
    jobs = []
    for group in np.unique(groups).tolist():
        narrowed = replace(scope, first_position=lowest + group * step) if group else scope
        jobs += [_Job(narrowed, chain, groups == group) for chain in (source.chains(narrowed) if group else chains)]
    return jobs


def _first_movable(chain: Chain, n_positions: int) -> int:
    """The first position at which a gate could change anything."""
    first = n_positions
    for site in chain.sites:
        movable = site.position >= 0 if site.may_differ is None else (site.position >= 0) & site.may_differ
        first = int(site.position.min(initial=first, where=movable))
    return first


def _is_ready(array: jax.Array) -> bool:
    return array.is_ready()  # type: ignore[attr-defined,unused-ignore]


class _Run:
    """One job on one worker. What the journal holds is recalled; the rest is computed, and added to it."""

    def __init__(self, runtime: Runtime, batch: Batch, configs: Configs, name: bytes) -> None:
        self._runtime, self._batch, self._configs, self._name = runtime, batch, configs, name
        self._spare_bytes = runtime.memory - batch.kept_bytes

    @cached_property
    def before(self) -> np.ndarray:
        """The baseline's metric. It is first read after the chunks are launched, since reading it waits."""
        batch = self._batch
        return self._recalled("baseline", lambda: batch.metric(batch.baseline[batch.chain.output]))

    def plan(self, members: np.ndarray, n_parts: int) -> list[Chunk]:
        runtime, chain, n_sites = self._runtime, self._batch.chain, len(self._batch.sites)
        starts = np.where(members, self._recalled("starts", self._starts), n_sites)
        # With room for two chunks, the device need never wait for the host.
        fit = self._spare_bytes // (2 * chain.working_bytes)
        widest = min(runtime.rows // chain.rows, fit, len(self._configs) // n_parts)
        return plan(starts, n_sites, chain.rows, widest, runtime.overhead)

    def complete(self, chunks: list[Chunk], record: Callable[[Chunk, np.ndarray], None]) -> None:
        """Call `record` with each chunk and its `(configs, examples)` metric."""
        runtime, batch = self._runtime, self._batch
        waiting = []
        for chunk in chunks:
            if known := runtime.recall(digest(self._name, chunk.configs)):
                record(chunk, known[0])
            else:
                waiting.append(chunk)
        if not waiting:
            return

        room = max(1, self._spare_bytes // (batch.chain.working_bytes * max(chunk.width for chunk in waiting)))
        n_lanes = min(batch.worker.lanes, room, len(waiting))
        # Lanes already keep each other's device busy.
        most_in_flight = 1 if n_lanes > 1 else min(room, _MOST_IN_FLIGHT)

        def land(chunk: Chunk, output: jax.Array) -> None:
            after = np.atleast_2d(batch.metric(output))[: len(chunk.configs)]
            runtime.remember(digest(self._name, chunk.configs), [after])
            record(chunk, after)

        def lane(queue: Iterator[Chunk]) -> None:
            flying: deque[tuple[Chunk, jax.Array]] = deque()
            for chunk in queue:
                if runtime.stop.is_set():
                    break
                output = batch.launch(self._configs, chunk)
                output.copy_to_host_async()
                flying.append((chunk, output))
                while flying and (len(flying) >= most_in_flight or _is_ready(flying[0][1])):
                    land(*flying.popleft())
            while flying:
                land(*flying.popleft())

        # Launched once, before the lanes all ask for it.
        batch.baseline[batch.chain.output].copy_to_host_async()
        runtime.in_threads(lane, [iter(waiting)] * n_lanes)

    def _starts(self) -> np.ndarray:
        """The first site that each configuration changes; the number of sites if it changes none."""
        sites = self._batch.sites
        starts = np.full(len(self._configs), len(sites))
        movable = self._batch.movable(self._configs.n_positions)
        for index in reversed(range(len(sites))):
            starts[self._configs.touches(sites[index].layer, movable[index])] = index
        return starts

    def _recalled(self, what: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        key = digest(self._name, what)
        known = self._runtime.recall(key)
        if known is None:
            known = [compute()]
            self._runtime.remember(key, known)
        return known[0]
