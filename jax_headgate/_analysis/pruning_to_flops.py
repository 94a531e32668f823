"""Which heads and neurons can go, if a share of the arithmetic may stay? This follows Kwon et al. 2022.

`pruning_search.py` chooses the units, and `_networks/rescaling.py` rescales those that stay. The choice and the scales
together are one setting of the gates, so the engine measures exactly the model that `prune` then saves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from .._ablations.zero import ZERO
from .._engine import Devices, FlatLayout, Runner
from .._experiment import Experiment, opened, running, source_of
from .._media import MediaSource
from .._media.padded import array_batches
from .._metrics.similarity import Similarity
from .._networks.arithmetic import count_flops
from .._networks.padded import Padded
from .._networks.removal import REMOVABLE
from .._networks.rescaling import FitBatch, fit_gates
from .._packing.padded import padded_batches, read_by_model
from .._packing.source import PromptSource
from .._scores import Scores
from .._scores.axes import Sets
from .._scores.intervals import mean_interval
from . import sets
from .holdout import split
from .pruning_search import Savings, choose
from .pruning_words import PRUNING_TO_FLOPS
from .results import summarise
from .slopes import is_flat
from .targets import Targets, only_setting

_LABELS = ("removed, and the rest rescaled", "removed, with no rescaling", "random ones removed, with no rescaling")


def within_flops(
    experiment: Experiment, flops: float, holdout: float | Sequence[int], seed: int, only: list[str] | None
) -> Scores:
    """Choose and rescale heads and neurons to keep the share `flops` of the arithmetic, for `least_important`."""
    source, devices = _checked(experiment, flops)
    layout = source.layout
    targets, every = Targets.of(layout, only), Targets.of(layout)
    fit, held, warnings = split(experiment, holdout, seed)

    total, savings = _count(source, fit)
    needed = (1 - flops) * total
    most = savings.of(np.isin(every.units, targets.units))
    if most < needed:
        remedy = 'let more go, with `parts="head,neuron"`' if only is None else "name more in `only=`"
        if only is None and source.study.selection.parts == REMOVABLE:
            remedy = "prune another model"
        raise ValueError(
            f"removing all that may go leaves {1 - most / total:.1%} of the layers' arithmetic: raise `flops=` above "
            f"that, or {remedy}"
        )

    with running(experiment) as runner:
        is_removed = choose(_slopes(runner, targets, fit), targets.units, savings, needed)
        gates = _rescaled(runner, source, devices, fit, is_removed)

        found = runner.evaluate(every.in_sets([every.units], gates), held, "checking")
        off = np.stack([is_removed, _shuffled(is_removed, targets, seed)])
        effects = np.concatenate([found.per_example, sets.without(runner, every, off, held, "checking").per_example])
        with_scales, without_scales = np.abs(effects[:2])
        least_harm, _ = mean_interval(with_scales - without_scales)
        if least_harm is not None and least_harm > 0:
            warnings.append(
                "on the held-out examples, rescaling takes the metric clearly further from the whole model's than "
                "removal alone does: fit on more examples"
            )

        is_scaled = ~is_removed & (gates != 1)
        return summarise(
            runner,
            PRUNING_TO_FLOPS,
            Sets,
            found.baseline,
            effects,
            examples=held,
            labels=_LABELS,
            settings={"flops": flops, "seed": seed, **only_setting(only)},
            details={
                "heads": every[is_removed].names,
                "scales": dict(zip(every[is_scaled].names, gates[is_scaled].tolist())),
                "flops": 1 - savings.of(is_removed) / total,
                "kept": [int((~is_removed[every.flat.row(row)]).sum()) for row in range(len(layout))],
                "held_out": held,
                "n_fitted": len(fit),
            },
            warnings=warnings,
        )


def _checked(experiment: Experiment, flops: float) -> tuple[PromptSource | MediaSource, Devices]:
    if not 0 < flops < 1:
        raise ValueError(f"`flops=` is the share of the arithmetic to keep, so it must be between 0 and 1, not {flops}")
    source = source_of(experiment)
    if not isinstance(source, PromptSource | MediaSource):
        raise ValueError(
            "`flops=` needs the layers of a model from load_model, since a JAX function does not show what a head "
            "or a neuron costs: give a fraction, as in chosen = least_important(experiment, 0.4), and apply "
            "experiment.layout.gates(off=chosen.heads)"
        )
    if isinstance(source, MediaSource) and source.network.encoder is not None:
        raise ValueError(
            f"`flops=` is not implemented for {source.network.family}: give a fraction of the heads instead"
        )
    _, devices = opened(experiment)
    study = source.study
    if study.selection.edges or study.selection.hosts or not set(study.selection.parts) <= set(REMOVABLE):
        raise ValueError(
            'only heads and neurons can be removed: with `flops=`, use `parts="head,neuron"` or one of them'
        )
    if study.ablation.name != ZERO.name:
        raise ValueError('a removed head or neuron gives zero: with `flops=`, use `ablation="zero"`')
    if isinstance(source, MediaSource) and not source.network.labels and isinstance(study.metric, Similarity):
        raise ValueError(
            "`flops=` chooses by the gradient at the baseline, where similarity has none: give a fraction instead"
        )
    return source, devices


def _count(source: PromptSource | MediaSource, examples: list[int]) -> tuple[float, Savings]:
    """Count the operations of the whole model's layers on some examples, and what removing units would save."""
    if isinstance(source, MediaSource):
        lengths = [[len(source.positions), 0]] * len(examples)
    else:
        inputs = [read_by_model(source.study, example) for example in examples]
        lengths = [[len(side.tokens) if side else 0 for side in sides] for sides in inputs]
    prompts, decoded = np.array(lengths).T
    total, costs = count_flops(source.network, prompts, decoded)
    return total, Savings(FlatLayout(source.layout), [costs[layer.name] for layer in source.layout.layers])


