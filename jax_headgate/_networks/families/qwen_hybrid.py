"""Qwen3-Next and Qwen3.5, in which most layers are gated delta nets, and the others are attention with an output gate.

The two differ in how they store a delta net's input projections. With two key heads that each serve two heads:

    Qwen3.5       in_proj_qkv    q0 q1 k0 k1 v0 v1 v2 v3        and in_proj_z, in_proj_b and in_proj_a
    Qwen3-Next    in_proj_qkvz   q0 k0 v0 v1 z0 z1 q1 k1 v2 v3 z2 z3
                  in_proj_ba     b0 b1 a0 a1 b2 b3 a2 a3

`z` is the output gate, `b` the strength of an update, and `a` the step of the decay.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from ..._checkpoints.tensors import HeadAxis, Tensor
from ..attention.delta_net import DeltaNet
from ..attention.positions import Rotary, rotary
from ..block import Block
from ..builder import NetworkBuilder, family
from ..experts import WithSharedExpert
from ..layers import After, Linear, Norm, RMSNorm
from ..network import Network
from .llama import Decoder

# This describes the projections to q, k, v, z, b and a. It takes the module's name, and the heads of each of the six.
_Projections = Callable[[Decoder, str, Sequence[HeadAxis]], list[Linear]]


@family("qwen3_next")
def qwen3_next(build: NetworkBuilder) -> Network:
    config, decoder = build.config, _decoder(build, n_keys=2)
    dense = config.get("mlp_only_layers", None) or []
    period = config.get("decoder_sparse_step", 1)
    renormalised = config.get("norm_topk_prob", True)
    has_experts = config.get("num_experts", None) != 0
    for name in ("num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"):
        config.get(name, None)  # These are not read again if no layer has experts.

    def mlp(i: int) -> Norm:
        is_sparse = has_experts and i not in dense and (i + 1) % period == 0
        return _experts(decoder, i, renormalised) if is_sparse else decoder.mlp(i)

    return _network(decoder, _grouped_by_key, mlp)


@family("qwen3_5_text")
def qwen3_5_text(build: NetworkBuilder) -> Network:
    decoder = _decoder(build, n_keys=4)
    return _network(decoder, _one_after_another, decoder.mlp)


@family("qwen3_5_moe_text")
def qwen3_5_moe_text(build: NetworkBuilder) -> Network:
    decoder = _decoder(build, n_keys=2)
    build.config.require("norm_topk_prob", True)
    return _network(decoder, _one_after_another, lambda i: _experts(decoder, i, renormalised=True))


@family("qwen3_5")
def qwen3_5(build: NetworkBuilder) -> Network:
    _open_text_part(build)
    return qwen3_5_text(build)


@family("qwen3_5_moe")
def qwen3_5_moe(build: NetworkBuilder) -> Network:
    _open_text_part(build)
    return qwen3_5_moe_text(build)


def _open_text_part(build: NetworkBuilder) -> None:
    build.config.architecture("ForConditionalGeneration", "ForCausalLM")
    build.config.open_text_part()


def _decoder(build: NetworkBuilder, n_keys: int) -> Decoder:
    decoder = Decoder(build, context=32768, head_dim=256, n_keys=n_keys)
    decoder.read_bias()
    decoder.norm_offset = 1.0
    build.config.require("attn_output_gate", True)
    build.config.require("output_gate_type", "swish", "silu")
    build.config.get("mtp_num_hidden_layers", None)  # These layers only draft tokens, to generate faster.
    return decoder


def _network(decoder: Decoder, projections: _Projections, mlp: Callable[[int], Norm]) -> Network:
    period = decoder.config.get("full_attention_interval", 4)
    is_delta_net = decoder.layers_of_type("linear_attention", lambda i: (i + 1) % period != 0)
    rotation = _rotary(decoder)
    decoder.config.assume(
        linear_num_value_heads=32,
        linear_num_key_heads=16,
        linear_value_head_dim=128,
        linear_key_head_dim=128,
        linear_conv_kernel_dim=4,
    )

    def block(i: int) -> Block:
        after = decoder.pre_norm(i, mlp(i))
        if is_delta_net[i]:
            return _delta_block(decoder, i, after, projections)
        return decoder.block(i, after, rotary=rotation, gates_output=True, **decoder.head_norms(i))

    return decoder.network(block)


def _rotary(decoder: Decoder) -> Rotary:
    parameters = decoder.build.rope_parameters(
        rope_theta=decoder.config.get("rope_theta", 10000.0),
        partial_rotary_factor=decoder.config.get("partial_rotary_factor", 0.25),
    )
    # These share the frequencies out among time, height and width. A token of text has one position for all three.
    parameters.pop("mrope_section", None)
    parameters.pop("mrope_interleaved", None)
    return rotary(int(decoder.head_dim * parameters.pop("partial_rotary_factor")), parameters, decoder.context)


def _delta_block(decoder: Decoder, i: int, after: After, projections: _Projections) -> Block:
    build, config, at = decoder.build, decoder.config, f"layers.{i}.linear_attn"
    n_heads, n_keys = config.get("linear_num_value_heads"), config.get("linear_num_key_heads")
    if n_heads % n_keys:
        raise ValueError(f"config.json has {n_heads} delta-net heads, which {n_keys} key heads do not divide")
    layer = build.layer(i, n_heads, config.get("linear_value_head_dim"))
    # Pruning removes a query and a key along with the last head that reads them.
    groups = [head // (n_heads // n_keys) for head in layer.heads]
    keys = HeadAxis(layer.name, 0, tuple(dict.fromkeys(groups)), n_keys, config.get("linear_key_head_dim"))
    values = HeadAxis(layer.name, 0, tuple(layer.heads), n_heads, layer.head_dim)
    scalars = replace(values, dim=1)

    def for_each_head(name: str) -> Tensor:
        return Tensor(f"{at}.{name}", (len(layer.heads),), heads=scalars)

    q, k, v, z, b, a = projections(decoder, at, (keys, keys, values, values, scalars, scalars))
    filters = _in_rows(f"{at}.conv1d.weight", (keys, keys, values), (1, config.get("linear_conv_kernel_dim")))
    net = DeltaNet(
        norm=decoder.norm(f"layers.{i}.input_layernorm"),
        projections=(q, k, v),
        filters=tuple(map(build.array_of, filters)),
        activation=build.activation(*decoder.activation),
        strength=b,
        step=replace(a, bias=build.array_of(for_each_head("dt_bias"))),
        log_rate=build.array_of(for_each_head("A_log")),
        # This is the only norm whose stored scale has nothing added to it.
        output_norm=RMSNorm(build.vector(f"{at}.norm.weight", layer.head_dim), config.get("rms_norm_eps", 1e-6)),
        output_gate=z,
        key_dim=keys.dim,
        head_dim=layer.head_dim,
        key_of=tuple(map(keys.numbers.index, groups)),
    )
    return build.block_around(net, layer, f"{at}.out_proj", after, width=decoder.width, n_heads=n_heads, bias=False)


def _in_rows(name: str, parts: Sequence[HeadAxis], other_axes: tuple[int, ...]) -> list[Tensor]:
    """Describe the parts of a tensor that holds all heads of one part, and then all of the next."""
    ends = [0, *accumulate(len(heads.numbers) * heads.dim for heads in parts)]
    shape = ends[-1], *other_axes
    return [Tensor(name, shape, heads=heads, rows=rows) for heads, rows in zip(parts, pairwise(ends))]


def _one_after_another(decoder: Decoder, at: str, parts: Sequence[HeadAxis]) -> list[Linear]:
    """Describe a delta net's projections as Qwen3.5 stores them."""
    tensors = _in_rows(f"{at}.in_proj_qkv.weight", parts[:3], (decoder.width,))
    for letter, heads in zip("zba", parts[3:]):
        tensors += _in_rows(f"{at}.in_proj_{letter}.weight", [heads], (decoder.width,))
    return [decoder.build.linear_of(tensor) for tensor in tensors]


