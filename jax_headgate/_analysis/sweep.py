"""Which heads matter, and where?"""

from typing import Literal

import numpy as np

from .._engine import Experiment, Singles, evaluate
from .._scores import Scores
from .results import HEAD_AXES, head_map, scores


def sweep(experiment: Experiment, *, by: Literal["head", "position"] = "head") -> Scores:
    """Ablate each head on its own, exactly. `effect` is `(layers, heads)`.

    With `by="position"`, ablate each head at each of `experiment.positions` on its own, for an `effect` of
    `(layers, heads, positions)`. A prompt too short to have a position counts there with an effect of 0.
    """
    if by not in ("head", "position"):
        raise ValueError(f"by must be 'head' or 'position', not {by!r}")
    present = experiment.layout.present
    heads = np.argwhere(present)
    if by == "head":
        found = evaluate(experiment, Singles.of(heads, present.shape[1]), label="sweep")
        per_example = head_map(experiment, heads, found.per_example)
        return scores(experiment, "sweep", HEAD_AXES, found.baseline, per_example, exact=present)

    labels = tuple(map(str, experiment.positions))
    found = evaluate(experiment, Singles.of(heads, present.shape[1], len(labels)), label="sweep")
    per_example = head_map(experiment, heads, found.per_example.reshape(len(heads), len(labels), -1))
    axes = (*HEAD_AXES, "position")
    return scores(experiment, "positions", axes, found.baseline, per_example, exact=present[..., None], labels=labels)
