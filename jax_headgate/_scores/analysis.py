"""`Analysis`: all that is particular to one kind of result. This file also holds the table of them all.

Printing, plots, tables, the report and stored runs never ask which analysis a result is from. They ask its `Analysis`,
which is found by the name that the result records.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._metrics import Metric, metric_of
from .._parts import Layout
from .._version import FORMAT_VERSION
from . import reading, sentences, significance
from .axes import Grid, axes_of
from .columns import Columns
from .data import ScoreData, is_measured, signed, within_noise
from .drawing import Panel
from .graph import EdgeGraph
from .reading import Finding

FileWriter = Callable[[ScoreData], bytes | None]
"""A function that returns the contents of a file, or `None` if the result has nothing to put in it."""


class Section(NamedTuple):
    """A section that an analysis adds to its report."""

    heading: str
    template: str
    """The HTML under the heading, as a Jinja template. Users' text belongs in `values`, and never in here."""
    values: Mapping[str, object]
    """The variables of the template. They are escaped as they are written."""
    style: str = ""
    """Rules that are added to the page's CSS."""
    follows_table: bool = False
    """Whether the section comes after the table of effects. Otherwise it comes straight after the plot."""


class Column(NamedTuple):
    """A column that an analysis adds to its report's table. It has an entry for each of `effect.flat`."""

    heading: str
    numbers: Sequence[float]
    """What the column is sorted by."""
    texts: Sequence[str]
    leads: bool = False
    """Whether it comes before the column of effects. Otherwise it follows their statistics."""

    @classmethod
    def of_effects(cls, heading: str, effects: np.ndarray) -> "Column":
        """Make a leading column of the effects that the result's own were computed from."""
        numbers = effects.ravel().tolist()
        return cls(heading, numbers, [signed(number, 4) for number in numbers], leads=True)


class EarlierRun(NamedTuple):
    """A run that a result was made from, which must be reproduced first."""

    words: str
    command: str | None
    settings: Mapping[str, Any]


