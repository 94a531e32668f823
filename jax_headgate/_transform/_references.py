"""Masks, positions, and the means that stand in for a head."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._cut import Gap, replicated
from ._gated import unclear
from ._plan import Plan

_TOKENS_PER_BATCH = 2048


def layer_places(plan: Plan) -> list[int]:
    """For each layer, the number of its place: the first, if branches share it."""
    found = {int(row): n for n, place in reversed(list(enumerate(plan.program.places))) for row in place.rows.flat}
    return [found[row] for row in range(len(plan.program.layout))]


def follows_examples(plan: Plan, place: int) -> bool:
    """Whether row `i` of a place's head outputs belongs to example `i`."""
    one = plan.n_examples == 1 and plan.views(1)[place].shape[0] == 1
    return one or plan.example_axes[place] is not None


def layer_masks(plan: Plan, mask: Any) -> list[np.ndarray | None]:
    """Each layer's `(examples, positions)` mask, from one for all, or one for each stack or layer."""
    layers, places = plan.program.layout.layers, plan.program.places
    stacks = list(dict.fromkeys(layer.stack for layer in layers))
    if mask is None:
        return [None] * len(layers)
    if isinstance(mask, Mapping):
        if set(mask) != set(stacks):
            raise ValueError(f"mask must name each of the stacks {stacks}, not {list(mask)}; None means no padding")
        masks = [mask[layer.stack] for layer in layers]
    elif isinstance(mask, list | tuple) and any(each is None or np.ndim(each) == 2 for each in mask):
        if len(mask) != len(layers):
            raise ValueError(f"got masks for {len(mask)} layers, but the function has {len(layers)}")
        masks = list(mask)
    elif len(stacks) > 1 or len({place.crosses for place in places if place.crosses is not None}) > 1:
        raise ValueError(
            "the function has several stacks or cross-attention, so its layers may run over different "
            f"tokens. Give a list of {len(layers)} masks, one for each layer's queries, or a dict by stack."
        )
    else:
        masks = [mask] * len(layers)
    return [
        None if each is None else _checked(plan, each, layer.name, place)
        for each, layer, place in zip(masks, layers, layer_places(plan))
    ]


def _checked(plan: Plan, mask: Any, name: str, number: int) -> np.ndarray:
    mask, place, view = np.asarray(mask), plan.program.places[number], plan.views(plan.first_size)[number]
    if place.repeats or not view.clear:
        raise unclear(place, "apply a mask")
    if not follows_examples(plan, number) and view.shape[0] > 1:
        raise ValueError(f"cannot apply a mask: the batch axis of layer {name} is not the example axis")
    shape = (plan.n_examples if follows_examples(plan, number) else 1, view.shape[1])
    if mask.shape != shape:
        raise ValueError(
            f"the mask has shape {mask.shape}, but layer {name} has (examples, positions) = {shape}. "
            "For layers of different lengths, give a list with a mask for each layer, or a dict by stack."
        )
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("the mask must be true or 1 on real tokens, and false or 0 on padding")
    if not mask.any(axis=1).all():
        raise ValueError(f"the mask leaves example {np.argmin(mask.any(axis=1))} with no real token")
    return mask.astype(bool)


def positions(plan: Plan, masks: Sequence[np.ndarray | None]) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Each layer's `Site.position`, and the labels of the position axis."""
    views = plan.views(plan.first_size)
    real = [
        np.ones((1, views[place].shape[1] if views[place].clear else 1), bool) if mask is None else mask
        for mask, place in zip(masks, layer_places(plan))
    ]
    lengths = [mask.sum(axis=1, keepdims=True) for mask in real]
    longest = int(max(length.max() for length in lengths))
    from_end = any(length.min() != length.max() for length in lengths)
    indices = [
        np.where(mask, mask.cumsum(axis=1) - 1 + (longest - length) * from_end, -1).astype(np.int32)
        for mask, length in zip(real, lengths)
    ]
    return indices, tuple(range(-longest, 0) if from_end else range(longest))


