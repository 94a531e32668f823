"""Divide prompts and sets of gates into batches that fit the memory budget, and generate for each."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._chains.programs import compiled
from .._checkpoints.tokenizer import Ids
from .._engine import Devices
from .._engine.journal import Journal
from .._networks.attention.delta_net import DeltaNet
from .._networks.walk import copies_shared_keys
from .._packing.batching import by_length
from .._packing.padded import bytes_per_row, padded
from .._packing.sizes import round_up
from .._packing.source import PromptSource
from .._prompts.samples import Input
from .._support.digest import digest
from .cache import prefill
from .decoding import Decoding, decode
from .gating import gates_by_block
from .sampling import Sampling

# Each length of cache is a program of all layers, which takes seconds to compile. So lengths go in these steps.
_LEAST_STEP = 16


class Continuation(NamedTuple):
    tokens: Ids
    """The new tokens, without the end token."""
    ended: bool
    """Whether an end token or a last token came before the limit on their number."""
    log_probabilities: np.ndarray
    """The log-probability of each new token, and of the end token."""


class _TextBatch(NamedTuple):
    sets: list[int]
    examples: list[int]
    length: int
    """The length that the prompts are padded to."""


def continuations(
    source: PromptSource,
    devices: Devices,
    gates: np.ndarray,
    max_new_tokens: int,
    end_tokens: Sequence[int],
    sampling: Sampling,
    advance: Callable[[float], object] = lambda _: None,
    *,
    last_tokens: Sequence[int] = (),
    new_tokens_only: bool = False,
    journal: Journal | None = None,
) -> list[list[Continuation]]:
    """Continue each prompt under each set of `gates`. The result is indexed by set, and then by prompt.

    `advance` is told each batch's share of the work. `last_tokens` end a text as `end_tokens` do, but are part of it.
    With `new_tokens_only`, the prompts are run with every gate at 1.
    The `journal` keeps the texts of each batch as it finishes, and a batch whose texts are all there is not run.
    """
    study = source.study
    network, means, dictionaries = devices.workers[0].place((source.network, source.means, source.dictionaries))
    room = stepped(max_new_tokens - 1)
    journal = journal or Journal(None)
    task = digest("generate", max_new_tokens, list(end_tokens), list(last_tokens), sampling.settings)
    # One run may write under several ablations, as it does for the random directions that control for steering.
    task = digest(task, new_tokens_only, *study.ablation.identity())
    # Each text has a key of its own, so that a run can go on under another memory budget, which has other batches.
    keys_of_sets = [digest(task, own) for own in gates]

    def write(batch: _TextBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the new tokens and their log-probabilities. The batch's caches are freed on return."""
        sets, examples, length = batch
        prompt = padded([study.samples[example].to_continue for example in examples], length, at_start=True)
        start = None
        if network.encoder is not None:
            start = padded([Input((network.start_token or 0,), (0,))] * len(examples), 1, at_start=True)
        decoding = Decoding(
            mask=(start or prompt).mask,
            encoder_mask=None if start is None else prompt.mask,
            prompts=study.row_indices[examples],
            n_steps=np.array(max_new_tokens, np.int32),
            end_tokens=np.array([*end_tokens, *last_tokens], np.int32),
            sampling=sampling,
        )
        by_block = gates_by_block(network, study, gates[sets], means, dictionaries)
        of_prompt = [own.with_gates(np.ones_like) for own in by_block] if new_tokens_only else by_block
        prefilled = prefill(network, of_prompt, len(sets), prompt, start, room)
        of_decoder = by_block[-len(network.tower.blocks) :]
        new = compiled(decode)(network.tower, network.readout, of_decoder, prefilled, decoding)
        return np.asarray(new.tokens)[..., :max_new_tokens], np.asarray(new.log_probabilities)[..., :max_new_tokens]

    found: dict[tuple[int, int], Continuation] = {}
    for batch in _batches(source, devices, len(gates), room):
        texts = list(itertools.product(batch.sets, batch.examples))
        keys = [digest(keys_of_sets[index], example) for index, example in texts]
        written = [arrays for key in keys if (arrays := journal.get(key)) is not None]
        if len(written) < len(keys):
            tokens, log_probabilities = (array.reshape(len(keys), -1) for array in write(batch))
            written = [list(arrays) for arrays in zip(tokens, log_probabilities)]
            for key, arrays in zip(keys, written):
                journal.put(key, arrays)

        n_before = len(found)
        for text, (tokens, log_probabilities) in zip(texts, written):
            found[text] = until_end(tokens, log_probabilities, end_tokens, last_tokens)
        advance((len(found) - n_before) / len(gates) / len(study.samples))

    # The likeliest of logits that are all NaN is token 0, which would read as text.
    for (index, example), one in found.items():
        if not np.isfinite(one.log_probabilities).all():
            raise ValueError(f"row {study.row_numbers[example]}: the logits are not finite under set {index} of gates")
    return [[found[index, example] for example in range(len(study.samples))] for index in range(len(gates))]


