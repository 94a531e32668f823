"""Present a LoRA adapter and its base as one checkpoint, whose tensors are merged as they are read.

Each tensor of the merged model starts as the base's, or as a whole tensor that the adapter stores in its place. Any
low-rank update is then added to it. For an adapter that has trained one projection and a classifier:

    layer.0.query.weight    the base's, plus `scale * B @ A`, in float32
    layer.0.key.weight      the base's
    classifier.weight       the adapter's, whose number of rows becomes the config's number of labels

Much of this file is about tied embeddings, since an adapter may change the embeddings or the output matrix alone.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from .._support.digest import digest
from .checkpoint import (
    ADAPTER,
    CHAT_TEMPLATE,
    FLOAT_TYPES,
    MERGE_IT,
    SMALL_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    Checkpoint,
    Stored,
    plain_name,
    read_stored,
    stored_in,
)
from .config import Setting, is_structural, read_json
from .files import ModelFiles
from .lora import Changes, check_settings, name_in_model, read_changes
from .pickled import can_read_pickles

_WEIGHTS, _PICKLED_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_EMBEDDING = re.compile(r"(^|\.)(wte|embed_in|embed_tokens|word_embeddings|shared)\.weight$")
# The output matrix is `lm_head.weight`, except in these families.
_OUTPUTS = {
    "bert": "cls.predictions.decoder.weight",
    "distilbert": "vocab_projector.weight",
    "gpt_neox": "embed_out.weight",
    "roberta": "lm_head.decoder.weight",
    "whisper": "proj_out.weight",
    "xlm-roberta": "lm_head.decoder.weight",
}
_LANGUAGE_HEAD = re.compile(r"(cls|lm_head|vocab_\w+)\.")
_LABEL_MATRICES = ("classifier.out_proj.weight", "classifier.weight", "score.weight")
_LABEL_SETTINGS = ("id2label", "label2id", "num_labels", "problem_type")
# A base may lack these tensors: those of a classifier's head, and a masked language model's tied bias.
_MAY_BE_NEW = re.compile(r"^(classifier|pre_classifier|pooler)\.|\.decoder\.bias$")


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Open a folder or a repository, which holds either a whole model or an adapter."""
    files = ModelFiles(model, revision, SMALL_FILES)
    return AdaptedCheckpoint(files) if files.is_here(ADAPTER) else Checkpoint(files)


