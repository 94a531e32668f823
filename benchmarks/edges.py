"""Every edge of GPT-2, exactly; and circuits of edges beside the figures of EAP-IG.

python benchmarks/edges.py [sweep] [circuit] [elsewhere]
"""

import csv
import json
import sys

import tasks
from measure import IOI, machine, peak_memory, report, timed

import jax_headgate as hg

GPT2, EIGHT = "openai-community/gpt2", IOI.with_name("ioi_8.csv")
# EAP-IG at 795f560 with TransformerLens 2.16, on these prompts and two Xeon cores.
THEIR_SECONDS, THEIR_CMD = 2.6, 0.082


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def sweep():
    experiment = hg.load_model(GPT2).experiment(EIGHT, ablation="patch", parts="edge")
    seconds, scores = timed(lambda: hg.sweep(experiment))
    each, peak = seconds / len(scores.labels), peak_memory() / 2**30
    lead = THEIR_SECONDS / each
    print(f"  {len(scores.labels):,} edges in {seconds:.0f} s, compiling included")
    report(
        "each edge",
        f"{1000 * each:.1f} ms, {lead:.0f}x EAP-IG's recorded {THEIR_SECONDS} s",
        "at least 150x",
        lead >= 150,
    )
    report("peak memory", f"{peak:.2f} GiB", "under 2 GiB", peak < 2)
    wanted = json.loads(IOI.with_name("gpt2.ioi_8.parts.json").read_text())["edges"]
    error = max(abs(scores[name] - effect) for name, effect in wanted.items())
    report("largest error", f"{error:.1e}", "under 1e-3", error < 1e-3)


def found(name, model, fit, held):
    experiment = model.experiment([*fit, *held], ablation="patch", parts="edge")
    seconds, scores = timed(lambda: hg.circuit(experiment, holdout=range(len(fit), len(fit) + len(held))))
    details, (low, high) = scores.details, scores.details["faithfulness_interval"]
    print(
        f"{name}, fitted on {len(fit)} and tested on {len(held)}, {seconds:.0f} s: {len(scores.heads)} edges of "
        f"{len(scores.layout.names):,}, faithfulness {scores.faithfulness:.2f} ({low:.2f} to {high:.2f}), random "
        f"{details['random_faithfulness']:.2f}, CMD {details['cmd']:.3f}, CPR {details['cpr']:.3f}"
    )
    print(" ", *(f"{size}: {f:.2f}" for size, f in zip(details["curve"]["sizes"], details["curve"]["faithfulness"])))
    return scores


def circuit():
    model, rows, eight = hg.load_model(GPT2), read(IOI), read(EIGHT)
    cmd = found("indirect objects", model, eight, [row for row in rows if row not in eight]).details["cmd"]
    report("CMD", f"{cmd:.3f}, against EAP-IG's {THEIR_CMD}", "at most 0.04", cmd <= 0.04)
    scores = found("indirect objects", model, rows[:16], rows[16:])
    report("edges", str(len(scores.heads)), "at most 650", len(scores.heads) <= 650)
    report("held-out faithfulness", f"{scores.faithfulness:.2f}", "0.85 to 1.15", abs(scores.faithfulness - 1) <= 0.15)


def elsewhere():
    for name, task in ((GPT2, tasks.greater_than), ("EleutherAI/pythia-160m", tasks.indirect_object)):
        model = hg.load_model(name)
        rows = tasks.rows(task, model, 32)
        found(f"{name}, {task.__name__}", model, rows[:16], rows[16:])


if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or ("sweep", "circuit", "elsewhere"):
        {"sweep": sweep, "circuit": circuit, "elsewhere": elsewhere}[name]()
