"""Read a LoRA adapter as PEFT saves it, and say what it does to each tensor of its base.

A tensor's name in the adapter is `base_model.model.`, the name of a module, and one of these endings:

    .lora_A.weight, .lora_B.weight          the module's weight gains `scale * B @ A`
    .lora_embedding_A, .lora_embedding_B    the same for a table of embeddings, which is stored transposed
    .lora_B.bias                            its bias gains `scale * bias`
    .weight, .bias                          a whole tensor, which replaces the base's
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from .checkpoint import FLOAT_TYPES, MERGE_IT, Stored, plain_name
from .config import Setting

_IMPLEMENTED = (
    *("peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying"),
)
_WITHOUT_EFFECT = (
    # These say how the adapter was trained or run. The biases that `bias` trains are saved as whole tensors.
    *("lora_dropout", "inference_mode", "peft_version", "runtime_config", "eva_config", "merge_weights", "bias"),
    # These act only with `megatron_config` and `use_qalora`, which are refused.
    *("megatron_core", "qalora_group_size"),
    # PEFT corrects this for each module, by the module's class.
    "fan_in_fan_out",
)
# The other initialisations, such as PiSSA's, change the base's weights too, and the adapter does not hold that change.
_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal")
_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS")
_TYPES: Mapping[str, tuple[type, ...]] = {
    **dict.fromkeys(("use_rslora", "lora_bias", "ensure_weight_tying"), (bool,)),
    **dict.fromkeys(("rank_pattern", "alpha_pattern", "auto_mapping"), (dict,)),
    **dict.fromkeys(("target_modules", "exclude_modules", "layers_pattern"), (list, str)),
    **dict.fromkeys(("base_model_name_or_path", "revision"), (str,)),
    "layers_to_transform": (list, int),
    "modules_to_save": (list,),
}
_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B)")
_WHOLE = re.compile(r"(?!.*\blora_).+\.(weight|bias)")
# GPT-2 stores these modules' weights with the inputs along the first axis.
_TRANSPOSED_IN_GPT2 = (".c_attn", ".c_fc", ".c_proj")


@dataclass(frozen=True)
class Update:
    """What is added to a tensor: `scale * B @ A` for a weight, and `scale * B` for a bias, which has no `A`."""

    b: Stored
    a: Stored | None
    scale: float
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        if self.a is None:
            return self.b.shape
        shape = self.b.shape[0], self.a.shape[1]
        return shape[::-1] if self.is_transposed else shape


@dataclass
class Changes:
    """An adapter's tensors, by the plain names of the tensors that they change."""

    overwritten: dict[str, Stored] = field(default_factory=dict)
    """These are loaded into the base's own tensors, and so reach whatever is tied to those."""
    copied: dict[str, Stored] = field(default_factory=dict)
    """These belong to `modules_to_save`. PEFT trains a copy of such a module, which is tied to nothing."""
    updates: dict[str, Update] = field(default_factory=dict)

    @property
    def whole(self) -> dict[str, Stored]:
        return self.overwritten | self.copied


def check_settings(settings: Mapping[str, Setting], adapter: str) -> None:
    """Refuse an `adapter_config.json` that asks for anything but plain LoRA."""

    def refuse(name: str) -> ValueError:
        setting = f"{name}={settings.get(name)!r}"
        return ValueError(f"{adapter} has an adapter with {setting}, which is not implemented. {MERGE_IT}")

    for name, allowed in (("peft_type", ("LORA",)), ("init_lora_weights", _INITIALISATIONS), ("task_type", _TASKS)):
        if settings.get(name) not in allowed:
            raise refuse(name)
    for name, value in settings.items():
        if value and name not in (*_IMPLEMENTED, *_WITHOUT_EFFECT):
            raise refuse(name)
        if value is not None and not isinstance(value, _TYPES.get(name, object)):
            kinds = " or ".join(kind.__name__ for kind in _TYPES[name])
            raise ValueError(f"the setting {name} of the adapter {adapter} must be a {kinds}, not {value!r}")


