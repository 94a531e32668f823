"""Write transcripts under gates, with the cache and the loop that text models use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from ..._chains.programs import compiled
from ..._engine import Devices
from ..._engine.journal import Journal
from ..._generation import Sampling, Written, check_question
from ..._generation.batches import evenly, stepped, until_end
from ..._generation.cache import prefill
from ..._generation.decoding import Decoding, decode
from ..._generation.gating import gates_by_block
from ..._generation.texts import ending_tokens, until_stop
from ..._networks.network import Network
from ..._networks.padded import Padded
from ..._support.digest import digest
from ..._transform.gate.dictionary import dictionaries_of
from ..source import MediaSource
from ..study import MediaStudy
from .medium import Speech, utterance_of


def check_transcription(study: MediaStudy, max_new_tokens: int) -> None:
    """Refuse a model that writes no text, and a length that its decoder has no room for."""
    network = study.model.outline
    if not isinstance(study.medium, Speech):
        raise ValueError(f"{network.family} is an encoder, which does not generate text")
    check_question(study.question)
    most = network.context - len(utterance_of(study.examples[0]).opening)
    if not isinstance(max_new_tokens, Integral) or not 1 <= max_new_tokens <= most:
        raise ValueError(f"`max_new_tokens=` must be a whole number from 1 to {most}, not {max_new_tokens!r}")


def transcribe(
    source: MediaSource,
    devices: Devices,
    gates: np.ndarray,
    max_new_tokens: int,
    sampling: Sampling,
    stops: Sequence[str],
    advance: Callable[[float], object] = lambda _: None,
    journal: Journal | None = None,
    *,
    new_tokens_only: bool = False,
) -> list[list[Written]]:
    """Write a text for each set of `gates` and each sound. The arguments are those of `write_texts`.

    One sound runs at a time, since its frames already fill a batch. Sets of gates share all that comes before their
    first difference, so gates in the decoder do not run the encoder again.
    """
    study, speech, journal = source.study, source.study.medium, journal or Journal(None)
    assert isinstance(speech, Speech)
    selection, tokenizer = study.selection, study.model.tokenizer
    dictionaries = {}
    if selection.features:
        dictionaries = dictionaries_of(selection, source.network.layout_of_parts(selection.with_hosts()))
    network, means, dictionaries = devices.workers[0].place((source.network, _means(source), dictionaries))
    sampling, room = replace(sampling, suppressed=_suppressed(speech)), stepped(max_new_tokens - 1)
    end_tokens, last_tokens = ending_tokens(study.model, stops)

    def write(example: int, sets: list[int]) -> list[np.ndarray]:
        """Return the new tokens and their log-probabilities, both `(sets, steps)`, for one sound."""
        opening = np.array([utterance_of(study.examples[example]).opening], np.int32)
        start = Padded(opening, np.ones(opening.shape, bool), np.zeros_like(opening))
        sound = speech.embedding.batch(devices.workers[0].place(np.array(study.inputs[example])[None]))
        by_block = gates_by_block(network, study, gates[sets], means, dictionaries)
        of_opening = [own.with_gates(np.ones_like) for own in by_block] if new_tokens_only else by_block
        prefilled = prefill(network, of_opening, len(sets), sound, start, room)
        decoding = Decoding(
            mask=start.mask,
            encoder_mask=sound.mask,
            prompts=study.row_indices[[example]],
            n_steps=np.array(max_new_tokens, np.int32),
            end_tokens=np.array([*end_tokens, *last_tokens], np.int32),
            sampling=sampling,
        )
        of_decoder = by_block[-len(network.tower.blocks) :]
        new = compiled(decode)(network.tower, network.readout, of_decoder, prefilled, decoding)
        return [np.asarray(array)[:, 0, :max_new_tokens] for array in new]

    holds_patterns = any(part.is_over_keys for part in selection.parts)
    need = _bytes_per_text(network, speech.embedding.n_tokens, holds_patterns)
    devices.require_bytes(need)
    groups = evenly(list(range(len(gates))), max(1, devices.memory // need))
    task = digest(
        "transcribe", max_new_tokens, end_tokens, last_tokens, sampling.settings, sampling.suppressed, new_tokens_only
    )
    found: dict[tuple[int, int], Written] = {}
    for example, number in enumerate(study.row_numbers):
        for sets in groups:
            key = digest(task, *study.ablation.identity(), gates[sets], example)
            if (arrays := journal.get(key)) is None:
                arrays = write(example, sets)
                journal.put(key, arrays)
            for index, tokens, log_probabilities in zip(sets, *arrays):
                new = until_end(tokens, log_probabilities, end_tokens, last_tokens)
                # The likeliest of logits that are all NaN is token 0, which would read as text.
                if not np.isfinite(new.log_probabilities).all():
                    raise ValueError(f"row {number}: the logits are not finite under set {index} of gates")
                found[index, example] = until_stop(tokenizer.decode(new.tokens, special=False), new.ended, stops)
            advance(1 / len(groups) / len(study.examples))
    return [[found[index, example] for example in range(len(study.examples))] for index in range(len(gates))]


def _means(source: MediaSource) -> list[np.ndarray] | None:
    """Put the experiment's means in the order of the network's own layout, which the gates have."""
    if not source.means:
        return None
    if any(len(table) > 1 for table in source.means):
        raise ValueError("new tokens have no position in the given arrays: give one (heads, dim) array for each layer")
    by_name = {layer.name: np.asarray(table) for layer, table in zip(source.layout.layers, source.means)}
    return [by_name[layer.name] for layer in source.network.layout_of_parts(source.study.selection).layers]


def _suppressed(speech: Speech) -> np.ndarray:
    """Mark the tokens that the checkpoint forbids, as `(2, vocabulary)`: for a text's first token, and for the rest."""
    ids = np.arange(speech.model.outline.readout.weight.shape[0])
    always = np.isin(ids, speech.generation.get("suppress_tokens") or [])
    return np.stack([always | np.isin(ids, speech.generation.get("begin_suppress_tokens") or []), always])


def _bytes_per_text(network: Network, n_frames: int, holds_patterns: bool) -> int:
    """Estimate the memory for one sound under one set of gates: an encoder's block, and the caches twice over."""
    first = network.blocks[0]
    of_patterns = 3 * len(first.layer.heads) * n_frames if holds_patterns else 0
    working = n_frames * (14 * first.width + 3 * (first.after.n_hidden or 0) + of_patterns)
    cached = sum(2 * block.width * (n_frames if block.cross else network.context) for block in network.tower.blocks)
    return 4 * (working + 2 * cached + 6 * network.readout.weight.shape[0])
