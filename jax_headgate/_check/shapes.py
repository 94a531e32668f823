"""Models of real shapes with random weights, for timing, and the arithmetic that sweeping them needs."""

import json
import math
import tempfile
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._chains.precision import Precision
from .._checkpoints.loading import materialise
from .._model import Model
from .._networks.description import ModelDescription
from .._networks.families import describe
from .._networks.network import Network
from .._support.pytrees import PyTree

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**17,
}
CONFIGS: dict[str, dict[str, Any]] = {
    # A CPU sweeps every head of this one in about a second.
    "gpt2-mini": {"model_type": "gpt2", "n_embd": 512, "n_head": 8, "n_layer": 4},
    "gpt2": {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12},
    "gpt2-medium": {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_layer": 24},
    "llama-1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}


def description(name: str) -> ModelDescription:
    """Describe one of `CONFIGS`. The result has no files, so it has neither weights nor a tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]))
        return ModelDescription(folder)


def size(tree: PyTree) -> int:
    """Count the weights in part of an outline."""
    return sum({tensor.name: math.prod(tensor.shape) for tensor in jax.tree.leaves(tree)}.values())


class RandomTensors:
    """This stands in for a checkpoint. It has the same names, shapes and types, with random values."""

    def __init__(self, name: str) -> None:
        self.shapes = {tensor.name: tensor.shape for tensor in jax.tree.leaves(description(name).outline)}
        self.published = jnp.dtype("bfloat16" if name.startswith("llama") else "float32")
        # Tensors are slices of one pool, since drawing a billion numbers would take longer than the benchmark.
        self.pool = (0.02 * np.random.default_rng(0).standard_normal(2**20 + 1)).astype(self.published)
        self.shared = cache(lambda shape: np.resize(self.pool, shape))

    def dtype(self, name: str) -> np.dtype:
        return self.published

    def identity(self) -> object:
        return "random"

    def read(self, name: str) -> np.ndarray:
        shape = self.shapes[name]
        # A CPU may use the host's array in place, so only an accelerator gets copies of one for each shape.
        if jax.default_backend() == "cpu":
            values = np.resize(np.roll(self.pool, zlib.crc32(name.encode())), shape)
        else:
            values = self.shared(shape)
        is_scale = len(shape) == 1 and name.endswith("weight")
        return values + 1 if is_scale else values


def random_model(
    name: str, dtype: str = "float32", fill: Callable[..., Network] = materialise, device: jax.Device | None = None
) -> Model:
    """Make one of `CONFIGS`, with the arithmetic of `device`. With `fill=shapes_only`, it has no values."""
    precision = Precision.choose(dtype, device or jax.local_devices()[0])
    return Model(fill(describe(CONFIGS[name], precision=precision), RandomTensors(name), precision), description(name))


def random_rows(lengths: Iterable[int], changed_from: int = 0) -> list[dict[str, list[int]]]:
    """Make prompts that share no tokens, with counterfactuals that differ from one position on."""
    rng, rows = np.random.default_rng(0), []
    for index, length in enumerate(lengths):
        prompt = [index, *rng.integers(1000, 50000, length - 1).tolist()]
        other = prompt[:changed_from] + [token + 1 for token in prompt[changed_from:]]
        rows.append({"prompt": prompt, "counterfactual": other, "answer": [index + 7], "wrong_answer": [5]})
    return rows


def needed_work(name: str, layers: Iterable[int], prompts: int, tokens: int) -> int:
    """Count the FLOPs in products with weights, for the baseline and for zeroing one head in each of `layers`."""
    blocks = description(name).outline.blocks
    attention = blocks[0].softmax_attention
    # `whole`, `mlp` and `keys_values` count the FLOPs of one token in one layer.
    whole, mlp = 2 * size(blocks[0]), 2 * size(blocks[0].after)
    width = CONFIGS[name].get("n_embd") or CONFIGS[name]["hidden_size"]
    keys_values = 4 * width * len(set(attention.key_of)) * attention.head_dim
    # The last layer needs every token's key and value, and the rest only for the last token.
    last_layer = tokens * keys_values + whole - keys_values

    work = tokens * (len(blocks) - 1) * whole + last_layer
    for layer in layers:
        n_later = len(blocks) - 1 - int(layer)
        if n_later:
            work += tokens * (mlp + (n_later - 1) * whole) + last_layer
        else:
            work += mlp
    return prompts * work
