"""What a circuit's report says, how its curve is drawn, and what is stored with it."""

import math
from typing import TYPE_CHECKING

from .._parts import Layout
from .._parts.edges import EdgeLayout
from .._scores import Column, Finding, ScoreData, Section, register, sentences
from .._scores.analysis import FileWriter
from .._scores.columns import Columns
from .._scores.drawing import RED
from .._scores.graph import EdgeGraph
from .._scores.graph_json import GRAPH_FILE, IMPORTANCES_FILE, graph_json
from .._scores.intervals import Interval, faithfulness_interval, mean_interval, ratio_remark
from .._scores.intervention import intervention_of
from .._scores.reading import number_found
from .curves import CurveAnalysis, beside_random, how_examples_were_split, whole_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED, _MOST_EDGES_DRAWN, _MOST_LISTED = 10, 60, 1000

_KEPT_IN_ORDER = """
<p class="hint">In the learned order, so that each smaller circuit of the curve is the start of this list.
{% if is_cut %}These are the first {{ names | length | format_as(",") }}; run.json has all.{% endif %}
</p>
<ol id="kept">
{% for name in names %}
<li>{{ name }}</li>
{% endfor %}
</ol>
"""
_LIST_STYLE = "#kept { columns: 15rem; font-size: 0.85rem; list-style-position: inside; padding: 0; }"


