"""Check and decode the rows of images or sounds, which gives a `MediaStudy`. No weights are needed."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from .._ablations import Ablation
from .._ablations.given import GivenArrays, are_arrays
from .._ablations.zero import ZERO
from .._metrics import Metric
from .._networks.description import ModelDescription
from .._parts import HEADS_ONLY
from .._prompts.columns import Cell, mapping, plain
from .._prompts.drawing import Drawing, drawn_study, place_among, record_of
from .._prompts.labels import checked_labels
from .._prompts.request import Question, ReadOptions
from .._prompts.rows import Problems, refuse_rows
from .._support.digest import short_digest
from .medium import Answer, Example, Medium, medium_of
from .rows import COUNTERFACTUAL, MediaRow, check_mapping_applies, find_rows, with_labels
from .study import MediaStudy

# Inputs of more bytes than this are kept in a temporary file, from which the engine reads a batch at a time.
_MOST_BYTES_HELD = 2**24


def make_media_study(
    model: ModelDescription,
    source: object,
    question: Question,
    reading: ReadOptions,
    judge: Callable[[MediaStudy], np.ndarray],
    reference: object = None,
    test: object = None,
) -> tuple[MediaStudy, int]:
    """Read and check the rows of `source`, and then those of `test`, which are numbered on from them.

    `judge` returns the unchanged model's metric on each example of a study. It is called only to keep the correct rows.

    Returns:
        The study, and the number of the last row of `source`.
    """
    medium = medium_of(model)
    _refuse_options_for_text(question, reading, medium)
    selection = model.outline.counted(question.selection)
    model.outline.layout_of_gates(selection)  # This refuses parts that the model does not have.
    question.ablation.check_layout(model.outline.layout_of_parts(selection))

    sources = [source, test] if are_arrays(reference) else [source, test, reference]
    check_mapping_applies([each for each in sources if each is not None], medium, reading)
    rows, problems = find_rows(source, medium, reading)
    last_number = max([rows[-1].number, *(number for number, _ in problems)])
    if test is not None:
        more_rows, more_problems = find_rows(test, medium, reading)
        rows += [row._replace(number=row.number + last_number) for row in more_rows]
        problems += [(number + last_number, cause) for number, cause in more_problems]
    labels = checked_labels(reading.labels)
    if labels:
        rows, unknown = with_labels(rows, labels)
        problems += unknown
        if not rows:
            refuse_rows(problems)
    if reading.steps.names:
        sets = [[row for row in rows if row.number <= last_number]]
        if test is not None:
            sets.append([row for row in rows if row.number > last_number])
        study = _drawn(medium, sets, problems, question, reading, judge)
    else:
        study = _decoded(medium, rows, problems, question, reading.skip_bad_rows)
    if labels:
        study = replace(study, of_rows={"labels": labels, **study.of_rows})

    if are_arrays(reference):
        study = replace(study, reference_arrays=cast(GivenArrays, reference))
    elif reference is not None:
        study = replace(study, reference_study=_reference_study(study, reference, reading))
    return study, last_number


def _drawn(
    medium: Medium,
    sets: Sequence[Sequence[MediaRow]],
    problems: Problems,
    question: Question,
    reading: ReadOptions,
    judge: Callable[[MediaStudy], np.ndarray],
) -> MediaStudy:
    """Keep the correct rows of each set, and take a sample of them. Only the rows that are tried are decoded."""
    steps, skips = reading.steps, reading.skip_bad_rows
    if not skips:
        refuse_rows(problems)
    by_number = {row.number: row for rows in sets for row in rows}
    if steps.keep_correct and not any("answer" in row.cells for row in by_number.values()):
        raise ValueError("the rows have no answer column, which `keep_correct=` needs")
    unchanged = replace(question, ablation=ZERO, metric="accuracy", selection=HEADS_ONLY, restore=False)

    def decoded(rows: Sequence[MediaRow], asked: Question) -> MediaStudy:
        return _decoded(medium, rows, [], asked, skip_bad=False, among=list(by_number.values()))

    def accuracy(rows: list[MediaRow]) -> np.ndarray:
        return judge(decoded(rows, unchanged))

    drawings = [Drawing([row.number for row in rows], steps, skips, by_number.get, accuracy) for rows in sets]
    study = drawn_study(drawings, lambda rows: decoded(rows, question))
    skipped = [*problems, *(problem for drawing in drawings for problem in drawing.skipped)]
    drawn_from = place_among([*by_number, *(number for number, _ in problems)], study.row_numbers)
    return replace(study, skipped=skipped, of_rows={"data_set": record_of(steps, drawings)}, drawn_from=drawn_from)


def _refuse_options_for_text(question: Question, reading: ReadOptions, medium: Medium) -> None:
    given = {name: getattr(question, name) for name in ("chat", "chat_options", "bos", "verbatim")}
    given |= {name: getattr(reading, name) for name in ("token_ids", "prompt", "last_turn")}
    given |= {name: getattr(reading.steps, name) for name in ("shots", "pair")}
    for name, value in given.items():
        if value:
            raise ValueError(f"`{name}=` is for text, and this model's input is {medium.name}: leave it out")


def _reference_study(study: MediaStudy, source: object, reading: ReadOptions) -> MediaStudy:
    """Read the rows over which a study's means are taken."""
    if study.ablation.by_template:
        raise ValueError("a template's means are over the rows' own counterfactuals here: leave `reference=` out")
    # The other rows need only their inputs, and whatever else the model is given.
    unused = dict.fromkeys((COUNTERFACTUAL, "template", "wrong_answer"), "")
    try:
        rows, problems = find_rows(
            source, study.medium, replace(reading, columns={**(reading.columns or {}), **unused})
        )
        # A decoder reads each row's answer, so its means depend on how the labels are spelled.
        has_decoder = study.model.outline.encoder is not None
        if reading.labels and has_decoder and any("answer" in row.cells for row in rows):
            rows, unknown = with_labels(rows, checked_labels(reading.labels))
            problems += unknown
            refuse_rows(problems)
        return _decoded(study.medium, rows, problems, replace(study.question, metric=None), skip_bad=False)
    except ValueError as error:
        raise ValueError(f"in the reference, {error}") from None


