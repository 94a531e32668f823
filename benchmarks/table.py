"""Merge the files that `headgate check --out` and `throughput.py` wrote into the tables in the docs.

python benchmarks/table.py benchmarks/results/*.json
"""

import json
import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/speed.md"


def markdown(rows):
    """A table, from a dict of cells for each row. A column that no row fills is left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def limits(result):
    rates = ", ".join(f"{rate / 1e12:.3g} {dtype}" for dtype, rate in result["matmul_flops"].items())
    return {
        "device": f"{result['device']}, JAX {result['versions']['jax']}",
        "`headgate check`": verdict(result.get("checks")),
        "matmul, TFLOP/s": rates,
        **gating(result.get("gating")),
    }


def verdict(checks):
    """Only `headgate check` compares numbers with float64."""
    if checks is None:
        return ""
    wrong = [f"{check['path']} in {check['dtype']}" for check in checks if not check["right"]]
    return f"**wrong:** {'; '.join(wrong)}" if wrong else f"all {len(checks)} right"


def gating(measured):
    """Only `throughput.py` times the gating of bare arrays."""
    columns = "plain write, GB/s", "`gate_heads_batched`, GB/s", "Python loop, GB/s"
    if measured is None:
        return dict.fromkeys(columns, "")
    write, batched, loop = (measured[-1][key] for key in ("write_gb_per_s", "gb_per_s", "loop_gb_per_s"))
    return dict(zip(columns, (f"{write:.4g}", f"{batched:.4g} ({batched / write:.0%})", f"{loop:.4g}")))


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


def read(path):
    """`throughput.py` writes one result, and `headgate check` a list with one for each kind of device."""
    found = json.loads(Path(path).read_text("utf-8"))
    return found if isinstance(found, list) else [found]


def tables(paths):
    results = [result for path in paths for result in read(path)]
    sweeps = [sweep(result, entry) for result in results for entry in result["sweeps"]]
    return "\n\n".join(markdown(rows) for rows in (list(map(limits, results)), sweeps) if rows) + "\n"


if __name__ == "__main__":
    if not sys.argv[1:]:
        raise SystemExit("name at least one results file")
    between_markers = r"(?s)(?<=<!-- table.py -->\n).*?(?=<!-- end -->)"
    text, count = re.subn(between_markers, lambda _: f"\n{tables(sys.argv[1:])}\n", PAGE.read_text("utf-8"))
    if count != 1:
        raise SystemExit("keep the markers in docs/speed.md")
    PAGE.write_text(text, "utf-8")
