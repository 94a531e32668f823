"""SmolLM3, which is Llama with no positions in every fourth layer."""

from dataclasses import replace

from ..block import Block
from ..builder import NetworkBuilder, family
from ..network import Network
from .llama import Decoder


@family("smollm3")
def smollm3(build: NetworkBuilder) -> Network:
    config = build.config
    config.assume(rope_theta=2e6, bos_token_id=128000)
    decoder = Decoder(build, context=32768, n_keys=4)
    decoder.tied = True
    decoder.read_bias()
    decoder.mlp_bias = config.get("mlp_bias", False)

    # In spite of its name, `no_rope_layers` has a 1 for each layer that does rotate.
    interval = config.get("no_rope_layer_interval", 4)
    rotates = config.get("no_rope_layers", None)
    if rotates is None:
        rotates = [(i + 1) % interval != 0 for i in range(decoder.n_layers)]
    if not isinstance(rotates, list) or len(rotates) < decoder.n_layers or any(flag not in (0, 1) for flag in rotates):
        raise ValueError(f"the config setting no_rope_layers must have a 0 or 1 for each of {decoder.n_layers} layers")

    size = config.get("sliding_window", None)
    has_windows = bool(config.get("use_sliding_window", False) and size)
    is_sliding = decoder.sliding(lambda i: has_windows and not rotates[i])
    if any(is_sliding) and not has_windows:
        # Here the implementations of attention in `transformers` disagree.
        raise ValueError("the config setting layer_types has windows, but use_sliding_window or sliding_window is off")
    config.get("max_window_layers", None)  # The published config has this, and `transformers` does not read it.

    def block(i: int) -> Block:
        rotating = decoder.block(i, window=size if is_sliding[i] else None)
        return rotating if rotates[i] else replace(rotating, attention=replace(rotating.softmax_attention, rotary=None))

    return decoder.network(block)
