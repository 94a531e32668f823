"""Tokenise a request for one model, and check that its rows can answer its question. No weights are needed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from .._ablations.given import GivenArrays, given_settings, given_tables
from .._checkpoints.checkpoint import CHAT_TEMPLATE
from .._metrics import Metric, choose_metric
from .._networks.description import ModelDescription
from .._parts import HEADS_ONLY
from .chat import through_template
from .labels import checked_labels
from .last_turn import notes_on_begun_turns
from .padding import aligned
from .positions import NamedPositions
from .request import Question, Request
from .rows import BadRows, Problems, Row, refuse_rows
from .samples import RowTokenizer, Sample
from .skipped import skipped_setting
from .study import Study

# A mean pattern is held whole, and the attention of longer prompts may be computed in tiles.
_LONGEST_MEAN_PATTERN = 128


def make_study(model: ModelDescription, request: Request) -> Study:
    """Tokenise the rows. If the request allows it, those that cannot be used are left out rather than refused."""
    selection = model.outline.counted(request.question.selection)
    request = replace(request, question=replace(request.question, selection=selection))
    model.outline.layout_of_gates(selection)  # This refuses parts that the model does not have.
    request.question.ablation.check_layout(model.outline.layout_of_parts(selection))
    metric = choose_metric(request.question.metric, model.outline.readout.weight.shape[0])
    while True:
        try:
            study = _tokenised(model, request, metric)
            break
        except BadRows as error:
            request = request.without(error.problems)
            if not request.reading.skip_bad_rows or not request.rows:
                raise
    if request.reference_arrays is not None:
        return _with_arrays(study, request.reference_arrays)
    if request.reference_rows is not None:
        return _with_other_prompts(study, request.question, request.reference_rows)
    return study


def sample_of(model: ModelDescription, question: Question, row: Row, answers: bool) -> Sample:
    """Tokenise one row as a study would, with its counterfactual, and with its `answers` if they are wanted."""
    as_read, _ = _as_the_model_reads(model, [row], question, used_columns=lambda row: row)
    tokenise = RowTokenizer(model.outline, lambda: model.tokenizer, question.bos, question.verbatim)
    return tokenise(as_read, answers, counterfactuals=True)[0]


def _tokenised(model: ModelDescription, request: Request, metric: Metric | None) -> Study:
    request.check_rows()
    question = request.question
    rows, notes = _as_the_model_reads(model, request.rows, question, partial(_used_columns, model, request, metric))
    if request.reading.last_turn is None:
        notes += notes_on_begun_turns(request.rows)

    tokenise = RowTokenizer(model.outline, lambda: model.tokenizer, question.bos, question.verbatim, metric is not None)
    reads_answers = metric is None or metric.reads_answers
    samples = tokenise(rows, answers=reads_answers, counterfactuals=request.needs_counterfactuals)
    names = NamedPositions.find(rows, [sample.prompt.tokens for sample in samples], lambda: model.tokenizer)
    if question.restore:
        samples = [replace(one, prompt=one.counterfactual or one.prompt, counterfactual=one.prompt) for one in samples]

    study = Study(
        model=model,
        rows=tuple(request.rows),
        samples=tuple(samples),
        skipped=request.skipped,
        names=names,
        ablation=question.ablation,
        metric=metric,
        selection=question.selection,
        restore=question.restore,
        settings=_settings(model, request, metric, is_chat=rows[0].said is not None),
        ignores_template=_ignores_template(model, rows[0], samples[0]),
        chat_notes=tuple(notes),
    )
    _check_samples(study)
    return study


def _used_columns(model: ModelDescription, request: Request, metric: Metric | None, row: Row) -> Row:
    """Drop the cells that the experiment does not use, so that a fault in one of them cannot refuse the row."""
    if metric is not None and not metric.reads_answers:
        return replace(row, answers=(), wrong_answers=())
    if metric is not None:
        return row if metric.reads_wrong_answers else replace(row, wrong_answers=())
    # With no metric, an answer counts only as text that the model runs on: a whole sentence, or the tokens that a
    # decoder's means are taken over.
    averages_decoder = model.outline.task == "seq2seq" and request.question.ablation.takes_means
    answers = row.answers[:1] if averages_decoder or not row.prompt else ()
    counterfactual = row.counterfactual if request.needs_counterfactuals else None
    return replace(row, answers=answers, wrong_answers=(), counterfactual=counterfactual)


def _as_the_model_reads(
    model: ModelDescription, rows: Sequence[Row], question: Question, used_columns: Callable[[Row], Row]
) -> tuple[list[Row], Problems]:
    """Return the rows' used cells, through the model's chat template if they are chats, and any notes on those."""
    if not question.chat and not any(row.messages or row.counterfactual_messages for row in rows):
        if question.chat_options:
            raise ValueError("plain prompts go through no chat template, so `chat_options=` needs `chat=True`")
        return list(map(used_columns, rows)), []
    if model.chat_template is None:
        # When offline, this raises an error if the cache cannot tell whether there is a template.
        model.checkpoint.optional(CHAT_TEMPLATE)
        raise ValueError(f"{model.checkpoint.name} has no chat template, so it takes only plain prompts")
    template = model.chat_template.with_options(question.chat_options)
    return through_template(rows, template, question.verbatim, used_columns)


def _ignores_template(model: ModelDescription, row: Row, sample: Sample) -> bool:
    """Whether the model has a chat template, and this prompt is plain text that does not follow it."""
    if row.said is not None or not isinstance(row.prompt, str) or model.chat_template is None:
        return False
    # A prompt with special tokens after its first has been written out in the template's form.
    return model.tokenizer.added_ids.isdisjoint(sample.prompt.tokens[1:])


def _settings(model: ModelDescription, request: Request, metric: Metric | None, is_chat: bool) -> dict[str, object]:
    question = request.question
    settings: dict[str, object] = {
        **model.checkpoint.origin(),
        **question.ablation.settings(),
    }
    if metric is not None:
        settings["metric"] = metric.name
    settings |= {"bos": question.bos, "verbatim": question.verbatim}
    if question.selection != HEADS_ONLY:
        settings["parts"] = list(question.selection.names)
    if question.restore:
        settings["restore"] = True
    if is_chat:
        settings["chat"] = True
    if question.chat_options:
        settings["chat_options"] = dict(question.chat_options)
    if is_chat and request.reading.last_turn is not None:
        settings["last_turn"] = request.reading.last_turn
    if request.reading.labels is not None:
        settings["labels"] = checked_labels(request.reading.labels)
    return settings | skipped_setting(request.skipped)


def _check_samples(study: Study) -> None:
    """Refuse the rows whose faults show only once they are tokenised."""
    problems: Problems = []
    template_lengths: dict[str | None, int] = {}
    for number, sample in zip(study.row_numbers, study.samples):
        length = len(sample.prompt.tokens)
        if study.metric is not None and study.scores_prompt(sample):
            if study.task != "causal":
                problems.append((number, f"{study.metric.name} needs an answer, except on a decoder-only model"))
            elif length < 2:
                problems.append((number, "the prompt has one token, so there is no next token to score"))
        if study.restore and study.moves_mask(sample):
            problems.append((number, "to be restored, the counterfactual must have its mask where the prompt does"))
        if study.ablation.by_template:
            first = template_lengths.setdefault(sample.template, length)
            if length != first:
                problems.append((number, f"it has {length} tokens, but template {sample.template!r} has {first}"))
    refuse_rows(problems)

    averages_patterns = study.ablation.takes_means and any(part.is_over_keys for part in study.selection.parts)
    if averages_patterns and len(study.positions) > _LONGEST_MEAN_PATTERN:
        raise ValueError(f"a template's mean pattern has at most {_LONGEST_MEAN_PATTERN} tokens: patch longer prompts")


def _with_arrays(study: Study, arrays: GivenArrays) -> Study:
    """Return the study with the user's arrays in place of its means."""
    if study.ablation.by_template:
        raise ValueError("arrays stand in for a plain mean: with template ablation, `reference=` must be prompts")
    layout = study.model.outline.layout_of_parts(study.selection)
    tables = given_tables(arrays, layout, [(len(study.samples), len(study.positions))] * len(layout))
    tables, warnings = aligned(tables, study)
    groups = tuple(1 if table is None else len(table) for table in tables)
    settings = {**study.settings, **given_settings(tables, layout)}
    return replace(study, given_tables=tables, given_groups=groups, settings=settings, reference_warnings=warnings)


