"""References for attention patterns.

A head's output is linear in its pattern, so to gate the one is to gate the other. A pattern's site therefore has the
head's output, and its reference is what the other pattern makes of this run's values. Patching then holds no pattern at
all. A template's mean pattern is held by the depth of each key, as `(token, head, depth)`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from einops import rearrange

from .._ablations.passes import at_sites
from .._chains.stages import Call, Key, Site, Stage
from .._networks.attention.layer import Attention, KeysValues
from .blocks import Blocks
from .steps import MixKeys, keys_of_blocks, mix_vectors, out_of_blocks, paired_for_blocks


def with_patched_patterns(calls: Sequence[Call], in_counterfactual: Mapping[Key, Key]) -> list[Call]:
    """Give each pattern's site the output that the counterfactual's queries and keys make of this run's values."""

    def patched(own: MixKeys, site: Site) -> Call:
        earlier, reference = ("other keys", site.result), ("other pattern", site.result)
        mixed = own._replace(q=in_counterfactual[own.q], k=in_counterfactual[own.k], earlier=earlier)
        return (
            Stage(_other_keys, (own.earlier, in_counterfactual.get(own.earlier, own.earlier)), (earlier,)),
            Stage(mix_vectors, tuple(mixed), (reference,)),
            replace(site, reference=reference),
        )

    return _at_patterns(calls, patched)


def with_recorded_patterns(calls: Sequence[Call], n_depths: int) -> list[Call]:
    """Add a stage that writes each pattern under its `pattern_key`."""

    def recorded(own: MixKeys, site: Site) -> Call:
        return Stage(_ByDepth(n_depths), tuple(own), (pattern_key(site),)), site

    return _at_patterns(calls, recorded)


def pattern_key(site: Site) -> Key:
    return "pattern", site.result


def with_mean_patterns(calls: Sequence[Call]) -> list[Call]:
    """Where a site's reference is a mean pattern, replace it by what that pattern makes of this run's values."""

    def applied(own: MixKeys, site: Site) -> Call:
        reference = "mean pattern", site.result
        return Stage(_mix_by_depth, (*own, site.reference), (reference,)), replace(site, reference=reference)

    return _at_patterns(calls, applied)


def _at_patterns(calls: Sequence[Call], steps_for: Callable[[MixKeys, Site], Call]) -> list[Call]:
    """Replace each pattern's site by `steps_for(the arguments of the stage that mixes its heads, the site)`."""
    reads_of = {key: step.reads for call in calls for step in call for key in step.writes}

    def replaced(site: Site) -> Call:
        if site.part is None or not site.part.is_over_keys:
            return (site,)
        return steps_for(MixKeys(*reads_of[site.heads]), site)

    return at_sites(calls, replaced)


def _other_keys(earlier: KeysValues | None, other: KeysValues | None) -> tuple[KeysValues | None]:
    """Pair the frozen tokens' values with their keys from another run."""
    return (None if earlier is None or other is None else (other[0], earlier[1]),)


@dataclass(frozen=True)
class _ByDepth:
    """This stage takes the arguments of `mix_vectors`, and gives the pattern as `(token, head, depth)`."""

    n_depths: int

    def __call__(
        self,
        attention: Attention,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        depth: jax.Array,
        blocks: Blocks,
        asked: None,
        earlier: KeysValues | None,
    ) -> tuple[jax.Array]:
        k, _, keys = keys_of_blocks(blocks, *paired_for_blocks(attention, k, v, depth, blocks, earlier))
        q = rearrange(attention.rotated(q, depth)[blocks.rows], "block query head dim -> block query head 1 dim")
        weights = attention.scoring.weights(q, k, blocks.queries, keys)[:, :, 0]
        at_depth = jax.nn.one_hot(keys.depth, self.n_depths, dtype=jnp.float32)
        return (out_of_blocks(jnp.einsum("bhqk,bkp->bqhp", weights, at_depth, precision="highest"), blocks),)


def _mix_by_depth(
    attention: Attention,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    depth: jax.Array,
    blocks: Blocks,
    asked: jax.Array | None,
    earlier: KeysValues | None,
    pattern: jax.Array,
) -> tuple[jax.Array]:
    """Compute the heads' outputs from the arguments of `mix_vectors`, but weigh the values by a given pattern."""
    _, v, keys = keys_of_blocks(blocks, *paired_for_blocks(attention, k, v, depth, blocks, earlier))
    pattern = jnp.broadcast_to(pattern, (len(q), *pattern.shape[1:]))[blocks.rows]
    at_depth = jax.nn.one_hot(keys.depth, pattern.shape[-1], dtype=jnp.float32)
    weights = jnp.einsum("bqhp,bkp->bhqk", pattern, at_depth, precision="highest")
    # A block has keys of the same depth from several prompts.
    weights = jnp.where(keys.seen_by(blocks.queries)[:, None], weights, 0)
    return (out_of_blocks(jnp.einsum("bhqk,bkhd->bqhd", weights, v.astype(jnp.float32), precision="highest"), blocks),)
