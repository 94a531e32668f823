"""Write a copy of a checkpoint without some of its heads and neurons.

Nothing here knows a family. The network is described twice, from the old config and from the new, and each placeholder
says which heads its tensor holds. If a layer of four heads loses head 1, its query weight holds `(0, 1, 2, 3)` before
and `(0, 2, 3)` after, so the copy gets those three slices of it. A neuron is treated as a head of width 1.

A *full-size* copy keeps the original shapes, so that `transformers` can load it. The removed units' rows of the output
projection, or of the MLP's last product, are zeros there. To rescale a unit is to multiply those same rows.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

import jax
import numpy as np

from .._support.files import OWN_NAMES, staged
from .._support.pytrees import PyTree
from .checkpoint import (
    CHAT_TEMPLATE,
    GENERATION,
    INDEX,
    PREPROCESSOR_FILES,
    TOKENIZER_FILES,
    WEIGHTS,
    WEIGHTS_SETTING,
    Checkpoint,
)
from .config import HEADS_FORMAT, NEURONS_FORMAT, PRUNING_KEY, Setting, read_json
from .tensors import HeadAxis, Tensor

# Pruning does not change these files, so they are copied as they are.
_COPIED = (*TOKENIZER_FILES, *PREPROCESSOR_FILES, GENERATION, CHAT_TEMPLATE, "spiece.model", "tokenizer.model")


class Kept(NamedTuple):
    """The heads, or the neurons, that stay. Both fields are keyed by the name of the attention layer."""

    numbers: dict[str, list[int]]
    """The units' original numbers. A layer that is left out has all that it ever had."""
    scales: dict[str, np.ndarray]
    """A factor for each unit that stays, in the layers that are rescaled."""


