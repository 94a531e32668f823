"""Mistral: Llama with a sliding window in every layer."""

from ..builder import NetworkBuilder, family
from ..network import Network
from .llama import Decoder


@family("mistral")
def mistral(build: NetworkBuilder) -> Network:
    decoder = Decoder(build, context=131072, n_keys=8)
    window = build.config.get("sliding_window", 4096)
    return decoder.network(lambda i: decoder.block(i, window=window))