class Circuit(CurveAnalysis):
    name = "circuit"
    title = "Circuit"
    ablated = "Every {unit} outside the circuit"
    meaning = (
        "An effect is the metric with every {unit} outside a set {ablated}, minus the baseline. The {unit}s in the set "
        "are said to be kept. Faithfulness puts the metric on a scale from 0, with none kept, to 1, with all; above 1 "
        "is not better than 1."
    )
    format_version = 1
    bulky_details = ("edge_estimates", "edge_turns")
    needed_details = ("heads", "faithfulness", "curve")

    def method(self, scores: ScoreData) -> list[str]:
        # With nothing restored, the model runs on the counterfactual, and so does not do the task.
        aim = "to keep the metric at its baseline" if intervention_of(scores).restores else "for the task"
        search = f"A search looked for a circuit: a small set of {scores.layout.unit}s that is enough {aim}."
        return [search, *super().method(scores), how_examples_were_split(scores, "The circuit was")]

    def what_was_ablated(self, scores: ScoreData) -> str:
        if "only" in scores.settings:
            return f"Every named {scores.layout.unit} outside the circuit"
        return super().what_was_ablated(scores)

    def conclusion(self, scores: ScoreData) -> str:
        details, layout = scores.details, scores.layout
        share = f"{details['faithfulness']:z.0%}{_interval_remark(scores, _chosen_row(scores), 'z.0%')}"
        only = scores.settings.get("only")
        total = f"{layout.size:,}" if only is None else f"{len(layout.indices(only)):,} named"
        count = len(details["heads"])
        keep = "keeps" if count == 1 else "keep"
        text = (
            f"On the held-out examples, {count:,} of the {total} "
            f"{layout.unit}s {keep} {share} of the difference that all of them make to the metric."
        )
        if intervention_of(scores).restores:
            text += " They are the ones that were not restored, so what they keep is the counterfactual's behaviour."
        if intervention_of(scores).steers:
            text += " They are the ones that were not steered, so what they keep is the model's own behaviour."
        if only is not None:
            text += f" The {layout.unit}s that were not named are left alone throughout."
        if (random := details.get("random_faithfulness")) is not None:
            text += f" Random sets of that size keep {random:z.0%} on average."
        return text

    def findings(self, scores: ScoreData) -> list[Finding]:
        unit = scores.layout.unit
        return [
            *_kept(scores),
            *_faithfulness_found(scores),
            *number_found(scores, "random_faithfulness", f"faithfulness of as many random {unit}s"),
            *number_found(scores, "cross_validated_faithfulness", "cross-validated faithfulness, which chose the size"),
            *number_found(scores, "fit_faithfulness", "faithfulness on fitted examples"),
            *number_found(scores, "cmd", "CMD (area between the curve and 1)"),
            *number_found(scores, "cpr", "CPR (area under the curve)"),
            *super().findings(scores),
        ]

    def explanations(self, scores: ScoreData) -> list[str]:
        details, unit = scores.details, scores.layout.unit
        is_restricted = "only" in scores.settings
        searched = f"the named {unit}s" if is_restricted else f"all {unit}s"
        paragraphs = [f"The search puts {searched} in order, and each point of the curve keeps the first so many."]
        chosen_first = scores.labels[_chosen_row(scores) or 0 :] + scores.labels
        if cut := next((label for label in chosen_first if " of the first " in label), None):
            paragraphs[0] += (
                f" A row such as {sentences.quoted(cut)} leaves out those among them that lie on no path from the "
                "input to the output."
            )
        if details.get("cross_validated_faithfulness") is not None:
            paragraphs.append(
                "To cross-validate, the fitted examples were split into groups, and each group was tested with an "
                "order that was learned on the others."
            )
        if "cmd" in details:
            paragraphs.append(
                "CMD and CPR score the whole curve, from 0.1% of the edges to all, as the MIB benchmark does. CMD, the "
                "circuit-model distance, is 0 if every size behaves as the whole model does, so lower is better. CPR, "
                "the circuit performance ratio, is then 1, and is higher if the circuits outdo the model."
            )
            if is_restricted:
                paragraphs[-1] += " Here the sizes count only the named edges, so neither compares with MIB's figures."
        return [*paragraphs, *super().explanations(scores)]

    def sections(self, scores: ScoreData) -> list[Section]:
        return [_section_in_order(scores)] if scores.details.get("heads_are_in_order") else []

    def first_chosen(self, scores: ScoreData) -> int:
        row = _chosen_row(scores)
        return super().first_chosen(scores) if row is None else row

    def file_only_columns(self, scores: ScoreData) -> Columns:
        values = scores.details["curve"]["faithfulness"]
        if len(values) != len(scores.effect):
            return {}
        lows, highs = zip(*(_intervals(scores, row)[0] for row in range(len(values))))
        return {"faithfulness": list(values), "faithfulness_low": list(lows), "faithfulness_high": list(highs)}

    def page_columns(self, scores: ScoreData) -> list[Column]:
        values = scores.details["curve"]["faithfulness"]
        if len(values) != len(scores.effect):
            return []
        texts = [f"{value:z.3f}{_interval_remark(scores, row, 'z.2f', brief=True)}" for row, value in enumerate(values)]
        return [Column("Faithfulness", values, texts)]

    def graph(self, scores: ScoreData) -> EdgeGraph | None:
        effects = _edge_effects(scores)
        return EdgeGraph(scores.layout, effects, _MOST_EDGES_DRAWN, is_circuit=True) if effects else None

    def draw_curve(self, ax: "Axes", scores: ScoreData) -> None:
        details, unit = scores.details, scores.layout.unit
        curve, count, faithfulness = details["curve"], len(details["heads"]), details["faithfulness"]
        beside_random(ax, curve["sizes"], curve["faithfulness"], curve["random"], f"{unit}s in learned order", "sets")
        whole_model(ax, scores, 1)
        label = f"chosen: {count} {unit}s, faithfulness {faithfulness:.2f}"
        ax.plot(count, faithfulness, "*", color=RED, markersize=14, label=label, gid="chosen")
        (low, high), _ = _intervals(scores, _chosen_row(scores))
        if low is not None and high is not None:
            ax.plot([count, count], [low, high], color=RED, linewidth=1)
        if scores.layout.fits_map:
            ax.locator_params("x", integer=True)
        else:
            # Edges and neurons come in thousands, of which a circuit keeps a small share.
            first_tick = 10 ** math.floor(math.log10(max(1, curve["sizes"][1])))
            ax.set_xscale("symlog", linthresh=first_tick, linscale=0.5)
        ax.set(xlabel=_kept_units(scores), ylabel="faithfulness on held-out examples")
        ax.legend(frameon=False, fontsize=8)

    def extra_files(self, layout: Layout) -> dict[str, FileWriter]:
        return {GRAPH_FILE: _graph_file, IMPORTANCES_FILE: _importances_file} if isinstance(layout, EdgeLayout) else {}


def _chosen_row(scores: ScoreData) -> int | None:
    """Find the index in `effect` of the set that was settled on."""
    sizes, n_kept = scores.details.get("curve", {}).get("sizes", []), len(scores.details.get("heads", ()))
    return sizes.index(n_kept) if n_kept in sizes[: len(scores.effect)] else None


