"""Numbers for each patch, laid over an image. Importing this loads neither matplotlib nor Pillow."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import reading
from .axes import HeadsByPosition
from .data import ScoreData, clip, colour_limit, studied
from .drawing import COLOURS, LITERAL, Panel, drawable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ATTENTION_DETAIL = "attention_over_images"
MOST_OVERLAYS = 8
_COLUMNS = 4
_ATTENTION_COLOURS = "autumn"
# The strongest patch has this opacity, so that the image still shows through it.
_MOST_OPAQUE = 0.85


class Overlay(NamedTuple):
    title: str
    note: str
    values: np.ndarray
    """A number for each patch, as `(rows, columns)`."""
    jpeg: str | None
    """The image under them, in base 64, if they are of one image."""


class Overlays(NamedTuple):
    """Some overlays that are shown together."""

    caption: str
    each: Sequence[Overlay]
    limit: float | None
    """The size of the effect that has the fullest colour. It is `None` for attention, which each overlay scales."""

    def colours(self, overlay: Overlay) -> np.ndarray:
        """Return `(rows, columns, 4)` bytes. A patch is as opaque as its number is large."""
        from matplotlib import colormaps

        shares = np.nan_to_num(overlay.values / (self.limit or overlay.values.max() or 1)).clip(-1, 1)
        if self.limit is None:
            colours = colormaps[_ATTENTION_COLOURS](shares)
        else:
            colours = colormaps[COLOURS](0.5 + 0.4 * np.sign(shares))
        colours[..., 3] = _MOST_OPAQUE * np.abs(shares)
        colours[~np.isfinite(overlay.values)] = 0, 0, 0, 1
        return np.round(255 * colours).astype(np.uint8)

    @property
    def key(self) -> str:
        if self.limit is None:
            return "The brighter a patch, the more attention it gets, up to each head's own strongest."
        key = f"Red is negative and blue is positive, with the fullest colour at {self.limit:.3g}."
        if not all(np.isfinite(each.values).all() for each in self.each):
            key += " Black is not finite."
        return key

    def panel(self) -> Panel:
        return Panel(self.draw, 0.6 + 2.1 * math.ceil(len(self.each) / self._n_columns) * self._aspect)

    @property
    def _n_columns(self) -> int:
        return min(_COLUMNS, len(self.each))

    @property
    def _aspect(self) -> float:
        rows, columns = self.each[0].values.shape
        return rows / columns

    def draw(self, ax: "Axes") -> None:
        """Draw the overlays side by side. Each is 1 wide, and has its words above it."""
        across, down = 1.06, self._aspect + 0.26
        for index, overlay in enumerate(self.each):
            row, column = divmod(index, self._n_columns)
            left, top = across * column, down * row
            extent = left, left + 1, top + self._aspect, top
            ax.imshow(_faded(overlay.jpeg), "gray", vmin=0, vmax=1, extent=extent)
            ax.imshow(self.colours(overlay), extent=extent, interpolation="nearest")
            words = f"{drawable(overlay.title)}\n{drawable(overlay.note)}"
            ax.text(left + 0.5, top - 0.02, words, ha="center", va="bottom", fontsize=8, **LITERAL)
        ax.set(xlim=(-0.03, across * self._n_columns - 0.03), ylim=(top + self._aspect, -0.24))
        ax.set_axis_off()
        ax.set_title(f"{drawable(self.caption)}\n{self.key}", fontsize=8, **LITERAL)


def _faded(jpeg: str | None) -> np.ndarray:
    """Return an image in pale grey, so that every colour in the plot is that of a number."""
    from PIL import Image

    if jpeg is None:
        return np.full((1, 1), 0.93)
    with Image.open(io.BytesIO(base64.b64decode(jpeg)), formats=["JPEG"]) as image:
        return 0.25 + 0.75 * np.asarray(image.convert("L")) / 255


def effects_over_images(scores: ScoreData, vmax: float | None = None) -> list[Overlays]:
    """Lay out a sweep by position on images: the first image's own effects, and then the mean over all images."""
    task = scores.details.get("task", {})
    if tuple(scores.axes) != HeadsByPosition.names or "image" not in task:
        return []
    grid = tuple(task["image"]["grid"])
    if list(scores.labels) != list(map(str, range(1 + math.prod(grid)))):
        return []

    # In the last layer only the class token matters, so heads are chosen by their effects at the patches.
    sizes = np.nan_to_num(np.abs(scores.effect[..., 1:])).sum(-1)
    heads = sorted(map(tuple, np.argwhere(studied(scores).any(-1))), key=lambda head: -sizes[head])[:MOST_OVERLAYS]

    def laid_out(caption: str, effects: np.ndarray, jpeg: str | None) -> Overlays:
        each = [
            Overlay(
                scores.layout.name(*head), f"class token {effects[head][0]:+.2g}", effects[head][1:].reshape(grid), jpeg
            )
            for head in heads
        ]
        return Overlays(caption, each, vmax or colour_limit(np.array([overlay.values for overlay in each])))

    found = []
    if reading.example_rows(scores)[0] == (task["row"], task["prompt"]):
        caption = f"The effect at each patch of {clip(task['prompt'], 50)}"
        found.append(laid_out(caption, scores.per_example[..., 0], task["image"]["jpeg"]))
    if len(scores.examples) > 1 or not found:
        found.append(
            laid_out(f"The mean effect at each patch, over {len(scores.examples):,} images", scores.effect, None)
        )
    return found


def attention_overlay(title: str, weights: np.ndarray, picture: Mapping[str, Any]) -> Overlay:
    """`weights` is the class token's attention, to itself and then to each patch."""
    note = f"self {weights[0]:.2f}, strongest patch {weights[1:].max():.2f}"
    return Overlay(title, note, weights[1:].reshape(picture["grid"]), picture["jpeg"])


def attention_over_images(scores: ScoreData) -> list[Overlays]:
    """Lay out the attention that was stored with a result, if any was."""
    stored = scores.details.get(ATTENTION_DETAIL)
    if not stored:
        return []
    each = [
        attention_overlay(f"{head} on {clip(label, 40)}", np.array(weights), stored["pictures"][picture])
        for head, label, picture, weights in stored["heads"]
    ]
    return [Overlays("Where the class token attends, on the image that each head affects most", each, None)]
