"""Say whether a change did more than its random controls did."""

import numpy as np

from .._scores.reading import counted

_LEVEL = 0.05


def against_controls(own: np.ndarray, controls: np.ndarray, n_looks: int = 1) -> str:
    """Judge a change by its effect on each example.

    Args:
        own: its effects, as `(examples,)`.
        controls: those of the controls, as `(controls, examples)`.
        n_looks: how many changes this one was picked from, as the one that is furthest from its controls.

    Returns:
        One or two sentences.
    """
    effect, random = own.mean(dtype=np.float64), controls.mean(-1, dtype=np.float64)
    if not effect:
        return "So the change has no effect on this measure."
    the_controls = "the random control" if len(random) == 1 else f"any of the {len(random)} random controls"
    # A control may move the metric as far the other way, which is no evidence for or against this direction.
    if (np.sign(effect) * random >= abs(effect) - 1e-9).any():
        return f"So the change does no more than {'the' if len(random) == 1 else 'a'} random control does."

    ahead = np.sign(effect) * (own - controls.mean(0))
    n_more, n_less = int((ahead > 1e-6).sum()), int((ahead < -1e-6).sum())
    p = min(1.0, n_looks * sign_test(n_more, n_less))
    evidence = f"it does more on {counted(n_more, 'example')} and less on {n_less:,}; sign test, p = {p:.2g}"
    if p > _LEVEL:
        return f"The change does more than {the_controls}, but on so few examples that it may be chance ({evidence})."
    verdict = f"So the change does more than {the_controls} ({evidence})."
    if len(random) == 1:
        verdict += " Only one control was drawn, and another might do more."
    return verdict


def sign_test(n_more: int, n_less: int) -> float:
    """Return the chance that a fair coin splits this unevenly, either way.

    >>> round(sign_test(6, 0), 5), sign_test(1, 1)
    (0.03125, 1.0)
    """
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(n_more, n_less), n_more + n_less, 0.5)))
