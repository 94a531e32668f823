"""T5 and Flan-T5, with the stacks `encoder`, `decoder` and `cross`."""

from ..attention.positions import RelativeBias
from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import ACTIVATIONS, MLP, After, Embedding, Linear, PreNorm, Readout, Residual, RMSNorm
from ..network import Network, Tower


@family("t5")
def t5(build: NetworkBuilder) -> Network:
    config = build.config
    config.architecture("ForConditionalGeneration", "WithLMHeadModel")
    width = config.get("d_model")
    n_heads = config.get("num_heads")
    hidden = config.get("d_ff")
    n_layers = config.get("num_layers")
    config.require("feed_forward_proj", *ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS))
    kind = config.get("feed_forward_proj", "relu")
    activation = build.activation("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    n_buckets = config.get("relative_attention_num_buckets", 32)
    reach = config.get("relative_attention_max_distance", 128)

    def norm(name: str) -> RMSNorm:
        return RMSNorm(build.vector(f"{name}.weight", width), config.get("layer_norm_epsilon", 1e-6))

    def feed_forward(at: str) -> PreNorm:
        def up(name: str) -> Linear:
            return build.linear(f"{at}.DenseReluDense.{name}", width, hidden, bias=False)

        down = build.linear(f"{at}.DenseReluDense.wo", hidden, width, bias=False)
        gated = config.get("is_gated_act", kind.startswith("gated-"))
        mlp = MLP(up("wi_1"), activation, down, up("wi_0")) if gated else MLP(up("wi"), activation, down)
        return PreNorm(norm(f"{at}.layer_norm"), mlp)

    def block(stack: str, i: int, after: After) -> Block:
        layer = build.layer(i, n_heads, config.get("d_kv"), stack)
        cross = stack == "cross"
        if cross:
            at = f"decoder.block.{i}.layer.1"
            inner = f"{at}.EncDecAttention"
        else:
            at = f"{stack}.block.{i}.layer.0"
            inner = f"{at}.SelfAttention"
        # Every layer reads its heads' columns from the first layer's table of biases, so pruning leaves that whole.
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = build.matrix(name, n_buckets, n_heads, columns=tuple(layer.heads))
        return build.block(
            layer,
            (f"{inner}.q", f"{inner}.k", f"{inner}.v", f"{inner}.o"),
            after,
            width=width,
            n_heads=n_heads,
            biases=(False, False),
            cross=cross,
            norm=norm(f"{at}.layer_norm"),
            scale=1.0,
            relative=None if cross else RelativeBias(table, reach, two_sided=stack == "encoder"),
        )

    tokens = build.matrix("shared.weight", config.get("vocab_size"), width)
    build.also_stored_as(tokens, "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    encoder_blocks = tuple(block("encoder", i, feed_forward(f"encoder.block.{i}.layer.1")) for i in range(n_layers))
    decoder_blocks = []
    for i in range(config.get("num_decoder_layers", None) or n_layers):
        decoder_blocks.append(block("decoder", i, Residual()))
        decoder_blocks.append(block("cross", i, feed_forward(f"decoder.block.{i}.layer.2")))
    # Older configs have no setting of their own for this: they scale the output if the embeddings are tied.
    is_scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    scale = width**-0.5 if is_scaled else 1.0
    final_norm = norm("decoder.final_layer_norm")
    # Relative positions work at any length, so the length that the model was trained on does not limit the context.
    config.get("n_positions", None)
    return Network(
        "seq2seq",
        Tower(Embedding(tokens), tuple(decoder_blocks), causal=True),
        Readout((final_norm,), build.maybe_tied("lm_head.weight", tokens, tied=True), scale=scale),
        context=8192,
        encoder=Tower(Embedding(tokens), encoder_blocks, causal=False, norm=norm("encoder.final_layer_norm")),
        start_token=config.get("decoder_start_token_id", 0),
        end_token=config.get("eos_token_id", 1),
    )
