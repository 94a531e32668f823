"""What a result records of its task, so that a report can say it in words: the metric's title, and one row."""

from .rows import Text
from .study import Study

_MOST_CHARACTERS, _MOST_ANSWERS, _MOST_TOKENS = 2000, 5, 128


def task_of(study: Study, tokens: list[str] | None) -> dict[str, object]:
    """Describe the task in JSON values.

    `tokens` has the first example's token at each position. It is `None` if the model has no tokenizer.
    """

    def shown(text: Text) -> str:
        if not isinstance(text, str):
            text = f"tokens {list(text)}" if tokens is None else study.model.tokenizer.decode(text)
        half = _MOST_CHARACTERS // 2
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}...{text[-half:]}"

    task: dict[str, object] = {}
    if study.metric is not None:
        task["metric"] = study.metric.quantity(study.answers).title

    row = study.rows[0]
    task |= {"row": row.number, "prompt": shown(row.prompt if row.begun is None else study.labels[0])}
    if row.counterfactual is not None:
        task["counterfactual"] = shown(row.counterfactual)
    for name, answers in (("answers", row.answers), ("wrong_answers", row.wrong_answers)):
        task[name] = list(map(shown, answers[:_MOST_ANSWERS]))
        task[f"n_{name}"] = len(answers)

    if tokens is not None:
        real_tokens = [[position, token] for position, token in zip(study.positions, tokens) if token]
        task["tokens"] = real_tokens[-_MOST_TOKENS:]
        prompt = study.spell(study.samples[0].prompt.tokens)
        task["named"] = {name: prompt[indices[0]] for name, indices in study.names.indices.items()}
        if study.task == "seq2seq":
            task["decoder_tokens"] = _decoder_tokens(study)[:_MOST_TOKENS]
    return task


def _decoder_tokens(study: Study) -> list[list[object]]:
    """List the position and the text of what the decoder reads for the first example's first answer."""
    answer = next(iter(study.samples[0].answers), ())
    texts = study.spell((study.start_token or 0, *answer[:-1]))
    return [[position, text] for position, text in zip(study.positions[study.longest :], texts)]
