"""The medium of sounds. The encoder hears a row's sound, and the decoder reads an opening and then the transcript:

    reads      <|startoftranscript|> <|en|> <|transcribe|> <|notimestamps|>  " Hello"  "."
    is scored                                              " Hello"          "."       <|endoftext|>

A checkpoint that knows only English has no tokens for the language and the task in its opening.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._checkpoints.checkpoint import GENERATION
from ..._checkpoints.config import Setting, read_json
from ..._checkpoints.tokenizer import Ids
from ..._networks.arrays import array_embedding
from ..._networks.description import ModelDescription
from ..._networks.network import Network
from ..._networks.padded import Encoded, Padded
from ..._parts import Selection
from ..._prompts.columns import Cell, mapping
from ..._support.pytrees import Array
from ..._transform.stage.tokens import DecoderMask
from ..medium import Answer, Example, Medium, register
from .languages import language_code
from .log_mel import LogMel
from .sounds import is_samples_alone, read_sound

_RATE_COLUMNS = ("sampling_rate", "sample_rate", "sr")
# The checkpoints that know only English have a smaller vocabulary than this.
_LEAST_MULTILINGUAL = 51865


@dataclass(frozen=True)
class Utterance:
    """What the decoder reads for one row."""

    opening: Ids
    transcript: Ids
    """The transcript's tokens, if the row has one. The end token is only predicted, and so is not among them."""
    assumes_rate: bool = field(repr=False)
    """Whether the row has samples that state no rate."""

    @property
    def tokens(self) -> Ids:
        return self.opening + self.transcript


class DecoderTokens(NamedTuple):
    """The tokens of all rows, as `(examples, time)`. They are padded at the end, where no real token looks."""

    ids: Array
    real: Array


