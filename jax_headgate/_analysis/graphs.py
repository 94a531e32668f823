"""What the analyses share whose result, if it is about edges, is a graph."""

import math

import numpy as np

from .._metrics import metric_of
from .._parts import Layout
from .._parts.edges import EdgeLayout
from .._scores import Analysis, ScoreData
from .._scores.analysis import FileWriter
from .._scores.axes import axes_of
from .._scores.graph import EdgeGraph
from .._scores.graph_json import GRAPH_FILE, IMPORTANCES_FILE, graph_json
from .._scores.intervention import intervention_of

_MOST_EDGES_DRAWN = 30


class SingleEffectsAnalysis(Analysis):
    """Each effect is that of one gate alone. On edges, such a result is also written and drawn as a graph."""

    def graph(self, scores: ScoreData) -> EdgeGraph | None:
        has_size = scores.exact & np.isfinite(scores.effect) & (scores.effect != 0)
        if not _is_graph(scores) or not has_size.any():
            return None
        effects = {scores.labels[index]: float(scores.effect[index]) for index in np.flatnonzero(scores.exact)}
        return EdgeGraph(scores.layout, effects, _MOST_EDGES_DRAWN, is_circuit=False)

    def extra_files(self, layout: Layout) -> dict[str, FileWriter]:
        return {GRAPH_FILE: _graph_file, IMPORTANCES_FILE: _importances_file} if isinstance(layout, EdgeLayout) else {}


def _is_graph(scores: ScoreData) -> bool:
    # An edge at one token has no place in a graph.
    return isinstance(scores.layout, EdgeLayout) and not axes_of(scores).has_positions


def _graph_file(scores: ScoreData) -> bytes | None:
    if not _is_graph(scores):
        return None
    return graph_json(scores.layout, dict(zip(scores.labels, scores.effect.tolist())))


def _importances_file(scores: ScoreData) -> bytes | None:
    if not _is_graph(scores):
        return None
    importances = _sign_of_help(scores) * scores.effect
    # The evaluator would sort NaN before every number. It gives 0 to an edge that the file leaves out.
    finite = {name: score for name, score in zip(scores.labels, importances.tolist()) if math.isfinite(score)}
    return graph_json(scores.layout, finite)


def _sign_of_help(scores: ScoreData) -> int:
    """Return the sign of the effect of an edge that helps. More of a user's own metric is taken to be better."""
    metric = metric_of(scores.settings)
    higher_is_better = metric is None or metric.higher_is_better is not False
    sign_of_gain = 1 if higher_is_better else -1
    # A divergence from the baseline can only get worse, and it does so for any edge that matters, restored or ablated.
    can_gain = metric is None or not metric.is_flat_at_baseline
    return sign_of_gain if intervention_of(scores).restores and can_gain else -sign_of_gain
