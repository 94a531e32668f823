"""Hash a study's examples and positions, so that those of two runs can be matched by what they are."""

from collections import Counter
from functools import cache

from .._support.digest import short_digest
from .rows import Row, Text
from .study import Study


def digests_of_examples(study: Study) -> dict[str, list[str]]:
    """Return each example's digests, by their kind.

    `input` covers the tokens that the model reads. `scored` covers the prompt and the answers as they were written,
    and `tokens` the same once tokenised. `whole` adds to `scored` the cells that only an ablation uses.
    """
    metric = study.metric
    # With no metric, generated text is still searched for the answers.
    reads_answers = metric is None or metric.reads_answers
    reads_wrong_answers = metric is None or metric.reads_wrong_answers
    found: dict[str, list[str]] = {"whole": [], "scored": [], "tokens": [], "input": []}
    for row, sample, index in zip(study.rows, study.samples, study.row_indices.tolist()):
        prompt = study.own_prompt(sample)
        known = () if metric is None else metric.data_of_row(index, study.n_given_rows)
        answers = sorted(map(repr, row.answers)) if reads_answers or not row.prompt else []
        wrong_answers = sorted(map(repr, row.wrong_answers)) if reads_wrong_answers else []
        scored = short_digest(_as_written(row), answers, wrong_answers, *known)
        found["whole"].append(short_digest(scored, _for_ablating(row)))
        found["scored"].append(scored)
        # With no metric, the answers have not been tokenised.
        answer_tokens = (answers, wrong_answers) if metric is None else (sample.answers, sample.wrong_answers)
        found["tokens"].append(short_digest(prompt.tokens, prompt.segments, *map(sorted, answer_tokens), *known))
        # Where whole sentences are compared, the prompt is empty, and the model reads the answers.
        sentence = None if row.prompt else row.answers[:1]
        found["input"].append(short_digest(prompt.tokens, prompt.segments, sentence))
    return found


def digests_of_positions(study: Study) -> dict[str, object]:
    """Hash the tokens that the prompts have at each position, and at each named one. Their order does not count."""

    @cache
    def text_of(token: int) -> str:
        try:
            return study.spell([token])[0].strip(" ▁")
        except ValueError:
            return str(token)  # Prompts that are token ids need no tokenizer, and the checkpoint may have none.

    prompts = [study.own_prompt(sample).tokens for sample in study.samples]
    columns = [Counter[str]() for _ in range(study.longest)]
    for tokens in prompts:
        # Among prompts of mixed lengths, a short one's start token must not make the others' tokens there unknown.
        own_tokens = tokens[1:] if tokens[0] == study.start_token else tokens
        for column, token in zip(reversed(columns), reversed(own_tokens)):
            column[text_of(token)] += 1

    named = {}
    for name, indices in study.names.indices.items():
        # The count tells the first John from the second.
        marked = [(text_of(tokens[at]), tokens[:at].count(tokens[at])) for tokens, at in zip(prompts, indices)]
        named[name] = short_digest(sorted(marked))
    return {"tokens": [short_digest(sorted(column.items())) for column in columns], "named": named}


def _as_written(row: Row) -> object:
    """Return all that the model is given to read. A chat of one user's turn is the same as that turn's text."""
    turns: list[tuple[str, Text]] = [(turn.role, turn.content) for turn in row.messages]
    return turns or [("user", row.prompt)], row.pair, row.begun


def _for_ablating(row: Row) -> object:
    """Return the cells that change a row's effects, but not its baseline."""
    turns = [(turn.role, turn.content) for turn in row.counterfactual_messages]
    positions = sorted((pointer.name, pointer.cell) for pointer in row.positions)
    return row.counterfactual, row.counterfactual_pair, row.counterfactual_begun, turns, row.template, positions
