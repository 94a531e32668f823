"""Turn a data set into a study: add shots, pair the rows, keep those that the model gets right, and take a sample."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._ablations.zero import ZERO
from .._networks.description import ModelDescription
from .._parts import HEADS_ONLY
from .drawing import Drawing, drawn_study, place_among, record_of
from .partners import Partners, paired
from .preparation import make_study, sample_of
from .request import Request
from .rows import BadRows, Row, refuse_rows
from .shots import Shots, positions_after_shots
from .skipped import skipped_setting
from .study import Study

Judge = Callable[[Study], np.ndarray]
"""A function that returns the metric of each of a study's examples, with nothing changed."""


class _Prepared(NamedTuple):
    """A row that has its shots and its partner."""

    row: Row
    as_given: Row
    shots: Sequence[Row]
    partner: Row | None


def study_of_data_set(model: ModelDescription, request: Request, judge: Judge, last_to_fit: int | None = None) -> Study:
    """Take the request's steps, if it has any, and tokenise the rows that they leave.

    Args:
        model: the model, whose weights only `judge` needs.
        request: the question and all the rows.
        judge: a function that runs the model. It is called only to keep the correct rows.
        last_to_fit: if the rows of a test set follow the others, the number of the last row before them. The two sets
            take the steps apart, so that neither holds a row of the other as a shot or a partner.

    Returns:
        The study, whose rows are in their given order.
    """
    if not request.reading.steps.names:
        return make_study(model, request)
    request = _checked(model, request)
    sets = [request.rows]
    if last_to_fit is not None:
        sets = [[row for row in request.rows if (row.number > last_to_fit) == is_test] for is_test in (False, True)]
    drawings = [_drawing(model, request, rows, judge) for rows in sets]

    return drawn_study(
        drawings, lambda chosen: _with_record(_tokenised(model, request, chosen), request, drawings, chosen)
    )


def _checked(model: ModelDescription, request: Request) -> Request:
    """Refuse steps that this model or these rows cannot take."""
    steps, rows = request.reading.steps, request.rows
    if needing_answers := [name for name in steps.names if name != "sample"]:
        if not any(row.answers for row in rows):
            raise ValueError(f"the prompts have no answer column, which `{needing_answers[0]}=` needs")
        unanswered = [(row.number, "no answer") for row in rows if not row.answers]
        if not request.reading.skip_bad_rows:
            refuse_rows(unanswered)
        request = request.without(unanswered)
    if (steps.shots or steps.pair) and not all(row.prompt for row in rows):
        raise ValueError(f"`{steps.names[0]}=` needs prompts, but these rows compare whole sentences")
    if steps.pair and any(row.counterfactual is None for row in rows):
        cause = "it has a counterfactual of its own, so it needs a wrong answer too, as the paired rows will have one"
        lacking = [(row.number, cause) for row in rows if row.counterfactual is not None and not row.wrong_answers]
        if not request.reading.skip_bad_rows:
            refuse_rows(lacking)
        request = request.without(lacking)
    if steps.keep_correct and not steps.pair:
        # A missing column is refused before the model runs. A single bad row may yet be left out.
        with suppress(BadRows):
            request.check_rows()

    if steps.shots:
        if model.outline.task not in ("causal", "seq2seq"):
            raise ValueError("`shots=` is for a model that writes text, and not for a classifier or a masked model")
        if request.question.ablation.by_template:
            raise ValueError(
                "each row has its own `shots=`, so a template's positions would not line up: patch instead"
            )
        for row in request.rows:
            if not all(isinstance(text, str) for text in (row.prompt, row.answers[0], row.counterfactual or "")):
                raise ValueError("`shots=` writes rows as lines of text, so it cannot take token ids")
    return request


def _plain(request: Request, rows: Sequence[Row], metric: str | None) -> Request:
    """Ask only for a metric of the unchanged model on these rows, each of which is refused if it is bad."""
    question = replace(request.question, ablation=ZERO, metric=metric, selection=HEADS_ONLY, restore=False)
    return Request(question, replace(request.reading, skip_bad_rows=False), rows, [])


def _drawing(model: ModelDescription, request: Request, rows: Sequence[Row], judge: Judge) -> Drawing[_Prepared]:
    steps, question = request.reading.steps, request.question
    by_number = {row.number: row for row in rows}
    shots = Shots(rows, steps, question.verbatim)
    partners = None
    if steps.pair:
        by_template = question.ablation.by_template
        partners = Partners(rows, steps, shots, partial(sample_of, model, question), by_template)

    def prepare(number: int) -> _Prepared | None:
        row = by_number[number]
        own_shots = shots.draw(row)
        if partners is None or row.counterfactual is not None:
            return _Prepared(shots.written(row, own_shots), row, own_shots, None)
        partner = partners.find(row, own_shots)
        if partner is None:
            return None
        return _Prepared(shots.written(paired(row, partner), own_shots), row, own_shots, partner)

    def accuracy(prepared: list[_Prepared]) -> np.ndarray:
        return judge(make_study(model, _plain(request, [one.row for one in prepared], "accuracy").without_positions()))

    return Drawing(list(by_number), steps, request.reading.skip_bad_rows, prepare, accuracy)


def _tokenised(model: ModelDescription, request: Request, chosen: Sequence[_Prepared]) -> Study:
    """Make a study of the chosen rows. A bad row raises `BadRows`, so that another can be drawn in its place."""
    rows = tuple(one.row for one in chosen)
    strict = replace(request, rows=rows, skipped=[], reading=replace(request.reading, skip_bad_rows=False))
    if not request.reading.steps.shots or not any(row.positions for row in rows):
        return make_study(model, strict)
    # Named positions are found in the rows without their shots, and then moved.
    study = make_study(model, strict.without_positions())
    bare = make_study(model, _plain(request, [one.as_given for one in chosen], None))
    return replace(study, rows=rows, names=positions_after_shots(bare, study))


def _with_record(
    study: Study, request: Request, drawings: Sequence[Drawing[_Prepared]], chosen: Sequence[_Prepared]
) -> Study:
    """Record in a study which rows it has, and how they were chosen."""
    steps = request.reading.steps
    skipped = [*request.skipped, *(problem for drawing in drawings for problem in drawing.skipped)]
    given = [*(row.number for row in request.rows), *(number for number, _ in skipped)]

    record = record_of(steps, drawings)
    if steps.shots:
        record["shot_rows"] = [[shot.number for shot in one.shots] for one in chosen]
    if steps.pair:
        record["partners"] = [one.partner and one.partner.number for one in chosen]
    settings = {**study.settings, **skipped_setting(skipped), "data_set": record}
    return replace(study, skipped=skipped, settings=settings, drawn_from=place_among(given, study.row_numbers))
