"""Turn a network's edited weights back into the tensors that its checkpoint would store."""

import math

import jax
import numpy as np

from .._chains.precision import Precision
from .._support.pytrees import PyTree
from .checkpoint import FLOAT_TYPES, Checkpoint
from .loading import ROUNDED_TYPE, held_as
from .tensors import Tensor

# Only tensors with these names are ever stored a second time.
_COPIES = ("shared.weight", "embed_tokens.weight", "predictions.bias", "lm_head.bias", "decoder.bias")


def edited_tensors(
    placeholders: PyTree, network: PyTree, checkpoint: Checkpoint, precision: Precision
) -> dict[str, np.ndarray]:
    """Return, by name, each stored tensor that differs from the network's weights, with those weights put into it.

    `placeholders` is the tree of `Tensor`s from which `network` was loaded, with `precision`.
    """
    tensors, arrays = jax.tree.leaves(placeholders), jax.tree.leaves(network)
    if len(tensors) != len(arrays):
        raise ValueError("weights have been added to this model or taken from it, so its checkpoint cannot hold them")
    # Queries, keys and values may be cut from one tensor, and tied weights are one tensor too.
    uses: dict[tuple[str, ...], list[tuple[Tensor, jax.Array]]] = {}
    for tensor, array in zip(tensors, arrays):
        uses.setdefault(tensor.names, []).append((tensor, array))

    edited: dict[str, np.ndarray] = {}
    for names, users in uses.items():
        first, _ = users[0]
        stored = first.read_whole(checkpoint.read)
        types = [held_as(tensor, checkpoint, precision, rounded=array.dtype == ROUNDED_TYPE) for tensor, array in users]
        whole = _with_edits(stored, users, types)
        if whole is None:
            continue
        if first.is_mxfp4:
            raise ValueError(
                f"this model has edited {names[0]}, which its checkpoint stores in four bits: prune the model as it "
                "was loaded, and edit the result"
            )
        edited.update(zip(names, whole.reshape(len(names), *first.shape)))
    read = {name for names in uses for name in names}
    return edited | _stored_copies(edited, read, checkpoint)


def _with_edits(stored: np.ndarray, users: list[tuple[Tensor, jax.Array]], types: list[np.dtype]) -> np.ndarray | None:
    """Put arrays back into the tensor that they were taken from as `types`. Return `None` if none has changed."""
    whole = stored.astype(np.promote_types(stored.dtype, np.float32))
    # The view of an array of indices says where each weight came from, so no view needs an inverse of its own.
    indices = np.arange(math.prod(stored.shape)).reshape(stored.shape)
    changes = []
    for (tensor, array), dtype in zip(users, types):
        as_loaded = tensor.view(stored).astype(dtype).astype(np.float32)
        if np.shape(array) != as_loaded.shape:
            raise ValueError(f"the weights from {tensor.name} now have shape {np.shape(array)}, not {as_loaded.shape}")
        now = np.asarray(array, np.float32)
        is_changed = (now != as_loaded) & ~(np.isnan(now) & np.isnan(as_loaded))
        whole.flat[tensor.view(indices)[is_changed]] = now[is_changed]
        changes.append(is_changed)
    if not any(is_changed.any() for is_changed in changes):
        return None

    # Where two arrays come from the same numbers, the later has overwritten the earlier. Each must still read back.
    for (tensor, array), dtype in zip(users, types):
        now, written = np.asarray(array, np.float32), tensor.view(whole)
        as_loaded = written.astype(dtype).astype(np.float32)
        if not np.all((now == written) | (now == as_loaded) | np.isnan(now)):
            raise ValueError(
                f"the checkpoint ties several weights to {tensor.name}, and this model has edited them differently: "
                "edit them alike, or prune the model as it was loaded and edit the result"
            )
    # The stored type is kept unless it would round the edit away.
    narrow = whole.astype(stored.dtype)
    return narrow if np.array_equal(narrow.astype(whole.dtype), whole) else whole


def _stored_copies(edited: dict[str, np.ndarray], read: set[str], checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Find the spare copies of tied tensors, which we do not read but `transformers` may, and edit them alike."""
    copies = {}
    for name, stored in checkpoint.tensors.items():
        if name in read or stored.dtype not in FLOAT_TYPES or not name.endswith(_COPIES):
            continue
        for source, array in edited.items():
            is_tied = source.endswith(_COPIES) and array.shape == stored.shape
            if is_tied and np.array_equal(checkpoint.read(source), checkpoint.read(name)):
                copies[name] = array
    return copies
