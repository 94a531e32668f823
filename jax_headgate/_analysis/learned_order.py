"""Put thousands of edges, neurons or other units in the order in which a circuit should take them.

Gradients at the whole model misjudge what a unit is worth once most others are gone, and tens of thousands of free
gates would learn a few examples by heart. So the order is found in three steps, each of which starts from the last:

1. Attribute: the size of each unit's gradient, along the way from the model's own run to the ablated one.
2. Survey: add the sizes of its gradients in circuits of many sizes, as the order so far would choose them.
3. Learn: at each step, open the gates of the first so many units, and move units across that line so that each
   example's metric stays near its baseline. Among edges, most of a move is shared by all those of one sender or one
   receiver, which a few examples can settle.

The number of units changes from step to step, so the one order serves circuits of every size.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._engine import Gradients, Weigh
from .._support.pytrees import PyTree
from .circuit_search import Fitting
from .hard_concrete import stretched_sigmoid

# This share of the steps goes to the survey, and the rest to learning.
_SURVEYING_SHARE = 0.2
# This much of a unit's first score is its own importance. The rest is that of its groups.
_OWN_SHARE = 0.75
# Scores are logarithms. Noise of this size, and a soft line, let units on either side of the line be tried.
_BLUR = 0.25
# These are the learning rates of a unit's own score, and of the scores of its groups.
_UNIT_RATE, _GROUP_RATE = 0.09, 0.03
# A unit with a faint slope is held back much more than a group is, since its slope is mostly noise.
_UNIT_DAMPING, _GROUP_DAMPING = 3, 0.1
_ADAM_B1, _ADAM_B2 = 0.8, 0.98
# An example pulls at full strength once it is this share of the mean gap away from its baseline.
_FULL_PULL = 0.3
# Multiples of the golden ratio, modulo 1, spread evenly however many are taken.
_GOLDEN = 0.618
_TINY = 1e-30


class LearningPlan(NamedTuple):
    """What is particular to one kind of unit."""

    surveyed: tuple[float, float]
    """The circuits of the survey keep between these shares of the units."""
    learned: tuple[float, float]
    """The circuits of learning keep between these shares."""
    groupings: tuple[np.ndarray, ...] = ()
    """For each way of grouping the units, such as edges by their sender, the number of each unit's group."""

    def with_totals(self, values: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the units' values, and then for each grouping, the total of each group."""
        # On a GPU, JAX would add these in no fixed order, and a resumed run must repeat its steps exactly.
        return values, *(np.bincount(groups, values) for groups in self.groupings)

    def scores(self, importance: np.ndarray) -> np.ndarray:
        """Score each unit by its own importance, and by that of all the units that share a group with it."""
        _, *totals = self.with_totals(importance)
        of_groups = math.prod(total[groups] for total, groups in zip(totals, self.groupings))
        return _OWN_SHARE * np.log(importance + _TINY) + (1 - _OWN_SHARE) * np.log(of_groups + _TINY)


def learn_order(
    fitting: Fitting, plan: LearningPlan, estimates: np.ndarray, steps: int, rng: np.random.Generator, label: str
) -> np.ndarray:
    """Survey and learn, starting from the attribution.

    Args:
        fitting: the units to put in order, and the examples to learn from.
        plan: the sizes of the circuits to learn in, and the units' groups.
        estimates: the attribution's estimate of the effect of each of those units.
        steps: the number of gradients to take, for the survey and for learning together.
        rng: it draws the noise.
        label: the title of the progress bar.

    Returns:
        Each unit's turn, which is 0 for the unit that a circuit takes first.
    """
    runner = fitting.runner
    slopes_at = partial(_slopes_at, fitting, runner.gradients(fitting.examples))
    gap = np.abs(fitting.none[fitting.examples]).mean()

    def towards_baseline(metric: np.ndarray, examples: np.ndarray) -> np.ndarray:
        return np.clip((metric - fitting.baseline[examples]) / (_FULL_PULL * gap), -1, 1) / gap

    n_surveying, n_examples = round(_SURVEYING_SHARE * steps), len(runner.examples)
    with runner.progress(label, steps) as advance:
        importance = 2 * _shares(estimates)
        for step in range(n_surveying):
            # Effects of opposite sign in different examples would cancel, so every other step draws the signs.
            signs = rng.choice([-1.0, 1.0], n_examples) if step % 2 else np.ones(n_examples)
            margins = _margins(plan.scores(importance), plan.surveyed, step, rng)
            importance += _shares(slopes_at(margins, partial(_weights_of, signs)))
            advance(1)

        scores = plan.scores(importance)
        state = _start(plan.with_totals(scores))
        for step in range(steps - n_surveying):
            margins = _margins(scores, plan.learned, step, rng)
            slopes = _slopes_in_margins(margins, slopes_at(margins, towards_baseline))
            (own, *of_groups), state = _learn(plan.with_totals(slopes), state)
            scores = scores + own
            for moves, groups in zip(of_groups, plan.groupings):
                scores += moves[groups]
            advance(1)
    return turns_by(scores)


def turns_by(scores: np.ndarray) -> np.ndarray:
    """Return each unit's turn, which is 0 for the highest score."""
    return np.argsort(np.argsort(-scores, kind="stable"))


def _margins(scores: np.ndarray, shares: tuple[float, float], step: int, rng: np.random.Generator) -> np.ndarray:
    """Draw this step's line, and return how far each unit is above it. Steps of the golden ratio cover the sizes."""
    least, most = shares
    count = max(1, int(len(scores) * least * (most / least) ** (step * _GOLDEN % 1)))
    blurred = scores / _BLUR + rng.logistic(size=len(scores))
    return blurred - np.partition(blurred, -count)[-count]


def _slopes_at(fitting: Fitting, gradients: Gradients, margins: np.ndarray, weigh: Weigh) -> np.ndarray:
    """Open the gates of the units that are above the line, and return the weighted metric's gradient in the gates."""
    _, slopes = gradients(fitting.targets.flat_gates(_gates_at(margins)), weigh)
    if not np.isfinite(slopes).all():
        gradients.check(slopes)
    return slopes[0, fitting.targets.units, 0].astype(np.float64)


def _shares(slopes: np.ndarray) -> np.ndarray:
    return np.abs(slopes) / (np.abs(slopes).sum() + _TINY)


def _weights_of(weights: np.ndarray, metric: np.ndarray, examples: np.ndarray) -> np.ndarray:
    return weights[examples]


def _in_float64(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Compile a function of NumPy arrays, so that it keeps their float64 and returns NumPy arrays too.

    Slopes span many orders of magnitude, and Adam squares them. The model itself stays outside, in its own precision.
    """
    jitted = jax.jit(fn)

    def call(*args: PyTree) -> PyTree:
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            return jax.device_get(jitted(*args))

    return call


_gates_at = _in_float64(stretched_sigmoid)


@_in_float64
def _slopes_in_margins(margins: jax.Array, slopes: jax.Array) -> jax.Array:
    """Carry the slopes in the gates back to the margins, as if each gate were a wider sigmoid than it is.

    That also moves the units that are some way from the line.
    """
    return jax.grad(lambda margins: jnp.sum(slopes * jax.nn.sigmoid(margins / 2)))(margins)


def _adam(rate: float, epsilon: float | jax.Array = _TINY) -> Any:
    import optax

    return optax.adam(rate, b1=_ADAM_B1, b2=_ADAM_B2, eps=epsilon)


def _damped_adam_step(rate: float, damping: float, slopes: jax.Array, state: PyTree) -> tuple[jax.Array, PyTree]:
    """Take a step of Adam whose epsilon is `damping` times the mean size of the slopes, and so fits any metric."""
    from optax import tree_utils

    # Epsilon has no part in the state, so a trial step shows what the second moment will be.
    _, after = _adam(rate).update(slopes, state)
    squares = tree_utils.tree_bias_correction(
        tree_utils.tree_get(after, "nu"), _ADAM_B2, tree_utils.tree_get(after, "count")
    )
    return _adam(rate, damping * jnp.sqrt(squares).mean() + _TINY).update(slopes, state)


@_in_float64
def _start(scores: tuple[jax.Array, ...]) -> list[PyTree]:
    """Make Adam's state for the units, and for each grouping."""
    return [_adam(_UNIT_RATE).init(each) for each in scores]


@_in_float64
def _learn(slopes: tuple[jax.Array, ...], states: list[PyTree]) -> tuple[list[jax.Array], list[PyTree]]:
    """Return the moves of the units' own scores and of each grouping's, and Adam's new states."""
    n_groupings = len(slopes) - 1
    rates, dampings = [_UNIT_RATE, *[_GROUP_RATE] * n_groupings], [_UNIT_DAMPING, *[_GROUP_DAMPING] * n_groupings]
    moves, states_after = zip(*map(_damped_adam_step, rates, dampings, slopes, states))
    return list(moves), list(states_after)
