"""What a report says of a comparison, and how its scatter plot is drawn."""

import re
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._scores import (
    Analysis,
    Column,
    EarlierRun,
    Finding,
    Panel,
    ScoreData,
    Section,
    analysis_of,
    reading,
    register,
    sentences,
)
from .._scores.axes import Index, Pairs, axes_of
from .._scores.data import clip, signed, size, studied
from .._scores.drawing import BLUE, LITERAL, MARK, RED, drawable
from .._scores.reading import number_found
from .._scores.significance import FALSE_DISCOVERY_RATE
from .paths_words import describe_receivers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COMMANDS = "commands"
"""The detail in which `headgate compare` records the commands of the two runs."""

_PLACES = "first", "second"
_MOST_NAMED, _MOST_LABELLED = 3, 6
# A long table leaves out its smallest effects, so a page opens only on one of this many first rows.
_MOST_ROWS_TO_OPEN_ON = 100
# These say how a run was carried out, and change none of its numbers.
_INCIDENTAL_SETTINGS = "request", "devices"
_SETTINGS = """
{% if rows %}
<table id="differences" class="plain">
<thead><tr><th>Setting</th><th>First run</th><th>Second run</th></tr></thead>
{% for name, first, second in rows %}
<tr><th>{{ name }}</th><td>{{ first | clip(300) }}</td><td>{{ second | clip(300) }}</td></tr>
{% endfor %}
</table>
{% else %}
<p>No recorded setting differs.</p>
{% endif %}
"""
# Tens of thousands of edges, each as a shape of its own, would make a drawing too large to open.
_MOST_VECTOR_POINTS = 2000


