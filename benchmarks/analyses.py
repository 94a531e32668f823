"""How good and how fast the shortcuts are, on GPT-2 and 32 indirect-object prompts.

python benchmarks/analyses.py [rank] [circuit]
"""

import json
import sys

import numpy as np
from measure import IOI, machine, report, timed

import jax_headgate

MODEL = "openai-community/gpt2"


def reference(ablation):
    return np.array(json.loads(IOI.with_name(f"gpt2.ioi_32.{ablation}.json").read_text())["effect"]["attn"])


def largest(effect):
    return set(np.argsort(-np.abs(effect), axis=None)[:10].tolist())


def rank():
    model = jax_headgate.load_model(MODEL)
    for ablation, least, most in (("patch", 10, 1 / 3), ("zero", 9, 1 / 2), ("mean", 9, 1 / 2)):
        experiment = model.experiment(IOI, ablation=ablation)
        jax_headgate.rank(experiment)
        fast, scores = timed(lambda e=experiment: jax_headgate.rank(e))
        # One layer's heads compile all that the sweep needs.
        jax_headgate.ablate(experiment, gates=[model.layout.gates(off=f"9.{head}") for head in range(12)])
        slow = timed(lambda e=experiment: jax_headgate.sweep(e))[0]
        found = len(largest(np.where(scores.exact, scores.effect, 0)) & largest(reference(ablation)))
        report(
            f"rank, {ablation}: recall",
            f"{found} of 10, from {scores.exact.sum()} exact runs",
            f"at least {least}",
            found >= least,
        )
        report(
            f"rank, {ablation}: time",
            f"{fast:.1f} s of {slow:.1f} s, {fast / slow:.0%}",
            f"at most {most:.0%}",
            fast / slow <= most,
        )


def circuit():
    experiment = jax_headgate.load_model(MODEL).experiment(IOI, ablation="patch")
    seconds, scores = timed(lambda: jax_headgate.circuit(experiment, holdout=range(16, 32)))
    print(" ", *scores.heads)
    report("circuit: heads", str(len(scores.heads)), "at most 26", len(scores.heads) <= 26)
    report(
        "circuit: held-out faithfulness",
        f"{scores.faithfulness:.2f}",
        "0.85 to 1.15",
        abs(scores.faithfulness - 1) <= 0.15,
    )
    report("circuit: time, compiling included", f"{seconds:.0f} s", "under 300 s", seconds < 300)


if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or ("rank", "circuit"):
        {"rank": rank, "circuit": circuit}[name]()
