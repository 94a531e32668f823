"""Read a checkpoint's config and tensors, from a folder or from the Hugging Face hub. None of its code is run."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._support.digest import digest
from .config import read_json
from .files import ModelFiles
from .pickled import can_read_pickles, pickled_headers, read_pickled

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
FLOAT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLED_FILES = "pytorch_model.bin", "pytorch_model.bin.index.json"
WEIGHT_FILES = (WEIGHTS, INDEX, *PICKLED_FILES)
WEIGHTS_SETTING = "transformers_weights"
GENERATION, CHAT_TEMPLATE = "generation_config.json", "chat_template.jinja"
PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
PREPROCESSOR_FILES = PROCESSOR, PREPROCESSOR
ADAPTER = "adapter_config.json"
SMALL_FILES = ("config.json", ADAPTER, INDEX, *TOKENIZER_FILES)
"""The files that are downloaded as soon as a repository is opened."""
MERGE_IT = (
    "Merge it with PEFT's merge_and_unload(), save the result and its tokenizer with save_pretrained() in a new "
    "folder, and use that"
)
# PEFT, `adapters` and MLX all write an `adapter_config.json`, beside weights of these names.
_ADAPTER_FILES = (
    ADAPTER,
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_adapter.bin",
    "adapters.safetensors",
)
# Most tensors' names begin with the `model_type`, as in `bert.embeddings`. These types have another prefix.
_PREFIXES = {"gpt2": "transformer", "gpt_neo": "transformer", "gptj": "transformer", "xlm-roberta": "roberta"}


@dataclass(frozen=True)
class Stored:
    """One tensor, as the header of its file describes it."""

    file: Path
    name: str
    """The tensor's full name in that file."""
    shape: tuple[int, ...]
    dtype: str
    """The type in safetensors' spelling, such as `"BF16"`."""


