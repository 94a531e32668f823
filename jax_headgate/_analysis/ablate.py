"""What if these heads go, or only these stay?"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._ablations.strength import Strength
from .._engine import EVERYWHERE, Configs, Dense, Runner, Sparse, full_gates
from .._experiment import Experiment, running, source_of, steering_of
from .._parts import HeadNames
from .._parts.layout import warning_of_other_parts
from .._scores import Scores
from .._scores.axes import Sets
from .._scores.graph_json import read_graph
from .._scores.intervals import faithfulness_interval, mean_interval
from .._scores.intervention import reworded
from .._support.arguments import WrongType, public
from .._support.digest import short_digest
from .ablate_words import ABLATE
from .amounts import Amounts
from .results import summarise
from .sets import check_contrast
from .sets import faithfulness as faithfulness_of
from .steering import check_controls, effects_at_random, refuse_unsteered
from .strengths_words import STRENGTHS
from .targets import Targets

_MOST_IN_A_LABEL = 12


@public(scale="to try several, give `strength=` a list, with 1 minus each scale, or give `gates=` a stack")
def ablate(
    experiment: Experiment,
    heads: HeadNames | None = None,
    *,
    keep: HeadNames | None = None,
    sets: Mapping[str, HeadNames] | None = None,
    gates: ArrayLike | None = None,
    graph: str | os.PathLike[str] | None = None,
    scale: float | None = None,
    strength: Strength | None = None,
    faithfulness: bool = False,
    controls: int = 0,
    seed: int = 0,
) -> Scores:
    """Ablate `heads` together, or all heads but `keep`, or each of several `sets`, or try any `gates`.

    A name such as `"3.8@4"` is a head at one of `experiment.positions`, `"3.8@-1"` at the last token of each prompt,
    and `"3.8@S2"` at a named position. Patterns such as `"9.*"`, and the list from `Scores.top`, serve as names.

    >>> hg.ablate(experiment, "0.1,2.3").labels
    ('without 0.1 2.3',)
    >>> hg.ablate(experiment, sets={"first layer": "0.*", "two heads": "0.1,2.3"}).labels
    ('first layer', 'two heads')
    >>> hg.ablate(experiment, "0.1", strength=[0.5, 2]).labels
    ('0.1, strength 0.5', '0.1, strength 2')

    Args:
        experiment: the model, with its examples, metric and ablation.
        heads: the heads to ablate together. Give exactly one of this, `keep`, `sets`, `gates` and `graph`.
        keep: the only heads not to ablate. If the experiment restores, they are the only ones not restored.
        sets: for each label, the heads to ablate together.
        gates: one `(layers, heads)` array, or a stack of `(sets, layers, heads)`. A stack may have a further axis of
            `positions`, or two of `examples` and `positions`.
        graph: a `graph.json` from `circuit` or from EAP-IG, whose edges are kept. It implies `faithfulness`.
        scale: the gate of the ablated heads, in place of 0. Above 1 it amplifies them, and below 0 it reverses them.
        strength: how far they go from their own values towards what stands in for them, which is `1 - scale`. With
            `Add`, it is the multiple of the vector that is added. A list runs as one batch, and plots as a curve.
        faithfulness: also find `(kept - none) / (all - none)` for each set, as `Scores.faithfulness`. Fieller's
            95% intervals are in `details["faithfulness_interval"]`, with ends of `None` where there are none.
        controls: when steering, also steer along so many random directions of the same length. Their mean effects
            are in `details["random_effects"]`, as `(controls, sets)`.
        seed: the seed of those directions.

    Returns:
        `Scores` whose `effect` has one entry for each set, named by `labels`. With a list of strengths, it has one for
        each strength of the first set, then for each of the second, and so on.
    """
    if sum(option is not None for option in (heads, keep, sets, gates, graph)) != 1:
        raise ValueError("give exactly one of heads, keep, sets and gates, or else a graph")
    if graph is not None:
        keep, faithfulness = read_graph(graph, experiment.layout), True
    if gates is not None and (scale or strength is not None):
        name = "scale" if scale else "strength"
        raise ValueError(f"{name} applies to heads, keep or sets; with gates, put the factor in the gates")
    amounts = Amounts.checked(scale, strength)
    check_controls(steering_of(source_of(experiment)) is not None, controls)

    with running(experiment) as runner:
        # Faithfulness needs one more configuration, with every head off. It comes last.
        if gates is not None:
            trials = _of_gates(runner, gates, add_all_off=faithfulness)
        elif sets is not None:
            trials = _of_sets(runner, sets, amounts, add_all_off=faithfulness)
        elif keep is not None:
            trials = _of_kept(runner, keep, amounts, add_all_off=faithfulness)
        else:
            trials = _of_heads(runner, heads, amounts, add_all_off=faithfulness)
        configs, labels, settings, details = trials
        found = runner.evaluate(configs)
        effects = found.per_example[: len(labels)]
        if faithfulness:
            none = found.per_example[-1]
            check_contrast(found.baseline, none, Targets.of(runner.layout))
            details["faithfulness"] = faithfulness_of(effects, none).tolist()
            details["faithfulness_interval"] = [faithfulness_interval(one, none) for one in effects]
            details["denominator_interval"] = mean_interval(-none)
        if controls:
            settings |= {"random_directions": int(controls), "seed": seed}
            random = effects_at_random(experiment, configs, controls, seed)
            details["random_effects"] = random[:, : len(labels)].tolist()
        warnings = _warnings_of_unread_values([heads, keep, *(sets or {}).values()])
        if warning := warning_of_other_parts(gates, runner.layout):
            warnings.append(warning)
        return summarise(
            runner,
            STRENGTHS if amounts.is_list else ABLATE,
            Sets,
            found.baseline,
            effects,
            labels=labels,
            settings=settings,
            details=details,
            warnings=warnings,
        )


def _warnings_of_unread_values(given: Sequence[HeadNames | None]) -> list[str]:
    """Point out a dict of names. It cannot be refused, since `dict(scores.top())` looks just like a dict of gates."""
    if not any(isinstance(names, Mapping) for names in given):
        return []
    return [
        "the names were given as a dict, whose values are not read: if those are gates, give them as an array in "
        "`gates=`, and otherwise give a list of the names"
    ]


class _Trials(NamedTuple):
    """The configurations to run, and what the result says of them."""

    configs: Configs
    labels: list[str]
    settings: dict[str, object]
    details: dict[str, object]


_Assignment = tuple[Targets, float]
"""Some targets, and the gate that they all get."""


def _of_heads(runner: Runner, heads: HeadNames | None, amounts: Amounts, add_all_off: bool) -> _Trials:
    off = Targets.named(runner, heads)
    refuse_unsteered(runner.source, off)
    configs = _configurations(runner, [[(off, gate)] for gate in amounts.gates], add_all_off)
    settings = {"heads": off.names, "keep": None, **amounts.settings, **off.positions.settings}
    return _Trials(configs, _labels(runner, "without", off, amounts), settings, amounts.details([_listed(off)]))


def _of_kept(runner: Runner, keep: HeadNames, amounts: Amounts, add_all_off: bool) -> _Trials:
    kept, everything = Targets.named(runner, keep), Targets.of(runner.layout)
    # A head that is kept at one position is ablated everywhere, and there set to 1 again.
    is_whole = kept.at == EVERYWHERE
    off = everything[~np.isin(everything.units, kept.units[is_whole])]
    refuse_unsteered(runner.source, off)
    configs = _configurations(runner, [[(kept[~is_whole], 1), (off, gate)] for gate in amounts.gates], add_all_off)
    settings = {"heads": None, "keep": kept.names, **amounts.settings, **kept.positions.settings}
    details = amounts.details([f"all but {_listed(kept)}"])
    return _Trials(configs, _labels(runner, "only", kept, amounts), settings, details)


def _of_sets(runner: Runner, sets: Mapping[str, HeadNames], amounts: Amounts, add_all_off: bool) -> _Trials:
    if not isinstance(sets, Mapping) or not sets:
        raise ValueError('sets must be a dict with the heads for each label, such as {"movers": "9.6,9.9"}')
    for label, names in sets.items():
        # `Scores` strips the name that it is asked for, so it could never find a label with spaces around it.
        if not isinstance(label, str) or not label or label != label.strip():
            raise ValueError(f"the label of a set must be text, with no spaces around it, not {label!r}")
        if not isinstance(names, Iterable):
            raise ValueError(f"name the heads of the set {label!r} with text such as '9.10', not {names!r}")
    named = Targets.named_sets(runner, list(sets.values()))
    for off in named:
        refuse_unsteered(runner.source, off)
    configs = _configurations(runner, [[(off, gate)] for off in named for gate in amounts.gates], add_all_off)
    members = {label: off.names for label, off in zip(sets, named)}
    settings = {"sets": members, **amounts.settings, **named[0].positions.settings}
    details = amounts.details(list(sets))
    if amounts.is_list:
        return _Trials(configs, [label for name in sets for label in amounts.labels(name)], settings, details)
    details["set_descriptions"] = [label for off in named for label in _labels(runner, "without", off, amounts)]
    return _Trials(configs, list(sets), settings, details)


def _configurations(runner: Runner, trials: Sequence[Sequence[_Assignment]], add_all_off: bool) -> Sparse:
    """Make a configuration of each trial's assignments. The first targets must know all the positions that are used."""
    if add_all_off:
        trials = [*trials, [(Targets.of(runner.layout), 0)]]
    (first, *others), gates = zip(*(assignment for trial in trials for assignment in trial))
    joined = first.followed_by(others)
    values = np.repeat(gates, [len(targets) for targets in (first, *others)])
    ends = np.cumsum([sum(len(targets) for targets, _ in trial) for trial in trials])
    return joined.in_sets(np.split(np.arange(len(joined)), ends[:-1]), values)


