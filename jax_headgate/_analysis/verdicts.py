"""Say whether a change did more than its random controls did."""

import numpy as np

from .._scores.reading import counted

_LEVEL = 0.05
# Two mean effects that differ by less than this share of their size count as equal.
_ROUNDING = 1e-9


def against_controls(own: np.ndarray, controls: np.ndarray, n_looks: int = 1) -> str:
    """Judge a change by its effect on each example.

    It does more than its controls if its mean effect is beyond every control's, and if a sign test finds that it is
    ahead of their mean on most examples.

    Args:
        own: its effects, as `(examples,)`.
        controls: those of the controls, as `(controls, examples)`.
        n_looks: how many changes this one was picked from, as the one that is furthest from its controls.

    Returns:
        The verdict, as sentences for the report.
    """
    effect, random = own.mean(dtype=np.float64), controls.mean(-1, dtype=np.float64)
    if not effect:
        return "So on average, the change has no effect on this measure."
    if is_matched(effect, random):
        return f"So the change does no more than {'the' if len(random) == 1 else 'a'} random control does."

    ahead = np.sign(effect) * (own - controls.mean(0))
    n_more, n_less = int((ahead > 1e-6).sum()), int((ahead < -1e-6).sum())
    the_controls = "the random control" if len(random) == 1 else f"any of the {len(random)} random controls"
    claim = f"does more than {the_controls}{in_that_direction(effect, random)}"
    evidence = f"it does more on {counted(n_more, 'example')} and less on {n_less:,}"
    if n_more <= n_less:
        # A few large differences can outweigh many small ones. A small p-value would then speak against the claim.
        return f"On average the change {claim}, but that may be chance ({evidence})."

    p = min(1.0, n_looks * sign_test(n_more, n_less))
    evidence += f"; sign test, p = {p:.2g}"
    if n_looks > 1:
        evidence += f", allowing for the choice among {n_looks}"
    if p > _LEVEL:
        return f"The change {claim}, but that may be chance ({evidence})."
    verdict = f"So the change {claim} ({evidence})."
    if len(random) == 1:
        verdict += " Only one control was drawn, and another might do more."
    return verdict


def is_matched(effect: float, random: np.ndarray) -> bool:
    """Tell whether any of the controls' mean effects goes at least as far as `effect`, in the same direction."""
    return bool((np.sign(effect) * random >= abs(effect) * (1 - _ROUNDING)).any())


def in_that_direction(effect: float, random: np.ndarray) -> str:
    """Return the words that keep "does more" true if a control moves the metric as far, but the other way."""
    return " in that direction" if is_matched(-effect, random) else ""


def sign_test(n_more: int, n_less: int) -> float:
    """Return the chance that a fair coin splits this unevenly, either way.

    >>> round(sign_test(6, 0), 5), sign_test(1, 1)
    (0.03125, 1.0)
    """
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(n_more, n_less), n_more + n_less, 0.5)))