@register
class Speech(Medium):
    name = "audio"
    suffixes = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif")
    section = "feature_extractor"
    other_columns = ("language", *_RATE_COLUMNS)

    def __init__(self, model: ModelDescription) -> None:
        super().__init__(model)
        embedding = array_embedding(model.outline)
        assert embedding is not None
        self.embedding, self.log_mel = embedding, LogMel.of(self.settings)
        if self.log_mel.shape != embedding.input_shape:
            raise ValueError(
                f"the preprocessor of {model.checkpoint.name} makes (mels, frames) = {self.log_mel.shape}, but "
                f"config.json implies {embedding.input_shape}: use the two files of one model"
            )

    @cached_property
    def generation(self) -> Mapping[str, Setting]:
        """The settings for generation, which are in the model's own config if there is no file of them."""
        path = self.model.checkpoint.optional(GENERATION)
        return self.model.checkpoint.config if path is None else read_json(path)

    @property
    def seconds_per_frame(self) -> float:
        """The time that one token of the encoder stands for."""
        return self.log_mel.chunk_length / self.embedding.n_tokens

    def input_cell(self, cells: Mapping[str, Cell], column: str) -> Cell:
        rate = next((cells[name] for name in _RATE_COLUMNS if name in cells), None)
        if rate is None or not is_samples_alone(cells[column]):
            return cells[column]
        return {"array": cells[column], "sampling_rate": rate}

    def read_input(self, cell: Cell) -> np.ndarray:
        return self.log_mel(read_sound(cell, self.log_mel.sampling_rate, self.log_mel.chunk_length))

    def read_answer(self, cell: Cell) -> Answer:
        # A spreadsheet makes a number of a transcript such as 42.
        if isinstance(cell, bool) or not isinstance(cell, str | int) or not str(cell).strip():
            raise ValueError(f"the transcript must be text, not {cell!r}")
        tokenizer = self.model.tokenizer
        ids = tokenizer.bare(f" {str(cell).strip()}")
        if special := [id_ for id_ in ids if id_ in tokenizer.added_ids]:
            raise ValueError(f"the transcript holds the special token {tokenizer.spell(special[0])}: leave it out")
        return *ids, self._token("endoftext")

    def read_context(self, cells: Mapping[str, Cell], answers: Sequence[Answer], wrong: Sequence[Answer]) -> Utterance:
        if wrong:
            raise ValueError(
                f"a sound is scored on one transcript: leave the wrong one out with {mapping(wrong_answer='')}, and "
                "give it a row of its own"
            )
        if len(answers) > 1:
            raise ValueError("a sound is scored on one transcript: give each alternative a row of its own")
        # Under a metric that reads no answer, the transcript's tokens are still there for `attention` and `record`.
        if not answers and "answer" in cells:
            answers = [self.read_answer(cells["answer"])]
        sounds = [self.input_cell(cells, column) for column in (self.name, "counterfactual") if column in cells]
        utterance = Utterance(
            self._opening(cells.get("language", "en")),
            answers[0][:-1] if answers else (),
            assumes_rate=any(map(is_samples_alone, sounds)),
        )
        if (excess := len(utterance.tokens) - self.model.outline.context) > 0:
            count = len(utterance.transcript)
            raise ValueError(f"the transcript has {count} tokens, and the decoder reads at most {count - excess}")
        return utterance

    def _opening(self, language: Cell) -> Ids:
        """Return the special tokens that the decoder reads before a transcript in this language."""
        code = language_code(str(language))
        if code is None:
            raise ValueError(
                f"Whisper knows no language {language!r}: give a name such as French, or a code such as fr"
            )
        n_outputs = self.model.outline.readout.weight.shape[0]
        if self.generation.get("is_multilingual", n_outputs >= _LEAST_MULTILINGUAL):
            return tuple(map(self._token, ("startoftranscript", code, "transcribe", "notimestamps")))
        if code != "en":
            raise ValueError(f"this checkpoint knows only English, not {language!r}: use a multilingual one")
        return tuple(map(self._token, ("startoftranscript", "notimestamps")))

    def _token(self, name: str) -> int:
        found = self.model.tokenizer.special("", f"<|{name}|>")
        if found is None:
            raise ValueError(f"this checkpoint's tokenizer has no token <|{name}|>")
        return found

    def stack_contexts(self, examples: Sequence[Example]) -> DecoderTokens:
        rows = [utterance_of(example).tokens for example in examples]
        ids = np.full((len(rows), max(map(len, rows))), -1, np.int32)
        for index, tokens in enumerate(rows):
            ids[index, : len(tokens)] = tokens
        return DecoderTokens(np.maximum(ids, 0), ids >= 0)

    def mask(self, contexts: DecoderTokens) -> DecoderMask:
        return DecoderMask(contexts.real)

    def last_stream(
        self, network: Network, inputs: jax.Array, contexts: DecoderTokens, selection: Selection
    ) -> jax.Array:
        assert network.encoder is not None
        sounds = self.embedding.batch(inputs)
        encoded = Encoded(network.encoder(sounds, None, selection), sounds.mask)
        stream = network.tower(Padded(contexts.ids, contexts.real, jnp.zeros_like(contexts.ids)), encoded, selection)
        # Every language has an opening of the same length, whose last token predicts the transcript's first.
        return stream[:, len(self._opening("en")) - 1 :]

    def spell_answer(self, answer: Answer) -> str:
        return self.model.tokenizer.decode(answer[:-1])

    def warnings(self, examples: Sequence[Example]) -> list[str]:
        warnings = []
        if no_rate := [example.number for example in examples if utterance_of(example).assumes_rate]:
            warnings.append(
                f"samples with no rate, as in row {no_rate[0]}, were taken to be at {self.log_mel.sampling_rate} Hz: "
                "give each sound as (samples, rate)"
            )
        no_language = [example.number for example in examples if "language" not in example.cells]
        languages = {language_code(str(example.cells.get("language", "en"))) for example in examples}
        if no_language and languages != {"en"}:
            warnings.append(
                f"rows with no language, such as row {no_language[0]}, were taken to be English, though others are "
                "not: give each row its language"
            )
        return warnings

    def n_sounding_frames(self, features: np.ndarray) -> int:
        """Count the encoder's tokens up to the last in which anything is heard. Only silence comes after that."""
        is_heard = (features > features.min()).any(axis=0).reshape(self.embedding.n_tokens, -1).any(axis=1)
        return int(np.flatnonzero(is_heard).max(initial=0)) + 1


def utterance_of(example: Example) -> Utterance:
    assert isinstance(example.context, Utterance)
    return example.context
