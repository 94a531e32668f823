"""`report.html`: one file that needs no network. The heatmap and table show even where scripts do not run."""

import base64
import hashlib
import json
from html import escape
from importlib.resources import files

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from .._scores import Scores, reading
from .._scores.analyses import analysis_of
from .._scores.axes import Grid, axes_of
from .._scores.data import clip, colour_limit, margin, size, studied, within_noise
from .._scores.drawing import COLOURS

_MAX_TABLE_ROWS = 1000
"""Beyond those in the heatmap."""
_PROMPTS_PER_ROW = 5
_PROMPT_LENGTH = 400
_PROMPT_BUDGET = 600_000
"""Characters, over all prompts."""

_INTERVALS = (
    "Intervals are Student's t over examples, not corrected for the number of effects. "
    "Within noise means that the interval holds zero."
)


def page(scores: Scores, picture: bytes, command: str | None) -> str:
    panels = axes_of(scores).grids()
    rows = _Rows(scores, panels)
    script, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.js", "page.css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    # No "<" survives, so no prompt can end the element or open a comment.
    data = json.dumps(rows.prompts(), separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")
    title, subtitle = escape(reading.title(scores)), escape(reading.subtitle(scores))
    figure = ""
    if axes_of(scores).as_bars:
        source = base64.b64encode(picture).decode()
        figure = f'<img alt="Plot: {title}" src="data:image/png;base64,{source}">'
    settings = [(name, v if isinstance(v, str) else json.dumps(v, default=str)) for name, v in scores.settings.items()]
    metric = [("metric", str(scores.settings["metric"]))] if scores.settings.get("metric") else []
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}: {subtitle}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
<p class="subtitle">{subtitle}</p>
{"".join(f'<p class="warning">Warning: {escape(text)}</p>' for text in reading.warnings(scores))}
<p>{reading.about_parts(scores, analysis_of(scores).meaning)}</p>
{_definitions(metric + reading.findings(scores))}
<div class="columns">
<section>
{figure}
<div class="grids">{"".join(map(rows.heatmap, panels))}</div>
{rows.legend()}
</section>
<section id="prompts">
<h2>Prompts most affected by <span id="chosen"></span></h2>
<p class="hint">Choose a cell or a row of the table.<noscript> This needs scripts.</noscript></p>
<ol id="affected" aria-live="polite"></ol>
</section>
</div>
<h2>Effects</h2>
{rows.table()}
<h2>Reproduce this run</h2>
{f'<pre id="command">{escape(command)}</pre>' if command else "<p>Run from Python, with these settings.</p>"}
{_definitions(settings)}
<div id="tip" role="tooltip" hidden></div>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""


