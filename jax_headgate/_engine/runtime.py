"""Where an experiment runs: its devices, their memory, and the processes that share it."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .._programs import stand_in
from .._stages import Scope, Source
from .journal import Journal, digest
from .rehearsal import Hollow

# Rows per matrix product past which nothing is gained, and the rows' worth that a call costs in any case.
_CPU_ROWS, _CPU_OVERHEAD = 768, 60
_ACCELERATOR_ROWS, _ACCELERATOR_OVERHEAD = 16384, 2048


@dataclass(frozen=True)
class Options:
    memory: int | None = None
    devices: int | tuple[Any, ...] | None = None
    progress: bool = False

    @classmethod
    def checked(cls, memory: int | None, devices: int | Sequence[Any] | None, progress: bool) -> "Options":
        if memory is not None and not (isinstance(memory, int | float) and memory > 0):
            raise ValueError(f"memory must be a positive number of bytes, such as 4 * 2**30, not {memory!r}")
        if devices is not None and not isinstance(devices, int):
            devices = tuple(dict.fromkeys(devices))
            if not devices:
                raise ValueError("devices is empty: name at least one, or leave it out")
        return cls(None if memory is None else int(memory), devices, progress)


def show_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**28 else f"{count / 2**20:.3g} MiB"


def device_memory(device: Any) -> int:
    """The bytes that a device offers. CPU devices divide the host's between them."""
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    import psutil

    return psutil.virtual_memory().total // jax.local_device_count(device.platform)


@dataclass(eq=False)
class Worker:
    """One device with its own copy of the weights, or all the devices that hold one sharded copy."""

    devices: tuple[Any, ...]
    weights: dict[int, Any]
    """The source's leaves by `id`."""
    _copies: dict[int, Any] = field(default_factory=dict)

    @property
    def lanes(self) -> int:
        """How many threads launch chunks.

        JAX runs one thread's programs in order, so it takes a second to use the CPU cores that a program
        leaves idle between its products. Programs that span devices must reach each in the same order.
        """
        one_cpu = len(self.devices) == 1 and self.devices[0].platform == "cpu"
        return 2 if one_cpu and stand_in.get() is None else 1

    def place(self, tree: Any) -> Any:
        """The same arrays on this worker's devices. Weights are copied only once."""
        if stand_in.get() is not None:
            return jax.tree.map(lambda leaf: Hollow.of(leaf.shape, leaf.dtype), tree)
        leaves, structure = jax.tree.flatten(tree)
        fresh = {id(leaf): leaf for leaf in leaves if id(leaf) not in self._copies}
        if len(self.devices) == 1:
            moved = jax.device_put(fresh, self.devices[0])
        else:
            moved = {key: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf) for key, leaf in fresh.items()}
        self._copies.update({key: leaf for key, leaf in moved.items() if key in self.weights})
        placed = {**self._copies, **moved}
        return jax.tree.unflatten(structure, [placed[id(leaf)] for leaf in leaves])


