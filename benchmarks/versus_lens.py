"""Sweep GPT-2 on 32 indirect-object prompts, here and in TransformerLens, on the CPU under Linux.

    pip install transformer-lens && python benchmarks/versus_lens.py [zero] [patch] [--repeats N]

Every measurement is a process of its own, and they run one after another.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
from measure import IOI, machine, matmul_rate, process, report, timed

import jax_headgate

# FLOPs left once nothing before the touched layer, and no unchanged token, is computed again.
WORK = {"zero": 4.94e12, "patch": 1.95e12}


def in_python(ablation, repeats):
    """A shared machine's speed drifts, so each warm sweep is set against the matmul rates on either side."""
    experiment = jax_headgate.load_model("openai-community/gpt2").experiment(IOI, ablation=ablation)
    first, scores = timed(lambda: jax_headgate.sweep(experiment))
    rates, warm = [matmul_rate()], []
    for _ in range(repeats):
        warm.append(timed(lambda: jax_headgate.sweep(experiment))[0])
        rates.append(matmul_rate())
    shares = [WORK[ablation] / seconds / statistics.mean(rates[i : i + 2]) for i, seconds in enumerate(warm)]
    in_bfloat16 = jax_headgate.load_model("openai-community/gpt2", dtype="bfloat16").experiment(IOI, ablation=ablation)
    half = [timed(lambda: jax_headgate.sweep(in_bfloat16))[0] for _ in range(1 + len(warm))][1:]
    found = {"warm": warm, "bfloat16": half, "share": shares, "rate": rates}
    print(
        json.dumps(
            {"first": first, "effect": scores.effect.tolist(), "all": found}
            | {k: statistics.median(v) for k, v in found.items()}
        )
    )


def compare(ablation, repeats):
    ours = json.loads(process(__file__, "--python", ablation, str(repeats))[2])
    with tempfile.TemporaryDirectory() as scratch:
        command = "-m", "jax_headgate", "sweep", "openai-community/gpt2", IOI, "--ablate", ablation, "--out"
        cold, again = (process(*command, Path(scratch, name), XDG_CACHE_HOME=scratch, HF_HOME=HUB) for name in "ab")
    whole, peak, line = process(Path(__file__).with_name("lens_sweep.py"), IOI, ablation, TQDM_DISABLE="1")
    lens = json.loads(line)
    lead = lens["seconds"] / ours["warm"]

    print(f"{ablation}: XLA multiplies at {ours['rate'] / 1e9:.0f} GFLOP/s; {ours['all']}")
    print(f"  TransformerLens: sweep {lens['seconds']:.1f} s, start to exit {whole:.1f} s, peak {peak / 2**30:.2f} GiB")
    print(f"  jax_headgate: first sweep {ours['first']:.1f} s, warm {ours['warm']:.1f} s ({lead:.1f}x)")
    print(f"  in bfloat16: warm {ours['bfloat16']:.1f} s ({lens['seconds'] / ours['bfloat16']:.1f}x)")
    difference = np.abs(np.subtract(ours["effect"], lens["effect"])).max()
    report("largest difference", f"{difference:.1e}", "under 1e-3", difference < 1e-3)
    report("warm share of matmul rate", f"{ours['share']:.0%}", "at least 90%", ours["share"] >= 0.9)
    for name, (seconds, _, _) in (("empty", cold), ("filled", again)):
        goal = 10 if ablation == "patch" else 1
        report(
            f"start to exit, cache {name}",
            f"{seconds:.1f} s, {whole / seconds:.1f}x",
            f"at least {goal}x",
            whole / seconds >= goal,
        )
    most = max(cold[1], again[1]) / 2**30
    report("peak memory of the command", f"{most:.2f} GiB", "at most 1.5 GiB", most <= 1.5)
    if not difference < 1e-3:
        raise SystemExit("the two sweeps disagree")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--python"]:
        in_python(sys.argv[2], int(sys.argv[3]))
    else:
        from huggingface_hub.constants import HF_HOME as HUB

        parser = argparse.ArgumentParser()
        parser.add_argument("ablations", nargs="*", default=list(WORK))
        parser.add_argument("--repeats", type=int, default=3, help="how many warm sweeps to time in each dtype")
        args = parser.parse_args()
        print(machine())
        for ablation in args.ablations:
            compare(ablation, args.repeats)
