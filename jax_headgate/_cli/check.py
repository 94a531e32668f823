"""The command `headgate check`."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import jax

from .._chains.precision import DTYPES
from .._check import run as checking
from .._check.paths import KERNEL, Subject, runs_the_kernel
from .._check.throughput import FORMAT_VERSION, multiplied_as
from .._check.timing import machine
from .._version import __version__

SUMMARY = "check this machine's numbers against float64, and time it; needs no network"
EXAMPLE = "headgate check --out my-gpu.json"

_ROW = "  {:<24}{:<10}{:>12}{:>15}{:>9}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", help="also write the errors and times to this JSON file")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def run(args: argparse.Namespace) -> None:
    out = None if args.out is None else _writable(Path(args.out).expanduser(), args.overwrite)
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(Path(folder))
        results = [_check(subject, device) for device in checking.one_of_each_kind()]
    if out is not None:
        out.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
        print(f"wrote {out}")

    checks = [check for result in results for check in result["checks"]]
    if wrong := [f"{check['path']} in {check['dtype']}" for check in checks if not check["right"]]:
        raise ValueError(f"do not rely on this machine for what failed the check: {'; '.join(wrong)}")
    print(f"All {len(checks)} checks are within their limits.")


def _writable(path: Path, overwrite: bool) -> Path:
    """Refuse now, and not after a minute's work, a file that could not or should not be written."""
    if path.is_dir():
        raise ValueError(f"--out takes a file, and {path} is a folder: name one such as {path / 'check.json'}")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists: choose another --out, or replace it with --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new = not path.exists()
    path.open("a").close()
    if is_new:
        path.unlink()
    return path


def _check(subject: Subject, device: jax.Device) -> dict[str, Any]:
    """Check and time one device, printing each line as it comes. Return what `benchmarks/table.py` reads."""
    described = machine(device)
    print(f"{described['device']}, with JAX {jax.__version__}\n")
    print("Errors against float64 on the host, each as a share of its result's own size:")
    print(_ROW.format("path", "dtype", "median error", "largest error", "limit", "").rstrip())
    outcomes = []
    for outcome in checking.outcomes(subject, device):
        outcomes.append(outcome)
        print(_row(outcome))
    if not runs_the_kernel(device):
        print(f"The {KERNEL.name} is for NVIDIA GPUs from Ampere on, so here it ran in Pallas's interpret mode.")
    if multiplied_as("bfloat16", device) == "float32":
        print("This device gains nothing from bfloat16 products, so it multiplies in float32 for both dtypes.")

    print("\nWarm sweeps of a model with random weights:")
    rates: dict[str, float] = {}
    sweeps = []
    for dtype in DTYPES:
        try:
            sweeps.append(checking.timed_sweep(device, dtype, rates))
        except Exception as error:  # The errors above are worth keeping, whatever happens here.
            outcomes.append(checking.Outcome("timed sweep", dtype, limit=0, crash=checking.first_line(error)))
            print(f"  {dtype}: CRASHED ({outcomes[-1].crash})")
        else:
            print(_speed(sweeps[-1], multiplied_as(dtype, device), rates))
    print()
    return {
        "format_version": FORMAT_VERSION,
        **described,
        "versions": {**described["versions"], "jax_headgate": __version__},
        "checks": [outcome.record() for outcome in outcomes],
        "kernel_interpreted": not runs_the_kernel(device),
        "matmul_flops": rates,
        "sweeps": sweeps,
    }


def _row(outcome: checking.Outcome) -> str:
    if outcome.crash is not None:
        return _ROW.format(outcome.path, outcome.dtype, "", "", f"{outcome.limit:.0e}", f"CRASHED ({outcome.crash})")
    errors = f"{outcome.median:.1e}", f"{outcome.largest:.1e}", f"{outcome.limit:.0e}"
    return _ROW.format(outcome.path, outcome.dtype, *errors, "ok" if outcome.is_right else "WRONG")


def _speed(sweep: dict[str, Any], multiplied: str, rates: dict[str, float]) -> str:
    rate = rates[multiplied] / 1e9
    times = "{heads} of {of} heads zeroed in {warm_s:.3g} s, and patched in {patch_s:.3g} s".format(**sweep)
    return (
        "  {dtype}, {model}, {prompts} prompts of {tokens} tokens: {times}.\n".format(**sweep, times=times)
        + f"    Zeroing ran at {sweep['share'] * rate:,.0f} GFLOP/s, which is {sweep['share']:.0%} of the device's "
        + f"{multiplied} matmul rate of {rate:,.0f} GFLOP/s."
    )
