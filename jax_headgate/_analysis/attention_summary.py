"""Where each head attends on the prompts that it affects most. A report shows a few tokens for each."""

from dataclasses import replace
from itertools import takewhile

import numpy as np

from .._engine import Devices
from .._experiment import Experiment, pretrained, source_of
from .._networks.inspection import strongest_keys
from .._packing.padded import padded_batches, read_by_model
from .._packing.source import PromptSource
from .._parts import position_number
from .._prompts.samples import Input, Sample
from .._prompts.study import Study
from .._scores import Scores, reading
from .._scores.patterns import sides_of
from .._transform.stage.source import FunctionSource
from .attention_lines import (
    ATTENTION,
    FIRST_POSITIONS,
    KEYS_SHOWN,
    MOST_EXAMPLES,
    MOST_TOKENS,
    StrongestKeys,
    lines_of_head,
    shown_effects,
)
from .function_attention_summary import with_summary_of_function
from .provenance import check_origin

# In a longer prompt, only the query that predicts the answer is looked at.
_LONGEST_WHOLE = 256


def with_attention_summary(scores: Scores, experiment: Experiment) -> Scores:
    """Add the details that `attention_lines.py` describes, if the experiment has tokens to show."""
    check_origin(scores, source_of(experiment))
    indices = reading.example_indices(scores)
    if isinstance(function := source_of(experiment), FunctionSource):
        return with_summary_of_function(scores, function, indices)
    if "tokens" not in scores.details.get("task", ()):
        return scores  # Bare ids would tell a reader nothing.

    source, devices = pretrained(experiment, "attention")
    layout, study = source.network.layout, source.study
    attending = {layer.name for layer in source.network.attending_layout.layers}
    shown = [effect for effect in shown_effects(scores) if effect.head.layer.name in attending]
    examples = _affordable(study, [indices[place] for effect in shown for place in effect.places])
    if not examples:
        return scores

    extended = replace(study, samples=tuple(map(_up_to_the_choice, study.samples)))
    strongest = _find_strongest_keys(replace(source, study=extended), devices, examples)
    tokens = {example: _spelt_tokens(extended, example) for example in examples}
    lines: dict[str, dict[str, object]] = {}
    firsts = {
        str(place): _first_positions(study, example) for place, example in enumerate(indices) if example in tokens
    }
    for name, head, position, places in shown:
        row, number = layout.index(head.name)
        layer = layout.layers[row]
        sides = sides_of(layer)
        for place in places:
            example = indices[place]
            if example not in tokens:
                continue
            if position is None:
                query = _deciding_query(extended, example, sides[0])
            else:
                query = _query_at(study, example, sides[0], position)
            query_tokens, key_tokens = (tokens[example][side] for side in sides)
            lines.setdefault(name, {})[str(place)] = lines_of_head(
                strongest[row, example], layer.heads.index(number), query, query_tokens, key_tokens, position is None
            )
    return replace(scores, details={**scores.details, ATTENTION: lines, FIRST_POSITIONS: firsts})


def _affordable(study: Study, wanted: list[int]) -> list[int]:
    """Take examples from the start of `wanted`, while they fit the limits. The first is always taken."""
    examples = list(dict.fromkeys(wanted))[:MOST_EXAMPLES]
    n_fitting = int((np.cumsum([study.length(example) for example in examples]) <= MOST_TOKENS).sum())
    return sorted(examples[: max(n_fitting, 1)])


def _spelt_tokens(study: Study, example: int) -> dict[str, list[str]]:
    prompt, decoder = read_by_model(study, example)
    return {"prompt": study.spell(prompt.tokens), "decoder": study.spell(decoder.tokens if decoder else ())}


def _first_positions(study: Study, example: int) -> dict[str, int]:
    """Find the position of an example's first token. On the position axis, a decoder's tokens follow the prompt's."""
    after_prompt = study.positions[0] + study.longest
    return {"prompt": after_prompt - int(study.prompt_lengths[example]), "decoder": after_prompt}


def _up_to_the_choice(sample: Sample) -> Sample:
    """Extend the prompt by what all answers begin with, since the token that decides among them comes after that."""
    if sample.whole or not sample.wrong_answers:
        return sample
    columns = zip(*(ids[:-1] for ids in sample.answers + sample.wrong_answers))
    common = tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
    prompt = Input(sample.prompt.tokens + common, sample.prompt.segments + (0,) * len(common))
    return replace(sample, prompt=prompt, asked_at=sample.asked_at + len(common))


def _find_strongest_keys(
    source: PromptSource, devices: Devices, examples: list[int]
) -> dict[tuple[int, int], StrongestKeys]:
    """Run the model on some examples. The result is keyed by the row of a layer and by an example."""
    study = replace(source.study, samples=tuple(source.study.samples[example] for example in examples))
    network, strongest = devices.workers[0].place(source.network), {}
    for batch_examples, prompt, decoder in padded_batches(source.sizes, study, devices):
        batches = {"prompt": prompt}
        if decoder is not None:
            batches["decoder"] = decoder
        starts = {side: np.argmax(batch.mask, axis=1) for side, batch in batches.items()}

        queries = {}
        for side, batch in batches.items():
            places = np.indices(batch.mask.shape)[1]
            if places.shape[1] > _LONGEST_WHOLE:
                deciding = [_deciding_query(study, example, side) for example in batch_examples]
                places = (np.resize(deciding, len(batch.mask)) + starts[side])[:, None]
            queries[side] = places.astype(np.int32)

        found = strongest_keys(network, prompt, decoder, list(queries.values()), KEYS_SHOWN)
        for row, weights, keys in found:
            query_side, key_side = sides_of(source.network.layout.layers[row])
            for i, example in enumerate(batch_examples):
                own_queries = (queries[query_side][i] - starts[query_side][i]).tolist()
                own_keys = keys[i] - starts[key_side][i]
                strongest[row, examples[example]] = StrongestKeys(own_queries, weights[i], own_keys)
    return strongest


def _deciding_query(study: Study, example: int, side: str) -> int:
    """Find the token that predicts the answer."""
    if side == "prompt" and study.samples[example].whole:
        return len(read_by_model(study, example)[0].tokens) - 1
    return study.samples[example].asked_at


def _query_at(study: Study, example: int, side: str, position: str) -> int:
    """Find the token at a named or numbered position. The result is negative if this side has no such token."""
    number = position_number(position)
    if number is None:
        return study.names.indices[position][example] if side == "prompt" else -1
    # A negative number counts back from the prompt's end, even if the positions are labelled from its start.
    past_prompt = number if number < 0 else study.positions.index(number) - study.longest
    return past_prompt + int(study.prompt_lengths[example]) if side == "prompt" else past_prompt
