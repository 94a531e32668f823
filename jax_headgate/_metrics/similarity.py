"""The cosine similarity of the model's last state to the unchanged model's. It needs no logits and no answers."""

import jax
import jax.numpy as jnp

from .logits import Logits
from .metric import Metric, Quantity, register


class Similarity(Metric):
    name = "similarity"
    quantities = (
        Quantity("similarity", "the cosine between the vector that the model ends with and its unchanged one"),
    )
    higher_is_better = True
    is_flat_at_baseline = True
    format_version = 3
    needs_baseline = True

    def __call__(self, logits: Logits) -> jax.Array:
        assert logits.baseline_stream is not None
        streams = logits.stream, logits.baseline_stream
        after, before = (_unit(logits.readout.features(stream[logits.answers.first])) for stream in streams)
        # This equals their dot product, but is exactly 1 for equal vectors, and rounds less for close ones.
        return 1 - jnp.square(after - before).sum(-1) / 2

    def working_numbers(self, n_outputs: int) -> int:
        return 0


def _unit(vectors: jax.Array) -> jax.Array:
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


SIMILARITY = register(Similarity())