def _grouped_by_key(decoder: Decoder, at: str, parts: Sequence[HeadAxis]) -> list[Linear]:
    """Describe a delta net's projections as Qwen3-Next stores them, in a group of rows for each key head.

    Groups must be of one size, so a pruned checkpoint keeps these tensors whole. Only the rows in use are loaded.
    """
    n_groups, linears = parts[0].full, []
    for name, stored in (("qkvz", parts[:4]), ("ba", parts[4:])):
        ends = list(accumulate(heads.full * heads.dim // n_groups for heads in stored))
        all_rows = np.arange(n_groups * ends[-1]).reshape(n_groups, -1)
        for heads, own_rows in zip(stored, np.split(all_rows, ends[:-1], axis=1)):
            picked = own_rows.reshape(heads.full, heads.dim)[list(heads.numbers)].ravel().tolist()
            tensor = Tensor(f"{at}.in_proj_{name}.weight", (all_rows.size, decoder.width), picked=tuple(picked))
            linears.append(decoder.build.linear_of(tensor))
    return linears


def _experts(decoder: Decoder, i: int, renormalised: bool) -> WithSharedExpert:
    build, config, width, at = decoder.build, decoder.config, decoder.width, f"layers.{i}.mlp"
    count, hidden = config.get("num_experts"), config.get("moe_intermediate_size")
    routed = decoder.experts(at, ("gate_proj", "up_proj", "down_proj"), count, hidden, renormalised)
    if build.is_stored(f"{at}.experts.gate_up_proj"):
        routed = replace(routed, stack=decoder.fused_experts(f"{at}.experts", count, hidden))

    shared = decoder.gated_mlp(f"{at}.shared_expert", config.get("shared_expert_intermediate_size"))
    return WithSharedExpert(routed, shared, build.linear(f"{at}.shared_expert_gate", width, 1, bias=False))
