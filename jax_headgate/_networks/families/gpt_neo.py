"""GPT-Neo, the architecture of TinyStories. Its scores are not scaled, and every other layer has a window."""

from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import MLP, Embedding, PreNorm, Readout
from ..network import Network, Tower


@family("gpt_neo")
def gpt_neo(build: NetworkBuilder) -> Network:
    config = build.config
    config.architecture("ForCausalLM")
    width = config.get("hidden_size")
    n_heads = config.get("num_heads")
    n_layers = config.get("num_layers")
    hidden = config.get("intermediate_size", None) or 4 * width
    eps = config.get("layer_norm_epsilon", 1e-5)
    context = config.get("max_position_embeddings", 2048)
    window = config.get("window_size", 256)
    activation = build.activation("activation_function", "gelu_new")
    # The config lists patterns of layers, each with the number of times that it repeats.
    runs = config.get("attention_types", None) or [[["global", "local"], 12]]
    kinds = [kind for run, repeats in runs for kind in run * repeats]
    config.require("attention_layers", kinds)
    if len(kinds) != n_layers or set(kinds) - {"global", "local"}:
        raise ValueError(f"the config setting attention_types={runs} is not implemented for {n_layers} layers")

    def block(i: int) -> Block:
        at = f"h.{i}"
        up = build.linear(f"{at}.mlp.c_fc", width, hidden)
        down = build.linear(f"{at}.mlp.c_proj", hidden, width)
        q, k, v, output = (f"{at}.attn.attention.{name}_proj" for name in ("q", "k", "v", "out"))
        return build.block(
            build.layer(i, n_heads, width // n_heads),
            (q, k, v, output),
            PreNorm(build.layer_norm(f"{at}.ln_2", width, eps), MLP(up, activation, down)),
            width=width,
            n_heads=n_heads,
            biases=(False, True),
            norm=build.layer_norm(f"{at}.ln_1", width, eps),
            scale=1.0,
            window=window if kinds[i] == "local" else None,
        )

    tokens = build.matrix("wte.weight", config.get("vocab_size", 50257), width)
    embedding = Embedding(tokens, build.matrix("wpe.weight", context, width))
    tower = Tower(embedding, tuple(map(block, range(n_layers))), causal=True)
    readout = Readout((build.layer_norm("ln_f", width, eps),), build.maybe_tied("lm_head.weight", tokens, tied=True))
    return Network("causal", tower, readout, context, start_token=config.get("bos_token_id", 50256))
