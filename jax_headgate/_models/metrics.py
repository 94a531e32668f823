"""From the residual stream to one float32 number per example."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from .layers import Readout, node

METRICS = ("logprob", "accuracy", "loss", "kl")
Custom = Callable[[jax.Array, jax.Array], jax.Array]


@node
class Questions:
    """What is read from the logits. The first three are `(example, right or wrong, alternative, token)`."""

    rows: Any
    """Into the tokens whose logits are needed."""
    outputs: Any
    real: Any
    """False on padding."""
    first: Any
    """`(example,)`: the row that predicts an answer's first token."""
    example: Any


@dataclass(frozen=True)
class Metric:
    """A stage's function."""

    kind: str | Custom
    cancels: bool
    """Right and wrong answers are single tokens at one position, so the softmax's denominator cancels."""

    def __call__(self, readout: Readout, x: jax.Array, asked: Questions, baseline: Any = None) -> tuple[jax.Array]:
        if callable(self.kind):
            return (_custom(self.kind, readout(x[asked.first]), asked.example),)
        if self.kind == "kl":
            before, after = (jax.nn.log_softmax(readout(stream[asked.first])) for stream in (baseline, x))
            return ((jnp.exp(before) * (before - after)).sum(-1),)

        compared = asked.real.shape[1] == 2
        if self.cancels:
            by_token = readout.pick(x, asked.rows, asked.outputs)
        else:
            logits = readout(x)
            by_token = logits[asked.rows, asked.outputs] - jax.nn.logsumexp(logits, axis=-1)[asked.rows]
        by_answer = jnp.where(asked.real, by_token, 0).sum(-1)
        real = asked.real[..., 0]
        by_side = jax.nn.logsumexp(jnp.where(real, by_answer, -1e30), axis=-1)
        margin = by_side[:, 0] - by_side[:, 1] if compared else by_side[:, 0]

        if self.kind == "loss":
            return (-margin / jnp.maximum(asked.real.sum((1, 2, 3)), 1).astype(jnp.float32),)
        if self.kind == "accuracy":
            if compared:
                right = margin > 0
            else:
                greedy = ((logits.argmax(-1)[asked.rows] == asked.outputs) | ~asked.real).all(-1)
                right = (greedy & real).any((1, 2))
            return (jnp.where(jnp.isnan(margin), jnp.nan, right.astype(jnp.float32)),)
        return (margin,)


def _custom(metric: Custom, logits: jax.Array, examples: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        values = jnp.asarray(jax.vmap(metric)(logits, examples))
    if values.ndim != 1:
        raise ValueError(f"metric(logits, index) must return one number, not an array of shape {values.shape[1:]}")
    return values.astype(jnp.float32)
