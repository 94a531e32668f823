"""Which heads matter most, when a full sweep would take too long?"""

import math
from typing import NamedTuple

import numpy as np

from .._engine import Runner, Singles
from .._experiment import Experiment, running
from .._scores import Analysis, Scores, register
from .._scores.axes import Heads
from .results import head_map, summarise

# An estimate that outranks a measured effect is more often wrong than right.
_RANK = register(Analysis("rank", "Ranking of heads", may_estimate=True, top_is_exact=True))


class _Estimates(NamedTuple):
    """For each head that is present."""

    effect: np.ndarray
    per_example: np.ndarray
    size: np.ndarray
    """The mean size by example, since slopes of opposite sign can cancel in the mean of a head that matters."""


def rank(experiment: Experiment, top: int = 10, *, candidates: int | None = None, steps: int = 1) -> Scores:
    """Estimate every head's effect from gradients, then ablate the likeliest `top` heads exactly.

    `effect` is `(layers, heads)`. `Scores.exact` says which effects are exact, and `Scores.top` lists only
    those. A head that the gradients misjudge can be missed, most often under zero ablation; only `sweep`
    rules that out.

    >>> len(hg.rank(experiment, top=2).top(2))
    2

    Args:
        candidates: the most heads to ablate exactly. By default, two and a half times `top`.
        steps: above 1, average the gradient along the way from all gates at 1 to all at 0.
    """
    layout = experiment.layout
    heads = np.argwhere(layout.present)
    candidates = math.ceil(2.5 * top) if candidates is None else candidates
    if not 1 <= top <= candidates or steps < 1:
        raise ValueError(
            f"top and steps must be at least 1, and candidates at least top; not {top}, {steps}, {candidates}"
        )
    top = min(top, len(heads))

    with running(experiment) as runner, runner.reusing_baselines():
        estimates = _estimate(runner, steps)
        effect, per_example, exact = estimates.effect.copy(), estimates.per_example, np.zeros(len(heads), bool)

        def check(chosen: np.ndarray) -> np.ndarray:
            found = runner.evaluate(Singles.of(heads[chosen], layout.shape[1]), label="checking")
            per_example[chosen], exact[chosen] = found.per_example, True
            effect[chosen] = found.per_example.mean(-1, dtype=np.float64)
            return found.baseline

        baseline = check(np.argsort(-estimates.size, kind="stable")[: max(top, round(0.6 * candidates))])

        # Gradients fail layer by layer. Allow each unchecked head the worst error seen in its own layer,
        # and check those that could then be among the top.
        layers, worst_error = heads[:, 0], np.zeros(len(layout))
        np.fmax.at(worst_error, layers, np.abs(effect - estimates.effect))
        hope = np.where(exact, -np.inf, np.abs(estimates.effect) + worst_error[layers])
        hopeful = np.argsort(-hope, kind="stable")[: candidates - exact.sum()]
        hopeful = hopeful[hope[hopeful] > np.sort(np.abs(effect[exact]))[-top]]
        if len(hopeful):
            check(hopeful)

        return summarise(
            runner,
            _RANK,
            Heads,
            baseline,
            head_map(layout, heads, per_example),
            effect=head_map(layout, heads, effect),
            exact=head_map(layout, heads, exact.astype(float)) == 1,
            settings={"top": top, "candidates": candidates, "steps": steps},
        )


def _estimate(runner: Runner, steps: int) -> _Estimates:
    # A divergence is smallest at the baseline, so its gradient there is only rounding error.
    if runner.settings.get("metric") == "kl" and steps == 1:
        raise ValueError("the gradient of kl is zero at the baseline: integrate it with `steps=4` or more")
    present, n_examples = runner.layout.present, len(runner.examples)
    levels = np.ones(1) if steps == 1 else 1 - (np.arange(steps) + 0.5) / steps
    gradients = runner.gradients(by_example=True)
    slopes = gradients(levels[:, None, None] * np.ones(present.shape), label="gradients")[1].mean(0)
    gradients.check(slopes)

    # Ablating takes a gate from 1 to 0.
    changes = -slopes[present]
    if gradients.by_example:
        return _Estimates(changes.mean(-1, dtype=np.float64), changes, np.abs(changes).mean(-1))
    effect = changes[:, 0].astype(np.float64) / n_examples
    return _Estimates(effect, np.full((len(effect), n_examples), np.nan, np.float32), np.abs(effect))
