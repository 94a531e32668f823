"""Mistral, with a sliding window in every layer; Ministral, with one in some; and Mixtral, with experts."""

from ..attention.positions import rotary
from ..block import Block
from ..builder import NetworkBuilder, family
from ..network import Network
from .llama import Decoder


@family("mistral")
@family("ministral")
def mistral(build: NetworkBuilder) -> Network:
    decoder = Decoder(build, context=131072, n_keys=8)
    window = build.config.get("sliding_window", 4096)
    sliding = decoder.sliding(lambda _: True)
    return decoder.network(lambda i: decoder.block(i, window=window if sliding[i] else None))


@family("ministral3")
def ministral3(build: NetworkBuilder) -> Network:
    build.config.assume(rms_norm_eps=1e-5)
    decoder = Decoder(build, context=262144, head_dim=128, n_keys=8)
    rope = build.rope_parameters()
    if not {"rope_theta", "original_max_position_embeddings"} <= rope.keys():
        raise ValueError("the config setting rope_parameters needs rope_theta and original_max_position_embeddings")
    if rope.pop("llama_4_scaling_beta", None):
        # Past this length, the model scales queries by their position. That is not implemented, so the context ends.
        decoder.context = min(decoder.context, rope["original_max_position_embeddings"])
    rotation = rotary(decoder.head_dim, rope, decoder.context)
    window = build.config.get("sliding_window", None)
    return decoder.network(lambda i: decoder.block(i, window=window, rotary=rotation))


@family("mistral3")
def mistral3(build: NetworkBuilder) -> Network:
    """Describe the language model of a multimodal Mistral 3 checkpoint."""
    build.config.architecture("ForConditionalGeneration")
    kind = build.config.open_text_part() or "mistral"
    if kind not in ("mistral", "ministral3"):
        raise ValueError(f"the architecture {kind!r} is not implemented as the text part of mistral3")
    return mistral(build) if kind == "mistral" else ministral3(build)


@family("mixtral")
def mixtral(build: NetworkBuilder) -> Network:
    config = build.config
    config.assume(rms_norm_eps=1e-5, rope_theta=1e6)
    decoder = Decoder(build, context=131072, n_keys=8)
    count = config.get("num_local_experts")
    hidden = config.get("intermediate_size")

    def block(i: int) -> Block:
        experts = decoder.experts(f"layers.{i}.block_sparse_moe", ("w1", "w3", "w2"), count, hidden, renormalised=True)
        return decoder.block(i, decoder.pre_norm(i, experts), window=config.get("sliding_window", None))

    return decoder.network(block)
