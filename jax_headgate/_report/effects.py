"""A report's heatmap and table of effects, and the data for the panel of the chosen one."""

from html import escape

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap, to_hex

from .._scores import Scores, reading
from .._scores.analyses import analysis_of
from .._scores.axes import Grid, axes_of
from .._scores.data import PROMPTS_SHOWN, clip, colour_limit, margin, most_affected, size, studied, within_noise
from .._scores.drawing import COLOURS
from .._scores.significance import FALSE_DISCOVERY_RATE, q_values
from .opening import exactly_zero

_MAX_TABLE_ROWS = 1000
"""Beyond those in the heatmap."""
_PROMPT_LENGTH = 400
_PROMPT_BUDGET = 500_000
"""Characters, over all prompts."""
# On a dark page, zero must be dark too.
_LIGHT = colormaps[COLOURS]
_DARK = LinearSegmentedColormap.from_list("dark", ["#ffb3a0", "#d6493f", "#2b2e33", "#3b8bd4", "#b5dcff"])

_TESTS = (
    "Each interval is Student's t over the examples, and an effect is within noise if its interval holds zero. "
    "q is the p-value corrected for the number of effects (Benjamini and Hochberg). An effect is significant at "
    f"q ≤ {FALSE_DISCOVERY_RATE}: of those, about {FALSE_DISCOVERY_RATE:.0%} or fewer are expected to be chance."
)


