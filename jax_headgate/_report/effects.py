"""The values that `templates/effects.html` shows: a report's heatmaps and its table."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap, to_hex

from .._scores import Scores, analysis_of
from .._scores.axes import Grid, axes_of
from .._scores.data import clip, colour_limit, exactly_zero, margin, signed, size, studied
from .._scores.drawing import COLOURS
from .._scores.intervals import ratio_interval, ratio_remark
from .._scores.sentences import quoted
from .._scores.significance import FALSE_DISCOVERY_RATE

_MOST_ROWS = 1000
"""The table has this many of the largest effects, and also any others that a heatmap shows."""
_MOST_PRINTED_ZEROS = 5
_STEPS_OF_LEGEND = 21
_LIGHT = colormaps[COLOURS]
# On a dark page, zero must be dark too.
_DARK = LinearSegmentedColormap.from_list("dark", ["#ffb3a0", "#d6493f", "#2b2e33", "#3b8bd4", "#b5dcff"])
_INTERVAL, _CORRECTED_P, _SHARE = "95% interval", "Corrected p", "Share of the gap"

Cell = tuple[float, str]
"""One cell of the table: the number to sort by, and the text to show."""


class ThemeColours(NamedTuple):
    light: str
    dark: str

    @classmethod
    def at(cls, share: float) -> "ThemeColours":
        """Find the colours of an effect that is this share of the scale's limit, from -1 to 1."""
        return cls(*(to_hex(theme((share + 1) / 2)) for theme in (_LIGHT, _DARK)))


class EffectRow(NamedTuple):
    """One row of the table, which is also a cell of a heatmap if there is one."""

    number: int
    cell: int
    """The index into `effect.flat`."""
    caption: str
    place_by_name: int
    effect: str
    numbers: list[Cell]
    marks: dict[str, str]
    """The CSS classes that apply, with the words for each."""
    note: str
    colours: ThemeColours | None


class Legend(NamedTuple):
    label: str
    ends: tuple[str, str]
    steps: list[ThemeColours]
    sample: ThemeColours
    """The colour on which the marks are shown."""
    marks: dict[str, str]


