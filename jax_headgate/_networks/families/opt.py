"""OPT. Only the 350M model has its norms after the residual sums, and embeddings narrower than its residual stream."""

from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP, Embedding, LayerNorm, Norm, PostNorm, PreNorm, Readout
from ..network import Network, Tower

# OPT's table of positions begins with two rows that no token uses.
_FIRST_POSITION = 2


@family("opt")
def opt(build: NetworkBuilder) -> Network:
    config = build.config
    config.architecture("ForCausalLM")
    config.require("layer_norm_elementwise_affine", True)
    width = config.get("hidden_size")
    n_heads = config.get("num_attention_heads")
    hidden = config.get("ffn_dim")
    context = config.get("max_position_embeddings", 2048)
    bias = config.get("enable_bias", True)
    norm_first = config.get("do_layer_norm_before", True)
    activation = build.activation("activation_function", "relu")

    def norm(name: str) -> LayerNorm:
        return build.layer_norm(f"{name}_layer_norm", width, 1e-5)

    def block(i: int) -> Block:
        at = f"decoder.layers.{i}"
        up = build.linear(f"{at}.fc1", width, hidden, bias)
        down = build.linear(f"{at}.fc2", hidden, width, bias)
        mlp = MLP(up, activation, down)
        attention_norm = norm(f"{at}.self_attn")
        mlp_norm = norm(f"{at}.final")
        q, k, v, output = (f"{at}.self_attn.{name}_proj" for name in ("q", "k", "v", "out"))
        return build.block(
            build.layer(i, n_heads, width // n_heads),
            (q, k, v, output),
            PreNorm(mlp_norm, mlp) if norm_first else PostNorm(attention_norm, mlp, mlp_norm),
            width=width,
            n_heads=n_heads,
            biases=(bias, bias),
            norm=attention_norm if norm_first else None,
        )

    token_width = config.get("word_embed_proj_dim", None) or width
    tokens = build.matrix("decoder.embed_tokens.weight", config.get("vocab_size", 50272), token_width)
    positions = build.matrix("decoder.embed_positions.weight", context + _FIRST_POSITION, width)
    widen = None
    before_logits: list[Norm] = []
    if norm_first and not config.get("_remove_final_layer_norm", False):
        before_logits.append(norm("decoder.final"))
    if token_width != width:
        widen = build.linear("decoder.project_in", token_width, width, bias=False)
        before_logits.append(build.linear("decoder.project_out", width, token_width, bias=False))
    embedding = Embedding(tokens, positions, first_position=_FIRST_POSITION, widen=widen)
    tower = Tower(embedding, tuple(map(block, range(config.get("num_hidden_layers")))), causal=True)
    readout = Readout(tuple(before_logits), build.maybe_tied("lm_head.weight", tokens, tied=True))
    return Network("causal", tower, readout, context, start_token=config.get("bos_token_id", 2))
