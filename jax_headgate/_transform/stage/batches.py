"""Read a user's `batches=` again and again, one batch at a time, and check that it gives the same each time."""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..._support.digest import digest
from ..._support.pytrees import Array, PyTree
from ..gate.tracing import split

Batches = Iterable[Any] | Callable[[], Iterable[Any]]


@dataclass(frozen=True, eq=False, init=False)
class Batch:
    """One item of an `Experiment`'s `batches`, for a batch that has more than arguments.

    >>> x, real = np.ones((3, 5, 4), np.float32), np.ones((3, 5), bool)
    >>> batches = [hg.Batch(x, counterfactual=(3 * x,), mask=real)] * 2
    >>> experiment = hg.Experiment(lambda x: hg.mark(x, 2).sum(axis=(1, 2)), batches=batches, ablation="patch")
    >>> hg.sweep(experiment).per_example[0, 0].tolist()
    [20.0, 20.0, 20.0, 20.0, 20.0, 20.0]

    Args:
        args: the last arguments of the function.
        counterfactual: a tuple of other arguments, shaped as `args`.
        mask: which of this batch's tokens are real, in any form that `Experiment` takes.
        templates: a label for each of this batch's examples. A label means the same template in every batch.
        positions: the indices of named tokens in this batch's examples, as for `Experiment`.
    """

    args: tuple[PyTree, ...]
    counterfactual: Sequence[PyTree] | None
    mask: PyTree
    templates: Sequence[Hashable] | None
    positions: Mapping[str, Any] | None

    def __init__(
        self,
        *args: PyTree,
        counterfactual: Sequence[PyTree] | None = None,
        mask: PyTree = None,
        templates: Sequence[Hashable] | None = None,
        positions: Mapping[str, Any] | None = None,
    ) -> None:
        vars(self).update(args=args, counterfactual=counterfactual, mask=mask, templates=templates, positions=positions)


def arrays_of(batch: Batch) -> list[Array]:
    """List the arrays in a batch's arguments, and then those in its counterfactual."""
    return split((batch.args, batch.counterfactual))[0]


class BatchReader:
    """Access by index to a stream of batches.

    Each thread keeps one iterator and one batch, so reading the batches in order reads the stream once.
    """

    def __init__(self, batches: Batches, fn: Callable[..., PyTree], n_other_args: int) -> None:
        if isinstance(batches, Iterator):
            raise ValueError(
                "`batches=` is an iterator, which can be read only once, but it is needed once to count the examples "
                "and again for each analysis: pass a list, a data loader, or a function that returns a new iterator"
            )
        if isinstance(batches, str | bytes | dict) or not (isinstance(batches, Iterable) or callable(batches)):
            raise ValueError(
                "`batches=` must be a list, a data loader, or a function that returns an iterator, not "
                + type(batches).__name__
            )
        self._batches, self._fn, self._n_other_args = batches, fn, n_other_args
        self.digests: list[bytes] = []
        """The digest of each batch's arrays, as it was first read."""
        self._cursor = threading.local()

    def first_pass(self) -> Iterator[Batch]:
        """Yield every batch, and note its digest."""
        for item in self._open():
            batch = self._as_batch(item)
            self.digests.append(digest(*arrays_of(batch)))
            yield batch
        if not self.digests:
            raise ValueError("`batches=` is empty")

    def array(self, index: int, number: int) -> Array:
        """Return one of `arrays_of` the batch at `index`."""
        cursor = self._cursor
        if getattr(cursor, "index", None) != index:
            cursor.index = cursor.arrays = None  # The old batch is freed before the new one is read.
            arrays = arrays_of(self._as_batch(self._item(index)))
            if digest(*arrays) != self.digests[index]:
                raise ValueError(
                    f"batch {index} is not what it was when the experiment was made, so its effects would belong to "
                    "other examples: switch off shuffling and random augmentation, or seed them alike on each pass"
                )
            cursor.index, cursor.arrays = index, arrays
        return cursor.arrays[number]

    def _item(self, index: int) -> object:
        """Read the stream's item at `index`, starting again if this thread's iterator has passed it."""
        if isinstance(self._batches, Sequence) and index < len(self._batches):
            return self._batches[index]
        cursor = self._cursor
        if getattr(cursor, "n_read", index + 1) > index:
            cursor.items, cursor.n_read = self._open(), 0
        # If reading fails, the iterator is at an unknown place, and must not be used again.
        items, n_read, cursor.n_read = cursor.items, cursor.n_read, len(self.digests) + 1
        for position, item in enumerate(items, n_read):
            if position == index:
                cursor.n_read = index + 1
                return item
        raise ValueError(
            f"`batches=` had {len(self.digests)} batches when the experiment was made, but has now ended before batch "
            f"{index}: it must start again from the beginning each time that it is read"
        )

    def _open(self) -> Iterator[object]:
        return iter(self._batches if isinstance(self._batches, Iterable) else self._batches())

    def _as_batch(self, item: object) -> Batch:
        # PyTorch's data loaders turn tuples into lists. A list is one argument, unless the function cannot take it so.
        is_arguments = type(item) is tuple or (isinstance(item, list) and not self._takes(1) and self._takes(len(item)))
        if not isinstance(item, Batch):
            item = Batch(*item) if is_arguments else Batch(item)  # type: ignore[misc]
        args, counterfactual, mask = jax.tree.map(_as_array, (item.args, item.counterfactual, item.mask))
        templates = item.templates.tolist() if hasattr(item.templates, "tolist") else item.templates  # type: ignore[union-attr]
        return Batch(*args, counterfactual=counterfactual, mask=mask, templates=templates, positions=item.positions)

    def _takes(self, count: int) -> bool:
        """Say whether the function can be called with this many arguments from a batch."""
        try:
            inspect.signature(self._fn).bind(*[None] * (self._n_other_args + count))
        except TypeError:
            return False
        return True

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_cursor"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _cursor=threading.local())


def _as_array(leaf: object) -> object:
    """Turn another library's tensor into a NumPy array, which JAX can trace."""
    return np.asarray(leaf) if hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array) else leaf
