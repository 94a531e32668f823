"""`Medium`: all that is particular to one kind of input, such as images. This file also holds the table of them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

import jax
import numpy as np

from .._checkpoints.config import Setting
from .._checkpoints.preprocessor import preprocessor_settings
from .._metrics import Metric, MetricChoice, choose_metric
from .._networks.arrays import array_embedding
from .._networks.description import ModelDescription
from .._networks.network import Network
from .._parts import Selection
from .._prompts.columns import Cell
from .._support.pytrees import PyTree

Answer = tuple[int, ...]
"""The ids of the outputs that an answer is made of: one label, or the tokens of a text."""


@dataclass(frozen=True)
class Example:
    """One row, once it has been read. Its arrays are kept apart, stacked with those of the other rows."""

    number: int
    """The row's number in error messages."""
    label: str
    """What a result calls it."""
    cells: Mapping[str, Cell]
    """The cells that are not empty, by our names for their columns. The input and counterfactual are only labels."""
    answers: tuple[Answer, ...]
    wrong_answers: tuple[Answer, ...]
    context: object
    """What `Medium.read_context` gave."""
    input_digest: str
    counterfactual_digest: str | None


class Medium:
    """One model's way of reading one kind of input. Two are equal if their models' settings are."""

    name: ClassVar[str]
    """The name that an `ArrayEmbedding` gives as its `medium`, which is also that of the column of inputs."""
    suffixes: ClassVar[tuple[str, ...]]
    """The endings of the files that are inputs, where one or a folder of them is given in place of a table."""
    section: ClassVar[str]
    """Where a processor's config has its settings, such as `"image_processor"`."""
    other_columns: ClassVar[tuple[str, ...]] = ()
    """The optional columns that `read_context` uses."""
    folders_are_answers: ClassVar[bool] = False
    """Whether a file's answer is the name of its folder. Sounds are more often filed by speaker than by transcript."""

    def __init__(self, model: ModelDescription) -> None:
        self.model = model
        self.settings: Mapping[str, Setting] = preprocessor_settings(model.checkpoint, self.section)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Medium) and (self.model, self.settings) == (other.model, other.settings)

    def __hash__(self) -> int:
        return hash(self.model)

    # The three `read_` methods refuse a row by raising a ValueError. The message of `read_input` has no subject, as in
    # "is empty", since `decode` puts the input's name before it.

    def read_input(self, cell: Path | bytes | Cell) -> np.ndarray:
        """Decode a file, its bytes or an array, and prepare it. Every result must have the same shape and type."""
        raise NotImplementedError

    def read_answer(self, cell: Cell) -> Answer:
        """Turn one answer, as the user wrote it, into the ids of the model's outputs."""
        raise NotImplementedError

    def read_context(self, cells: Mapping[str, Cell], answers: Sequence[Answer], wrong: Sequence[Answer]) -> object:
        """Read whatever else the model is given for a row, such as a decoder's tokens. It is hashed by its `repr`."""
        return None

    def stack_contexts(self, examples: Sequence[Example]) -> PyTree:
        """Turn the examples' contexts into arrays with a first axis of examples, for `mask` and `last_stream`."""
        return ()

    def mask(self, contexts: PyTree) -> PyTree:
        """Return what `Experiment` takes as `mask=`."""
        return None

    def last_stream(self, network: Network, inputs: jax.Array, contexts: PyTree, selection: Selection) -> jax.Array:
        """Run the network with `selection` marked, and return what its readout takes, as `(examples, asked, width)`.

        Index `i` of the second axis predicts output `i` of an answer.
        """
        raise NotImplementedError

    def as_floats(self, inputs: jax.Array) -> jax.Array:
        """Turn what `read_input` gives, with or without an axis of examples, into what the embedding takes."""
        return inputs

    def input_cell(self, cells: Mapping[str, Cell], column: str) -> Cell:
        """Return a row's input or counterfactual, joined with any other cell that says how to read it."""
        return cells[column]

    def decode(self, cell: Cell, folder: Path, label: str) -> tuple[str, np.ndarray]:
        """Return what to call a cell's input, and its array. Paths start at `folder`, and `label` names an array."""
        # Data sets on the hub hold each file as its bytes and its name.
        if isinstance(cell, Mapping) and {"bytes", "path"} == set(cell):
            label, cell = cell["path"] or label, cell["bytes"] or cell["path"]
        if isinstance(cell, str | os.PathLike):
            label = os.fspath(cell).strip()
            cell = folder / os.path.expanduser(label)
            if not os.path.isfile(cell):
                raise ValueError(f"there is no file {cell}")
        try:
            return label, self.read_input(cell)
        except ValueError as error:
            raise ValueError(f"{label} {error}") from None

    def choose_metric(self, metric: MetricChoice) -> Metric | None:
        return choose_metric(metric, self.model.outline.readout.weight.shape[0])

    def spell_answer(self, answer: Answer) -> str:
        """Return the text by which a result shows an answer."""
        raise NotImplementedError

    def token_labels(self, example: Example) -> list[str] | None:
        """Name each position, if all layers run over one sequence of tokens."""
        return None

    def warnings(self, examples: Sequence[Example]) -> list[str]:
        """Say what was assumed of the rows that their author may not expect."""
        return []

    def task(self, example: Example, first_input: np.ndarray) -> dict[str, object]:
        """Return what else a result records of the first example for its plots and its report, as JSON values."""
        return {}


_Class = TypeVar("_Class", bound=type[Medium])
_TABLE: dict[str, type[Medium]] = {}


def register(medium: _Class) -> _Class:
    _TABLE[medium.name] = medium
    return medium


def reads_text(model: ModelDescription) -> bool:
    return array_embedding(model.outline) is None


def medium_of(model: ModelDescription) -> Medium:
    embedding = array_embedding(model.outline)
    assert embedding is not None
    return _TABLE[embedding.medium](model)