def _labels(runner: Runner, word: str, targets: Targets, amounts: Amounts) -> list[str]:
    """Describe a set at each of its gates, as in `without 9.6 9.9` or `steering resid.3, strength 4`."""
    label, gate = f"{word} {_listed(targets)}", amounts.gates[0]
    if "steering" in runner.settings:
        label = _for_run(runner, label)
        return amounts.labels(label) if amounts.is_list or gate else [label]
    if amounts.is_list:
        # No one verb suits all strengths, since some may weaken a head and others reverse or amplify it.
        return amounts.labels(_listed(targets) if word == "without" else f"all but {_listed(targets)}")
    return [_for_run(runner, f"{label}, scale {gate:g}" if gate else label)]


def _listed(targets: Targets) -> str:
    """Name some targets. Heads are always listed, and other units only if they are few."""
    unit = targets.layout.unit
    if unit != "head" and len(targets) > _MOST_IN_A_LABEL:
        return f"{len(targets):,} {unit}s"
    return " ".join(targets.names) or "none"


def _for_run(runner: Runner, label: str) -> str:
    return reworded(label, bool(runner.settings.get("restore")), "steering" in runner.settings)


def _of_gates(runner: Runner, gates: ArrayLike, add_all_off: bool) -> _Trials:
    try:
        maps = np.asarray(gates, np.float32)
    except (TypeError, ValueError):
        raise WrongType(
            f"`gates=` must be numbers shaped {runner.layout.shape}, or a stack of such: to make them from names, use "
            "experiment.layout.gates(off=..., scale=...)"
        ) from None
    if maps.shape == runner.layout.shape:
        maps = maps[None]
    maps = full_gates(maps, runner.layout, len(runner.examples), len(runner.positions), stacked=True)
    if not len(maps) or not np.isfinite(maps).all():
        raise ValueError("gates must hold at least one set, and only finite numbers")
    stack = runner.flat.flatten(maps)
    labels = [f"set {index}" for index in range(len(stack))]
    descriptions = [_for_run(runner, _describe_gates(one, Targets.of(runner.layout))) for one in stack]
    changed = stack[stack != 1]
    gate_range = [float(changed.min()), float(changed.max())] if changed.size else [1.0, 1.0]
    digests = [_digest_of_gates(one, runner) for one in stack]
    if add_all_off:
        stack = np.concatenate([stack, np.zeros_like(stack[:1])])
    details = {"set_descriptions": descriptions, "gate_range": gate_range, "gate_digests": digests}
    return _Trials(Dense(runner.flat, stack), labels, {}, details)


