"""Merge the files that `throughput.py` wrote into the table and plot in the docs.

python benchmarks/table.py benchmarks/results/*.json
"""

import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
MODELS, PLATFORMS = ("gpt2", "llama-1b", "llama-8b"), ("cpu", "gpu", "tpu")
ABSENT = "not measured"


def markdown(header, rows):
    rows = [[*row, *[ABSENT] * (len(header) - len(row))] for row in rows]
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def tables(results):
    limits, sweeps = [], []
    for platform in PLATFORMS:
        found = [result for result in results if result["platform"] == platform]
        if not found:
            limits.append([platform.upper()])
            sweeps.append([platform.upper()])
        for result in found:
            largest, rates = result["gating"][-1], result["matmul_flops"]
            limits.append(
                [
                    f"{result['device']}, JAX {result['versions']['jax']}",
                    ", ".join(f"{rate / 1e12:.3g} {dtype}" for dtype, rate in rates.items()),
                    f"{largest['write_gb_per_s']:.4g}",
                    f"{largest['gb_per_s']:.4g} ({largest['gb_per_s'] / largest['write_gb_per_s']:.0%})",
                    f"{largest['loop_gb_per_s']:.4g}",
                ]
            )
            for model in MODELS:
                entries = [entry for entry in result["sweeps"] if entry["model"] == model]
                sweeps += [[result["device"], model, *sweep_cells(entry)] for entry in entries] or [
                    [result["device"], model]
                ]
    return "\n\n".join(
        [
            markdown(
                ["device", "matmul, TFLOP/s", "plain write, GB/s", "`gate_heads_batched`, GB/s", "Python loop, GB/s"],
                limits,
            ),
            markdown(
                [
                    "device",
                    "model",
                    "dtype",
                    "heads timed",
                    "warm, s",
                    "share of matmul rate",
                    "against a PyTorch loop",
                ],
                sweeps,
            ),
        ]
    )


def sweep_cells(entry):
    torch = entry["torch_heads_per_s"]
    lead = f"{entry['heads'] / entry['warm_s'] / torch:.1f}x" if torch else ABSENT
    return [
        entry["dtype"],
        f"{entry['heads']} of {entry['of']}",
        f"{entry['warm_s']:.3g}",
        f"{entry['share']:.0%}",
        lead,
    ]


def plot(results):
    entries = [(result["device"], entry) for result in results for entry in result["sweeps"]][::-1]
    figure = Figure(figsize=(9, 1.4 + 0.45 * len(entries)), layout="constrained")
    axes = figure.subplots()
    # Dots, since a bar's length means nothing on a logarithmic axis.
    for label, rates in (
        ("jax_headgate", [entry["heads"] / entry["warm_s"] for _, entry in entries]),
        ("PyTorch hook loop", [entry["torch_heads_per_s"] or float("nan") for _, entry in entries]),
    ):
        axes.scatter(rates, range(len(rates)), label=label)
        for row, rate in enumerate(rates):
            axes.annotate(f"{rate:.3g}", (rate, row), (6, -3), textcoords="offset points")
    axes.set_yticks(range(len(entries)), [f"{device}\n{e['model']}, {e['dtype']}" for device, e in entries], fontsize=8)
    axes.set(xscale="log", xlabel="heads per second, on 32 prompts of 14 tokens")
    axes.margins(x=0.12)
    axes.set_ylim(-0.5, len(entries) - 0.5)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(DOCS / "images/throughput.png", dpi=100)


if __name__ == "__main__":
    results = [json.loads(Path(path).read_text()) for path in sys.argv[1:]]
    page = DOCS / "speed.md"
    text, count = re.subn(
        r"(?s)(<!-- table.py -->\n).*?(<!-- end -->)",
        lambda m: f"{m[1]}{tables(results)}\n{m[2]}",
        page.read_text("utf-8"),
    )
    if count != 1 or not results:
        raise SystemExit("name at least one results file, and keep the markers in docs/speed.md")
    page.write_text(text, "utf-8")
    plot(sorted(results, key=lambda result: PLATFORMS.index(result["platform"])))
