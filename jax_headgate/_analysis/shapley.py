"""What is each head's fair share of what a group of heads does together?"""

import math
from typing import NamedTuple

import numpy as np

from .._engine import Evaluation, Runner
from .._experiment import Experiment, running
from .._parts import HeadNames
from .._scores import Analysis, Finding, ScoreData, Scores, reading, register
from .._support.arguments import public
from . import sets
from .results import standard_error, summarise_each
from .targets import Targets


class Shapley(Analysis):
    name = "shapley"
    title = "Shapley value of each {unit}"
    ablated = "In each trial, a subset of the studied {unit}s"
    meaning = (
        "A Shapley value is {a_unit}'s share of the effect of {ablating} all the studied {unit}s. It is the change in "
        "the metric when its turn comes, averaged over the orders in which they could be {ablated} one by one."
    )
    contrast = "Shapley share of {ablated} - baseline"
    value_heading = "Shapley value"
    format_version = 1
    may_estimate = True
    distinguishing_settings = ("heads",)

    def findings(self, scores: ScoreData) -> list[Finding]:
        total = reading.number_found(scores, "total", f"effect of all these {scores.layout.unit}s together")
        return total + super().findings(scores)

    def explanations(self, scores: ScoreData) -> list[str]:
        if scores.exact.any() or "samples" not in scores.settings:
            return super().explanations(scores)
        sampling = (
            f"The values are estimates from {scores.settings['samples']:,} random orders, since there are too many to "
            "try them all. Their intervals allow for that."
        )
        return [sampling, *super().explanations(scores)]


_SHAPLEY = register(Shapley())
# The number of runs, and the number of gates in each run, both grow with the size of the group.
_MOST_PLAYERS = 10_000


class _ShapleyValues(NamedTuple):
    runs: Evaluation
    """The subsets that were ablated. The last of them is the whole group."""
    values: np.ndarray
    """The Shapley values, as `(heads, examples)`."""
    sampling_error: np.ndarray
    """The standard error that sampling adds to each head's mean value."""


@public()
def shapley(experiment: Experiment, heads: HeadNames | None = None, *, samples: int = 32, seed: int = 0) -> Scores:
    """Find the mean effect of ablating each of `heads`, over the orders in which they could all be ablated.

    >>> scores = hg.shapley(experiment, "0.1,1.2,2.3")
    >>> bool(np.isclose(np.nansum(scores.effect), scores.details["total"]))
    True

    Args:
        experiment: the model, with its examples, metric and ablation.
        heads: the names or patterns of the group. By default, it is all heads.
        samples: how many random orders to try, half of them the reverse of the others. That takes about
            `samples * len(heads)` runs. If trying every subset takes no more, that is done, and the values are exact.
        seed: it draws the orders.

    Returns:
        `Scores` whose `effect` is `(layers, heads)`, and sums to the effect of ablating the whole group, which is
        `details["total"]`. Its `stderr` includes any sampling error, which `details["sampling_stderr"]` gives alone.
    """
    if samples < 4 or samples % 2:
        raise ValueError(f"samples must be even and at least 4, since orders come in pairs; not {samples}")
    with running(experiment) as runner:
        targets = Targets.named(runner, heads, least=1)
        count = len(targets)
        if count > _MOST_PLAYERS:
            raise ValueError(f"Shapley values are for at most {_MOST_PLAYERS:,} parts, not {count:,}: name a group")
        exact = 2**count <= samples * count
        runs, values, sampling = _every_subset(runner, targets) if exact else _sampled(runner, targets, samples, seed)
        names = targets.names
        return summarise_each(
            runner,
            _SHAPLEY,
            targets,
            runs.baseline,
            values.astype(np.float32),
            exact=exact,
            stderr=np.hypot(standard_error(values), sampling),
            settings={"heads": names, "samples": samples, "seed": seed},
            details={
                "total": float(runs.per_example[-1].mean()),
                "sampling_stderr": dict(zip(names, sampling.tolist())),
            },
        )


def _every_subset(runner: Runner, heads: Targets) -> _ShapleyValues:
    count = len(heads)
    off = (np.arange(2**count)[:, None] >> np.arange(count)) % 2 == 1
    runs = sets.without(runner, heads, off, label="shapley")
    # For each size, this is the fraction of orders in which a head comes straight after one particular subset.
    share = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)] + [0])
    # A subset counts for each head in it, and against each head outside it.
    sizes = off.sum(1, keepdims=True)
    weights = np.where(off, share[sizes - 1], -share[sizes])
    return _ShapleyValues(runs, weights.T @ runs.per_example, np.zeros(count))


def _sampled(runner: Runner, heads: Targets, samples: int, seed: int) -> _ShapleyValues:
    count = len(heads)
    # Each row says when each head's turn comes in one order. Errors in an order and its reverse tend to cancel.
    drawn = np.random.default_rng(seed).permuted(np.tile(np.arange(count), (samples // 2, 1)), axis=1)
    turn = np.concatenate([drawn, count - 1 - drawn])
    off = turn[:, None] < np.arange(count + 1)[:, None]
    runs = sets.without(runner, heads, off.reshape(-1, count), label="shapley")

    by_turn = np.diff(runs.per_example.reshape(samples, count + 1, -1), axis=1)
    by_head = np.take_along_axis(by_turn, turn[..., None], axis=1)
    by_pair = by_head.reshape(2, samples // 2, count, -1).mean(0)
    return _ShapleyValues(runs, by_pair.mean(0), standard_error(by_pair.mean(-1).T))
