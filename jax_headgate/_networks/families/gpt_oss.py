"""gpt-oss, which has attention sinks, a window in every other layer, and experts that are published in MXFP4."""

from dataclasses import replace
from typing import cast

import jax

from ..._checkpoints.config import Config
from ..._checkpoints.tensors import AxisSlice, HeadAxis, Tensor
from ..._support.pytrees import node, static
from ..attention.positions import Rotary, rotary
from ..block import Block
from ..builder import NetworkBuilder, family
from ..experts import Experts, n_chosen
from ..layers import MLP, Activation, Linear
from ..network import Network
from .llama import Decoder

# `transformers` uses these if a config has no rope settings.
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@node
class ClampedMLP(MLP):
    """A gated MLP whose two products are clamped. Its gate is `g * sigmoid(gain * g)`, and 1 is added to the other."""

    gain: float = static(default=1.0)
    limit: float = static(default=float("inf"))

    def hidden(self, x: jax.Array) -> jax.Array:
        gate = cast(Linear, self.gate)(x, coarse=True).clip(max=self.limit)
        up = self.up(x, coarse=True).clip(-self.limit, self.limit)
        return self.activation(self.gain * gate) / self.gain * (up + 1)


@family("gpt_oss")
def gpt_oss(build: NetworkBuilder) -> Network:
    config = build.config
    config.assume(rms_norm_eps=1e-5, attention_bias=True, num_experts_per_tok=4)
    config.require("hidden_act", "silu")
    _check_quantisation(config)
    decoder = Decoder(build, context=131072, head_dim=64, n_keys=8)
    decoder.read_bias()
    sliding = decoder.sliding(lambda i: i % 2 == 0)
    window, rotation = config.get("sliding_window", 128), _rotation(decoder)

    def block(i: int) -> Block:
        layer = build.layer(i, decoder.n_heads, decoder.head_dim)
        by_head = HeadAxis(layer.name, 0, tuple(layer.heads), decoder.n_heads, dim=1)
        sinks = Tensor(f"layers.{i}.self_attn.sinks", (len(layer.heads),), heads=by_head)
        after = decoder.pre_norm(i, _experts(decoder, f"layers.{i}.mlp"))
        return decoder.block(i, after, window=window if sliding[i] else None, rotary=rotation, sinks=sinks)

    return decoder.network(block)


def _check_quantisation(config: Config) -> None:
    """Accept only MXFP4. The names of the stored tensors say which experts are packed."""
    settings = config.get("quantization_config", None)
    if settings and (not isinstance(settings, dict) or settings.get("quant_method") != "mxfp4"):
        raise ValueError("the config setting quantization_config is implemented only for the quant_method mxfp4")


def _rotation(decoder: Decoder) -> Rotary:
    decoder.config.require("partial_rotary_factor", 1.0)
    parameters = decoder.build.rope_parameters() or _YARN
    theta = decoder.config.get("rope_theta", 150000.0)
    return rotary(decoder.head_dim, {"rope_theta": theta, **parameters}, decoder.context)


def _experts(decoder: Decoder, at: str) -> Experts:
    build, config, width = decoder.build, decoder.config, decoder.width
    count, hidden = config.get("num_local_experts"), config.get("intermediate_size")
    chosen = n_chosen(config, "num_experts_per_tok", count)
    config.require("experts_per_token", chosen)  # The published configs repeat the number under this name.

    def stack(name: str, n_in: int, n_out: int, outputs: tuple[int, int, int]) -> Linear:
        """Describe one product of all the experts. `outputs` is the slice of the stored outputs that it has."""
        name = f"{at}.experts.{name}"
        if build.is_stored(f"{name}_blocks"):
            weight = Tensor(name, (count, n_out, n_in), sliced=AxisSlice(1, *outputs), shard_axis=1, is_mxfp4=True)
        else:
            weight = Tensor(name, (count, n_in, n_out), sliced=AxisSlice(2, *outputs), shard_axis=2)
        bias = Tensor(f"{name}_bias", (count, n_out), sliced=AxisSlice(1, *outputs), shard_axis=1)
        return replace(build.linear_of(weight, input_axis=int(weight.is_mxfp4)), bias=cast(jax.Array, bias))

    # The outputs of the gate and of the up projection alternate in one tensor.
    gate, up = (stack("gate_up_proj", width, 2 * hidden, (first, 2 * hidden, 2)) for first in (0, 1))
    down = stack("down_proj", hidden, width, (0, width, 1))
    gain, limit = config.get("swiglu_alpha", 1.702), config.get("swiglu_limit", 7.0)
    mlps = ClampedMLP(up, Activation("silu"), down, gate, gain, limit)
    return Experts(build.linear(f"{at}.router", width, count), mlps, chosen, renormalised=True)
