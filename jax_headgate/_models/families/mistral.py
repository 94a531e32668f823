"""Mistral: Llama with a sliding window in every layer."""

from ..blueprint import Blueprint
from ..network import Network
from .llama import Decoder


def mistral(b: Blueprint) -> Network:
    decoder = Decoder(b, context=131072, n_keys=8)
    window = b.get("sliding_window", 4096)
    return decoder.network(lambda i: decoder.block(i, window=window))