class Runtime:
    """Deals work to workers. Every process makes the same plan, and does its own workers' part of it."""

    def __init__(self, source: Source, options: Options) -> None:
        if not source.layout.names:
            raise ValueError("the model has no heads left to study")
        leaves = {id(leaf): leaf for leaf in jax.tree.leaves(source)}
        self.options = options
        self.journal: Journal | None = None
        self.latest: dict[Worker, tuple[Any, Any]] | None = None
        self.stop = threading.Event()
        self.workers = [Worker(devices, leaves) for devices in _groups(list(leaves.values()), options.devices)]
        self.busy = np.zeros(len(self.workers), np.float32)
        """Nonzero for each worker that was dealt work in the current analysis."""

        device = self.workers[0].devices[0]
        on_cpu = device.platform == "cpu"
        self.rows = _CPU_ROWS if on_cpu else _ACCELERATOR_ROWS
        self.overhead = _CPU_OVERHEAD if on_cpu else _ACCELERATOR_OVERHEAD
        if on_cpu:
            # glibc hands freed memory back to the kernel, for the next stage to fault in again page by page,
            # unless it has seen a block this large freed (see M_MMAP_THRESHOLD in mallopt(3)).
            np.empty(31 * 2**20, np.uint8)

        budget = options.memory or int(device_memory(device) * (0.75 if on_cpu else 0.9))
        self._first, self._n_workers, budget = _agree(len(self.workers), budget, source)
        self.local_share = len(self.workers) / self._n_workers
        weights = sum(map(_bytes_per_device, leaves.values()))
        if weights >= budget:
            raise MemoryError(
                f"the weights need {show_bytes(weights)} on each device, but the budget is {show_bytes(budget)}: "
                "raise memory (--memory), use bfloat16 (--dtype), or shard the weights over more devices (--shard)"
            )
        self.memory = budget - weights

    def scope(
        self, examples: Sequence[int], by_example: bool = False, by_position: bool = False, forward_only: bool = False
    ) -> Scope:
        devices = self.workers[0].devices
        return Scope(
            tuple(examples),
            self.rows,
            self.memory,
            by_example,
            by_position,
            device=devices[0],
            forward_only=forward_only and len(devices) == 1,
        )

    def require(self, need: int) -> None:
        """Refuse, before it starts, work that cannot fit."""
        if need > self.memory:
            raise MemoryError(
                f"the smallest batch needs {show_bytes(need)}, but the budget leaves {show_bytes(self.memory)} "
                "beside the weights: raise memory (--memory), shorten the prompts, or pass example_args"
            )

    def parts(self, n_batches: int) -> int:
        """Into how many parts to cut each batch's work, so that workers get equal shares.

        Each part repeats the batch's baseline, so with batches to spare they stay whole.
        """
        return 1 if n_batches >= 8 * self._n_workers else self._n_workers // math.gcd(n_batches, self._n_workers)

    def share(self, n_batches: int, work: Callable[[Worker, int, list[int]], bool]) -> None:
        """Call `work(worker, batch, parts)` for this process's share. It returns whether there was any to do."""
        parts = self.parts(n_batches)
        shares = np.array_split(np.arange(n_batches * parts), self._n_workers)

        def serve(index: int) -> None:
            units = shares[self._first + index]
            for batch in np.unique(units // parts).tolist():
                if not self.stop.is_set():
                    self.busy[index] += work(
                        self.workers[index], batch, (units[units // parts == batch] % parts).tolist()
                    )

        self.stop.clear()
        self.in_threads(serve, range(len(self.workers)))

    def in_threads(self, task: Callable[[Any], None], items: Sequence[Any]) -> None:
        """Do `task` for all items at once. A fault or Ctrl-C sets `stop`."""
        if len(items) == 1:
            return task(items[0])
        # JAX's context managers hold for one thread only.
        x64, precision = jax.enable_x64.value, jax.default_matmul_precision.value

        def attempt(item: Any) -> None:
            with jax.enable_x64(x64), jax.default_matmul_precision(precision):
                task(item)

        with ThreadPoolExecutor(len(items)) as pool:
            try:
                for future in wait([pool.submit(attempt, item) for item in items], return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                self.stop.set()
                raise

    def combine(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """Join the processes' results: each entry is zero in all but the process that computed it."""
        return arrays if jax.process_count() == 1 else tuple(_gather(array).sum(axis=0) for array in arrays)

    def take_device_count(self) -> int:
        """How many devices, in all processes, have had work since this was last asked."""
        local = sum(len(worker.devices) for worker, busy in zip(self.workers, self.busy) if busy)
        self.busy[:] = 0
        return max(1, int(self.combine(np.array([local], np.int32))[0][0]))

    @contextmanager
    def reusing_baselines(self) -> Iterator[None]:
        """Within the block, each worker keeps its latest batch for the next evaluation of the same examples."""
        self.latest = {}
        try:
            yield
        finally:
            self.latest = None

    def recall(self, key: bytes) -> list[np.ndarray] | None:
        return self.journal.get(key) if self.journal else None

    def remember(self, key: bytes, arrays: Sequence[np.ndarray]) -> None:
        if self.journal:
            self.journal.put(key, arrays)

    def bar(self, label: str, total: float) -> Any:
        """A progress bar, shown only if it was asked for and the output is a terminal."""
        from tqdm import tqdm

        shown = bool(self.options.progress and label) and jax.process_index() == 0
        style = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        # The slack keeps rounding in fractional updates from passing the total.
        return tqdm(desc=label, total=total * 1.0001, disable=None if shown else True, bar_format=style, leave=False)


def _groups(leaves: list[Any], wanted: int | tuple[Any, ...] | None) -> list[tuple[Any, ...]]:
    """The devices of each local worker."""
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    if not all(array.is_fully_addressable for array in arrays):
        raise ValueError("arrays sharded across processes are not supported: give each process its own copy")
    mesh = {device for array in arrays if len(array.devices()) > 1 for device in array.devices()}
    if mesh:
        if wanted not in (None, len(mesh)):
            raise ValueError(f"the arrays are sharded over {len(mesh)} devices, so devices cannot choose others")
        return [tuple(sorted(mesh, key=lambda device: device.id))]
    local = jax.local_devices()
    if isinstance(wanted, int) and not 1 <= wanted <= len(local):
        raise ValueError(f"devices must be between 1 and {len(local)}, the number present, not {wanted}")
    return [(device,) for device in (wanted if isinstance(wanted, tuple) else local[:wanted])]


def _bytes_per_device(leaf: Any) -> int:
    if isinstance(leaf, jax.Array):
        return math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
    return np.asarray(leaf).nbytes


def _gather(array: np.ndarray) -> np.ndarray:
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array))


def _agree(n_local: int, budget: int, source: Source) -> tuple[int, int, int]:
    """This process's first worker, the number of workers, and the budget that all processes plan with."""
    if jax.process_count() == 1:
        return 0, n_local, budget
    identity = np.frombuffer(digest(source.layout, source.examples, source.settings.get("ablation")), np.int32)
    table = _gather(np.array([n_local, budget >> 10, *identity], np.int32))
    if (table[:, 2:] != identity).any():
        raise ValueError("the processes were given different experiments: each must pass the same model and inputs")
    return int(table[: jax.process_index(), 0].sum()), int(table[:, 0].sum()), int(table[:, 1].min()) << 10
