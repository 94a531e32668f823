"""The lines of attention that a report shows for a head, for a loaded model and for a function alike.

A line is a query and then its strongest keys. Each is a token's index and its text, and a key has its weight too:

    [[13, " to"], [2, " Ann", 0.67], [0, "When", 0.21]]
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._parts import Layout, Name, Unit, units_of
from .._scores import Scores
from .._scores.axes import axes_of
from .._scores.data import PROMPTS_SHOWN, most_affected, size

ATTENTION = "attention"
"""The detail that has the lines, by an effect's name and then by an example's index."""
FIRST_POSITIONS = "attention_positions"
"""The detail that gives, by an example's index, the position of the first token of its `prompt` and any `decoder`."""

KEYS_SHOWN = 3
# Finding the lines takes a forward pass, which must stay small beside the analysis.
_MOST_EFFECTS, MOST_EXAMPLES, MOST_TOKENS = 1024, 64, 8192
# A key is shown if it has the first weight, and a second query is shown if one of its keys has the second.
_LEAST_WEIGHT, _NOTABLE_WEIGHT = 0.02, 0.3


class ShownEffect(NamedTuple):
    """One effect whose attention a report will show."""

    name: str
    head: Unit
    position: str | None
    places: list[int]
    """The examples to show, as indices along the last axis of `per_example`."""


class StrongestKeys(NamedTuple):
    """The attention of one layer on one example. Queries and keys are numbered among its real tokens."""

    queries: list[int]
    weights: np.ndarray
    keys: np.ndarray
    """This and `weights` are `(head, query, key)`, with the strongest key first."""


def head_of(layout: Layout, gate: Name) -> Unit | None:
    """Find the head that a gate belongs to. For an edge, that is the head that receives, or else the one that sends."""
    units = units_of(layout, *layout.index(gate.subject))
    return next((unit.owner for unit in reversed(units) if unit.part.belongs_to_head), None)


def shown_effects(scores: Scores) -> Iterator[ShownEffect]:
    """Yield the effects that are about one head, from the largest down."""
    axes, sizes = axes_of(scores), size(scores).ravel()
    largest = np.argsort(-sizes, kind="stable")[:_MOST_EFFECTS]
    for cell in largest[sizes[largest] >= 0].tolist():
        index = axes.index_at(cell)
        gate = axes.gate(index)
        if gate is not None and (head := head_of(scores.layout, gate)) is not None:
            yield ShownEffect(axes.name(index), head, gate.position, most_affected(scores, cell, PROMPTS_SHOWN))


def lines_of_head(
    strongest: StrongestKeys, head: int, query: int, query_tokens: list[str], key_tokens: list[str], elsewhere: bool
) -> list[object]:
    """Write the line of `query`. With `elsewhere`, add that of the query which attends most strongly to another token.

    Attention to the first token and to the query itself does not count, since most heads rest there.
    """
    weights, keys, queries = strongest.weights[head], strongest.keys[head], strongest.queries
    real = [index for index, place in enumerate(queries) if 0 <= place < len(query_tokens)]
    chosen = [index for index in real if queries[index] == query]
    if elsewhere and real:
        to_others = np.where((keys > 0) & (keys != np.array(queries)[:, None]), weights, 0).max(axis=1)
        best = max(real, key=lambda index: to_others[index])
        if best not in chosen and to_others[best] > _NOTABLE_WEIGHT:
            chosen.append(best)

    lines: list[object] = []
    for index in chosen:
        line: list[object] = [[queries[index], query_tokens[queries[index]]]]
        for key, weight in zip(keys[index].tolist(), weights[index].tolist()):
            if weight >= _LEAST_WEIGHT:
                line.append([key, key_tokens[key], round(weight, 2)])
        lines.append(line)
    return lines
