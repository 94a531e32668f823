"""What if these heads go, or only these stay?"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .._engine import Dense, full_gates
from .._experiment import Experiment, running
from .._layout import HeadNames, Layout, split_names
from .._scores import Analysis, Scores, register
from .._scores.axes import Sets
from . import sets
from .results import summarise

_ABLATE = register(Analysis("ablate", "Effect of sets of heads", effects_in_run_json=True))


def ablate(
    experiment: Experiment,
    heads: HeadNames | None = None,
    *,
    keep: HeadNames | None = None,
    gates: ArrayLike | None = None,
    scale: float = 0.0,
    faithfulness: bool = False,
) -> Scores:
    """Ablate `heads` together, or all heads but `keep`, or try a stack of `gates`. `effect` is `(sets,)`.

    A name such as `"3.8@4"` is a head at one of `experiment.positions`. The list from `Scores.top` serves as names.

    >>> hg.ablate(experiment, "0.1,2.3").labels
    ('without 0.1 2.3',)

    Args:
        gates: `(sets, layers, heads)`, then optionally `positions`, or `examples` and `positions`.
        scale: the gate of the named heads, in place of 0.
        faithfulness: also find `(kept - none) / (all - none)` for each set, as `Scores.faithfulness`.
    """
    if sum(option is not None for option in (heads, keep, gates)) != 1:
        raise ValueError("give exactly one of heads, keep and gates")
    layout = experiment.layout
    settings: dict[str, object] = {}
    if gates is None:
        names, chosen = _select(layout, experiment.positions, heads if keep is None else keep)
        off, kept = (names, None) if keep is None else (None, names)
        gates = np.where(chosen if keep is None else ~chosen & layout.present[..., None], scale, 1)[None]
        settings = {"heads": off, "keep": kept, "scale": scale}
    elif scale:
        raise ValueError("scale applies to heads or keep; with gates, put the factor in the gates")
    n_examples, n_positions = len(experiment.examples), len(experiment.positions)
    stack = full_gates(np.asarray(gates, np.float32), layout, n_examples, n_positions, stacked=True)
    if not len(stack) or not np.isfinite(stack).all():
        raise ValueError("gates must hold at least one set, and only finite numbers")
    labels = [_label(off, kept, scale)] if settings else [f"set {index}" for index in range(len(stack))]

    with running(experiment) as runner:
        # Faithfulness needs one more run, with every head off.
        found = runner.evaluate(Dense(np.concatenate([stack, 0 * stack[:1]]) if faithfulness else stack))
        effects, details = found.per_example[: len(stack)], {}
        if faithfulness:
            sets.check_contrast(found.baseline, found.per_example[-1])
            details["faithfulness"] = sets.faithfulness(effects, found.per_example[-1]).tolist()
        return summarise(
            runner, _ABLATE, Sets, found.baseline, effects, labels=labels, settings=settings, details=details
        )


def _select(layout: Layout, positions: Sequence[int], names: HeadNames | None) -> tuple[list[str], np.ndarray]:
    """The names as the layout spells them, each once; and what they name, as `(layers, heads, positions or 1)`."""
    parts = [name.partition("@") for name in split_names(names if names is not None else ())]
    labels = [str(position) for position in positions]
    chosen = np.zeros((*layout.shape, len(labels) if any(at for _, at, _ in parts) else 1), bool)
    spelled = []
    for name, at, position in parts:
        head = layout.index(name)
        if at and position not in labels:
            raise ValueError(f"unknown position in '{name}@{position}': they run from {labels[0]} to {labels[-1]}")
        chosen[head][labels.index(position) if at else slice(None)] = True
        spelled.append(layout.name(*head) + at + position)
    return list(dict.fromkeys(spelled)), chosen


def _label(off: list[str] | None, kept: list[str] | None, scale: float) -> str:
    word, names = ("without", off) if kept is None else ("only", kept)
    label = f"{word} {' '.join(names or ['none'])}"
    return f"{label}, scale {scale:g}" if scale else label