class Analysis:
    """A subclass sets `name` and `title`, and overrides whatever differs from a table of the effects of ablation.

    In `title`, `ablated` and `meaning`, `{unit}` stands for a word such as "head" or "edge", and `{a_unit}` for the
    same with its article. `{ablated}` and `{ablating}` stand for what the run did, which may be to restore or amplify.
    """

    name: str
    """The value of `Scores.analysis`. Stored runs record it, so it must never change."""
    title: str
    ablated: str = "In each trial, one {unit}"
    """What was replaced. A report goes on with "was ablated", and says what stood in for it."""
    meaning: str = "An effect is the metric after that change, minus the baseline, averaged over the examples."
    contrast: str = "{ablated} - baseline"
    """How an effect is computed, in few enough words for the label of an axis."""
    quantity: str | None = None
    """What `effect` holds, if nothing was ablated and so it is not a change in the metric."""
    is_fraction: bool = False
    """Whether `effect` holds numbers from 0 to 1. They then have no sign, and that range is their scale."""
    has_colours: bool = True
    """Whether the plot shows an effect's sign as red or blue. A curve does not."""
    absent: str = "absent or not studied"
    """What a grey cell of a heatmap means."""
    needed_details: tuple[str, ...] = ()
    """The details that its words, plot and files cannot do without. A result that a user built may lack them, and is
    then shown as a plain table of effects. `findings` is still asked, so it must not count on them."""

    def heading(self, scores: ScoreData) -> str:
        return reading.with_unit(self.title, scores)

    def subtitle(self, scores: ScoreData) -> str:
        """Describe the run in one line, such as `gpt2, patch ablation, 32 examples, baseline 2.721`."""
        return reading.subtitle(scores, self.has_baseline(scores))

    @property
    def value_word(self) -> str:
        """What one number in `effect` is called."""
        return "effect" if self.quantity is None else "value"

    def scale_label(self, scores: ScoreData) -> str:
        """Say what the numbers in `effect` are, as the label of an axis or of a colour bar."""
        if self.quantity is not None:
            return self.quantity
        return f"change in {reading.metric_name(scores)} ({reading.with_unit(self.contrast, scores)})"

    def has_baseline(self, scores: ScoreData) -> bool:
        """Whether the result is about a metric. A user's function is a metric too, though no setting names it."""
        return self.quantity is None or "metric" in scores.settings

    def metric(self, scores: ScoreData) -> Metric | None:
        """Return the metric whose properties decide the wording, or `None` if nothing is known of it."""
        return metric_of(scores.settings)

    # These methods give the words of the printed summary and of the report. All of them are plain text.

    def opening(self, scores: ScoreData) -> list[str]:
        """Write a paragraph each on the model and its task, on what was done, and on how it was measured."""
        task = [sentences.model(scores), *sentences.example(scores)]
        method = [*sentences.what_parts_are(scores), *self.method(scores)]
        measure = [reading.with_unit(self.meaning, scores), *self.direction(scores)]
        if self.has_baseline(scores):
            measure = sentences.baseline(scores, self.metric(scores)) + measure
        return [" ".join(paragraph) for paragraph in (task, method, measure) if paragraph]

    def method(self, scores: ScoreData) -> list[str]:
        """Say what was done to the model."""
        return sentences.replacement(scores, self.what_was_ablated(scores))

    def what_was_ablated(self, scores: ScoreData) -> str:
        """Fill in `ablated` for this result."""
        return reading.with_unit(self.ablated, scores)

    def direction(self, scores: ScoreData) -> list[str]:
        """Say what the sign of an effect means."""
        if self.quantity is not None:
            return []
        return [sentences.direction(scores, self.metric(scores), self.has_colours)]

    def conclusion(self, scores: ScoreData) -> str:
        """Say what was found. By default, that is which effects are largest, and how many are significant."""
        return sentences.largest(scores, self.q_values(scores), self.value_word, self.has_shares(scores))

    def findings(self, scores: ScoreData) -> list[Finding]:
        """List the details that are worth a line of their own."""
        return reading.gap_found(scores)

    def explanations(self, scores: ScoreData) -> list[str]:
        """Write a paragraph on each term of the findings or of the table that the opening has not explained."""
        return sentences.gap(scores, self.has_shares(scores)) if self.quantity is None else []

    def reasons_for_zeros(self, scores: ScoreData) -> list[str]:
        """List the ways in which an effect can be exactly zero. With none, the report does not remark on zeros."""
        return sentences.reasons_for_zeros(scores, self.metric(scores)) or [sentences.NOT_READ]

    def sections(self, scores: ScoreData) -> list[Section]:
        """List the report's sections that other analyses do not have."""
        return []

    def earlier_runs(self, scores: ScoreData) -> list[EarlierRun]:
        """List the runs that this result was made from."""
        return []

    def examples_heading(self, scores: ScoreData) -> str | None:
        """Write the heading of the examples that a report lists for the chosen effect. With `None`, it lists none."""
        return f"The {sentences.input_noun(scores)}s that it affects most"

    def example_note(self, baseline: float) -> str:
        """Describe one example's entry in `baseline_per_example`, for the report's list of the most affected."""
        return f"baseline {baseline:.3g}"

    # These members shape the tables.

    may_estimate: bool = False
    """Whether `heads.csv` says which effects are exact even when all are."""
    top_is_exact: bool = False
    """Whether `Scores.top` leaves estimates out, and the report lists them last."""
    own_order: str | None = None
    """If effects are listed as they are stored, and not by size, this phrase says what that order is."""

    value_heading: str = "Effect"
    """The heading of the report's column for `effect`. An analysis with a `quantity` names that."""

    def name_heading(self, scores: ScoreData) -> str:
        """Return the heading of the report's column of names."""
        return axes_of(scores).noun.capitalize()

    def is_in_table(self, scores: ScoreData) -> np.ndarray:
        """Mark the effects that the report's table and heatmap may show."""
        return axes_of(scores).is_listed()

    def has_shares(self, scores: ScoreData) -> bool:
        """Whether the report gives each effect as a share of the gap between the two runs of patching."""
        return self.quantity is None and bool(scores.details.get("gap"))

    def first_chosen(self, scores: ScoreData) -> int:
        """Return the row of the report's table that is chosen when the page opens."""
        return 0

    def csv_columns(self, scores: ScoreData) -> Columns:
        """Return further columns for `heads.csv` and `to_pandas`, with an entry for each of `effect.flat`."""
        return {}

    def file_only_columns(self, scores: ScoreData) -> Columns:
        """Return columns for `heads.csv` alone. Programs count on the columns that `to_pandas` was released with."""
        return {}

    def page_columns(self, scores: ScoreData) -> list[Column]:
        """Return further columns for the report's table."""
        return []

    # These methods give the plots. They import matplotlib only inside the functions that draw.

    def panels(self, scores: ScoreData, vmax: float | None) -> list[Panel]:
        """List the panels of the plot, from the top. With none, the plot is a heatmap or bars, as the axes suit."""
        return []

    def page_grids(self, scores: ScoreData) -> list[Grid]:
        """Arrange the effects for the report's heatmaps."""
        return axes_of(scores).grids()

    def graph(self, scores: ScoreData) -> EdgeGraph | None:
        """Return the edges to draw as a graph, if the result has any."""
        return None

    # These methods decide the statistics.

    def has_test(self, scores: ScoreData) -> np.ndarray:
        """Mark the effects whose standard error is honest enough for a test of significance.

        A sampled value has no bias, and so is tested. The standard error of any other estimate leaves its bias out.
        """
        return is_measured(scores)

    def within_noise(self, scores: ScoreData) -> np.ndarray:
        """Mark the tested effects whose 95% interval holds zero."""
        return self.has_test(scores) & within_noise(scores)

    def p_values(self, scores: ScoreData) -> np.ndarray:
        return significance.p_values(scores, self.has_test(scores))

    def q_values(self, scores: ScoreData) -> np.ndarray:
        return significance.q_values(scores, self.p_values(scores))

    distinguishing_settings: tuple[str, ...] = ()
    """The analysis's own settings by which a comparison may tell two runs apart."""

    def check_comparable(self, scores: ScoreData) -> None:
        """Raise `ValueError` if it makes no sense to subtract another run's effects from these."""

    # These members decide what is stored.

    format_version: int = FORMAT_VERSION
    """The earliest format that can hold the result. A release that does not know the analysis must refuse it."""
    picture_name: str | None = None
    """The file of the plot, if the analysis has `panels` of its own."""
    bulky_details: tuple[str, ...] = ()
    """The details that would swamp `run.json`, and so are kept only in `scores.npz`."""

    def headline_numbers(self, scores: ScoreData) -> dict[str, object]:
        """Return what `run.json` has at its top, besides the baseline."""
        return {}

    def extra_files(self, layout: Layout) -> dict[str, FileWriter]:
        """Name the further files of a run with this layout. A command asks before it runs, so as to overwrite none."""
        return {}

    def picture_file(self, scores: ScoreData) -> str:
        return self.picture_name or axes_of(scores).picture_name


