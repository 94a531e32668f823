"""OLMo 2, with norms after each branch and none before; and OLMo 3, which adds windows."""

from typing import Any

from ..builder import NetworkBuilder, family
from ..layers import Sandwich
from ..network import Block, Network
from .llama import Decoder


def _decoder(build: NetworkBuilder) -> Decoder:
    build.config.assume(rms_norm_eps=1e-5)
    decoder = Decoder(build, context=2048)
    decoder.read_bias()
    return decoder


def _block(decoder: Decoder, i: int, **attention: Any) -> Block:
    first, second = (decoder.norm(f"layers.{i}.post_{name}_layernorm") for name in ("attention", "feedforward"))
    norms = tuple(
        decoder.norm(f"layers.{i}.self_attn.{name}_norm", count * decoder.head_dim)
        for name, count in (("q", decoder.n_heads), ("k", decoder.n_keys or decoder.n_heads))
    )
    after = Sandwich(first, None, second, decoder.mlp(i))
    return decoder.block(i, after, norm=None, norms_across_heads=norms, **attention)


@family("olmo2")
def olmo2(build: NetworkBuilder) -> Network:
    decoder = _decoder(build)
    return decoder.network(lambda i: _block(decoder, i))


@family("olmo3")
def olmo3(build: NetworkBuilder) -> Network:
    decoder, theta = _decoder(build), build.config.get("rope_theta", 5e5)
    window, sliding = build.config.get("sliding_window", 4096), decoder.sliding(lambda i: (i + 1) % 4 > 0)
    full, local = decoder.rotations(theta, theta)
    return decoder.network(
        lambda i: _block(decoder, i, window=window, rotary=local) if sliding[i] else _block(decoder, i, rotary=full)
    )
