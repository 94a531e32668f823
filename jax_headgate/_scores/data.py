"""The numbers in a result, and what follows from them alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from .._parts import Layout

PROMPTS_SHOWN = 5
"""How many prompts a report shows for each effect."""
TIMELINE = "timeline"
"""The detail of a sweep by position that has `seconds_per_frame`, the `encoder_rows`, and the first `tokens`."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScoreData:
    """The fields of `Scores`, which documents them."""

    analysis: str
    layout: Layout
    axes: tuple[str, ...]
    effect: np.ndarray
    stderr: np.ndarray
    per_example: np.ndarray
    exact: np.ndarray
    baseline_per_example: np.ndarray
    examples: tuple[str, ...]
    labels: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def baseline(self) -> float:
        """The mean metric with nothing changed."""
        return float(self.baseline_per_example.mean(dtype=np.float64))


_Result = TypeVar("_Result", bound=ScoreData)


def studied(scores: ScoreData) -> np.ndarray:
    """Mark where there is an effect. An exact NaN counts as one, since the model gave it."""
    return scores.exact | ~np.isnan(scores.effect)


def is_sampled(scores: ScoreData) -> bool:
    """Tell whether `stderr` includes an error from random sampling, besides the spread of the examples."""
    return "sampling_stderr" in scores.details or bool(scores.details.get("compares_samples"))


def size(scores: ScoreData) -> np.ndarray:
    """Return what effects are ordered by. It is infinite for a non-finite effect, and -1 where none was studied."""
    return np.where(studied(scores), np.nan_to_num(np.abs(scores.effect), nan=np.inf), -1)


def is_measured(scores: ScoreData) -> np.ndarray:
    """Mark the effects whose `stderr` and `per_example` can be believed: those that were measured, or sampled.

    An estimate from a gradient has a bias of unknown size, which the spread of the examples does not show.
    """
    return scores.exact | is_sampled(scores)


def honest_stderr(scores: ScoreData) -> np.ndarray:
    """Return the standard errors that may be shown or used. The others are NaN."""
    return np.where(is_measured(scores), scores.stderr, np.nan)


def without_guesses(scores: _Result) -> _Result:
    """Blank the standard errors, and the values for single examples, that cannot be believed."""
    per_example = np.where(is_measured(scores)[..., None], scores.per_example, np.nan)
    return replace(scores, stderr=honest_stderr(scores), per_example=per_example)


def margin(scores: ScoreData) -> np.ndarray:
    """Return half the width of each effect's 95% interval, or NaN if it has none.

    It uses Student's t, since prompt sets are often small.
    """
    from scipy.special import stdtrit

    # A few examples may agree exactly by chance, as on accuracy. That says nothing of the spread among other prompts.
    is_unanimous = (scores.stderr == 0) & (scores.effect != 0)
    return np.where(is_unanimous, np.nan, stdtrit(degrees_of_freedom(scores), 0.975) * honest_stderr(scores))


def degrees_of_freedom(scores: ScoreData) -> int:
    count = scores.details.get("degrees_of_freedom", scores.per_example.shape[-1] - 1)
    if is_sampled(scores) and "samples" in scores.settings and not scores.exact.any():
        # The error of sampling is itself estimated, from pairs of samples, of which there may be only two.
        count = min(count, scores.settings["samples"] // 2 - 1)
    return max(count, 1)


def within_noise(scores: ScoreData) -> np.ndarray:
    """Mark the effects that have a 95% interval which holds zero."""
    return np.isfinite(scores.effect) & (np.abs(scores.effect) <= margin(scores))


def exactly_zero(scores: ScoreData) -> np.ndarray:
    """Mark the effects that were measured to be zero on every example."""
    return scores.exact & (scores.per_example == 0).all(-1)


def most_affected(scores: ScoreData, cell: int, count: int) -> list[int]:
    """List the examples with the largest effects at `effect.flat[cell]`, or none if no example was measured."""
    values = scores.per_example.reshape(scores.effect.size, -1)[cell]
    if not scores.exact.flat[cell] and (not is_sampled(scores) or np.isnan(values).all()):
        return []
    return np.argsort(-np.nan_to_num(np.abs(values), nan=np.inf), kind="stable")[:count].tolist()


def colour_limit(effects: np.ndarray) -> float:
    """Return the end of a scale for these effects, which runs from minus this to this."""
    return float(np.abs(effects[np.isfinite(effects)]).max(initial=0)) or 1.0


def signed(value: float, digits: int) -> str:
    """Write a number with its sign, which zero does not have.

    >>> signed(0.12345, 3), signed(-2.0, 3), signed(-0.0, 3)
    ('+0.123', '-2', '0')
    """
    return f"{value:+.{digits}g}" if value else "0"


def clip(text: str, length: int) -> str:
    """Shorten a long text in its middle, since the end of a prompt or of a path matters most."""
    start = length // 3
    return text if len(text) <= length else f"{text[:start]}...{text[start + 3 - length :]}"