def _with_other_prompts(study: Study, question: Question, rows: Sequence[Row]) -> Study:
    """Return the study with its means taken over other rows."""
    model = study.model
    tokenise = RowTokenizer(model.outline, lambda: model.tokenizer, question.bos, question.verbatim, scored=False)
    # Answers are read where a mean is over their tokens too.
    reads_answers = study.ablation.by_template or study.task == "seq2seq" or not rows[0].prompt

    def used_columns(row: Row) -> Row:
        if not reads_answers:
            return replace(row, answers=(), wrong_answers=(), counterfactual=None)
        if study.metric is None:
            return replace(row, answers=row.answers[:1], wrong_answers=(), counterfactual=None)
        return replace(row, counterfactual=None)

    try:
        as_read, _ = _as_the_model_reads(model, rows, replace(question, chat="chat" in study.settings), used_columns)
        samples = tuple(tokenise(as_read, reads_answers, counterfactuals=False))
        other = replace(study, rows=tuple(rows), samples=samples, metric=None, skipped=[])
        _check_samples(other)
    except ValueError as error:
        raise ValueError(f"in the reference, {error}") from None
    _check_reference(study, other)
    settings = {**study.settings, "reference": f"{len(rows):,} other prompts"}
    return replace(study, reference_study=other, settings=settings)


def _check_reference(study: Study, reference: Study) -> None:
    """Refuse other prompts that would leave some token of the study without a mean."""
    if study.task == "seq2seq" and not all(sample.answers for sample in reference.samples):
        raise ValueError("the reference needs an answer in each row, over which the decoder's means are taken")
    if not study.ablation.by_template:
        return

    prompt_lengths: dict[str | None, int] = {}
    longest: dict[str | None, int] = {}
    for index, sample in enumerate(reference.samples):
        prompt_lengths[sample.template] = len(sample.prompt.tokens)
        longest[sample.template] = max(longest.get(sample.template, 0), reference.length(index))
    for index, sample in enumerate(study.samples):
        template, length = sample.template, len(sample.prompt.tokens)
        if template not in longest:
            raise ValueError(f"the reference has no row of the template {template!r}")
        if prompt_lengths[template] != length:
            raise ValueError(
                f"template {template!r} has {length} tokens, but {prompt_lengths[template]} in the reference"
            )
        if longest[template] < study.length(index):
            raise ValueError(
                f"an answer's tokens are gated too, so the reference needs one as long in template {template!r}"
            )
