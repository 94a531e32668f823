"""What a reader of a study's results should know first."""

import numpy as np

from .._ablations import Ablation, Add
from .._metrics import Answers, Metric
from .rows import describe_rows
from .skipped import warnings_of_skipped
from .study import Study


def warnings_of_study(study: Study, baseline: np.ndarray) -> list[str]:
    """Warn about the prompts, and about a poor `baseline`, which is each example's metric with nothing changed."""
    return warnings_of_prompts(study) + warnings_of_baseline(baseline, study.metric, study.answers, study.ablation)


def warnings_of_baseline(
    baseline: np.ndarray, metric: Metric | None, answers: Answers, ablation: Ablation
) -> list[str]:
    """Warn if the unchanged model's metric on each example shows that it cannot do the task."""
    # A vector is often added to bring about what the model does not do by itself.
    if isinstance(ablation, Add) or metric is None or not np.isfinite(baseline).all():
        return []
    failure = metric.failure(baseline.astype(np.float64), answers)
    if failure is None:
        return []
    return [f"the model may not do this task: {failure}, so head effects may explain nothing"]


def warnings_of_prompts(study: Study) -> list[str]:
    """Say what was done with the prompts that their author may not expect."""
    warnings = list(study.reference_warnings)
    if study.ignores_template:
        warnings.append(
            "this model has a chat template, which these prompts do not use: to make each a user's turn, pass "
            "chat=True, or --chat to the command"
        )
    for note in dict.fromkeys(note for _, note in study.chat_notes):
        warnings.append(describe_rows([each for each in study.chat_notes if each[1] == note]))
    return warnings + warnings_of_skipped(study.skipped, study.n_given_rows)