def until_end(
    tokens: np.ndarray, log_probabilities: np.ndarray, end_tokens: Sequence[int], last_tokens: Sequence[int]
) -> Continuation:
    """Cut a row at its first end token, which is left out, or at its first last token, which is kept."""
    ends = np.flatnonzero(np.isin(tokens, [*end_tokens, *last_tokens]))
    if not len(ends):
        return Continuation(tuple(tokens.tolist()), False, log_probabilities)
    through_end = tokens[: ends[0] + 1].tolist()
    kept = through_end[:-1] if through_end[-1] in end_tokens else through_end
    return Continuation(tuple(kept), True, log_probabilities[: len(through_end)])


def _batches(source: PromptSource, devices: Devices, n_sets: int, room: int) -> Iterator[_TextBatch]:
    study = source.study
    for group in by_length(study, range(len(study.samples))):
        length = stepped(max(len(study.samples[example].to_continue.tokens) for example in group))
        need = _bytes_per_text(source, length, room)
        devices.require_bytes(need)
        # Past this, more rows no longer share the cost of reading the weights, and all wait for the last to end.
        most = max(1, min(devices.memory // need, devices.rows // 4))
        for sets in evenly(list(range(n_sets)), most):
            for examples in evenly(group, most // len(sets)):
                yield _TextBatch(sets, examples, length)


def _bytes_per_text(source: PromptSource, length: int, room: int) -> int:
    """Estimate the memory that one prompt of this `length` takes under one set of gates."""
    sizes, selection = source.sizes, source.study.selection.with_hosts()
    cached_per_token, in_states = 0, 0
    for block in source.network.tower.blocks:
        if isinstance(block.attention, DeltaNet):
            in_states += block.attention.sizes.state
            continue
        key_of = block.attention.key_of
        n_cached_heads = len(key_of) if copies_shared_keys(selection) else len(set(key_of))
        cached_per_token += 2 * n_cached_heads * block.layer.head_dim
    # The loop works on a copy of the cache that it is given. Sampling holds several arrays like the logits.
    decoding = 4 * (2 * (cached_per_token * (length + room) + in_states) + 6 * sizes.n_outputs)
    # Each token of the prompt has its features, their gated copy, and the encoder's own arrays.
    of_features = 4 * 4 * length * max((count for _, count in source.study.selection.feature_counts), default=0)
    holds_patterns = any(part.is_over_keys for part in selection.parts)
    return decoding + of_features + bytes_per_row(sizes, length, n_patterns=sizes.n_heads if holds_patterns else 0)


def evenly(items: list[int], most: int) -> list[list[int]]:
    """Cut a list into pieces of one size, so that they share a program. The last is filled up with repeats."""
    size = math.ceil(len(items) / math.ceil(len(items) / most))
    return [(items[start : start + size] + items[-1:] * size)[:size] for start in range(0, len(items), size)]


def stepped(length: int) -> int:
    """Round the length of a prompt or of a cache up to one of the few for which programs are compiled."""
    return round_up(max(1, math.ceil(length / _LEAST_STEP))) * _LEAST_STEP
