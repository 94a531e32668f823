"""What a reader of a study's results should know first."""

import numpy as np

from .rows import describe_rows
from .study import Study


def doubts(study: Study, baseline: np.ndarray) -> list[str]:
    """Warnings about the prompts, and if the unchanged model's metric, `baseline`, is poor."""
    warnings = doubts_of_prompts(study)
    if np.isfinite(baseline).all() and (reason := _reason(study, baseline.astype(np.float64))):
        warnings.append(f"the model may not do this task: {reason}, so head effects may explain nothing")
    return warnings


def doubts_of_prompts(study: Study) -> list[str]:
    warnings = []
    if study.ignores_template:
        warnings.append(
            "this model has a chat template, which these prompts do not use: to make each a user's turn, pass "
            "chat=True, or --chat to the command"
        )
    if study.skipped:
        count = len({number for number, _ in study.skipped})
        warnings.append(
            f"{count:,} of {count + len(study.samples):,} rows were left out: {describe_rows(study.skipped)}"
        )
    return warnings


def _reason(study: Study, baseline: np.ndarray) -> str | None:
    mean, compared = baseline.mean(), bool(study.samples[0].wrong_answers)
    if study.metric == "accuracy" and mean <= (0.5 if compared else 0.1):
        return f"its accuracy is {mean:.0%}"
    if study.metric not in ("logprob", "probability"):
        return None

    if compared:
        standard_error = baseline.std(ddof=1) / np.sqrt(len(baseline)) if len(baseline) > 1 else 0
        if mean > 2 * standard_error:
            return None
        n_right = (baseline > 0).sum()
        return f"it does not clearly prefer the right answer (it does on {n_right} of {len(baseline)} prompts)"

    n_tokens = np.mean([len(sample.answers[0]) for sample in study.samples])
    chance = np.exp(mean / n_tokens) if study.metric == "logprob" else mean ** (1 / n_tokens)
    if chance >= (1 / 2 if study.task == "classifier" else 1 / 100):
        return None
    return f"it gives an answer's token a probability of about {chance:.2g}"
