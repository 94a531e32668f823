"""OLMo 2, with norms after each branch and none before; and OLMo 3, which adds windows."""

from typing import Any

from ..block import Block
from ..builder import NetworkBuilder, family
from ..layers import Sandwich
from ..network import Network
from .llama import Decoder


def _decoder(build: NetworkBuilder) -> Decoder:
    build.config.assume(rms_norm_eps=1e-5)
    decoder = Decoder(build, context=2048)
    decoder.read_bias()
    return decoder


def _block(decoder: Decoder, i: int, **attention: Any) -> Block:
    """Describe layer `i`, which normalises the queries of all its heads together, and likewise the keys."""
    at = f"layers.{i}"
    after_attention = decoder.norm(f"{at}.post_attention_layernorm")
    after_mlp = decoder.norm(f"{at}.post_feedforward_layernorm")
    n_keys = decoder.n_keys or decoder.n_heads
    query_norm = decoder.norm(f"{at}.self_attn.q_norm", decoder.n_heads * decoder.head_dim)
    key_norm = decoder.norm(f"{at}.self_attn.k_norm", n_keys * decoder.head_dim)
    after = Sandwich(after_attention, None, after_mlp, decoder.mlp(i))
    return decoder.block(i, after, norm=None, norms_across_heads=(query_norm, key_norm), **attention)


@family("olmo2")
def olmo2(build: NetworkBuilder) -> Network:
    decoder = _decoder(build)
    return decoder.network(lambda i: _block(decoder, i))


@family("olmo3")
def olmo3(build: NetworkBuilder) -> Network:
    decoder = _decoder(build)
    theta = build.config.get("rope_theta", 5e5)
    window = build.config.get("sliding_window", 4096)
    sliding = decoder.sliding(lambda i: (i + 1) % 4 > 0)
    full, local = decoder.rotations(theta, theta)

    def block(i: int) -> Block:
        if sliding[i]:
            return _block(decoder, i, window=window, rotary=local)
        return _block(decoder, i, rotary=full)

    return decoder.network(block)
