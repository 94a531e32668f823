"""GPT-J, in which attention and the MLP run in parallel, and share one norm of the residual stream."""

from dataclasses import replace

from ..attention.positions import rotary
from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP, Embedding, Parallel, Readout
from ..network import Network, Tower


@family("gptj")
def gptj(build: NetworkBuilder) -> Network:
    config = build.config
    config.architecture("ForCausalLM")
    config.require("rotary", True)
    config.require("scale_attn_weights", True)
    width = config.get("n_embd")
    n_heads = config.get("n_head")
    context = config.get("n_positions", 2048)
    hidden = config.get("n_inner", None) or 4 * width
    eps = config.get("layer_norm_epsilon", 1e-5)
    activation = build.activation("activation_function", "gelu_new")
    config.assume(rotary_dim=64, vocab_size=50400)
    rotation = replace(rotary(config.get("rotary_dim"), {"rope_theta": 10000}, context), neighbours=True)

    def block(i: int) -> Block:
        at = f"h.{i}"
        up = build.linear(f"{at}.mlp.fc_in", width, hidden)
        down = build.linear(f"{at}.mlp.fc_out", hidden, width)
        q, k, v, output = (f"{at}.attn.{name}_proj" for name in ("q", "k", "v", "out"))
        norm = build.layer_norm(f"{at}.ln_1", width, eps)
        return build.block(
            build.layer(i, n_heads, width // n_heads),
            (q, k, v, output),
            Parallel(norm, MLP(up, activation, down)),
            width=width,
            n_heads=n_heads,
            biases=(False, False),
            norm=norm,
            rotary=rotation,
        )

    n_tokens = config.get("vocab_size")
    tokens = build.matrix("wte.weight", n_tokens, width)
    tower = Tower(Embedding(tokens), tuple(map(block, range(config.get("n_layer")))), causal=True)
    weight = build.maybe_tied("lm_head.weight", tokens, tied=False)
    bias = build.vector("lm_head.bias", n_tokens)
    readout = Readout((build.layer_norm("ln_f", width, eps),), weight, bias)
    return Network("causal", tower, readout, context, start_token=config.get("bos_token_id", 50256))
