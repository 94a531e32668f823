"""What is the smallest set of heads, neurons or edges that does the task?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._experiment import Experiment, running
from .._parts import HeadNames
from .._parts.edges import EdgeLayout
from .._scores import Scores
from .._scores.axes import Sets
from .._scores.intervals import faithfulness_interval
from .._support.arguments import public
from . import sets
from .circuit_search import NEAR, CircuitSearch, Fitting
from .circuit_words import CIRCUIT
from .edge_search import EdgeSearch
from .head_order import HeadSearch
from .holdout import split
from .results import summarise
from .targets import Targets, listed_names, only_setting
from .wide_search import WideSearch

_RANDOM_DRAWS = 3


@public()
def circuit(
    experiment: Experiment,
    *,
    holdout: float | Sequence[int] = 0.25,
    sparsity: float | None = None,
    tolerance: float = 0.05,
    steps: int | None = None,
    seed: int = 0,
    only: HeadNames | None = None,
) -> Scores:
    """Learn a small set of heads, other parts or edges that, with all others ablated, behaves as the whole model does.

    Learned gates put them in order. Exact runs then add the next ones until the set's faithfulness is within
    `tolerance` of 1. For edges, neurons and features, its cross-validated faithfulness must be near 1 too.

    >>> scores = hg.circuit(experiment, holdout=[3], steps=5)
    >>> set(scores.heads) <= set(experiment.layout.names), scores.per_example.shape[1:]  # one held-out example
    (True, (1,))

    Args:
        experiment: the model, with its examples, metric and ablation.
        holdout: the fraction of examples to test on, or their indices.
        sparsity: the price of keeping a head, where losing the whole task costs 1: by default, 0.03. Edges,
            neurons and features have none.
        tolerance: how near to 1 the faithfulness must be, on the examples that are fitted. Any
            cross-validated faithfulness must be within three times this, with a standard error to spare.
        steps: the number of steps of learning. By default it is 200, or with cross-validation, 100 in each fold.
        seed: it draws the held-out examples, the noise of learning, and the random sets to compare with.
        only: the names or patterns of those to choose from. All others stay on, and are not counted in the circuit.
            Faithfulness is then 0 with all of these ablated.

    Returns:
        `Scores` whose `heads` are the set. Its `faithfulness`, and its `effect` at several sizes, are exact results on
        examples that played no part in the choice. `details` also has `faithfulness_interval` and
        `random_faithfulness`. For edges, it has `cross_validated_faithfulness`, `folds`, `cmd`, `cpr` and the kept
        ones' `edge_effects` too. For neurons and features it has the first two, and `heads` is in the learned order.
    """
    only = listed_names(only)
    targets = Targets.of(experiment.layout, only)
    search = _search_for(targets, sparsity, steps)
    if search.steps < 1 or not 0 < tolerance < 1:
        raise ValueError(f"steps must be positive, and tolerance between 0 and 1; not {search.steps}, {tolerance}")
    settings = {**search.settings, "tolerance": tolerance, "steps": search.steps, "seed": seed, **only_setting(only)}
    fit, held, split_warnings = split(experiment, holdout, seed)
    rng = np.random.default_rng(seed)

    with running(experiment) as runner:
        all_off = sets.without(runner, targets, np.ones((1, len(targets)), bool), label="")
        baseline, none = all_off.baseline, all_off.per_example[0]
        for examples in (fit, held):
            sets.check_contrast(baseline[examples], none[examples], targets)
        found = search.find(Fitting(runner, targets, fit, baseline, none), tolerance, rng)

        # The circuit of each size is tested on the held-out examples, and so are a few random sets as large as each.
        sizes = sorted({0, found.size, *found.curve_sizes})
        kept = np.array([found.kept_at(size) for size in sizes])
        counts = kept.sum(axis=1)
        drawn = [rng.permutation(len(targets)) < counts[:, None] for _ in range(_RANDOM_DRAWS)]
        tested = sets.without(runner, targets, ~np.concatenate([kept, *drawn]), held, "checking").per_example
        tested = tested.reshape(1 + _RANDOM_DRAWS, len(sizes), -1)
        learned, *random = sets.faithfulness(tested, none[held]).tolist()
        chosen = sizes.index(found.size)

        details = {
            "heads": targets[kept[chosen]].names,
            "faithfulness": learned[chosen],
            "faithfulness_interval": faithfulness_interval(tested[0, chosen], none[held]),
            "random_faithfulness": float(np.mean(random, axis=0)[chosen]),
            "fit_faithfulness": found.fit_faithfulness,
            "held_out": held,
            "n_fitted": len(fit),
            "curve": {"sizes": counts.tolist(), "faithfulness": learned, "random": random},
            **search.judge_curve(np.array([learned[sizes.index(size)] for size in found.curve_sizes])),
            **found.details,
        }
        return summarise(
            runner,
            CIRCUIT,
            Sets,
            baseline[held],
            tested[0],
            examples=held,
            labels=[_label(count, size, runner.layout.unit) for count, size in zip(counts.tolist(), sizes)],
            settings=settings,
            details=details,
            warnings=[*split_warnings, *found.warnings, *_warnings(learned[chosen], found.fit_faithfulness, tolerance)],
        )


def _search_for(targets: Targets, sparsity: float | None, steps: int | None) -> CircuitSearch:
    """Choose the search that suits the targets. An option that is `None` keeps that search's default."""
    layout = targets.layout
    search: EdgeSearch | HeadSearch | WideSearch
    if isinstance(layout, EdgeLayout):
        if sparsity is not None:
            raise ValueError(
                "edges are ordered for every size at once, so they take no sparsity: change tolerance instead"
            )
        search = EdgeSearch(layout)
    elif targets.are_in_wide_rows and sparsity is None:
        search = WideSearch()
    elif targets.are_in_wide_rows and not layout.fits_map:
        raise ValueError(
            "neurons and features are ordered for all sizes at once, so they take no sparsity: change tolerance instead"
        )
    else:
        search = HeadSearch() if sparsity is None else HeadSearch(sparsity=sparsity)
    return search if steps is None else replace(search, steps=steps)


def _label(count: int, size: int, unit: str) -> str:
    """Name one point of the curve. Its `count` is less than its `size` if some edges lay on no path to the output."""
    label = f"1 {unit}" if count == 1 else f"{count} {unit}s"
    if count < size:
        label += f" of the first {size}"
    return label


def _warnings(held_out: float, fitted: float, tolerance: float) -> list[str]:
    """Warn if the circuit's faithfulness on the held-out examples is not near 1."""
    if abs(held_out - 1) > NEAR * tolerance:
        return [
            f"faithfulness is {held_out:.2f} on the held-out examples, against {fitted:.2f} on those "
            "fitted: the set may not generalise, so use more examples"
        ]
    return []
