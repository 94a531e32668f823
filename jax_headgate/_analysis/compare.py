"""How do two results differ?"""

import numpy as np

from .._scores import Scores, reading
from .._scores.axes import axes_of
from .._scores.data import degrees_of_freedom, is_sampled, without_guesses
from .._support.arguments import public
from .captions import captions
from .comparable import check_comparable, check_metrics
from .compare_words import COMPARISON, describe_runs
from .counterparts import find_counterparts
from .pairing import pair_examples
from .results import standard_error

_TOP = 10


@public()
def compare(first: Scores, second: Scores) -> Scores:
    """Subtract the effects of `first` from those of `second`, for all that both have studied.

    If the runs have the same examples, in any order, the differences are paired. Otherwise the standard error is that
    of two independent means, and `per_example` holds only the mean. Examples, metrics, sets and positions are matched
    by what they are, and not by what they are called.

    >>> same = hg.compare(hg.sweep(experiment), hg.sweep(experiment, only="1.*"))
    >>> same["1.2"], same.details["paired"], len(same.details["top_in_both"])
    (0.0, True, 4)

    Args:
        first: the result of any analysis but `circuit`, `least_important` and `compare`.
        second: a result that measures the same thing, on a model of the same shape.

    Returns:
        `Scores` with the axes of `first`, whose `plot()` is a scatter plot. Its `details` has `paired`; Spearman's
        `rank_correlation`; and `top_in_both`, the names that are among the ten largest effects of each run.

    Raises:
        ValueError: the runs measure different things, or their models have different heads.
    """
    check_comparable(first, second)
    first, second = without_guesses(first), without_guesses(second)
    order, of_examples = pair_examples(first, second)
    of_metrics = check_metrics(first, second, order)
    counterparts, of_positions = find_counterparts(first, second, paired=order is not None)
    axes = axes_of(first)
    shared = counterparts >= 0

    def of_second(array: np.ndarray) -> np.ndarray:
        """Rearrange one of the second run's arrays to match the effects of the first."""
        return array.reshape(second.effect.size, *array.shape[second.effect.ndim :])[counterparts]

    with np.errstate(invalid="ignore"):
        effect = np.where(shared, of_second(second.effect) - first.effect, np.nan)
        if order is None:
            examples: tuple[str, ...] = ("the mean over all examples",)
            per_example, baseline = effect[..., None], np.array([second.baseline - first.baseline])
            stderr = np.hypot(first.stderr, of_second(second.stderr))
        else:
            examples = first.examples
            differences = of_second(second.per_example)[..., order] - first.per_example
            per_example = np.where(shared[..., None], differences, np.nan)
            baseline = second.baseline_per_example[order] - first.baseline_per_example
            first_sampling, second_sampling = _sampling_variance(first), _sampling_variance(second)
            stderr = np.sqrt(standard_error(per_example) ** 2 + first_sampling + of_second(second_sampling))

    exact = shared & first.exact & of_second(second.exact)
    # The two runs' effects are stored for just the entries that the result lists, and an estimate of NaN is not listed.
    entries = np.nonzero(axes.is_listed() & (exact | ~np.isnan(effect)))
    details = {
        "paired": order is not None,
        # For unpaired runs, the smaller run's degrees of freedom are a safe bound on Welch's.
        "degrees_of_freedom": min(map(degrees_of_freedom, (first, second))),
        "compares_samples": is_sampled(first) or is_sampled(second),
        "runs": captions(first, second, same_examples=order is not None),
        **describe_runs(first, second),
        **_agreement(first, entries, first.effect[entries], of_second(second.effect)[entries]),
        "warnings": [
            *of_examples,
            *of_metrics,
            *of_positions,
            *(f"first run: {text}" for text in reading.warnings(first)),
            *(f"second run: {text}" for text in reading.warnings(second)),
        ],
    }
    details |= {name: first.details[name] for name in axes.caption_details if name in first.details}
    settings = {"first": dict(first.settings), "second": dict(second.settings)}
    if order is not None and "skipped_rows" in first.settings:
        settings["skipped_rows"] = first.settings["skipped_rows"]
    if order is not None and "data_set" in first.settings:
        # The runs have the same rows, but may have drawn them in different ways.
        settings["data_set"] = {"rows": first.settings["data_set"]["rows"]}

    return Scores(
        analysis=COMPARISON.name,
        layout=first.layout,
        axes=first.axes,
        effect=effect,
        stderr=np.where(shared, stderr, np.nan),
        per_example=per_example,
        exact=exact,
        baseline_per_example=baseline,
        examples=examples,
        labels=first.labels,
        settings=settings,
        details=details,
    )


def _sampling_variance(scores: Scores) -> np.ndarray:
    """Return the part of each effect's squared standard error that does not come from the examples."""
    if not is_sampled(scores):
        return np.zeros(scores.effect.shape)
    return np.maximum(scores.stderr**2 - standard_error(scores.per_example) ** 2, 0)


def _agreement(first: Scores, entries: tuple[np.ndarray, ...], x: np.ndarray, y: np.ndarray) -> dict[str, object]:
    """Measure how far the two runs' effects at `entries`, which are `x` and `y`, rank things alike."""
    from scipy.stats import spearmanr

    finite = np.isfinite(x) & np.isfinite(y)
    varied = all(len(np.unique(values[finite])) > 1 for values in (x, y))
    count = min(_TOP, int(finite.sum()))
    tops = [np.argsort(np.where(finite, -np.abs(values), 1), kind="stable")[:count].tolist() for values in (x, y)]
    return {
        "rank_correlation": float(spearmanr(x[finite], y[finite]).statistic) if varied else None,
        "top": count,
        "top_in_both": [first.name(*(int(axis[i]) for axis in entries)) for i in tops[0] if i in tops[1]],
        "first_effects": x.tolist(),
        "second_effects": y.tolist(),
    }
