"""A checkpoint's `config.json`. A setting that could change the model is either read or refused."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Setting = Any
"""A JSON value. Only the family that reads it knows which kind."""

PRUNING_KEY = "headgate"
PRUNING_FORMAT = 1

# Configs carry many notes from training tools. A setting that no family reads is refused if its name
# suggests that it changes the computation.
_STRUCTURAL = re.compile(
    r"rope|rotary|att(n|ention)|norm|window|cap|alibi|expert|moe|quant|scal|bias|head|layer|position|residual"
    r"|activation|clip|multipl|is_decoder|causal|auto_map"
)
_HARMLESS = re.compile(r"drop|^_|^output_|^summary_|^pooler_|^vision_|projector|implementation")
_REQUIRED = object()


def read_json(path: Path) -> dict[str, Setting]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


class Config:
    """The settings, and a record of which of them have been read."""

    def __init__(self, settings: Mapping[str, Setting]) -> None:
        self._settings = settings
        self._read: set[str] = set()
        pruning = self.get(PRUNING_KEY, {"format_version": PRUNING_FORMAT, "heads": {}})
        if pruning.get("format_version") != PRUNING_FORMAT:
            raise ValueError(
                f"this pruned model has format version {pruning.get('format_version')}, but this release reads "
                f"{PRUNING_FORMAT}: upgrade jax_headgate"
            )
        self._kept: Mapping[str, list[int]] = pruning.get("heads", {})

    def get(self, name: str, default: Setting = _REQUIRED) -> Setting:
        """A setting. One with no default is a size."""
        self._read.add(name)
        value = self._settings.get(name, default)
        if default is _REQUIRED and self._settings.get(name) is None:
            raise ValueError(f"config.json has no {name}")
        _refuse_quoted(name, value)
        if isinstance(value, float) and value.is_integer() and not isinstance(default, float):
            value = int(value)
        if default is _REQUIRED and not (isinstance(value, int) and value > 0):
            raise ValueError(f"the config setting {name} must be a whole number of at least 1, not {value!r}")
        return value

    def assume(self, **defaults: Setting) -> None:
        """Fill in settings that a config may leave out, because `transformers` has them as its defaults."""
        self._settings = {**defaults, **self._settings}
        self._read.update(defaults)

    def open_text_part(self) -> str | None:
        """From now on, read a multimodal checkpoint's language model. Returns the `model_type` that it declares."""
        outer, text = self._settings, self.get("text_config", None)
        if not isinstance(text, dict):
            raise ValueError("config.json has no text_config")
        # The whole model has the output matrix, so its word on tying counts.
        whole = {"model_type": outer["model_type"], "tie_word_embeddings": outer.get("tie_word_embeddings", True)}
        self._settings = {**outer, **text, **whole, "architectures": None}
        return text.get("model_type")

    def require(self, name: str, *allowed: Setting) -> None:
        """Refuse a setting unless it is absent or one of `allowed`."""
        if self.get(name, None) not in (None, *allowed):
            raise ValueError(f"the config setting {name}={self._settings[name]!r} is not implemented")

    def architecture(self, *allowed: str) -> str:
        """Which of the class names `allowed`, matched by their endings, the checkpoint is; else the first."""
        for name in self.get("architectures", None) or allowed[:1]:
            for ending in allowed:
                if name.endswith(ending):
                    return ending
        raise ValueError(
            f"the architecture {self._settings['architectures'][0]} is not implemented; "
            f"for {self._settings['model_type']}, {' and '.join(allowed)} can be run"
        )

    def kept_heads(self, layer: str, heads: Sequence[int]) -> tuple[int, ...]:
        """Those of a layer's heads that pruning has left it."""
        kept = self._kept.get(layer, list(heads))
        if kept != sorted(set(kept) & set(heads)):
            raise ValueError(f"config.json lists impossible heads for layer {layer}: {kept}")
        return tuple(kept)

    def refuse_unread(self) -> None:
        for name, value in self._settings.items():
            if value and name not in self._read and _STRUCTURAL.search(name) and not _HARMLESS.search(name):
                raise ValueError(
                    f"the config setting {name} is not implemented for {self._settings['model_type']}; "
                    "if it does not change the model, remove it from a copy of config.json"
                )


def _refuse_quoted(name: str, value: Setting) -> None:
    """Text would not act as the value that it spells: `"false"` is true."""
    if isinstance(value, str) and re.fullmatch(r"(?i)true|false|null|none|[-+.\d][-+.e\d]*", value):
        raise ValueError(f"the config setting {name} is the text {value!r}: write it without quotes")
    if isinstance(value, dict) and name != "id2label":
        for key, item in value.items():
            _refuse_quoted(f"{name}.{key}", item)