def _decoded(
    medium: Medium,
    rows: Sequence[MediaRow],
    problems: Problems,
    question: Question,
    skip_bad: bool,
    among: Sequence[MediaRow] = (),
) -> MediaStudy:
    """Decode and stack the rows, and add the faults of bad ones to `problems`.

    If the rows were drawn from a larger set, then `among` is that set, and decides which columns they must fill.
    """
    metric = medium.choose_metric(question.metric)
    columns = _needed_columns(medium, among or rows, question.ablation, metric)
    examples: list[Example] = []
    stacks: dict[str, np.ndarray] = {}
    for row in rows:
        try:
            example, arrays = _read_row(medium, row, columns, metric)
        except ValueError as error:
            problems.append((row.number, str(error)))
            continue
        for column, array in arrays.items():
            if column not in stacks:
                stacks[column] = _room_for(len(rows), array)
            stacks[column][len(examples)] = array
        examples.append(example)
    if not skip_bad or not examples:
        refuse_rows(problems)
    stacks = {column: stack[: len(examples)] for column, stack in stacks.items()}
    return MediaStudy(
        medium, tuple(examples), stacks[medium.name], stacks.get(COUNTERFACTUAL), problems, question, metric
    )


def _needed_columns(medium: Medium, rows: Sequence[MediaRow], ablation: Ablation, metric: Metric | None) -> list[str]:
    """List the columns that every row must fill. Other cells are not read, so a fault in one refuses no row."""
    filled = {name for row in rows for name in row.cells}
    reasons = {}
    if metric is not None and metric.reads_answers:
        reasons["answer"] = f'which {metric.name} needs: map yours with {mapping(answer="NAME")}, or use `metric="kl"`'
    if ablation.needs_counterfactuals:
        reasons[COUNTERFACTUAL] = f"which {ablation.name} ablation needs"
    if ablation.by_template:
        reasons["template"] = "which says whose counterfactuals to average"
    for column, reason in reasons.items():
        if column not in filled:
            raise ValueError(f"the rows have no {column} column, {reason}")
    needed = [medium.name, *reasons]
    if metric is not None and metric.reads_wrong_answers and "wrong_answer" in filled:
        needed.append("wrong_answer")
    return needed


def _read_row(
    medium: Medium, row: MediaRow, columns: Sequence[str], metric: Metric | None
) -> tuple[Example, dict[str, np.ndarray]]:
    """Read a row's `columns`. Return its example, and the arrays of its input and counterfactual by their columns."""
    for column in columns:
        if column not in row.cells:
            raise ValueError(f"no {column}")
    answers = _read_answers(medium, row.cells["answer"]) if "answer" in columns else ()
    wrong_answers = _read_answers(medium, row.cells["wrong_answer"]) if "wrong_answer" in columns else ()
    if metric is not None and not metric.takes_alternatives and len(answers) > 1:
        raise ValueError(f"{metric.name} needs one answer, not alternatives")
    if set(answers) & set(wrong_answers):
        raise ValueError("an answer is also a wrong answer")
    context = medium.read_context(row.cells, answers, wrong_answers)

    cells, arrays = dict(row.cells), {}
    cells.pop(COUNTERFACTUAL, None)
    for column in (medium.name, COUNTERFACTUAL):
        if column in columns:
            cell = medium.input_cell(row.cells, column)
            cells[column], arrays[column] = medium.decode(cell, row.folder, f"{column} {row.number}")
    digests = {column: short_digest(array) for column, array in arrays.items()}
    example = Example(
        number=row.number,
        label=cells[medium.name],
        cells=cells,
        answers=answers,
        wrong_answers=wrong_answers,
        context=context,
        input_digest=digests[medium.name],
        counterfactual_digest=digests.get(COUNTERFACTUAL),
    )
    return example, arrays


def _read_answers(medium: Medium, cell: Cell) -> tuple[Answer, ...]:
    """Read one answer, or a list of alternatives."""
    cell = plain(cell)
    return tuple(dict.fromkeys(map(medium.read_answer, cell if isinstance(cell, list) else [cell])))


def _room_for(count: int, array: np.ndarray) -> np.ndarray:
    """Allocate a stack of `count` arrays like this one, in memory or else in a temporary file."""
    shape = count, *array.shape
    if count * array.nbytes <= _MOST_BYTES_HELD:
        return np.empty(shape, array.dtype)
    with tempfile.TemporaryFile() as file:  # The file lasts for as long as it is mapped.
        return np.memmap(file, array.dtype, "w+", shape=shape)