def check_destination(checkpoint: Checkpoint, folder: Path, empty: bool = True) -> None:
    """Refuse to write over the source checkpoint. With `empty`, also refuse a folder that holds other files."""
    if folder.exists() and any(map(folder.samefile, checkpoint.folders)):
        raise ValueError(f"{folder} is the source checkpoint, which is never overwritten: choose another folder")
    if empty and folder.exists() and any(path.name not in OWN_NAMES for path in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty: choose another folder")


def model_files(folder: Path) -> list[Path]:
    """List the files in a folder that `write_pruned` would replace."""
    names = {"config.json", WEIGHTS, INDEX, *_COPIED}
    with suppress(OSError, ValueError):
        names.update(read_json(folder / INDEX).get("weight_map", {}).values())
    return [path for path in sorted(folder.glob("*")) if path.name in names]


def write_pruned(
    checkpoint: Checkpoint,
    describe: Callable[[Mapping[str, Setting]], PyTree],
    heads: Kept,
    neurons: Kept,
    folder: Path,
    full_size: bool,
    edited: Mapping[str, np.ndarray],
) -> None:
    """Write the checkpoint with only some of its heads and neurons.

    Args:
        checkpoint: the source, which may itself have been pruned.
        describe: a function from a config to the network's tree of `Tensor`s.
        heads, neurons: those that stay.
        folder: where to write.
        full_size: whether to keep the unpruned shapes, with zeros for the units that are gone.
        edited: tensors to write in place of the stored ones, by their names.
    """
    # The narrow network says which units stay, so it is described even for a full-size copy.
    config = {**checkpoint.config, PRUNING_KEY: _pruning_setting(heads, neurons, full_size=False)}
    before = _with_units(describe(checkpoint.config))
    after = _with_units(describe(config))
    # The copy's weights have the usual names, whatever the original's were.
    config.pop(WEIGHTS_SETTING, None)
    shard_names = [file.with_suffix(".safetensors").name for file in checkpoint.files]
    file_names = shard_names if len(shard_names) > 1 else [WEIGHTS]
    config[PRUNING_KEY] = _pruning_setting(heads, neurons, full_size)

    def pruned_tensors(file: Path) -> Iterator[tuple[str, np.ndarray]]:
        for name, stored in checkpoint.tensors.items():
            if stored.file != file:
                continue
            array = edited[name] if name in edited else checkpoint.read(name)
            if name in before:
                kept = neurons if before[name][0].neurons else heads
                pieces = zip(before[name], after[name])
                array = np.concatenate([_select(array, old, new, kept.scales, full_size) for old, new in pieces])
            yield stored.name, np.asarray(array, order="C")

    # Fetch these so that they are copied too. Offline, pruning goes on without them.
    with suppress(ConnectionError):
        for name in (GENERATION, CHAT_TEMPLATE, *PREPROCESSOR_FILES):
            checkpoint.optional(name)
    replaced = [path.name for path in model_files(folder)]
    with staged(folder, replacing=replaced, last="config.json") as staging:
        _write_weights({name: pruned_tensors(file) for name, file in zip(file_names, checkpoint.files)}, staging)
        for name in _COPIED:
            if path := checkpoint.present(name):
                shutil.copyfile(path, staging / name)
        (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _pruning_setting(heads: Kept, neurons: Kept, full_size: bool) -> dict[str, Setting]:
    """Say in the config what stays, in the earliest format that can."""
    if full_size:
        # No layer is narrower, so `heads` is empty. The other keys only record what was done.
        record = {"neurons_not_zeroed": neurons.numbers} if neurons.numbers else {}
        return {"format_version": HEADS_FORMAT, "heads": {}, "not_zeroed": heads.numbers, **record}
    if neurons.numbers:
        return {"format_version": NEURONS_FORMAT, "heads": heads.numbers, "neurons": neurons.numbers}
    return {"format_version": HEADS_FORMAT, "heads": heads.numbers}


def _write_weights(files: Mapping[str, Iterator[tuple[str, np.ndarray]]], folder: Path) -> None:
    """Write safetensors files, and an index if they are shards. Only one file's tensors are in memory at a time."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    file_of, size = {}, 0
    for name, tensors in files.items():
        content = dict(tensors)
        try:
            save_file(content, folder / name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {folder / name}: {error}") from None
        file_of.update(dict.fromkeys(content, name))
        size += sum(array.nbytes for array in content.values())
    if list(files) != [WEIGHTS]:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": file_of}, indent=2))


def _with_units(placeholders: PyTree) -> dict[str, list[Tensor]]:
    """Find the placeholders of the stored tensors that have an axis of heads or neurons, by the tensors' names.

    A tensor that is made of ranges of rows, such as all queries, then all keys and then all values, has a placeholder
    for each range, in order. For any other tensor, one placeholder describes the whole.
    """
    found: dict[str, list[Tensor]] = {}
    for tensor in sorted(jax.tree.leaves(placeholders), key=lambda tensor: tensor.rows or ()):
        if (tensor.heads or tensor.neurons) and (tensor.rows or tensor.name not in found):
            found.setdefault(tensor.name, []).append(tensor)
    return found


def _select(
    array: np.ndarray, before: Tensor, after: Tensor, scales: Mapping[str, np.ndarray], full_size: bool
) -> np.ndarray:
    """Take the units of `after` from a stored array, which has those of `before`, and apply their layer's `scales`.

    At full size, the units are put back at their original places, with zeros for the units that are gone.
    """
    is_output = before.projection or before.reads_neurons
    wanted = after
    if full_size and not is_output:
        # Zeroing a unit's rows of the output weight is enough to remove it, so the other tensors keep it.
        wanted = before
    old = cast(HeadAxis, before.heads or before.neurons)
    new = cast(HeadAxis, wanted.heads or wanted.neurons)
    by_unit = old.unfold(before.own_rows(array))
    chosen = by_unit[:, np.searchsorted(old.numbers, new.numbers)]
    if is_output and new.layer in scales:
        # A 16-bit type would round the products, and the model would no longer be the one that was measured.
        wide = np.promote_types(chosen.dtype, np.float32)
        chosen = chosen.astype(wide) * scales[new.layer].astype(wide)[:, None, None, None]
    if not full_size:
        return new.fold(chosen)
    whole = np.zeros((chosen.shape[0], new.full, *chosen.shape[2:]), chosen.dtype)
    whole[:, list(new.numbers)] = chosen
    return new.fold(whole)
