"""Gemma. From Gemma 2 on, there are norms around each branch, and windows in some layers."""

from typing import Any

from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import Sandwich
from ..network import Network
from .llama import Decoder


@family("gemma")
def gemma(build: NetworkBuilder) -> Network:
    decoder = _decoder(build, context=8192, n_keys=16)
    # The first releases say "gelu", and mean its tanh form.
    build.config.require("hidden_act", "gelu", "gelu_pytorch_tanh")
    build.config.require("hidden_activation", "gelu_pytorch_tanh")
    return decoder.network(decoder.block, scale=decoder.width**0.5)


def _decoder(build: NetworkBuilder, context: int, n_keys: int) -> Decoder:
    """Return a decoder with the settings that every Gemma has."""
    decoder = Decoder(build, context, head_dim=256, n_keys=n_keys)
    decoder.read_bias()
    decoder.activation = "hidden_activation", "gelu_pytorch_tanh"
    decoder.norm_offset = 1.0
    decoder.tied = True
    return decoder


def _windowed_decoder(build: NetworkBuilder, context: int) -> Decoder:
    """Return the decoder of Gemma 2 or 3."""
    decoder = _decoder(build, context, n_keys=4)
    build.config.get("sliding_window_size", None)  # The first releases repeat sliding_window under this name.
    return decoder


def _block(decoder: Decoder, i: int, sliding: bool, **attention: Any) -> Block:
    """Describe layer `i` of Gemma 2 or 3, which has a norm before and after both the attention and the MLP."""
    after_attention = decoder.norm(f"layers.{i}.post_attention_layernorm")
    before_mlp = decoder.norm(f"layers.{i}.pre_feedforward_layernorm")
    after_mlp = decoder.norm(f"layers.{i}.post_feedforward_layernorm")
    window = decoder.config.get("sliding_window", 4096)
    scalar = decoder.config.get("query_pre_attn_scalar", 256)
    after = Sandwich(after_attention, before_mlp, after_mlp, decoder.mlp(i))
    return decoder.block(i, after, window=window if sliding else None, scale=scalar**-0.5, **attention)


@family("gemma2")
def gemma2(build: NetworkBuilder) -> Network:
    config = build.config
    decoder = _windowed_decoder(build, context=8192)
    sliding = decoder.sliding(lambda i: i % 2 == 0)
    cap = config.get("attn_logit_softcapping", 50.0)
    return decoder.network(
        lambda i: _block(decoder, i, sliding[i], cap=cap),
        scale=decoder.width**0.5,
        cap=config.get("final_logit_softcapping", 30.0),
    )


@family("gemma3_text")
def gemma3_text(build: NetworkBuilder) -> Network:
    config = build.config
    # The published 4B and 12B leave these out.
    config.assume(vocab_size=262208, num_attention_heads=8, bos_token_id=2)
    decoder = _windowed_decoder(build, context=131072)
    period = config.get("sliding_window_pattern", 6)
    sliding = decoder.sliding(lambda i: (i + 1) % period > 0)
    full, local = decoder.rotations(config.get("rope_theta", 1e6), config.get("rope_local_base_freq", 1e4))

    def block(i: int) -> Block:
        return _block(decoder, i, sliding[i], rotary=local if sliding[i] else full, **decoder.head_norms(i))

    return decoder.network(block, scale=decoder.width**0.5, cap=config.get("final_logit_softcapping", None))


@family("gemma3")
def gemma3(build: NetworkBuilder) -> Network:
    """Describe the language model of a multimodal Gemma 3 checkpoint."""
    build.config.architecture("ForConditionalGeneration")
    build.config.open_text_part()
    build.config.require("final_logit_softcapping")  # `transformers` would not apply it here.
    return gemma3_text(build)
