"""Gemma 2 and Gemma 3 text: norms around each branch, and windows in some layers."""

from typing import Any

import jax

from ..._pytrees import node
from ..attention.positions import rotary
from ..builder import NetworkBuilder, family
from ..layers import MLP, After, RMSNorm
from ..network import Block, Network
from .llama import Decoder


@node
class Sandwich(After):
    after_attention: RMSNorm
    before_mlp: RMSNorm
    after_mlp: RMSNorm
    mlp: MLP

    @property
    def attention_norm(self) -> RMSNorm:
        return self.after_attention

    def branch(self, read: jax.Array) -> jax.Array:
        return self.after_mlp(self.mlp(self.before_mlp(read)))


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
def gemma3(build: NetworkBuilder) -> Network:
    config = build.config
    decoder = _decoder(build, 131072)
    period = config.get("sliding_window_pattern", 6)
    sliding = decoder.sliding(lambda i: (i + 1) % period > 0)
    by_kind, scaling = config.get("rope_parameters", None) or {}, config.get("rope_scaling", None) or {}
    if set(by_kind) - {"full_attention", "sliding_attention"}:
        raise ValueError("the config setting rope_parameters must be given for each kind of layer")
    full = {"rope_theta": config.get("rope_theta", 1e6), **(by_kind.get("full_attention") or {}), **scaling}
    local = {"rope_theta": config.get("rope_local_base_freq", 1e4), **(by_kind.get("sliding_attention") or {})}

    def block(i: int) -> Block:
        rotation = rotary(decoder.head_dim, local if sliding[i] else full, decoder.context)
        return _block(decoder, i, sliding[i], rotary=rotation, **decoder.head_norms(i))

    return decoder.network(block, decoder.width**0.5, config.get("final_logit_softcapping", None))
