"""Gemma. From Gemma 2 on, there are norms around each branch, and windows in some layers."""

from typing import Any

from ..builder import NetworkBuilder, family
from ..layers import Sandwich
from ..network import Block, Network
from .llama import Decoder


@family("gemma")
def gemma(build: NetworkBuilder) -> Network:
    decoder = Decoder(build, 8192, head_dim=256, n_keys=16)
    decoder.read_bias()
    # The first releases say "gelu", and mean its tanh form.
    build.config.require("hidden_act", "gelu", "gelu_pytorch_tanh")
    build.config.require("hidden_activation", "gelu_pytorch_tanh")
    decoder.activation, decoder.norm_offset, decoder.tied = ("hidden_activation", "gelu_pytorch_tanh"), 1.0, True
    return decoder.network(decoder.block, decoder.width**0.5)


def _decoder(build: NetworkBuilder, context: int) -> Decoder:
    decoder = Decoder(build, context, head_dim=256, n_keys=4)
    decoder.read_bias()
    decoder.activation, decoder.norm_offset, decoder.tied = (
        ("hidden_activation", "gelu_pytorch_tanh"),
        1.0,
        True,
    )
    build.config.get("sliding_window_size", None)  # A copy of sliding_window in the first releases.
    return decoder


def _block(decoder: Decoder, i: int, sliding: bool, **attention: Any) -> Block:
    first, second, third = (
        decoder.norm(f"layers.{i}.{name}_layernorm")
        for name in ("post_attention", "pre_feedforward", "post_feedforward")
    )
    window, scalar = decoder.config.get("sliding_window", 4096), decoder.config.get("query_pre_attn_scalar", 256)
    after = Sandwich(first, second, third, decoder.mlp(i))
    return decoder.block(i, after, window=window if sliding else None, scale=scalar**-0.5, **attention)


@family("gemma2")
def gemma2(build: NetworkBuilder) -> Network:
    config = build.config
    decoder = _decoder(build, 8192)
    sliding, cap = decoder.sliding(lambda i: i % 2 == 0), config.get("attn_logit_softcapping", 50.0)
    return decoder.network(
        lambda i: _block(decoder, i, sliding[i], cap=cap),
        decoder.width**0.5,
        config.get("final_logit_softcapping", 30.0),
    )


@family("gemma3_text")
def gemma3_text(build: NetworkBuilder) -> Network:
    config = build.config
    # The published 4B and 12B leave these out.
    config.assume(vocab_size=262208, num_attention_heads=8, bos_token_id=2)
    decoder = _decoder(build, 131072)
    period = config.get("sliding_window_pattern", 6)
    sliding = decoder.sliding(lambda i: (i + 1) % period > 0)
    full, local = decoder.rotations(config.get("rope_theta", 1e6), config.get("rope_local_base_freq", 1e4))

    def block(i: int) -> Block:
        return _block(decoder, i, sliding[i], rotary=local if sliding[i] else full, **decoder.head_norms(i))

    return decoder.network(block, decoder.width**0.5, config.get("final_logit_softcapping", None))


@family("gemma3")
def gemma3(build: NetworkBuilder) -> Network:
    """The language model of the multimodal checkpoints."""
    build.config.architecture("ForConditionalGeneration")
    build.config.open_text_part()
    build.config.require("final_logit_softcapping")  # `transformers` would not apply it here.
    return gemma3_text(build)
