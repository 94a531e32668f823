"""A checkpoint's files, in a folder or on the Hugging Face hub. Nothing is unpickled or executed."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from .config import Setting

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
FLOAT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def read_json(path: Path) -> dict[str, Setting]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


class Checkpoint:
    """Weights are fetched only when `tensors` is first used."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = Path(model).expanduser().absolute()
        self.revision: str | None = None
        """The hub's commit; `None` for a folder."""
        if self.folder.is_dir():
            if revision is not None:
                raise ValueError(f"{self.name} is a folder, which has no revision {revision!r}")
        elif self.folder.exists():
            raise ValueError(f"{self.name} is a file: the model must be a checkpoint's folder or a name on the hub")
        elif not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
            raise FileNotFoundError(f"there is no model folder {self.name}")
        else:
            with self._hub() as hub:
                patterns = ["config.json", INDEX, *TOKENIZER_FILES]
                self.folder = Path(
                    hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns, tqdm_class=_no_bar())
                )
            self.revision = self.folder.name
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(f"{self.name} has no config.json")
        self.config = read_json(self.folder / "config.json")

    def identity(self) -> object:
        """A value that changes whenever the model does."""
        if self.revision is not None:
            return self.revision
        return self.config, [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in self.files]

    @contextmanager
    def _hub(self) -> Iterator[ModuleType]:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            yield huggingface_hub
        except errors.GatedRepoError:
            raise PermissionError(
                f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`"
            ) from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"{self.name} has no such revision on the hub") from None
        except errors.RemoteEntryNotFoundError:
            raise self._no_weights() from None
        except Exception as error:
            # The hub's client raises its transport's own errors too, and wraps refusals as cache misses.
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            status = getattr(response, "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise FileNotFoundError(
                    f"the model {self.name} is not a folder, and was not found on the hub or is private"
                ) from error
            if not type(error).__module__.startswith(("huggingface_hub", "http")):
                raise
            raise ConnectionError(
                f"cannot download {self.name}, and it is not in the cache: no network connection to the hub "
                f"({type(error.__cause__ or error).__name__}); connect, or give a folder"
            ) from error

    def _no_weights(self) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self.name} has no {WEIGHTS}; pickled checkpoints (.bin, .pt) are never loaded, so convert it"
        )

    @cached_property
    def files(self) -> list[Path]:
        names = [WEIGHTS]
        if (self.folder / INDEX).is_file() and not (self.folder / WEIGHTS).is_file():
            names = sorted(set(read_json(self.folder / INDEX).get("weight_map", {}).values()))
        for name in names:
            if Path(name).name != name:
                raise ValueError(f"{INDEX} names a file outside the checkpoint's folder: {name}")
            if not (self.folder / name).is_file():
                if self.revision is None:
                    raise (self._no_weights() if name == WEIGHTS else FileNotFoundError(f"{self.name} lacks {name}"))
                with self._hub() as hub:
                    hub.hf_hub_download(self.name, name, revision=self.revision)
        return [self.folder / name for name in names]

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """Every tensor, by a name that does not depend on which class or release saved it."""
        kind = self.config.get("model_type")
        prefix = {"gpt2": "transformer."}.get(str(kind), f"{kind}.")
        found = {}
        for file in self.files:
            with _open(file) as handle:
                for name in handle.keys():  # noqa: SIM118 (not a dict)
                    plain = name.removeprefix(prefix).removeprefix("model.")
                    plain = plain.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
                        "LayerNorm.beta", "LayerNorm.bias"
                    )
                    header = handle.get_slice(name)
                    found[plain] = Stored(file, name, tuple(header.get_shape()), header.get_dtype())
        return found

    def dtype(self, name: str) -> np.dtype:
        return np.dtype(FLOAT_TYPES[self.tensors[name].dtype])

    def read(self, name: str) -> np.ndarray:
        # Pages of an open file count as resident memory, so keeping it open would hold the weights twice.
        with _open(self.tensors[name].file) as handle:
            return handle.get_tensor(self.tensors[name].name)


def _no_bar() -> type:
    """The hub would draw a bar for the small files on every load, even from its cache."""
    from huggingface_hub.utils import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    return NoBar


def _open(file: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(file, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged or incomplete: {error}") from None
