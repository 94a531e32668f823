"""`report.html`: one file that needs no network. All but the chosen effect's panel shows even without scripts."""

import base64
import hashlib
import json
from html import escape
from importlib.resources import files

from .._scores import Scores, reading
from . import opening, sections
from .effects import Effects
from .figures import figures


def page(scores: Scores, command: str | None) -> str:
    effects = Effects(scores)
    script, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.js", "page.css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    # No "<" survives, so no prompt can end the element or open a comment.
    data = json.dumps(effects.data(), separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")
    title, subtitle = escape(reading.title(scores)), escape(reading.subtitle(scores))
    warnings = "".join(f'<p class="warning">Warning: {escape(text)}</p>' for text in reading.warnings(scores))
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
<main>
<h1>{title}</h1>
<p class="subtitle">{subtitle}</p>
{"".join(f'<p class="setting">{escape(paragraph)}</p>' for paragraph in opening.setting(scores))}
<p id="finding">{escape(opening.finding(scores))}</p>
{warnings}
{sections.definitions(reading.findings(scores))}
<div class="columns">
<section>
{figures(scores)}
{effects.heatmaps()}
<p class="hint">{escape(opening.names(scores))}</p>
<p class="hint">{escape(opening.zeros(scores))}</p>
</section>
<section id="panel" aria-labelledby="chosen">
<h2 id="chosen">The chosen effect</h2>
<p class="hint on-screen">Choose another in the {"heatmap or the " * bool(effects.grids)}table,
by pointer or arrow keys. <noscript>This needs scripts.</noscript></p>
<dl id="facts"></dl>
<h3>The prompts that it affects most</h3>
<ol id="affected"></ol>
</section>
</div>
{sections.texts(scores)}
{sections.order_of_pruning(scores)}
{sections.tokens(scores)}
<h2>Effects</h2>
{effects.table()}
{sections.kept_edges(scores)}
{sections.reproduction(scores, command)}
</main>
<div id="tip" aria-hidden="true" hidden></div>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""
