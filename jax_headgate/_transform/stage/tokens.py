"""What is known of a function's tokens: which are real, which position each has, and which template.

Inside a JAX transform, a mask or the templates may be tracers. The checks that need their values are then left out, or
are made part of the computation, so that a failure gives NaN.
"""

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._ablations.template import number_templates
from ..._parts import Layer, Point, part_of
from ..._support.pytrees import Array, PyTree, is_traced
from ..find.unclear import unclear
from .staged import StagedFunction

Masks = Sequence[Array | None]
"""For each layer, an `(examples, positions)` array that is 0 on padding, or `None` if every token is real.

They hold floats, so that an experiment whose other arrays are floats can be differentiated as a whole.
"""


@dataclass(frozen=True)
class DecoderMask:
    """The mask of a loaded model whose encoder has no padding. It serves whichever parts have rows."""

    real: Array

    def for_rows(self, layers: Sequence[Layer]) -> list[Array | None]:
        return [None if runs_over_encoder(layer) else self.real for layer in layers]


def runs_over_encoder(layer: Layer) -> bool:
    """Say whether a loaded model's row is in its encoder, or has the keys or values that are made from its output."""
    return layer.stack == "encoder" or (layer.stack == "cross" and _holds_keys_or_values(layer))


def layer_masks(staged: StagedFunction, mask: PyTree) -> Masks:
    """Check a user's `mask=`, which is one mask for all layers, or one for each stack or layer."""
    layers, places = staged.traced.layout.layers, staged.traced.places
    stacks = list(dict.fromkeys(layer.stack for layer in layers))
    if mask is None:
        return [None] * len(layers)
    if isinstance(mask, DecoderMask):
        mask = mask.for_rows(layers)
    is_by_row = isinstance(mask, list | tuple) and any(each is None or np.ndim(each) == 2 for each in mask)
    if not is_by_row and (crossing := [layers[row] for row in _rows_over_other_tokens(staged)]):
        raise ValueError(
            f"{crossing[0].name} is of cross-attention, so it runs over other tokens than its queries. Give a list of "
            f"{len(layers)} masks, one for each row of the layout."
        )
    if isinstance(mask, Mapping):
        if set(mask) != set(stacks):
            raise ValueError(f"mask must name each of the stacks {stacks}, not {list(mask)}; None means no padding")
        masks = [mask[layer.stack] for layer in layers]
    elif is_by_row:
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

    # Layers that were given one mask go on sharing one array.
    arrays: dict[int, Array] = {}
    for each, layer, place in zip(masks, layers, staged.layer_places):
        if each is not None:
            _check_shape(staged, np.shape(each), layer.name, place)
            if id(each) not in arrays:
                arrays[id(each)] = _as_floats(each)
    return [arrays.get(id(each)) for each in masks]


def _rows_over_other_tokens(staged: StagedFunction) -> list[int]:
    """List the rows of keys and values in cross-attention, which was either detected or marked as the stack `cross`."""
    rows = []
    for row, (layer, place) in enumerate(zip(staged.traced.layout.layers, staged.layer_places)):
        crosses = staged.traced.places[place].crosses or layer.stack == "cross"
        if crosses and _holds_keys_or_values(layer):
            rows.append(row)
    return rows


def _holds_keys_or_values(layer: Layer) -> bool:
    return part_of(layer).point in (Point.KEYS, Point.VALUES)


def masks_like(staged: StagedFunction, other: StagedFunction, masks: Masks) -> Masks:
    """Give each row its mask from another trace of the function. A row that `known_masks` leaves out gets `None`."""
    known = known_masks(staged, other, masks)
    return layer_masks(staged, [known.get(layer.name) for layer in staged.traced.layout.layers])


