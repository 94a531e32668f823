"""Group gate configurations into chunks that run together."""

from dataclasses import dataclass
from functools import partial

import numpy as np

# Each width means compiling every stage again, which a smaller saving would not repay.
_WORTH_COMPILING = 0.96


@dataclass(frozen=True)
class Chunk:
    configs: np.ndarray
    start: int
    """The first site that they change, counted among the chain's sites."""
    width: int
    """How many run at once: at least `len(configs)`, and either 1 or the one width of the whole plan."""
    cost: float


def plan_chunks(starts: np.ndarray, n_sites: int, rows: int, widest: int, overhead: int) -> list[Chunk]:
    """Chunks for configurations that first change the sites `starts`; `n_sites` there means none.

    A call costs as much as `overhead` rows besides its own, which is the price of reading the weights.
    """
    groups = {int(start): np.flatnonzero(starts == start) for start in np.unique(starts[starts < n_sites])}

    def call(width: int) -> int:
        return overhead + width * rows

    def total(width: int, singly: bool) -> float:
        """What is left over from full chunks fills up one more, or else may run `singly`."""
        cost = 0
        for start, group in groups.items():
            n_full, n_left = divmod(len(group), width)
            rest = min(call(width), n_left * call(1)) if singly or not n_left else call(width)
            cost += (n_sites - start) * (n_full * call(width) + rest)
        return cost

    largest = max(map(len, groups.values()), default=1)
    widths = range(1, max(1, min(widest, largest)) + 1)
    # From the fewest programs to the most.
    width, singly = 1, False
    for leftovers_singly in (False, True):
        best = min(widths, key=partial(total, singly=leftovers_singly))
        if total(best, leftovers_singly) < _WORTH_COMPILING * total(width, singly):
            width, singly = best, leftovers_singly

    chunks = []
    for start, group in groups.items():
        for configs in np.split(group, range(width, len(group), width)):
            if singly and len(configs) * call(1) <= call(width):
                chunks += [Chunk(one, start, 1, (n_sites - start) * call(1)) for one in configs[:, None]]
            else:
                chunks.append(Chunk(configs, start, width, (n_sites - start) * call(width)))
    return chunks


def deal(chunks: list[Chunk], n_parts: int) -> list[int]:
    """Which part each chunk belongs to. The costliest go first, each to the part that has least so far."""
    loads, parts = [0.0] * n_parts, [0] * len(chunks)
    for index in sorted(range(len(chunks)), key=lambda index: -chunks[index].cost):
        parts[index] = loads.index(min(loads))
        loads[parts[index]] += chunks[index].cost
    return parts
