"""What the metrics of given answers share."""

import jax
import jax.numpy as jnp
import numpy as np

from .logits import AnswerTokens
from .metric import Answers, Metric

# A model that gives an answer's token less than this probability is said not to do the task.
_LEAST_FOR_A_LABEL, _LEAST_FOR_A_TOKEN = 1 / 2, 1 / 100


class AnswerMetric(Metric):
    """A metric of the right answers, which are set against the wrong ones if the prompts have any."""

    reads_answers = True
    reads_wrong_answers = True
    higher_is_better = True


def by_side(by_token: jax.Array, answers: AnswerTokens) -> jax.Array:
    """Turn the log-probabilities of tokens into those of the right and of the wrong side, as `(example, side)`.

    An answer's tokens multiply, and the alternatives on one side add up.
    """
    by_answer = jnp.where(answers.real, by_token, 0).sum(-1)
    is_an_answer = answers.real[..., 0]
    # Padding gets a finite value, since a side that had only -inf would have a gradient of NaN.
    return jax.nn.logsumexp(jnp.where(is_an_answer, by_answer, -1e30), axis=-1)


def lead(sides: jax.Array) -> jax.Array:
    """Subtract the wrong side of `(example, side)` from the right one, if there is a wrong side."""
    return sides[:, 0] - sides[:, 1] if sides.shape[1] == 2 else sides[:, 0]


def no_clear_preference(leads: np.ndarray) -> str | None:
    """Say so if the mean lead of the right answers is within two standard errors of zero, or below it."""
    standard_error = leads.std(ddof=1) / np.sqrt(len(leads)) if len(leads) > 1 else 0
    if leads.mean() > 2 * standard_error:
        return None
    return f"it does not clearly prefer the right answer (it does on {(leads > 0).sum()} of {len(leads)} prompts)"


def unlikely_answers(probability_per_token: float, answers: Answers) -> str | None:
    """Say so if the model finds the tokens of the right answers unlikely."""
    least = _LEAST_FOR_A_LABEL if answers.are_labels else _LEAST_FOR_A_TOKEN
    if probability_per_token >= least:
        return None
    return f"it gives an answer's token a probability of about {probability_per_token:.2g}"
