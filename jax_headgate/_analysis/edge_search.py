"""Find a circuit of edges. `learned_order.py` puts them in order in each fold, and `folds.py` chooses the size."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from .._parts.edges import EdgeLayout
from .circuit_search import Fitting, NestedCircuits
from .folds import ATTRIBUTION_STEPS, cross_validate, deal_folds, fold_label
from .learned_order import LearningPlan, learn_order, turns_by
from .slopes import edge_slopes

# The MIB benchmark (Mueller et al. 2025) reads faithfulness at these shares of all edges.
_MIB_SHARES = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])


@dataclass(frozen=True)
class EdgeSearch:
    """The `CircuitSearch` for edges."""

    layout: EdgeLayout
    steps: int = 100

    @property
    def settings(self) -> Mapping[str, object]:
        return {}

    def find(self, fitting: Fitting, tolerance: float, rng: np.random.Generator) -> NestedCircuits:
        runner, targets = fitting.runner, fitting.targets
        folds, estimates, orders = deal_folds(fitting), np.zeros(self.layout.size), []
        for number, examples in enumerate(folds, 1):
            of_fold = -edge_slopes(runner, self.layout, ATTRIBUTION_STEPS, examples)
            estimates += of_fold * len(examples) / len(fitting.examples)
            fold, label = fitting.on(examples), fold_label(number, folds)
            orders.append(order_edges(fold, self.layout, of_fold[targets.units], self.steps, rng, label))

        curve_sizes = (_MIB_SHARES * len(targets)).astype(int).tolist()
        kept = partial(self._kept, targets.units)
        chosen = cross_validate(fitting, folds, orders, kept, tolerance, smallest=max(1, curve_sizes[0]))
        kept_at = partial(kept, chosen.turn)
        effects = runner.evaluate(targets[kept_at(chosen.size)].singly(), fitting.examples, "kept edges").per_example
        details = {
            **chosen.details,
            "edge_effects": effects.mean(-1, dtype=np.float64).tolist(),
            "edge_estimates": [float(f"{estimate:.4g}") for estimate in estimates],
            "edge_turns": self._turns_of_all(targets.units, chosen.turn).tolist(),
        }
        return NestedCircuits(kept_at, chosen.size, chosen.fit_faithfulness, curve_sizes, details, chosen.warnings)

    def judge_curve(self, faithfulness: np.ndarray) -> Mapping[str, object]:
        """Return MIB's two scores: the area between the curve and 1, and the area under the curve."""
        return {
            "cmd": float(np.trapezoid(np.abs(1 - faithfulness), _MIB_SHARES)),
            "cpr": float(np.trapezoid(faithfulness, _MIB_SHARES)),
        }

    def _kept(self, units: np.ndarray, turn: np.ndarray, size: int) -> np.ndarray:
        """Mark those of the first `size` targets that lie on a path to the output."""
        # An edge that is no target stays on, so a path may lead through it.
        is_on = np.ones(self.layout.size, bool)
        is_on[units] = turn < size
        return self.layout.connected(is_on)[units]

    def _turns_of_all(self, units: np.ndarray, turn: np.ndarray) -> np.ndarray:
        """Give a turn to each of the layout's edges. Those that are no targets are always on, so they come first."""
        scores = np.ones(self.layout.size)
        scores[units] = -turn
        return turns_by(scores)


def order_edges(
    fitting: Fitting, layout: EdgeLayout, estimates: np.ndarray, steps: int, rng: np.random.Generator, label: str
) -> np.ndarray:
    """Learn each edge's turn. The edges of one sender form a group, and so do those of one receiver."""
    units = fitting.targets.units
    ends = layout.ends[0][units], layout.receiver_numbers[units]
    plan = LearningPlan(surveyed=(0.01, 0.5), learned=(0.004, 0.3), groupings=ends)
    return learn_order(fitting, plan, estimates, steps, rng, label)
