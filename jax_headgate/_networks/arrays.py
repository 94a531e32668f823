"""The embedding of a model that reads an array, such as an image, and not token ids."""

from typing import ClassVar, cast

import jax
import jax.numpy as jnp

from .layers import Embedding
from .network import Network
from .padded import Padded


class ArrayEmbedding:
    """Turns a batch of arrays into a stream of tokens, of which none is padding. A subclass must be a `node`."""

    medium: ClassVar[str]
    """The name of the `Medium`, in `_media/`, that reads this model's rows."""

    @property
    def input_shape(self) -> tuple[int | str, ...]:
        """The shape of one example. An axis that may have any length has a name in its place."""
        raise NotImplementedError

    @property
    def n_tokens(self) -> int:
        """The number of tokens, for an embedding whose examples all have one shape."""
        raise NotImplementedError

    def count_tokens(self, shape: tuple[int, ...]) -> int:
        """Count the tokens of an example of this shape. A subclass overrides either this or `n_tokens`."""
        return self.n_tokens

    def takes(self, shape: tuple[int, ...]) -> bool:
        """Whether an example may have this shape."""
        pairs = zip(self.input_shape, shape)
        return len(shape) == len(self.input_shape) and all(isinstance(own, str) or own == size for own, size in pairs)

    def embed(self, arrays: jax.Array) -> jax.Array:
        """Map `(batch, *input_shape)` floats to the `(batch, n_tokens, width)` stream that enters the first block."""
        raise NotImplementedError

    def __call__(self, arrays: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        return self.embed(arrays)

    def batch(self, arrays: jax.Array) -> Padded:
        """Make the batch that a `Tower` takes, with the arrays in the place of its token ids."""
        shape = len(arrays), self.count_tokens(arrays.shape[1:])
        return Padded(arrays, jnp.ones(shape, bool), jnp.zeros(shape, jnp.int32))

    def for_tower(self) -> Embedding:
        """Let this pass the type checker as a tower's embedding. Code for text never meets such a tower."""
        return cast(Embedding, self)


def array_embedding(network: Network) -> ArrayEmbedding | None:
    """Return the embedding of a network's input, or `None` if that input is text."""
    embedding: object = (network.encoder or network.tower).embedding
    return embedding if isinstance(embedding, ArrayEmbedding) else None