def known_masks(staged: StagedFunction, other: StagedFunction, masks: Masks) -> dict[str, Array | None]:
    """Work out the mask of each row, by its name, from the `masks` of a trace of the function that has other parts.

    A row takes the mask of a row in its layer that runs over the same tokens. The mask of cross-attention's queries
    says nothing of its keys and values, so their rows are left out unless the other trace has one of them.
    """
    rows, other_rows = staged.traced.layout.layers, other.traced.layout.layers
    names = [layer.name for layer in rows]
    real = next((mask for mask in masks if mask is not None), None)
    if real is None:
        return dict.fromkeys(names)
    has_encoder = any(layer.stack == "encoder" for layer in rows)
    if has_encoder and all(map(operator.is_, masks, DecoderMask(real).for_rows(other_rows))):
        return dict(zip(names, DecoderMask(real).for_rows(rows)))

    by_name = {layer.name: mask for layer, mask in zip(other_rows, masks)}
    by_sequence = dict(zip(_sequences(other), masks))
    known = {}
    for name, sequence in zip(names, _sequences(staged)):
        if name in by_name:
            known[name] = by_name[name]
        elif sequence in by_sequence:
            known[name] = by_sequence[sequence]
        elif sequence.is_attended_to:
            continue
        elif all(mask is real for mask in masks):
            known[name] = real
        else:
            raise ValueError('the masks differ between layers, and some layer has none: add "head" to `parts=`')
    return known


class _Sequence(NamedTuple):
    """The tokens that a row runs over: its layer's own, or the other sequence that cross-attention attends to."""

    stack: str
    layer_index: int
    is_attended_to: bool


def _sequences(staged: StagedFunction) -> list[_Sequence]:
    """List the sequence of each row."""
    crossing, layers = _rows_over_other_tokens(staged), staged.traced.layout.layers
    return [_Sequence(layer.stack, layer.index, row in crossing) for row, layer in enumerate(layers)]


def _check_shape(staged: StagedFunction, shape: tuple[int, ...], name: str, number: int) -> None:
    place, view = staged.traced.places[number], staged.views(staged.first_size)[number]
    if place.repeats or not view.clear:
        raise unclear(place, "apply a mask")
    if not staged.follows_examples(number) and view.shape[0] > 1:
        raise _no_example_axis(staged, "apply a mask", f"of layer {name}")
    wanted = (staged.n_examples if staged.follows_examples(number) else 1, view.shape[1])
    if shape != wanted:
        raise ValueError(
            f"the mask has shape {shape}, but layer {name} has (examples, positions) = {wanted}. "
            "For layers of different lengths, give a list with a mask for each layer, or a dict by stack."
        )


def _as_floats(mask: PyTree) -> Array:
    if is_traced(mask):
        return mask.astype(bool).astype(jnp.float32)
    mask = np.asarray(mask)
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("the mask must be true or 1 on real tokens, and false or 0 on padding")
    if not mask.any(axis=1).all():
        raise ValueError(f"the mask leaves example {np.argmin(mask.any(axis=1))} with no real token")
    return mask.astype(np.float32)


def _no_example_axis(staged: StagedFunction, wish: str, where: str) -> ValueError:
    if staged.has_been_run:
        return ValueError(f"cannot {wish}: the batch axis {where} is not the example axis")
    return ValueError(
        f"cannot {wish}: inside a JAX transform the function cannot be tried, and its jaxpr does not show that the "
        f"batch axis {where} is the example axis. Make the experiment outside the transform, and pass it in."
    )


def real_tokens(staged: StagedFunction, masks: Masks) -> list[Array]:
    """Return a boolean `(examples or 1, positions)` mask for each layer, which is on the host unless it is traced."""
    views, found = staged.views(staged.first_size), list[Array]()
    for mask, place in zip(masks, staged.layer_places):
        if mask is None:
            found.append(np.ones((1, views[place].shape[1] if views[place].clear else 1), bool))
        else:
            found.append((mask if is_traced(mask) else np.asarray(mask)) != 0)
    return found


