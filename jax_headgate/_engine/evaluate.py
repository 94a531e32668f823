"""The sweep loop: the effect of each gate configuration on each example."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from .._stages import Chain, Scope
from .batch import Batch
from .chunks import Chunk, deal, plan
from .configs import Configs
from .experiment import Experiment
from .journal import digest
from .runtime import Worker

# Each first position compiles its own programs, so neighbouring ones share.
_POSITION_GROUPS = 8


@dataclass(frozen=True)
class Effects:
    baseline: np.ndarray
    """`(examples,)`."""
    per_example: np.ndarray
    """`(configs, examples)`, ablated minus baseline."""


def evaluate(
    experiment: Experiment, configs: Configs, examples: Sequence[int] | None = None, label: str = "ablating"
) -> Effects:
    """Run every configuration on `examples` (all by default). `label` titles the progress bar."""
    source, runtime = experiment._source, experiment._runtime
    wanted = list(range(len(source.examples)) if examples is None else examples)
    firsts = np.zeros(len(configs), int)
    if source.causal and configs.by_position:
        step = max(2, -(-len(source.positions) // _POSITION_GROUPS))
        firsts = configs.first_positions() // step * step

    jobs: list[tuple[Scope, Chain]] = []
    for first in np.unique(firsts).tolist():
        scope = runtime.scope(
            wanted, by_example=configs.by_example, by_position=configs.by_position, first_position=first
        )
        jobs += [(scope, chain) for chain in source.chains(scope)]
    runtime.require(max(chain.kept_bytes + chain.working_bytes for _, chain in jobs))

    baseline = np.zeros(len(source.examples), np.float32)
    effects = np.zeros((len(configs), len(source.examples)), np.float32)
    n_parts = runtime.parts(len(jobs))
    name = digest(*vars(configs).values())

    def work(worker: Worker, job: int, parts: list[int]) -> bool:
        scope, chain = jobs[job]
        batch = Batch(source, chain, worker)
        if runtime.latest is not None:
            if runtime.latest.get(worker, (None,))[0] != (scope, job):
                runtime.latest[worker] = (scope, job), batch
            batch = runtime.latest[worker][1]
            chain = batch.chain
        key = digest(name, chain.examples, scope.first_position)
        known = runtime.recall(key)
        if known is None:
            known = [batch.metric(batch.baseline[chain.output]), _starts(batch, configs)]
            runtime.remember(key, known)
        before, starts = known
        if 0 in parts and scope.first_position == firsts.min():
            baseline[chain.examples] = before

        starts = np.where(firsts == scope.first_position, starts, len(batch.sites))
        # Two chunks are in flight, so that the device never waits for the host.
        fit = (runtime.memory - chain.kept_bytes) // (2 * chain.working_bytes)
        at_once, lanes = (2, worker.lanes) if fit > 0 else (1, 1)
        widest = min(runtime.rows // chain.rows, fit, len(configs) // n_parts)
        chunks = plan(starts, len(batch.sites), chain.rows, widest, runtime.overhead)
        total = sum(chunk.cost for chunk in chunks)
        mine = [chunk for chunk, part in zip(chunks, deal(chunks, n_parts)) if part in parts]

        def record(chunk: Chunk, after: np.ndarray) -> None:
            with np.errstate(invalid="ignore"):
                effects[np.ix_(chunk.configs, chain.examples)] = after - before
            bar.update(chunk.cost / total / runtime.local_share)

        def land(chunk: Chunk, output: Any) -> None:
            after = np.atleast_2d(batch.metric(output))[: len(chunk.configs)]
            runtime.remember(digest(key, chunk.configs), [after])
            record(chunk, after)

        def lane(queue: Iterator[Chunk]) -> None:
            flying: deque[tuple[Chunk, Any]] = deque()
            for chunk in takewhile(lambda _: not runtime.stop.is_set(), queue):
                flying.append((chunk, batch.launch(configs, chunk)))
                if len(flying) * lanes >= at_once:
                    land(*flying.popleft())
            while flying:
                land(*flying.popleft())

        waiting = []
        for chunk in mine:
            if known := runtime.recall(digest(key, chunk.configs)):
                record(chunk, known[0])
            else:
                waiting.append(chunk)
        if waiting:
            batch.baseline  # noqa: B018 (once, before the lanes all ask for it)
            runtime.in_threads(lane, [iter(waiting)] * min(lanes, len(waiting)))
        return bool(mine)

    with runtime.bar(label, len(jobs)) as bar:
        runtime.share(len(jobs), work)
    baseline, effects = runtime.combine(baseline, effects)
    # Configurations that were not run differ by nothing from the baseline, unless that is not a number.
    effects[:, ~np.isfinite(baseline)] = np.nan
    return Effects(baseline[wanted], effects[:, wanted])


def _starts(batch: Batch, configs: Configs) -> np.ndarray:
    """The first site that each configuration changes; the number of sites if it changes none."""
    starts = np.full(len(configs), len(batch.sites))
    movable = batch.movable(configs.by_position)
    for index, site in reversed(list(enumerate(batch.sites))):
        starts[configs.touches(site.layer, movable[index])] = index
    return starts