def _slopes(runner: Runner, targets: Targets, examples: list[int]) -> np.ndarray:
    """Return the gradient of each example's metric at the baseline, as `(units, examples)`."""
    if is_flat(runner, targets, examples):
        raise ValueError(
            'this metric has no gradient at the baseline, by which `flops=` chooses what goes: use `metric="logprob"`, '
            'or for texts with no answers, `metric="loss"`'
        )
    gradients = runner.gradients(examples, by_example=True)
    _, [slopes] = gradients(targets.flat_gates(1), label="scoring")
    gradients.check(slopes)
    return slopes


def _rescaled(
    runner: Runner, source: PromptSource | MediaSource, devices: Devices, examples: list[int], is_removed: np.ndarray
) -> np.ndarray:
    """Return a gate for every unit: 0 if it is removed, and else the scale that is fitted on `examples`."""
    layers, flat = source.layout.layers, FlatLayout(source.layout)
    padded: Iterable[tuple[list[int], Padded, Padded | None]]
    if isinstance(source, MediaSource):
        padded = ((rows, batch, None) for rows, batch in array_batches(source, examples, devices.memory))
    else:
        fitted = replace(source.study, samples=tuple(source.study.samples[example] for example in examples))
        padded = padded_batches(source.sizes, fitted, devices)
    batches = [
        FitBatch(prompt, decoder, is_example=np.arange(len(prompt.tokens)) < len(rows))
        for rows, prompt, decoder in padded
    ]
    masks = {layer.name: ~is_removed[flat.row(row)] for row, layer in enumerate(layers)}
    network = devices.workers[0].place(source.network)
    with runner.progress("rescaling", len(network.blocks)) as advance:
        gates = fit_gates(network, batches, masks, advance)
    return np.concatenate([gates[layer.name] for layer in layers])


def _shuffled(is_removed: np.ndarray, targets: Targets, seed: int) -> np.ndarray:
    """Draw at random as many of the targets in each row as are removed from it."""
    rng, drawn, rows = np.random.default_rng(seed), is_removed.copy(), targets.rows
    for row in np.unique(rows):
        units = targets.units[rows == row]
        drawn[units] = rng.permutation(is_removed[units])
    return drawn
