"""Merge the files that `throughput.py` wrote into the tables in the docs.

python benchmarks/table.py benchmarks/results/*.json
"""

import json
import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/speed.md"


def markdown(rows):
    """A table, from a dict of cells for each row."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def limits(result):
    largest = result["gating"][-1]
    share = largest["gb_per_s"] / largest["write_gb_per_s"]
    return {
        "device": f"{result['device']}, JAX {result['versions']['jax']}",
        "matmul, TFLOP/s": ", ".join(f"{rate / 1e12:.3g} {dtype}" for dtype, rate in result["matmul_flops"].items()),
        "plain write, GB/s": f"{largest['write_gb_per_s']:.4g}",
        "`gate_heads_batched`, GB/s": f"{largest['gb_per_s']:.4g} ({share:.0%})",
        "Python loop, GB/s": f"{largest['loop_gb_per_s']:.4g}",
    }


def sweep(result, entry):
    def lead(peer):
        return f"{entry['heads'] / entry['warm_s'] / entry[peer]:.1f}x" if peer in entry else ""

    return {
        "device": result["device"],
        "model, prompts x tokens": "{model}, {prompts} x {tokens:,}".format(**entry),
        "dtype": entry["dtype"],
        "heads timed": "{heads} of {of}".format(**entry),
        "zero, s": f"{entry['warm_s']:.3g}",
        "patch, s": f"{entry['patch_s']:.3g}",
        "share of matmul rate": f"{entry['share']:.0%}",
        "against a hook loop": lead("loop_heads_per_s"),
        "against batched hooks": lead("batched_heads_per_s"),
    }


if __name__ == "__main__":
    results = [json.loads(Path(path).read_text()) for path in sys.argv[1:]]
    if not results:
        raise SystemExit("name at least one results file")
    sweeps = [sweep(result, entry) for result in results for entry in result["sweeps"]]
    tables = f"{markdown([limits(result) for result in results])}\n\n{markdown(sweeps)}\n"
    text, count = re.subn(r"(?s)(?<=<!-- table.py -->\n).*?(?=<!-- end -->)", lambda _: tables, PAGE.read_text("utf-8"))
    if count != 1:
        raise SystemExit("keep the markers in docs/speed.md")
    PAGE.write_text(text, "utf-8")
