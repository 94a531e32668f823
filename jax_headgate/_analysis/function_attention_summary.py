"""Find the lines of attention for the report of a user's function, or of a model of images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._parts import position_number
from .._scores import Scores
from .._scores.over_images import ATTENTION_DETAIL
from .._transform.stage.source import FunctionSource
from .attention_lines import (
    ATTENTION,
    FIRST_POSITIONS,
    KEYS_SHOWN,
    MOST_EXAMPLES,
    MOST_TOKENS,
    StrongestKeys,
    lines_of_head,
    shown_effects,
)
from .image_attention import stored_overlays, study_of_images


def with_summary_of_function(scores: Scores, source: FunctionSource, indices: Sequence[int]) -> Scores:
    """Add lines of attention if the function has `tokens=`. Nothing says which query decides, so the last is shown.

    In an image, the class token decides, and all of its attention is kept for the heads with the largest effects.
    """
    shown, texts = list(shown_effects(scores)), source.texts.rows
    if texts is None or not shown or source.method.restore:
        return scores
    try:
        found = source.patterns()
    except ValueError as error:
        warnings = [*scores.details.get("warnings", ()), f"the report shows no attention: {error}"]
        return replace(scores, details={**scores.details, "warnings": warnings})
    wanted = dict.fromkeys(indices[place] for effect in shown for place in effect.places)
    examples = sorted(list(wanted)[: max(1, min(MOST_EXAMPLES, MOST_TOKENS // len(texts[0])))])
    rows = {effect.head.layer.name: found.row_of(effect.head.layer.stack, effect.head.layer.index) for effect in shown}

    strongest, tokens, of_first_token = {}, {}, {}
    for row, batch, patterns in found.in_batches(set(rows.values()), examples):
        for example, pattern in zip(batch.tolist(), patterns):
            if example in examples:
                real = np.flatnonzero(found.real_queries(row)[example])
                weights = pattern[real][:, :, real].swapaxes(0, 1)
                keys = np.argsort(-weights, axis=-1, kind="stable")[..., :KEYS_SHOWN]
                strongest[row, example] = StrongestKeys(
                    list(range(len(real))), np.take_along_axis(weights, keys, -1), keys
                )
                tokens[example] = [texts[example][place] for place in real]
                of_first_token[row, example] = pattern[0].copy()

    images, over_images = study_of_images(source), dict[str, tuple[int, np.ndarray]]()
    lines: dict[str, dict[str, object]] = {}
    for name, head, position, places in shown:
        for place in places:
            if (own := tokens.get(indices[place])) is not None:
                query = len(own) - 1 if images is None else 0
                if position is not None:
                    query = _real_index(source, position, indices[place], len(own))
                at, number = (rows[head.layer.name], indices[place]), head.layer.heads.index(head.number)
                lines.setdefault(name, {})[str(place)] = lines_of_head(
                    strongest[at], number, query, own, own, position is None
                )
                over_images.setdefault(head.name, (indices[place], of_first_token[at][number]))
    # An example's real tokens end where the position axis does.
    firsts = {
        str(place): {"prompt": source.positions[-len(tokens[example])]}
        for place, example in enumerate(indices)
        if example in tokens
    }
    details: dict[str, object] = {**scores.details, ATTENTION: lines, FIRST_POSITIONS: firsts}
    if images is not None:
        details[ATTENTION_DETAIL] = stored_overlays(images, over_images)
    return replace(scores, details=details)


def _real_index(source: FunctionSource, position: str, example: int, n_real: int) -> int:
    """Find a named or numbered position among an example's real tokens, which end where the position axis does."""
    number = position_number(position)
    if number is None:
        return int(source.named_positions()[position][example]) - len(source.positions) + n_real
    return number if number >= 0 else number + n_real
