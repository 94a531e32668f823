"""Choose a circuit's heads by hard-concrete gates, as in Voita et al. 2019."""

import jax
import numpy as np

from .._engine import Runner
from . import sets
from .targets import Targets

# The hard-concrete distribution: a sigmoid at this temperature, stretched past 0 and 1 and then clipped.
_TEMPERATURE, _LOW, _HIGH = 2 / 3, -0.1, 1.1
_LEARNING_RATE, _FIRST_LOGIT = 0.15, 2.0


def learn_gates(
    runner: Runner,
    fit: list[int],
    baseline: np.ndarray,
    none: np.ndarray,
    sparsity: float,
    steps: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each head's log-odds of being kept.

    The loss is each example's distance from its baseline, in either direction. Rewarding a high metric
    would drop the heads that oppose the answer, which are part of how the model does the task.
    """
    import optax
    from scipy.special import expit

    present = runner.layout.present
    gradients = runner.gradients(fit)
    unit = np.abs(none[fit]).sum()
    optimiser = optax.adam(_LEARNING_RATE)
    update = jax.jit(jax.numpy_dtype_promotion("standard")(optimiser.update))
    logits = np.full(present.sum(), _FIRST_LOGIT, np.float32)
    state = optimiser.init(logits)
    gates = np.ones((1, *present.shape))
    with runner.progress("learning", steps) as advance:
        for step in range(steps):
            relaxed = expit((logits + rng.logistic(size=len(logits))) / _TEMPERATURE)
            stretched = _LOW + (_HIGH - _LOW) * relaxed
            gates[0, present] = np.clip(stretched, 0, 1)
            slopes = gradients(gates, lambda metric, examples: np.sign(metric - baseline[examples]) / unit)[1]
            if not np.isfinite(slopes).all() or (step == 0 and (gates != 1).any()):
                gradients.check(slopes)
            # The chain rule, from each gate back to its log-odds. A clipped gate passes nothing back.
            through_gate = ((stretched > 0) & (stretched < 1)) * (_HIGH - _LOW) * relaxed * (1 - relaxed) / _TEMPERATURE
            # The price is paid on the probability that a gate is above 0.
            is_open = expit(logits - _TEMPERATURE * np.log(-_LOW / _HIGH))
            slope = slopes[0, present, 0] * through_gate + sparsity * is_open * (1 - is_open)
            change, state = update(slope.astype(np.float32), state)
            logits = logits + np.asarray(change)
            advance(1)
    return logits


def round_gates(
    runner: Runner, logits: np.ndarray, fit: list[int], none: np.ndarray, tolerance: float
) -> tuple[list[int], int, float]:
    """All heads, the most needed first; how many of them the circuit has; and its faithfulness on `fit`."""
    heads = Targets.of(runner.layout)

    def keeping(*choices: list[int]) -> np.ndarray:
        off = np.array([~np.isin(range(len(heads)), kept) for kept in choices])
        return sets.without(runner, heads, off, fit, label="").per_example

    order = np.argsort(-logits, kind="stable").tolist()
    size = max(1, int((logits > 0).sum()))
    # Every size while the sets are small, then in steps of a twentieth. Keeping all is always faithful.
    while True:
        fitted = float(sets.faithfulness(keeping(order[:size]), none)[0])
        if abs(fitted - 1) <= tolerance or size == len(heads):
            break
        size = min(len(heads), size + max(1, size // 20))

    # Gates that are fully open say nothing of which head matters more.
    kept = order[:size]
    damage = np.abs(keeping(*(kept[:index] + kept[index + 1 :] for index in range(size)))).mean(-1)
    return [kept[index] for index in np.argsort(-damage, kind="stable")] + order[size:], size, fitted
