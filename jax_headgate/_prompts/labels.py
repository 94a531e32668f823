"""Spell out a column of labels, so that a 0 or a `true` in the file becomes the word that the model should say."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

Labels = Mapping[Any, str]
"""The answer for each value of a label column."""


def checked_labels(labels: Labels | None) -> dict[str, str]:
    """Check a user's `labels=`, and give its keys the spelling with which cells are looked up."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping) or not labels:
        raise ValueError(f"`labels=` must be a dict such as {{0: 'False', 1: 'True'}}, not {labels!r}")
    checked: dict[str, str] = {}
    for label, answer in labels.items():
        if not isinstance(answer, str) or not answer.strip(" "):
            raise ValueError(f"`labels=` must spell each label as text, but it gives {label!r} as {answer!r}")
        if checked.setdefault(_spelling(label), answer) != answer:
            raise ValueError(f"`labels=` spells {label!r} as both {checked[_spelling(label)]!r} and {answer!r}")
    return checked


def spelled_out(cell: object, labels: Mapping[str, str]) -> object:
    """Return the answer for a cell, or for each in a list. An error has no subject, as in `cells.py`.

    >>> spelled_out(1.0, {"0": "no", "1": "yes"}), spelled_out(True, {"true": "yes"})
    ('yes', 'yes')
    """
    if isinstance(cell, list):
        return [spelled_out(item, labels) for item in cell]
    # A JSON file's 1.0 arrives as a Decimal, which Python does not count as a Real.
    if not isinstance(cell, str | Real | Decimal):
        return cell  # `Cells` says what is wrong with it.
    if _spelling(cell) not in labels:
        raise ValueError(f"is {str(cell)[:40]!r}, but `labels=` spells out only {', '.join(list(labels)[:20])}")
    return labels[_spelling(cell)]


def class_index(text: str, n_classes: int, names: Iterable[str]) -> int | None:
    """Read an answer as the index of a classifier's label. Return `None` if it cannot be one.

    If any of the labels' `names` is a number, then a number that names no label is a mistake, and not an index.

    >>> class_index("1", 2, ["bad", "good"]), class_index("1", 2, ["1.0", "2.0"])
    (1, None)
    """
    if not re.fullmatch(r"[0-9]+(\.0)?", text) or float(text) >= n_classes:
        return None
    if any(re.fullmatch(r"[-+]?[0-9]*\.?[0-9]+", name.strip()) for name in names):
        return None
    return int(float(text))


def _spelling(label: object) -> str:
    """Undo what programs do to a label: pandas writes 1 as 1.0, and each spells a boolean in its own case."""
    text = str(label).strip()
    if text.casefold() in ("true", "false"):
        return text.casefold()
    return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", text)
