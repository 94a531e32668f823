"""GPT-NeoX, the architecture of Pythia."""

from typing import Any

import jax

from ..._pytrees import node
from ..blueprint import Blueprint, Tensor
from ..layers import MLP, Embedding, PreNorm, Readout
from ..network import Block, Network, Tower
from ..positions import rotary


@node
class Parallel:
    """The MLP reads the stream from before attention."""

    norm: Any
    mlp: MLP

    def __call__(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        return self.mlp(self.norm(x)) + attended + x


def gpt_neox(b: Blueprint) -> Network:
    b.architecture("ForCausalLM")
    b.get("is_decoder", False)  # It is causal whatever this says.
    width, n_heads, hidden = b.get("hidden_size"), b.get("num_attention_heads"), b.get("intermediate_size")
    context, eps = b.get("max_position_embeddings", 2048), b.get("layer_norm_eps", 1e-5)
    activation, bias = b.activation("hidden_act", "gelu"), b.get("attention_bias", True)
    after = Parallel if b.get("use_parallel_residual", True) else PreNorm
    # Configs from transformers 4 repeat the last two under newer names.
    rope = b.rope_parameters(
        rope_theta=b.get("rotary_emb_base", 10000), partial_rotary_factor=b.get("rotary_pct", 0.25)
    )
    b.require("rope_theta", rope["rope_theta"])
    b.require("partial_rotary_factor", rope["partial_rotary_factor"])
    rotation = rotary(int(width // n_heads * rope.pop("partial_rotary_factor")), rope, context)

    def block(i: int) -> Block:
        at = f"layers.{i}"
        up, down = (
            b.linear(f"{at}.mlp.dense_h_to_4h", width, hidden),
            b.linear(f"{at}.mlp.dense_4h_to_h", hidden, width),
        )
        fused = f"{at}.attention.query_key_value"
        return b.block(
            b.layer(i, n_heads, width // n_heads),
            (fused, fused, fused, f"{at}.attention.dense"),
            after(b.layer_norm(f"{at}.post_attention_layernorm", width, eps), MLP(up, activation, down)),
            width=width,
            n_heads=n_heads,
            biases=(bias, bias),
            fused=(1, 3),
            norm=b.layer_norm(f"{at}.input_layernorm", width, eps),
            rotary=rotation,
        )

    tokens = Tensor("embed_in.weight", (b.get("vocab_size"), width))
    tower = Tower(Embedding(tokens), tuple(map(block, range(b.get("num_hidden_layers")))), causal=True)
    readout = Readout((b.layer_norm("final_layer_norm", width, eps),), b.maybe_tied("embed_out.weight", tokens, False))
    return Network("causal", tower, readout, context, start_token=b.get("bos_token_id", 0))
