"""What a run costs besides its arithmetic, on the CPU under Linux: start-up, programs, and memory on a long prompt.

python benchmarks/startup.py [command] [programs] [long]
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from huggingface_hub.constants import HF_HOME
from measure import IOI, machine, process, report, timed

import jax_headgate

GPT2 = "openai-community/gpt2"


def command():
    """A shared machine's speed drifts, so each command is set against the warm sweeps on either side of it."""
    experiment = jax_headgate.load_model(GPT2).experiment(IOI, ablation="patch")
    jax_headgate.sweep(experiment)
    warm, whole = [timed(lambda: jax_headgate.sweep(experiment))[0]], []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as empty:
            line = "-m", "jax_headgate", "sweep", GPT2, IOI, "--ablate", "patch", "--out", Path(empty, "out")
            whole.append(process(*line, XDG_CACHE_HOME=empty, HF_HOME=HF_HOME)[0])
        warm.append(timed(lambda: jax_headgate.sweep(experiment))[0])
    ratio = statistics.median(seconds / statistics.mean(warm[i : i + 2]) for i, seconds in enumerate(whole))
    measured = f"{ratio:.2f}x ({statistics.median(whole):.1f} s, {statistics.median(warm):.1f} s)"
    report("cold command over warm sweep", measured, "at most 1.6x", ratio <= 1.6)


def programs():
    for ablation in ("patch", "zero"):
        count = int(process(__file__, "--programs", ablation)[2])
        report(f"programs by position, {ablation}", str(count), "at most 30", count <= 30)


def count_programs(ablation):
    """All that a sweep by position compiles. DistilGPT-2 needs the same programs as GPT-2, in a quarter of the time."""
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    experiment = jax_headgate.load_model("distilbert/distilgpt2").experiment(IOI, ablation=ablation)
    jax_headgate.sweep(experiment, by="position")
    print(sum(event.endswith("backend_compile_duration") for event in events))


def long():
    seconds, peak, _ = process(__file__, "--long")
    measured = f"{peak / 2**30:.2f} GiB ({seconds:.0f} s)"
    report("SmolLM2-135M, 6,000 tokens, 2 GiB", measured, "under 2.7 GiB", peak < 2.7 * 2**30)


def ablate_on_a_long_prompt():
    rows = [{"prompt": np.random.default_rng(0).integers(100, 40000, 6000), "answer": [5]}]
    experiment = jax_headgate.load_model("HuggingFaceTB/SmolLM2-135M").experiment(rows, memory=2 * 2**30)
    print(jax_headgate.ablate(experiment, "15.0").effect)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--programs"]:
        count_programs(sys.argv[2])
    elif sys.argv[1:2] == ["--long"]:
        ablate_on_a_long_prompt()
    else:
        print(machine())
        for name in sys.argv[1:] or ("command", "programs", "long"):
            {"command": command, "programs": programs, "long": long}[name]()
