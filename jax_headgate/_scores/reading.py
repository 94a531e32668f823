"""The labels of a result, the rows of its examples, and what is wrong with it. These suit every analysis."""

from typing import NamedTuple

import numpy as np

from .._metrics import Metric, Quantity, metric_of, quantity_titled
from .axes import axes_of
from .data import ScoreData, clip, studied
from .intervals import holds_zero
from .intervention import intervention_of

LONGEST_MODEL_NAME = 48
_MOST_MESSAGES, _MOST_ROWS_IN_A_MESSAGE = 10, 5


class Finding(NamedTuple):
    """One line of a printed summary, and one entry in the list at the top of a report."""

    name: str
    text: str


def number_found(scores: ScoreData, key: str, name: str) -> list[Finding]:
    """Report `details[key]` if it is a single number, with `details[key + "_interval"]` if there is one."""
    values = np.ravel(scores.details.get(key, ()))
    if len(values) != 1 or values[0] is None:
        return []
    text = f"{values[0]:.4g}"
    low, high = np.ravel(scores.details.get(f"{key}_interval", [None, None]))
    if low is not None:
        text += f" (95% interval {low:.3g} to {high:.3g})"
    return [Finding(name, text)]


def gap_found(scores: ScoreData) -> list[Finding]:
    """Report the gap between the two runs of patching, which divides each effect in the column "of gap"."""
    other = "true input" if intervention_of(scores).restores else "counterfactual"
    found = number_found(scores, "gap", f"gap from the baseline to the {other}")
    if found and holds_zero(scores.details.get("gap_interval", [None, None])):
        [(name, text)] = found
        return [Finding(name, f"{text}; it may be zero, so a share of it has no bounded interval")]
    return found


def counted(count: int, noun: str) -> str:
    """Put a number before a noun.

    >>> counted(1, "head"), counted(1200, "edge")
    ('1 head', '1,200 edges')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def with_article(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"


def with_unit(words: str, scores: ScoreData) -> str:
    """Fill in `{unit}` and `{a_unit}` with the owner of one gate, and `{ablated}` and `{ablating}` with its fate."""
    unit, verb = scores.layout.unit, intervention_of(scores).verb
    return words.format(unit=unit, a_unit=with_article(unit), ablated=verb.past, ablating=verb.gerund)


def quantity_measured(scores: ScoreData, metric: Metric | None) -> Quantity:
    """Find what the metric measured. An early run records only the metric, which may measure several things."""
    title = scores.details.get("task", {}).get("metric")
    if metric is None:
        return quantity_titled(title or str(scores.settings.get("metric") or "metric"))
    if title is None:
        return metric.guess_quantity(scores.baseline_per_example)
    own = {quantity.title: quantity for quantity in metric.quantities}
    return own.get(title) or quantity_titled(title)


def metric_name(scores: ScoreData) -> str:
    """Name what was measured, briefly enough for the label of an axis."""
    return clip(quantity_measured(scores, metric_of(scores.settings)).title, 40)


def subtitle(scores: ScoreData, has_baseline: bool) -> str:
    settings, phrases = scores.settings, []
    if settings.get("model"):
        phrases.append(clip(str(settings["model"]), LONGEST_MODEL_NAME))
    if settings.get("edited_weights"):
        phrases.append("with edited weights")
    intervention = intervention_of(scores)
    if intervention.restores:
        phrases.append("restoring")
    elif intervention.steers:
        phrases.append(f"steering ({settings.get('ablation')})")
    elif settings.get("ablation"):
        phrases.append(f"{settings['ablation']} ablation")
    if intervention.gate and (intervention.steers or "strength" in settings):
        phrases.append(f"strength {1 - intervention.gate:g}")
    elif intervention.gate:
        phrases.append(f"gate {intervention.gate:g}")
    noun = "held-out example" if scores.details.get("held_out") else "example"
    phrases.append(counted(scores.per_example.shape[-1], noun))
    if has_baseline:
        phrases.append(f"baseline {scores.baseline:.4g}")
    return ", ".join(phrases)


def has_decoder(scores: ScoreData) -> bool:
    """Tell whether the result is of a pretrained model with an encoder and a decoder, as T5 and Whisper are."""
    return "model" in scores.settings and any(layer.stack == "cross" for layer in scores.layout.layers)


def example_indices(scores: ScoreData) -> list[int]:
    """List which of the experiment's examples are along the last axis of `per_example`."""
    count, held_out = scores.per_example.shape[-1], scores.details.get("held_out", ())
    return list(held_out) if len(held_out) == count else list(range(count))


def example_rows(scores: ScoreData) -> list[tuple[int, str]]:
    """List the row number and the label of each example along the last axis of `per_example`."""
    indices = example_indices(scores)
    labels = scores.examples if len(scores.examples) == len(indices) else [scores.examples[i] for i in indices]
    if "data_set" in scores.settings:
        return [(scores.settings["data_set"]["rows"][i], label) for i, label in zip(indices, labels)]
    skipped = [entry["row"] for entry in scores.settings.get("skipped_rows", ())]
    numbers = np.setdiff1d(np.arange(1, max(indices, default=0) + len(skipped) + 2), skipped)
    return [(int(numbers[i]), label) for i, label in zip(indices, labels)]


def non_finite(scores: ScoreData) -> list[str]:
    """Write a message for each of the first few NaN or infinite effects, with its name and its rows."""
    rows = [number for number, _ in example_rows(scores)]

    def where(values: np.ndarray) -> str:
        bad = [f"row {rows[i]}" for i in np.flatnonzero(~np.isfinite(values))]
        if not bad:
            return ""
        listed = ", ".join(bad[:_MOST_ROWS_IN_A_MESSAGE])
        n_more = len(bad) - _MOST_ROWS_IN_A_MESSAGE
        return f" on {listed} and {n_more:,} more" if n_more > 0 else f" on {listed}"

    messages = []
    if not np.isfinite(scores.baseline_per_example).all():
        messages.append(f"the baseline is not finite{where(scores.baseline_per_example)}")
    axes = axes_of(scores)
    indices = np.argwhere(studied(scores) & ~np.isfinite(scores.effect) & axes.is_listed())
    for index in map(tuple, indices[:_MOST_MESSAGES].tolist()):
        name, value = axes.name(index), scores.effect[index]
        messages.append(f"the effect of {name} is {value}{where(scores.per_example[index])}")
    if len(indices) > _MOST_MESSAGES:
        messages.append(f"{len(indices) - _MOST_MESSAGES:,} more effects are not finite")
    return messages


def warnings(scores: ScoreData) -> list[str]:
    return [*scores.details.get("warnings", ()), *non_finite(scores)]
