"""`report.html`: one file that needs no network. Only choosing and sorting need scripts.

Every value is escaped as a template writes it. The only exceptions are wrapped in `Markup`: our own script and
styles, the SVG that matplotlib has escaped, and the output of another template.
"""

import base64
import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape

from .._scores import Scores, Section, analysis_of, reading, sentences
from .._scores.data import clip, signed
from .._scores.data_set import data_set_found
from .._scores.intervention import intervention_of
from .affected import most_affected_examples
from .effects import ListedEffects
from .figures import figures
from .folders import without_folders
from .graph import PageGraph
from .images import image_sections
from .tokens import example_tokens, how_to_read_attention

# A browser may end a line at the hyphen of `7.8e-06` or of `8.6->q.9.9`, and each half would then be misread.
_UNBREAKABLE = re.compile(r"(?<!\S)(\S{0,15}(?:\de-\d|->)\S{0,15})(?!\S)")


def _unbroken(text: str) -> Markup:
    """Escape a text, and keep each number and each edge's name on one line."""
    pieces = [escape(piece) for piece in _UNBREAKABLE.split(text)]
    pieces[1::2] = [Markup('<span class="whole">{}</span>').format(piece) for piece in pieces[1::2]]
    return Markup().join(pieces)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"clip": clip, "format_as": format, "signed": signed, "unbroken": _unbroken}
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}


def page(scores: Scores, command: str | None) -> str:
    scores, command = without_folders(scores, command)
    analysis, effects = analysis_of(scores), ListedEffects(scores)
    sections = [*image_sections(scores), *analysis.sections(scores)]
    styles, script, graph = [_asset("page.css")], _asset("page.js"), None
    if (edges := analysis.graph(scores)) is not None:
        graph = PageGraph(edges, intervention_of(scores).verb.gerund, only_named="only" in scores.settings)
        styles.append(_asset("graph.css"))
        script += _asset("graph.js")

    return _TEMPLATES.get_template("page.html").render(
        title=analysis.heading(scores),
        subtitle=analysis.subtitle(scores),
        opening=analysis.opening(scores),
        conclusion=analysis.conclusion(scores),
        warnings=reading.warnings(scores),
        findings=[*data_set_found(scores.settings), *analysis.findings(scores)],
        explanations=analysis.explanations(scores),
        graph=graph,
        figures=figures(scores),
        effects=effects,
        examples_heading=analysis.examples_heading(scores),
        affected=most_affected_examples(scores, [row.cell for row in effects.rows]),
        how_to_read_attention=how_to_read_attention(scores),
        how_to_read_names=sentences.names(scores),
        why_zeros=sentences.zeros(scores, analysis.reasons_for_zeros(scores)),
        tokens=example_tokens(scores),
        sections=sections,
        render=_render,
        version=scores.settings.get("version"),
        earlier_commands=[
            (words, _with_revision(earlier, settings)) for words, earlier, settings in analysis.earlier_runs(scores)
        ],
        command=_with_revision(command, scores.settings),
        settings=[(name, _as_text(value)) for name, value in scores.settings.items()],
        style=Markup("\n".join([*styles, *(section.style for section in sections)])),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text("utf-8")


def _render(section: Section) -> Markup:
    return Markup(_TEMPLATES.from_string(section.template).render(section.values))


def _with_revision(command: str | None, settings: Mapping[str, Any]) -> str | None:
    """Pin one of our commands to the model's revision, so that it gives the same numbers later."""
    revision = settings.get("revision")
    if command and command.startswith("headgate ") and revision and "--revision" not in command:
        return f"{command} --revision {shlex.quote(str(revision))}"
    return command


def _as_text(setting: object) -> str:
    return setting if isinstance(setting, str) else json.dumps(setting, default=str, ensure_ascii=False)
