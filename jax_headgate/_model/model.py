"""`Model`: a pretrained checkpoint, ready to run."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from .._ablations import Ablation
from .._ablations.given import GivenArrays
from .._chains.programs import compiled
from .._checkpoints.chat import ChatOptions
from .._engine import Devices, Options
from .._experiment import Experiment, pretrained
from .._generation import Sampling, check_gates, check_question, check_study, checked_stops, choose_gates, write_texts
from .._heads import Values
from .._media import MediaSource, MediaStudy, make_media_study, medium_of, reads_text
from .._media.speech import check_transcription, transcribe
from .._metrics import MetricChoice
from .._networks.arrays import ArrayEmbedding, array_embedding
from .._networks.description import ModelDescription, ModelName
from .._networks.network import Forward, Network
from .._networks.padded import Padded, apply_norm
from .._parts import HEADS_ONLY, HeadNames, Layout, PartsArgument, Selection, count_of
from .._prompts import Prompts
from .._prompts.data_set import study_of_data_set
from .._prompts.labels import Labels
from .._prompts.last_turn import warnings_of_finished_turns
from .._prompts.preparation import make_study
from .._prompts.request import Question, ReadOptions, Request
from .._prompts.steps import DataSteps
from .._prompts.warnings import warnings_of_prompts
from .._support.arguments import WrongType, public
from .._support.pytrees import node, static
from .._support.terminal import inert_line
from .experiments import baseline_on, experiment_on


@node
class Model:
    """A pretrained model, from `load_model`. It is a pytree of its weights; call it for logits.

    >>> model = hg.load_model(CHECKPOINT)
    >>> model([model.encode("w5 w6 w7")]).shape  # (batch, time, vocabulary)
    (1, 3, 24)
    """

    _network: Network
    _description: ModelDescription = static()
    _selection: Selection = static(default=HEADS_ONLY)

    @property
    def layout(self) -> Layout:
        """The model's heads, or after `with_parts`, those parts."""
        return self._network.layout_of_parts(self._selection)

    @public()
    def with_parts(self, parts: PartsArgument) -> "Model":
        """Choose the parts of `layout`, which have gates in `gated` and `record_heads`, and by default in `experiment`.

        >>> model = hg.load_model(CHECKPOINT).with_parts("head,mlp")
        >>> hg.gated(model)(model.layout.gates(off="mlp.1,2.3"), np.array([[5, 6, 7]])).shape
        (1, 3, 24)

        Args:
            parts: any of the parts that `experiment` takes, other than edges.

        Returns:
            A model that shares these weights, and whose `layout` has a row for each of those parts in each layer.
        """
        selection = Selection.parse(parts)
        if selection.edges:
            raise ValueError('only an experiment can gate edges: use model.experiment(prompts, parts="edge")')
        self._network.layout_of_parts(selection)  # This refuses parts that the model does not have.
        return replace(self, _selection=selection)

    def _marking(self, selection: Selection | None) -> tuple["Model", Selection]:
        """Return this model with marks on the parts that the transform asks for, and then those parts."""
        if selection is None:
            return self, self._selection
        if selection.edges:
            return self, selection
        return self.with_parts(selection.with_hosts().names), selection

    @public()
    def encode(self, text: str) -> list[int]:
        """Tokenise a text.

        Args:
            text: any text.

        Returns:
            Its token ids, with the special tokens that the tokenizer adds.
        """
        if not reads_text(self._description) and self._network.encoder is None:
            raise ValueError("this model reads no text: turn an image into its input with model.prepare")
        return list(self._description.tokenizer.encode(text)[0])

    @public()
    def decode(self, ids: Sequence[int]) -> str:
        """Turn token ids back into text.

        Args:
            ids: a sequence of token ids.

        Returns:
            Their text, special tokens included.
        """
        tokens = tuple(map(int, ids))
        if impossible := [token for token in tokens if not 0 <= token < 2**32]:
            raise ValueError(f"{impossible[0]} is no token id: leave out any padding, such as -1 or -100")
        return self._description.tokenizer.decode(tokens)

    def __call__(
        self,
        tokens: Values,
        mask: Values | None = None,
        *,
        segments: Values | None = None,
        decoder_tokens: Values | None = None,
    ) -> jax.Array:
        """Run the model.

        Args:
            tokens: `(batch, time)` ids. A model of images or sounds takes a batch of what `prepare` gives.
            mask: true on real tokens. Padding may be on either side.
            segments: for a pair of sentences in BERT, the sentence that each token is in.
            decoder_tokens: the ids that T5's decoder reads, beginning with its start token.

        Returns:
            Float32 logits, as `(batch, time, vocabulary)`, or for a classifier as `(batch, labels)`. T5 gives them for
            `decoder_tokens`.
        """
        if (embedding := array_embedding(self._network)) is not None:
            if mask is not None or segments is not None:
                raise ValueError(f"`mask=` and `segments=` are for text, and this model's input is {embedding.medium}")
            return self._on_arrays(embedding, tokens, decoder_tokens)
        try:
            network, tokens = self._network, jnp.asarray(tokens)
        except (TypeError, ValueError):
            raise WrongType(
                "tokens must be ids of shape (batch, time): turn a text into ids with model.encode, and pad rows of "
                "different lengths, with a `mask=` that is false on the padding"
            ) from None
        if tokens.ndim != 2 or not 0 < tokens.shape[1] <= network.context:
            raise ValueError(f"tokens must be (batch, time), with time from 1 to {network.context}, not {tokens.shape}")
        decoder_tokens = self._checked_decoder_tokens(decoder_tokens)
        if segments is not None and network.tower.embedding.segments is None:
            raise ValueError("this model has no segment embeddings")
        mask = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask).astype(bool)
        segments = jnp.zeros_like(tokens) if segments is None else jnp.asarray(segments)
        if not mask.shape == segments.shape == tokens.shape:
            raise ValueError(f"mask {mask.shape} and segments {segments.shape} must be shaped as tokens {tokens.shape}")
        forward = compiled(Forward(self._selection.with_hosts()), traced=True)
        return forward(network, Padded(tokens, mask, segments), decoder_tokens)

    def _on_arrays(self, embedding: ArrayEmbedding, arrays: Values, decoder_tokens: Values | None) -> jax.Array:
        """Run a model of images or sounds on a batch of what `prepare` gives."""
        axes = ", ".join(map(str, ("batch", *embedding.input_shape)))
        wanted = f"floats of shape ({axes}), such as [model.prepare(path)]"
        try:
            arrays = jnp.asarray(arrays)
        except (TypeError, ValueError):
            raise WrongType(f"this model takes {wanted}") from None
        if not embedding.takes(arrays.shape[1:]) or not jnp.issubdtype(arrays.dtype, jnp.floating):
            raise ValueError(f"this model takes {wanted}, not {arrays.dtype} of {arrays.shape}")
        decoder_tokens = self._checked_decoder_tokens(decoder_tokens)
        forward = compiled(Forward(self._selection.with_hosts()), traced=True)
        return forward(self._network, embedding.batch(arrays), decoder_tokens)

    def _checked_decoder_tokens(self, given: Values | None) -> jax.Array | None:
        if (given is None) != (self._network.encoder is None):
            raise ValueError("decoder_tokens are needed by an encoder-decoder model, and by no other")
        if given is None:
            return None
        tokens = jnp.asarray(given)
        if tokens.ndim != 2:
            raise ValueError(f"decoder_tokens must be (batch, time), not {tokens.shape}")
        return tokens

    @public()
    def prepare(self, source: object) -> jax.Array:
        """Decode an image or a sound, and prepare it as the checkpoint's own config says.

        Args:
            source: a path, or an array as a row of `experiment` may hold it.

        Returns:
            One example of what the model is called on. An image is `(channels, height, width)`.
        """
        if reads_text(self._description):
            raise ValueError("this model reads text: turn that into token ids with model.encode")
        medium = medium_of(self._description)
        return medium.as_floats(jnp.asarray(medium.decode(source, Path(), f"the {medium.name}")[1]))

    @public()
    def unembed(self, x: Values) -> jax.Array:
        """Turn vectors of the residual stream into logits, as the model does after its last layer: the logit lens.

        >>> model = hg.load_model(CHECKPOINT)
        >>> found = hg.record(model.experiment(["w5 w6", "w7"], metric=None), "resid.2@-1")
        >>> model.unembed(found["resid.2@-1"]).shape  # (examples, vocabulary)
        (2, 24)

        Args:
            x: an array of `(..., width)`. The last norm is applied to each vector afresh, so the logits of a sum are
                not the sum of its terms' logits.

        Returns:
            Float32 logits, as `(..., vocabulary)`, or for a classifier as `(..., labels)`.
        """
        try:
            x, width = jnp.asarray(x, jnp.float32), self._network.blocks[-1].width
        except (TypeError, ValueError):
            raise WrongType('unembed takes one array, such as record(experiment, "out")["out"]') from None
        if x.shape[-1:] != (width,):
            raise ValueError(
                f"unembed takes vectors of the residual stream, as (..., {width}), not {x.shape}: record a head or a "
                "neuron with `written=True`"
            )
        if self._network.tower.norm is not None:
            raise ValueError("this model's classifier reads all tokens together, so one vector has no logits")
        logits = compiled(apply_norm, traced=True)(self._network.readout, x.reshape(-1, width))
        return logits.reshape(*x.shape[:-1], logits.shape[-1])

    @public()
    def experiment(
        self,
        prompts: Prompts,
        *,
        ablation: str | Ablation | None = None,
        metric: MetricChoice = "logprob",
        parts: PartsArgument | None = None,
        restore: bool = False,
        reference: Prompts | GivenArrays | None = None,
        chat: bool = False,
        chat_options: ChatOptions | None = None,
        last_turn: str | None = None,
        bos: bool = False,
        verbatim: bool = False,
        columns: Mapping[str, str | int] | None = None,
        token_ids: bool = False,
        prompt: str | None = None,
        encoding: str | None = None,
        labels: Labels | None = None,
        skip_bad_rows: bool = False,
        shots: int = 0,
        pair: bool = False,
        keep_correct: bool = False,
        sample: int | None = None,
        seed: int = 0,
        memory: int | None = None,
        devices: int | Sequence[jax.Device] | None = None,
        progress: bool = False,
        resume: str | os.PathLike[str] | None = None,
    ) -> Experiment:
        """Put this model, some prompts, a metric and an ablation together, for the analyses to study.

        >>> hg.load_model(CHECKPOINT).experiment([{"prompt": "w5 w6", "answer": "w7"}], ablation="mean")
        Experiment(12 heads in 3 layers, 1 examples, ablation='mean')

        Args:
            prompts: a file, or anything else that `read_prompts` takes or returns. For a model of images or sounds,
                the rows have an `image` or `audio` in place of a prompt, and may be a folder of such files.
            ablation: `"zero"`, `"mean"`, `"patch"` or `"template"`, as for `Experiment`. By default it is zero,
                or patch with `restore`, or mean with `reference`. To steer, give `Add` or `ProjectOut`.
            metric: `"logprob"` (the answer's log-probability, minus the wrong answer's if there is one),
                `"probability"`, `"accuracy"`, `"loss"`, `"kl"`, `"similarity"`, or a JAX function
                `metric(logits, index)` from one example's `(vocabulary,)` logits after its prompt, and its index, to a
                number. With `None`, the prompts need no answers, and the experiment serves `attention`, `record` and
                `generate`. A model with no classifier, such as DINOv2, has `"similarity"` as its default.
            parts: what has gates: any of `"head"`, `"mlp"`, `"neuron"`, `"resid"`, `"q"`, `"k"`, `"v"` and
                `"pattern"`, as a list or as in `"head,mlp"`; or else `"edge"`. By default, these are the parts of
                `layout`. The list may also hold `Features`.
            restore: run each counterfactual, and patch from its prompt.
            reference: other prompts to take means over, which need no answers; or arrays, as for `Experiment`.
            chat: put each prompt through the model's chat template, as a user's turn. Messages always go through it.
            chat_options: values for the chat template's own variables, such as `{"enable_thinking": False}`.
            last_turn: what a chat's last turn is, if it is the assistant's: the `"answer"`, or a turn that has
                `"begun"`, and so is part of the prompt. By default it is the answer, unless the row has another.
            bos: begin each prompt with the beginning-of-sequence token, if the tokenizer does not.
            verbatim: take the space between prompt and answer exactly as written.
            columns, token_ids, prompt, encoding, labels: as for `read_prompts`.
            skip_bad_rows: leave out the rows that cannot be used. Results list them in a warning and in
                `settings["skipped_rows"]`, and a metric's `index` still counts them.
            shots: put this many other rows, with their answers, before each prompt.
            pair: give each row that has no counterfactual the prompt of another row, with as many tokens and another
                answer, which becomes its wrong answer. A row that has no such partner is left out.
            keep_correct: keep only the rows that the unchanged model gets right, as the metric `"accuracy"` judges.
            sample: take this many of the rows that are left. These four steps apply in this order. Results record them
                in `settings["data_set"]`, and a metric's `index` still counts the rows that they leave out.
            seed: it draws the shots, the partners and the sample.
            memory, devices, progress, resume: as for `Experiment`.

        Returns:
            An `Experiment` with one example for each row of the prompts.
        """
        options = Options.checked(memory, devices, progress, resume)
        question = Question.checked(
            ablation=ablation,
            metric=metric,
            parts=self._selection if parts is None else parts,
            restore=restore,
            has_reference=reference is not None,
            chat=chat,
            chat_options=chat_options,
            bos=bos,
            verbatim=verbatim,
        )
        steps = DataSteps.checked(shots, pair, keep_correct, sample, seed)
        reading = ReadOptions(
            columns, token_ids, prompt, encoding, skip_bad_rows, last_turn, labels=labels, steps=steps
        )
        judge = partial(baseline_on, self._network, options)
        if not reads_text(self._description):
            study, _ = make_media_study(self._description, prompts, question, reading, judge, reference)
            return experiment_on(self._network, study, options)
        request = Request.read(prompts, question, reading, reference)
        return experiment_on(self._network, study_of_data_set(self._description, request, judge), options)

    @public()
    def generate(
        self,
        prompts: Prompts,
        gates: ArrayLike | HeadNames | None = None,
        max_new_tokens: int = 32,
        *,
        strength: float | Sequence[float] | None = None,
        new_tokens_only: bool = False,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        stop: str | Sequence[str] | None = None,
        ablation: str | Ablation | None = None,
        reference: Prompts | GivenArrays | None = None,
        chat: bool = False,
        chat_options: ChatOptions | None = None,
        last_turn: str | None = None,
        bos: bool = False,
        verbatim: bool = False,
        columns: Mapping[str, str | int] | None = None,
        token_ids: bool = False,
        prompt: str | None = None,
        encoding: str | None = None,
        memory: int | None = None,
    ) -> list[str] | list[list[str]]:
        """Continue each prompt with some parts ablated or steered, up to the model's end token.

        >>> model = hg.load_model(CHECKPOINT)
        >>> by_strength = model.generate(["w5 w6", "w7 w8 w9"], "0.*,mlp.1", max_new_tokens=4, strength=[0, 0.5, 1])
        >>> [len(texts) for texts in by_strength]
        [2, 2, 2]

        Args:
            prompts: a list of texts, or anything else that `read_prompts` takes or returns. Whisper takes sounds, as
                in `experiment`, and writes their transcripts.
            gates: the names of parts of any kind, such as `"9.6,resid.3"`, without positions. Or else an array shaped
                as `layout`, or a stack of such arrays.
            max_new_tokens: the most tokens to write after each prompt.
            strength: how far each named part goes from its own value to the ablation's, which is 1 by default. Its
                gate is `1 - strength`. A list of strengths runs as one batch.
            new_tokens_only: leave the prompt as it is, and act on each new token as the model reads it. The first new
                token is then the unchanged model's, and the second is the first that can change.
            temperature: 0 takes the likeliest token. The checkpoint's own settings for sampling are not used.
            top_p: sample only from the likeliest tokens that together have this much probability.
            seed: all sets of gates draw the same random numbers.
            stop: a text, or several. A new text ends before the first of them that it contains.
            last_turn: by default, a chat's last turn is continued if it is the assistant's. With `"answer"`, the
                model writes that turn afresh.
            ablation: `"zero"`; `"mean"`, over the tokens of the prompts or of `reference`; `Add` or `ProjectOut`.
            reference, chat, chat_options, bos, verbatim: as for `experiment`.
            columns, token_ids, prompt, encoding, memory: as for `experiment`.

        Returns:
            The new text after each prompt, without special tokens. A list of strengths or a stack of gates gives such a
            list for each.
        """
        description, sampling = self._description, Sampling.checked(temperature, top_p, seed)
        stops = checked_stops(stop)
        selection, stack, is_stack = choose_gates(gates, strength, ablation, self._network, self._selection)
        options = Options.checked(memory, None, False, None)
        question = Question.checked(
            ablation=ablation,
            metric=None,
            parts=selection,
            has_reference=reference is not None,
            chat=chat,
            chat_options=chat_options,
            bos=bos,
            verbatim=verbatim,
        )
        check_question(question)
        reading = ReadOptions(columns, token_ids, prompt, encoding, last_turn=last_turn, only_writes=True)
        if not reads_text(description):
            sounds = _sounds_to_transcribe(description, prompts, question, reading, reference, max_new_tokens)
            check_gates(sounds, stack, max_new_tokens, new_tokens_only)
            media = MediaSource.of(self._network, sounds)
            devices = Devices(media, options)
            found = transcribe(media, devices, stack, max_new_tokens, sampling, stops, new_tokens_only=new_tokens_only)
            texts = [[one.text for one in each] for each in found]
            return texts if is_stack else texts[0]

        request = Request.read(prompts, question, reading, reference)
        study = make_study(description, request.without_positions())
        check_study(study, max_new_tokens)
        check_gates(study, stack, max_new_tokens, new_tokens_only)
        for warning in warnings_of_prompts(study):
            warnings.warn(inert_line(warning), stacklevel=3)

        source, devices = pretrained(experiment_on(self._network, study, options), "generate")
        found = write_texts(source, devices, stack, max_new_tokens, sampling, stops, new_tokens_only=new_tokens_only)
        texts = [[one.text for one in each] for each in found]
        # With stop strings, an empty text does not show that the model took its turn as finished.
        if last_turn is None and not stops:
            for warning in warnings_of_finished_turns(study.rows, texts[0]):
                warnings.warn(warning, stacklevel=3)
        return texts if is_stack else texts[0]

    def __repr__(self) -> str:
        name = self._description.checkpoint.name
        return f"Model({name!r}, {count_of(self.layout)})"