def _intervals(scores: ScoreData, row: int | None) -> tuple[Interval, Interval]:
    """Find the intervals of one row's faithfulness, and of its denominator.

    They come from the effects, since the interval that earlier releases stored may be far too narrow.
    """
    if row is None or len(scores.details["curve"]["sizes"]) != len(scores.effect):
        return [None, None], [None, None]
    sizes = scores.details["curve"]["sizes"]
    # Keeping none has a faithfulness of 0 by definition, and its effect is the denominator of all the others.
    if sizes[0] != 0 or sizes[row] == 0:
        return [None, None], [None, None]
    none = scores.per_example[0]
    return faithfulness_interval(scores.per_example[row], none), mean_interval(none)


def _interval_remark(scores: ScoreData, row: int | None, form: str, brief: bool = False) -> str:
    return ratio_remark(*_intervals(scores, row), form, brief)


def _faithfulness_found(scores: ScoreData) -> list[Finding]:
    if (value := scores.details.get("faithfulness")) is None:
        return []
    remark = _interval_remark(scores, _chosen_row(scores), ".3g")
    return [Finding("faithfulness on held-out examples", f"{value:.4g}{remark}")]


def _kept_units(scores: ScoreData) -> str:
    intervention = intervention_of(scores)
    fate = f"not {intervention.verb.past}" if intervention.restores or intervention.steers else "kept"
    return f"{scores.layout.unit}s {fate}"


def _kept(scores: ScoreData) -> list[Finding]:
    """List what the circuit keeps. Of its edges, only the largest are named, and of its neurons, the first."""
    if "heads" not in scores.details:
        return []
    names = scores.details["heads"]
    heading = f"{_kept_units(scores)} ({len(names):,})"
    if edges := _largest_edges(scores):
        names = [name for name, _ in edges[:_MOST_NAMED]]
        if len(edges) > _MOST_NAMED:
            names.append("and smaller ones")
    elif scores.details.get("heads_are_in_order") and len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], "and later ones"]
    return [Finding(heading, ", ".join(names) or "none")]


def _section_in_order(scores: ScoreData) -> Section:
    names = scores.details["heads"]
    values = {"names": names[:_MOST_LISTED], "is_cut": len(names) > _MOST_LISTED}
    return Section(f"The {scores.layout.unit}s that are kept", _KEPT_IN_ORDER, values, _LIST_STYLE, follows_table=True)


def _edge_effects(scores: ScoreData) -> dict[str, float]:
    """Return the measured effect of each kept edge. A circuit of heads or other parts has none."""
    return dict(zip(scores.details["heads"], scores.details.get("edge_effects", ())))


def _largest_edges(scores: ScoreData) -> list[tuple[str, float]]:
    return sorted(_edge_effects(scores).items(), key=lambda edge: (math.isnan(edge[1]), -abs(edge[1])))


def _graph_file(scores: ScoreData) -> bytes | None:
    if "edge_estimates" not in scores.details:
        return None
    estimates = dict(zip(scores.layout.names, scores.details["edge_estimates"]))
    return graph_json(scores.layout, estimates | _edge_effects(scores), _edges_left_on(scores))


def _importances_file(scores: ScoreData) -> bytes | None:
    """Score the edges by the learned order, from the number of edges for the first down to 1 for the last.

    All scores are positive, so the order is the same whether or not the evaluator takes absolute values. A sum of
    such scores would mean nothing, so the nodes have none.
    """
    if "edge_turns" not in scores.details:
        return None
    layout = scores.layout
    importances = {name: float(layout.size - turn) for name, turn in zip(layout.names, scores.details["edge_turns"])}
    return graph_json(layout, importances, _edges_left_on(scores), score_nodes=False)


def _edges_left_on(scores: ScoreData) -> set[str]:
    """List the edges that were on when faithfulness was measured: the circuit's, and all that are outside `only=`."""
    layout, left_on = scores.layout, set(scores.details["heads"])
    if "only" in scores.settings:
        left_on |= set(layout.names) - {layout.name(*index) for index in layout.indices(scores.settings["only"])}
    return left_on


CIRCUIT = register(Circuit())