def _digest_of_gates(gates: np.ndarray, runner: Runner) -> str:
    """Hash one `(units, examples, positions)` set of gates, since its description may fit others too."""
    changed = (gates != 1).any(axis=(1, 2))
    names = Targets.of(runner.layout)[changed].names
    by_example = np.moveaxis(gates[changed] + 0, 1, 0)  # Adding zero turns -0.0 into 0.0.
    if (by_example == by_example[0]).all():
        return short_digest(names, by_example[0])
    # Another run may have the examples in another order, so each one's gates go with its digest.
    return short_digest(names, sorted(map(short_digest, runner.source.example_digests()["tokens"], by_example)))


def _describe_gates(gates: np.ndarray, everything: Targets) -> str:
    """Say in a few words what one `(units, examples, positions)` set of gates does."""
    changed = (gates != 1).any(axis=(1, 2))

    def listed(chosen: np.ndarray) -> str:
        if chosen.sum() > _MOST_IN_A_LABEL:
            return f"{chosen.sum():,} {everything.layout.unit}s"
        return " ".join(everything[chosen].names)

    if not changed.any():
        return "nothing changed"
    if (gates[changed] == 0).all():
        if 0 < (~changed).sum() < changed.sum():
            return f"only {listed(~changed)}"
        return f"without {listed(changed)}"

    values = np.unique(gates[gates != 1])
    if len(values) == 1:
        description = f"{listed(changed)} with gate {values[0]:g}"
    else:
        description = f"{listed(changed)} with gates from {values[0]:.3g} to {values[-1]:.3g}"
    varies = [name for axis, name in ((2, "positions"), (1, "examples")) if np.ptp(gates, axis=axis).any()]
    if varies:
        description += f", at some {' and '.join(varies)}"
    return description
