"""How to read a `Scores`: its confidence intervals, what is wrong with it, and the words that describe it."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .scores import Scores

_TITLES = {
    "sweep": "Effect of each head",
    "rank": "Ranking of heads",
    "shapley": "Shapley value of each head",
    "positions": "Effect of each head by position",
    "pairs": "Interactions between heads",
    "ablate": "Effect of sets of heads",
    "circuit": "Circuit",
    "prune": "Pruning",
}
_MAX_MESSAGES = 10


def margin(scores: "Scores") -> np.ndarray:
    """Half the width of each effect's 95% interval. Student's t, since prompt sets are often small."""
    from scipy.special import stdtrit  # type: ignore[import-untyped,unused-ignore]

    return stdtrit(max(scores.per_example.shape[-1] - 1, 1), 0.975) * scores.stderr


def within_noise(scores: "Scores") -> np.ndarray:
    """True where the 95% interval holds zero. False where there is no interval."""
    return np.isfinite(scores.effect) & (np.abs(scores.effect) <= margin(scores))


def studied(scores: "Scores") -> np.ndarray:
    return scores.exact | ~np.isnan(scores.effect)


def size(scores: "Scores") -> np.ndarray:
    """What effects are ordered by: non-finite ones come first, and those not studied last."""
    return np.where(studied(scores), np.nan_to_num(np.abs(scores.effect), nan=np.inf), -1)


def example_rows(scores: "Scores") -> list[tuple[int, str]]:
    """The row number and label of each example along the last axis of `per_example`."""
    count = scores.per_example.shape[-1]
    held_out = scores.details.get("held_out", ())
    indices = list(held_out) if len(held_out) == count else list(range(count))
    labels = scores.examples if len(scores.examples) == count else [scores.examples[i] for i in indices]
    return [(int(i) + 1, label) for i, label in zip(indices, labels)]


def non_finite(scores: "Scores") -> list[str]:
    """A message for each NaN or infinite effect, with its head and rows; the first few, if there are many."""
    rows = [number for number, _ in example_rows(scores)]

    def where(values: np.ndarray) -> str:
        bad = [f"row {rows[i]}" for i in np.flatnonzero(~np.isfinite(values))]
        more = f" and {len(bad) - 5:,} more" if len(bad) > 5 else ""
        return f" on {', '.join(bad[:5])}{more}" if bad else ""

    messages = []
    if not np.isfinite(scores.baseline_per_example).all():
        messages.append(f"the baseline is not finite{where(scores.baseline_per_example)}")
    broken = studied(scores) & ~np.isfinite(scores.effect)
    indices = np.argwhere(np.triu(broken) if scores.axes[0] == "first" else broken)
    for index in map(tuple, indices[:_MAX_MESSAGES].tolist()):
        name, value = scores.name(*index), scores.effect[index]
        messages.append(f"the effect of {name} is {value}{where(scores.per_example[index])}")
    if len(indices) > _MAX_MESSAGES:
        messages.append(f"{len(indices) - _MAX_MESSAGES:,} more effects are not finite")
    return messages


def warnings(scores: "Scores") -> list[str]:
    return [*scores.details.get("warnings", ()), *non_finite(scores)]


def title(scores: "Scores") -> str:
    return _TITLES.get(scores.analysis, scores.analysis)


def subtitle(scores: "Scores") -> str:
    """Such as `gpt2, patch ablation, 32 examples, baseline 2.721`."""
    settings, count = scores.settings, scores.per_example.shape[-1]
    parts = [
        clip(str(settings.get("model") or ""), 48),
        f"{settings['ablation']} ablation" if settings.get("ablation") else "",
        f"{count:,} {'held-out ' * bool(scores.details.get('held_out'))}example{'s' * (count != 1)}",
        f"baseline {scores.baseline:.4g}",
    ]
    return ", ".join(filter(None, parts))


def metric_name(scores: "Scores") -> str:
    return clip(str(scores.settings.get("metric") or "metric"), 40)


def faithfulness_per_set(scores: "Scores") -> np.ndarray | None:
    values = np.ravel(np.array(scores.details.get("faithfulness", ()), float))
    return values if scores.axes[0] == "set" and len(values) == len(scores.effect) else None


def findings(scores: "Scores") -> list[tuple[str, str]]:
    """The details worth a line of their own, as `(name, text)`."""
    details, lines = scores.details, []
    if "heads" in details and scores.analysis in ("circuit", "prune"):
        name = f"heads {'kept' if scores.analysis == 'circuit' else 'removed'} ({len(details['heads'])})"
        lines.append((name, ", ".join(details["heads"]) or "none"))
    for key, name in (
        ("faithfulness", "faithfulness" + " on held-out examples" * bool(details.get("held_out"))),
        ("fit_faithfulness", "faithfulness on fitted examples"),
        ("total", "effect of all these heads together"),
    ):
        values = np.ravel(details.get(key, ()))
        if len(values) == 1 and values[0] is not None:
            lines.append((name, f"{values[0]:.4g}"))
    return lines


def summary(scores: "Scores", k: int = 10) -> str:
    """The baseline, the findings, the `k` largest effects (or a whole curve, in order) and any warnings."""
    lines = [f"{title(scores)}: {subtitle(scores)}", *(f"{name}: {text}" for name, text in findings(scores))]
    sizes, noise = size(scores), within_noise(scores)
    entries = scores.entries()
    if "curve" in scores.details:
        k = len(entries)
    else:
        # After `rank`, an estimate that outranks a measured effect is more often wrong than right.
        entries.sort(key=lambda i: (not scores.exact[i], -sizes[i]))
    table = [("set" if scores.axes[0] == "set" else "head", "effect", "stderr", "")]
    for i in entries[:k]:
        notes = {
            "interaction": scores.axes[0] == "first" and i[0] != i[1],
            "estimated": not scores.exact[i],
            "within noise": noise[i],
        }
        stderr = f"{scores.stderr[i]:.3g}" if np.isfinite(scores.stderr[i]) else "-"
        note = ", ".join(name for name, applies in notes.items() if applies)
        table.append((clip(scores.name(*i), 60), f"{scores.effect[i]:+.4g}", stderr, note))
    a, b, c, _ = (max(map(len, column)) for column in zip(*table))
    lines += [f"{name:<{a}}  {effect:>{b}}  {se:>{c}}  {note}".rstrip() for name, effect, se, note in table]
    if len(entries) > k:
        estimates = sum(not scores.exact[i] for i in entries[k:])
        lines.append(f"and {len(entries) - k:,} more" + (f", {estimates:,} estimated" if estimates else ""))
    return "\n".join(lines + [f"warning: {message}" for message in warnings(scores)])


def clip(text: str, length: int) -> str:
    """Both ends of a long text: a prompt's last words matter most, and a path's too."""
    start = length // 3
    return text if len(text) <= length else f"{text[:start]}...{text[start + 3 - length :]}"
