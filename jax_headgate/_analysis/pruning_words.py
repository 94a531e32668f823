"""What the report of a pruning says, and how its curve is drawn."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from .._parts import part_of
from .._parts.attention import HEAD
from .._scores import Analysis, Finding, ScoreData, Section, reading, register
from .._scores.drawing import LITERAL, drawable
from .._scores.intervention import intervention_of
from .curves import CurveAnalysis, beside_random, how_examples_were_split, whole_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROUNDS = """
<p class="hint">Round by round, the least important first. Importance is scored again after each.</p>
<ol id="rounds">
{% for names, metric in rounds %}
<li>Round {{ loop.index }}: {{ names }}
<span class="hint">(the metric is then {{ metric | format_as(".4g") }})</span></li>
{% endfor %}
</ol>
"""
_ROUNDS_STYLE = "#rounds { padding: 0; list-style: none; }"
_KEPT = """
<table id="kept" class="plain">
<thead><tr><th>Layer</th><th>Part</th><th>Before</th><th>After</th></tr></thead>
{% for layer, part, before, after in rows %}
<tr><td>{{ layer }}</td><td>{{ part }}</td>
<td>{{ before | format_as(",") }}</td><td>{{ after | format_as(",") }}</td></tr>
{% endfor %}
</table>
"""
# A list of neurons would fill pages, so no more names than this are written out in one place.
_MOST_NAMES = 400


class Pruning(CurveAnalysis):
    name = "prune"
    title = "Pruning"
    ablated = "In each round, a further set of {unit}s"
    format_version = 1
    needed_details = ("heads", "curve")

    def method(self, scores: ScoreData) -> list[str]:
        aim = f"This run looked for the {scores.layout.unit}s that matter least."
        return [aim, *super().method(scores), how_examples_were_split(scores, f"The {scores.layout.unit}s were")]

    def conclusion(self, scores: ScoreData) -> str:
        curve = scores.details["curve"]
        share = f"{curve['fractions'][-1]:.0%}"
        if "only" in scores.settings:
            share += f" of the {len(scores.layout.indices(scores.settings['only'])):,} that were named"
        without = intervention_of(scores).verb.gerund.capitalize() if _removes_nothing(scores) else "Without"
        chosen = reading.counted(len(scores.details["heads"]), f"least important {scores.layout.unit}")
        text = (
            f"{without} the {chosen} ({share}), the metric is {curve['metric'][-1]:.3g} on examples that played no "
            "part in the choice."
        )
        if len(curve["random"]):
            text += f" {without} as many random ones, it is {np.mean(curve['random'], axis=0)[-1]:.3g} on average."
        return text

    def findings(self, scores: ScoreData) -> list[Finding]:
        if "heads" not in scores.details:
            return super().findings(scores)
        names = scores.details["heads"]
        removed = Finding(f"{_removed_units(scores)} ({len(names):,})", _listed(names) or "none")
        return [removed, *self._how_chosen(scores), *super().findings(scores)]

    def _how_chosen(self, scores: ScoreData) -> list[Finding]:
        """Say how the order was found, if the metric has no gradient to find it by."""
        if scores.details.get("by_ablating"):
            return [Finding("chosen by", "exact effects, since the metric has no gradient at the baseline")]
        # Earlier releases followed the gradient of any metric.
        metric = self.metric(scores)
        if metric is not None and metric.is_flat_at_baseline:
            return [Finding("chosen by", "a gradient that was only rounding error at the baseline: run this again")]
        return []

    def sections(self, scores: ScoreData) -> list[Section]:
        curve, names = scores.details["curve"], scores.details["heads"]
        # The curve records the fraction that was gone after each round, and its last point has all of `names`.
        ends = np.round(np.array(curve["fractions"]) / curve["fractions"][-1] * len(names)).astype(int).tolist()
        rounds = [
            (_listed(names[start:stop]), metric) for start, stop, metric in zip(ends, ends[1:], curve["metric"][1:])
        ]
        return [Section(f"Order of {_removal(scores)}", _ROUNDS, {"rounds": rounds}, _ROUNDS_STYLE)]

    def draw_curve(self, ax: "Axes", scores: ScoreData) -> None:
        from matplotlib.ticker import PercentFormatter

        curve = scores.details["curve"]
        beside_random(
            ax, curve["fractions"], curve["metric"], curve["random"], "least important first", _removal(scores)
        )
        whole_model(ax, scores, scores.baseline)
        ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        ax.locator_params("x", steps=[1, 2, 5, 10])
        removed = _removed_units(scores)
        ax.set_xlabel(f"named {removed}" if "only" in scores.settings else removed)
        ax.set_ylabel(f"{drawable(reading.metric_name(scores))} on held-out examples", **LITERAL)
        ax.legend(frameon=False, fontsize=8)


class PruningToFlops(Analysis):
    """The first effect is that of the pruned and rescaled model. The other two are there to compare it with."""

    name = "prune_to_flops"
    title = "Pruning to a share of the arithmetic"
    ablated = "In each trial, a set of {unit}s"
    own_order = "The pruned model first"
    needed_details = ("heads", "scales", "flops", "kept")
    bulky_details = ("heads", "scales")

    def method(self, scores: ScoreData) -> list[str]:
        aim = (
            "This run made a smaller model that does less arithmetic. It removed the parts that matter least for what "
            "they cost, and rescaled the outputs of the others by factors that make up for the loss."
        )
        return [aim, how_examples_were_split(scores, "The parts and the factors were")]

    def conclusion(self, scores: ScoreData) -> str:
        rescaled, removed, random = scores.baseline + scores.effect
        return (
            f"The pruned model does {scores.details['flops']:.1%} of the layers' arithmetic. On the held-out examples, "
            f"its metric is {rescaled:.3g}, and the whole model's is {scores.baseline:.3g}. With no rescaling it "
            f"would be {removed:.3g}, or {random:.3g} if as many had been drawn at random from each layer."
        )

    def findings(self, scores: ScoreData) -> list[Finding]:
        if not all(name in scores.details for name in self.needed_details):
            return super().findings(scores)
        before: Counter[str | None] = Counter()
        after: Counter[str | None] = Counter()
        for layer, count in zip(scores.layout.layers, scores.details["kept"]):
            before[part_of(layer).unit] += len(layer.heads)
            after[part_of(layer).unit] += count
        found = [Finding("arithmetic kept", f"{scores.details['flops']:.1%} of the layers'")]
        found += [Finding(f"{unit}s kept", f"{after[unit]:,} of {before[unit]:,}") for unit in before]
        if scales := scores.details["scales"].values():
            found.append(
                Finding("rescaled", f"{len(scales):,}, by factors from {min(scales):.3g} to {max(scales):.3g}")
            )
        return found

    def sections(self, scores: ScoreData) -> list[Section]:
        rows = [
            (replace(layer, part=HEAD.name).name, f"{layer.part}s", len(layer.heads), count)
            for layer, count in zip(scores.layout.layers, scores.details["kept"])
        ]
        return [Section("What each layer keeps", _KEPT, {"rows": rows}, follows_table=True)]

    def check_comparable(self, scores: ScoreData) -> None:
        raise ValueError("a pruning's effects are of sets of its own choosing: compare sweeps instead")


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMES])
    return text if len(names) <= _MOST_NAMES else f"{text} and {len(names) - _MOST_NAMES:,} more"


def _removes_nothing(scores: ScoreData) -> bool:
    intervention = intervention_of(scores)
    return intervention.restores or intervention.steers


def _removed_units(scores: ScoreData) -> str:
    fate = intervention_of(scores).verb.past if _removes_nothing(scores) else "removed"
    return f"{scores.layout.unit}s {fate}"


def _removal(scores: ScoreData) -> str:
    return intervention_of(scores).verb.gerund if _removes_nothing(scores) else "removal"


PRUNING = register(Pruning())
PRUNING_TO_FLOPS = register(PruningToFlops())
