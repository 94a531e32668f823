"""Prompts whose difference from their counterfactuals gives a direction to steer along."""

from collections.abc import Sequence
from dataclasses import replace

from .choices import FIRST_INDEX
from .columns import ANSWERS, Wanted
from .read import Prompts, read_rows
from .rows import UNCLEAR_TURN, Row, counterfactual_as_prompt, refuse_rows


def read_contrasts(source: Prompts, wanted: Wanted, encoding: str | None) -> list[Row]:
    """Read rows with the columns of the main prompt set, or failing that, without the columns that are not needed."""
    whole = replace(wanted, is_reference=True)
    try:
        rows, _ = read_rows(source, whole, encoding, skip_bad=False)
    except ValueError:
        rows, _ = read_rows(source, whole.without(*ANSWERS, "choices", *FIRST_INDEX, "template"), encoding, False)
    return rows


def both_sides(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Return the rows' prompts, and their counterfactuals as prompts of their own."""
    if all(row.counterfactual is None for row in rows):
        raise ValueError("the prompts have no counterfactual column, whose difference from them is the vector")
    problems = [(row.number, "no counterfactual") for row in rows if row.counterfactual is None]
    refuse_rows(problems + [(row.number, UNCLEAR_TURN) for row in rows if _is_unclear(row)])
    return list(map(_prompt_only, rows)), [_prompt_only(counterfactual_as_prompt(row)) for row in rows]


def _is_unclear(row: Row) -> bool:
    """Whether the row is a chat, and its counterfactual does not say which turn it replaces."""
    is_text = isinstance(row.counterfactual, str) and row.begun is None
    return bool(row.messages) and not row.counterfactual_messages and not is_text


def _prompt_only(row: Row) -> Row:
    return Row(number=row.number, prompt=row.prompt, pair=row.pair, messages=row.messages, begun=row.begun)