class AdaptedCheckpoint(Checkpoint):
    """The model that an adapter makes of its base.

    The adapter's tensors are downloaded at once, since their shapes decide the number of labels and of tokens.
    """

    def __init__(self, own: ModelFiles) -> None:
        self._own, self.name = own, own.name
        self._settings = read_json(own.folder / ADAPTER)
        check_settings(self._settings, self.name)
        self._refuse_whole_weights()
        self.base = self._open_base()
        self._has_tokenizer = any(map(own.is_here, TOKENIZER_FILES))
        self.folder = own.folder if self._has_tokenizer else self.base.folder

        self._file = self._fetch_weights()
        model_type = str(self.base.config.get("model_type"))
        self._changes = read_changes(stored_in(self._file), self._settings, model_type)
        if not self._changes.updates:
            raise ValueError(f"{self._file} has no LoRA factors: the adapter was saved empty")
        self._output = _OUTPUTS.get(model_type, "lm_head.weight")
        self.config = self._merged_config()

    @property
    def folders(self) -> list[Path]:
        return [self._own.folder, self.base.folder]

    def origin(self) -> dict[str, object]:
        return super().origin() | {"base": self.base.name, "base_revision": self.base.revision}

    def identity(self) -> object:
        # The adapter's commit does not fix its base, which may have moved on.
        status = self._file.stat()
        own = self.revision or (str(self._file.resolve()), status.st_size, status.st_mtime_ns)
        return self.base.identity(), own, self._settings, self.config

    def settings_digest(self) -> bytes:
        own = self.revision or self._small_files()
        return digest(self.base.settings_digest(), json.dumps(self.config, sort_keys=True), own)

    @cached_property
    def files(self) -> list[Path]:
        return self.base.files

    def optional(self, name: str) -> Path | None:
        return super().optional(name) or (self.base.optional(name) if self._may_inherit(name) else None)

    def present(self, name: str) -> Path | None:
        return super().present(name) or (self.base.present(name) if self._may_inherit(name) else None)

    def _may_inherit(self, name: str) -> bool:
        """Say whether the base's file stands in for one that the adapter lacks. Two tokenizers are never mixed."""
        is_of_tokenizer = name in (*TOKENIZER_FILES, CHAT_TEMPLATE) or name.endswith(".model")
        return not (self._has_tokenizer and is_of_tokenizer)

    def _refuse_whole_weights(self) -> None:
        with suppress(ConnectionError):
            if found := next(filter(self._own.has, WEIGHT_FILES), None):
                raise ValueError(
                    f"{self.name} has both an adapter ({ADAPTER}) and whole weights ({found}), which may be its base "
                    "or may have it merged in already. Use a folder with only the adapter's files, or without them"
                )

    def _open_base(self) -> Checkpoint:
        name = self._settings.get("base_model_name_or_path")
        remedy = f"base_model_name_or_path and revision in {ADAPTER} say which folder or name on the hub is the base"
        if not name:
            raise ValueError(f"the adapter {self.name} names no base: {remedy}")
        # As in `transformers`, a folder's revision means nothing.
        revision = None if Path(name).expanduser().is_dir() else self._settings.get("revision")
        try:
            return Checkpoint(ModelFiles(name, revision, SMALL_FILES))
        except (FileNotFoundError, PermissionError, ConnectionError, ValueError) as error:
            raise type(error)(
                f"cannot open the base of the adapter {self.name}: {error}. The settings {remedy}"
            ) from None

    def _fetch_weights(self) -> Path:
        if self._own.has(_WEIGHTS) or not self._own.has(_PICKLED_WEIGHTS):
            return self._own.fetch(_WEIGHTS)
        if not can_read_pickles():
            raise FileNotFoundError(
                f"{self.name} has no {_WEIGHTS}, and reading its pickled {_PICKLED_WEIGHTS} needs PyTorch 2.6 or "
                "later: `pip install -U torch`"
            )
        return self._own.fetch(_PICKLED_WEIGHTS)

    def _merged_config(self) -> dict[str, Setting]:
        """Return the base's config, with the adapter's class, labels, vocabulary and ties."""
        config = dict(self.base.config)
        beside = read_json(self._own.folder / "config.json") if self._own.is_here("config.json") else {}
        _refuse_other_settings(beside, config, self.name)
        if self._settings.get("task_type") == "SEQ_CLS":
            [base_class, *_] = config.get("architectures") or [""]
            without_task = re.sub(r"For[A-Z]\w+|(LMHead)?Model$", "", base_class)
            config["architectures"] = [f"{without_task}ForSequenceClassification"]
        elif trained_class := (self._settings.get("auto_mapping") or {}).get("base_model_class"):
            config["architectures"] = [trained_class]

        whole = self._changes.whole
        for name, stored in whole.items():
            if _EMBEDDING.search(name) and "text_config" in config:
                config["text_config"] = {**config["text_config"], "vocab_size": stored.shape[0]}
            elif _EMBEDDING.search(name):
                config["vocab_size"] = stored.shape[0]
        if _is_classifier(config):
            matrix = next((whole[name] for name in _LABEL_MATRICES if name in whole), None)
            return config if matrix is None else _with_labels(config, matrix.shape[0], beside)
        # We use a stored output matrix whatever `tie_word_embeddings` says. The setting is for other readers of a
        # pruned copy, and is changed only in decoders: elsewhere it also ties a bias, or scales the logits.
        is_decoder = self._output in ("lm_head.weight", "embed_out.weight") and not config.get("is_encoder_decoder")
        if is_decoder and self._changed_apart():
            config["tie_word_embeddings"] = False
        return config

    def _changed_apart(self) -> list[str]:
        """Name those of the embeddings and the output matrix whose change does not reach what is tied to them."""
        return list(filter(self._can_be_tied, self._changes.copied | self._changes.updates))

    def _can_be_tied(self, name: str) -> bool:
        return name == self._output or bool(_EMBEDDING.search(name))

    @cached_property
    def _before_updates(self) -> dict[str, Stored | str]:
        """For each tensor of the merged model, this is the adapter's whole tensor, or the name of one in the base."""
        changes = self._changes
        sources: dict[str, Stored | str] = {name: name for name in self.base.tensors}
        tied = []
        if _is_classifier(self.config):
            sources = {name: name for name in sources if not _LANGUAGE_HEAD.match(name)}
        elif changed := list(filter(self._can_be_tied, changes.whole | changes.updates)):
            tied = self._tied_to_embeddings(changed)
        if tied:
            # Each name gets a tensor of its own, so that the adapter can change one alone.
            rewritten = [changes.overwritten[name] for name in tied if name in changes.overwritten]
            shared: list[Stored | str] = [*rewritten, *(name for name in tied if name in sources)]
            sources |= dict.fromkeys(tied, shared[0])
        for name, stored in changes.whole.items():
            if name not in sources and not _MAY_BE_NEW.search(name):
                raise ValueError(
                    f"the adapter has the tensor {stored.name}, but its base {self.base.name} has no {name}"
                )
        for module in self._settings.get("modules_to_save") or ():
            # Without this check, the base's untrained module would stand in for the trained one.
            inside = "." + plain_name(f"{module}.", str(self.config.get("model_type")))
            in_base = any(inside in f".{name}" for name in (*sources, self._output))
            if in_base and not any(inside in f".{name}" for name in changes.whole):
                raise ValueError(f"the adapter {self.name} lists {module} in modules_to_save, but has no tensor of it")
        return sources | changes.whole

    def _tied_to_embeddings(self, changed: list[str]) -> list[str]:
        """Return all names of the base's embeddings, of which the output matrix's is one if it is tied."""
        base, apart = self.base, self._changed_apart()
        names = list(filter(_EMBEDDING.search, base.tensors))
        is_tied = base.config.get("tie_word_embeddings", True)
        if is_tied and names and self._output in base.tensors:
            is_tied = np.array_equal(base.read(names[0]), base.read(self._output))
        if is_tied and not names:
            names = list(filter(_EMBEDDING.search, changed))  # The base has them under the output matrix's name.

        if base.config.get("is_encoder_decoder") and any(map(_EMBEDDING.search, apart)):
            raise ValueError(f"{self.name} changes {apart[0]}, which is not implemented for encoder-decoder models")
        if is_tied and self._settings.get("ensure_weight_tying") and len(apart) == len(changed) == 1:
            raise ValueError(f"{self.name} has ensure_weight_tying, but has tensors only for {apart[0]}. {MERGE_IT}")
        return [*names, self._output] if is_tied else names

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """Every tensor of the merged model. Its `file` is the base's shard to which it belongs."""
        found = {}
        for name, source in self._before_updates.items():
            stored = source if isinstance(source, Stored) else self.base.tensors[source]
            if name in self.base.tensors:
                place = self.base.tensors[name]
                found[name] = replace(stored, file=place.file, name=place.name)
            else:
                found[name] = replace(stored, file=self.files[-1], name=_full_name(name, self._changes))

        for name, update in self._changes.updates.items():
            if name not in found:
                raise ValueError(f"the adapter has {update.b.name}, but its base {self.base.name} has no {name}")
            if found[name].shape != update.shape:
                raise ValueError(
                    f"the adapter changes {name} as if it had shape {update.shape}, but it has {found[name].shape}: "
                    f"the adapter was not trained on {self.base.name}, or was saved without the resized tensor"
                )
            if found[name].dtype not in FLOAT_TYPES:
                raise ValueError(
                    f"{found[name].name} is {found[name].dtype}: quantised checkpoints are not implemented"
                )
        # A 16-bit type would round a small update away. A layer's experts are held in one array, and so in one type.
        widened = set(map(_of_any_expert, self._changes.updates))
        for name, stored in found.items():
            if _of_any_expert(name) in widened and stored.dtype in FLOAT_TYPES:
                found[name] = replace(stored, dtype="F32")
        return found

    def read(self, name: str) -> np.ndarray:
        source = self._before_updates[name]
        array = read_stored(source) if isinstance(source, Stored) else self.base.read(source)
        if self.tensors[name].dtype == "F32":
            array = array.astype(np.float32, copy=False)
        update = self._changes.updates.get(name)
        if update is None:
            return array
        change = read_stored(update.b).astype(np.float32)
        if update.a is not None:
            change = change @ read_stored(update.a).astype(np.float32)
        if not np.isfinite(change).all():
            raise ValueError(f"the adapter {self.name} changes {name} by values that are not finite")
        change *= np.float32(update.scale)
        return array + (change.T if update.is_transposed else change)