class Effects:
    """Those that the page lists, largest first: all in the heatmap, and the largest of the others."""

    def __init__(self, scores: Scores) -> None:
        self.scores, self.axes = scores, axes_of(scores)
        self.grids = [] if self.axes.as_bars else self.axes.grids()
        self.limit = colour_limit(scores)
        self.effect, self.exact = scores.effect.ravel(), scores.exact.ravel()
        self.margin, self.noise, self.q = margin(scores).ravel(), within_noise(scores).ravel(), q_values(scores).ravel()
        self.zero, self.canonical = exactly_zero(scores).ravel(), self.axes.canonical().ravel()
        sizes = size(scores).ravel()
        # As in `Scores.top`, an estimate does not outrank an effect that was measured.
        demoted = ~self.exact & analysis_of(scores).top_is_exact
        order = np.lexsort((-sizes, demoted))
        self.ordering = "Largest first" + ", with estimates last" * bool((demoted & (sizes >= 0)).any())
        if "curve" in scores.details:
            order, self.ordering = np.arange(len(sizes)), "In the order of the curve"
        order = order[(sizes[order] >= 0) & (self.canonical[order] == order)]
        listed = np.isin(order, [cell for grid in self.grids for cell in grid.cells.flat])
        listed[:_MAX_TABLE_ROWS] = True
        self.total = len(order)
        self.row_of = {cell: row for row, cell in enumerate(order[listed].tolist())}

    def heatmaps(self) -> str:
        return f'<div class="grids">{"".join(map(self._heatmap, self.grids))}</div>{self._legend()}' * bool(self.grids)

    def table(self) -> str:
        faithfulness, lines = self._faithfulness(), []
        for cell, row in self.row_of.items():
            effect, q, marks = float(self.effect[cell]), float(self.q[cell]), self._marks(cell)
            keyed = [
                (cell, f'<button tabindex="-1">{escape(self._caption(cell))}</button>'),
                (effect, f"{effect:+.4g}"),
                (effect - self.margin[cell], self._interval(cell)),
                (q, f"{q:.2g}" if np.isfinite(q) else "none"),
                *([faithfulness[cell]] if faithfulness else []),
            ]
            cells = "".join(f'<td data-key="{key:.9g}">{text}</td>' for key, text in keyed)
            lines.append(f'<tr data-row="{row}" class="{" ".join(marks)}">{cells}<td>{_note(marks)}</td></tr>')
        value = "Effect" if analysis_of(self.scores).quantity is None else "Value"
        names = [
            self.axes.noun.capitalize(),
            value,
            "95% interval",
            "q",
            *["Faithfulness"] * bool(faithfulness),
            "Note",
        ]
        header = "".join(f'<th scope="col"><button>{name}</button></th>' for name in names)
        cut = f" These are {len(lines):,} of {self.total:,}; heads.csv has all." * (len(lines) < self.total)
        return (
            f'<p class="hint"><span id="order" aria-live="polite">{self.ordering}.</span>'
            f'<span class="on-screen"> Choose a column to sort by it.</span>{cut} {_TESTS}</p>'
            f'<div class="scroll tall"><table id="effects" aria-label="Effects" data-first="{self._first()}">'
            f"<thead><tr>{header}</tr></thead><tbody>{''.join(lines)}</tbody></table></div>"
        )

    def data(self) -> dict[str, object]:
        """For each row, `[example, its effect, lines of attention]` of the most affected; and those examples."""
        scores, affected = self.scores, []
        per_example, attention = scores.per_example.reshape(len(self.effect), -1), scores.details.get("attention", {})
        for cell in self.row_of:
            lines = attention.get(self.axes.name(self._index(cell)), {})
            examples = most_affected(scores, cell, PROMPTS_SHOWN)
            affected.append([(i, f"{per_example[cell, i]:+.3g}", lines.get(str(i), [])) for i in examples])
        used = sorted({i for row in affected for i, _, _ in row})
        length = min(_PROMPT_LENGTH, max(40, _PROMPT_BUDGET // max(len(used), 1)))
        labels, baseline = reading.example_rows(scores), scores.baseline_per_example
        word = "baselines differ by" if "runs" in scores.details else "baseline"
        shown = {i: (labels[i][0], clip(labels[i][1], length), f"{word} {baseline[i]:.3g}") for i in used}
        return {"affected": affected, "examples": shown}

    def _first(self) -> int:
        """The row that is chosen when the page opens: the largest effect, or the set that was settled on."""
        curve = self.scores.details.get("curve", {})
        count = len(self.scores.details.get("heads", ()))
        if count in curve.get("sizes", ()) and len(curve["sizes"]) == self.total:
            return curve["sizes"].index(count)
        return self.total - 1 if curve else 0

    def _index(self, cell: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(cell, self.scores.effect.shape)))

    def _caption(self, cell: int) -> str:
        return clip(self.axes.caption(self._index(cell)), 200)

    def _interval(self, cell: int) -> str:
        effect, half = float(self.effect[cell]), float(self.margin[cell])
        return f"{effect - half:+.3g} to {effect + half:+.3g}" if np.isfinite(half) else "none"

    def _faithfulness(self) -> list[tuple[float, str]]:
        """Each set's, as a key to sort by and as text; or nothing."""
        details, values = self.scores.details, self.axes.faithfulness()
        intervals = details.get("faithfulness_interval")
        if "curve" in details:
            values, intervals = details["curve"].get("faithfulness"), None
        if values is None or len(values) != len(self.effect):
            return []
        ends = intervals or [[None, None]] * len(values)
        return [
            (value, f"{value:z.3f}" + ("" if low is None else f" ({low:z.2f} to {high:z.2f})"))
            for value, (low, high) in zip(values, ends)
        ]

    def _marks(self, cell: int) -> dict[str, str]:
        """The classes that apply to an effect, and the words for each."""
        marks = (
            ("estimated", "estimated", not self.exact[cell]),
            ("zero", "exactly zero", self.zero[cell]),
            ("noise", "within noise", self.noise[cell] and not self.zero[cell]),
            ("weak", "not significant", self.q[cell] > FALSE_DISCOVERY_RATE and not self.zero[cell]),
            ("broken", "not finite", not np.isfinite(self.effect[cell])),
        )
        return {name: words for name, words, applies in marks if applies}

    def _heatmap(self, grid: Grid) -> str:
        sideways = max(map(len, grid.columns)) > 3 and len(grid.columns) > 1
        columns = "".join(f'<th scope="col"><span>{escape(name)}</span></th>' for name in grid.columns)
        lines = [f"<tr><td></td>{columns}"]
        for name, cells in zip(grid.rows, self.canonical[grid.cells].tolist()):
            lines.append(f'<tr><th scope="row">{escape(name)}</th>{"".join(map(self._cell, cells))}')
        axes = f"Rows: {grid.row_axis}. Columns: {grid.column_axis}." if grid.column_axis else ""
        heading = f"<b>{escape(grid.title)}.</b> " if grid.title else ""
        label = escape(f"Heatmap {grid.title}".strip() + f". {axes} Move with the arrow keys.")
        return (
            f'<figure><figcaption>{heading}{escape(axes)}</figcaption><div class="scroll">'
            f'<table class="heatmap{" sideways" * sideways}" role="grid" aria-label="{label}" '
            f'style="--columns:{len(grid.columns)}">{"".join(lines)}</table></div></figure>'
        )

    def _cell(self, cell: int) -> str:
        if cell not in self.row_of:
            return '<td class="absent" aria-label="absent or not studied"></td>'
        marks, effect = self._marks(cell), self.effect[cell]
        style = "" if "broken" in marks else _colours(effect / self.limit)
        spoken = escape(", ".join(filter(None, [f"{self._caption(cell)}: {effect:+.3g}", _note(marks)])))
        return (
            f'<td data-row="{self.row_of[cell]}" class="{" ".join(marks)}" style="{style}" aria-label="{spoken}"></td>'
        )

    def _legend(self) -> str:
        light, dark = (",".join(to_hex(colours(x)) for x in np.linspace(0, 1, 11)) for colours in (_LIGHT, _DARK))
        used = {name: words for cell in self.row_of for name, words in self._marks(cell).items()}
        if "weak" in used:
            used["weak"] = "faded: not significant"
        if any((~studied(self.scores)).flat[grid.cells].any() for grid in self.grids):
            used["absent"] = "absent or not studied"
        keys = "".join(f'<span><i class="{name}"></i>{words}</span>' for name, words in used.items())
        scale = f'<i class="scale" style="--light:{light};--dark:{dark}"></i>'
        return (
            f'<p class="legend" style="{_colours(-0.8)}"><span>{escape(reading.quantity(self.scores))}</span>'
            f"<span>{-self.limit:+.3g}{scale}{self.limit:+.3g}</span>{keys}</p>"
        )


def _note(marks: dict[str, str]) -> str:
    # What is within noise is not significant either.
    return ", ".join(words for name, words in marks.items() if name != "weak" or "noise" not in marks)


def _colours(fraction: float) -> str:
    """From -1 to 1, for both themes."""
    place = (float(fraction) + 1) / 2
    return f"--light:{to_hex(_LIGHT(place))};--dark:{to_hex(_DARK(place))}"
