"""Which heads back each other up?"""

import numpy as np

from .._engine import Experiment
from .._layout import HeadNames
from .._scores import Scores
from . import sets
from .results import scores


def pairs(experiment: Experiment, heads: HeadNames) -> Scores:
    """The interaction of each pair of `heads`: the effect of ablating both, minus their two single effects.

    `effect` is symmetric, `(heads, heads)`, with the single effects on its diagonal. Heads that stand in
    for each other have small single effects and a large interaction.
    """
    chosen = sets.chosen(experiment, heads, least=2)
    single = np.eye(len(chosen), dtype=bool)
    found = sets.without(experiment, chosen, (single[:, None] | single[None]).reshape(-1, len(chosen)), label="pairs")
    both = found.per_example.reshape(len(chosen), len(chosen), -1)
    alone = both[single]
    interaction = np.where(single[..., None], both, both - (alone[:, None] + alone[None]))
    labels = tuple(experiment.layout.name(*head) for head in chosen)
    return scores(experiment, "pairs", ("first", "second"), found.baseline, interaction, labels=labels)
