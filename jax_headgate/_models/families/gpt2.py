"""GPT-2 and DistilGPT-2."""

from ..blueprint import Blueprint, Tensor
from ..layers import MLP, Embedding, PreNorm, Readout
from ..network import Block, Network, Tower


def gpt2(b: Blueprint) -> Network:
    b.architecture("LMHeadModel", "GPT2Model")
    b.input_axis = 0
    width, n_heads, context = b.get("n_embd"), b.get("n_head"), b.get("n_positions", 1024)
    hidden, eps = b.get("n_inner", None) or 4 * width, b.get("layer_norm_epsilon", 1e-5)
    activation = b.activation("activation_function", "gelu_new")
    scale = (width // n_heads) ** -0.5 if b.get("scale_attn_weights", True) else 1.0
    by_depth = b.get("scale_attn_by_inverse_layer_idx", False)
    b.get("reorder_and_upcast_attn", False)  # Scores are float32 in any case.

    def block(i: int) -> Block:
        at = f"h.{i}"
        mlp = MLP(b.linear(f"{at}.mlp.c_fc", width, hidden), activation, b.linear(f"{at}.mlp.c_proj", hidden, width))
        fused = f"{at}.attn.c_attn"
        return b.block(
            b.layer(i, n_heads, width // n_heads),
            (fused, fused, fused, f"{at}.attn.c_proj"),
            PreNorm(b.layer_norm(f"{at}.ln_2", width, eps), mlp),
            width=width,
            n_heads=n_heads,
            fused=(3, 1),
            norm=b.layer_norm(f"{at}.ln_1", width, eps),
            scale=scale / (i + 1) if by_depth else scale,
        )

    tokens = Tensor("wte.weight", (b.get("vocab_size", 50257), width))
    embedding = Embedding(tokens, Tensor("wpe.weight", (context, width)))
    tower = Tower(embedding, tuple(map(block, range(b.get("n_layer")))), causal=True)
    readout = Readout((b.layer_norm("ln_f", width, eps),), b.maybe_tied("lm_head.weight", tokens, True))
    return Network("causal", tower, readout, context, start_token=b.get("bos_token_id", 50256))
