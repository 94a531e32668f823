"""`Model`: a pretrained checkpoint, ready to run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._engine import Experiment, Options, Runtime
from .._layout import Layout
from .._precision import Precision
from .._programs import compiled
from .._prompts import Row, read_prompts
from .._prompts.tokens import Tokenizer
from .._pytrees import node, static
from .checkpoint import Checkpoint
from .families import describe
from .metrics import Custom
from .network import Network
from .samples import Encoder, Sample
from .source import PromptSource
from .study import Study, check_rows, check_samples
from .weights import check_tensors, hollow, materialise

ModelName = str | os.PathLike[str]


class Origin:
    """Where a model came from: all that can be known, and checked, before its weights are read."""

    def __init__(self, model: ModelName, revision: str | None = None) -> None:
        self.checkpoint = Checkpoint(model, revision)
        self.outline = describe(self.checkpoint.config)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.folder)

    def placeholders(self) -> Network:
        network = describe(self.checkpoint.config, self.checkpoint.tensors)
        check_tensors(network, self.checkpoint)
        return network

    def load(self, dtype: Any = "float32", shard: bool | None = None, memory: int | None = None) -> "Model":
        precision, checkpoint = Precision.choose(dtype, jax.local_devices()[0]), self.checkpoint
        network = materialise(
            self.placeholders(),
            lambda tensor: checkpoint.read(tensor.name),
            lambda tensor: checkpoint.dtype(tensor.name),
            precision,
            shard,
            memory,
        )
        return Model(network, self)

    def hollow(self, dtype: Any) -> "Model":
        """What `load` gives, with the weights' shapes but no numbers."""
        precision = Precision.choose(dtype, jax.local_devices()[0])
        return Model(hollow(self.placeholders(), lambda tensor: self.checkpoint.dtype(tensor.name), precision), self)

    def study(self, rows: Sequence[Row], ablation: str, metric: str | Custom, bos: bool, verbatim: bool) -> Study:
        check_rows(rows, ablation, metric)
        network = self.outline
        used = [replace(row, wrong_answers=()) for row in rows] if metric == "loss" else rows
        encode = Encoder(network, lambda: self.tokenizer, bos, verbatim)
        samples = encode(used, metric in ("logprob", "accuracy", "loss"), ablation in ("patch", "template"))
        settings = {
            "model": self.checkpoint.name,
            "revision": self.checkpoint.revision,
            "ablation": ablation,
            "metric": metric if isinstance(metric, str) else f"custom: {getattr(metric, '__name__', 'function')}",
            "bos": bos,
            "verbatim": verbatim,
        }
        study = Study(
            network.task,
            network.start_token,
            tuple(samples),
            tuple(map(_label, rows)),
            ablation,
            metric,
            settings,
        )
        check_samples(study, rows)
        return study

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.tokenizer.decode((id_,)) for id_ in ids]

    def show(self, sample: Sample) -> str:
        """How a sample was tokenised."""
        parts = [f"prompt {'... ' * (len(sample.prompt.tokens) > 32)}{self.pieces(sample.prompt.tokens[-32:])}"]
        labels = self.outline.labels
        for name, side in (("answer", sample.answers), ("wrong answer", sample.wrong_answers)):
            parts += [f"{name} {[labels[ids[0]]] if labels else self.pieces(ids)}" for ids in side]
        return ", ".join(parts)


@node
class Model:
    """A pretrained model, from `load_model`. It is a pytree of its weights; call it for logits."""

    _network: Network
    _origin: Origin = static()

    @property
    def layout(self) -> Layout:
        """Which heads there are."""
        return self._network.layout

    def encode(self, text: str) -> list[int]:
        """Token ids, with the special tokens that the tokenizer adds."""
        return list(self._origin.tokenizer.encode(text)[0])

    def decode(self, ids: Sequence[int]) -> str:
        return self._origin.tokenizer.decode(tuple(map(int, ids)))

    def __call__(self, tokens: Any, mask: Any = None, *, segments: Any = None, decoder_tokens: Any = None) -> jax.Array:
        """Float32 logits for `(batch, time)` ids: `(batch, time, vocabulary)`, or `(batch, labels)`.

        `mask` is true on real tokens; padding may be on either side. BERT takes `segments` for sentence
        pairs. T5 needs `decoder_tokens`, starting with its start token, and gives logits for those.
        """
        network, tokens = self._network, jnp.asarray(tokens)
        if tokens.ndim != 2 or not 0 < tokens.shape[1] <= network.context:
            raise ValueError(f"tokens must be (batch, time), with time from 1 to {network.context}, not {tokens.shape}")
        if (decoder_tokens is None) != (network.encoder is None):
            raise ValueError("decoder_tokens are needed by an encoder-decoder model, and by no other")
        if segments is not None and network.tower.embedding.segments is None:
            raise ValueError("this model has no segment embeddings")
        mask = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask).astype(bool)
        segments = jnp.zeros_like(tokens) if segments is None else jnp.asarray(segments)
        if not mask.shape == segments.shape == tokens.shape:
            raise ValueError(f"mask {mask.shape} and segments {segments.shape} must be shaped as tokens {tokens.shape}")
        return compiled(Network.__call__, traced=True)(
            network, tokens, mask, segments, None if decoder_tokens is None else jnp.asarray(decoder_tokens)
        )

    def experiment(
        self,
        prompts: Any,
        *,
        ablation: str = "zero",
        metric: str | Custom = "logprob",
        bos: bool = False,
        verbatim: bool = False,
        memory: int | None = None,
        devices: int | Sequence[Any] | None = None,
        progress: bool = False,
    ) -> Experiment:
        """This model on `prompts`: a file, or anything else that `read_prompts` takes or returns.

        Args:
            ablation: `"zero"`, `"mean"`, `"patch"` or `"template"`, as for `Experiment`.
            metric: `"logprob"` (the answer's log-probability, minus the wrong answer's if there is one),
                `"accuracy"`, `"loss"`, `"kl"`, or a JAX function `metric(logits, index)` from one
                example's `(vocabulary,)` logits after its prompt, and its index, to a number.
            bos: begin each prompt with the beginning-of-sequence token, if the tokenizer does not.
            verbatim: take the space between prompt and answer exactly as written.
            memory, devices, progress: as for `Experiment`.
        """
        study = self._origin.study(read_prompts(prompts), ablation, metric, bos, verbatim)
        return self._experiment(study, Options.checked(memory, devices, progress))

    def _experiment(self, study: Study, options: Options) -> Experiment:
        study.settings["dtype"] = self._network.precision.dtype.name
        source = PromptSource(self._network, study)
        if study.ablation in ("mean", "template"):
            source = source.with_means(Runtime(source, options))
        return Experiment._of(source, options)

    def __repr__(self) -> str:
        return f"Model({self._origin.checkpoint.name!r}, {len(self.layout.names)} heads in {len(self.layout)} layers)"


def load_model(
    model: ModelName, *, revision: str | None = None, dtype: Any = "float32", shard: bool | None = None
) -> Model:
    """Load a safetensors checkpoint by its name on the Hugging Face hub, or from a folder.

    Args:
        revision: a branch, tag or commit on the hub.
        dtype: the accuracy wanted, `"float32"` or `"bfloat16"`. The second is faster on an accelerator.
        shard: split the weights over all local devices. By default, only if one cannot hold them.
    """
    return Origin(model, revision).load(dtype, shard)


def _label(row: Row) -> str:
    text = row.prompt or row.answers[0]
    text = text if isinstance(text, str) else "tokens " + np.array2string(np.array(text), threshold=8)
    return text if row.pair is None else f"{text} | {row.pair}"
