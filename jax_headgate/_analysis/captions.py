"""Write a few words for each of two runs, on what sets it apart from the other."""

from typing import Any

from .._scores import Scores, analysis_of
from .._scores.data import clip
from .._support.digest import short_digest
from .provenance import Provenance

LONGEST_VALUE = 28
_PLACES = "first", "second"
_OF_THE_MODEL = "model", "revision"
_OF_THE_QUESTION = "ablation", "steering", "prompts", "dtype", "chat", "chat_options", "bos", "reference", "analysis"
_OF_THE_ROWS = "shots", "pair", "keep_correct", "sample", "seed"
_OF_THE_GATES = "parts", "tie", "strength"


def captions(first: Scores, second: Scores, same_examples: bool) -> list[str]:
    """Name the first setting in which the runs differ, as in `first (ablation: zero)` and `second (ablation: mean)`.

    A setting that is only another name for the same model, or for the same prompts, is used only if no other differs.
    """
    runs = first, second
    settings: list[dict[str, Any]] = [{"analysis": run.analysis, "parts": ["head"], **run.settings} for run in runs]
    for own in settings:
        if "steering" in own:
            own["steering"] = short_digest(own["steering"])[:8]
        drawn = own.get("data_set", {})
        own["rows"] = ", ".join(f"{step} {drawn[step]}" for step in _OF_THE_ROWS if step in drawn) or "all"
    of_analyses = [name for run in runs for name in analysis_of(run).distinguishing_settings]
    names = [*_OF_THE_MODEL, "weights", "arrays", *_OF_THE_QUESTION, *of_analyses, *_OF_THE_GATES, "rows", "labels"]
    mere_names = {"prompts"} if same_examples else set()

    models = [Provenance.of(run).model for run in runs]
    if not all(models):
        # An early run has no digest of its weights, but a commit on the hub is as good.
        if settings[0].get("revision") and settings[0]["revision"] == settings[1].get("revision"):
            mere_names.add("model")
    elif models[0]["weights"] == models[1]["weights"]:
        mere_names.update(_OF_THE_MODEL)
    elif models[0].get("edited") != models[1].get("edited"):
        names.insert(0, "weights")
        for own, model in zip(settings, models):
            own["weights"] = "edited" if model.get("edited") else "as loaded"
    else:
        # A digest that includes the examples does not show that the weights differ.
        name = "arrays" if any(model.get("holds_examples") for model in models) else "weights"
        for own, model in zip(settings, models):
            own[name] = model["weights"][:8]

    for name in sorted(names, key=mere_names.__contains__):
        values = [own.get(name) for own in settings]
        if _differ(*values):
            return [f"{place} ({name}: {clip(str(value), LONGEST_VALUE)})" for place, value in zip(_PLACES, values)]
    return list(_PLACES)


def _differ(one: object, other: object) -> bool:
    """Compare two settings. A list of names is the same in any order."""
    if isinstance(one, list) and isinstance(other, list):
        return set(map(str, one)) != set(map(str, other))
    return one != other
