"""A `Scores` as a table, with a row for each effect."""

from typing import TYPE_CHECKING, Any

from .reading import faithfulness_per_set

if TYPE_CHECKING:
    from .scores import Scores


def columns(scores: "Scores") -> dict[str, list[Any]]:
    """A head takes three columns, because a spreadsheet or `read_csv` would read head `9.10` as 9.1."""
    entries, layout = scores.entries(), scores.layout

    def heads(prefix: str, places: list[tuple[int, int]]) -> dict[str, list[Any]]:
        return {
            f"{prefix}stack": [layout.layers[row].stack for row, _ in places],
            f"{prefix}layer": [layout.layers[row].index for row, _ in places],
            f"{prefix}head": [head for _, head in places],
        }

    if scores.axes[0] == "layer":
        table = heads("", [(i[0], i[1]) for i in entries])
        if len(scores.axes) > 2:
            positions = [int(label) if label.lstrip("-").isdigit() else label for label in scores.labels]
            table["position"] = [positions[i[2]] for i in entries]
    elif scores.axes[0] == "first":
        places = [layout.index(label) for label in scores.labels]
        table = heads("first_", [places[a] for a, _ in entries])
        table |= heads("second_", [places[b] for _, b in entries])
        table["kind"] = ["single" if a == b else "interaction" for a, b in entries]
    else:
        table = {"set": [scores.name(*i) for i in entries]}
    table["effect"] = [float(scores.effect[i]) for i in entries]
    table["stderr"] = [float(scores.stderr[i]) for i in entries]
    if scores.analysis in ("rank", "shapley") or not all(scores.exact[i] for i in entries):
        table["exact"] = ["exact" if scores.exact[i] else "estimated" for i in entries]
    if (faithfulness := faithfulness_per_set(scores)) is not None:
        table["faithfulness"] = [float(faithfulness[i]) for i in entries]
    return table
