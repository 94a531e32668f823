"""The usual sentences of a report, for a reader who has never used the tool. They are plain text.

Each is derived from the run's own parts, metric and ablation. An `Analysis` chooses among them, and adds its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._ablations import Steering, ablation_of
from .._ablations.steering import EVERY_PART
from .._ablations.zero import ZERO
from .._metrics import Metric
from .._parts import Point, explain_names, part_of
from .._parts.attention import HEAD, KEY, QUERY, VALUE
from .._parts.selection import EDGE
from .._parts.stream import MLP
from . import reading
from .axes import Index, axes_of
from .data import TIMELINE, ScoreData, clip, exactly_zero, margin, size
from .intervention import Intervention, intervention_of, settings_of_run
from .significance import FALSE_DISCOVERY_RATE

_LONGEST_PROMPT, _LONGEST_ANSWER, _MOST_ANSWERS = 240, 60, 3
HOW_HEADS_READ = (
    "A head reads three times: its query says what it looks for, its key says what each token offers, and its value "
    "is what it takes from the tokens that it finds."
)
NOT_READ = "nothing that the metric reads depends on what was changed"


def input_noun(scores: ScoreData) -> str:
    """Return the word for what the model reads in one row."""
    settings = settings_of_run(scores)
    if not settings.get("model"):
        return "input"
    medium = str(settings.get("medium", "prompt"))
    return "recording" if medium == "audio" else medium


def model(scores: ScoreData) -> str:
    """Say which model was studied, and on how many examples."""
    subject, noun = "a JAX function", "example"
    if name := scores.settings.get("model"):
        subject = f"the model {clip(str(name), 80)}"
        if scores.settings.get("edited_weights"):
            subject += ", with edited weights,"
        noun = "chat prompt" if scores.settings.get("chat") else input_noun(scores)
    if scores.details.get("held_out"):
        noun = f"held-out {noun}"
    return f"This is a study of {subject} on {reading.counted(len(scores.examples), noun)}."


def example(scores: ScoreData) -> list[str]:
    """Quote the first row, with its answers if the run recorded them."""
    task = scores.details.get("task")
    if not task:
        if "metric" not in scores.settings:
            return []
        number, label = reading.example_rows(scores)[0]
        return [f"Row {number} is {quoted(label)}."]

    sides = [*_answers(task, "answers", "answer"), *_answers(task, "wrong_answers", "wrong answer")]
    if not task["prompt"]:
        return [f"Whole sentences are compared. In row {task['row']}, {' and '.join(sides)}."]
    sentence = f"In row {task['row']}, the {input_noun(scores)} is {quoted(task['prompt'])}"
    if sides:
        sentence += f"; {', and '.join(sides)}"
    return [f"{sentence}."]


def _answers(task: Mapping[str, Any], key: str, noun: str) -> list[str]:
    count = task[f"n_{key}"]
    if not count:
        return []
    shown = [quoted(answer, _LONGEST_ANSWER) for answer in task[key][:_MOST_ANSWERS]]
    text = ", ".join(shown)
    if count > len(shown):
        text += f" and {count - len(shown):,} more"
    return [f"the {noun} is {text}" if count == 1 else f"the {noun}s are {text}"]


def what_parts_are(scores: ScoreData) -> list[str]:
    """Explain the kinds of part that were studied, except heads and MLPs, which a reader is taken to know."""
    layers, sentences = scores.layout.layers, []
    parts = set(map(part_of, layers))
    if reading.has_decoder(scores):
        sentences.append(
            f"This model's encoder reads the {input_noun(scores)}, and its decoder writes the answer. Cross heads are "
            "those by which the decoder attends to the encoder's output."
        )
    if "image" in scores.details.get("task", ()):
        sentences.append(
            "The model reads an image as a grid of square patches, each of which is a token. One more token, the class "
            "token, gathers what the model makes of the whole image."
        )
    if scores.layout.unit == "part" and parts >= {HEAD, MLP}:
        sentences.append("The parts that were studied include attention heads and whole MLPs.")
    if scores.layout.unit == EDGE:
        sentences.append(
            "An edge is one connection inside the model: what one head or MLP writes, as a single later one reads it."
        )
    if parts & {QUERY, KEY, VALUE}:
        sentences.append(HOW_HEADS_READ)
    if any(part.point is Point.STREAM and part.is_whole for part in parts):
        sentences.append("The residual stream is the running sum that every layer reads and adds to.")
    if any(layer.of for layer in layers):
        sentences.append(
            "A feature is one entry of a dictionary, such as a sparse autoencoder, which writes one of the model's "
            "activations as a sum of features. Whatever the dictionary misses is kept as it is."
        )
    if any(part.unit == "neuron" for part in parts):
        sentences.append("A neuron is one hidden unit of a layer's MLP.")
    return sentences


def replacement(scores: ScoreData, subject: str) -> list[str]:
    """Say what was done to `subject`, which is a phrase such as "In each trial, one head"."""
    ablation, intervention = ablation_of(scores.settings), intervention_of(scores)
    if ablation is None:
        return []
    stand_in, example = ablation.describe(scores.settings), ""
    if isinstance(ablation, Steering):
        return [f"{subject} was steered: {_times_strength(stand_in, intervention)} was {ablation.fate}."]
    counterfactual = scores.details.get("task", {}).get("counterfactual")
    if counterfactual and ablation.runs_counterfactual:
        example = f", here {quoted(counterfactual)}"
    # Any other ablation computes something from the two runs, and so does more than copy from one to the other.
    only_copies = ablation.changes_only_differences

    sentences, noun = [], input_noun(scores)
    if intervention.restores:
        sentences.append(f"The model ran on a second {noun}, the counterfactual{example}.")
        if only_copies:
            stand_in = f"its value on the true {noun}"
        else:
            stand_in += f", but with the roles of the two {noun}s exchanged"
    elif only_copies:
        stand_in += example
    elif example:
        sentences.append(f"Each {noun} has a second one, its counterfactual{example}.")

    gate = intervention.gate
    factor = "its gate" if gate is None else f"{gate:g}"
    if gate == 0:
        how = f"replaced by {stand_in}"
    elif ablation is ZERO:
        how = f"its output was multiplied by {factor}"
    else:
        how = f"{factor} multiplied the difference between its output and {stand_in}"
    return [*sentences, f"{subject} was {intervention.verb.past}: {how}."]


def _times_strength(phrase: str, intervention: Intervention) -> str:
    if intervention.gate is None:
        return f"{phrase}, times the strength,"
    return phrase if intervention.gate == 0 else f"{phrase}, times {1 - intervention.gate:g},"


def what_the_metric_is(scores: ScoreData, metric: Metric | None) -> str:
    quantity = reading.quantity_measured(scores, metric)
    if "metric" not in scores.settings:
        what = "the number that the function returns for each example"
    elif quantity.meaning is not None:
        what = f"the {quantity.title}: {quantity.meaning}"
    elif metric is not None:
        what = f"the {quantity.title}"
    else:
        what = clip(quantity.title, 40)  # This is the name of a user's function, which takes no article.
    return f"The metric is {what}."


def baseline(scores: ScoreData, metric: Metric | None) -> list[str]:
    """Say what the metric is, and its value with nothing changed."""
    unchanged = "with nothing changed"
    if intervention_of(scores).restores:
        unchanged = "on the counterfactual with nothing restored"
    return [what_the_metric_is(scores, metric), f"Its baseline, {unchanged}, is {scores.baseline:.4g}."]


def gap(scores: ScoreData, has_shares: bool) -> list[str]:
    """Explain the gap between the two runs of patching, if the result has one."""
    size_of_gap, noun = scores.details.get("gap"), input_noun(scores)
    if not size_of_gap:
        return []
    other = f"true {noun}" if intervention_of(scores).restores else "counterfactual"
    text = (
        f"With the {other} as the whole input, the metric is {scores.baseline + size_of_gap:.4g}. The gap is that "
        "minus the baseline."
    )
    if has_shares:
        text += (
            f" An effect's share of the gap says how far its one change moves the metric towards the {other}'s. A "
            "negative share is a move the other way."
        )
    return [text]


def direction(scores: ScoreData, metric: Metric | None, has_colours: bool) -> str:
    """Say what the sign of an effect means, and with `has_colours`, how the plot shows it."""
    intervention = intervention_of(scores)
    if intervention.gate == 1:
        return "A gate of 1 changes nothing, so every effect is zero."
    if metric is not None and metric.is_flat_at_baseline:
        bound = "0" if abs(scores.baseline) < 1e-3 else "its baseline"
        trend = f"The metric cannot fall below {bound}, and the larger an effect"
        if metric.higher_is_better:
            trend = f"The metric cannot rise above {bound}, and the more negative an effect"
        return f"{trend}, the more what was changed matters."

    if (sign := intervention.helpful_sign(metric)) is not None:
        effect = f"A {sign.word} effect ({sign.colour})" if has_colours else f"A {sign.word} effect"
        return f"{effect} means that what was changed helps the model, and a {sign.opposite} one that it harms."
    effect = "A negative effect (red)" if has_colours else "A negative effect"
    plain = f"{effect} means that the change lowered the metric."
    below_one = intervention.at_gate_zero.helpful_sign(metric)
    if below_one is None:
        return plain
    return (
        f"{plain} What helps the model has a {below_one.word} effect with gates below 1, and a {below_one.opposite} "
        "one with gates above 1. For a set that has both, the sign does not tell."
    )


def largest(scores: ScoreData, q_values: np.ndarray, value_word: str, has_shares: bool) -> str:
    """Name the three largest effects, and count the significant ones."""
    axes, sizes = axes_of(scores), size(scores)
    entries = [index for index in axes.entries() if np.isfinite(scores.effect[index])]
    measured = [index for index in entries if scores.exact[index]] or entries
    by_size = sorted((index for index in measured if sizes[index]), key=lambda index: -sizes[index])
    if not by_size:
        return "No effect is both finite and other than zero."

    def called(index: Index, length: int) -> str:
        # A set's label is a phrase, which would run into the sentence.
        caption = axes.caption(index)
        return quoted(caption, length) if " " in caption else clip(caption, length)

    first, *others = by_size[:3]
    effect, half_width = scores.effect[first], margin(scores)[first]
    value = f"{effect:+.3g}"
    if np.isfinite(half_width):
        value += f" (95% interval {effect - half_width:+.3g} to {effect + half_width:+.3g})"
    kind = value_word if scores.exact[first] else f"estimated {value_word}"
    sentences = [f"The largest {kind} is {value}, for {axes.owner(first)} {called(first, 120)}."]
    if has_shares:
        sentences.append(f"That is {effect / scores.details['gap']:z.0%} of the gap.")

    if others:
        named = listed([f"{called(index, 60)} ({scores.effect[index]:+.3g})" for index in others])
        sentences.append(f"Next comes {named}." if len(others) == 1 else f"Next come {named}.")

    n_tested = sum(np.isfinite(q_values[index]) for index in entries)
    if len(entries) > 1 and n_tested:
        count = sum(q_values[index] <= FALSE_DISCOVERY_RATE for index in entries)
        tally = f"Of {len(entries):,} {value_word}s, "
        if n_tested < len(entries):
            tally += f"{n_tested:,} could be tested, and "
        tally += significant(count)
        if count and q_values[first] > FALSE_DISCOVERY_RATE:
            tally += ", but the largest is not"
        sentences.append(f"{tally}.")
    return " ".join(sentences)


def significant(count: int) -> str:
    """Say how many effects are significant, and what that means."""
    if not count:
        return "none is significant: on these examples, chance could explain each"
    return f"{count:,} {'is' if count == 1 else 'are'} significant (unlikely to be chance)"


def names(scores: ScoreData) -> str:
    """Say how to read the names on the page."""
    clauses = explain_names(scores.layout)
    if len({layer.stack for layer in scores.layout.layers}) > 1:
        clauses.append("a word such as encoder or cross names the stack of layers")
    if axes_of(scores).has_positions:
        clauses.append("@ gives the position of a token")
    if timeline := scores.details.get(TIMELINE):
        clauses.append(f"the encoder's tokens are frames of sound, each {timeline['seconds_per_frame']:g} s long")
    if "image" in scores.details.get("task", ()):
        clauses.append("token 0 is the class token, and token r2c5 is the patch in row 2 and column 5")
    return f"In names, {'; '.join(clauses)}. Numbers count from 0."


def reasons_for_zeros(scores: ScoreData, metric: Metric | None) -> list[str]:
    """List the ways in which this run's metric, ablation, positions and parts can make an effect exactly zero."""
    reasons, ablation = [], ablation_of(scores.settings)
    if intervention_of(scores).gate == 1:
        return ["the gate is 1"]
    if metric is not None and metric.is_stepwise:
        reasons.append("the metric counts only right and wrong, and no prompt changed sides")
    if metric is not None and metric.is_flat_at_baseline and metric.higher_is_better:
        reasons.append("a change is too small for float32 to show beside the baseline")
    if ablation is not None and ablation.changes_only_differences:
        reasons.append("what was patched is the same in both prompts, as it is at each token before they first differ")
    if isinstance(ablation, Steering) and set(scores.settings.get("steering", ())) != {EVERY_PART}:
        reasons.append("the steering has no array for a part")
    if any(layer.of for layer in scores.layout.layers):
        reasons.append("a feature already has the value that would replace it, as one that is never active does")
    reasons += reasons_of_positions(scores)
    if any(part_of(layer).point is Point.STREAM for layer in scores.layout.layers):
        reasons.append(NOT_READ)
    return reasons


def reasons_of_positions(scores: ScoreData) -> list[str]:
    if not axes_of(scores).has_positions:
        return []
    return ["a token cannot reach the one that is scored, as in the last layer, or a prompt is too short"]


def zeros(scores: ScoreData, reasons: list[str]) -> str:
    """Say how many effects are exactly zero on every example, and why. This is empty if there are none."""
    count = int((exactly_zero(scores) & axes_of(scores).is_listed()).sum())
    if not count or not reasons:
        return ""
    subject = "1 effect is" if count == 1 else f"{count:,} effects are"
    return f"{subject} exactly zero on every example. That happens where {'; or where '.join(reasons)}."


def listed(items: Sequence[str]) -> str:
    """Join some items as a sentence does.

    >>> listed(["a"]), listed(["a", "b"]), listed(["a", "b", "c"])
    ('a', 'a and b', 'a, b and c')
    """
    return " and ".join([", ".join(items[:-1]), items[-1]]) if len(items) > 1 else "".join(items)


def quoted(text: str, length: int = _LONGEST_PROMPT) -> str:
    return f"\N{LEFT DOUBLE QUOTATION MARK}{clip(text.strip(' '), length)}\N{RIGHT DOUBLE QUOTATION MARK}"
