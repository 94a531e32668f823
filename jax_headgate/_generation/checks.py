"""Refuse what cannot be generated. None of these checks needs the model's weights."""

from numbers import Integral

import numpy as np

from .._prompts.request import Question
from .._prompts.rows import refuse_rows
from .._prompts.study import Study
from .._transform.stage.tokens import runs_over_encoder
from .gating import GatedModel


def check_question(question: Question | Study) -> None:
    """Refuse an ablation or parts that have no meaning for tokens that are still to be written."""
    if question.ablation.needs_counterfactuals:
        raise ValueError(
            "new tokens have no counterfactual, so generation takes zero or mean ablation, or steering, not "
            + question.ablation.name
        )
    if question.selection.edges:
        raise ValueError('generation gates parts, and not the edges between them: use `parts="head,mlp"`')


def check_study(study: Study, max_new_tokens: int) -> None:
    """Refuse a model that does not generate text, and prompts that it cannot continue by so many tokens."""
    network = study.model.outline
    check_question(study)
    if network.task not in ("causal", "seq2seq"):
        raise ValueError(f"{network.family} is an encoder, which does not generate text")
    if not all(row.prompt for row in study.rows):
        raise ValueError("these rows compare whole sentences, and have no prompt to continue")
    if study.references_by_token:
        raise ValueError("new tokens have no position in the given arrays: give one (heads, dim) array for each layer")
    if not isinstance(max_new_tokens, Integral) or not 1 <= max_new_tokens <= network.context:
        raise ValueError(
            f"`max_new_tokens=` must be a whole number from 1 to {network.context}, not {max_new_tokens!r}"
        )

    # The last new token is never read. With an encoder, the new tokens do not follow the prompt at all.
    longest = network.context + 1 - max_new_tokens if network.encoder is None else network.context
    cause = f"the prompt and {max_new_tokens} new tokens pass the context length of {network.context}"
    lengths = [len(sample.to_continue.tokens) for sample in study.samples]
    too_long = [number for number, length in zip(study.row_numbers, lengths) if length > longest]
    refuse_rows([(number, f"{cause}: lower `max_new_tokens=`") for number in too_long])


def check_gates(study: GatedModel, gates: np.ndarray, max_new_tokens: int, new_tokens_only: bool) -> None:
    """Refuse `(sets, layers, units)` gates of which some would have no effect on any text, whatever the weights."""
    network = study.model.outline
    layout = network.layout_of_parts(study.selection)
    is_changed = (gates != 1).any(axis=0)
    if new_tokens_only and max_new_tokens == 1:
        raise ValueError(
            "with `new_tokens_only=True`, the second new token is the first that can change: raise `max_new_tokens=`"
        )
    for row, layer in enumerate(layout.layers):
        changed = is_changed[row, list(layer.heads)]
        if new_tokens_only and changed.any() and runs_over_encoder(layer):
            raise ValueError(
                f"{layer.name_of(layer.heads[changed.argmax()])} is computed from the prompt alone, so it has no new "
                "tokens to act on: name parts of the decoder, or leave out `new_tokens_only=True`"
            )
        if (ignored := changed & ~study.ablation.reaches(layer)).any():
            raise ValueError(
                f"the steering has no array for {layer.name_of(layer.heads[ignored.argmax()])}, so its gate would do "
                "nothing: give it an array, or leave it out of the names"
            )
