"""Write a checkpoint without some of its heads."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from .._layout import HeadNames
from .blueprint import PRUNING_FORMAT, PRUNING_KEY, HeadAxis, Tensor
from .checkpoint import INDEX, TOKENIZER_FILES, WEIGHTS
from .families import describe
from .model import Model, ModelName, Origin

# Files that are not ours, but that `transformers` expects beside a checkpoint.
_COPIED = (
    *TOKENIZER_FILES,
    "generation_config.json",
    "spiece.model",
    "tokenizer.model",
    "chat_template.jinja",
)
_STAGING = ".unfinished"


def prune(model: Model | ModelName, heads: HeadNames, folder: ModelName, *, full_size: bool = False) -> Path:
    """Save a model's checkpoint without `heads`, in a new or empty `folder`, and return that.

    The result computes what the model does with those heads' gates at 0. It is smaller, `load_model` opens
    it, and the other heads keep their numbers. With `full_size`, the heads' rows of the output projection
    are zeroed instead, so that `transformers` loads it. Tensors keep their stored dtype.
    """
    origin = model._origin if isinstance(model, Model) else Origin(model)
    folder = Path(folder).expanduser()
    check_destination(origin, folder)
    install(origin, heads, folder, full_size)
    return folder


def check_destination(origin: Origin, folder: Path, empty: bool = True) -> None:
    if folder.exists() and folder.samefile(origin.checkpoint.folder):
        raise ValueError(f"{folder} is the source checkpoint, which is never overwritten: choose another folder")
    if empty and folder.exists() and any(path.name != _STAGING for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty: choose another folder")


def model_files(folder: Path) -> list[Path]:
    """What `install` would replace, `config.json` first."""
    patterns = "config.json", INDEX, "model*.safetensors", *_COPIED
    return [path for pattern in patterns for path in folder.glob(pattern)]


def install(origin: Origin, heads: HeadNames, folder: Path, full_size: bool) -> None:
    """Write all files aside, then move them in. With `config.json` last, no half-written model loads."""
    layout = origin.outline.layout
    removed = set(layout.indices(heads))
    kept = {
        layer.name: [head for head in layer.heads if (row, head) not in removed]
        for row, layer in enumerate(layout.layers)
    }
    staged = folder / _STAGING
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        _write(origin, kept, staged, full_size)
        for path in model_files(folder):
            path.unlink()
        for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(staged)


def _write(origin: Origin, kept: dict[str, list[int]], folder: Path, full_size: bool) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    checkpoint = origin.checkpoint
    config = {**checkpoint.config, PRUNING_KEY: {"format_version": PRUNING_FORMAT, "heads": kept}}
    before, after = _head_axes(origin.placeholders()), _head_axes(describe(config))
    if full_size:
        config[PRUNING_KEY] = {"format_version": PRUNING_FORMAT, "heads": {}, "not_zeroed": kept}

    def tensors(file: Path) -> Iterator[tuple[str, np.ndarray]]:
        for name, stored in checkpoint.tensors.items():
            if stored.file == file:
                array = checkpoint.read(name)
                if name in before:
                    (old, is_output), (new, _) = before[name], after[name]
                    array = _select(array, old, new if is_output or not full_size else old, full_size)
                yield stored.name, np.asarray(array, order="C")

    placed, size = {}, 0
    for file in checkpoint.files:
        content = dict(tensors(file))
        try:
            save_file(content, folder / file.name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {folder / file.name}: {error}") from None
        placed.update(dict.fromkeys(content, file.name))
        size += sum(array.nbytes for array in content.values())
    if set(placed.values()) != {WEIGHTS}:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": placed}, indent=2))
    for name in _COPIED:
        if (checkpoint.folder / name).is_file():
            shutil.copyfile(checkpoint.folder / name, folder / name)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _head_axes(network: object) -> dict[str, tuple[HeadAxis, bool]]:
    """Each stored tensor that has a head axis, and whether it is an output projection."""
    tensors: list[Tensor] = jax.tree.leaves(network)
    return {tensor.name: (tensor.heads, tensor.projection) for tensor in tensors if tensor.heads}


def _select(array: np.ndarray, old: HeadAxis, new: HeadAxis, full_size: bool) -> np.ndarray:
    """The heads of `new`, from an array with those of `old`: alone, or among zeros for all the others."""
    chosen = old.unfold(array)[:, [old.numbers.index(head) for head in new.numbers]]
    if not full_size:
        return new.fold(chosen)
    whole = np.zeros((chosen.shape[0], new.full, *chosen.shape[2:]), chosen.dtype)
    whole[:, list(new.numbers)] = chosen
    return new.fold(whole)
