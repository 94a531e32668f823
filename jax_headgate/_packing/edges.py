"""Turn a chain that gates senders into one that gates their edges.

A receiver sees the true stream plus `(1-g) * (r-h)` for each of its senders. So each sender's site gives way to a call
that finds its *change*, `r-h` as it would add to the stream, and each receiver gains a site that sums those:

    before    [ q k v, attend, site ]  [ MLP, site ]
    after     [ sites ]  [ q k v, attend ]  [ changes ]  [ site ]  [ MLP ]  [ changes ]

A site's program depends on how many senders it has, so it is a small call of its own, and the large ones stay the same
for all layers. A change is computed again only if a later edge is gated: after a single edge, layers cost as ever.

Where a norm follows attention, the heads' changes come with that norm and its input: see `_chains/offsets.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._chains.gating import project
from .._chains.offsets import NormedChanges, NormedSum
from .._chains.precision import Matrix
from .._chains.stages import Call, EdgeSite, Key, Site, Stage
from .._networks.layers import Norm, add_bias
from .._parts.edges import EdgeLayout


class Wiring(NamedTuple):
    """What the writer knows of a chain, and `with_edges` needs."""

    layout: EdgeLayout
    receivers: Mapping[Key, str]
    """For the result of each stage that edges lead into, the name of its row in `layout`."""
    norms: Mapping[str, tuple[Key, Key]]
    """For the name of each row of heads that a norm follows, the keys of that norm and of the bias before it."""
    example: np.ndarray
    position: np.ndarray
    """`example` and `position` are as in `Site`, for all live tokens."""
    asked: Key
    asked_is_real: Key


def with_edges(calls: Sequence[Call], wiring: Wiring) -> tuple[Call, ...]:
    """Replace the senders' sites by sites on their edges."""
    layout = wiring.layout
    row_named = {layer.name: row for row, layer in enumerate(layout.layers)}
    changes: list[Key] = []
    # The first `i` of the changes hold `n_senders[i]` senders.
    n_senders = [0]

    result: list[Call] = []
    for call in calls:
        before: list[Stage | Site] = []
        middle: list[Stage | Site] = []
        after: list[Stage | Site] = []
        for step in call:
            if isinstance(step, Site):
                change = _change_of(step, wiring)
                after.append(change)
                changes.append(change.writes[0])
                n_senders.append(n_senders[-1] + len(layout.senders.layers[step.layer].heads))
                step = step.ungated()
            elif step.writes[0] in wiring.receivers:
                row = row_named[wiring.receivers[step.writes[0]]]
                earlier_changes = tuple(changes[: n_senders.index(layout.n_senders(row))])
                offsets = "offsets", row
                before.append(EdgeSite(row, None, offsets, wiring.example, wiring.position, changes=earlier_changes))
                step = replace(step, reads=(*step.reads, offsets))
            middle.append(step)
        result += [tuple(steps) for steps in (before, middle, after) if steps]
    return tuple(result)


def _change_of(site: Site, wiring: Wiring) -> Stage:
    """Make the stage that finds the changes of the senders at a site."""
    narrowed = len(site.position) < len(wiring.position)
    asked = (wiring.asked, wiring.asked_is_real) if narrowed else (None, None)
    reads = site.heads, site.reference, site.projection, *asked
    change, writes = _Change(len(wiring.position)), (("change", site.layer),)
    if norm_and_bias := wiring.norms.get(wiring.layout.senders.layers[site.layer].name):
        return Stage(_ChangeBeforeNorm(change), (*reads, site.result, *norm_and_bias), writes)
    return Stage(change, reads, writes)


@dataclass(frozen=True)
class _Change:
    """This stage turns a site's `(token, sender, dim)` value into its `(sender, token, width)` change.

    The change covers all `n_tokens`, even if the site has only the scored ones.
    """

    n_tokens: int

    def __call__(
        self,
        sent: jax.Array,
        reference: jax.Array | None,
        projection: Matrix | None,
        asked: jax.Array | None,
        is_real: jax.Array | None,
    ) -> tuple[jax.Array]:
        # A reference is rounded as `blend` would round it.
        stand_in = 0 if reference is None else reference.astype(sent.dtype).astype(jnp.float32)
        change = (stand_in - sent.astype(jnp.float32)).swapaxes(0, 1)
        if projection is not None:
            change = jax.vmap(lambda rows, head: rows.multiply(head, input_axis=0))(projection, change)
        return (self.at_all_tokens(change, asked, is_real),)

    def at_all_tokens(self, array: jax.Array, asked: jax.Array | None, is_real: jax.Array | None) -> jax.Array:
        """Spread an array of `(any, token, width)` from the asked tokens to all, with zeros at the others."""
        if asked is None or is_real is None:
            return array
        # The last layer has computed only the asked tokens, and its receivers read no others.
        everywhere = jnp.zeros((len(array), self.n_tokens, array.shape[2]), jnp.float32)
        return everywhere.at[:, asked].add(jnp.where(is_real[None, :, None], array, 0))


@dataclass(frozen=True)
class _ChangeBeforeNorm:
    """This stage finds the changes of heads that a norm follows, and what a receiver needs to repeat that norm."""

    change: _Change

    def __call__(
        self,
        sent: jax.Array,
        reference: jax.Array | None,
        projection: Matrix,
        asked: jax.Array | None,
        is_real: jax.Array | None,
        projected: jax.Array,
        norm: Norm,
        bias: jax.Array | None,
    ) -> tuple[NormedChanges]:
        [changes] = self.change(sent, reference, projection, asked, is_real)
        if reference is None:
            of_references = jnp.zeros_like(projected)
        else:
            [of_references] = project(jnp.broadcast_to(reference.astype(sent.dtype), sent.shape), projection)
        sums = add_bias(jnp.stack([projected, of_references]), bias)
        return (NormedChanges(changes, NormedSum(norm, *self.change.at_all_tokens(sums, asked, is_real))),)
