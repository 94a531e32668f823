"""Which heads back each other up?"""

import numpy as np

from .._experiment import Experiment, running
from .._layout import HeadNames
from .._scores import Analysis, Scores, register
from .._scores.axes import Pairs
from . import sets
from .results import summarise

_PAIRS = register(
    Analysis(
        "pairs",
        "Interactions between heads",
        meaning="A single head's effect is the metric with it ablated, minus the baseline. A pair's is an "
        "interaction: the effect of both, minus the effect of each alone.",
    )
)


def pairs(experiment: Experiment, heads: HeadNames) -> Scores:
    """The interaction of each pair of `heads`: the effect of ablating both, minus their two single effects.

    `effect` is symmetric, `(heads, heads)`, with the single effects on its diagonal. Heads that stand in
    for each other have small single effects and a large interaction.

    >>> hg.pairs(experiment, "0.1,1.2,2.3").effect.shape
    (3, 3)
    """
    chosen = sets.chosen(experiment.layout, heads, least=2)
    single = np.eye(len(chosen), dtype=bool)
    with running(experiment) as runner:
        effects = np.zeros((len(chosen), len(chosen), len(runner.examples)), np.float32)
        for some in sets.in_slices(np.transpose(np.triu_indices(len(chosen))), runner.layout.present.size):
            first, second = some.T
            found = sets.without(runner, chosen, single[first] | single[second], label="pairs")
            effects[first, second] = effects[second, first] = found.per_example
        # In place, since for many heads this array is the largest that there is.
        alone = effects[single]
        for row, own in zip(effects, alone):
            row -= own + alone
        effects[single] = alone
        labels = [runner.layout.name(*head) for head in chosen]
        return summarise(runner, _PAIRS, Pairs, found.baseline, effects, labels=labels)
