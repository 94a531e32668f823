"""A study's samples as padded batches, for passes that look inside the model and gate nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._engine import Devices
from .._networks.attention.tiling import Tiling
from .._networks.padded import Padded
from .._prompts.samples import Input
from .._prompts.study import Study
from .batching import by_length
from .footprint import NetworkSizes
from .sizes import round_up


class PaddedBatch(NamedTuple):
    examples: list[int]
    """The example in each row. Any further rows repeat the last of them."""
    prompt: Padded
    """The prompts are padded at the start, so that all end together."""
    decoder: Padded | None
    """In an encoder-decoder model, these are the decoder's tokens. They are padded at the end."""


def read_by_model(study: Study, example: int) -> tuple[Input, Input | None]:
    """Return an example's prompt, and what a separate decoder reads. If answers are whole texts, the first is read."""
    sample = study.samples[example]
    answer = sample.answers[0] if sample.whole and sample.answers else ()
    if study.task == "seq2seq":
        return sample.prompt, _plain((study.start_token or 0, *answer[:-1]))
    if answer:
        return _plain(sample.prompt.tokens + answer), None
    return sample.prompt, None


def padded_batches(sizes: NetworkSizes, study: Study, devices: Devices, reserved: int = 0) -> Iterator[PaddedBatch]:
    """Yield batches that fit the memory budget, less the `reserved` bytes."""
    for group in by_length(study, range(len(study.samples))):
        prompts, decoders = zip(*(read_by_model(study, example) for example in group))
        lengths = [round_up(max(len(each.tokens) if each else 0 for each in side)) for side in (prompts, decoders)]
        need = bytes_per_row(sizes, max(lengths), n_patterns=1)
        devices.require_bytes(reserved + need)
        most = max(1, min(devices.rows // max(lengths), (devices.memory - reserved) // need))
        size = math.ceil(len(group) / math.ceil(len(group) / most))
        for start in range(0, len(group), size):
            rows = np.minimum(np.arange(start, start + size), len(group) - 1)
            prompt = padded([prompts[row] for row in rows], lengths[0], at_start=True)
            decoder = padded([decoders[row] for row in rows], lengths[1], at_start=False) if lengths[1] else None
            yield PaddedBatch(group[start : start + size], prompt, decoder)


def bytes_per_row(sizes: NetworkSizes, length: int, n_patterns: int) -> int:
    """Estimate the memory for one block's values, some heads' whole patterns, and each block's last token."""
    tiling = Tiling.plain("gpu")
    n_scores = sizes.n_heads * min(length, tiling.longest_whole) ** 2 + n_patterns * length**2
    per_token = 6 * sizes.width + 3 * sizes.hidden + 8 * sizes.merged + 2 * sizes.carried
    in_attention = max(4 * n_scores, sizes.delta.working(length) if sizes.delta else 0)
    return 4 * (length * per_token + in_attention + sizes.n_layers * (sizes.merged + 2 * sizes.width))


def _plain(tokens: tuple[int, ...]) -> Input:
    return Input(tokens, (0,) * len(tokens))


def padded(inputs: Sequence[Input], length: int, at_start: bool) -> Padded:
    """Stack some inputs, and pad each to `length`, either at its start or at its end."""
    tokens, mask, segments = np.zeros((3, len(inputs), length), np.int32)
    for row, each in enumerate(inputs):
        real = np.s_[row, length - len(each.tokens) :] if at_start else np.s_[row, : len(each.tokens)]
        tokens[real], mask[real], segments[real] = each.tokens, 1, each.segments
    return Padded(tokens, mask == 1, segments)