def template_numbers(plan: Plan, templates: Sequence[Hashable], masks: Sequence[np.ndarray | None]) -> np.ndarray:
    labels = np.asarray(templates).tolist() if isinstance(templates, np.ndarray | jax.Array) else templates
    if isinstance(labels, str) or len(labels) != plan.n_examples:
        raise ValueError(f"templates must hold one label for each of the {plan.n_examples} examples")
    first: dict[Hashable, int] = {}
    leaders = np.array([first.setdefault(label, i) for i, label in enumerate(labels)])
    for mask in masks:
        if mask is not None and len(mask) > 1 and (odd := (mask != mask[leaders]).any(axis=1)).any():
            i = int(np.argmax(odd))
            raise ValueError(
                f"examples {leaders[i]} and {i} share the template {labels[i]!r} but are padded differently, "
                "so their positions do not line up"
            )
    for number, place in enumerate(plan.program.places):
        if not follows_examples(plan, number):
            raise ValueError(f"cannot average by template: the batch axis at {place.source} is not the example axis")
    return np.unique(leaders, return_inverse=True)[1].astype(np.int32)


def choose(*pairs: jax.Array) -> tuple[jax.Array]:
    """From heads and whether their branch is taken, alternately, the heads that count."""
    heads = pairs[0]
    for other, taken in zip(pairs[2::2], pairs[3::2]):
        heads = jnp.where(taken, other, heads)
    return (heads,)


def _recordings(plan: Plan, arrays: Sequence[Any], consts: Sequence[Any]) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """Batches of examples, each with every layer's head outputs in float32."""
    for place in plan.program.places:
        if place.repeats:
            raise unclear(place, "take one mean of its heads")
    size = plan.n_examples
    if plan.split_arrays:
        length = max(view.shape[1] for view in plan.views(plan.first_size))
        size = max(1, _TOKENS_PER_BATCH // length // plan.multiple) * plan.multiple
    for start in range(0, plan.n_examples, size):
        picked = np.arange(start, min(start + size, plan.n_examples))
        sized = plan.sized(len(picked))
        values = plan.run(sized, plan.given(sized, arrays, consts, picked))
        pairs: list[list[Any]] = [[] for _ in plan.program.layout.layers]
        for gap in sized.cut.steps:
            if isinstance(gap, Gap):
                pairs[gap.row] += [values[gap.heads], values.get(gap.taken)]
        yield picked, [choose(*each)[0].astype(jnp.float32) for each in pairs]


def means(plan: Plan, arrays: Sequence[Any], consts: Sequence[Any], masks: Sequence[np.ndarray | None]) -> list[Any]:
    """Each layer's `(heads, dim)` mean over real tokens."""
    totals: list[Any] = [0.0] * len(masks)
    counts = [0] * len(masks)
    for picked, recorded in _recordings(plan, arrays, consts):
        for row, (heads, mask) in enumerate(zip(recorded, masks)):
            real = np.ones(heads.shape[:2], bool) if mask is None else mask[picked] if len(mask) > 1 else mask
            # Padding may hold NaN, which multiplying by zero would keep.
            totals[row] += jnp.where(real[..., None, None], heads, 0).sum(axis=(0, 1))
            counts[row] += int(real.sum())
    return [total / count for total, count in zip(totals, counts)]


def template_means(plan: Plan, arrays: Sequence[Any], consts: Sequence[Any], numbers: np.ndarray) -> list[Any]:
    """Each layer's `(templates, positions, heads, dim)` means."""
    counts = np.bincount(numbers).astype(np.float32)
    totals: list[Any] = [0.0] * len(plan.program.layout)
    for picked, recorded in _recordings(plan, arrays, consts):
        for row, heads in enumerate(recorded):
            totals[row] += jax.ops.segment_sum(replicated(heads), numbers[picked], len(counts))
    return [total / counts[:, None, None, None] for total in totals]
