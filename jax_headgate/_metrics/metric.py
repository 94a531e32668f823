"""`Metric`: what is measured on each prompt. This file also holds the table of them all."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from .._version import FORMAT_VERSION
from .logits import Logits

_Alternatives = tuple[tuple[int, ...], ...]
"""The answers on one side of a row, each as the ids of its tokens."""


class Answers(NamedTuple):
    """What the answers of a set of prompts are like. One metric can mean several things, depending on them."""

    has_wrong: bool
    single_tokens: bool
    """Whether every row has right and wrong answers, and each of them is one token."""
    one_each: bool
    """Whether every row has exactly one right and one wrong answer."""
    mean_length: float
    """The mean number of tokens in a row's first right answer."""
    are_labels: bool
    """Whether they are a classifier's labels."""

    @classmethod
    def of(cls, rows: Sequence[tuple[_Alternatives, _Alternatives]], are_labels: bool) -> "Answers":
        """Summarise some rows, each of which is given as its right answers and its wrong answers."""
        _, wrong_of_first_row = rows[0]
        return cls(
            has_wrong=bool(wrong_of_first_row),
            single_tokens=all(wrong and set(map(len, right + wrong)) == {1} for right, wrong in rows),
            one_each=all(len(right) == len(wrong) == 1 for right, wrong in rows),
            mean_length=float(np.mean([len(right[0]) if right else 0 for right, _ in rows])),
            are_labels=are_labels,
        )


class Quantity(NamedTuple):
    """One of the things that a metric can measure, in words."""

    title: str
    """A name such as "logit difference". Stored runs record it, so it must never change."""
    meaning: str | None = None
    """The phrase with which a report explains the title."""
    is_difference: bool | None = False
    """Whether it is the right answer's lead over a wrong one. This is `None` if that cannot be known."""


class Metric:
    """A metric says what it needs of the prompts and of the model, how it is computed, and how to speak of it."""

    name: str
    """The word that `metric=` takes, and that a stored run records."""
    quantities: tuple[Quantity, ...]
    """What it can measure. A metric with several overrides `quantity`."""
    higher_is_better: ClassVar[bool | None] = None
    """This is `None` if neither direction is known to be better."""
    is_flat_at_baseline: ClassVar[bool] = False
    """Whether the unchanged model is at its minimum, so that the gradient there says nothing."""
    is_stepwise: ClassVar[bool] = False
    """Whether it only counts right and wrong, so that small changes have no effect."""
    format_version: ClassVar[int] = FORMAT_VERSION
    """The earliest format of stored runs that can hold it. A release that does not know it must refuse it."""

    reads_answers: ClassVar[bool] = False
    reads_wrong_answers: ClassVar[bool] = False
    scores_prompts: ClassVar[bool] = False
    """Whether a row with no answer has its prompt's own tokens scored. Otherwise `reads_answers` requires an answer."""
    takes_alternatives: ClassVar[bool] = True
    """Whether a row may have several right answers."""
    needs_baseline: ClassVar[bool] = False
    """Whether it compares with the logits of the unchanged model."""

    @property
    def needs_answers(self) -> bool:
        return self.reads_answers and not self.scores_prompts

    def __call__(self, logits: Logits) -> jax.Array:
        """Return one float32 number for each example. This runs inside a compiled program."""
        raise NotImplementedError

    def softmax_cancels(self, answers: Answers) -> bool:
        """Whether the answers' own logits are enough, so that the others need not be computed."""
        return False

    def working_numbers(self, n_outputs: int) -> int:
        """An upper estimate of the numbers in memory for each token whose `n_outputs` logits are computed."""
        return 3 * n_outputs

    def quantity(self, answers: Answers) -> Quantity:
        return self.quantities[0]

    def guess_quantity(self, baseline: np.ndarray) -> Quantity:
        """The quantity of a stored run that is too old to record it. `baseline` has the metric of each example."""
        return self.quantities[0]

    def failure(self, baseline: np.ndarray, answers: Answers) -> str | None:
        """If the metric of the unchanged model shows that it cannot do the task, say how."""
        return None

    def identity(self) -> str:
        """A text that is equal for two metrics only if they compute the same."""
        return self.name

    def record(self, n_rows: int) -> dict[str, object]:
        """What a result on `n_rows` rows needs to tell this metric from others, if its name is not enough."""
        return {}

    def data_of_row(self, index: int, n_rows: int) -> tuple[object, ...]:
        """What the metric knows of one of `n_rows` rows by its index alone. That counts as part of the example."""
        return ()

    def is_interchangeable_with(self, other: "Metric | None") -> bool:
        """Whether a program that was compiled with this metric serves the other too, derivatives included."""
        return type(other) is type(self) and vars(other) == vars(self)


class NextTokenMetric(Metric):
    """A metric of all the logits that follow the prompt. It needs no answers."""

    def of_logits(self, logits: jax.Array, baseline: jax.Array | None, indices: jax.Array) -> jax.Array:
        """Reduce `(examples, vocabulary)` logits to `(examples,)`. `baseline` is given if `needs_baseline` is set."""
        raise NotImplementedError

    def __call__(self, logits: Logits) -> jax.Array:
        return logits.map_next_token(self.of_logits)

    def working_numbers(self, n_outputs: int) -> int:
        return 6 * n_outputs


_TABLE: dict[str, Metric] = {}


def register(metric: Metric) -> Metric:
    """Let `metric=` and `--metric` take this metric's name, and return the metric."""
    _TABLE[metric.name] = metric
    return metric


def all_metrics() -> Mapping[str, Metric]:
    """The metrics that have been registered, by name."""
    return _TABLE


def metric_of(settings: Mapping[str, Any]) -> Metric | None:
    """The metric of a stored run. It is `None` for a user's own metric or function, and for a run without one."""
    return _TABLE.get(str(settings.get("metric")))


def quantity_titled(title: str) -> Quantity:
    """Find the quantity that a stored run names. An unknown one has only its title."""
    known = (quantity for metric in _TABLE.values() for quantity in metric.quantities)
    return next((quantity for quantity in known if quantity.title == title), Quantity(title))
