"""Read the attention patterns of a function."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..._chains.calls import run
from ..._parts import Selection
from ..._parts.attention import HEAD, PATTERN
from ..find.unclear import unclear
from .bound import BoundFunction
from .staged import plain_calls
from .tokens import check_examples_are_known, real_tokens

_PATTERNS = Selection((PATTERN, HEAD))
# A pattern grows with the square of the length, so batches are kept small.
_TOKENS_PER_BATCH = 1024


@dataclass(frozen=True)
class FunctionPatterns:
    """A function that has been traced with a row for each layer's pattern, and then one for its heads."""

    bound: BoundFunction

    @classmethod
    def of(cls, bound: BoundFunction) -> "FunctionPatterns":
        bound = bound.with_parts(_PATTERNS)
        staged = bound.staged
        for place, view in zip(staged.traced.places, staged.views(staged.first_size)):
            if place.repeats or not view.clear:
                raise unclear(place, "show its attention")
        if staged.n_examples > 1:
            check_examples_are_known(staged, "show attention")
        return cls(bound)

    def row_of(self, stack: str, index: int) -> int:
        """Return the row of a layer's pattern."""
        layers = self.bound.staged.traced.layout.layers
        for row, layer in enumerate(layers):
            if (layer.part, layer.stack, layer.index) == (PATTERN.name, stack, index):
                return row
        raise ValueError(f"no pattern is marked in layer {index} of the stack {stack!r}: give its mark that `stack`")

    def shape(self, row: int) -> tuple[int, int]:
        """Count the queries and the keys of a pattern."""
        staged = self.bound.staged
        _, n_queries, _, n_keys = staged.views(staged.first_size)[staged.layer_places[row]].shape
        return n_queries, n_keys

    def real_queries(self, row: int) -> np.ndarray:
        """Return an `(examples, queries)` mask that is false on padding."""
        staged = self.bound.staged
        return np.broadcast_to(real_tokens(staged, self.bound.masks)[row], (staged.n_examples, self.shape(row)[0]))

    def in_batches(
        self, rows: Collection[int], examples: Sequence[int]
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield a row, some examples, and their `(examples, queries, heads, keys)` weights, for at least `examples`."""
        staged = self.bound.staged
        size, wanted = staged.n_examples, np.arange(staged.n_examples)
        if staged.split_arrays:
            most = min(len(examples), _TOKENS_PER_BATCH // max(self.shape(row)[0] for row in rows))
            size, wanted = max(1, most // staged.multiple) * staged.multiple, np.array(examples)
        sized = staged.sized(size)
        keys = {gap.row: gap.heads for gap in sized.cut.gaps if gap.row in rows}
        calls = plain_calls(sized)
        last = max(index for index, (step,) in enumerate(calls) if not set(keys.values()).isdisjoint(step.writes))
        for start in range(0, len(wanted), size):
            picked = wanted[start : start + size]
            given = self.bound.given(sized, np.pad(picked, (0, size - len(picked)), mode="edge"))
            values = run(calls[: last + 1], given, keep=keys.values())
            for row, key in keys.items():
                yield row, picked, np.asarray(values[key], np.float32)[: len(picked)]