def _sounds_to_transcribe(
    model: ModelDescription,
    rows: object,
    question: Question,
    reading: ReadOptions,
    reference: object,
    max_new_tokens: int,
) -> MediaStudy:
    """Read and check the rows that `generate` was given for a model of sounds, and give any warnings about them."""
    # `generate` has no `keep_correct=`, so nothing is judged.
    study, _ = make_media_study(model, rows, question, reading, reference=reference, judge=lambda _: np.empty(0))
    check_transcription(study, max_new_tokens)
    for warning in study.medium.warnings(study.examples):
        warnings.warn(inert_line(warning), stacklevel=4)
    return study


def description_of(model: Model) -> ModelDescription:
    return model._description


@public()
def load_model(
    model: ModelName, *, revision: str | None = None, dtype: DTypeLike = "float32", shard: bool | None = None
) -> Model:
    """Load a checkpoint, or a LoRA adapter of one, by its name on the Hugging Face hub, or from a folder.

    >>> hg.load_model(CHECKPOINT, dtype="bfloat16").layout.shape  # (layers, heads)
    (3, 4)

    Args:
        model: a name on the hub, such as `"gpt2"`, or a folder.
        revision: a branch, tag or commit on the hub.
        dtype: the accuracy wanted, `"float32"` or `"bfloat16"`. The second multiplies what an ablation changes in
            bfloat16, which is faster on hardware that has it, and leaves each effect right to about 1% of its size.
        shard: split the weights over all local devices. By default, only if one cannot hold them.

    Returns:
        The model, with its weights on the devices.
    """
    description = ModelDescription(model, revision)
    return Model(description.load(dtype, shard), description)
