"""The devices that an experiment runs on, with their copies of its weights and the memory that is left."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from .._chains.programs import interceptor
from .._chains.stages import Chain, ChainRequest, Source
from .._support.memory import bytes_per_device, device_memory, show_bytes
from .._support.pytrees import Array, PyTree
from .._support.shapes import ShapeOnlyArray
from .cluster import Cluster
from .options import Options

# By default, the budget is this share of the memory. A CPU must leave room for Python and all else on the host.
_CPU_SHARE, _ACCELERATOR_SHARE = 0.75, 0.9


class ProductCosts(NamedTuple):
    """How the cost of a matrix product depends on its number of rows, on one kind of device."""

    rows: int
    """Past this many rows, a product gets no faster for each row."""
    overhead: int
    """The fixed cost of a call, in rows."""

    @classmethod
    def of(cls, platform: str) -> "ProductCosts":
        """Return rough costs for a platform. They only steer the sizes of batches and chunks."""
        if platform == "cpu":
            return cls(rows=768, overhead=60)
        return cls(rows=16384, overhead=2048)


@dataclass(eq=False)
class Worker:
    """A worker is one device with its own copy of the weights, or all the devices that hold one sharded copy."""

    devices: tuple[jax.Device, ...]
    weights: dict[int, Array]
    """The source's leaves by `id`."""
    _copies: dict[int, jax.Array] = field(default_factory=dict)

    @property
    def lanes(self) -> int:
        """How many threads launch chunks.

        JAX runs one thread's programs in order, so it takes a second to use the CPU cores that a program
        leaves idle between its products. Programs that span devices must reach each in the same order.
        """
        one_cpu = len(self.devices) == 1 and self.devices[0].platform == "cpu"
        # An interceptor holds for one thread only, so precompiling must stay in that thread.
        is_precompiling = interceptor.get() is not None
        return 2 if one_cpu and not is_precompiling else 1

    def place(self, tree: PyTree) -> PyTree:
        """Put some arrays on this worker's devices. Weights are copied only once."""
        if interceptor.get() is not None:
            return jax.tree.map(lambda leaf: ShapeOnlyArray.of(leaf.shape, leaf.dtype), tree)
        leaves, structure = jax.tree.flatten(tree)
        fresh = {id(leaf): leaf for leaf in leaves if id(leaf) not in self._copies}
        if len(self.devices) == 1:
            moved = jax.device_put(fresh, self.devices[0])
        else:
            moved = {key: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf) for key, leaf in fresh.items()}
        self._copies.update({key: leaf for key, leaf in moved.items() if key in self.weights})
        placed = {**self._copies, **moved}
        return jax.tree.unflatten(structure, [placed[id(leaf)] for leaf in leaves])


class Devices:
    """An experiment's workers and memory budget. Its analyses share this, and with it the copied weights."""

    def __init__(self, source: Source, options: Options) -> None:
        if not source.layout.size:
            raise ValueError("the model has no heads left to study")
        leaves = {id(leaf): leaf for leaf in jax.tree.leaves(source)}
        self.workers = [Worker(devices, leaves) for devices in _groups(leaves.values(), options.devices)]

        device = self.workers[0].devices[0]
        self.rows, self.overhead = ProductCosts.of(device.platform)
        share = _CPU_SHARE if device.platform == "cpu" else _ACCELERATOR_SHARE
        if device.platform == "cpu":
            # glibc hands freed memory back to the kernel, for the next stage to fault in again page by page,
            # unless it has seen a block this large freed (see M_MMAP_THRESHOLD in mallopt(3)).
            np.empty(31 * 2**20, np.uint8)

        budget = options.memory or int(device_memory(device) * share)
        self.cluster = Cluster.join(source, len(self.workers), budget)
        weights = sum(map(bytes_per_device, leaves.values()))
        if weights >= self.cluster.budget:
            raise MemoryError(
                f"the weights need {show_bytes(weights)} on each device, but the budget is "
                f"{show_bytes(self.cluster.budget)}: {_ways_to_fit_weights(source, self.workers[0])}"
            )
        self.memory = self.cluster.budget - weights
        """The bytes left on each device."""
        # Only a loaded model's settings name a model.
        self._has_prompts = "model" in source.settings

    def request(
        self, examples: Iterable[int], by_example: bool = False, by_position: bool = False, forward_only: bool = False
    ) -> ChainRequest:
        """Make a request for chains that suit these devices. `ChainRequest` explains the arguments."""
        devices = self.workers[0].devices
        return ChainRequest(
            examples=tuple(examples),
            rows=self.rows,
            memory=self.memory,
            by_example=by_example,
            by_position=by_position,
            device=devices[0],
            forward_only=forward_only and len(devices) == 1,
        )

    def require(self, chains: Sequence[Chain], gradient: bool = False) -> None:
        """Refuse chains that cannot fit in memory, before any work starts."""
        for chain in chains:
            self.require_bytes(chain.gradient_bytes if gradient else chain.least_bytes, len(chain.examples))

    def require_bytes(self, need: int, n_examples: int = 1) -> None:
        """Refuse a batch of `n_examples` that cannot be split further, if it needs more bytes than are left."""
        if need > self.memory:
            if self._has_prompts:
                remedy = "shorten the prompts"
            elif n_examples == 1:
                remedy = "use smaller inputs"
            else:
                remedy = "split the examples with `example_args=` or smaller `batches=`"
            raise MemoryError(
                f"the smallest batch needs {show_bytes(need)}, but the budget leaves {show_bytes(self.memory)} "
                f"beside the weights: raise `memory=`, or {remedy}"
            )


def _ways_to_fit_weights(source: Source, worker: Worker) -> str:
    remedies = ["raise `memory=`"]
    # The others are arguments of `load_model`, so they are no help with a user's own function.
    if "model" in source.settings:
        if source.settings.get("dtype") == "float32":
            remedies.append('load them with `dtype="bfloat16"`')
        if len(worker.devices) < jax.local_device_count():
            remedies.append("spread them over all devices with `shard=True`")
    return ", or ".join(remedies)


def _groups(leaves: Iterable[Array], wanted: int | tuple[jax.Device, ...] | None) -> list[tuple[jax.Device, ...]]:
    """List the devices of each local worker."""
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    if not all(array.is_fully_addressable for array in arrays):
        raise ValueError("arrays sharded across processes are not supported: give each process its own copy")
    mesh = {device for array in arrays if len(array.devices()) > 1 for device in array.devices()}
    if mesh:
        if wanted not in (None, len(mesh)):
            raise ValueError(f"the arrays are sharded over {len(mesh)} devices, so `devices=` cannot choose others")
        return [tuple(sorted(mesh, key=lambda device: device.id))]
    if isinstance(wanted, tuple):
        return [(device,) for device in wanted]
    local = jax.local_devices()
    if wanted is not None and not 1 <= wanted <= len(local):
        raise ValueError(f"`devices=` must be between 1 and {len(local)}, the number present, not {wanted}")
    return [(device,) for device in local[:wanted]]
