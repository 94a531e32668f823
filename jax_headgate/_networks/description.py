"""`ModelDescription`: all that can be known of a model, and checked, before its weights are read."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .._chains.precision import Precision
from .._checkpoints.adapted import open_checkpoint
from .._checkpoints.chat import ChatTemplate
from .._checkpoints.edited import edited_tensors
from .._checkpoints.loading import (
    ROUNDED_TYPE,
    checkpoint_digest,
    is_too_large,
    materialise,
    shapes_only,
    weight_digests,
)
from .._checkpoints.pickled import forget_pickles
from .._checkpoints.pruned import write_pruned
from .._checkpoints.tensors import check_tensors
from .._checkpoints.tokenizer import Tokenizer
from .._parts.attention import HEAD
from .._parts.neuron import NEURON
from .._support.digest import digest
from .._support.memory import bytes_per_device
from .families import describe
from .network import Network
from .removal import Removal

ModelName = str | os.PathLike[str]


class ModelDescription:
    """A model's config, and its tokenizer or preprocessor. Descriptions are equal if those are, whatever their names.

    A `Model` holds one as part of its pytree structure, so two loads of a checkpoint stack, and share their programs.
    """

    def __init__(self, model: ModelName, revision: str | None = None) -> None:
        self.checkpoint = open_checkpoint(model, revision)
        self.outline = describe(self.checkpoint.config)
        """The network, with placeholders for its weights."""
        self._digest = self.checkpoint.settings_digest()
        self._as_loaded: dict[str, str] = {}
        """For each load, the digest of the stored weights, under that of the weights as they are held."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelDescription) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.folder, self.checkpoint.config)

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return ChatTemplate.of(self.checkpoint, self.tokenizer) if self.outline.task == "causal" else None

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """The tokens at which generation stops."""
        last_resort = self.outline.end_token or self.tokenizer.special("eos_token")
        return self.checkpoint.end_tokens() or (() if last_resort is None else (last_resort,))

    def spell(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token."""
        return self.tokenizer.spell_each(ids)

    def load(self, dtype: DTypeLike = "float32", shard: bool | None = None, memory: int | None = None) -> Network:
        network = self._placeholders(dtype)
        loaded = materialise(network, self.checkpoint, network.precision, shard, memory)
        forget_pickles()
        digests = weight_digests(loaded)
        self._as_loaded[digests.held] = digests.stored
        return loaded

    def within(self, network: Network, memory: int) -> Network:
        """Round a bfloat16 network's float32 matrices if they would fill `memory`, as `load` does for a device's."""
        leaves = {id(leaf): leaf for leaf in jax.tree.leaves(network)}
        if not network.precision.is_half or not is_too_large(sum(map(bytes_per_device, leaves.values())), memory):
            return network
        # Going by `id` keeps tied weights one array.
        matrices = {key: leaf for key, leaf in leaves.items() if leaf.ndim > 1 and leaf.dtype == jnp.float32}
        leaves |= {key: leaf.astype(ROUNDED_TYPE) for key, leaf in matrices.items()}
        rounded = jax.tree.map(lambda leaf: leaves[id(leaf)], network)
        self._as_loaded[weight_digests(rounded).held] = str(self.record_of(network)["weights"])
        return rounded

    def has_rounded(self, network: Network) -> bool:
        """Say whether a bfloat16 network's weights were rounded to fit, and so are not those of its checkpoint."""
        return network.precision.is_half and self.record_of(network)["weights"] != weight_digests(network).held

    def record_of(self, network: Network) -> dict[str, object]:
        """Return what tells a loaded network from others, whatever it is called, as JSON values."""
        held = weight_digests(network).held
        axes = [tensor.heads for tensor in jax.tree.leaves(self.outline) if tensor.heads and tensor.projection]
        return {
            "weights": self._as_loaded.get(held, held),
            "edited": held not in self._as_loaded,
            "unpruned_heads": max((axis.full for axis in axes), default=None),
        }

    def shapes_only(self, dtype: DTypeLike) -> Network:
        """Return what `load` would, with the shapes of the weights but none of their numbers."""
        network = self._placeholders(dtype)
        return shapes_only(network, self.checkpoint, network.precision)

    def save_without(self, removal: Removal, folder: Path, full_size: bool, network: Network | None = None) -> None:
        """Write a pruned copy of the checkpoint. If the `network` loaded from it has been edited, so is the copy."""
        self._placeholders("float32")  # This refuses a checkpoint that would not load, so that none is copied.
        edited = {}
        if network is not None and checkpoint_digest(network) != digest(self.checkpoint.identity()):
            placeholders = describe(self.checkpoint.config, self.checkpoint.tensors, network.precision)
            edited = edited_tensors(placeholders, network, self.checkpoint, network.precision)
        describe_stored = partial(describe, stored=self.checkpoint.tensors)
        write_pruned(
            self.checkpoint, describe_stored, removal.kept(HEAD), removal.kept(NEURON), folder, full_size, edited
        )

    def _placeholders(self, dtype: DTypeLike) -> Network:
        """Return an outline that has been checked against the stored tensors, which must be downloaded for that."""
        precision = Precision.choose(dtype, jax.local_devices()[0])
        network = describe(self.checkpoint.config, self.checkpoint.tensors, precision)
        check_tensors(network, self.checkpoint)
        return network
