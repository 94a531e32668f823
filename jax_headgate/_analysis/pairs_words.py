"""What a report says of the interactions between pairs."""

from dataclasses import replace

import numpy as np

from .._scores import Analysis, Column, ScoreData, Section, register
from .._scores.axes import Grid, Pairs, axes_of
from .._scores.data import clip, margin
from .._scores.intervention import intervention_of
from .._scores.reading import metric_name, with_unit
from .._scores.sentences import input_noun, significant
from .._scores.significance import FALSE_DISCOVERY_RATE

_NEGLIGIBLE_SHARE = 0.01

_SINGLES = """
<table id="singles" class="plain">
<thead><tr><th>{{ unit | capitalize }}</th><th>Effect</th><th>95% interval</th></tr></thead>
{% for name, effect, half_width in rows %}
<tr><td>{{ name | unbroken }}</td><td class="whole">{{ effect | signed(4) }}</td>
<td class="whole">
{%- if half_width is none %}none
{%- else %}{{ (effect - half_width) | signed(3) }} to {{ (effect + half_width) | signed(3) }}{% endif %}</td></tr>
{% endfor %}
</table>
"""


class Interactions(Analysis):
    """The page keeps the single effects apart from the interactions, so that neither is taken for the other."""

    name = "pairs"
    title = "Interactions between {unit}s"
    ablated = "In each trial, one {unit} or a pair of {unit}s"
    meaning = (
        "An effect is the metric after that change, minus the baseline. A pair's interaction is the effect of both "
        "together, minus the effect of each alone. So it is 0 if their effects simply add up."
    )
    absent = "no pair"
    value_heading = "Interaction"
    format_version = 1

    def scale_label(self, scores: ScoreData) -> str:
        return f"interaction in {metric_name(scores)} (both {intervention_of(scores).verb.past} - each alone)"

    def direction(self, scores: ScoreData) -> list[str]:
        sign = intervention_of(scores).helpful_sign(self.metric(scores))
        if sign is None:
            single = "A negative effect means that the change lowered the metric."
        else:
            single = f"A {sign.word} effect of one {scores.layout.unit} means that it helps the model."
        # The sign of an interaction alone says no more than this: it may add to the single effects, or undo them.
        interaction = (
            "A negative interaction (red) means that the metric is lower, with both {ablated}, than their single "
            "effects predict. An interaction with the sign of the single effects adds to them, and one with the other "
            "sign takes from them."
        )
        return [single, with_unit(interaction, scores)]

    def conclusion(self, scores: ScoreData) -> str:
        """Say what the largest interaction means, which depends on the single effects of its pair."""
        if not _is_matrix(scores):
            return super().conclusion(scores)
        effect, q_values = scores.effect, self.q_values(scores)
        pairs = [(i, j) for i, j in axes_of(scores).entries() if i != j]
        interacting = [pair for pair in pairs if np.isfinite(effect[pair]) and effect[pair]]
        if not interacting:
            return "No interaction is both finite and other than zero."

        i, j = max(interacting, key=lambda pair: abs(effect[pair]))
        first, second = effect[i, i], effect[j, j]
        both = first + second + effect[i, j]
        sentences = [
            f"In the pair with the largest interaction, {intervention_of(scores).verb.gerund} "
            f"{clip(scores.labels[i], 60)} changes the metric by {first:+.3g}, {clip(scores.labels[j], 60)} by "
            f"{second:+.3g}, and both by {both:+.3g}, which leaves an interaction of {effect[i, j]:+.3g}."
        ]
        # Effects that add up exactly leave rounding error for an interaction, which may be alike on all examples.
        if abs(effect[i, j]) <= _NEGLIGIBLE_SHARE * (abs(first) + abs(second)):
            return " ".join([*sentences, "So their effects simply add up."])
        sentences.append(_relation(first, second, both))
        if q_values[i, j] > FALSE_DISCOVERY_RATE:
            sentences.append("That interaction is not significant, and so may be chance.")
        if len(pairs) > 1 and np.isfinite(q_values).any():
            count = sum(q_values[pair] <= FALSE_DISCOVERY_RATE for pair in pairs)
            sentences.append(f"Of {len(pairs):,} interactions, {significant(count)}.")
        return " ".join(sentences)

    def sections(self, scores: ScoreData) -> list[Section]:
        if not _is_matrix(scores):
            return []
        half_widths = [float(width) if np.isfinite(width) else None for width in margin(scores).diagonal()]
        rows = list(zip(scores.labels, scores.effect.diagonal().tolist(), half_widths))
        unit = scores.layout.unit
        return [Section(f"Each {unit} alone", _SINGLES, {"unit": unit, "rows": rows}, follows_table=True)]

    def examples_heading(self, scores: ScoreData) -> str:
        return f"The {input_noun(scores)}s with the largest interaction"

    def name_heading(self, scores: ScoreData) -> str:
        return "Pair"

    def is_in_table(self, scores: ScoreData) -> np.ndarray:
        if not _is_matrix(scores):
            return super().is_in_table(scores)
        return np.triu(np.ones(scores.effect.shape, bool), 1)

    def has_shares(self, scores: ScoreData) -> bool:
        return False

    def page_columns(self, scores: ScoreData) -> list[Column]:
        if not _is_matrix(scores):
            return []
        first, second = np.meshgrid(scores.effect.diagonal(), scores.effect.diagonal(), indexing="ij")
        effects = {"First alone": first, "Second alone": second, "Both": first + second + scores.effect}
        return [Column.of_effects(heading, values) for heading, values in effects.items()]

    def page_grids(self, scores: ScoreData) -> list[Grid]:
        return [replace(grid, column_axis=grid.row_axis) for grid in super().page_grids(scores)]


def _is_matrix(scores: ScoreData) -> bool:
    """A result that a user built may have this analysis's name, and other axes."""
    return isinstance(axes_of(scores), Pairs)


def _relation(first: float, second: float, both: float) -> str:
    """Say how the effect of changing both parts stands to their single effects."""
    is_reversed = both * (first + second) < 0
    if abs(both) > abs(first) + abs(second):
        if is_reversed:
            return "So together they move the metric the other way, and further."
        return "So the two matter more together than apart."
    if abs(both) < max(abs(first), abs(second)):
        return "So the two cancel, at least in part: together they do less than one does alone."
    if is_reversed:
        return "So together they move the metric the other way."
    if first * second < 0:
        return "So their single effects are opposite, but the smaller does not offset the larger."
    return "So the two overlap: together they do less than their single effects add up to."


PAIRS = register(Interactions())
