"""Which analyses work on which parts, ablations and suppliers. `python tests/what_works.py` writes the docs' table.

A cell is one choice of each. It works unless `REFUSALS` lists it, and `test_what_works.py` holds it to that.
"""

import itertools
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[1] / "docs/what-works.md"
SUPPLIERS = {"loaded": "A model from `load_model`", "function": "Any JAX function"}
PARTS = "head", "mlp", "neuron", "resid", "q", "k", "v", "pattern", "edge"
ABLATIONS = "zero", "mean", "patch", "template"
ANALYSES = (
    "sweep",
    "positions",
    "ablate",
    "pairs",
    "shapley",
    "rank",
    "circuit",
    "least_important",
    "paths",
    "direct",
    "attention",
    "gated",
    "generate",
)


class Cell(NamedTuple):
    supplier: str
    part: str
    ablation: str
    analysis: str


class Refusal(NamedTuple):
    """The cells with any of these values, and the error that each must raise."""

    what: str
    message: str
    suppliers: tuple = tuple(SUPPLIERS)
    parts: tuple = PARTS
    ablations: tuple = ABLATIONS
    analyses: tuple = ANALYSES
    error: type = ValueError

    def covers(self, cell):
        choices = self.suppliers, self.parts, self.ablations, self.analyses
        return all(value in values for value, values in zip(cell, choices))


CELLS = [Cell(*values) for values in itertools.product(SUPPLIERS, PARTS, ABLATIONS, ANALYSES)]
# Where several cover a cell, the first is the one that a user meets.
REFUSALS = (
    Refusal(
        "`generate` on a function (put `gated` around your own decoding loop instead)",
        "has no attribute 'generate'",
        suppliers=("function",),
        analyses=("generate",),
        error=AttributeError,
    ),
    Refusal(
        "edges in `gated` or `generate`",
        "only an experiment can gate edges",
        parts=("edge",),
        analyses=("gated", "generate"),
    ),
    Refusal("mean ablation of a pattern", "a pattern has no one mean", parts=("pattern",), ablations=("mean",)),
    Refusal(
        "`generate` with `patch` or `template`",
        "new tokens have no counterfactual",
        ablations=("patch", "template"),
        analyses=("generate",),
    ),
    Refusal(
        "`direct` on a function",
        "needs the layers of a model from load_model",
        suppliers=("function",),
        analyses=("direct",),
    ),
    Refusal(
        "`direct` on a part other than heads and MLPs",
        "has no direct share",
        parts=("neuron", "resid", "q", "k", "v", "pattern"),
        analyses=("direct",),
    ),
)

OPENING = """\
# What works where

Can you run a given analysis on a given part of your model? Most combinations work, and this page lists those that do
not. Find the table for your kind of model, then the row of the analysis and the column of the [part](parts.md). The
cell names the [ablations](analyses.md#ablations) that work there, and *all* means `zero`, `mean`, `patch` and
`template`.

For example, the first table says "not mean" for `sweep` on `pattern`. So you can zero or patch attention patterns, or
replace them by their template's mean, but you cannot replace them by one overall mean.
"""

NOTES = """\
## Notes on the tables

- Both kinds of model choose their parts with `parts=` or `with_parts`. A function's parts must be
  [found or marked](any-model-parts.md).
- `gated` computes no means and runs no counterfactual. For any ablation but `zero`, record the arrays with
  `record_heads` and pass them as `reference=`.
- `paths` always follows edges, whatever the experiment's parts are.
- `direct` and `attention` ablate nothing, so their cells say only which experiments they accept.
- The tables are for a decoder such as GPT-2. Some other families have [no edges](edges.md#which-models-have-edges), and
  so no `paths`, or [no direct shares](parts.md#edge-cases-and-limits). A mixture of experts has no
  [neurons](neurons.md) to gate, and an encoder generates no text. Models of
  [images and speech](images-and-speech.md) have limits of their own.

## Steering, features and `record`

These three are not in the tables. Each works both for a loaded model and for your own function.

[Steering](steering.md) is an ablation that adds a vector or removes a direction. It works on every part but `pattern`,
which is not a vector. You can use it in the analyses that ablate, in `effects` and in `gated`, and for a loaded model
in `generate`. An edge is steered by the vector of its sender.

[Features](neurons.md#features-of-your-own-dictionary) are the units of your own dictionary, such as a sparse
autoencoder. A dictionary can read one `resid`, one `mlp`, one head, or one head's `q`, `k` or `v`. Its features take
all four ablations and steering, and analyses treat them as they treat other parts. `direct` and `prune` refuse them,
and they cannot be gated together with edges.

[`record`](reading.md) reads any part but `pattern`, features included, whether or not the experiment gates that part.
Use `attention` for patterns. To see what an edge carries, record what its sender writes. `record` can also read a run
under gates, with the experiment's ablation, unless those are gates on edges.
"""

HOW_IT_IS_TESTED = """\
## How this page is tested

`tests/test_what_works.py` has a case for every combination in the two tables. It uses a tiny GPT-2, once as a loaded
model and once as a plain JAX function. Each case must either agree with a plain float64 loop, or raise the error that
is listed above. Most cases study three units of the part, such as three heads. The usual test run has a selection of
the cases, which includes every refusal, and `pytest -m slow` has the rest.

That test does not cover other families, steering, features or `record`. The last three have tests of their own in
`tests/analysis/`, which compare both kinds of model with a float64 loop. Those try chosen combinations, and not all.

`python tests/what_works.py` writes this page, and takes the tables from the test's own list of refusals.
"""


def refusal_of(cell):
    return next((refusal for refusal in REFUSALS if refusal.covers(cell)), None)


def _working_ablations(supplier, part, analysis):
    refused = [name for name in ABLATIONS if refusal_of(Cell(supplier, part, name, analysis))]
    if not refused:
        return "all"
    if len(refused) == len(ABLATIONS):
        return "none"
    if len(refused) == 1:
        return f"not {refused[0]}"
    return ", ".join(name for name in ABLATIONS if name not in refused)


def _table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]]) + "\n"


def _table_of(supplier):
    """Analyses that work in the same cells share a row."""
    analyses_by_cells = {}
    for analysis in ANALYSES:
        cells = tuple(_working_ablations(supplier, part, analysis) for part in PARTS)
        label = "`sweep` by position" if analysis == "positions" else f"`{analysis}`"
        analyses_by_cells.setdefault(cells, []).append(label)
    rows = [(", ".join(labels), *cells) for cells, labels in analyses_by_cells.items()]
    return _table(("analysis", *(f"`{part}`" for part in PARTS)), rows)


def page():
    sections = [f"## {title}\n\n{_table_of(supplier)}" for supplier, title in SUPPLIERS.items()]
    refusals = _table(("refused", "the error says"), [(refusal.what, f'"{refusal.message}"') for refusal in REFUSALS])
    return "\n".join([OPENING, *sections, NOTES, f"## What is refused\n\n{refusals}", HOW_IT_IS_TESTED])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
