"""Which heads matter, and where?"""

from typing import Literal

import numpy as np

from .._engine import Runner, Singles
from .._experiment import Experiment, running
from .._scores import Analysis, Scores, register
from .._scores.axes import Heads, HeadsByPosition
from .results import head_map, summarise

_SWEEP = register(Analysis("sweep", "Effect of each head"))
_POSITIONS = register(Analysis("positions", "Effect of each head by position"))


def sweep(experiment: Experiment, *, by: Literal["head", "position"] = "head") -> Scores:
    """Ablate each head on its own, exactly. `effect` is `(layers, heads)`.

    With `by="position"`, ablate each head at each of `experiment.positions` on its own, for an `effect` of
    `(layers, heads, positions)`. A prompt too short to have a position counts there with an effect of 0.
    For a pretrained model, `details["tokens"]` has the first prompt's token at each position.

    >>> hg.sweep(experiment).effect.shape
    (3, 4)
    """
    if by not in ("head", "position"):
        raise ValueError(f"by must be 'head' or 'position', not {by!r}")
    with running(experiment) as runner:
        return _by_head(runner) if by == "head" else _by_position(runner)


def _by_head(runner: Runner) -> Scores:
    layout = runner.layout
    heads = np.argwhere(layout.present)
    found = runner.evaluate(Singles.of(heads, layout.shape[1]), label="sweep")
    per_example = head_map(layout, heads, found.per_example)
    return summarise(runner, _SWEEP, Heads, found.baseline, per_example, exact=layout.present)


def _by_position(runner: Runner) -> Scores:
    layout, labels = runner.layout, [str(position) for position in runner.positions]
    heads = np.argwhere(layout.present)
    found = runner.evaluate(Singles.of(heads, layout.shape[1], len(labels)), label="sweep")
    tokens = runner.position_tokens()
    return summarise(
        runner,
        _POSITIONS,
        HeadsByPosition,
        found.baseline,
        head_map(layout, heads, found.per_example.reshape(len(heads), len(labels), -1)),
        exact=layout.present[..., None],
        labels=labels,
        details={} if tokens is None else {"tokens": tokens},
    )
