"""What a family needs to describe a checkpoint: its settings, and placeholders for its tensors.

A family builds a `Network` whose leaves are `Tensor`s, without reading any weights. That one description
lists heads, counts bytes, loads, and prunes.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._layout import DEFAULT_STACK, Layer
from .attention import Attention
from .layers import ACTIVATIONS, Activation, LayerNorm, Linear
from .network import Block
from .positions import Rotary, rotary

PRUNING_KEY = "headgate"
PRUNING_FORMAT = 1

# Configs carry many notes from training tools. A setting that no family reads is refused if its name
# suggests that it changes the computation.
_STRUCTURAL = re.compile(
    r"rope|rotary|att(n|ention)|norm|window|cap|alibi|expert|moe|quant|scal|bias|head|layer|position|residual"
    r"|activation|clip|multipl|is_decoder|causal|auto_map"
)
_HARMLESS = re.compile(r"drop|^_|^output_|^summary_|implementation")
_REQUIRED: Any = object()


@dataclass(frozen=True)
class HeadAxis:
    """A stored axis that holds heads, as `(outer, head, inner, dim)`: fused projections use outer or inner."""

    layer: str
    axis: int
    numbers: tuple[int, ...]
    """The original numbers of the heads that are stored."""
    full: int
    """How many the unpruned layer has."""
    dim: int
    outer: int = 1
    inner: int = 1

    def unfold(self, array: np.ndarray) -> np.ndarray:
        """`(outer, head, inner, dim, *other axes)`."""
        moved = np.moveaxis(array, self.axis, 0)
        return moved.reshape(self.outer, len(self.numbers), self.inner, self.dim, *moved.shape[1:])

    def fold(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array.reshape(np.prod(array.shape[:4]), *array.shape[4:]), 0, self.axis)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """As stored."""
    heads: HeadAxis | None = None
    part: tuple[int, int] | None = None
    """Which outer and inner index of a fused projection is meant."""
    projection: bool = False
    """Wanted as `(head, dim, width)`."""
    columns: tuple[int, ...] | None = None
    shard_axis: int = 0

    def view(self, stored: np.ndarray) -> np.ndarray:
        """The array that the network wants, from the stored one."""
        if self.heads and self.projection:
            return self.heads.unfold(stored)[0, :, 0]
        if self.heads and self.part:
            outer, inner = self.part
            return self.heads.fold(self.heads.unfold(stored)[outer : outer + 1, :, inner : inner + 1])
        return stored if self.columns is None else stored[:, list(self.columns)]


def _refuse_quoted(name: str, value: Any) -> None:
    """Text would not act as the value that it spells: `"false"` is true."""
    if isinstance(value, str) and re.fullmatch(r"(?i)true|false|null|none|[-+.\d][-+.e\d]*", value):
        raise ValueError(f"the config setting {name} is the text {value!r}: write it without quotes")
    if isinstance(value, dict) and name != "id2label":
        for key, item in value.items():
            _refuse_quoted(f"{name}.{key}", item)


class Blueprint:
    def __init__(self, config: Mapping[str, Any], stored: Collection[str] = ()) -> None:
        self._config, self._stored = config, stored
        self._read: set[str] = set()
        self.input_axis = 1
        """Of linear weights. GPT-2 stores them the other way round."""
        pruning = self.get(PRUNING_KEY, {"format_version": PRUNING_FORMAT, "heads": {}})
        if pruning.get("format_version") != PRUNING_FORMAT:
            raise ValueError(
                f"this pruned model has format version {pruning.get('format_version')}, but this release reads "
                f"{PRUNING_FORMAT}: upgrade jax_headgate"
            )
        self._kept = pruning.get("heads", {})

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        """A setting. One with no default is a size."""
        self._read.add(name)
        value = self._config.get(name, default)
        if default is _REQUIRED and self._config.get(name) is None:
            raise ValueError(f"config.json has no {name}")
        _refuse_quoted(name, value)
        if isinstance(value, float) and value.is_integer() and not isinstance(default, float):
            value = int(value)
        if default is _REQUIRED and not (isinstance(value, int) and value > 0):
            raise ValueError(f"the config setting {name} must be a whole number of at least 1, not {value!r}")
        return value

    def require(self, name: str, *allowed: Any) -> None:
        """Refuse a setting unless it is absent or one of `allowed`."""
        if self.get(name, None) not in (None, *allowed):
            raise ValueError(f"the config setting {name}={self._config[name]!r} is not implemented")

    def architecture(self, *allowed: str) -> str:
        """Which of the class names `allowed`, matched by their endings, the checkpoint is; else the first."""
        for name in self.get("architectures", None) or allowed[:1]:
            for ending in allowed:
                if name.endswith(ending):
                    return ending
        raise ValueError(
            f"the architecture {self._config['architectures'][0]} is not implemented; "
            f"for {self._config['model_type']}, {' and '.join(allowed)} can be run"
        )

    def refuse_unread(self) -> None:
        for name, value in self._config.items():
            if value and name not in self._read and _STRUCTURAL.search(name) and not _HARMLESS.search(name):
                raise ValueError(
                    f"the config setting {name} is not implemented for {self._config['model_type']}; "
                    "if it does not change the model, remove it from a copy of config.json"
                )

    def activation(self, setting: str, default: str) -> Activation:
        self.require(setting, *ACTIVATIONS)
        return Activation(self.get(setting, None) or default)

    def rope_parameters(self, **defaults: Any) -> dict[str, Any]:
        """The rope settings, from where either `transformers` 4 or 5 writes them."""
        older, newer = self.get("rope_scaling", None), self.get("rope_parameters", None)
        return {**defaults, **(older or newer or {})}

    def rotary(self, dim: int, context: int) -> Rotary:
        self.require("partial_rotary_factor", 1.0)
        parameters = self.rope_parameters(rope_theta=self.get("rope_theta", 10000.0))
        if parameters.get("partial_rotary_factor") == 1:
            del parameters["partial_rotary_factor"]
        return rotary(dim, parameters, context)

    def linear(self, name: str, n_in: int, n_out: int, bias: bool = True) -> Linear:
        shape = (n_out, n_in) if self.input_axis else (n_in, n_out)
        # Splitting the wide side keeps an MLP's hidden layer local to each device.
        weight = Tensor(f"{name}.weight", shape, shard_axis=int(np.argmax(shape)))
        return Linear(weight, Tensor(f"{name}.bias", (n_out,)) if bias else None, self.input_axis)

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        return LayerNorm(Tensor(f"{name}.weight", (width,)), Tensor(f"{name}.bias", (width,)), eps)

    def maybe_tied(self, name: str, other: Tensor, tied: bool) -> Tensor:
        """A tensor that a checkpoint may leave out because it equals `other`."""
        tied = self.get("tie_word_embeddings", tied)
        return other if tied and name not in self._stored else replace(other, name=name)

    def layer(self, index: int, n_heads: int, head_dim: int, stack: str = DEFAULT_STACK) -> Layer:
        """A layer with the heads that pruning has left it."""
        layer = Layer(stack, index, tuple(range(n_heads)), head_dim)
        heads = self._kept.get(layer.name, list(layer.heads))
        if heads != sorted(set(heads) & set(layer.heads)):
            raise ValueError(f"config.json lists impossible heads for layer {layer.name}: {heads}")
        return replace(layer, heads=tuple(heads))

    def block(
        self,
        layer: Layer,
        names: tuple[str, str, str, str],
        after: Any,
        *,
        width: int,
        n_heads: int,
        n_keys: int | None = None,
        biases: tuple[bool, bool] = (True, True),
        fused: tuple[int, int] = (1, 1),
        cross: bool = False,
        **attention: Any,
    ) -> Block:
        """`names` are the query, key, value and output projections; `biases` is for the first three and
        the last; `fused` is `HeadAxis.outer` and `inner` where the first three are one tensor."""
        n_keys = n_keys or n_heads
        if n_heads % n_keys:
            raise ValueError(f"config.json has {n_heads} heads, which {n_keys} key-value heads do not divide")
        groups = [head // (n_heads // n_keys) for head in layer.heads]
        key_numbers = tuple(dict.fromkeys(groups))
        queries = HeadAxis(layer.name, 1 - self.input_axis, layer.heads, n_heads, layer.head_dim, *fused)
        keys = replace(queries, numbers=key_numbers, full=n_keys)

        def projection(index: int, heads: HeadAxis) -> Linear:
            plain = self.linear(names[index], width, len(heads.numbers) * heads.dim * max(fused), biases[0])
            part = None if max(fused) == 1 else (index % fused[0], index % fused[1])
            weight = replace(plain.weight, heads=heads, part=part, shard_axis=heads.axis)
            bias = plain.bias and replace(plain.bias, heads=replace(heads, axis=0), part=part)
            return Linear(weight, bias, self.input_axis)

        attention.setdefault("scale", layer.head_dim**-0.5)
        inputs = projection(0, queries), projection(1, keys), projection(2, keys)
        mixing = Attention(*inputs, layer.head_dim, tuple(map(key_numbers.index, groups)), **attention)
        output = self.linear(names[3], len(layer.heads) * layer.head_dim, width, biases[1])
        rows = replace(queries, axis=self.input_axis, outer=1, inner=1)
        return Block(
            layer,
            mixing,
            replace(output.weight, heads=rows, projection=True, shard_axis=0),
            output.bias,
            after,
            cross,
        )
