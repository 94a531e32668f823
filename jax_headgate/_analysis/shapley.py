"""Each head's fair share of what a group of heads does together."""

import math

import numpy as np

from .._engine import Experiment
from .._layout import HeadNames
from .._scores import Scores
from . import sets
from .results import HEAD_AXES, head_map, scores, standard_error


def shapley(experiment: Experiment, heads: HeadNames | None = None, *, samples: int = 32, seed: int = 0) -> Scores:
    """The mean effect of ablating each of `heads` (all by default), over orders of ablating them all.

    The values sum to the effect of ablating the whole group, `details["total"]`. `samples` random orders
    are drawn, each with its reverse, at about `samples * len(heads)` runs. If trying every subset takes no
    more, that is done and the values are exact. Otherwise `stderr` includes the sampling error, which
    `details["sampling_stderr"]` gives alone.
    """
    if samples < 4 or samples % 2:
        raise ValueError(f"samples must be even and at least 4, since orders come in pairs; not {samples}")
    chosen = sets.chosen(experiment, heads, least=1)
    count = len(chosen)
    exact = 2**count <= samples * count
    if exact:
        off = (np.arange(2**count)[:, None] >> np.arange(count)) % 2 == 1
        found = sets.without(experiment, chosen, off, label="shapley")
        # A subset counts for each head in it, and against each head outside it.
        share = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)] + [0])
        sizes = off.sum(1, keepdims=True)
        values = np.where(off, share[sizes - 1], -share[sizes]).T @ found.per_example
        sampling = np.zeros(count)
    else:
        drawn = np.random.default_rng(seed).permuted(np.tile(np.arange(count), (samples // 2, 1)), axis=1)
        turn = np.concatenate([drawn, count - 1 - drawn])
        off = turn[:, None] < np.arange(count + 1)[:, None]
        found = sets.without(experiment, chosen, off.reshape(-1, count), label="shapley")
        steps = np.diff(found.per_example.reshape(samples, count + 1, -1), axis=1)
        by_pair = np.take_along_axis(steps, turn[..., None], axis=1).reshape(2, samples // 2, count, -1).mean(0)
        values, sampling = by_pair.mean(0), standard_error(by_pair.mean(-1).T)

    studied = ~np.isnan(head_map(experiment, chosen, np.zeros(count)))
    names = [experiment.layout.name(*head) for head in chosen]
    return scores(
        experiment,
        "shapley",
        HEAD_AXES,
        found.baseline,
        head_map(experiment, chosen, values.astype(np.float32)),
        exact=studied & exact,
        stderr=head_map(experiment, chosen, np.hypot(standard_error(values), sampling)),
        settings={"heads": names, "samples": samples, "seed": seed},
        details={
            "total": float(found.per_example[-1].mean()),
            "sampling_stderr": dict(zip(names, sampling.tolist())),
        },
    )