class Comparison(Analysis):
    name = "compare"
    title = "Comparison of two runs"
    meaning = "Each value is an effect in the second run, minus the same effect in the first."
    quantity = "difference in effect (second - first)"
    value_heading = "Difference"
    format_version = 2
    picture_name = "scatter.png"
    bulky_details = ("first_effects", "second_effects")
    needed_details = ("runs", "quantity", "first_effects", "second_effects")

    def subtitle(self, scores: ScoreData) -> str:
        return " against ".join(scores.details["runs"])

    def opening(self, scores: ScoreData) -> list[str]:
        details = scores.details
        pairing = "Their examples differ or could not be matched, so only their means are compared."
        if details.get("paired"):
            pairing = "They have the same examples, so each is compared with itself."
        # Earlier releases recorded only the subtitle of each run.
        methods = details.get("methods") or [f"{subtitle}." for subtitle in details.get("subtitles", details["runs"])]
        first, second = (
            method + _receivers(method, scores.settings.get(place, {})) for method, place in zip(methods, _PLACES)
        )
        measure = f"Both measure the {details['quantity']}."
        if isinstance(axes_of(scores), Pairs):
            measure += f" A row that names one {scores.layout.unit} has its single effect instead."
        return [
            " ".join(["This compares two runs.", _what_differs(scores), *details.get("shared_task", ())]),
            f"The first: {first}",
            f"The second: {second}",
            f"{measure} {pairing}",
            f"{self.meaning} In the scatter plot, a point on the diagonal is the same in both.",
        ]

    def conclusion(self, scores: ScoreData) -> str:
        return " ".join([self._largest_differences(scores), *_shared_top(scores), self._tally(scores)])

    def _largest_differences(self, scores: ScoreData) -> str:
        axes, (first, second) = axes_of(scores), _effects_of_runs(scores)
        chosen = self._most_different(scores)[:_MOST_NAMED]
        is_known = (scores.exact & ~np.isnan(scores.effect))[_entries(scores)]
        if not chosen:
            if is_known.all():
                return "No effect differs between the runs."
            return "No effect that both runs measured as a number differs between them."
        named: list[str] = []
        for index in chosen:
            values = "{} and {}" if named else "{} in the first run, and {} in the second"
            values = values.format(signed(first[index], 3), signed(second[index], 3))
            named.append(f"{clip(axes.caption(index), 60)} ({values})")
        if self._differs(scores).any():
            return f"Of the significant differences, the runs differ most for {sentences.listed(named)}."
        subject = "The runs"
        if is_known.any() and not is_known.all():
            subject = "Of the effects that both measured, the runs"
        return f"{subject} differ most for {sentences.listed(named)}, but that may be chance."

    def _most_different(self, scores: ScoreData) -> list[Index]:
        """List the significant differences by size, or all if none is. Estimates count only if nothing was measured."""
        entries = axes_of(scores).entries()
        significant = [index for index, differs in zip(entries, self._differs(scores)) if differs]
        measured = [index for index in entries if scores.exact[index]]
        chosen = [index for index in significant or measured or entries if abs(scores.effect[index]) > 0]
        return sorted(chosen, key=lambda index: -abs(scores.effect[index]))

    def _tally(self, scores: ScoreData) -> str:
        differs = self._differs(scores)
        n_tested = int(np.isfinite(self._q_of_entries(scores)).sum())
        if not n_tested:
            return "No difference could be tested."
        tested = reading.counted(n_tested, "difference")
        if n_tested < len(differs):
            tested = f"the {tested} that could be tested"
        return f"Of {tested}, {sentences.significant(int(differs.sum()))}."

    def first_chosen(self, scores: ScoreData) -> int:
        """Open on the effect that the conclusion names first. Larger differences may be estimates, or noise."""
        sizes, named = size(scores), self._most_different(scores)
        rows = sorted(axes_of(scores).entries(), key=lambda index: -sizes[index])[:_MOST_ROWS_TO_OPEN_ON]
        return rows.index(named[0]) if named and named[0] in rows else 0

    def findings(self, scores: ScoreData) -> list[Finding]:
        found = [Finding(*each) for each in zip(("first run", "second run"), scores.details.get("titles", ()))]
        found += number_found(scores, "rank_correlation", "rank correlation (Spearman)")
        shared, top = scores.details.get("top_in_both"), scores.details.get("top")
        if shared is not None and top is not None:
            heading = f"in both runs' top {top} ({len(shared)})"
            found.append(Finding(heading, ", ".join(shared) or "none"))
        return found

    def explanations(self, scores: ScoreData) -> list[str]:
        if scores.details.get("rank_correlation") is None:
            return []
        return [
            "The rank correlation is 1 if both runs put the effects in the same order, near 0 if their orders are "
            "unrelated, and -1 if they are opposite."
        ]

    def sections(self, scores: ScoreData) -> list[Section]:
        return [Section("What differs between the runs", _SETTINGS, {"rows": _differing_settings(scores)})]

    def earlier_runs(self, scores: ScoreData) -> list[EarlierRun]:
        runs = []
        for place, command in zip(_PLACES, scores.details.get(COMMANDS, (None, None))):
            words = f"The {place} run was made by:"
            if command is None:
                words = f"No command is recorded here for the {place} run. Its settings are below."
            runs.append(EarlierRun(words, command, scores.settings.get(place, {})))
        return runs

    def examples_heading(self, scores: ScoreData) -> str | None:
        if not scores.details.get("paired"):
            return None
        return f"The {sentences.input_noun(scores)}s on which the runs differ most"

    def page_columns(self, scores: ScoreData) -> list[Column]:
        return list(map(Column.of_effects, ("First run", "Second run"), _effects_of_runs(scores)))

    def reasons_for_zeros(self, scores: ScoreData) -> list[str]:
        return ["both runs gave the same number", *sentences.reasons_of_positions(scores)]

    def example_note(self, baseline: float) -> str:
        return f"baselines differ by {baseline:.3g}"

    def check_comparable(self, scores: ScoreData) -> None:
        raise ValueError("that is a comparison already: compare the runs themselves")

    def panels(self, scores: ScoreData, vmax: float | None) -> list[Panel]:
        return [Panel(partial(self._draw_scatter, scores=scores, vmax=vmax), 5.6)]

    def _differs(self, scores: ScoreData) -> np.ndarray:
        """For each of the result's entries, say whether the two runs differ significantly."""
        return self._q_of_entries(scores) <= FALSE_DISCOVERY_RATE

    def _q_of_entries(self, scores: ScoreData) -> np.ndarray:
        return self.q_values(scores)[_entries(scores)]

    def _draw_scatter(self, ax: "Axes", scores: ScoreData, vmax: float | None) -> None:
        axes = axes_of(scores)
        x, y = (np.array(scores.details[name], float) for name in ("first_effects", "second_effects"))
        differs, exact = self._differs(scores), scores.exact[_entries(scores)]
        is_tested = np.isfinite(self._q_of_entries(scores))

        ax.axline((0, 0), slope=1, color=MARK, linewidth=0.8, linestyle=":", label="equal in both")
        for label, chosen, outline, fill in (
            ("estimated in either", ~exact & ~is_tested, "#999999", "none"),
            ("not tested", exact & ~is_tested, MARK, "none"),
            ("no significant difference", is_tested & ~differs, BLUE, "none"),
            ("significant difference", differs, RED, RED),
        ):
            if chosen.any():
                many = bool(chosen.sum() > _MOST_VECTOR_POINTS)
                ax.scatter(x[chosen], y[chosen], 16, edgecolors=outline, facecolors=fill, label=label, rasterized=many)
        first_effects, second_effects = _effects_of_runs(scores)
        for index in self._most_different(scores)[:_MOST_LABELLED]:
            name, point = drawable(clip(axes.caption(index), 24)), (first_effects[index], second_effects[index])
            ax.annotate(name, point, xytext=(4, 3), textcoords="offset points", fontsize=8, **LITERAL)

        if vmax is not None:
            ax.set(xlim=(-vmax, vmax), ylim=(-vmax, vmax))
        first, second = map(drawable, scores.details["runs"])
        ax.set_xlabel(first, **LITERAL)
        ax.set_ylabel(second, **LITERAL)
        ax.set_title(drawable(scores.details["quantity"]), fontsize=9, **LITERAL)
        ax.legend(frameon=False, fontsize=8)