class PositionAxis(NamedTuple):
    """The position axis of gates, on which each real token of each layer has an index."""

    length: int
    from_end: bool
    """Whether the examples differ in length. They then end together, and their positions count from the end."""

    @classmethod
    def of(cls, batches: Iterable[Sequence[Array]]) -> "PositionAxis":
        """Find the axis for the `real_tokens` of some batches."""
        by_batch = [[np.unique(mask.sum(axis=1)) for mask in masks] for masks in batches]
        by_layer = [np.unique(np.concatenate(lengths)) for lengths in zip(*by_batch)]
        return cls(int(max(lengths.max() for lengths in by_layer)), any(len(lengths) > 1 for lengths in by_layer))

    @property
    def labels(self) -> tuple[int, ...]:
        return tuple(range(-self.length, 0) if self.from_end else range(self.length))

    def indices(self, real: Array) -> Array:
        """Return one layer's `Site.position`: the index of each real token on this axis, and -1 on padding."""
        xp = real.__array_namespace__()
        counts = real.astype(np.int32)
        indices = counts.cumsum(axis=1) - 1
        if self.from_end:
            indices += self.length - counts.sum(axis=1, keepdims=True)
        return xp.where(real, indices, -1).astype(np.int32)

    def fits(self, real: Sequence[Array]) -> jax.Array:
        """Compute whether this is the axis of some traced `real_tokens`."""
        lengths = [jnp.sum(mask, axis=1) for mask in real]
        longest = jnp.stack([each.max() for each in lengths]).max()
        from_end = jnp.stack([each.min() != each.max() for each in lengths]).any()
        return (longest == self.length) & (from_end == self.from_end)


class AxisFromStart(PositionAxis):
    """An axis on which the tokens of every example and layer begin together, whatever their lengths."""

    def fits(self, real: Sequence[Array]) -> jax.Array:
        return jnp.stack([jnp.sum(mask, axis=1).max() for mask in real]).max() == self.length


def template_labels(staged: StagedFunction, templates: Sequence[Hashable] | Array) -> Sequence[Hashable] | Array:
    """Check a user's `templates=`, and return it as a list unless it is traced."""
    if isinstance(templates, np.ndarray | jax.Array) and not is_traced(templates):
        templates = np.asarray(templates).tolist()
    is_one_each = not isinstance(templates, str) and len(templates) == staged.n_examples
    if not is_one_each or (is_traced(templates) and np.ndim(templates) != 1):  # type: ignore[arg-type]
        raise ValueError(f"templates must hold one label for each of the {staged.n_examples} examples")
    check_examples_are_known(staged, "average by template")
    return templates


def check_examples_are_known(staged: StagedFunction, wish: str) -> None:
    """Refuse a `wish` unless, at every place, row `i` of the heads is known to belong to example `i`."""
    for number, place in enumerate(staged.traced.places):
        if not staged.follows_examples(number):
            raise _no_example_axis(staged, wish, f"at {place.source}")


class Templates(NamedTuple):
    """The groups of examples that share their means."""

    numbers: Array
    """The number of each example's template. These are floats, as masks are."""
    n_templates: int
    line_up: jax.Array | bool
    """Whether the examples of each template are padded alike. Unless arrays are traced, `of` raises if they are not."""

    @classmethod
    def of(cls, labels: Sequence[Hashable] | Array, masks: Masks) -> "Templates":
        """Number the result of `template_labels`."""
        numbers: Array
        leaders: Array
        if isinstance(labels, jax.Array):
            # How many labels there are is not known yet, so each gets the index of the first example that has it.
            numbers = leaders = jnp.argmax(labels[:, None] == labels[None, :], axis=1)
            count = len(labels)
        else:
            numbers = number_templates(labels)
            leaders, count = np.unique(numbers, return_index=True)[1][numbers], int(numbers.max()) + 1

        line_up: jax.Array | bool = True
        for mask in {id(mask): mask for mask in masks if mask is not None and len(mask) > 1}.values():
            if is_traced((mask, leaders)):
                line_up &= (mask == jnp.asarray(mask)[leaders]).all()
            elif (is_odd := (mask != mask[leaders]).any(axis=1)).any():
                odd = int(np.argmax(is_odd))
                raise ValueError(
                    f"examples {leaders[odd]} and {odd} share the template {labels[odd]!r} but are padded differently, "
                    "so their positions do not line up"
                )
        return cls(numbers.astype(np.float32), count, line_up)
