"""What a report says of generated texts, how it shows them side by side, and the file that holds them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._metrics import Metric
from .._parts import Layout
from .._scores import Column, Finding, ScoreData, Section, reading, register, sentences
from .._scores.analysis import FileWriter
from .._scores.columns import Columns
from .._scores.data import clip
from .._scores.sheets import as_csv, without_formula
from .ablate_words import NamedSetsAnalysis
from .text_metrics import HAS_ANSWER, IS_UNCHANGED
from .verdicts import against_controls

TEXTS_FILE = "texts.csv"
_MOST_PROMPTS_SHOWN = 200
_MOST_STRENGTHS_TOLD = 8
_LONGEST_NAMES = 120

_TEXTS = """
<p class="hint">{% if max_new_tokens %}A text is cut off at {{ max_new_tokens }} tokens. {% endif %}
{% if stops %}It ends before {{ stops | join(" or ") | clip(200) }}.{% endif %}
{% if is_cut %}These are the first {{ rows | length }}; texts.csv has all.{% endif %}
</p>
{% for number, prompt, answers, wrong_answers, cards in rows %}
<article>
<h3>Row {{ number }}.
{%- if answers %} Answer: {{ answers | map("trim") | join(" or ") | clip(200) }}.{% endif %}
{%- if wrong_answers %} Wrong answer: {{ wrong_answers | map("trim") | join(" or ") | clip(200) }}.{% endif %}</h3>
<p class="prompt">{{ prompt | clip(600) }}</p>
<div class="cards">
{% for card in cards %}
<div class="card {{ card.outcome }}">
<b>{{ card.name | clip(120) }}</b>
<div class="written">{{ card.text }}</div>
{% if card.verdict %}
<strong>{{ card.verdict }}</strong>
{% endif %}
<span class="hint">{{ card.notes | join(", ") }}</span>
</div>
{% endfor %}
</div>
</article>
{% endfor %}
"""
_TEXTS_STYLE = """
article .prompt { margin: 0 0 0.4rem; }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(15rem, 1fr)); gap: 0.5rem; }
.card { padding: 0.4rem 0.6rem; border-left: 4px solid var(--rule); background: var(--shade); }
.card b { color: var(--soft); font-size: 0.85rem; }
.card strong { color: var(--outcome); font-size: 0.85rem; }
.card.hit { --outcome: var(--green); border-color: var(--green); }
.card.miss { --outcome: var(--red); border-color: var(--red); }
@media print { .cards { grid-template-columns: repeat(auto-fit, minmax(10rem, 1fr)); } }
"""


class _Card(NamedTuple):
    """The text that one set of gates gave for one prompt."""

    name: str
    text: str
    notes: list[str]
    outcome: str
    """The class of the card: "hit" or "miss" if the prompt has an answer, and otherwise empty."""
    verdict: str


class Generate(NamedSetsAnalysis):
    name = "generate"
    title = "Text written without some {unit}s"
    ablated = "At every token of the prompt and of the new text, a set of {unit}s"
    meaning = "An effect is that share after the change, minus the unchanged model's share."
    format_version = 2
    needed_details = ("rates", "texts", "ended", "answers")

    def heading(self, scores: ScoreData) -> str:
        if "strength" not in scores.settings:
            return super().heading(scores)
        return reading.with_unit("Text written with some {unit}s {ablated}", scores)

    def method(self, scores: ScoreData) -> list[str]:
        if "random_directions" in scores.settings:
            control = "A control makes the same change along random directions of the same length."
        else:
            control = f"A control makes the same change to as many other {scores.layout.unit}s, drawn at random."
        aim = (
            f"The model wrote a text for each {sentences.input_noun(scores)} with nothing changed, then with the "
            "change, and then under each control."
        )
        return [aim, *super().method(scores), control]

    def what_was_ablated(self, scores: ScoreData) -> str:
        if not scores.settings.get("new_tokens_only"):
            return super().what_was_ablated(scores)
        return reading.with_unit("At each new token, but at none of the prompt, a set of {unit}s", scores)

    def metric(self, scores: ScoreData) -> Metric:
        return IS_UNCHANGED if scores.settings.get("metric") == IS_UNCHANGED.name else HAS_ANSWER

    def direction(self, scores: ScoreData) -> list[str]:
        if self.metric(scores) is not IS_UNCHANGED:
            return super().direction(scores)
        # A text that has changed may be better or worse, so this sign says nothing of help or harm.
        return ["No effect can be positive. The more negative one is, the more of the texts have changed."]

    def conclusion(self, scores: ScoreData) -> str:
        strengths = scores.settings.get("strength")
        n_strengths = len(strengths) if strengths else 1
        # The first axis has the named parts and then each control, and the second has the strengths.
        effects = scores.per_example.reshape(-1, n_strengths, len(scores.examples))
        changed = np.reshape(_count_changed(scores), (-1, n_strengths))
        at = _strength_to_judge(effects)

        own, *of_controls = changed[:, at].tolist()
        controls = "the control" if len(of_controls) == 1 else "the controls"
        count = (
            f"{own:,} of the {reading.counted(len(scores.examples), 'text')} changed, against "
            f"{sentences.listed(list(map(str, of_controls)))} under {controls}."
        )
        if strengths:
            rates = self._rates_by_strength(scores)
            furthest = ", where the change and the controls differ most" if n_strengths > 1 else ""
            count = f"At strength {strengths[at]:g}{furthest}, {count}"
        else:
            rates, count = self._rates(scores), f"In all, {count}"
        verdict = against_controls(effects[0, at], effects[1:, at], n_looks=n_strengths)
        if n_strengths > 1:
            verdict += " No other strength is judged."
        return f"{rates} {count} {verdict}"

    def _rates(self, scores: ScoreData) -> str:
        whole, chosen, *controls = (f"{rate:.0%}" for rate in scores.details["rates"].values())
        names, unit = _names_changed(scores), scores.layout.unit
        random = f"without as many random {unit}s, {' and '.join(controls)}"
        if self.metric(scores) is IS_UNCHANGED:
            return f"Without {names}, {chosen} of the texts stay the same; {random} do."
        answer = _answer_sought(scores)
        return f"With every {unit}, {whole} of the texts contain {answer}. Without {names}, {chosen} do; {random}."

    def _rates_by_strength(self, scores: ScoreData) -> str:
        strengths, names = scores.settings["strength"], _names_changed(scores)
        whole, *rates = scores.details["rates"].values()
        chosen, *controls = np.reshape(rates, (-1, len(strengths)))
        if self.metric(scores) is IS_UNCHANGED:
            opening = "The share of texts that stay the same"
        else:
            opening = f"Of the unchanged model's texts, {whole:.0%} contain {_answer_sought(scores)}. That share"
        kind = "directions" if "random_directions" in scores.settings else f"{scores.layout.unit}s"
        random = f"random {kind}" if len(controls) == 1 else f"the mean of {len(controls)} controls of random {kind}"

        told = list(zip(strengths, chosen, np.mean(controls, axis=0)))[:_MOST_STRENGTHS_TOLD]
        listed = ", ".join(f"{own:.0%} ({other:.0%}) at strength {strength:g}" for strength, own, other in told)
        more = " The table has the other strengths." if len(told) < len(strengths) else ""
        return f"{opening}, for {names} and in brackets for {random}, is {listed}.{more}"

    def csv_columns(self, scores: ScoreData) -> Columns:
        strengths = scores.settings.get("strength")
        return {"strength": strengths * (len(scores.labels) // len(strengths))} if strengths else {}

    def page_columns(self, scores: ScoreData) -> list[Column]:
        rates, changed = list(scores.details["rates"].values())[1:], _count_changed(scores)
        return [
            Column("Share", rates, [f"{rate:.0%}" for rate in rates], leads=True),
            Column("Texts changed", changed, [f"{count:,} of {len(scores.examples):,}" for count in changed]),
        ]

    def examples_heading(self, scores: ScoreData) -> None:
        return None  # The texts themselves are on the page.

    def findings(self, scores: ScoreData) -> list[Finding]:
        metric, rates = self.metric(scores).name, scores.details.get("rates", {})
        return [Finding(f"{metric}, {name}", f"{rate:.0%}") for name, rate in rates.items()]

    def sections(self, scores: ScoreData) -> list[Section]:
        examples = reading.example_rows(scores)
        answers, wrong_answers = scores.details["answers"], scores.details.get("wrong_answers") or [[]] * len(examples)
        rows = [
            (number, prompt, answers[example], wrong_answers[example], _cards(scores, example))
            for example, (number, prompt) in enumerate(examples[:_MOST_PROMPTS_SHOWN])
        ]
        values = {
            "rows": rows,
            "is_cut": len(rows) < len(examples),
            "max_new_tokens": scores.settings.get("max_new_tokens"),
            "stops": list(map(repr, scores.settings.get("stop", ()))),
        }
        return [Section("Texts", _TEXTS, values, _TEXTS_STYLE)]

    def extra_files(self, layout: Layout) -> dict[str, FileWriter]:
        return {TEXTS_FILE: _texts_file}


def _strength_to_judge(effects: np.ndarray) -> int:
    """Find the strength at which the change is furthest from its controls. Among equals, it has the largest effect."""
    own, *controls = effects.mean(-1, dtype=np.float64)
    distance = np.abs(own - np.mean(controls, axis=0)).round(9)
    return max(range(len(own)), key=lambda strength: (distance[strength], abs(own[strength])))


def _names_changed(scores: ScoreData) -> str:
    names = " ".join(scores.settings.get("heads", ())) or f"the named {scores.layout.unit}s"
    return clip(names, _LONGEST_NAMES)


def _answer_sought(scores: ScoreData) -> str:
    return "the answer before any wrong one" if scores.details.get("wrong_answers") else "the answer"


def _count_changed(scores: ScoreData) -> list[int]:
    """Count, for each trial, the texts that are not those of the unchanged model."""
    unchanged, *trials = scores.details["texts"]
    return [sum(text != own for text, own in zip(texts, unchanged)) for texts in trials]


def _cards(scores: ScoreData, example: int) -> list[_Card]:
    """Make a card for each set of gates. The first is the unchanged model's."""
    details, cards = scores.details, list[_Card]()
    # A hit is read from the stored numbers, so that it agrees with the rates whichever release found those.
    baseline = scores.baseline_per_example[example]
    values = [baseline, *(baseline + scores.per_example[:, example])]
    for trial, name in enumerate(details["rates"]):
        text, notes = details["texts"][trial][example], []
        if not text:
            notes.append("empty")
        if cards:
            notes.append("unchanged" if text == cards[0].text else "changed")
        if not details["ended"][trial][example]:
            notes.append("cut off")

        if not details["answers"][example]:
            outcome, verdict = "", ""
        elif values[trial] > 0.5:
            outcome, verdict = "hit", "\N{CHECK MARK} has the answer"
        elif "verdicts" in details and details["verdicts"][trial][example] == "wrong":
            outcome, verdict = "miss", "\N{BALLOT X} gives a wrong answer"
        else:
            outcome, verdict = "miss", "\N{BALLOT X} lacks the answer"
        cards.append(_Card(name, text, notes, outcome, verdict))
    return cards


def _texts_file(scores: ScoreData) -> bytes:
    """Write a row for each prompt, and a column of texts for each set of gates."""
    details = scores.details
    rows: list[Iterable[object]] = [["row", "prompt", "answer", *details["rates"]]]
    for (number, prompt), answers, *texts in zip(reading.example_rows(scores), details["answers"], *details["texts"]):
        rows.append([number, *map(without_formula, (prompt, " | ".join(answers), *texts))])
    # The byte order mark makes Excel read the file as UTF-8.
    return "\ufeff".encode() + as_csv(rows, "\r\n")


GENERATE = register(Generate())
