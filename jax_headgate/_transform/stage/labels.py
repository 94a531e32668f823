"""What a user says of a function's tokens: their text, and the names of some positions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._parts import position_number
from ..._support.pytrees import Array, is_traced
from .staged import StagedFunction
from .tokens import Masks, PositionAxis, check_examples_are_known, real_tokens

Indices = Mapping[str, Array]
"""For each name, each example's index along the arrays' own position axis. They are floats, as masks are."""


@dataclass(frozen=True)
class TokenTexts:
    """The text of each example's tokens. Instances all compare equal, so that labels change no pytree's structure."""

    rows: tuple[tuple[str, ...], ...] | None = field(default=None, compare=False)

    @classmethod
    def checked(cls, staged: StagedFunction, tokens: Sequence[Sequence[object]] | None) -> "TokenTexts":
        """Check a user's `tokens=`."""
        if tokens is None:
            return cls()
        wanted = staged.n_examples, _length(staged, "label tokens")
        if is_traced(tokens) or any(isinstance(row, str) or not np.iterable(row) for row in tokens):
            raise ValueError("`tokens=` must be a list for each example, with the text of each of its tokens")
        # The rows of an array of ids are shown as numbers.
        rows = tuple(tuple(map(str, row.tolist() if hasattr(row, "tolist") else row)) for row in tokens)
        if len(rows) != wanted[0] or {len(row) for row in rows} != {wanted[1]}:
            raise ValueError(f"`tokens=` must have {wanted[0]} rows of {wanted[1]} labels each, padding included")
        return cls(rows)


def checked_indices(staged: StagedFunction, positions: Mapping[str, ArrayLike] | None) -> Indices:
    """Check a user's `positions=`."""
    if positions is not None and not isinstance(positions, Mapping):
        raise ValueError('`positions=` must be a dict from names to indices, as in {"S2": [9, 8, 9]}')
    if not positions:
        return {}
    length, checked = _length(staged, "name positions"), {}
    for name, given in positions.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^\s,@*?\[\]]+", name) or position_number(name) is not None:
            raise ValueError(f"{name!r} cannot name a position: use a word such as 'S2'")
        xp = jnp if is_traced(given) else np
        indices = xp.asarray(given)
        if indices.dtype.kind not in "iu" or indices.shape not in ((), (staged.n_examples,)):
            raise ValueError(
                f"position {name!r} needs one whole number, or one for each of {staged.n_examples} examples"
            )
        if xp is np and not (-length <= indices.min() and indices.max() < length):
            raise ValueError(f"position {name!r} must be from {-length} to {length - 1}, as there are {length} tokens")
        if indices.shape:
            check_examples_are_known(staged, "name a position in each example")
        checked[name] = xp.broadcast_to(indices % length, (staged.n_examples,)).astype(np.float32)
    return checked


def on_axis(staged: StagedFunction, masks: Masks, indices: Indices, axis: PositionAxis | None) -> dict[str, np.ndarray]:
    """Convert named positions, which count padding, to indices on the position axis of gates, which does not."""
    if not indices:
        return {}
    if axis is None or is_traced((masks, indices)):
        raise ValueError(
            "named positions must be known: make the experiment where `positions=` and `mask=` are not traced"
        )
    real = real_tokens(staged, masks)
    if any(not np.array_equal(mask, real[0]) for mask in real):
        raise ValueError("the layers have different masks, so a named position would not be one token")
    table = np.broadcast_to(axis.indices(real[0]), (staged.n_examples, real[0].shape[1]))
    found = {name: table[np.arange(len(table)), np.asarray(each).astype(int)] for name, each in indices.items()}
    for name, each in found.items():
        if each.min() < 0:
            raise ValueError(
                f"position {name!r} is on padding in example {each.argmin()}: indices count the padding too"
            )
    return found


def _length(staged: StagedFunction, wish: str) -> int:
    """Return the number of positions, which must be the same in all layers."""
    views = staged.views(staged.first_size)
    lengths = {view.shape[1] for view in views}
    has_cross_attention = any(place.crosses for place in staged.traced.places)
    if len(lengths) > 1 or has_cross_attention or not all(view.clear for view in views):
        raise ValueError(f"cannot {wish}: the layers do not all run over one sequence of tokens that is known")
    return lengths.pop()
