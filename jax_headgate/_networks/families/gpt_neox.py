"""GPT-NeoX, the architecture of Pythia."""

from ..attention.positions import rotary
from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP, Embedding, Parallel, PreNorm, Readout
from ..network import Network, Tower


@family("gpt_neox")
def gpt_neox(build: NetworkBuilder) -> Network:
    config = build.config
    config.architecture("ForCausalLM")
    config.get("is_decoder", False)  # The model is causal whatever this says.
    width = config.get("hidden_size")
    n_heads = config.get("num_attention_heads")
    hidden = config.get("intermediate_size")
    context = config.get("max_position_embeddings", 2048)
    eps = config.get("layer_norm_eps", 1e-5)
    activation = build.activation("hidden_act", "gelu")
    bias = config.get("attention_bias", True)
    after = Parallel if config.get("use_parallel_residual", True) else PreNorm
    rope = build.rope_parameters(
        rope_theta=config.get("rotary_emb_base", 10000), partial_rotary_factor=config.get("rotary_pct", 0.25)
    )
    # Configs from transformers 4 may repeat those two settings under newer names, and the copies must agree.
    config.require("rope_theta", rope["rope_theta"])
    config.require("partial_rotary_factor", rope["partial_rotary_factor"])
    rotated_dim = int(width // n_heads * rope.pop("partial_rotary_factor"))
    rotation = rotary(rotated_dim, rope, context)

    def block(i: int) -> Block:
        at = f"layers.{i}"
        up = build.linear(f"{at}.mlp.dense_h_to_4h", width, hidden)
        down = build.linear(f"{at}.mlp.dense_4h_to_h", hidden, width)
        fused = f"{at}.attention.query_key_value"
        return build.block(
            build.layer(i, n_heads, width // n_heads),
            (fused, fused, fused, f"{at}.attention.dense"),
            after(build.layer_norm(f"{at}.post_attention_layernorm", width, eps), MLP(up, activation, down)),
            width=width,
            n_heads=n_heads,
            biases=(bias, bias),
            fused=(1, 3),
            norm=build.layer_norm(f"{at}.input_layernorm", width, eps),
            rotary=rotation,
        )

    tokens = build.matrix("embed_in.weight", config.get("vocab_size"), width)
    tower = Tower(Embedding(tokens), tuple(map(block, range(config.get("num_hidden_layers")))), causal=True)
    final_norm = build.layer_norm("final_layer_norm", width, eps)
    readout = Readout((final_norm,), build.maybe_tied("embed_out.weight", tokens, tied=False))
    return Network("causal", tower, readout, context, start_token=config.get("bos_token_id", 0))
