"""Phi-3 and Phi-4, which are Llama with fused projections."""

import math

import numpy as np

from ..attention.positions import Rotary, rotary
from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP
from ..network import Network
from .llama import Decoder


@family("phi3")
def phi3(build: NetworkBuilder) -> Network:
    config = build.config
    config.assume(rms_norm_eps=1e-5)
    # These models were published with a copy of the code that `transformers` has since taken in.
    code = (config.get("auto_map", None) or {}).get("AutoModelForCausalLM")
    if code is not None and not str(code).endswith("modeling_phi3.Phi3ForCausalLM"):
        raise ValueError(f"the config setting auto_map names {code}, and no checkpoint's own code is run")
    config.require("full_attn_mod", 1)
    decoder = Decoder(build, context=4096)
    rotation = _rotation(decoder)
    window = config.get("sliding_window", None)
    hidden = config.get("intermediate_size")

    def block(i: int) -> Block:
        gate, up = build.halves(f"layers.{i}.mlp.gate_up_proj", decoder.width, hidden)
        down = build.linear(f"layers.{i}.mlp.down_proj", hidden, decoder.width, bias=False)
        mlp = MLP(up, build.activation(*decoder.activation), down, gate)
        return decoder.block(i, decoder.pre_norm(i, mlp), in_rows=True, rotary=rotation, window=window)

    return decoder.network(block)


def _rotation(decoder: Decoder) -> Rotary:
    """Return the rotary embedding. For LongRoPE, also shorten the decoder's context to the trained length."""
    config = decoder.config
    rope = decoder.build.rope_parameters(
        rope_theta=config.get("rope_theta", 10000.0), partial_rotary_factor=config.get("partial_rotary_factor", 1.0)
    )
    dim = int(decoder.head_dim * rope.pop("partial_rotary_factor"))
    trained = config.get("original_max_position_embeddings", 4096)
    rope.pop("original_max_position_embeddings", None)
    # Phi-3's configs have called LongRoPE by all three of these names.
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su", "yarn"):
        return rotary(dim, rope, decoder.context)

    stretch = max(rope.pop("factor", None) or decoder.context / trained, 1)
    magnitude = rope.pop("attention_factor", None) or math.sqrt(1 + math.log(stretch, trained))
    short_factor = rope.pop("short_factor", None) or ()
    if len(short_factor) != dim // 2:
        raise ValueError(f"the rope setting short_factor must have {dim // 2} numbers")
    # One token past the trained length, every token before it would be rotated by `long_factor` instead.
    decoder.context = min(decoder.context, trained)
    plain = rotary(dim, rope | {"rope_type": "default", "long_factor": None}, decoder.context)
    return Rotary(tuple(np.divide(plain.frequencies, short_factor).tolist()), magnitude)