def read_changes(tensors: Mapping[str, Stored], settings: Mapping[str, Setting], model_type: str) -> Changes:
    """Sort an adapter's `tensors` into low-rank updates and whole tensors. Any other tensor is refused."""
    changes = Changes()
    factors: dict[str, dict[str, Stored]] = {}
    for full_name, stored in tensors.items():
        name = full_name.removeprefix("base_model.model.")
        if stored.dtype not in FLOAT_TYPES:
            raise ValueError(f"{full_name} is {stored.dtype}: quantised adapters are not implemented")
        if name != full_name and (factor := _FACTOR.fullmatch(name)):
            factors.setdefault(factor[1], {})[factor[2]] = stored
        elif name != full_name and _WHOLE.fullmatch(name):
            kind = changes.copied if _is_copied(name, settings) else changes.overwritten
            kind[plain_name(name_in_model(full_name), model_type)] = stored
        else:
            raise ValueError(f"the adapter has a tensor that plain LoRA does not account for: {full_name}")
    for module, found in factors.items():
        try:
            updates = _updates(module, found, settings, model_type)
        except re.error as error:
            raise ValueError(f"the adapter's pattern {error.pattern!r} is no regular expression: {error}") from None
        changes.updates |= {plain_name(f"{module}.{end}", model_type): update for end, update in updates.items()}
    return changes


def name_in_model(name: str) -> str:
    """Remove from a whole tensor's name all that PEFT's wrappers have added.

    >>> name_in_model("base_model.model.lm_head.base_layer.weight")
    'lm_head.weight'
    """
    return re.sub(r"^base_model\.model\.|\b(base_layer|original_module|modules_to_save)\.", "", name)


def _is_copied(name: str, settings: Mapping[str, Setting]) -> bool:
    """Say whether a whole tensor belongs to PEFT's trained copy of a module in `modules_to_save`."""
    if ".original_module." in name:
        return False
    return any(f"{module}." in name for module in ("modules_to_save", *(settings.get("modules_to_save") or ())))


def _updates(
    module: str, factors: Mapping[str, Stored], settings: Mapping[str, Setting], model_type: str
) -> dict[str, Update]:
    """Return the updates of a module's `"weight"`, and of its `"bias"` if that has one."""
    is_embedding = any(end.startswith("embedding") for end in factors)
    expected = ["embedding_A", "embedding_B"] if is_embedding else ["A.weight", "B.weight"]
    if settings.get("lora_bias"):
        expected.append("B.bias")
    if set(factors) != set(expected):
        has, needs = (", ".join(f"lora_{end}" for end in ends) for ends in (factors, expected))
        raise ValueError(f"the adapter has {has} for {module}, but its config implies {needs}")
    # With `ensure_weight_tying`, PEFT adds the tied modules to the targets by itself.
    if not _is_target(module, settings) and not (settings.get("ensure_weight_tying") and module.endswith("lm_head")):
        raise ValueError(f"the adapter has tensors for {module}, which its config does not target")

    a, b = factors[expected[0]], factors[expected[1]]
    rank = _for_module(module, settings, "r", "rank_pattern")
    alpha = _for_module(module, settings, "lora_alpha", "alpha_pattern")
    if len(a.shape) != 2 or len(b.shape) != 2 or not 0 < rank == a.shape[0] == b.shape[1]:
        raise ValueError(
            f"the adapter's factors for {module} have shapes {a.shape} and {b.shape}, but its config implies two "
            f"matrices of rank {rank}"
        )
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    is_transposed = is_embedding or (model_type == "gpt2" and module.endswith(_TRANSPOSED_IN_GPT2))
    updates = {"weight": Update(b, a, scale, is_transposed)}
    if "B.bias" in factors:
        updates["bias"] = Update(factors["B.bias"], None, scale)
    return updates


def _for_module(module: str, settings: Mapping[str, Setting], name: str, patterns: str) -> float:
    """Return a module's rank or alpha: that of the first pattern which matches its name's end, or else the usual."""
    by_pattern = settings.get(patterns) or {}
    matches = (value for pattern, value in by_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    value = next(matches, settings.get(name, 8))  # PEFT's default is 8 for both.
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"the adapter's {name} for {module} must be a number, not {value!r}")
    return value


def _is_target(module: str, settings: Mapping[str, Setting]) -> bool:
    """Say whether PEFT would load a module's factors. It leaves out those that the config does not select."""

    def is_among(names: str | list[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    targets = settings.get("target_modules")
    if is_among(settings.get("exclude_modules") or []) or (targets and not is_among(targets)):
        return False
    layers = settings.get("layers_to_transform")
    if layers in (None, []) or module in (targets or ()):
        return True
    # `layers_pattern` names the module that holds the list of layers, such as `h` in `h.3.attn`.
    holders = settings.get("layers_pattern") or r"[^.]*"
    alternatives = holders if isinstance(holders, str) else "|".join(holders)
    found = re.search(rf"(^|\.)({alternatives})\.(?P<layer>\d+)\.", module)
    return found is not None and int(found["layer"]) in (layers if isinstance(layers, list) else [layers])
