"""Qwen2, with biased queries, keys and values, and Qwen3, with normalised queries and keys."""

from ..builder import NetworkBuilder, family
from ..network import Network
from .llama import Decoder


def _windows(decoder: Decoder) -> list[int | None]:
    config = decoder.config
    size, first = config.get("sliding_window", 4096), config.get("max_window_layers", 28)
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
