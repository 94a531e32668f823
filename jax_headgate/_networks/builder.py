"""The tools with which a family of models describes its network.

A family describes a `Network` whose leaves are `Tensor` placeholders, without reading any weights. That one description
is used to list the heads and neurons, to count bytes, to load the weights and to prune them.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar, cast

import jax
import numpy as np

from .._chains.precision import Matrix, Precision
from .._checkpoints.config import Config, Setting
from .._checkpoints.tensors import HeadAxis, Tensor
from .._parts import Layer
from .._parts.layer import DEFAULT_STACK
from .attention.delta_net import DeltaNet
from .attention.layer import Attention
from .attention.positions import Rotary, rotary
from .block import Block
from .carried import KeptHeads
from .layers import ACTIVATIONS, MLP, Activation, After, LayerNorm, Linear, NormAcrossHeads, RMSNorm
from .network import Network

Weight = TypeVar("Weight", Matrix, jax.Array)
Family = Callable[["NetworkBuilder"], Network]
FAMILIES: dict[str, Family] = {}


def family(model_type: str) -> Callable[[Family], Family]:
    """Make a function the one that describes checkpoints whose config has this `model_type`."""
    return lambda describe: FAMILIES.setdefault(model_type, describe)


class NetworkBuilder:
    """Makes layers whose weights are placeholders for a checkpoint's tensors.

    Every `name` is one from the checkpoint, without a prefix such as `model.`. The methods that make a layer take the
    module's name, and add `.weight` and `.bias` themselves.
    """

    def __init__(self, config: Config, stored: Collection[str], precision: Precision) -> None:
        self.config, self._stored, self._precision = config, stored, precision
        self._copies: dict[str, list[str]] = {}
        self.input_axis = 1
        """The axis of a stored linear weight that runs over its inputs. GPT-2 sets it to 0."""

    def vector(self, name: str, size: int) -> jax.Array:
        return _placeholder(Tensor(name, (size,)))

    def matrix(self, name: str, n_rows: int, n_columns: int, columns: tuple[int, ...] | None = None) -> Matrix:
        """Describe a stored matrix, such as a table of embeddings. If `columns` is given, only those are kept."""
        return self._matrix(Tensor(name, (n_rows, n_columns), columns=columns))

    def shaped(self, weight: Weight, *shape: int) -> Weight:
        """Say that a stored tensor has more axes than `vector` or `matrix` gave it, as a convolution's kernel does."""
        return jax.tree.map(lambda tensor: replace(tensor, shape=shape), weight)

    def array_of(self, tensor: Tensor) -> jax.Array:
        """Describe a weight that is stored in a way of the family's own."""
        return _placeholder(tensor)

    def linear(self, name: str, n_in: int, n_out: int, bias: bool = True) -> Linear:
        weight = self._matrix(self._weight(name, n_in, n_out))
        return Linear(weight, self.vector(f"{name}.bias", n_out) if bias else None, self.input_axis)

    def linear_of(self, weight: Tensor, input_axis: int = 1) -> Linear:
        """Describe a linear layer with no bias, whose weight the family has described in full."""
        return Linear(self._matrix(weight), None, input_axis)

    def is_stored(self, name: str) -> bool:
        """Say whether the checkpoint has a tensor. It has none as long as only its config has been read."""
        return name in self._stored

    def halves(self, name: str, n_in: int, n_out: int) -> tuple[Linear, Linear]:
        """Describe two linear layers of `n_out` outputs each, whose weights are stored one above the other."""
        both = self._weight(name, n_in, 2 * n_out)
        first, second = (Linear(self._matrix(replace(both, rows=(start, start + n_out)))) for start in (0, n_out))
        return first, second

    def stacked(self, names: Sequence[str], n_in: int, n_out: int) -> Linear:
        """Describe several linear layers of one shape as one layer, whose weight has a first axis that counts them."""
        first = self._weight(names[0], n_in, n_out)
        stack = tuple(f"{name}.weight" for name in names)
        return Linear(self._matrix(replace(first, stack=stack, shard_axis=first.shard_axis + 1)))

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        return LayerNorm(self.vector(f"{name}.weight", width), self.vector(f"{name}.bias", width), eps)

    def maybe_tied(self, name: str, other: Weight, tied: bool) -> Weight:
        """Describe a matrix or vector of the same shape as `other`, to which the config may tie it.

        If it is tied and the checkpoint leaves it out, `other` is returned. `tied` is the family's default for
        `tie_word_embeddings`.
        """
        if self.config.get("tie_word_embeddings", tied):
            self.also_stored_as(other, name)
            if name not in self._stored:
                return other
        return jax.tree.map(lambda tensor: replace(tensor, name=name), other)

    def also_stored_as(self, weight: Matrix | jax.Array, *names: str) -> None:
        """Record other names for a weight. Tied weights are saved once, under any one of their names."""
        [tensor] = jax.tree.leaves(weight)
        self._copies.setdefault(tensor.name, []).extend(names)

    def with_stored_names(self, network: Network) -> Network:
        """Rename each tied tensor that the checkpoint lacks to the first of its other names that is stored."""
        if all(name in self._stored for name in self._copies):
            return network

        def stored(tensor: Tensor) -> Tensor:
            for name in (tensor.name, *self._copies.get(tensor.name, ())):
                if name in self._stored:
                    return replace(tensor, name=name)
            return tensor

        return jax.tree.map(stored, network)

    def activation(self, setting: str, default: str) -> Activation:
        """Return the activation that a setting of the config names, and refuse one that is not implemented."""
        self.config.require(setting, *ACTIVATIONS)
        return Activation(self.config.get(setting, None) or default)

    def rope_parameters(self, **defaults: Setting) -> dict[str, Setting]:
        """Read the rope settings from where either `transformers` 4 or 5 writes them, on top of `defaults`."""
        older, newer = self.config.get("rope_scaling", None), self.config.get("rope_parameters", None)
        return {**defaults, **(older or newer or {})}

    def rotary(self, dim: int, context: int) -> Rotary:
        """Return the config's rotary embedding, for a family that rotates all `dim` dimensions of a head."""
        self.config.require("partial_rotary_factor", 1.0)
        parameters = self.rope_parameters(rope_theta=self.config.get("rope_theta", 10000.0))
        if parameters.get("partial_rotary_factor") == 1:
            del parameters["partial_rotary_factor"]
        return rotary(dim, parameters, context)

    def layer(self, index: int, n_heads: int, head_dim: int, stack: str = DEFAULT_STACK) -> Layer:
        """Describe a layer that had `n_heads` heads, with those of them that pruning has left."""
        layer = Layer(stack, index, tuple(range(n_heads)), head_dim)
        return replace(layer, heads=self.config.kept_heads(layer.name, layer.heads))

    def block(
        self,
        layer: Layer,
        names: tuple[str, str, str, str],
        after: After,
        *,
        width: int,
        n_heads: int,
        n_keys: int | None = None,
        biases: tuple[bool, bool] = (True, True),
        fused: tuple[int, int] = (1, 1),
        in_rows: bool = False,
        norms_across_heads: tuple[RMSNorm, RMSNorm] | None = None,
        whole_keys: bool = False,
        cross: bool = False,
        gates_output: bool = False,
        **attention: Any,
    ) -> Block:
        """Describe one attention layer, together with all that follows it up to the next.

        Args:
            layer: the layer's name and remaining heads, from `NetworkBuilder.layer`.
            names: the names of the query, key, value and output projections.
            after: what follows the output projection, which is usually norms and an MLP. The MLP is described
                as it was before any pruning.
            width: the width of the residual stream.
            n_heads, n_keys: how many query heads and key-value heads the unpruned layer has.
            biases: whether the query, key and value projections have biases, and whether the output projection does.
            fused: how one tensor holds equally many queries, keys and values, as `HeadAxis.outer` and `inner`.
                `(3, 1)` means all queries first, as in GPT-2. `(1, 3)` means head by head, as in GPT-NeoX.
            in_rows: whether one tensor holds all queries, then all keys, then all values, in parts that may differ
                in size.
            norms_across_heads: a norm over all queries together, and one over all keys. These need every head, so
                pruning then leaves both projections whole.
            whole_keys: whether other blocks use the same key and value projections, so that pruning leaves them whole.
            cross: whether the keys and values come from the encoder.
            gates_output: whether the query projection holds an output gate after each head's query.
            attention: the other fields of `Attention`, such as `norm`, `rotary` and `window`.
        """
        n_keys = n_keys or n_heads
        if n_heads % n_keys:
            raise ValueError(f"config.json has {n_heads} heads, which {n_keys} key-value heads do not divide")
        window = attention.get("window")
        if window is not None and not (isinstance(window, int) and window >= 1):
            # A query that sees no key, not even its own, would spread its attention over all, later ones included.
            raise ValueError(f"config.json gives attention a window of {window!r}: use null, or at least 1 token")
        # Pruning removes a key-value head along with the last query head that reads it.
        groups = [head // (n_heads // n_keys) for head in layer.heads]
        key_numbers = tuple(dict.fromkeys(groups))
        queries = HeadAxis(layer.name, 1 - self.input_axis, tuple(layer.heads), n_heads, layer.head_dim, *fused)
        keys = replace(queries, numbers=key_numbers, full=n_keys)

        # With `in_rows`, the rows of projection `i` run from `ends[i]` to `ends[i + 1]`.
        ends = [0, *accumulate(len(heads.numbers) * heads.dim for heads in (queries, keys, keys))]

        def projection(index: int, heads: HeadAxis) -> Linear:
            """Describe the projection to queries (`index` 0), keys (1) or values (2)."""
            name = names[index]
            makes_scores = index < 2
            is_prunable = norms_across_heads is None or not makes_scores
            if whole_keys and index > 0:
                is_prunable = False
            # `n_out` counts the outputs of the stored tensor, of which `part` or `rows` picks this projection's.
            n_out = len(heads.numbers) * heads.dim * max(fused)
            part, rows = None, None
            if max(fused) > 1:
                part = index % fused[0], index % fused[1]
            if in_rows:
                rows = ends[index], ends[index + 1]
                n_out = ends[-1]
            if not is_prunable:
                n_out = heads.full * heads.dim
            weight = replace(self._weight(name, width, n_out), shard_axis=heads.axis)
            bias = Tensor(f"{name}.bias", (n_out,))
            if is_prunable:
                weight = replace(weight, heads=heads, part=part, rows=rows)
                bias = replace(bias, heads=replace(heads, axis=0), part=part, rows=rows)
            return Linear(self._matrix(weight), _placeholder(bias) if biases[0] else None, self.input_axis)

        if norms_across_heads is not None:
            attention["query_norm"] = NormAcrossHeads(norms_across_heads[0], tuple(layer.heads))
            attention["key_norm"] = NormAcrossHeads(norms_across_heads[1], key_numbers)
        if whole_keys:
            for name in ("key_norm", "value_norm"):
                attention[name] = KeptHeads(attention.get(name), key_numbers)
        query = projection(0, queries)
        if gates_output:
            query, attention["output_gate"] = self._paired_by_head(names[0], width, queries, biases[0])
        attention.setdefault("scale", layer.head_dim**-0.5)
        mixing = Attention(
            query=query,
            key=projection(1, keys),
            value=projection(2, keys),
            head_dim=layer.head_dim,
            key_of=tuple(map(key_numbers.index, groups)),
            **attention,
        )
        return self.block_around(
            mixing, layer, names[3], after, width=width, n_heads=n_heads, bias=biases[1], cross=cross
        )

    def block_around(
        self,
        mixing: Attention | DeltaNet,
        layer: Layer,
        name: str,
        after: After,
        *,
        width: int,
        n_heads: int,
        bias: bool,
        cross: bool = False,
    ) -> Block:
        """Describe a block whose heads come from `mixing`, and whose output projection is called `name`."""
        output = self._weight(name, len(layer.heads) * layer.head_dim, width)
        output_heads = HeadAxis(layer.name, self.input_axis, tuple(layer.heads), n_heads, layer.head_dim)
        neurons = None
        if after.n_hidden is not None:
            neurons = self.config.kept_neurons(layer.name, after.n_hidden)
            after = _with_neurons(after, layer.name, after.n_hidden, neurons)
        return Block(
            layer=layer,
            attention=mixing,
            projection=self._matrix(replace(output, heads=output_heads, projection=True, shard_axis=0)),
            bias=self.vector(f"{name}.bias", width) if bias else None,
            after=after,
            width=width,
            cross=cross,
            neurons=neurons,
        )

    def _paired_by_head(self, name: str, width: int, heads: HeadAxis, has_bias: bool) -> list[Linear]:
        """Describe two projections that one tensor holds, with both of a head's parts together."""
        heads, n_out = replace(heads, inner=2), 2 * len(heads.numbers) * heads.dim
        linears = []
        for part in ((0, 0), (0, 1)):
            weight = replace(self._weight(name, width, n_out), heads=heads, part=part, shard_axis=heads.axis)
            bias = Tensor(f"{name}.bias", (n_out,), heads=replace(heads, axis=0), part=part)
            linears.append(Linear(self._matrix(weight), _placeholder(bias) if has_bias else None, self.input_axis))
        return linears

    def _weight(self, name: str, n_in: int, n_out: int) -> Tensor:
        shape = (n_out, n_in) if self.input_axis else (n_in, n_out)
        # Splitting the wide side keeps an MLP's hidden layer local to each device.
        return Tensor(f"{name}.weight", shape, shard_axis=int(np.argmax(shape)))

    def _matrix(self, tensor: Tensor) -> Matrix:
        return Matrix(_placeholder(tensor), self._precision)


def _with_neurons(after: After, layer: str, n_neurons: int, kept: tuple[int, ...] | None) -> After:
    """Say where each tensor of an MLP has its neurons. If only some are `kept`, narrow the tensors to those."""
    mlp = cast(MLP, after.mlp)
    numbers = range(n_neurons) if kept is None else kept

    def narrowed(tensor: Tensor, axis: int, is_last: bool = False) -> Tensor:
        # A fused tensor has the neurons twice over, so each length and offset along the axis shrinks in proportion.
        def shrunk(size: int) -> int:
            return size // n_neurons * len(numbers)

        shape = (*tensor.shape[:axis], shrunk(tensor.shape[axis]), *tensor.shape[axis + 1 :])
        rows = None if tensor.rows is None else (shrunk(tensor.rows[0]), shrunk(tensor.rows[1]))
        neurons = HeadAxis(layer, axis, numbers, n_neurons, dim=1)
        return replace(tensor, shape=shape, rows=rows, neurons=neurons, reads_neurons=is_last)

    def into_neurons(linear: Linear) -> Linear:
        weight = jax.tree.map(lambda tensor: narrowed(tensor, 1 - linear.input_axis), linear.weight)
        return replace(linear, weight=weight, bias=jax.tree.map(lambda tensor: narrowed(tensor, 0), linear.bias))

    last_weight = jax.tree.map(lambda tensor: narrowed(tensor, mlp.down.input_axis, is_last=True), mlp.down.weight)
    gate = None if mlp.gate is None else into_neurons(mlp.gate)
    described = replace(mlp, up=into_neurons(mlp.up), down=replace(mlp.down, weight=last_weight), gate=gate)
    return replace(cast(Any, after), mlp=described)


def _placeholder(tensor: Tensor) -> jax.Array:
    """Let a `Tensor` pass the type checker as an array, since layers are annotated as they will be once loaded."""
    return cast(jax.Array, tensor)
