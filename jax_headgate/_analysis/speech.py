"""What differs for a model of speech in a sweep by position, and in `attention`."""

from typing import NamedTuple

import numpy as np

from .._engine import Devices
from .._media import MediaSource
from .._media.speech import Speech
from .._media.speech.medium import utterance_of
from .._networks.inspection import patterns
from .._networks.padded import Padded
from .._parts import HeadNames
from .._parts.layout import only_heads
from .._scores.patterns import sides_of
from .._scores.timeline import TIMELINE, PatternsAlongTime
from .._transform.stage.tokens import runs_over_encoder
from .function_attention import check_room_for_patterns


class SpeechSource(NamedTuple):
    """The source of an experiment on sounds, with its medium."""

    source: MediaSource
    speech: Speech

    @classmethod
    def of(cls, source: object) -> "SpeechSource | None":
        if isinstance(source, MediaSource) and isinstance(source.study.medium, Speech):
            return cls(source, source.study.medium)
        return None

    @property
    def n_decoder_tokens(self) -> int:
        return max(len(utterance_of(example).tokens) for example in self.source.study.examples)

    def decoder_tokens(self, example: int) -> list[str]:
        """Spell what the decoder reads for an example. Empty texts fill it up to the longest."""
        spelt = self.speech.model.spell(utterance_of(self.source.study.examples[example]).tokens)
        return spelt + [""] * (self.n_decoder_tokens - len(spelt))

    def check_token(self, row: int, index: int, name: str) -> None:
        """Refuse a position at which a row of the decoder has no token. Its effect of 0 would pass for a finding."""
        if not runs_over_encoder(self.source.layout.layers[row]) and index >= self.n_decoder_tokens:
            raise ValueError(
                f"{name} is past the decoder's tokens, which run from @0 to @{self.n_decoder_tokens - 1}: a negative "
                "position counts back from the end of the encoder's frames"
            )

    def positions_to_sweep(self) -> np.ndarray:
        """Count the positions that a sweep tries in each row of the layout, from the first on.

        Each frame costs a run of the encoder, and most of the window is silence after a short sound. So that is left
        out, as are the positions at which the decoder has no token.
        """
        study = self.source.study
        stacks = [stack for stack in (study.inputs, study.counterfactuals) if stack is not None]
        n_frames = max(self.speech.n_sounding_frames(features) for stack in stacks for features in stack)
        n_tokens = self.n_decoder_tokens
        return np.array([n_frames if runs_over_encoder(layer) else n_tokens for layer in self.source.layout.layers])

    def timeline(self) -> dict[str, object]:
        """Return the detail from which a sweep by position is drawn."""
        rows = [row for row, layer in enumerate(self.source.layout.layers) if runs_over_encoder(layer)]
        seconds = self.speech.seconds_per_frame
        return {TIMELINE: {"seconds_per_frame": seconds, "encoder_rows": rows, "tokens": self.decoder_tokens(0)}}

    def attention(self, heads: HeadNames | None, devices: Devices) -> PatternsAlongTime:
        """Find the heads' patterns, one sound at a time. It reads the rows' own sounds, also with `restore`."""
        study, embedding = self.source.study, self.speech.embedding
        layout = study.model.outline.layout
        chosen = only_heads(layout, layout.names if heads is None else heads, "attention")
        if not chosen:
            raise ValueError("name at least one head")
        lengths = {"prompt": embedding.n_tokens, "decoder": self.n_decoder_tokens}
        shapes = [(len(study.examples), *(lengths[side] for side in sides_of(layout.layers[row]))) for row, _ in chosen]
        check_room_for_patterns(shapes, devices.memory)

        arrays = {head: np.zeros(shape, np.float32) for head, shape in zip(chosen, shapes)}
        by_row = {row: [head for own, head in chosen if own == row] for row, _ in chosen}
        place, (ids, real) = devices.workers[0].place, self.speech.stack_contexts(study.examples)
        network = place(self.source.network)
        for example, features in enumerate(study.inputs):
            sound = embedding.batch(place(np.array(features)[None]))
            decoder = Padded(ids[example, None], real[example, None], np.zeros_like(ids[:1]))
            for row, head, found in patterns(network, sound, decoder, by_row):
                arrays[row, head][example] = found[0]
        return PatternsAlongTime(
            {layout.name(*head): array for head, array in arrays.items()},
            layout,
            decoder_tokens=[self.decoder_tokens(example) for example in range(len(study.examples))],
            n_frames=embedding.n_tokens,
            n_sounding=list(map(self.speech.n_sounding_frames, study.inputs)),
            seconds_per_frame=self.speech.seconds_per_frame,
        )
