"""What if these heads go, or only these stay?"""

from typing import Any

import numpy as np

from .._engine import Dense, Experiment, evaluate, full_gates
from .._layout import HeadNames
from .._scores import Scores
from . import sets
from .results import scores


def ablate(
    experiment: Experiment,
    heads: HeadNames | None = None,
    *,
    keep: HeadNames | None = None,
    gates: Any = None,
    scale: float = 0.0,
    faithfulness: bool = False,
) -> Scores:
    """Ablate `heads` together, or all heads but `keep`, or try a stack of `gates`. `effect` is `(sets,)`.

    Args:
        gates: `(sets, layers, heads)`, then optionally `positions`, or `examples` and `positions`.
        scale: the gate of the named heads, in place of 0.
        faithfulness: also find `(kept - none) / (all - none)` for each set, as `Scores.faithfulness`.
    """
    if sum(option is not None for option in (heads, keep, gates)) != 1:
        raise ValueError("give exactly one of heads, keep and gates")
    layout, settings = experiment.layout, dict[str, Any]()
    if gates is None:
        names = [layout.name(*head) for head in layout.indices(keep if heads is None else heads)]  # type: ignore[arg-type]
        off, kept = (None, names) if heads is None else (names, None)
        gates = layout.gates(off=off, keep=kept, scale=scale)[None]
        settings = {"heads": off, "keep": kept, "scale": scale}
        labels = [
            f"{'only' if heads is None else 'without'} {' '.join(names) or 'none'}" + f", scale {scale:g}" * bool(scale)
        ]
    elif scale:
        raise ValueError("scale applies to heads or keep; with gates, put the factor in the gates")
    else:
        labels = [f"set {index}" for index in range(len(gates))]
    gates = full_gates(np.asarray(gates, np.float32), experiment._source, stacked=True)
    if not len(gates) or not np.isfinite(gates).all():
        raise ValueError("gates must hold at least one set, and only finite numbers")

    found = evaluate(experiment, Dense(np.concatenate([gates, 0 * gates[:1]]) if faithfulness else gates))
    effects, details = found.per_example[: len(gates)], {}
    if faithfulness:
        sets.check_contrast(found.baseline, found.per_example[-1])
        details["faithfulness"] = sets.faithfulness(effects, found.per_example[-1]).tolist()
    return scores(
        experiment,
        "ablate",
        ("set",),
        found.baseline,
        effects,
        labels=tuple(labels),
        settings=settings,
        details=details,
    )
