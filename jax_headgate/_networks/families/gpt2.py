"""GPT-2 and DistilGPT-2."""

from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP, Embedding, PreNorm, Readout
from ..network import Network, Tower


@family("gpt2")
def gpt2(build: NetworkBuilder) -> Network:
    config = build.config
    config.architecture("LMHeadModel", "GPT2Model")
    build.input_axis = 0
    width = config.get("n_embd")
    n_heads = config.get("n_head")
    context = config.get("n_positions", 1024)
    hidden = config.get("n_inner", None) or 4 * width
    eps = config.get("layer_norm_epsilon", 1e-5)
    activation = build.activation("activation_function", "gelu_new")
    head_dim = width // n_heads
    scale = head_dim**-0.5 if config.get("scale_attn_weights", True) else 1.0
    by_depth = config.get("scale_attn_by_inverse_layer_idx", False)
    config.get("reorder_and_upcast_attn", False)  # Scores are float32 in any case.

    def block(i: int) -> Block:
        at = f"h.{i}"
        up = build.linear(f"{at}.mlp.c_fc", width, hidden)
        down = build.linear(f"{at}.mlp.c_proj", hidden, width)
        fused = f"{at}.attn.c_attn"
        return build.block(
            build.layer(i, n_heads, head_dim),
            (fused, fused, fused, f"{at}.attn.c_proj"),
            PreNorm(build.layer_norm(f"{at}.ln_2", width, eps), MLP(up, activation, down)),
            width=width,
            n_heads=n_heads,
            fused=(3, 1),
            norm=build.layer_norm(f"{at}.ln_1", width, eps),
            scale=scale / (i + 1) if by_depth else scale,
        )

    tokens = build.matrix("wte.weight", config.get("vocab_size", 50257), width)
    embedding = Embedding(tokens, build.matrix("wpe.weight", context, width))
    tower = Tower(embedding, tuple(map(block, range(config.get("n_layer")))), causal=True)
    readout = Readout((build.layer_norm("ln_f", width, eps),), build.maybe_tied("lm_head.weight", tokens, tied=True))
    return Network("causal", tower, readout, context, start_token=config.get("bos_token_id", 50256))
