"""Kill `headgate sweep` at 70% of its time, run it again, and compare with an unbroken run.

python benchmarks/resume.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from measure import report, timed


def sweep(folder, timeout=None):
    command = [sys.executable, "-m", "jax_headgate", "sweep", "--ablate", "patch", "--out", folder]
    return timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=timeout))[0]


with tempfile.TemporaryDirectory() as scratch:
    first, whole, broken = (Path(scratch, name) for name in ("first", "whole", "broken"))
    sweep(first)  # Fills the compilation cache, so that the rest start alike.
    full = sweep(whole)
    try:
        sweep(broken, timeout=0.7 * full)
        raise SystemExit("the sweep finished before it could be killed")
    except subprocess.TimeoutExpired:
        rest = sweep(broken)
    same = (whole / "heads.csv").read_bytes() == (broken / "heads.csv").read_bytes()
    report(
        "time to finish after the kill",
        f"{rest:.1f} s of {full:.1f} s, {rest / full:.0%}",
        "under 80%",
        rest < 0.8 * full,
    )
    report("heads.csv", "identical" if same else "different", "identical", same)
