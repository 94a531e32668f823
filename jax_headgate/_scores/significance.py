"""Which effects stand out from the examples' noise, once the number of effects is allowed for."""

import numpy as np

from .axes import axes_of
from .data import ScoreData, degrees_of_freedom, studied

FALSE_DISCOVERY_RATE = 0.05


def p_values(scores: ScoreData) -> np.ndarray:
    """Two-sided, from Student's t. NaN for an effect that is not finite, or has no standard error."""
    from scipy.special import stdtr

    with np.errstate(divide="ignore", invalid="ignore"):
        p = 2 * stdtr(degrees_of_freedom(scores), -np.abs(scores.effect / scores.stderr))
    # Zero on every example is no evidence of an effect.
    p = np.where((scores.effect == 0) & (scores.stderr == 0), 1.0, p)
    # A sampled Shapley value's error includes its sampling. That of a gradient's estimate leaves its bias out.
    has_error = scores.exact | ("sampling_stderr" in scores.details)
    return np.where(has_error & np.isfinite(scores.effect), p, np.nan)


def q_values(scores: ScoreData) -> np.ndarray:
    """Adjusted as by Benjamini and Hochberg (1995), over every effect that was studied.

    One with no p-value counts as 1. So the few effects that `rank` checks answer for all that they were picked from.
    """
    from scipy.stats import false_discovery_control

    p, canonical = p_values(scores), axes_of(scores).canonical()
    tests = studied(scores) & (canonical == np.arange(p.size).reshape(p.shape))
    q = np.full(p.shape, np.nan)
    if tests.any():
        q[tests] = false_discovery_control(np.nan_to_num(p[tests], nan=1), method="bh")
    return np.where(np.isnan(p), np.nan, q.flat[canonical])


def insignificant(scores: ScoreData) -> np.ndarray:
    """False where there is no test."""
    return q_values(scores) > FALSE_DISCOVERY_RATE
