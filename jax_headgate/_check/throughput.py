"""Time the sweep of a random model on one device, beside that device's matmul rate."""

import math
import statistics
from typing import Any, NamedTuple

import jax
import numpy as np

from .._analysis.ablate import ablate
from .._analysis.sweep import sweep
from .._chains.precision import gains_from_bfloat16, multiplies_bfloat16
from . import shapes
from .timing import timed

FORMAT_VERSION = 2
"""The version of the results that `benchmarks/table.py` reads."""


class Case(NamedTuple):
    """A sweep to time. `model` is a name in `shapes.CONFIGS`."""

    model: str
    dtype: str
    prompts: int
    tokens: int


def multiplied_as(dtype: str, device: jax.Device) -> str:
    """Name the type in which a device multiplies most of a sweep. The sweep is held against that type's matmul rate."""
    in_bfloat16 = gains_from_bfloat16(device) if dtype == "bfloat16" else multiplies_bfloat16(device)
    return "bfloat16" if in_bfloat16 else "float32"


def time_sweep(
    case: Case, device: jax.Device, rate: float, longest: float, warm_seconds: float = 2.0
) -> dict[str, Any]:
    """Time the zeroing and the patching of every head.

    Args:
        case: the model and its prompts.
        device: the device to run on.
        rate: its matmul rate, in FLOP/s.
        longest: if all heads would take more seconds than this, an evenly spaced sample of them is timed.
        warm_seconds: how long to go on repeating each sweep, after its first run.

    Returns:
        One entry of the `"sweeps"` that `benchmarks/table.py` reads.
    """
    model = shapes.random_model(case.model, case.dtype)
    # A counterfactual first differs about two thirds of the way in, as at token 9 of the 14 in an IOI prompt.
    rows = shapes.random_rows([case.tokens] * case.prompts, changed_from=case.tokens * 9 // 14)
    heads = np.argwhere(model.layout.present)
    seconds_for_all = shapes.needed_work(case.model, heads[:, 0], case.prompts, case.tokens) / rate
    # However slow the device is, one head is timed.
    stride = min(math.ceil(seconds_for_all / longest), len(heads))
    sample = heads[stride // 2 :: stride]
    gates = np.stack([model.layout.gates(off=[model.layout.name(*head)]) for head in sample])

    def first_and_warm(ablation: str) -> tuple[float, float]:
        experiment = model.experiment(rows, ablation=ablation, devices=[device])

        def run() -> None:
            scores = sweep(experiment) if stride == 1 else ablate(experiment, gates=gates)
            if not (np.isfinite(scores.effect).all() and scores.effect.any()):
                raise ArithmeticError("the effects of the timed sweep are all zero, or are not finite")

        first = timed(run)[0]
        warm = [timed(run)[0]]
        while sum(warm) < warm_seconds:
            warm.append(timed(run)[0])
        return first, statistics.median(warm)

    first, warm = first_and_warm("zero")
    work = shapes.needed_work(case.model, sample[:, 0], case.prompts, case.tokens)
    return {
        **case._asdict(),
        "heads": len(sample),
        "of": len(heads),
        "first_s": first,
        "warm_s": warm,
        "patch_s": first_and_warm("patch")[1],
        "share": work / warm / rate,
    }
