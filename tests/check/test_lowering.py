"""Every path of `headgate check` lowers for CUDA and for a TPU, as the programs that such a device would get."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest

from jax_headgate._chains import precision, programs
from jax_headgate._chains.precision import Precision
from jax_headgate._check import paths
from jax_headgate._check.paths import KERNEL, PATHS, Setting
from jax_headgate._engine import devices
from jax_headgate._engine.precompiling import signature
from jax_headgate._networks.attention import tiling
from jax_headgate._support.shapes import ShapeOnlyArray

# This is what a Pallas kernel for Triton becomes. `jax.export` makes no promise about it, and so must be told.
TRITON = "__gpu$xla.gpu.triton"


@dataclass(frozen=True)
class Described:
    """What the library asks of a device."""

    platform: str
    device_kind: str
    compute_capability: str = ""
    id: int = 0


DEVICES = {"cuda": Described("gpu", "NVIDIA H100 80GB HBM3", "9.0"), "tpu": Described("tpu", "TPU v5 lite")}


def pretend(monkeypatch, device):
    """Make every choice that depends on the device as it would be made for this one."""
    choose = Precision.choose
    monkeypatch.setattr(Precision, "choose", lambda dtype, _: choose(dtype, device))
    # The tests' own settings say that no device multiplies bfloat16.
    for module in (precision, tiling, paths):
        monkeypatch.setattr(module, "multiplies_bfloat16", lambda device: device.platform != "cpu")
    monkeypatch.setattr(jax, "default_backend", lambda: device.platform)
    monkeypatch.setattr(devices, "device_memory", lambda _: 2**34)
    monkeypatch.setattr(tiling, "passes_trial", lambda *_: True)


def exported_programs(path, setting, platform):
    """Go through a path with each program exported in place of being run, and return their texts."""
    exported = {}

    def export(program, args):
        key = signature(program, args)
        if key not in exported:
            allowed = [jax.export.DisabledSafetyCheck.custom_call(TRITON)]
            exported[key] = jax.export.export(program.jitted, platforms=[platform], disabled_checks=allowed)(*args)
        found = exported[key]
        # Analyses refuse results that are all zero.
        results = [np.ones(kind.shape, kind.dtype).view(ShapeOnlyArray) for kind in found.out_avals]
        return jax.tree.unflatten(found.out_tree, results)

    token = programs.interceptor.set(export)
    try:
        path.errors(setting)
    finally:
        programs.interceptor.reset(token)
    return [found.mlir_module() for found in exported.values()]


def case(path, dtype, platform):
    """CUDA gets bfloat16, and a TPU float32. The other pairings are slow tests, as are those in `tiers.py`."""
    is_default = path is KERNEL or (dtype, platform) in [("bfloat16", "cuda"), ("float32", "tpu")]
    name = f"{path.name}-{dtype}-{platform}".replace(",", "").replace(" ", "_")
    return pytest.param(path, dtype, platform, id=name, marks=() if is_default else pytest.mark.slow)


CASES = [
    case(path, dtype, platform)
    for path in PATHS
    for dtype in path.limits
    for platform in DEVICES
    if path.least_devices == 1 and (path, platform) != (KERNEL, "tpu")
]


@pytest.mark.parametrize(("path", "dtype", "platform"), CASES)
def test_each_path_lowers_as_the_device_would_get_it(subject, fresh_programs, monkeypatch, path, dtype, platform):
    pretend(monkeypatch, DEVICES[platform])
    text = "\n".join(exported_programs(path, Setting(subject, DEVICES[platform], dtype), platform))

    has_kernel = platform == "cuda" and path.name in ("long prompts", KERNEL.name)
    assert (TRITON in text) == has_kernel
    if path is KERNEL:
        return
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    on_tensor_cores = [line for line in products if "xbf16>, " in line or "lhs_precision_type = bf16" in line]
    assert len(products) >= 9
    # A user's own function in float32 is the one path that leaves tensor cores idle.
    assert bool(on_tensor_cores) == (dtype == "bfloat16" or not path.name.startswith("own model"))
    # At the default precision, both devices would round a float32 product.
    rounded = [line for line in products if line not in on_tensor_cores and "[HIGHEST, HIGHEST]" not in line]
    assert not rounded, "\n".join(rounded)
