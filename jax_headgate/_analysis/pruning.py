"""Which heads can go? Removal in rounds, as in Michel et al. 2019."""

from collections.abc import Sequence

import numpy as np

from .._engine import Experiment, Gradients
from .._scores import Scores
from . import sets
from .results import scores

_RANDOM_DRAWS = 3


def least_important(
    experiment: Experiment,
    fraction: float,
    *,
    rounds: int = 10,
    holdout: float | Sequence[int] = 0.25,
    seed: int = 0,
) -> Scores:
    """Choose `fraction` of the heads to remove, least important first, scoring again after each round.

    A head's importance is the mean size of the metric's gradient in its gate, normalised within its layer.
    `Scores.heads` lists the removed heads in order, ready for `prune`. `effect` is the exact effect after
    each round on the examples in `holdout` (a fraction, or their indices), which play no part in the choice.
    """
    layout = experiment.layout
    heads = np.argwhere(layout.present)
    count = round(fraction * len(heads)) if 0 < fraction <= 1 else 0
    if count < 1 or rounds < 1:
        raise ValueError(
            f"fraction must be at most 1 and remove at least one of the {len(heads)} heads, in one round or more; "
            f"not {fraction} in {rounds}"
        )
    fit, held = sets.split(experiment, holdout, seed)
    sizes = np.unique(np.linspace(0, count, rounds + 1).round().astype(int))
    gradients = Gradients(experiment, fit, by_example=True)
    removed: list[int] = []
    with experiment._runtime.bar("scoring", len(sizes) - 1) as bar:
        for size in sizes[1:]:
            gates = layout.present.astype(np.float32)
            gates[tuple(heads[removed].T)] = 0
            slopes = gradients(gates[None])[1][0]
            if not removed:
                gradients.check(slopes)
            importance = np.abs(slopes).mean(-1) * gates
            importance /= np.maximum(np.linalg.norm(importance, axis=1, keepdims=True), 1e-30)
            order = np.argsort(importance[layout.present], kind="stable").tolist()
            removed += [index for index in order if index not in removed][: size - len(removed)]
            bar.update()

    turn = np.full(len(heads), len(heads))
    turn[removed] = range(count)
    rng = np.random.default_rng(seed)
    turns = np.stack([turn, *(rng.permutation(len(heads)) for _ in range(_RANDOM_DRAWS))])
    found = sets.without(experiment, heads, (turns[:, None] < sizes[:, None]).reshape(-1, len(heads)), held, "checking")
    effects = found.per_example.reshape(len(turns), len(sizes), -1)
    metric = (effects + found.baseline).mean(-1, dtype=np.float64).tolist()
    return scores(
        experiment,
        "prune",
        ("set",),
        found.baseline,
        effects[0],
        examples=held,
        labels=tuple(f"{size} removed ({size / len(heads):.0%})" for size in sizes),
        settings={"fraction": fraction, "rounds": rounds, "seed": seed},
        details={
            "heads": [layout.name(*heads[index]) for index in removed],
            "held_out": held,
            "curve": {"fractions": (sizes / len(heads)).tolist(), "metric": metric[0], "random": metric[1:]},
        },
    )
