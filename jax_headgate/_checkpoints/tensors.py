"""Placeholders for a checkpoint's tensors, which say what each is called, its shape, and where its heads are.

Some families store queries, keys and values as one *fused* tensor. With two heads, its output axis may hold:

    GPT-2       q0 q1 k0 k1 v0 v1     `HeadAxis(outer=3)`, and `part=(1, 0)` picks the keys
    GPT-NeoX    q0 k0 v0 q1 k1 v1     `HeadAxis(inner=3)`, and `part=(0, 1)` picks the keys
    Phi-3       q0 q1 k0 v0           there may be fewer keys than queries, so `rows` picks them
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from .._support.pytrees import PyTree
from . import mxfp4
from .checkpoint import FLOAT_TYPES, Checkpoint

# A checkpoint may hold these without our reading them: buffers, copies of tied tensors, and parts for other tasks.
_UNUSED = re.compile(
    r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.(position|token_type)_ids$|^pooler\.|^cls\.seq_relationship\."
    r"|^(cls\.predictions|lm_head)\.bias$|^(en|de)coder\.embed_tokens\.|EncDecAttention\.relative_attention_bias"
    r"|^(mtp|visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."
)


@dataclass(frozen=True)
class HeadAxis:
    """An axis of a stored tensor that holds heads, as `(outer, head, inner, dim)` flattened.

    `outer` and `inner` are 1, except in a fused projection, where one of them runs over queries, keys and values. An
    MLP's neurons are described as heads whose `dim` is 1.
    """

    layer: str
    axis: int
    numbers: Sequence[int]
    """The original numbers of the heads that are stored."""
    full: int
    """The number of heads in the unpruned layer."""
    dim: int
    outer: int = 1
    inner: int = 1

    def unfold(self, array: np.ndarray) -> np.ndarray:
        """Move this axis to the front and split it, which gives `(outer, head, inner, dim, *other axes)`."""
        moved = np.moveaxis(array, self.axis, 0)
        return moved.reshape(self.outer, len(self.numbers), self.inner, self.dim, *moved.shape[1:])

    def fold(self, array: np.ndarray) -> np.ndarray:
        """Undo `unfold`. The four leading axes may have been sliced in between."""
        merged = array.reshape(np.prod(array.shape[:4]), *array.shape[4:])
        return np.moveaxis(merged, 0, self.axis)


class AxisSlice(NamedTuple):
    """A slice along one axis of a stored tensor."""

    axis: int
    start: int
    stop: int
    step: int = 1


@dataclass(frozen=True)
class Tensor:
    """Stands for one array of a network: it names a stored tensor, and says how the array is taken from that."""

    name: str
    shape: tuple[int, ...]
    """The shape of the stored tensor, which may differ from the array's."""
    heads: HeadAxis | None = None
    part: tuple[int, int] | None = None
    """The outer and inner index that pick queries, keys or values from a fused projection."""
    projection: bool = False
    """Whether this is attention's output projection, which the network wants as `(head, dim, width)`."""
    columns: tuple[int, ...] | None = None
    """The columns to keep, if the network does not want them all."""
    rows: tuple[int, int] | None = None
    """Where the wanted rows start and stop, in a fused tensor whose parts may differ in size."""
    picked: tuple[int, ...] | None = None
    """The wanted rows, in a fused tensor whose parts are interleaved. Pruning leaves such a tensor whole."""
    stack: tuple[str, ...] = ()
    """The names of several tensors of this shape, with `name` first, which are stacked into one array."""
    shard_axis: int = 0
    """The axis of the array that is best split over devices."""
    neurons: HeadAxis | None = None
    """The axis that holds an MLP's neurons."""
    reads_neurons: bool = False
    """Whether this is the weight of an MLP's last product."""
    sliced: AxisSlice | None = None
    """The part to keep of a tensor that pruning never narrows, such as the gates in a fused stack of experts."""
    is_mxfp4: bool = False
    """Whether the tensor is stored packed, as `name_blocks` and `name_scales`. `shape` is then the unpacked one."""
    spare: str | None = field(default=None, compare=False)
    """The name of a tensor that a checkpoint may hold, but in whose place the model uses this one."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.stack or (self.name,)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of all that is read for this placeholder, which has a leading axis if it is a stack."""
        return (len(self.stack), *self.shape) if self.stack else self.shape

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor that the checkpoint must have for this placeholder, by its name."""
        return mxfp4.packed_shapes(self.name, self.shape) if self.is_mxfp4 else dict.fromkeys(self.names, self.shape)

    def read_whole(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """Return the array of `whole_shape` from which `view` takes its part. `read` gives a stored tensor."""
        if self.is_mxfp4:
            return mxfp4.unpack(self.name, read)
        return np.stack([read(name) for name in self.stack]) if self.stack else read(self.name)

    def own_rows(self, stored: np.ndarray) -> np.ndarray:
        """Cut this placeholder's `rows` from the stored tensor. Without `rows`, that is all of it."""
        return stored if self.rows is None else stored[slice(*self.rows)]

    def view(self, stored: np.ndarray) -> np.ndarray:
        """Take the array that the network wants from the stored tensor."""
        stored = self.own_rows(stored)
        if self.heads and self.projection:
            return self.heads.unfold(stored)[0, :, 0]
        if self.heads and self.part:
            outer, inner = self.part
            one_part = self.heads.unfold(stored)[outer : outer + 1, :, inner : inner + 1]
            return self.heads.fold(one_part)
        if self.sliced is not None:
            axis, *bounds = self.sliced
            return stored[(slice(None),) * axis + (slice(*bounds),)]
        if self.picked is not None:
            return stored[list(self.picked)]
        if self.columns is not None:
            return stored[:, list(self.columns)]
        return stored


def check_tensors(placeholders: PyTree, checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that is not exactly what its config describes."""
    tensors = jax.tree.leaves(placeholders)
    wanted = {name: shape for tensor in tensors for name, shape in tensor.stored_shapes.items()}
    packed = {name for tensor in tensors if tensor.is_mxfp4 for name in tensor.stored_shapes}
    for name, shape in wanted.items():
        stored = checkpoint.tensors.get(name)
        if stored is None:
            raise ValueError(f"{checkpoint.name} lacks the tensor {name}")
        if stored.shape != shape:
            raise ValueError(f"{stored.name} has shape {stored.shape}, but config.json implies {shape}")
        if name in packed and stored.dtype != "U8":
            raise ValueError(f"{stored.name} is {stored.dtype}, but MXFP4 is stored as U8")
        if name not in packed and stored.dtype not in FLOAT_TYPES:
            raise ValueError(f"{stored.name} is {stored.dtype}: quantised checkpoints are not implemented")
    spares = {tensor.spare for tensor in tensors}
    for name, stored in checkpoint.tensors.items():
        if name not in wanted and name not in spares and not _UNUSED.search(name):
            raise ValueError(f"{checkpoint.name} has a tensor that its config does not account for: {stored.name}")
