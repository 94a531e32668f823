"""Which heads can go? They are removed in rounds, as in Michel et al. 2019."""

from collections.abc import Sequence

import numpy as np

from .._engine import Runner
from .._experiment import Experiment, running
from .._parts import HeadNames, part_of
from .._scores import Scores
from .._scores.axes import Sets
from .._scores.intervention import reworded
from .._support.arguments import public
from . import sets
from .holdout import split
from .pruning_to_flops import within_flops
from .pruning_words import PRUNING
from .results import summarise
from .slopes import is_flat
from .targets import Targets, listed_names, only_setting

_ROUNDS = 10
_RANDOM_DRAWS = 3
_MOST_MEASURED = 5_000


@public()
def least_important(
    experiment: Experiment,
    fraction: float | None = None,
    *,
    flops: float | None = None,
    rounds: int = _ROUNDS,
    holdout: float | Sequence[int] = 0.25,
    seed: int = 0,
    only: HeadNames | None = None,
) -> Scores:
    """Choose `fraction` of the heads to remove, least important first, scoring again after each round.

    A head's importance is the mean size of the metric's gradient in its gate, normalised within its layer. A metric
    such as `kl` has no gradient at the baseline. Each round then ablates every head that is left, as a sweep does.

    With `flops` in place of `fraction`, a loaded model's heads and neurons are chosen in one round, to fit a budget of
    arithmetic. Those that stay are rescaled to make up for them, as in Kwon et al. 2022.

    >>> hg.least_important(experiment, 0.25, rounds=1).labels
    ('0 removed (0%)', '3 removed (25%)')

    Args:
        experiment: the model, with its examples, metric and ablation.
        fraction: the share of the heads to remove. With `only`, it is a share of those that are named.
        flops: the share of the layers' arithmetic to keep. The experiment should have `parts="head,neuron"`.
        rounds: how many times to score the heads, for a `fraction`.
        holdout: the fraction of examples to test on, or their indices. They play no part in the choice.
        seed: it draws the held-out examples, and the random orders to compare with.
        only: the names or patterns of the heads that may be removed. By default, any may be.

    Returns:
        `Scores` whose `heads` lists the removed heads in order, ready for `prune`. Its `effect` is the exact effect
        after each round, on the held-out examples. With `flops`, `details["scales"]` is ready for `prune` too, and
        `effect[0]` is the effect of both together.
    """
    only = listed_names(only)
    if flops is not None and fraction is None:
        if rounds != _ROUNDS:
            raise ValueError("`flops=` chooses in one round: leave out `rounds=`")
        return within_flops(experiment, flops, holdout, seed, only)
    if fraction is None or flops is not None:
        raise ValueError("give either the fraction to remove, or as `flops=` the share of the arithmetic to keep")

    targets = Targets.of(experiment.layout, only)
    total = len(targets)
    count = round(fraction * total) if 0 < fraction <= 1 else 0
    if count < 1 or rounds < 1:
        raise ValueError(
            f"fraction must be at most 1 and remove at least one of the {total} {targets.layout.unit}s, in one round "
            f"or more; not {fraction} in {rounds}"
        )
    fit, held, split_warnings = split(experiment, holdout, seed)
    sizes = np.unique(np.linspace(0, count, rounds + 1).round().astype(int))
    with running(experiment) as runner:
        by_ablating = is_flat(runner, targets, fit)
        choose = _choose_by_ablating if by_ablating else _choose_by_gradients
        removed = choose(runner, targets, fit, sizes[1:].tolist())

        # A head's turn says when it is removed. There are turns for the chosen order, and for a few random orders.
        turn, rng = np.full(total, total), np.random.default_rng(seed)
        turn[removed] = range(count)
        turns = np.stack([turn, *(rng.permutation(total) for _ in range(_RANDOM_DRAWS))])
        off = (turns[:, None] < sizes[:, None]).reshape(-1, total)
        found = sets.without(runner, targets, off, held, "checking")
        effects = found.per_example.reshape(len(turns), len(sizes), -1)
        metric, *random = (effects + found.baseline).mean(-1, dtype=np.float64).tolist()
        restores, steers = bool(runner.settings.get("restore")), "steering" in runner.settings
        return summarise(
            runner,
            PRUNING,
            Sets,
            found.baseline,
            effects[0],
            examples=held,
            labels=[reworded(f"{size} removed ({size / total:.0%})", restores, steers) for size in sizes],
            settings={"fraction": fraction, "rounds": rounds, "seed": seed, **only_setting(only)},
            details={
                "heads": targets[removed].names,
                "by_ablating": by_ablating,
                "held_out": held,
                "n_fitted": len(fit),
                "curve": {"fractions": (sizes / total).tolist(), "metric": metric, "random": random},
            },
            warnings=split_warnings,
        )


def _choose_by_ablating(runner: Runner, targets: Targets, examples: list[int], sizes: list[int]) -> np.ndarray:
    """Put `targets` in order of removal, by how far from its baseline each further removal takes the metric.

    Once some heads are gone, a flat metric has a gradient. But that shows only how a head would offset their loss, and
    not what its own loss would cost, so it is not used in later rounds either.
    """
    if len(targets) > _MOST_MEASURED:
        raise ValueError(
            f"this metric has no gradient at the baseline, and {len(targets):,} {targets.layout.unit}s are too many to "
            f'ablate one by one in each round: use `metric="loss"`, or name at most {_MOST_MEASURED:,} in `only=`'
        )
    removed, every = np.zeros(0, int), np.arange(len(targets))
    with runner.progress("scoring", len(sizes)) as advance, runner.reusing_baselines():
        for size in sizes:
            left = np.setdiff1d(every, removed)
            off = np.isin(every, removed) | (every == left[:, None])
            distance = np.abs(sets.without(runner, targets, off, examples, label="").per_example).mean(-1)
            removed = np.concatenate([removed, left[np.argsort(distance, kind="stable")[: size - len(removed)]]])
            advance(1)
    return removed


def _choose_by_gradients(runner: Runner, targets: Targets, examples: list[int], sizes: list[int]) -> np.ndarray:
    """Return indices of `targets`, in order of removal. Each round brings their number to the next of `sizes`."""
    gradients, groups = runner.gradients(examples, by_example=True), _peer_groups(runner)
    removed = np.zeros(0, int)
    with runner.progress("scoring", len(sizes)) as advance:
        for size in sizes:
            gates = targets[removed].flat_gates(0)
            _, [slopes] = gradients(gates)
            if not len(removed):
                gradients.check(slopes)
            # A head is set against all its peers that are still on, whether or not they may be removed.
            importance = np.abs(slopes).mean(-1) * gates[0]
            norms = np.sqrt(np.bincount(groups, importance**2))
            importance = importance / np.maximum(norms[groups], 1e-30)

            order = np.argsort(importance[targets.units], kind="stable")
            left = order[~np.isin(order, removed)]
            removed = np.concatenate([removed, left[: size - len(removed)]])
            advance(1)
    return removed


def _peer_groups(runner: Runner) -> np.ndarray:
    """Number the groups within which importance is normalised, and return the group of each unit.

    A group is usually a row. An MLP is alone in its row, where it would always come out as 1, so all MLPs form a group.
    """
    layers = runner.layout.layers
    names = [layer.part if part_of(layer).is_whole else layer.name for layer in layers]
    _, group_of_row = np.unique(names, return_inverse=True)
    return group_of_row.repeat([len(layer.heads) for layer in layers])
