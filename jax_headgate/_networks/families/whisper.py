"""Whisper, with the stacks `encoder`, `decoder` and `cross`. Its encoder reads a log-mel spectrogram."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from einops import rearrange

from ..._chains.precision import Matrix
from ..._support.pytrees import node
from ..arrays import ArrayEmbedding
from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import ACTIVATIONS, MLP, After, Embedding, LayerNorm, Linear, PreNorm, Readout, Residual
from ..network import Network, Tower

_KERNEL_SIZE = 3
# The second convolution makes one token of this many frames of the spectrogram.
_STRIDE = 2


@node
class TimeConvolution:
    kernel: Matrix
    """This is `(outputs, inputs, 3)`."""
    bias: jax.Array

    def __call__(self, x: jax.Array, stride: int) -> jax.Array:
        """Convolve `(batch, time, inputs)` along time. As a product, this has the precision of all other weights."""
        padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
        windows = jnp.concatenate([padded[:, at : at + x.shape[1] : stride] for at in range(_KERNEL_SIZE)], axis=-1)
        weight = rearrange(jnp.asarray(self.kernel.array), "outputs inputs at -> outputs (at inputs)")
        return Linear(Matrix(weight, self.kernel.precision), self.bias)(windows)


@node
class SpectrogramEmbedding(ArrayEmbedding):
    medium = "audio"

    first: TimeConvolution
    second: TimeConvolution
    positions: Matrix

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.first.kernel.shape[1], _STRIDE * self.n_tokens

    @property
    def n_tokens(self) -> int:
        return self.positions.shape[0]

    def embed(self, arrays: jax.Array) -> jax.Array:
        gelu = ACTIVATIONS["gelu"]  # The config's activation is only for the MLPs.
        x = gelu(self.second(gelu(self.first(arrays.swapaxes(1, 2), stride=1)), _STRIDE))
        return x + jnp.asarray(self.positions.array, jnp.float32)[None]


@family("whisper")
def whisper(build: NetworkBuilder) -> Network:
    config = build.config
    config.architecture("ForConditionalGeneration")
    config.require("scale_embedding", False)
    config.get("num_hidden_layers", None)  # This repeats `encoder_layers`.
    config.get("use_weighted_layer_sum", None)  # Only classifiers read this.
    width = config.get("d_model")
    context = config.get("max_target_positions")
    activation = build.activation("activation_function", "gelu")

    def norm(name: str) -> LayerNorm:
        return build.layer_norm(name, width, 1e-5)

    def feed_forward(side: str, i: int) -> PreNorm:
        at, hidden = f"{side}.layers.{i}", config.get(f"{side}_ffn_dim")
        mlp = MLP(build.linear(f"{at}.fc1", width, hidden), activation, build.linear(f"{at}.fc2", hidden, width))
        return PreNorm(norm(f"{at}.final_layer_norm"), mlp)

    def block(stack: str, i: int, after: After) -> Block:
        cross = stack == "cross"
        side = "decoder" if cross else stack
        at = f"{side}.layers.{i}.{'encoder_attn' if cross else 'self_attn'}"
        n_heads = config.get(f"{side}_attention_heads")
        described = build.block(
            build.layer(i, n_heads, width // n_heads, stack),
            (f"{at}.q_proj", f"{at}.k_proj", f"{at}.v_proj", f"{at}.out_proj"),
            after,
            width=width,
            n_heads=n_heads,
            cross=cross,
            norm=norm(f"{at}_layer_norm"),
        )
        # Of the four projections, only that of the keys has no bias.
        attention = described.softmax_attention
        return replace(described, attention=replace(attention, key=replace(attention.key, bias=None)))

    def convolution(name: str, n_in: int) -> TimeConvolution:
        kernel = build.shaped(build.matrix(f"{name}.weight", width, n_in), width, n_in, _KERNEL_SIZE)
        return TimeConvolution(kernel, build.vector(f"{name}.bias", width))

    spectrogram = SpectrogramEmbedding(
        convolution("encoder.conv1", config.get("num_mel_bins")),
        convolution("encoder.conv2", width),
        build.matrix("encoder.embed_positions.weight", config.get("max_source_positions"), width),
    )
    encoder_blocks = [block("encoder", i, feed_forward("encoder", i)) for i in range(config.get("encoder_layers"))]
    decoder_blocks = []
    for i in range(config.get("decoder_layers")):
        decoder_blocks += [block("decoder", i, Residual()), block("cross", i, feed_forward("decoder", i))]
    tokens = build.matrix("decoder.embed_tokens.weight", config.get("vocab_size"), width)
    embedding = Embedding(tokens, build.matrix("decoder.embed_positions.weight", context, width))
    return Network(
        "seq2seq",
        Tower(embedding, tuple(decoder_blocks), causal=True),
        Readout((norm("decoder.layer_norm"),), build.maybe_tied("proj_out.weight", tokens, tied=True)),
        context=context,
        encoder=Tower(spectrogram.for_tower(), tuple(encoder_blocks), causal=False, norm=norm("encoder.layer_norm")),
        start_token=config.get("decoder_start_token_id", 50257),
        end_token=config.get("eos_token_id", 50256),
    )