class _Rows:
    """The effects that the page lists, largest first: those in the heatmap, and the largest of the others."""

    def __init__(self, scores: Scores, panels: list[Grid]) -> None:
        self.scores, self.axes = scores, axes_of(scores)
        self.limit = colour_limit(scores)
        self.margin, self.noise = margin(scores).ravel(), within_noise(scores).ravel()
        self.effect, self.exact = scores.effect.ravel(), scores.exact.ravel()
        self.canonical = self.axes.canonical().ravel()
        sizes = size(scores).ravel()
        order = np.argsort(-sizes, kind="stable")
        order = order[(sizes[order] >= 0) & (self.canonical[order] == order)]
        listed = np.isin(order, np.concatenate([grid.cells.ravel() for grid in panels]))
        listed[:_MAX_TABLE_ROWS] = True
        self.total = len(order)
        self.row_of = {cell: row for row, cell in enumerate(order[listed].tolist())}

    def marks(self, cell: int) -> dict[str, str]:
        """The classes that apply to an effect, and the words for each."""
        marks = (
            ("estimated", "estimated", not self.exact[cell]),
            ("noise", "within noise", self.noise[cell]),
            ("broken", "not finite", not np.isfinite(self.effect[cell])),
        )
        return {name: words for name, words, applies in marks if applies}

    def heatmap(self, grid: Grid) -> str:
        sideways = max(map(len, grid.columns)) > 3 and len(grid.columns) > 1
        lines = ["<tr><td></td>" + "".join(f"<th><span>{escape(name)}</span></th>" for name in grid.columns)]
        for name, cells in zip(grid.rows, self.canonical[grid.cells].tolist()):
            lines.append(f'<tr><th scope="row">{escape(name)}</th>{"".join(map(self.cell, cells))}')
        axes = f"Rows: {grid.row_axis}. Columns: {grid.column_axis}." if grid.column_axis else ""
        heading = f"<b>{escape(grid.title)}.</b> " if grid.title else ""
        return (
            f'<figure><figcaption>{heading}{escape(axes)}</figcaption><div class="scroll">'
            f'<table class="heatmap{" sideways" * sideways}" style="--columns:{len(grid.columns)}">'
            f"{''.join(lines)}</table></div></figure>"
        )

    def cell(self, cell: int) -> str:
        if cell not in self.row_of:
            return '<td class="absent"></td>'
        marks = self.marks(cell)
        colour = "" if "broken" in marks else f"background-color:{_colour(self.effect[cell] / self.limit)}"
        classes = " ".join(marks)
        return f'<td data-row="{self.row_of[cell]}" class="{classes}" style="{colour}"></td>'

    def legend(self) -> str:
        stops = ",".join(_colour(x) for x in np.linspace(-1, 1, 11))
        used = {name: words for cell in self.row_of for name, words in self.marks(cell).items()}
        if not studied(self.scores).all():
            used["absent"] = "absent or not studied"
        keys = "".join(f'<span><i class="{name}"></i>{words}</span>' for name, words in used.items())
        return (
            f'<p class="legend"><span>{-self.limit:+.3g}<i class="scale" '
            f'style="background:linear-gradient(90deg,{stops})"></i>{self.limit:+.3g}</span>{keys}</p>'
        )

    def table(self) -> str:
        scores, lines = self.scores, []
        faithfulness = self.axes.faithfulness()
        for cell, row in self.row_of.items():
            name = scores.name(*map(int, np.unravel_index(cell, scores.effect.shape)))
            effect, half, marks = float(self.effect[cell]), float(self.margin[cell]), self.marks(cell)
            interval = f"{effect - half:+.3g} to {effect + half:+.3g}" if np.isfinite(half) else "none"
            keyed = [
                (cell, f"<button>{escape(clip(name, 200))}</button>"),
                (effect, f"{effect:+.4g}"),
                (effect - half, interval),
            ]
            if faithfulness is not None:
                keyed.append((faithfulness[cell], f"{faithfulness[cell]:.3g}"))
            cells = "".join(f'<td data-key="{key:.9g}">{text}</td>' for key, text in keyed)
            note = ", ".join(marks.values())
            lines.append(f'<tr data-row="{row}" class="{" ".join(marks)}">{cells}<td>{note}</td></tr>')
        names = [self.axes.noun.capitalize(), "Effect", "95% interval"]
        names += ["Note"] if faithfulness is None else ["Faithfulness", "Note"]
        header = "".join(f"<th><button>{name}</button></th>" for name in names)
        cut = f" These are {len(lines):,} of {self.total:,}; heads.csv has all." * (len(lines) < self.total)
        return (
            f'<p class="hint">Largest first; choose a column to sort by it.{cut} {_INTERVALS}</p>'
            f'<div class="scroll tall"><table id="effects"><thead><tr>{header}</tr></thead>'
            f"<tbody>{''.join(lines)}</tbody></table></div>"
        )

    def prompts(self) -> dict[str, object]:
        """For each row, `[example, its effect]` of the most affected; and those examples."""
        per_example = self.scores.per_example.reshape(len(self.effect), -1)
        affected = []
        for cell in self.row_of:
            values = per_example[cell]
            order = np.argsort(-np.nan_to_num(np.abs(values), nan=np.inf), kind="stable")[:_PROMPTS_PER_ROW]
            known = self.exact[cell] or not np.isnan(values).all()
            affected.append([(i, f"{values[i]:+.3g}") for i in order.tolist()] if known else [])
        used = sorted({i for row in affected for i, _ in row})
        length = min(_PROMPT_LENGTH, max(40, _PROMPT_BUDGET // max(len(used), 1)))
        labels, baseline = reading.example_rows(self.scores), self.scores.baseline_per_example
        examples = {i: (labels[i][0], clip(labels[i][1], length), f"{baseline[i]:.3g}") for i in used}
        return {"affected": affected, "examples": examples}


def _colour(fraction: float) -> str:
    return to_hex(colormaps[COLOURS]((float(fraction) + 1) / 2))


def _definitions(pairs: list[tuple[str, str]]) -> str:
    items = "".join(f"<dt>{escape(name)}</dt><dd>{escape(clip(text, 20_000))}</dd>" for name, text in pairs)
    return f"<dl>{items}</dl>" if items else ""
