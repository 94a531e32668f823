"""Where the heads of a user's own function attend."""

from collections.abc import Sequence

import numpy as np

from .._parts import HeadNames, Layout
from .._parts.attention import HEAD
from .._parts.layout import only_heads
from .._scores.patterns import Patterns
from .._support.memory import show_bytes
from .._transform.stage.source import FunctionSource
from .image_attention import PatternsOverImages, study_of_images


def patterns_of_function(source: FunctionSource, heads: HeadNames | None, memory: int) -> Patterns:
    """Find the patterns of a function's heads. Queries and keys stay where the function has them, with any padding."""
    found = source.patterns()
    staged = found.bound.staged
    layout = Layout(tuple(layer for layer in staged.traced.layout.layers if layer.part == HEAD.name))
    chosen = only_heads(layout, layout.names if heads is None else heads, "attention")
    if not chosen:
        raise ValueError("name at least one head")
    rows = {layer: found.row_of(layout.layers[layer].stack, layout.layers[layer].index) for layer, _ in chosen}
    shapes = {head: (staged.n_examples, *found.shape(rows[head[0]])) for head in chosen}
    check_room_for_patterns(list(shapes.values()), memory)

    arrays = {head: np.zeros(shape, np.float32) for head, shape in shapes.items()}
    for row, examples, weights in found.in_batches(set(rows.values()), range(staged.n_examples)):
        is_real = found.real_queries(row)[examples, :, None]
        for layer, head in chosen:
            if rows[layer] == row:
                arrays[layer, head][examples] = np.where(
                    is_real, weights[:, :, layout.layers[layer].heads.index(head)], 0
                )

    real = found.real_queries(rows[chosen[0][0]])
    texts = source.texts.rows or [list(map(str, range(real.shape[1])))] * len(real)
    tokens = list(map(_token_labels, texts, real))
    by_name = {layout.name(*head): array for head, array in arrays.items()}
    if (study := study_of_images(source)) is not None:
        return PatternsOverImages(by_name, layout, tokens, study)
    is_one_sequence = all(shape[1:] == (real.shape[1],) * 2 for shape in shapes.values())
    is_one_sequence &= all(np.array_equal(found.real_queries(row), real) for row in rows.values())
    is_one_sequence &= not any(place.crosses for place in staged.traced.places)
    return PatternsOfFunction(by_name, layout, tokens if is_one_sequence else [[] for _ in tokens], [])


def _token_labels(texts: Sequence[str], are_real: np.ndarray) -> list[str]:
    """Label one example's tokens. An empty label marks padding, so a real token with no text gets a space."""
    return [(text or " ") if is_real else "" for text, is_real in zip(texts, are_real)]


class PatternsOfFunction(Patterns):
    """A function's stacks may have any names, so those say nothing of which tokens a layer reads."""

    def _axis_labels(self, name: str, example: int) -> Sequence[dict[int, str]]:
        if self.tokens[example]:
            return [self._real_tokens("prompt", example)] * 2
        weights = self[name][example]
        return [{int(i): str(i) for i in np.flatnonzero(weights.any(axis=other))} for other in (1, 0)]


def check_room_for_patterns(shapes: Sequence[tuple[int, ...]], memory: int) -> int:
    """Return the bytes that patterns of these shapes take, or refuse them."""
    need = 4 * sum(int(np.prod(shape)) for shape in shapes)
    if need >= memory:
        raise MemoryError(
            f"the patterns of {len(shapes):,} heads need {show_bytes(need)}, but the budget leaves "
            f"{show_bytes(memory)} beside the weights: name fewer heads, use fewer prompts, or raise `memory=`"
        )
    return need
