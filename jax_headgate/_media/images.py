"""The medium of images, for vision transformers. An answer is a label, which is read at the class token."""

import base64
import io
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import cast

import jax
import numpy as np

from .._metrics import Metric, MetricChoice, choose_metric
from .._metrics.similarity import SIMILARITY
from .._networks.description import ModelDescription
from .._networks.network import Network
from .._networks.patches import PatchEmbedding
from .._parts import Selection
from .._prompts.columns import Cell
from .._prompts.labels import class_index
from .._support.pytrees import PyTree
from .medium import Answer, Example, Medium, register
from .preparing_images import ImagePreparation

_READ = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".jp2")
# A folder's photographs in these formats are refused by row, so that none is left out unnoticed.
_REFUSED = (".heic", ".heif")
_THUMBNAIL = 224, 224
_LABELS_SHOWN = 5


@register
class Images(Medium):
    name = "image"
    suffixes = _READ + _REFUSED
    section = "image_processor"
    folders_are_answers = True

    def __init__(self, model: ModelDescription) -> None:
        super().__init__(model)
        self._labels = model.outline.labels
        self._preparation = ImagePreparation.of(self.settings, model.outline.family)
        embedding = cast(PatchEmbedding, model.outline.tower.embedding)
        shape = 3, *self._preparation.size
        self._grid, self._patch = embedding.grid(shape), embedding.patch
        if not embedding.takes(shape) or not all(self._grid):
            raise ValueError(
                f"the image processor of {model.checkpoint.name} gives images of {shape}, but its config.json takes "
                f"{embedding.input_shape}, in patches of {embedding.patch}"
            )

    def read_input(self, cell: Path | bytes | Cell) -> np.ndarray:
        from .decoding_images import decode_image

        return self._preparation.pixels(decode_image(cell))

    def as_floats(self, inputs: jax.Array) -> jax.Array:
        return self._preparation.normalised(inputs)

    def read_answer(self, cell: Cell) -> Answer:
        return (_find_label(cell, self._labels),)

    def spell_answer(self, answer: Answer) -> str:
        return self._labels[answer[0]]

    def last_stream(self, network: Network, inputs: jax.Array, contexts: PyTree, selection: Selection) -> jax.Array:
        batch = cast(PatchEmbedding, network.tower.embedding).batch(self.as_floats(inputs))
        return network.tower(batch, None, selection)[:, :1]

    def choose_metric(self, metric: MetricChoice) -> Metric | None:
        if self._labels:
            return super().choose_metric(metric)
        if metric == "logprob":  # This is the default, so the user may have chosen no metric at all.
            return SIMILARITY
        if isinstance(metric, str) and metric != SIMILARITY.name:
            raise ValueError(
                f"{self.model.checkpoint.name} has no classifier, and so no logits for the metric {metric}: use "
                '`metric="similarity"`, or in Python a function of the class token'
            )
        return choose_metric(metric, self.model.outline.blocks[-1].width)

    def token_labels(self, example: Example) -> list[str]:
        return ["class", *(f"r{row}c{column}" for row, column in np.ndindex(self._grid))]

    def task(self, example: Example, first_input: np.ndarray) -> dict[str, object]:
        return {"image": self.picture(first_input)}

    def picture(self, pixels: np.ndarray) -> dict[str, object]:
        """Return a small JPEG of the area that an image's patches cover, and the numbers of their rows and columns."""
        from PIL import Image

        height, width = self._grid[0] * self._patch[0], self._grid[1] * self._patch[1]
        image = Image.fromarray(np.array(pixels[:height, :width]))
        image.thumbnail(_THUMBNAIL)
        image.save(file := io.BytesIO(), "JPEG", quality=70)
        return {"jpeg": base64.b64encode(file.getvalue()).decode(), "grid": list(self._grid)}


def _find_label(cell: Cell, labels: Sequence[str]) -> int:
    """Find a label by its name, or by one of its names such as `tabby` in `tabby, tabby cat`, or else by its number."""
    if isinstance(cell, bool) or not isinstance(cell, str | int | float | Decimal):
        raise ValueError(f"an answer must be a label's name or number, not {type(cell).__name__}")
    text = str(cell).strip()
    readings = (
        lambda label: label == text,
        lambda label: _plain(label) == _plain(text),
        lambda label: _plain(text) in map(_plain, label.split(",")),
    )
    for names_it in readings:
        found = [index for index, label in enumerate(labels) if names_it(label)]
        if len(found) == 1:
            return found[0]
        if found:
            listed = " and ".join(f"{index} ({labels[index]})" for index in found[:_LABELS_SHOWN])
            raise ValueError(f"{text!r} names the labels {listed}: give its number")
    names = [name for label in labels for name in label.split(",")]
    if (number := class_index(text, len(labels), names)) is not None:
        return number
    alike = [label for label in labels if _plain(text) in _plain(label).replace(",", "").split()]
    shown = ", ".join(map(repr, (alike or labels)[:_LABELS_SHOWN]))
    raise ValueError(f"{text!r} is not one of the model's {len(labels):,} labels, which include {shown}")


def _plain(name: str) -> str:
    """Return a name without its case, and with spaces for the underscores that a folder's name often has."""
    return name.replace("_", " ").strip().casefold()
