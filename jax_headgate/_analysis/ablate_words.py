"""What is said and stored of sets of heads that were ablated together."""

import numpy as np

from .._scores import Analysis, Column, Finding, ScoreData, register
from .._scores.columns import Columns
from .._scores.data import clip, signed
from .._scores.intervals import ratio_remark
from .._scores.intervention import intervention_of
from .._scores.reading import counted
from .verdicts import in_that_direction, is_matched

_MOST_CONTROLS_FOUND = 12


class NamedSetsAnalysis(Analysis):
    """Each effect is that of a set of gates. There are so few that `run.json` repeats them."""

    def headline_numbers(self, scores: ScoreData) -> dict[str, object]:
        return {"effect": scores.effect.squeeze(), "stderr": scores.stderr.squeeze(), "sets": scores.labels}


class Ablate(NamedSetsAnalysis):
    name = "ablate"
    title = "Effect of sets of {unit}s"
    ablated = "In each trial, a set of {unit}s"
    format_version = 1

    def what_was_ablated(self, scores: ScoreData) -> str:
        if scores.settings.get("keep") is not None:
            return f"Every {scores.layout.unit} but those named"
        return super().what_was_ablated(scores)

    def direction(self, scores: ScoreData) -> list[str]:
        if not _faithfulness(scores):
            return super().direction(scores)
        # Its zero is with every gate at 0, whatever gates the sets have.
        none = f"with every {scores.layout.unit} {intervention_of(scores).at_gate_zero.verb.past}"
        scale = f"Faithfulness puts the metric on a scale from 0, {none}, to 1, at the baseline."
        return [*super().direction(scores), scale]

    def method(self, scores: ScoreData) -> list[str]:
        if not (count := len(random_effects(scores))):
            return super().method(scores)
        control = f"As a control, the same was done along {counted(count, 'random direction')} of the same length."
        return [*super().method(scores), control]

    def conclusion(self, scores: ScoreData) -> str:
        random, sizes = random_effects(scores), np.where(np.isfinite(scores.effect), np.abs(scores.effect), 0)
        if not len(random) or not sizes.any():
            return super().conclusion(scores)
        largest = int(sizes.argmax())
        effect, draws = scores.effect[largest], random[:, largest]
        if is_matched(effect, draws):
            verdict = "so one of them does at least as much"
        elif np.isfinite(draws).all():
            verdict = f"so none of them does as much{in_that_direction(effect, draws)}"
        else:
            verdict = "which is not finite, and so allows no verdict"
        control = f"In the trial with the largest effect, random directions give {_mean_and_range(draws)}, {verdict}."
        return f"{super().conclusion(scores)} {control}"

    def findings(self, scores: ScoreData) -> list[Finding]:
        values, remarks = _faithfulness(scores), _interval_remarks(scores, ".3g")
        found = [Finding("faithfulness", f"{values[0]:.4g}{remarks[0]}")] if len(values) == 1 else []
        return [*found, *_controls_found(scores), *super().findings(scores)]

    def csv_columns(self, scores: ScoreData) -> Columns:
        values, random = _faithfulness(scores), random_effects(scores)
        columns: Columns = {"faithfulness": list(values)} if values else {}
        if len(random):
            summaries = {"random_mean": random.mean(0), "random_min": random.min(0), "random_max": random.max(0)}
            columns |= {name: summary.tolist() for name, summary in summaries.items()}
        return columns

    def page_columns(self, scores: ScoreData) -> list[Column]:
        values, random, columns = _faithfulness(scores), random_effects(scores), []
        if values:
            remarks = _interval_remarks(scores, "z.2f", brief=True)
            columns.append(Column("Faithfulness", values, [f"{v:z.3f}{remark}" for v, remark in zip(values, remarks)]))
        if len(random):
            columns.append(Column("Random directions", random.mean(0).tolist(), list(map(_mean_and_range, random.T))))
        return columns


def random_effects(scores: ScoreData) -> np.ndarray:
    """Return the effects of steering along random directions, as `(controls, sets)`. There may be no controls."""
    return np.array(scores.details.get("random_effects", ()), float).reshape(-1, scores.effect.size)


def _controls_found(scores: ScoreData) -> list[Finding]:
    """Say what random directions did in place of each of the first few sets."""
    random = random_effects(scores)
    if not len(random):
        return []
    controls = counted(len(random), "random direction")
    if len(scores.labels) == 1:
        return [Finding(f"effect of {controls}", _mean_and_range(random[:, 0]))]
    shown = zip(scores.labels[:_MOST_CONTROLS_FOUND], random.T)
    return [Finding(f"{controls}, {clip(label, 60)}", _mean_and_range(draws)) for label, draws in shown]


def _mean_and_range(draws: np.ndarray) -> str:
    mean = signed(draws.mean(), 4)
    if draws.min() == draws.max():
        return mean
    return f"{mean} (from {signed(draws.min(), 4)} to {signed(draws.max(), 4)})"


def _interval_remarks(scores: ScoreData, form: str, brief: bool = False) -> list[str]:
    """Write what follows each set's faithfulness."""
    details = scores.details
    if "denominator_interval" not in details:
        # Earlier releases stored intervals that are far too narrow wherever the denominator is in doubt.
        return [""] * len(_faithfulness(scores))
    of_denominator = details["denominator_interval"]
    return [ratio_remark(interval, of_denominator, form, brief) for interval in details["faithfulness_interval"]]


def _faithfulness(scores: ScoreData) -> list[float]:
    """List the faithfulness of each set, if that was asked for."""
    return np.array(scores.details.get("faithfulness", ()), float).ravel().tolist()


ABLATE = register(Ablate())