def _entries(scores: ScoreData) -> tuple[np.ndarray, ...]:
    """Index the effects that the result lists, in the order in which the two runs' own effects are stored."""
    return np.nonzero(studied(scores) & axes_of(scores).is_listed())


def _shared_top(scores: ScoreData) -> list[str]:
    """Say how many of the largest effects the runs share. If all effects are among the largest, that says nothing."""
    shared, top = scores.details.get("top_in_both"), scores.details.get("top")
    if shared is None or not top or top >= np.isfinite(scores.effect[_entries(scores)]).sum():
        return []
    return [f"The runs share {len(shared)} of their {top} largest effects."]


def _effects_of_runs(scores: ScoreData) -> np.ndarray:
    """Return the effects of the first run and of the second, each in the shape of their difference."""
    effects = np.full((2, *scores.effect.shape), np.nan)
    entries = _entries(scores)
    for own, name in zip(effects, ("first_effects", "second_effects")):
        own[entries] = np.array(scores.details[name], float)
    return effects


def _differing_settings(scores: ScoreData) -> list[tuple[str, str, str]]:
    """List each setting in which the runs differ, with its two values as text."""

    def as_text(value: object) -> str:
        if isinstance(value, list):
            return ", ".join(map(str, value))
        return "not set" if value is None else str(value)

    first, second = (scores.settings.get(place, {}) for place in _PLACES)
    names = [name for name in {**first, **second} if name not in _INCIDENTAL_SETTINGS]
    rows = [(name, as_text(first.get(name)), as_text(second.get(name))) for name in names]
    rows = [row for row in rows if row[1] != row[2]]

    # The captions also know of differences that are no settings, such as that of the weights.
    captions = [re.fullmatch(r"\w+ \((\w+): (.*)\)", caption) for caption in scores.details["runs"]]
    if captions[0] and captions[1] and captions[0][1] not in names:
        rows.insert(0, (captions[0][1], captions[0][2], captions[1][2]))
    return rows


def _what_differs(scores: ScoreData) -> str:
    rows = _differing_settings(scores)
    if not rows:
        return "No recorded setting differs between them."
    named = [f"{name} ({clip(first, 40)} against {clip(second, 40)})" for name, first, second in rows[:_MOST_NAMED]]
    if len(rows) > _MOST_NAMED:
        named.append(reading.counted(len(rows) - _MOST_NAMED, "other setting"))
    return f"They differ in {sentences.listed(named)}."


def _receivers(method: str, settings: Mapping[str, Any]) -> str:
    """Say where a run of `paths` made its change, unless its `method` does. Earlier releases left that out."""
    if "into" not in settings or (inputs := describe_receivers(settings["into"])) in method:
        return ""
    return f" The change was made only in what was sent to {clip(inputs, 200)}."


def describe_runs(first: ScoreData, second: ScoreData) -> dict[str, object]:
    """Collect the details from which a comparison says what each run did, and what both measured."""
    runs = first, second
    # An early run has no record of its task, and so can only guess what its metric measured.
    better_described = first if "task" in first.details else second
    quantity = analysis_of(better_described).scale_label(better_described)
    if len({reading.with_unit(analysis_of(run).contrast, run) for run in runs}) > 1:
        quantity = f"change in {reading.metric_name(better_described)}, but under different interventions"

    titles, methods = [], []
    for run in runs:
        analysis = analysis_of(run)
        titles.append(f"{analysis.heading(run)} ({analysis.subtitle(run)})")
        method = [f"{titles[-1]}.", *sentences.replacement(run, analysis.what_was_ablated(run))]
        methods.append(" ".join([*method, reading.with_unit(analysis.meaning, run)]))
    subtitles = [analysis_of(run).subtitle(run) for run in runs]

    shared_task = sentences.example(first) if sentences.example(first) == sentences.example(second) else []
    if (analysis := analysis_of(better_described)).has_baseline(better_described):
        shared_task.append(sentences.what_the_metric_is(better_described, analysis.metric(better_described)))
    return {
        "quantity": quantity,
        "subtitles": subtitles,
        "titles": titles,
        "methods": methods,
        "shared_task": shared_task,
    }


COMPARISON = register(Comparison())
