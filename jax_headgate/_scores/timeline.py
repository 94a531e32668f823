"""Results of a model of speech, drawn along time. The encoder's positions are frames, and the decoder's are tokens."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .._parts import Layout
from .data import TIMELINE, ScoreData, clip, colour_limit, size
from .drawing import BLANK, COLOURS, LITERAL, Panel, drawable
from .patterns import Patterns, sides_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MOST_UNITS, _MOST_LABELS = 24, 48


def timeline_panels(scores: ScoreData, vmax: float | None, scale_label: str) -> list[Panel]:
    """Draw the encoder's units against seconds, and the decoder's against tokens. The largest of each are shown."""
    timeline, sizes = scores.details[TIMELINE], size(scores)
    in_encoder = np.isin(np.arange(len(sizes)), timeline["encoder_rows"])[:, None]
    panels = []
    for is_encoder in (True, False):
        largest = np.where(in_encoder == is_encoder, sizes.max(-1), -1)
        n_studied = int((largest >= 0).sum())
        if not n_studied:
            continue
        chosen = np.sort(np.argsort(-largest, axis=None, kind="stable")[: min(n_studied, _MOST_UNITS)])
        cells = np.unravel_index(chosen, largest.shape)
        n_positions = np.flatnonzero((sizes[cells] >= 0).any(0)).max() + 1
        effects = scores.effect[cells][:, :n_positions]
        draw = partial(
            _draw_effects,
            effects=effects,
            names=[scores.layout.name(int(row), int(unit)) for row, unit in zip(*cells)],
            seconds_per_frame=timeline["seconds_per_frame"] if is_encoder else None,
            tokens=timeline["tokens"],
            # One frame does far less than one token, so each panel has a scale of its own.
            limit=vmax or colour_limit(effects),
            scale_label=scale_label,
            title=f"the {len(chosen)} largest of {n_studied:,}" if len(chosen) < n_studied else "",
        )
        panels.append(Panel(draw, 2.8 + 0.18 * len(chosen)))
    return panels


def _draw_effects(
    ax: "Axes",
    *,
    effects: np.ndarray,
    names: Sequence[str],
    seconds_per_frame: float | None,
    tokens: Sequence[str],
    limit: float,
    scale_label: str,
    title: str,
) -> None:
    extent = (*_limits(effects.shape[1], seconds_per_frame), len(names) - 0.5, -0.5)
    image = ax.imshow(effects, COLOURS, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest", extent=extent)
    ax.set_yticks(range(len(names)), list(map(drawable, names)), fontsize=8, **LITERAL)
    if seconds_per_frame is None:
        _label_tokens(ax.xaxis, tokens[: effects.shape[1]], rotation=90)
    ax.set(xlabel="the first example's token" if seconds_per_frame is None else "time (s)", facecolor=BLANK)
    ax.set_title(title, fontsize=9)
    ax.grid(False)
    ax.figure.colorbar(image, ax=ax, pad=0.02).set_label(
        textwrap.fill(drawable(scale_label), 36), fontsize=8, **LITERAL
    )


def _limits(count: int, seconds_per_frame: float | None) -> tuple[float, float]:
    """Return the ends of an axis of frames, or else of tokens, each of which is centred on its number."""
    return (-0.5, count - 0.5) if seconds_per_frame is None else (0, count * seconds_per_frame)


def _label_tokens(axis: "Axis", tokens: Sequence[str], rotation: int) -> None:
    step = math.ceil(len(tokens) / _MOST_LABELS)
    labels = [drawable(clip(token, 16)) for token in tokens[::step]]
    axis.set_ticks(range(0, len(tokens), step), labels, fontsize=8, rotation=rotation, **LITERAL)


class PatternsAlongTime(Patterns):
    """The patterns of a model of speech. Each of its `tokens` is the time at which a frame begins."""

    _scale_label = "attention, as a share of the panel's largest"

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        layout: Layout,
        decoder_tokens: list[list[str]],
        n_frames: int,
        n_sounding: Sequence[int],
        seconds_per_frame: float,
    ) -> None:
        times = [f"{frame * seconds_per_frame:.2f} s" for frame in range(n_frames)]
        super().__init__(arrays, layout, [times] * len(decoder_tokens), decoder_tokens)
        self._n_sounding, self._seconds_per_frame = n_sounding, seconds_per_frame

    def _draw(self, ax: "Axes", name: str, example: int) -> None:
        sides = sides_of(self._layout.layers[self._layout.index(name)[0]])
        tokens = list(self._real_tokens("decoder", example).values())
        counts = [self._n_sounding[example] if side == "prompt" else len(tokens) for side in sides]
        steps = [self._seconds_per_frame if side == "prompt" else None for side in sides]
        pattern = self[name][example, : counts[0], : counts[1]]
        # Attention is spread over many frames, so each panel has a scale of its own, which its title gives.
        most = float(pattern.max())
        (top, bottom), across = map(_limits, counts, steps)
        extent = (*across, bottom, top)
        ax.imshow(pattern / (most or 1), "Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest", extent=extent)
        for axis, side, role, rotation in zip((ax.yaxis, ax.xaxis), sides, ("from (query)", "to (key)"), (0, 90)):
            axis.set_label_text(f"{role}, in seconds" if side == "prompt" else role)
            if side != "prompt":
                _label_tokens(axis, tokens, rotation)
        title = f"{name}: full colour is {most:.2g}"
        if counts[1] < len(self.tokens[example]) and sides[1] == "prompt":
            title += f"\n{1 - pattern.sum(-1).mean():.0%} goes to the silence after the sound"
        ax.set_title(title, fontsize=10)
        ax.grid(False)
