"""Time calls, measure a device's matmul rate, and name the machine. The benchmarks use these too."""

import platform
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._chains.programs import jit_alone

Result = TypeVar("Result")

# The sizes `(rows, inputs, outputs)` of the products that are timed.
_CPU_PRODUCTS = (1024, 768, 3072), (1024, 3072, 768), (2048, 2048, 2048)
_ACCELERATOR_PRODUCTS = (8192, 8192, 8192), (16384, 4096, 8192)


def timed(call: Callable[[], Result]) -> tuple[float, Result]:
    """Return the seconds until a call's result is ready, and that result."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def typical(*calls: Callable[[], object], seconds: float = 1.0, least: int = 3) -> list[float]:
    """Return the median warm time of each call. They take turns, so that drift affects all alike.

    There are at least `least` rounds, and they go on for at least `seconds`.
    """
    for call in calls:
        timed(call)
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < least or time.perf_counter() < end:
        rounds.append([timed(call)[0] for call in calls])
    return [statistics.median(times) for times in zip(*rounds)]


def back_to_back(*calls: Callable[[], object], seconds: float = 1.0, least: int = 3) -> list[float]:
    """Return each call's median warm time. An accelerator queues ten at once, so that waking the host is not timed."""
    count = 1 if jax.default_backend() == "cpu" else 10

    def queued(call: Callable[[], object]) -> object:
        for _ in range(count - 1):
            call()
        return call()

    times = typical(*(partial(queued, call) for call in calls), seconds=seconds, least=least)
    return [each / count for each in times]


def matmul_rate(dtype: str = "float32", seconds: float = 1.0) -> float:
    """Measure the FLOP/s of XLA's matrix product on the default device, for the fastest of several products."""
    # The operands repeat one pool of random numbers, since drawing them all would take longer than multiplying them.
    pool = np.random.default_rng(0).standard_normal(2**20 + 1).astype(jnp.dtype(dtype))
    # A CPU multiplies bfloat16 at its full rate only if the result is float32, which is how a sweep asks for it.
    result_types = sorted({dtype, "float32"})
    products = [jit_alone(partial(jnp.matmul, precision="highest", preferred_element_type=t)) for t in result_types]
    rates = []
    for rows, inputs, outputs in _CPU_PRODUCTS if jax.default_backend() == "cpu" else _ACCELERATOR_PRODUCTS:
        left, right = jax.device_put([np.resize(pool, (rows, inputs)), np.resize(pool, (inputs, outputs))])
        times = back_to_back(*(partial(product, left, right) for product in products), seconds=seconds)
        rates.append(2 * rows * inputs * outputs / min(times))
    return max(rates)


def machine(device: jax.Device | None = None) -> dict[str, Any]:
    """Describe a device, by default the first, and the versions that run on it, as JSON values."""
    device = device or jax.local_devices()[0]
    name = _processor() if device.platform == "cpu" else device.device_kind
    versions = {"python": platform.python_version(), "jax": jax.__version__, "jaxlib": version("jaxlib")}
    return {"platform": device.platform, "device": name, "versions": versions}


def _processor() -> str:
    import psutil

    info = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", info.read_text())) if info.exists() else {}
    name = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts:  # A virtual machine gives every generation the same name.
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    return f"{name}, {psutil.cpu_count()} cores"
