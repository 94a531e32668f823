"""Each family turns a `Blueprint` into a `Network` of placeholders."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..blueprint import Blueprint
from ..network import Network
from . import bert, distilbert, gemma, gpt2, gpt_neox, llama, mistral, qwen, t5

FAMILIES: dict[str, Callable[[Blueprint], Network]] = {
    "bert": bert.bert,
    "distilbert": distilbert.distilbert,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gpt2": gpt2.gpt2,
    "gpt_neox": gpt_neox.gpt_neox,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "roberta": bert.roberta,
    "t5": t5.t5,
}


def describe(config: Mapping[str, Any], stored: Collection[str] = ()) -> Network:
    """The network that a config describes. `stored` names the checkpoint's tensors, if they are known."""
    kind = config.get("model_type")
    if kind not in FAMILIES:
        raise ValueError(f"the architecture {kind!r} is not implemented; these are: {', '.join(FAMILIES)}")
    blueprint = Blueprint(config, stored)
    network = FAMILIES[kind](blueprint)
    blueprint.refuse_unread()
    return network
