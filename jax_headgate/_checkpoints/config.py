"""Read a checkpoint's `config.json`. A setting that could change the model is either read or refused."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .ignored import is_ignored

Setting = Any
"""A JSON value. Only the family that reads it knows which kind."""

PRUNING_KEY = "headgate"
"""The setting in which a pruned model lists the heads and neurons that it still has."""
HEADS_FORMAT, NEURONS_FORMAT = 1, 2
"""The formats of that setting. Only a model with narrower MLPs has the second, so that older releases open the rest."""

# Configs carry many notes from training tools. A setting that no family reads is refused if its name
# suggests that it changes the computation: that is, if it matches `_STRUCTURAL` and not `_HARMLESS`.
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


def is_structural(name: str) -> bool:
    """Say whether a setting's name suggests that it changes the computation."""
    return bool(_STRUCTURAL.search(name)) and not _HARMLESS.search(name)


class Config:
    """A model's settings. It records which of them a family has read, so that `refuse_unread` can refuse the rest.

    A family therefore accepts a setting that changes nothing by calling `get` and dropping the result.
    """

    def __init__(self, settings: Mapping[str, Setting]) -> None:
        self._settings = settings
        self._read: set[str] = set()
        pruning = self.get(PRUNING_KEY, {"format_version": HEADS_FORMAT, "heads": {}})
        if pruning.get("format_version") not in (HEADS_FORMAT, NEURONS_FORMAT):
            raise ValueError(
                f"this pruned model has format version {pruning.get('format_version')}, but this release reads "
                f"{HEADS_FORMAT} and {NEURONS_FORMAT}: upgrade jax_headgate"
            )
        self._kept: Mapping[str, list[int]] = pruning.get("heads", {})
        self._kept_neurons: Mapping[str, list[int]] = pruning.get("neurons", {})

    def get(self, name: str, default: Setting = _REQUIRED) -> Setting:
        """Read a setting. One that has no `default` is a size, so it must be present and a positive integer."""
        self._read.add(name)
        is_size = default is _REQUIRED
        if is_size and self._settings.get(name) is None:
            raise ValueError(f"config.json has no {name}")
        value = self._settings.get(name, default)
        _refuse_quoted(name, value)
        # Some tools write 12 as 12.0, which could not be used in a shape.
        if isinstance(value, float) and value.is_integer() and not isinstance(default, float):
            value = int(value)
        if is_size and not (isinstance(value, int) and value > 0):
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
        # The output matrix belongs to the whole model, so the outer config says whether it is tied.
        whole = {"model_type": outer["model_type"], "tie_word_embeddings": outer.get("tie_word_embeddings", True)}
        self._settings = {**outer, **text, **whole, "architectures": None}
        return text.get("model_type")

    def require(self, name: str, *allowed: Setting) -> None:
        """Refuse a setting unless it is absent or one of `allowed`."""
        if self.get(name, None) not in (None, *allowed):
            raise ValueError(f"the config setting {name}={self._settings[name]!r} is not implemented")

    def architecture(self, *allowed: str) -> str:
        """Return the one of `allowed`, such as `"ForMaskedLM"`, with which the checkpoint's class name ends.

        A config that names no class gets the first of them. One that names only other classes is refused.
        """
        for name in self.get("architectures", None) or allowed[:1]:
            for ending in allowed:
                if name.endswith(ending):
                    return ending
        raise ValueError(
            f"the architecture {self._settings['architectures'][0]} is not implemented; "
            f"for {self._settings['model_type']}, {' and '.join(allowed)} can be run"
        )

    def kept_heads(self, layer: str, heads: Sequence[int]) -> tuple[int, ...]:
        """Return those of a layer's `heads` that have not been pruned."""
        kept = self._kept.get(layer, list(heads))
        # The list must be in order, with no repeats and no heads that the layer never had.
        if kept != sorted(set(kept) & set(heads)):
            raise ValueError(f"config.json lists impossible heads for layer {layer}: {kept}")
        return tuple(kept)

    def kept_neurons(self, layer: str, n_neurons: int) -> tuple[int, ...] | None:
        """Return the neurons that pruning has left in the MLP that follows a layer, or `None` if it has them all."""
        kept = self._kept_neurons.get(layer)
        if kept is None:
            return None
        if kept != sorted(set(kept) & set(range(n_neurons))):
            raise ValueError(f"config.json lists impossible neurons for layer {layer}: {reprlib.repr(kept)}")
        return tuple(kept)

    def refuse_unread(self) -> None:
        """Refuse any setting that is switched on, has not been read, and looks as if it would change the model."""
        for name, value in self._settings.items():
            if not value or name in self._read or is_ignored(name, self._settings):
                continue
            if is_structural(name):
                raise ValueError(
                    f"the config setting {name} is not implemented for {self._settings['model_type']}; "
                    "if it does not change the model, remove it from a copy of config.json"
                )


def _refuse_quoted(name: str, value: Setting) -> None:
    """Refuse a boolean, a null or a number in quotes. It would not act as what it spells: `"false"` is true."""
    if isinstance(value, str) and re.fullmatch(r"(?i)true|false|null|none|[-+.\d][-+.e\d]*", value):
        raise ValueError(f"the config setting {name} is the text {value!r}: write it without quotes")
    # A classifier's labels may well be called "true" or "1".
    if isinstance(value, dict) and name != "id2label":
        for key, item in value.items():
            _refuse_quoted(f"{name}.{key}", item)
