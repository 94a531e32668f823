"""What a result records of its task, so that a report can say it in words: the metric's name, and one row."""

from .rows import Text
from .study import Study

_MOST_CHARACTERS, _MOST_ANSWERS, _MOST_TOKENS = 2000, 5, 128


def task_of(study: Study, tokens: list[str] | None) -> dict[str, object]:
    """As JSON values. `tokens` are the first example's at each position, if the model has a tokenizer."""

    def shown(text: Text) -> str:
        if not isinstance(text, str):
            text = f"tokens {list(text)}" if tokens is None else "".join(study.spell(text))
        half = _MOST_CHARACTERS // 2
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}...{text[-half:]}"

    row = study.first_row
    task: dict[str, object] = {"metric": metric_name(study), "row": row.number, "prompt": shown(row.prompt)}
    if row.counterfactual is not None:
        task["counterfactual"] = shown(row.counterfactual)
    for name, answers in (("answers", row.answers), ("wrong_answers", row.wrong_answers)):
        task |= {name: list(map(shown, answers[:_MOST_ANSWERS])), f"n_{name}": len(answers)}
    if tokens is not None:
        real = [[position, token] for position, token in zip(study.positions, tokens) if token]
        own = study.spell(study.samples[0].prompt.tokens)
        task["tokens"] = real[-_MOST_TOKENS:]
        task["named"] = {name: own[indices[0]] for name, indices in study.names.indices.items()}
    return task


def metric_name(study: Study) -> str:
    """`logprob` and `probability` each stand for several things, by the answers that the rows have."""
    if study.metric not in ("logprob", "probability"):
        return "KL divergence" if study.metric == "kl" else str(study.settings["metric"])
    name = "log-probability" if study.metric == "logprob" else "probability"
    if not study.samples[0].wrong_answers:
        return name
    one_each = all(len(sample.answers) == len(sample.wrong_answers) == 1 for sample in study.samples)
    return "logit difference" if one_each and study.softmax_cancels else f"{name} difference"