class Checkpoint:
    """A model's files, from a folder or from a repository on the hub.

    The config and the tokenizer are downloaded at once. The weights are downloaded when `files` or `tensors` is first
    used, so that a mistake in the prompts can be reported before that.
    """

    def __init__(self, own: ModelFiles) -> None:
        self._own, self.name = own, own.name
        self.folder = own.folder
        """The folder that has the tokenizer."""
        self._refuse_adapter()
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(f"{self.name} has no config.json")
        self.config = read_json(self.folder / "config.json")

    @property
    def revision(self) -> str | None:
        """The commit on the hub, or `None` if the checkpoint is a folder."""
        return self._own.revision

    @property
    def folders(self) -> list[Path]:
        """Every folder from which the model is read."""
        return [self.folder]

    def origin(self) -> dict[str, object]:
        """Return the settings by which a result says where its model came from."""
        return {"model": self.name, "revision": self.revision}

    def identity(self) -> object:
        """Return a value that changes whenever the model does, but not with how its name is spelt."""
        if self.revision is not None:
            return self.revision
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in self.files]
        return str(self.folder.resolve()), self.config, files

    def settings_digest(self) -> bytes:
        """Hash the config, and the files that say how inputs are prepared and when generation stops."""
        if self.revision is not None:
            return digest(self.revision)  # Some of these files are fetched later, and the commit fixes them all.
        return digest(json.dumps(self.config, sort_keys=True), self._small_files())

    def _small_files(self) -> dict[str, bytes]:
        names = *TOKENIZER_FILES, *PREPROCESSOR_FILES, CHAT_TEMPLATE, GENERATION
        paths = [self._own.folder / name for name in names]
        return {path.name: digest(np.fromfile(path, np.uint8)) for path in paths if path.is_file()}

    @cached_property
    def files(self) -> list[Path]:
        """The files of weights, downloaded if need be.

        As in `transformers`, a file that the config names comes first, then a single file, then an index of shards, and
        only then pickles.
        """
        name = self.config.get(WEIGHTS_SETTING)
        if name and not str(name).endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"the config setting {WEIGHTS_SETTING} names {name}, which is not safetensors")
        name = name or next(filter(self._own.has, WEIGHT_FILES), None)
        if name is None or (name in PICKLED_FILES and not can_read_pickles()):
            raise self._no_safetensors()
        if name.endswith(".json"):
            shard_of_tensor = read_json(self._own.fetch(name)).get("weight_map", {})
            if not isinstance(shard_of_tensor, dict) or not all(isinstance(s, str) for s in shard_of_tensor.values()):
                raise ValueError(f"{name} of {self.name} is damaged: its weight_map must name a file for each tensor")
            return [self._own.fetch(shard) for shard in sorted(set(shard_of_tensor.values()))]
        return [self._own.fetch(name)]

    def optional(self, name: str) -> Path | None:
        """Fetch a small file that few uses need. Return `None` if the checkpoint has no such file."""
        return self._own.fetch(name) if self._own.has(name) else None

    def present(self, name: str) -> Path | None:
        """Return the path of a small file if it is on this machine already."""
        return self._own.folder / name if self._own.is_here(name) else None

    def end_tokens(self) -> tuple[int, ...]:
        """Return the token ids at which generation stops.

        The generation config comes first, since a chat model's end-of-turn token is often listed only there.
        """
        path = self.optional(GENERATION)
        generation_config = read_json(path) if path else {}
        for settings in (generation_config, self.config, self.config.get("text_config") or {}):
            named = settings.get("eos_token_id")
            if named is None:
                continue
            ids = tuple(named) if isinstance(named, list) else (named,)
            if not all(isinstance(id_, int) for id_ in ids):
                raise ValueError(f"the setting eos_token_id of {self.name} must be token ids, not {named!r}")
            return ids
        return ()

    def _refuse_adapter(self) -> None:
        """Refuse an adapter's files where a whole model is expected, since without them it is another model."""
        found = [name for name in _ADAPTER_FILES if (self.folder / name).is_file()]
        if not found:
            return
        raise ValueError(
            f"{self.name} has an adapter ({', '.join(found)}), which is not implemented here, and without it the "
            f"weights are another model's. {MERGE_IT}. For the base model, use a folder without the adapter's files"
        )

    def _no_safetensors(self) -> FileNotFoundError:
        """Make the error for a checkpoint with no safetensors, which includes the code that converts it."""
        kind = (self.config.get("architectures") or ["AutoModelForCausalLM"])[0]
        # The user will run this code, so nothing but a plain class name may get from the config into it.
        if not re.fullmatch(r"\w+", str(kind)):
            kind = "AutoModelForCausalLM"
        source = repr(self.name)
        if self.revision:
            source += f", revision={self.revision!r}"
        return FileNotFoundError(
            f"{self.name} has no {WEIGHTS}, and pickled checkpoints can run code, so a {PICKLED_FILES[0]} is read "
            "only if PyTorch 2.6 or later is installed, and no other pickle ever. If you trust it, `pip install torch "
            "transformers`, run this in Python, and use the folder "
            f"converted: import transformers as t; t.{kind}.from_pretrained({source}).save_pretrained('converted'); "
            f"t.AutoTokenizer.from_pretrained({source}).save_pretrained('converted')"
        )

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """Every tensor, by a name that does not depend on which class or release saved it."""
        model_type = str(self.config.get("model_type"))
        found = (stored for file in self.files for stored in stored_in(file).values())
        return {plain_name(stored.name, model_type): stored for stored in found}

    def dtype(self, name: str) -> np.dtype:
        return np.dtype(FLOAT_TYPES[self.tensors[name].dtype])

    def read(self, name: str) -> np.ndarray:
        """Read the tensor that has this name in `tensors`."""
        return read_stored(self.tensors[name])


def stored_in(file: Path) -> dict[str, Stored]:
    """Describe the tensors of one file, by their full names."""
    if file.suffix == ".bin":
        return {name: Stored(file, name, *header) for name, header in pickled_headers(file).items()}
    with _open(file) as handle:
        headers = {name: handle.get_slice(name) for name in handle.keys()}  # noqa: SIM118 (not a dict)
        return {name: Stored(file, name, tuple(one.get_shape()), one.get_dtype()) for name, one in headers.items()}


def read_stored(stored: Stored) -> np.ndarray:
    if stored.file.suffix == ".bin":
        return read_pickled(stored.file, stored.name)
    # Pages of an open file count as resident memory, so keeping it open would hold the weights twice.
    with _open(stored.file) as handle:
        return handle.get_tensor(stored.name)


def plain_name(name: str, model_type: str) -> str:
    """Remove from a tensor's name all that depends on the class, or the release of `transformers`, that saved it.

    >>> plain_name("transformer.h.0.ln_1.weight", "gpt2"), plain_name("bert.embeddings.LayerNorm.gamma", "bert")
    ('h.0.ln_1.weight', 'embeddings.LayerNorm.weight')
    """
    prefix = _PREFIXES.get(model_type, model_type)
    name = name.removeprefix(f"{prefix}.").removeprefix("model.")
    # A multimodal checkpoint has `language_model.` either before or after `model.`.
    name = name.removeprefix("language_model.").removeprefix("model.")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def _open(file: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(file, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged or incomplete: {error}") from None
