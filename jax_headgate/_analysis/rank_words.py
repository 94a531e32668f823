"""What a report says of a ranking: which effects are estimates, and how far to trust those."""

import numpy as np

from .._scores import ScoreData, register
from .._scores.data import studied
from .graphs import SingleEffectsAnalysis

_CHECK = "gradient_errors"


class Rank(SingleEffectsAnalysis):
    name = "rank"
    title = "Ranking of {unit}s"
    format_version = 1
    may_estimate = True
    # An estimate that outranks a measured effect is more often wrong than right.
    top_is_exact = True

    def method(self, scores: ScoreData) -> list[str]:
        gradient = "the gradient, which shows only how the metric begins to move"
        if (steps := scores.settings.get("steps", 1)) > 1:
            gradient = f"the mean of the gradients at {steps} points on the way to a complete change"
        shortcut = (
            f"Trying every {scores.layout.unit} takes long. So each effect was first estimated from {gradient}. Those "
            "that might be among the largest were then measured."
        )
        return [shortcut, *super().method(scores)]

    def conclusion(self, scores: ScoreData) -> str:
        n_measured, n_estimated = int(scores.exact.sum()), int(_is_estimate(scores).sum())
        count = "All were measured, and none is an estimate."
        if n_estimated:
            others = "the other is an estimate" if n_estimated == 1 else f"the other {n_estimated:,} are estimates"
            count = f"Only {n_measured:,} {'was' if n_measured == 1 else 'were'} measured, and {others}."
        return f"{super().conclusion(scores)} {count}"

    def explanations(self, scores: ScoreData) -> list[str]:
        estimates = np.abs(scores.effect[_is_estimate(scores)])
        if not estimates.size:
            return super().explanations(scores)
        sentences = ["Take an estimate only as a rough guide: it has no interval, and even its sign can be wrong."]
        if check := scores.details.get(_CHECK):
            typical = "under 1%" if check["median"] < 0.01 else f"{check['median']:.0%}"
            sentences.append(
                f"Among the effects that were then measured, the gradient was typically off by {typical} "
                f"of the effect, and its largest error was {check['largest']:.3g}."
            )
        sizes = np.abs(scores.effect[scores.exact & np.isfinite(scores.effect)])
        if top := min(scores.settings.get("top", 0), len(sizes)):
            last_of_top = np.sort(sizes)[-top]
            measured = "the top measured effect is" if top == 1 else f"the top {top} measured effects are all at least"
            sentences.append(
                f"In size, the largest estimate is {estimates.max():.3g}, and {measured} {last_of_top:.3g}."
            )
        sentences.append("A large effect may still have been missed, which only a sweep can rule out.")
        return [" ".join(sentences), *super().explanations(scores)]


def check_of_estimates(estimated: np.ndarray, measured: np.ndarray) -> dict[str, object]:
    """Make the detail that says how far the gradient's estimates were from the effects that were then measured."""
    usable = np.isfinite(estimated) & np.isfinite(measured) & (measured != 0)
    if not usable.any():
        return {}
    errors = np.abs(estimated - measured)[usable]
    return {_CHECK: {"median": float(np.median(errors / np.abs(measured[usable]))), "largest": float(errors.max())}}


def _is_estimate(scores: ScoreData) -> np.ndarray:
    return studied(scores) & ~scores.exact


RANK = register(Rank())
