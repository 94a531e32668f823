"""The right answers: the check's model in float64 NumPy, one head at a time.

Nothing here is shared, packed or skipped, and none of it runs JAX or the code that is being checked.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from .specimen import EPSILON, HEAD_DIM, N_HEADS, N_KEY_HEADS, N_LAYERS, ROPE_THETA, Task, Weights

Gates = Mapping[str, float]
"""The gates that are not 1, by the names of heads, MLPs and edges."""
Added = dict[str, np.ndarray]
"""What the embedding, each head and each MLP adds to the residual stream, by name."""

# Central differences with this step are right to about ten digits.
_STEP = 1e-5


def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, visible: np.ndarray, cap: float | None = None) -> np.ndarray:
    """Compute one head's output from `(..., token, dim)` arrays and a `(query, key)` mask."""
    scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    if cap is not None:
        scores = cap * np.tanh(scores / cap)
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * visible
    return weights @ v / weights.sum(-1, keepdims=True)


class Float64Model:
    """Gives the effects, the derivatives and the logits with which every path is compared."""

    def __init__(self, weights: Weights) -> None:
        self._weights = {name: array.astype(np.float64) for name, array in weights.items()}

    def forward(self, tokens: np.ndarray, gates: Gates, references: Added | None = None) -> tuple[np.ndarray, Added]:
        """Return the logits of `(prompts, length)` tokens, and what each part added. References are zero by default."""
        added: Added = {"embed": self._weights["embed_tokens"][tokens]}

        def gated(name: str, sender: str, value: np.ndarray) -> np.ndarray:
            if name not in gates:
                return value
            reference = 0.0 if references is None else references[sender]
            return gates[name] * value + (1 - gates[name]) * reference

        def stream(receiver: str, norm: str) -> np.ndarray:
            """Sum what has been added so far, as one receiver sees it, and normalise that."""
            x = np.sum([gated(f"{sender}->{receiver}", sender, value) for sender, value in added.items()], axis=0)
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * self._weights[norm]

        for layer in range(N_LAYERS):
            heads = {}
            for head in range(N_HEADS):
                name = f"{layer}.{head}"
                inputs = [stream(f"{letter}.{name}", f"layers.{layer}.input_layernorm") for letter in "qkv"]
                heads[name] = gated(name, name, self._head(layer, head, inputs))
            added |= heads
            name = f"mlp.{layer}"
            added[name] = gated(name, name, self._mlp(layer, stream(name, f"layers.{layer}.post_attention_layernorm")))
        return stream("out", "norm") @ self._weights["lm_head"].T, added

    def _head(self, layer: int, head: int, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Compute what a head adds to the stream, from the inputs of its query, key and value."""
        _, length, width = inputs[0].shape

        def rows(letter: str, index: int) -> np.ndarray:
            return self._weights[f"layers.{layer}.self_attn.{letter}_proj"].reshape(-1, HEAD_DIM, width)[index]

        key_head = head * N_KEY_HEADS // N_HEADS
        q, k, v = (x @ rows(letter, index).T for x, letter, index in zip(inputs, "qkv", (head, key_head, key_head)))
        output = attend(_rotated(q), _rotated(k), v, visible=np.tri(length))
        projection = self._weights[f"layers.{layer}.self_attn.o_proj"].reshape(width, N_HEADS, HEAD_DIM)[:, head]
        return output @ projection.T

    def _mlp(self, layer: int, x: np.ndarray) -> np.ndarray:
        gate, up, down = (self._weights[f"layers.{layer}.mlp.{name}_proj"].T for name in ("gate", "up", "down"))
        opening = x @ gate
        return (opening / (1 + np.exp(-opening)) * (x @ up)) @ down

    def metrics(self, task: Task, ablation: str, configurations: Sequence[Gates]) -> np.ndarray:
        """Return the metric of each prompt under each configuration, as `(configurations, prompts)`."""
        references = self.forward(task.counterfactuals, {})[1] if ablation == "patch" else None
        found = []
        for gates in configurations:
            last_logits = self.forward(task.prompts, gates, references)[0][:, -1]
            right, wrong = np.take_along_axis(last_logits, task.answers, axis=1).T
            found.append(right - wrong)
        return np.array(found)

    def effects(self, task: Task, ablation: str, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the baseline, and the effect of ablating each name alone, as `(names, prompts)`."""
        metrics = self.metrics(task, ablation, [{}, *({name: 0.0} for name in names)])
        return metrics[0], metrics[1:] - metrics[0]

    def slopes(self, task: Task, ablation: str, names: Sequence[str]) -> np.ndarray:
        """Return the metric's derivative in each name's gate at the baseline, as `(names, prompts)`."""
        above = self.metrics(task, ablation, [{name: 1 + _STEP} for name in names])
        below = self.metrics(task, ablation, [{name: 1 - _STEP} for name in names])
        return (above - below) / (2 * _STEP)


def _rotated(x: np.ndarray) -> np.ndarray:
    """Apply rotary positions to `(..., token, dim)`, with each pair of dimensions as one complex number."""
    half = HEAD_DIM // 2
    angles = np.arange(x.shape[-2])[:, None] * ROPE_THETA ** (-np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)