class _UsersAnalysis(Analysis):
    """Users may make `Scores` under names of their own, and every release reads those alike."""

    format_version = 1

    def __init__(self, name: str) -> None:
        self.name = self.title = name

    def heading(self, scores: ScoreData) -> str:
        return self.name


class _WithoutDetails(Analysis):
    """This stands in for an analysis whose result lacks its `needed_details`. It keeps the words that need none."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self.name, self.title, self.quantity = analysis.name, analysis.title, analysis.quantity
        self.ablated, self.meaning, self.contrast = analysis.ablated, analysis.meaning, analysis.contrast
        self.value_heading = analysis.value_heading
        self.format_version, self.bulky_details = analysis.format_version, analysis.bulky_details

    def findings(self, scores: ScoreData) -> list[Finding]:
        return self._analysis.findings(scores)


_TABLE: dict[str, Analysis] = {}


def register(analysis: Analysis) -> Analysis:
    """Let results and stored runs find this analysis by its name, and return the analysis."""
    _TABLE[analysis.name] = analysis
    return analysis


def analysis_named(name: str) -> Analysis:
    return _TABLE.get(name) or _UsersAnalysis(name)


def analysis_of(scores: ScoreData) -> Analysis:
    analysis = analysis_named(scores.analysis)
    if all(name in scores.details for name in analysis.needed_details):
        return analysis
    return _WithoutDetails(analysis)
