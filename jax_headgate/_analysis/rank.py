"""Which heads matter most, when a full sweep would take too long?"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from .._engine import Runner, ZeroGradient
from .._experiment import Experiment, running
from .._metrics import metric_of
from .._parts import HeadNames
from .._parts.edges import EdgeLayout
from .._scores import Scores
from .._support.arguments import public
from . import screening
from .rank_words import RANK, check_of_estimates
from .results import summarise_each
from .shortlist import shortlist
from .slopes import edge_slopes, is_flat, path_levels
from .targets import Targets, listed_names, only_setting

# By default, this many candidates are checked for each of the `top`. Checking an edge costs far less, beside its
# gradient, than checking a head does. The effects of neurons lie close together, so they need more still.
_CANDIDATE_HEADS, _CANDIDATE_EDGES, _CANDIDATES_IN_WIDE_ROWS = 2.5, 10, 20
# Without screening, this share of the candidates is chosen by the gradient alone.
_STEEPEST_SHARE = 0.6
_MOST_LISTED = 100_000
_STEPS_IF_FLAT = 4
# The metric may be flat if all the estimates together are at most this share of the effects that were measured.
_LITTLE_SHARE = 0.1


@dataclass
class _Ranking:
    """What is known so far of each target."""

    targets: Targets
    effect: np.ndarray
    per_example: np.ndarray
    """This is NaN for a target of which only the mean is estimated."""
    exact: np.ndarray
    baseline: np.ndarray
    turn: np.ndarray | None = None
    """Each target's turn to be measured, if the estimator has settled that."""
    first_estimates: np.ndarray = field(init=False)
    """The gradient's estimates, before any effect was measured."""

    def __post_init__(self) -> None:
        self.first_estimates = self.effect.copy()

    def measure(self, runner: Runner, chosen: np.ndarray) -> None:
        """Replace the estimates of the chosen targets by their exact effects."""
        found = runner.evaluate(self.targets[chosen].singly(), label="checking")
        self.per_example[chosen], self.exact[chosen], self.baseline = found.per_example, True, found.baseline
        self.effect[chosen] = found.per_example.mean(-1, dtype=np.float64)


class _Estimator(NamedTuple):
    """A way to estimate effects from gradients."""

    estimate: Callable[[Runner, Targets, int], _Ranking]
    """It takes the targets and the number of steps."""
    candidates_for_each: float


@public()
def rank(
    experiment: Experiment,
    top: int = 10,
    *,
    candidates: int | None = None,
    steps: int = 1,
    only: HeadNames | None = None,
) -> Scores:
    """Find the `top` largest effects exactly, and estimate the others, in a fraction of a sweep's time.

    Gradients give a first estimate. Every head is then ablated on a few examples, and those that are still likely to be
    among the `top` go on to more. Of neurons or features, only the candidates that gradients choose are ablated. A head
    can be missed; only `sweep` rules that out.

    >>> len(hg.rank(experiment, top=2).top(2))
    2

    Args:
        experiment: the model, with its examples, metric and ablation.
        top: how many of the largest effects to find.
        candidates: the most heads to ablate on all examples. By default, two and a half times `top`; for edges, ten;
            and for neurons or features, twenty.
        steps: above 1, average the gradient along the way from the studied heads' gates at 1 to those gates at 0. For
            edges, it is the way from the input embeddings to their reference.
        only: the names to study, or patterns such as `"mlp.*"`. By default, all are studied.

    Returns:
        `Scores` whose `effect` is `(layers, heads)`, or a list by name for edges and neurons. `Scores.exact` says which
        effects are exact, and `Scores.top` lists only those. An estimate has no interval. Its `stderr` and
        `per_example` are NaN, unless there were no rounds: they may then hold the gradient on each example, which says
        nothing of its bias.
    """
    only = listed_names(only)
    targets = Targets.of(experiment.layout, only)
    estimator = _estimator_for(targets)
    if candidates is None:
        candidates = math.ceil(top * estimator.candidates_for_each)
    if not 1 <= top <= candidates or steps < 1:
        raise ValueError(
            f"top and steps must be at least 1, and candidates at least top; not {top}, {steps}, {candidates}"
        )
    with running(experiment) as runner:
        # Where the baseline is the metric's minimum, the gradient there is only rounding error.
        metric = metric_of(runner.settings)
        if metric is not None and metric.is_flat_at_baseline and steps == 1:
            raise ValueError(
                f"the gradient of {metric.name} is zero at the baseline: integrate it with `steps=4` or more"
            )

        def ranked(steps: int) -> _Ranking:
            found = estimator.estimate(runner, targets, steps)
            _measure_the_likely(runner, found, top, candidates)
            return found

        warnings = []
        ranking = ranked(steps) if steps > 1 else _unless_flat(runner, targets, partial(ranked, steps))
        if ranking is None:
            steps = _STEPS_IF_FLAT
            warnings.append(f"the metric is flat at the baseline, so its gradient was averaged over {steps} steps")
            ranking = ranked(steps)
        return summarise_each(
            runner,
            RANK,
            ranking.targets,
            ranking.baseline,
            ranking.per_example,
            effect=ranking.effect,
            exact=ranking.exact,
            settings={
                "top": min(top, len(ranking.targets)),
                "candidates": candidates,
                "steps": steps,
                **only_setting(only),
            },
            details=check_of_estimates(ranking.first_estimates[ranking.exact], ranking.effect[ranking.exact]),
            warnings=warnings,
        )


