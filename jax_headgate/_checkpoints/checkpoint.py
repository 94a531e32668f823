"""A checkpoint's files, in a folder or on the Hugging Face hub. Nothing is unpickled or executed."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from .config import read_json
from .hub import Repository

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
WEIGHTS_SETTING = "transformers_weights"
GENERATION, CHAT_TEMPLATE = "generation_config.json", "chat_template.jinja"
# Where a model's tensors are not under its own type's name.
_PREFIXES = {"gpt2": "transformer", "gpt_neo": "transformer", "gptj": "transformer", "xlm-roberta": "roberta"}


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    """Weights are fetched only when `tensors` is first used."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = Path(model).expanduser().absolute()
        self._repository: Repository | None = None
        if self.folder.is_dir():
            if revision is not None:
                raise ValueError(f"{self.name} is a folder, which has no revision {revision!r}")
        elif self.folder.exists():
            raise ValueError(f"{self.name} is a file: the model must be a checkpoint's folder or a name on the hub")
        elif not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
            raise FileNotFoundError(f"there is no model folder {self.name}")
        else:
            self._repository = Repository(self.name, revision, ["config.json", INDEX, *TOKENIZER_FILES])
            self.folder = self._repository.folder
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(f"{self.name} has no config.json")
        self.config = read_json(self.folder / "config.json")

    @property
    def revision(self) -> str | None:
        """The hub's commit; `None` for a folder."""
        return None if self._repository is None else self._repository.commit

    def identity(self) -> object:
        """A value that changes whenever the model does, but not with how its name is spelt."""
        if self.revision is not None:
            return self.revision
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in self.files]
        return str(self.folder.resolve()), self.config, files

    @cached_property
    def files(self) -> list[Path]:
        """The weights that `transformers` reads: those that the config names, or else one file, or else shards."""
        first = self.config.get(WEIGHTS_SETTING) or next(filter(self._has, (WEIGHTS, INDEX)), None)
        if first is None:
            raise self._no_safetensors()
        if not str(first).endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"the config setting {WEIGHTS_SETTING} names {first}, which is not safetensors")
        if first.endswith(".json"):
            return list(map(self._fetch, sorted(set(read_json(self._fetch(first)).get("weight_map", {}).values()))))
        return [self._fetch(first)]

    def optional(self, name: str) -> Path | None:
        """A small file that few uses need, and so is fetched only now; `None` if the checkpoint has none."""
        return self._fetch(name) if self._has(name) else None

    def end_tokens(self) -> tuple[int, ...]:
        """The ids at which generation stops. A chat model's end of turn is often only in its generation config."""
        path = self.optional(GENERATION)
        for settings in (read_json(path) if path else {}, self.config, self.config.get("text_config") or {}):
            named = settings.get("eos_token_id")
            if named is not None:
                ids = tuple(named) if isinstance(named, list) else (named,)
                if not all(isinstance(id_, int) for id_ in ids):
                    raise ValueError(f"the setting eos_token_id of {self.name} must be token ids, not {named!r}")
                return ids
        return ()

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file() if self._repository is None else self._repository.has(name)

    def _fetch(self, name: str) -> Path:
        if Path(name).name != name:
            raise ValueError(f"{self.name} names weights outside its own folder: {name}")
        if not self._has(name):
            raise FileNotFoundError(f"{self.name} lacks {name}")
        if self._repository is not None and not (self.folder / name).is_file():
            self._repository.download(name)
        return self.folder / name

    def _no_safetensors(self) -> FileNotFoundError:
        kind = (self.config.get("architectures") or ["AutoModelForCausalLM"])[0]
        if not re.fullmatch(r"\w+", str(kind)):
            kind = "AutoModelForCausalLM"  # The user will run this text.
        source = repr(self.name) + (f", revision={self.revision!r}" if self.revision else "")
        return FileNotFoundError(
            f"{self.name} has no {WEIGHTS}, and pickled checkpoints (.bin, .pt) are never loaded, since they can "
            "run code. If you trust it, `pip install torch transformers`, run this in Python, and use the folder "
            f"converted: import transformers as t; t.{kind}.from_pretrained({source}).save_pretrained('converted'); "
            f"t.AutoTokenizer.from_pretrained({source}).save_pretrained('converted')"
        )

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """Every tensor, by a name that does not depend on which class or release saved it."""
        kind = str(self.config.get("model_type"))
        found = {}
        for file in self.files:
            with _open(file) as handle:
                for name in handle.keys():  # noqa: SIM118 (not a dict)
                    plain = name.removeprefix(f"{_PREFIXES.get(kind, kind)}.").removeprefix("model.")
                    # A multimodal checkpoint has this on either side of `model.`.
                    plain = plain.removeprefix("language_model.").removeprefix("model.")
                    for old, new in (("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")):
                        plain = plain.replace(old, new)
                    header = handle.get_slice(name)
                    found[plain] = Stored(file, name, tuple(header.get_shape()), header.get_dtype())
        return found

    def dtype(self, name: str) -> np.dtype:
        return np.dtype(FLOAT_TYPES[self.tensors[name].dtype])

    def read(self, name: str) -> np.ndarray:
        # Pages of an open file count as resident memory, so keeping it open would hold the weights twice.
        with _open(self.tensors[name].file) as handle:
            return handle.get_tensor(self.tensors[name].name)


def _open(file: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(file, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged or incomplete: {error}") from None