def _full_name(name: str, changes: Changes) -> str:
    """Return the name under which `transformers` would save a tensor that the base lacks."""
    if name in changes.whole:
        return name_in_model(changes.whole[name].name)
    if name in changes.updates:
        return name_in_model(changes.updates[name].b.name).partition(".lora_")[0] + ".weight"
    return name


def _of_any_expert(name: str) -> str:
    """Remove an expert's number from a tensor's name, so that all the experts of a layer have the same names."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)


def _is_classifier(config: Mapping[str, Setting]) -> bool:
    return any(name.endswith("Classification") for name in config.get("architectures") or ())


def _with_labels(config: Mapping[str, Setting], count: int, beside: Mapping[str, Setting]) -> dict[str, Setting]:
    """Give a config `count` labels. They are named by the config `beside` the adapter, or by the base's if it fits."""
    others = {name: value for name, value in config.items() if name not in _LABEL_SETTINGS}
    for named in (beside, config):
        if len(named.get("id2label") or ()) == count:
            return others | {name: named[name] for name in _LABEL_SETTINGS if name in named}
    labels = {str(number): f"LABEL_{number}" for number in range(count)}
    return others | {"id2label": labels, "problem_type": beside.get("problem_type")}


def _refuse_other_settings(beside: Mapping[str, Setting], base: Mapping[str, Setting], adapter: str) -> None:
    """Refuse an adapter whose own `config.json` shows that it was trained with other settings than its base has."""

    def comparable(config: Mapping[str, Setting]) -> dict[str, Setting]:
        settings = {name: value for name, value in config.items() if is_structural(name) and name != "auto_map"}
        # Releases of `transformers` spell the scaling of positions differently, but all have its factor.
        older, newer = settings.pop("rope_scaling", None), settings.pop("rope_parameters", None)
        rope = older or newer or {}
        if "rope_theta" in rope:
            settings["rope_theta"] = rope["rope_theta"]
        return settings | {"rope_scaling": rope.get("factor")}

    if not beside:
        return
    of_base = comparable(base)
    for name, value in comparable(beside).items():
        if of_base.get(name, value) != value:
            raise ValueError(
                f"the config.json of the adapter {adapter} has {name}={value!r}, but its base has {of_base[name]!r}. "
                "Make its base a copy with that setting or, to run it as PEFT does, remove its config.json"
            )
