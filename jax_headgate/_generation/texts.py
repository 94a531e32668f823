"""Turn new tokens into text, and cut that at the user's stop strings."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._checkpoints.tokenizer import Ids, Tokenizer
from .._engine import Devices
from .._engine.journal import Journal
from .._networks.description import ModelDescription
from .._packing.source import PromptSource
from .batches import continuations
from .sampling import Sampling


class Written(NamedTuple):
    """What a model wrote after one prompt."""

    text: str
    ended: bool
    """Whether the text came to an end token or a stop string, and so was not cut off."""


def checked_stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return a user's `stop` as a tuple of texts."""
    if stop is None:
        return ()
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(one, str) and one for one in stops):
        raise ValueError(f"`stop=` takes one or more texts, none of which is empty, not {stop!r}")
    return tuple(stops)


def write_texts(
    source: PromptSource,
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
    """Write a text for each set of `gates` and each prompt. The last three arguments are as for `continuations`."""
    study = source.study
    tokenizer = study.model.tokenizer
    end_tokens, last_tokens = ending_tokens(study.model, stops)
    found = continuations(
        source,
        devices,
        gates,
        max_new_tokens,
        end_tokens,
        sampling,
        advance,
        last_tokens=last_tokens,
        new_tokens_only=new_tokens_only,
        journal=journal,
    )

    # A decoder that follows an encoder begins a text of its own.
    prompts = [sample.to_continue.tokens if study.task == "causal" else () for sample in study.samples]
    return [
        [until_stop(_new_text(tokenizer, prompt, one.tokens), one.ended, stops) for prompt, one in zip(prompts, each)]
        for each in found
    ]


def ending_tokens(model: ModelDescription, stops: Sequence[str]) -> tuple[list[int], list[int]]:
    """List the tokens that end a text and are no part of it, and then those that end it and are."""
    tokenizer, n_outputs = model.tokenizer, model.outline.readout.weight.shape[0]
    return [*model.end_tokens, *_added_tokens_among(stops, tokenizer)], _tokens_holding(stops, tokenizer, n_outputs)


def _added_tokens_among(stops: Sequence[str], tokenizer: Tokenizer) -> list[int]:
    """List the added tokens that are stop strings. A text leaves special ones out, so no search finds them."""
    return [id_ for id_ in sorted(tokenizer.added_ids) if tokenizer.decode((id_,)) in stops]


def _tokens_holding(stops: Sequence[str], tokenizer: Tokenizer, n_tokens: int) -> list[int]:
    """List the tokens that hold a whole stop string, at which the loop can end a row.

    The loop does not see a stop string of several tokens. It writes on, and the text is cut afterwards.
    """
    if not stops:
        return []
    texts = {id_: tokenizer.decode((id_,)) for id_ in tokenizer.ordinary_ids(n_tokens)}
    return [id_ for id_, text in texts.items() if any(stop in text for stop in stops)]


def _new_text(tokenizer: Tokenizer, prompt: Ids, new: Ids) -> str:
    """Decode new tokens after their prompt, since SentencePiece drops the space before a text's first word."""
    before, whole = (tokenizer.decode(ids, special=False) for ids in (prompt, prompt + new))
    if whole.startswith(before):
        return whole.removeprefix(before)
    # The prompt's last bytes have been decoded together with the first new ones.
    return tokenizer.decode(new, special=False)


def until_stop(text: str, ended: bool, stops: Sequence[str]) -> Written:
    """Cut a text before the first stop string that it contains."""
    starts = [text.index(stop) for stop in stops if stop in text]
    if not starts:
        return Written(text, ended)
    return Written(text[: min(starts)], ended=True)
