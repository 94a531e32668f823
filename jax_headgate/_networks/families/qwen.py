"""Qwen2, with biased queries, keys and values; Qwen3, with normalised queries and keys; and Qwen3 with experts."""

from ..block import Block
from ..builder import NetworkBuilder, family
from ..network import Network
from .llama import Decoder


def _windows(decoder: Decoder) -> list[int | None]:
    """Return the size of each layer's sliding window, or `None` for a layer that sees everything."""
    config = decoder.config
    size = config.get("sliding_window", 4096)
    first = config.get("max_window_layers", 28)
    window = size if config.get("use_sliding_window", False) else None
    return [window if sliding else None for sliding in decoder.sliding(lambda i: i >= first)]


@family("qwen2")
def qwen2(build: NetworkBuilder) -> Network:
    decoder = Decoder(build, context=32768, n_keys=32)
    decoder.biases = True, False
    windows = _windows(decoder)
    return decoder.network(lambda i: decoder.block(i, window=windows[i]))


@family("qwen3")
def qwen3(build: NetworkBuilder) -> Network:
    decoder = Decoder(build, context=32768, head_dim=128, n_keys=32)
    decoder.read_bias()
    windows = _windows(decoder)
    return decoder.network(lambda i: decoder.block(i, window=windows[i], **decoder.head_norms(i)))


@family("qwen3_moe")
def qwen3_moe(build: NetworkBuilder) -> Network:
    config = build.config
    decoder = Decoder(build, context=32768, n_keys=4)
    decoder.read_bias()
    size = config.get("sliding_window", 4096)
    window = size if config.get("use_sliding_window", False) else None
    config.get("max_window_layers", None)  # Here a window is in every layer, whatever this says.
    # `transformers` 5 saves the count under another name.
    count = config.get("num_local_experts", None) or config.get("num_experts")
    config.require("num_experts", count)
    hidden = config.get("moe_intermediate_size")
    renormalised = config.get("norm_topk_prob", False)
    dense = config.get("mlp_only_layers", None) or []
    period = config.get("decoder_sparse_step", 1)

    def block(i: int) -> Block:
        after = None
        if i not in dense and (i + 1) % period == 0:
            names = "gate_proj", "up_proj", "down_proj"
            after = decoder.pre_norm(i, decoder.experts(f"layers.{i}.mlp", names, count, hidden, renormalised))
        return decoder.block(i, after, window=window, **decoder.head_norms(i))

    return decoder.network(block)
