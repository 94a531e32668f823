"""How good and how fast the shortcuts are.

python benchmarks/analyses.py [rank] [circuit] [--models NAME ...]
"""

import argparse
import itertools
from functools import partial

import tasks
from measure import IOI, machine, report, timed

import jax_headgate

MODEL = "openai-community/gpt2"
# `rank` was designed on the other tasks in tasks.py, with DistilGPT-2, GPT-2 and Pythia-160m.
UNSEEN_TASKS = tasks.agreement, tasks.pronoun
MODELS = "distilbert/distilgpt2", MODEL, "HuggingFaceTB/SmolLM2-135M"


def rank(models):
    found, fast, slow = [], [], []
    for name in models:
        model = jax_headgate.load_model(name)
        for task, ablation in itertools.product(UNSEEN_TASKS, ("patch", "zero")):
            experiment = model.experiment(tasks.rows(task, model, 32), ablation=ablation)
            # The last two layers compile all that the sweep needs.
            jax_headgate.sweep(experiment, only=[f"{layer.name}.*" for layer in model.layout.layers[-2:]])
            first = timed(partial(jax_headgate.rank, experiment))[0]
            ranking, ranked = timed(partial(jax_headgate.rank, experiment))
            sweeping, swept = timed(partial(jax_headgate.sweep, experiment))
            found.append(len(dict(ranked.top()).keys() & dict(swept.top()).keys()))
            fast.append(ranking)
            slow.append(sweeping)
            times = f"{ranking:.1f} s of {sweeping:.1f} s, {ranking / sweeping:.0%}; {first:.1f} s at first"
            print(f"{name}, {task.__name__}, {ablation}: {found[-1]} of 10 in {times}", flush=True)
    recall, share = sum(found) / (10 * len(found)), sum(fast) / sum(slow)
    report("rank: recall", f"{sum(found)} of {10 * len(found)}", "at least 98%", recall >= 0.98)
    report("rank: time", f"{sum(fast):.0f} s of {sum(slow):.0f} s, {share:.0%}", "at most a third", share <= 1 / 3)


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
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=["rank", "circuit"])
    parser.add_argument("--models", nargs="+", default=MODELS, help="the models that rank is tried on")
    args = parser.parse_args()
    benchmarks = {"rank": partial(rank, args.models), "circuit": circuit}
    print(machine())
    for name in args.names:
        benchmarks[name]()
