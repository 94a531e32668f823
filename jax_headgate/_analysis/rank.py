"""Which heads matter most, when a full sweep would take too long?"""

import math

import numpy as np

from .._engine import Experiment, Gradients, Singles, evaluate
from .._scores import Scores
from .results import HEAD_AXES, head_map, scores


def rank(experiment: Experiment, top: int = 10, *, candidates: int | None = None, steps: int = 1) -> Scores:
    """Estimate every head's effect from gradients, then ablate the likeliest `top` heads exactly.

    `Scores.exact` says which effects are exact, and `Scores.top` lists only those. A head that the
    gradients misjudge can be missed, most often under zero ablation; only `sweep` rules that out.

    Args:
        candidates: the most heads to ablate exactly. By default, two and a half times `top`.
        steps: above 1, average the gradient along the way from all gates at 1 to all at 0.
    """
    present = experiment.layout.present
    heads = np.argwhere(present)
    candidates = math.ceil(2.5 * top) if candidates is None else candidates
    if not 1 <= top <= candidates or steps < 1:
        raise ValueError(
            f"top and steps must be at least 1, and candidates at least top; not {top}, {steps}, {candidates}"
        )
    top = min(top, len(heads))

    # A divergence is smallest at the baseline, so its gradient there is only rounding error.
    if experiment._source.settings.get("metric") == "kl" and steps == 1:
        raise ValueError("the gradient of kl is zero at the baseline: integrate it with steps (--steps) of 4 or more")
    levels = np.ones(1) if steps == 1 else 1 - (np.arange(steps) + 0.5) / steps
    gradients = Gradients(experiment, by_example=True)
    slopes = gradients(levels[:, None, None] * np.ones(present.shape), label="gradients")[1].mean(0)
    gradients.check(slopes)
    if gradients.by_example:
        per_example = -slopes[present]
        estimate, size = per_example.mean(-1, dtype=np.float64), np.abs(per_example).mean(-1)
    else:
        per_example = np.full((len(heads), len(experiment.examples)), np.nan, np.float32)
        estimate = -slopes[present][:, 0].astype(np.float64) / len(experiment.examples)
        size = np.abs(estimate)
    del gradients

    effect, exact = estimate.copy(), np.zeros(len(heads), bool)

    def check(chosen: np.ndarray) -> np.ndarray:
        found = evaluate(experiment, Singles.of(heads[chosen], present.shape[1]), label="checking")
        per_example[chosen], exact[chosen] = found.per_example, True
        effect[chosen] = found.per_example.mean(-1, dtype=np.float64)
        return found.baseline

    with experiment._runtime.reusing_baselines():
        # Sizes by example, since slopes of opposite sign can cancel in the mean of a head that matters.
        baseline = check(np.argsort(-size, kind="stable")[: max(top, round(0.6 * candidates))])
        # Gradients fail layer by layer. Allow each unchecked head the worst error seen in its own layer,
        # and check those that could then be among the top.
        error = np.zeros(len(present))
        np.fmax.at(error, heads[:, 0], np.abs(effect - estimate))
        hope = np.where(exact, -np.inf, np.abs(estimate) + error[heads[:, 0]])
        best = np.argsort(-hope, kind="stable")[: candidates - exact.sum()]
        best = best[hope[best] > np.sort(np.abs(effect[exact]))[-top]]
        if len(best):
            check(best)

    return scores(
        experiment,
        "rank",
        HEAD_AXES,
        baseline,
        head_map(experiment, heads, per_example),
        effect=head_map(experiment, heads, effect),
        exact=head_map(experiment, heads, exact.astype(float)) == 1,
        settings={"top": top, "candidates": candidates, "steps": steps},
    )
