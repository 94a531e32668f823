"""What is the smallest set of heads that does the task? Hard-concrete gates, as in Voita et al. 2019."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from .._engine import Runner
from .._experiment import Experiment, running
from .._layout import noun_of
from .._scores import Analysis, Scores, register
from .._scores.axes import Sets
from .._scores.data import ScoreData
from .._scores.drawing import RED, beside_random, whole_model
from . import sets
from .results import summarise
from .targets import Targets

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The hard-concrete distribution: a sigmoid at this temperature, stretched past 0 and 1 and then clipped.
_TEMPERATURE, _LOW, _HIGH = 2 / 3, -0.1, 1.1
_LEARNING_RATE, _FIRST_LOGIT = 0.15, 2.0
_RANDOM_DRAWS, _CURVE_POINTS = 3, 9


def _draw_curve(ax: "Axes", scores: ScoreData) -> None:
    curve, count, faithfulness = scores.details["curve"], len(scores.details["heads"]), scores.details["faithfulness"]
    beside_random(ax, curve["sizes"], curve["faithfulness"], curve["random"], "heads in learned order", "sets")
    whole_model(ax, 1)
    label = f"chosen: {count} heads, faithfulness {faithfulness:.2f}"
    ax.plot(count, faithfulness, "*", color=RED, markersize=14, label=label, gid="chosen")
    ax.locator_params("x", integer=True)
    ax.set(xlabel="heads kept", ylabel="faithfulness on held-out examples")
    ax.legend(frameon=False, fontsize=8)


_CIRCUIT = register(
    Analysis(
        "circuit",
        "Circuit",
        meaning="The effect is the metric with every other head ablated, minus the baseline. Faithfulness is "
        "(kept - none) / (all - none); above 1 is not better than 1.",
        heads_are="kept",
        draw_curve=_draw_curve,
    )
)


def circuit(
    experiment: Experiment,
    *,
    holdout: float | Sequence[int] = 0.25,
    sparsity: float = 0.03,
    tolerance: float = 0.05,
    steps: int = 200,
    seed: int = 0,
) -> Scores:
    """Learn a small set of heads that, with all others ablated, behaves as the whole model does.

    Gates are learned and rounded. Exact runs then add the next heads until the set's faithfulness is within
    `tolerance` of 1. `Scores.heads` is that set. `Scores.faithfulness`, and `effect` at several sizes, are
    exact results on examples that played no part in the choice.

    >>> scores = hg.circuit(experiment, holdout=[3], steps=5)
    >>> set(scores.heads) <= set(experiment.layout.names), scores.per_example.shape[1:]  # one held-out example
    (True, (1,))

    Args:
        holdout: the fraction of examples to test on, or their indices.
        sparsity: the price of keeping a head, where losing the whole task costs 1.
    """
    if steps < 1 or not 0 < sparsity < np.inf or not 0 < tolerance < 1:
        raise ValueError(
            f"steps and sparsity must be positive, and tolerance between 0 and 1; not {steps}, {sparsity}, {tolerance}"
        )
    fit, held = sets.split(experiment.examples, holdout, seed)
    heads, rng = Targets.of(experiment.layout), np.random.default_rng(seed)
    with running(experiment) as runner:
        ends = sets.without(runner, heads, np.ones((1, len(heads)), bool), label="")
        baseline, none = ends.baseline, ends.per_example[0]
        for part in (fit, held):
            sets.check_contrast(baseline[part], none[part])

        logits = _learn(runner, fit, baseline, none, sparsity, steps, rng)
        with runner.reusing_baselines():
            order, size, fitted = _round(runner, logits, fit, none[fit], tolerance)

        sizes = sorted({0, size, *np.geomspace(1, len(heads), _CURVE_POINTS).round().astype(int).tolist()})
        # When each head is added: in the learned order, and in a few random ones.
        turns = np.stack([np.argsort(order), *(rng.permutation(len(heads)) for _ in range(_RANDOM_DRAWS))])
        off = (turns[:, None] >= np.array(sizes)[:, None]).reshape(-1, len(heads))
        tested = sets.without(runner, heads, off, held, "checking").per_example.reshape(len(turns), len(sizes), -1)
        learned, *random = sets.faithfulness(tested, none[held]).tolist()
        found = learned[sizes.index(size)]

        warnings = []
        if abs(found - 1) > 3 * tolerance:
            warnings.append(
                f"faithfulness is {found:.2f} on the held-out examples, against {fitted:.2f} on those fitted: "
                "the set may not generalise, so use more examples"
            )
        return summarise(
            runner,
            _CIRCUIT,
            Sets,
            baseline[held],
            tested[0],
            examples=held,
            labels=[f"{size} {noun_of(runner.layout)}{'s' * (size != 1)}" for size in sizes],
            settings={"sparsity": sparsity, "tolerance": tolerance, "steps": steps, "seed": seed},
            details={
                "heads": heads[np.sort(order[:size])].names,
                "faithfulness": found,
                "fit_faithfulness": fitted,
                "held_out": held,
                "curve": {"sizes": sizes, "faithfulness": learned, "random": random},
            },
            warnings=warnings,
        )


def _learn(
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


def _round(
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