def _unless_flat(runner: Runner, targets: Targets, ranked: Callable[[], _Ranking]) -> _Ranking | None:
    """Rank by the gradient at the baseline. Return `None` if the metric turns out to be flat there.

    The test for that takes two more gradients, so it is made only if the first did not explain the measured effects.
    """
    try:
        ranking = ranked()
    except ZeroGradient:
        if is_flat(runner, targets):
            return None
        raise
    estimated, measured = np.abs(ranking.first_estimates).sum(), np.abs(ranking.effect[ranking.exact]).sum()
    explains_little = estimated <= _LITTLE_SHARE * measured
    return None if explains_little and is_flat(runner, targets) else ranking


def _estimator_for(targets: Targets) -> _Estimator:
    if isinstance(targets.layout, EdgeLayout):
        return _Estimator(partial(_estimate_edges, targets.layout), _CANDIDATE_EDGES)
    if targets.are_in_wide_rows:
        return _Estimator(_estimate_wide_rows, _CANDIDATES_IN_WIDE_ROWS)
    return _Estimator(_estimate_heads, _CANDIDATE_HEADS)


def _estimate_heads(runner: Runner, targets: Targets, steps: int) -> _Ranking:
    """Estimate the effects of heads or other parts, on each example if the model allows it."""
    gradients = runner.gradients(by_example=True)
    gates = np.concatenate([targets.flat_gates(level) for level in path_levels(steps)])
    _, slopes = gradients(gates, label="gradients")
    slopes = slopes.mean(0)
    gradients.check(slopes)

    # Ablating takes a gate from 1 to 0.
    changes = -slopes[targets.units]
    if not gradients.by_example:
        return _from_means(runner, targets, changes[:, 0].astype(np.float64) / len(runner.examples))
    return _Ranking(targets, changes.mean(-1, dtype=np.float64), changes, np.zeros(len(targets), bool), np.empty(0))


def _estimate_edges(layout: EdgeLayout, runner: Runner, targets: Targets, steps: int) -> _Ranking:
    """Estimate the mean effects of edges. If there are very many, only the largest are listed."""
    effect = -edge_slopes(runner, layout, steps)[targets.units]
    listed = np.sort(np.argsort(-np.abs(effect), kind="stable")[:_MOST_LISTED])
    return _from_means(runner, targets[listed], effect[listed])


def _estimate_wide_rows(runner: Runner, targets: Targets, steps: int) -> _Ranking:
    """Estimate the mean effects of neurons or the like. If there are very many, only the first in turn are listed."""
    effect, turn = shortlist(runner, targets, steps)
    listed = np.flatnonzero(turn < _MOST_LISTED)
    return _from_means(runner, targets[listed], effect[listed], turn[listed])


def _from_means(runner: Runner, targets: Targets, effect: np.ndarray, turn: np.ndarray | None = None) -> _Ranking:
    unknown = np.full((len(effect), len(runner.examples)), np.nan, np.float32)
    return _Ranking(targets, effect, unknown, np.zeros(len(effect), bool), np.empty(0), turn)


def _measure_the_likely(runner: Runner, ranking: _Ranking, top: int, candidates: int) -> None:
    """Replace the estimates of the targets that may be among the `top` by their exact effects."""
    top = min(top, len(ranking.targets))
    if ranking.turn is not None:
        ranking.measure(runner, np.flatnonzero(ranking.turn < candidates))
    elif screening.is_possible(runner, ranking.per_example):
        screened = screening.screen(runner, ranking.targets, ranking.per_example, top, candidates)
        ranking.per_example, ranking.exact, ranking.baseline = screened
        ranking.effect = ranking.per_example.mean(-1, dtype=np.float64)
        # A head that dropped out has guesses for most examples. Their spread is no measure of its error.
        ranking.per_example[~ranking.exact] = np.nan
    else:
        with runner.reusing_baselines():
            _measure_the_steepest(runner, ranking, top, candidates)


def _measure_the_steepest(runner: Runner, ranking: _Ranking, top: int, candidates: int) -> None:
    """Choose by gradients alone, where the examples are too few to try some first, or cannot be run apart."""
    estimated = ranking.first_estimates
    # Slopes of opposite sign can cancel in the mean of a head that matters.
    size = np.fmax(np.abs(ranking.per_example).mean(-1), np.abs(estimated))
    n_steepest = max(top, round(_STEEPEST_SHARE * candidates))
    ranking.measure(runner, np.argsort(-size, kind="stable")[:n_steepest])

    # The gradient may have underrated a head, and it fails layer by layer. So we add to each estimate the largest error
    # found in its layer. If the head could then reach the top, we measure it exactly.
    rows, worst_error = ranking.targets.rows, np.zeros(len(runner.layout))
    np.fmax.at(worst_error, rows, np.abs(ranking.effect - estimated))
    upper_bound = np.where(ranking.exact, -np.inf, np.abs(estimated) + worst_error[rows])
    last_of_top = np.sort(np.abs(ranking.effect[ranking.exact]))[-top]
    contenders = np.argsort(-upper_bound, kind="stable")[: candidates - ranking.exact.sum()]
    contenders = contenders[upper_bound[contenders] > last_of_top]
    if len(contenders):
        ranking.measure(runner, contenders)
