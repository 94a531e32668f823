"""Divide samples into batches that fit a device, in few distinct shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from .._precision import Precision
from .._stages import Scope
from .forest import View
from .layers import MLP
from .metrics import rows_at_once
from .network import Network, Tower
from .packing import Pack, Packer, Stream
from .sizes import round_up
from .study import Study
from .tiling import Tiling

# Prompts up to this long, or within a factor of two of each other, share compiled shapes.
_SHORT = 32
# A batch repeats the text that its prompts share, so it grows until that is this small a part of it.
_SHARED_PART = 8
_CACHED_SCOPES = 12


@dataclass(frozen=True)
class Packed:
    pack: Pack
    examples: np.ndarray
    working_bytes: int
    kept_bytes: int
    redoable_bytes: int


def batches(network: Network, study: Study, scope: Scope) -> list[Packed]:
    if scope not in study.packs:
        if len(study.packs) >= _CACHED_SCOPES:
            del study.packs[next(iter(study.packs))]
        groups = _by_length(study, scope.examples)
        study.packs[scope] = [packed for group in groups for packed in _divide(network, study, scope, group)]
    return study.packs[scope]


def _by_length(study: Study, examples: Sequence[int]) -> list[list[int]]:
    """Groups of similar length, each in the order that puts shared beginnings side by side."""
    lengths = {i: len(study.samples[i].prompt.tokens) + study.n_fed(study.samples[i]) for i in examples}
    groups: list[list[int]] = []
    for index in sorted(examples, key=lengths.__getitem__):
        if not groups or lengths[index] > max(_SHORT, 2 * lengths[groups[-1][0]]):
            groups.append([])
        groups[-1].append(index)
    return [sorted(group, key=lambda i: (study.samples[i].prompt.tokens, study.samples[i].answers)) for group in groups]


def _divide(network: Network, study: Study, scope: Scope, examples: list[int]) -> list[Packed]:
    whole, sizes = Packer(study, scope), [0]
    for example in examples:
        whole.add(example)
        sizes.append(len(whole))
    added = np.diff(sizes)
    lengths = np.array([len(study.samples[i].prompt.tokens) for i in examples])
    shared = int(np.median(np.maximum(lengths - added, 0)))
    # What each sample adds to a batch that already has the shared text.
    costs = np.maximum(added - shared * (added >= lengths), 1)
    middles = (np.cumsum(costs) - costs / 2) / costs.sum()
    longest = max(len(study.samples[i].prompt.tokens) + study.n_fed(study.samples[i]) for i in examples)
    tiling = _tiling(network, scope, longest)
    count = math.ceil(len(whole) / max(scope.rows, _SHARED_PART * shared))
    while True:
        parts = np.arange(len(examples)) if count >= len(examples) else (middles * count).astype(int)
        packers = [whole]
        if parts.any():
            packers = [Packer(study, scope) for _ in range(parts.max() + 1)]
            for example, part in zip(examples, parts):
                packers[part].add(example)
            packers = [packer for packer in packers if packer.examples]
        block_sizes: dict[str, int] = {}
        packs = _one_shape([packer.pack(block_sizes, tiling) for packer in packers])
        working, kept, redoable = _bytes(network, study, packs[0])
        excess = (2 * kept + 3 * working) / scope.memory
        if excess <= 1 or count >= len(examples):
            members = (np.array(packer.examples) for packer in packers)
            return [Packed(pack, examples, working, kept, redoable) for pack, examples in zip(packs, members)]
        count = max(count + 1, math.ceil(count * excess))


def _tiling(network: Network, scope: Scope, length: int) -> Tiling | None:
    """How attention is tiled for sequences of up to `length` tokens; `None` if they are too short for that."""
    tiling = Tiling.plain(scope.platform)
    if scope.forward_only and scope.device is not None:
        scorings = [block.attention.scoring for block in network.blocks]
        tiling = Tiling.fastest(scope.device, scorings, network.blocks[0].layer.head_dim, length)
    return tiling if length > tiling.longest_whole else None


def _one_shape(packs: list[Pack]) -> list[Pack]:
    """Pad every array with zeros to the largest of its kind, and on to a common size."""
    shapes = []
    for same in zip(*map(jax.tree.leaves, packs)):
        largest = np.max([leaf.shape for leaf in same], axis=0).tolist()
        shapes.append(np.array([round_up(size) for size in largest]))
    structure = jax.tree.structure(packs[0])
    return [jax.tree.unflatten(structure, map(_padded, jax.tree.leaves(pack), shapes)) for pack in packs]


def _padded(leaf: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.pad(leaf, [(0, extra) for extra in shape - leaf.shape])


def _bytes(network: Network, study: Study, pack: Pack) -> tuple[int, int, int]:
    """A chain's `working_bytes`, `kept_bytes` and `redoable_bytes`, counting every value as float32."""
    width = network.readout.weight.shape[1]
    mlps = jax.tree.leaves(network.blocks, is_leaf=lambda part: isinstance(part, MLP))
    hidden = max(max(mlp.up.weight.shape) for mlp in mlps if isinstance(mlp, MLP))
    n_heads = max(len(block.layer.heads) for block in network.blocks)
    merged = n_heads * network.blocks[0].layer.head_dim

    def attention(view: View | None) -> int:
        if view is None:
            return 0
        blocks, queries = view.rows.shape
        keys = sum(part.rows.shape[1] for part in (view.own, view.earlier) if part is not None)
        # Of the scores, tiles hold one at a time. A gradient keeps the running sums of one row of them.
        scores = queries * keys if view.tiling is None else view.tiling.size**2
        return blocks * (3 * n_heads * scores + merged * (4 * keys + 3 * queries))

    def working(stream: Stream) -> int:
        mixing = max(attention(stream.view), attention(stream.cross_view)) + 4 * merged * len(stream.tokens)
        return 4 * width * len(stream.tokens) + max(3 * hidden * len(stream.tokens), mixing)

    def kept(tower: Tower | None, stream: Stream | None, per_token: int) -> int:
        return 0 if tower is None or stream is None else len(tower.blocks) * len(stream.tokens) * per_token

    n_outputs = network.readout.weight.shape[0]
    copies = 0 if study.metric.cancels else 6 if study.kind == "kl" else 3
    logits = copies * min(len(pack.asked), rows_at_once(n_outputs)) * n_outputs
    most = max(logits, *(working(stream) for stream in (pack.live, pack.frozen, pack.encoder) if stream is not None))
    per_token = 2 * width + merged * (1 + (study.ablation in ("patch", "template")))
    total = kept(network.tower, pack.live, per_token) + kept(network.encoder, pack.encoder, per_token)
    total += kept(network.tower, pack.frozen, 2 * merged) + kept(network.tower, pack.encoder, merged)
    if network.precision is Precision.SPLIT:
        # A weight's terms are set side by side for each product, once for all configurations.
        total += 2 * width * hidden
    redoable = kept(network.tower, pack.live, width + merged) + kept(network.encoder, pack.encoder, width + merged)
    return 4 * most, 4 * total, 4 * redoable
