"""Switch attention heads off in any JAX model, and find out which ones it needs."""

from ._analysis import ablate, circuit, least_important, pairs, rank, shapley, sweep
from ._engine import Experiment
from ._heads import gate_heads, gate_heads_batched, gate_sets, merge_heads, split_heads
from ._layout import Layout
from ._models import Model, load_model, prune
from ._prompts import read_prompts
from ._report import load_run, save_run
from ._scores import Scores
from ._transform import find_heads, gated, mark, record_heads
from ._version import __version__ as __version__

__all__ = [  # noqa: RUF022 (grouped by use)
    # Arrays
    "gate_heads", "gate_heads_batched", "gate_sets", "split_heads", "merge_heads",
    # Any JAX model
    "gated", "find_heads", "record_heads", "mark", "Layout",
    # Pretrained models
    "load_model", "Model", "read_prompts", "prune",
    # Analyses
    "Experiment", "sweep", "ablate", "rank", "pairs", "shapley", "circuit", "least_important",
    # Results
    "Scores", "save_run", "load_run",
]  # fmt: skip