class ListedEffects:
    """The effects that a page lists, in the order of its table."""

    def __init__(self, scores: Scores) -> None:
        analysis = analysis_of(scores)
        self._scores, self._analysis, self._axes = scores, analysis, axes_of(scores)
        self._margin, self._q = margin(scores).ravel(), analysis.q_values(scores).ravel()
        self._is_noise, self._is_zero = analysis.within_noise(scores).ravel(), exactly_zero(scores).ravel()
        self._gaps = np.array(scores.details.get("gaps", ()))
        self.grids = [] if self._axes.as_bars else analysis.page_grids(scores)
        self.absent, self.title = analysis.absent, f"{analysis.value_heading}s"

        order, self.ordering = self._order()
        order = order[(studied(scores) & analysis.is_in_table(scores)).flat[order]]
        is_shown = np.isin(order, [cell for grid in self.grids for cell in grid.cells.flat])
        is_shown[:_MOST_ROWS] = True
        cells, self.total = order[is_shown].tolist(), len(order)
        self._limit = 1.0 if analysis.is_fraction else colour_limit(scores.effect.flat[cells])

        columns = self._columns(cells)
        self.name_heading, self.headings = analysis.name_heading(scores), list(columns)
        self.effect_column = 1 + self.headings.index(analysis.value_heading)
        by_name = sorted(cells, key=lambda cell: self._axes.sort_key(self._axes.index_at(cell)))
        places = {cell: place for place, cell in enumerate(by_name)}
        self.rows = [
            self._row(number, cell, places[cell], [column[number] for column in columns.values()])
            for number, cell in enumerate(cells)
        ]
        self._row_of_cell = {row.cell: row for row in self.rows}
        self.first_chosen = analysis.first_chosen(scores)
        self.has_notes = any(row.note for row in self.rows)
        n_zeros = int(self._is_zero[cells].sum())
        # A curve's rows stay, since a row that is zero there is one of a series.
        self.n_unprinted_zeros = n_zeros if n_zeros > _MOST_PRINTED_ZEROS and analysis.own_order is None else 0

    def lines_of(self, grid: Grid) -> Iterator[tuple[str, list[EffectRow | None]]]:
        """Yield the name and the cells of each line of a heatmap. A cell is `None` where there is no effect."""
        for name, cells in zip(grid.rows, self._axes.canonical().flat[grid.cells].tolist()):
            yield name, [self._row_of_cell.get(cell) for cell in cells]

    def legend(self) -> Legend:
        marks = {name: words for row in self.rows for name, words in row.marks.items()}
        if "weak" in marks:
            marks["weak"] = "faded: not significant"
        if any(None in rows for grid in self.grids for _, rows in self.lines_of(grid)):
            marks["absent"] = self.absent
        lowest = 0 if self._analysis.is_fraction else -1
        ends = self._written(lowest * self._limit, 3), self._written(self._limit, 3)
        steps = list(map(ThemeColours.at, np.linspace(lowest, 1, _STEPS_OF_LEGEND)))
        return Legend(self._analysis.scale_label(self._scores), ends, steps, ThemeColours.at(-0.8), marks)

    def how_to_read(self) -> list[str]:
        """Explain the columns of statistics that the table has."""
        sentences = []
        if _INTERVAL in self.headings:
            sentences.append(
                f"The 95% interval is that of the column {quoted(self._analysis.value_heading)}. It shows how far that "
                "might differ on other examples (Student's t)."
            )
            if self._is_noise.any():
                sentences.append("If it holds zero, the row is marked as within noise.")
            if np.isnan(self._margin[[row.cell for row in self.rows]]).any():
                sentences.append(
                    "An estimate has no interval, nor has a value other than zero that is the same on every example."
                )
        if _CORRECTED_P in self.headings:
            sentences.append(
                "The corrected p allows for how many rows were tested (Benjamini and Hochberg). A row is significant "
                f"if it is at most {FALSE_DISCOVERY_RATE}: of such rows, about {FALSE_DISCOVERY_RATE:.0%} or fewer are "
                "expected to be chance."
            )
        if (_SHARE in self.headings and self._gaps.size) or "faithfulness" in self._scores.details:
            sentences.append(
                "In brackets after a ratio is its 95% interval (Fieller's), which is unbounded if the denominator may "
                "be zero."
            )
        return sentences

    def _order(self) -> tuple[np.ndarray, str]:
        """Put the indices into `effect.flat` in order, and say what that order is."""
        sizes = size(self._scores).ravel()
        if self._analysis.own_order is not None:
            return np.arange(len(sizes)), self._analysis.own_order
        is_estimate = (studied(self._scores) & ~self._scores.exact).ravel()
        if self._analysis.top_is_exact and is_estimate.any():
            return np.lexsort((-sizes, is_estimate)), "Largest first, with estimates last"
        return np.argsort(-sizes, kind="stable"), "Largest first"

    def _columns(self, cells: list[int]) -> dict[str, list[Cell]]:
        """Make the columns of numbers, by their headings. A statistic that no row has is left out."""
        scores, analysis = self._scores, self._analysis
        own_columns = analysis.page_columns(scores)

        def own(leading: bool) -> dict[str, list[Cell]]:
            chosen = [column for column in own_columns if column.leads == leading]
            return {column.heading: [(column.numbers[i], column.texts[i]) for i in cells] for column in chosen}

        columns = own(leading=True)
        columns[analysis.value_heading] = [(effect, self._written(effect, 4)) for effect in scores.effect.flat[cells]]
        if np.isfinite(self._margin[cells]).any():
            columns[_INTERVAL] = list(map(self._interval, cells))
        if np.isfinite(self._q[cells]).any():
            columns[_CORRECTED_P] = [(q, f"{q:.2g}" if np.isfinite(q) else "none") for q in self._q[cells]]
        columns |= own(leading=False)
        if analysis.has_shares(scores):
            columns[_SHARE] = list(map(self._share, cells))
        return columns

    def _written(self, value: float, digits: int) -> str:
        return f"{value:.{digits}g}" if self._analysis.is_fraction else signed(value, digits)

    def _interval(self, cell: int) -> Cell:
        effect, half_width = self._scores.effect.flat[cell], self._margin[cell]
        if not np.isfinite(half_width):
            return np.nan, "none"
        low, high = effect - half_width, effect + half_width
        if self._analysis.is_fraction:
            low, high = max(low, 0), min(high, 1)
        return low, f"{self._written(low, 3)} to {self._written(high, 3)}"

    def _share(self, cell: int) -> Cell:
        """Divide an effect by the gap between the two runs of patching, and write that with its interval."""
        scores, index = self._scores, self._axes.index_at(cell)
        share = float(scores.effect[index] / scores.details["gap"])
        text = f"{share:z.1%}"
        # An estimate has an error that the spread of its examples does not show. Earlier releases stored only the mean
        # of the gaps.
        if scores.exact[index] and not self._is_zero[cell] and self._gaps.shape == scores.per_example.shape[-1:]:
            interval = ratio_interval(scores.per_example[index], self._gaps)
            text += ratio_remark(interval, scores.details["gap_interval"], "z.1%", brief=True)
        return share, text

    def _row(self, number: int, cell: int, place_by_name: int, numbers: list[Cell]) -> EffectRow:
        effect, index, marks = float(self._scores.effect.flat[cell]), self._axes.index_at(cell), self._marks(cell)
        # An effect that is within noise is never significant, so that need not be said too.
        notes = [words for name, words in marks.items() if name != "weak" or "noise" not in marks]
        if (note := self._axes.note(index)) and note != self._analysis.value_heading.lower():
            notes.insert(0, note)
        return EffectRow(
            number=number,
            cell=cell,
            caption=clip(self._axes.caption(index), 200),
            place_by_name=place_by_name,
            effect=self._written(effect, 3),
            numbers=numbers,
            marks=marks,
            note=", ".join(notes),
            colours=ThemeColours.at(effect / self._limit) if np.isfinite(effect) else None,
        )

    def _marks(self, cell: int) -> dict[str, str]:
        is_zero = self._is_zero[cell]
        marks = (
            ("estimated", "estimated", not self._scores.exact.flat[cell]),
            ("zero", "exactly zero", is_zero),
            ("noise", "within noise", self._is_noise[cell] and not is_zero),
            ("weak", "not significant", self._q[cell] > FALSE_DISCOVERY_RATE and not is_zero),
            ("broken", "not finite", not np.isfinite(self._scores.effect.flat[cell])),
        )
        return {name: words for name, words, applies in marks if applies}
