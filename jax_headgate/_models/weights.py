"""Fill a network's placeholders with arrays on the devices."""

import math
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._engine import Hollow, device_memory, show_bytes
from .._precision import Matrix, Precision
from .blueprint import Tensor
from .checkpoint import FLOAT_TYPES, Checkpoint
from .network import Network

# Buffers, copies of tied tensors, and heads for other tasks.
_UNUSED = re.compile(
    r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.(position|token_type)_ids$|^pooler\.|^cls\.seq_relationship\."
    r"|^(cls\.predictions|lm_head)\.bias$|^(en|de)coder\.embed_tokens\.|EncDecAttention\.relative_attention_bias"
)
# The rest of a device's memory is for activations.
_WEIGHTS_SHARE = 0.8


def check_tensors(network: Network, checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that is not exactly what its config describes."""
    wanted = {tensor.name: tensor.shape for tensor in jax.tree.leaves(network)}
    for name, shape in wanted.items():
        stored = checkpoint.tensors.get(name)
        if stored is None:
            raise ValueError(f"{checkpoint.name} lacks the tensor {name}")
        if stored.shape != shape:
            raise ValueError(f"{stored.name} has shape {stored.shape}, but config.json implies {shape}")
        if stored.dtype not in FLOAT_TYPES:
            raise ValueError(f"{stored.name} is {stored.dtype}: quantised checkpoints are not implemented")
    for name, stored in checkpoint.tensors.items():
        if name not in wanted and not _UNUSED.search(name):
            raise ValueError(f"{checkpoint.name} has a tensor that its config does not account for: {stored.name}")


def materialise(
    network: Network,
    read: Callable[[Tensor], np.ndarray],
    published: Callable[[Tensor], np.dtype],
    precision: Precision,
    shard: bool | None = None,
    memory: int | None = None,
) -> Network:
    """Read and place one tensor at a time, so that the host never holds a second copy of the model.

    `read` gives a tensor as it is stored, and `published` its type there. With `shard=None`, the weights are
    split over the local devices only if one cannot hold them.
    """
    stored = {tensor.name: tensor.shape for tensor in jax.tree.leaves(network)}
    types = _storage_types(network, published, precision)
    sizes = {tensor.name: math.prod(tensor.shape) * dtype.itemsize for tensor, dtype in types.items()}
    mesh = _mesh(sum(sizes.values()), precision, shard, memory)

    @lru_cache(maxsize=3)  # A fused weight and its bias are each wanted three times running.
    def whole(name: str) -> Any:
        return read(Tensor(name, stored[name]))

    @cache  # Tied tensors become one array.
    def place(tensor: Tensor) -> Matrix | jax.Array:
        array = tensor.view(whole(tensor.name) if tensor.part else read(tensor)).astype(types[tensor], copy=False)
        placed = jax.block_until_ready(jax.device_put(array, mesh and _sharding(mesh, array.shape, tensor.shard_axis)))
        return Matrix(placed, precision) if array.ndim > 1 else placed

    try:
        return jax.tree.map(place, network)
    finally:
        whole.cache_clear()
        place.cache_clear()


def hollow(network: Network, published: Callable[[Tensor], np.dtype], precision: Precision) -> Network:
    """What `materialise` gives, with `Hollow` arrays."""
    weights: dict[Tensor, Matrix | Hollow] = {}
    for tensor, dtype in _storage_types(network, published, precision).items():
        array = Hollow.of(tensor.view(Hollow.of(tensor.shape, bool)).shape, dtype)
        weights[tensor] = Matrix(array, precision) if array.ndim > 1 else array
    return jax.tree.map(weights.get, network)


def _storage_types(
    network: Network, published: Callable[[Tensor], np.dtype], precision: Precision
) -> dict[Tensor, np.dtype]:
    """The type in which each of a network's placeholders is held."""
    scoring = {linear.weight for block in network.blocks for linear in (block.attention.query, block.attention.key)}
    types = {}
    for tensor in jax.tree.leaves(network):
        # Norms and biases are small, and act in float32.
        is_vector = len(tensor.shape) == 1
        types[tensor] = np.dtype(np.float32) if is_vector else precision.storage(published(tensor), tensor in scoring)
    return types


def _mesh(size: int, precision: Precision, shard: bool | None, memory: int | None) -> Mesh | None:
    """The devices over which weights of `size` bytes are split, if there are several."""
    devices = jax.local_devices()
    budget = memory or device_memory(devices[0])
    if shard is None:
        shard = size > _WEIGHTS_SHARE * budget
    count = len(devices) if shard else 1
    if size > count * budget:
        advice = ["--dtype bfloat16"] * (precision is not Precision.HALF) + ["a larger --memory"] * bool(memory)
        raise MemoryError(
            f"the weights need {show_bytes(size)} in {precision.dtype}, but {count} device(s) of "
            f"{show_bytes(budget)} cannot hold them: use {' or '.join([*advice, 'more or larger devices'])}"
        )
    return Mesh(np.array(devices), ("weights",)) if count > 1 else None


def _sharding(mesh: Mesh, shape: tuple[int, ...], preferred: int) -> NamedSharding:
    axes = [axis for axis in (preferred, *range(len(shape))) if len(shape) > 1 and shape[axis] % mesh.size == 0]
    return NamedSharding(mesh, PartitionSpec(*[None] * axes[0], "weights") if axes else PartitionSpec())
