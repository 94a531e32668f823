"""A result as a table, with a row for each effect."""

from .analyses import analysis_of
from .axes import axes_of
from .columns import Columns
from .data import ScoreData
from .significance import p_values, q_values


def columns(scores: ScoreData) -> Columns:
    axes = axes_of(scores)
    entries = axes.entries()
    table = axes.columns(entries)
    table["effect"] = [float(scores.effect[index]) for index in entries]
    table["stderr"] = [float(scores.stderr[index]) for index in entries]
    if analysis_of(scores).may_estimate or not all(scores.exact[index] for index in entries):
        table["exact"] = ["exact" if scores.exact[index] else "estimated" for index in entries]
    if (faithfulness := axes.faithfulness()) is not None:
        table["faithfulness"] = [float(faithfulness[index]) for index in entries]
    return table


def tests(scores: ScoreData) -> Columns:
    entries = axes_of(scores).entries()
    found = {"p_value": p_values(scores), "q_value": q_values(scores)}
    return {name: [float(values[index]) for index in entries] for name, values in found.items()}
