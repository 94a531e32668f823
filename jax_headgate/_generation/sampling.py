"""How the next token is chosen."""

import math
from numbers import Integral, Real

import jax
import jax.numpy as jnp
import numpy as np

from .._support.pytrees import Array, node, static


@node
class Sampling:
    """The settings of sampling. Its numbers are arrays, so that changing them compiles nothing."""

    temperature: Array
    top_p: Array
    seed: Array
    is_greedy: bool = static()
    cuts_tail: bool = static()
    suppressed: Array | None = None
    """A `(2, vocabulary)` mask of the tokens that are never chosen: as the first new token, and as any later one."""

    @classmethod
    def checked(cls, temperature: float, top_p: float, seed: int) -> "Sampling":
        if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
            raise ValueError(f"`temperature=` must be 0, for the likeliest token, or more, not {temperature!r}")
        if not isinstance(top_p, Real) or not 0 < top_p <= 1:
            raise ValueError(f"`top_p=` must be above 0 and at most 1, not {top_p!r}")
        if top_p < 1 and not temperature:
            raise ValueError("`top_p=` limits sampling, so it needs a `temperature=` above 0")
        if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
            raise ValueError(f"`seed=` must be a whole number from 0 to 2**32 - 1, not {seed!r}")
        numbers = np.array(temperature, np.float32), np.array(top_p, np.float32), np.array(seed, np.uint32)
        return cls(*numbers, is_greedy=not temperature, cuts_tail=bool(top_p < 1))

    @property
    def settings(self) -> dict[str, object]:
        """What a stored run records of the sampling."""
        # By way of its text, a float32 0.7 is recorded as 0.7, and not as 0.699999988.
        return {"temperature": float(str(self.temperature)), "top_p": float(str(self.top_p)), "seed": int(self.seed)}

    def choose(self, logits: jax.Array, prompts: jax.Array, step: jax.Array) -> jax.Array:
        """Choose an id for each of `(set, prompt, vocabulary)` logits. `prompts` has each prompt's index among all.

        The random numbers depend only on the seed, the prompt and the step. So no text changes with how the work was
        divided, and where two sets of gates write different texts, the gates are the cause.
        """
        if self.suppressed is not None:
            is_suppressed = jnp.asarray(self.suppressed)[jnp.minimum(step, 1)]
            logits = jnp.where(is_suppressed[None, None], -jnp.inf, logits)
        if self.is_greedy:
            return logits.argmax(-1).astype(jnp.int32)
        scaled = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.cuts_tail:
            ordered = jnp.sort(scaled, descending=True)
            chances = jax.nn.softmax(ordered)
            needed = jnp.cumsum(chances, -1) - chances < self.top_p
            least = jnp.min(ordered, -1, keepdims=True, where=needed, initial=0)
            scaled = jnp.where(scaled >= least, scaled, -jnp.inf)

        def noise(prompt: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), prompt), step)
            return jax.random.gumbel(key, logits.shape[-1:], jnp.float32)

        return (scaled + jax.vmap(noise)(prompts)[None]).argmax(-1).astype(jnp.int32)
