"""The trials that `generate` writes under: the named parts and each random control, at each strength."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._ablations import Ablation, Steering
from .._ablations.strength import Strength, checked_strengths
from .._generation import check_gates, checked_names, gates_at
from .._generation.gating import GatedModel
from .._parts import HeadNames, Layout, part_of
from .._transform.stage.tokens import runs_over_encoder


class Trials(NamedTuple):
    """What one call of `generate` tries. The unchanged model comes first, then the named parts, then the controls."""

    labels: list[str]
    batches: list[tuple[Ablation, np.ndarray]]
    """Each ablation, with a `(sets, layers, units)` stack of gates. Together they have a set for each label."""
    strengths: list[float]
    """This is empty if the parts are simply ablated."""
    settings: dict[str, object]


def plan_trials(
    study: GatedModel,
    heads: HeadNames,
    *,
    strength: Strength | None,
    controls: int,
    seed: int,
    max_new_tokens: int,
    new_tokens_only: bool,
) -> Trials:
    """Check the arguments of `generate` that say what is changed, and draw the controls. This needs no weights."""
    if not isinstance(controls, int) or controls < 1:
        raise ValueError(f"`controls=` must be a whole number of at least 1, not {controls!r}")
    layout, ablation = study.model.outline.layout_of_parts(study.selection), study.ablation
    chosen = layout.indices([name.subject for name in checked_names(heads)])
    names = [layout.name(*index) for index in chosen]
    strengths = checked_strengths(1.0 if strength is None else strength)
    if len({f"{one:g}" for one in strengths}) < len(strengths):
        raise ValueError(f"`strength=` has the same number twice, to six digits: {strengths}")
    named, unchanged = gates_at(layout, names, strengths), gates_at(layout, names, [0.0])
    check_gates(study, named, max_new_tokens, new_tokens_only)

    settings = dict[str, object](heads=names)
    batches: list[tuple[Ablation, np.ndarray]]
    if isinstance(ablation, Steering):
        batches = [(ablation, np.concatenate([unchanged, named]))]
        batches += [(control, named) for control in ablation.controls(controls, seed)]
        first_label, subjects = "without steering", [" ".join(names), *["random directions"] * controls]
        settings["random_directions"] = controls
    else:
        others = _random_sets(layout, chosen, controls, np.random.default_rng(seed), new_tokens_only)
        of_controls = [gates_at(layout, other, strengths) for other in others]
        batches = [(ablation, np.concatenate([unchanged, named, *of_controls]))]
        first_label, subjects = f"with every {layout.unit}", [" ".join(each) for each in (names, *others)]
        settings["controls"] = others
    if new_tokens_only:
        settings["new_tokens_only"] = True

    if strength is None and not isinstance(ablation, Steering):
        labels = _numbered([f"without {subject}" for subject in subjects])
        return Trials([first_label, *labels], batches, [], settings)
    labels = [f"{subject}, strength {one:g}" for subject in _numbered(subjects) for one in strengths]
    return Trials([first_label, *labels], batches, strengths, settings | {"strength": strengths})


def _numbered(subjects: Sequence[str]) -> list[str]:
    """Label the named parts, which come first, and then each control."""
    return [subjects[0], *(f"control {number}: {subject}" for number, subject in enumerate(subjects[1:], 1))]


def _random_sets(
    layout: Layout, chosen: Sequence[tuple[int, int]], count: int, rng: np.random.Generator, new_tokens_only: bool
) -> list[list[str]]:
    """Draw sets of other units. Each has as many of each part as `chosen` does."""
    sets: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    for part in dict.fromkeys(part_of(layout.layers[row]) for row, _ in chosen):
        rows = [row for row, layer in enumerate(layout.layers) if part_of(layer) is part]
        if new_tokens_only:
            rows = [row for row in rows if not runs_over_encoder(layout.layers[row])]
        alike = [(row, head) for row in rows for head in layout.layers[row].heads]
        others = sorted(set(alike) - set(chosen))
        n_named = len(alike) - len(others)
        if n_named > len(others):
            raise ValueError(
                f"name from 1 to {len(alike) // 2} {part.name}s, so that as many others can be the control"
            )
        for one in sets:
            one += [others[index] for index in rng.choice(len(others), n_named, replace=False)]
    return [[layout.name(*index) for index in sorted(one)] for one in sets]
