"""What kind of head is each? The three kinds in an induction circuit (Olsson et al. 2022) show on random tokens."""

import numpy as np

from .._experiment import pretrained
from .._model import Model, description_of
from .._parts.attention import HEAD
from .._scores import Scores
from .._scores.axes import Heads
from .._support.arguments import public
from .attention import batches_of_patterns
from .kinds_words import KINDS
from .provenance import with_provenance
from .results import standard_error


@public()
def head_kinds(
    model: Model, *, length: int = 50, examples: int = 16, seed: int = 0, memory: int | None = None
) -> dict[str, Scores]:
    """Score each head as a `"previous"`-token, a `"duplicate"`-token and an `"induction"` head, from 0 to 1.

    Each example is the beginning-of-sequence token, `length` different random tokens, and the same again. A score is
    the mean attention, from the repeat, to the token before, to the earlier copy, or to the token after that copy.

    >>> sorted(hg.head_kinds(hg.load_model(CHECKPOINT), examples=2))
    ['duplicate', 'induction', 'previous']

    Args:
        model: a decoder-only model from `load_model`.
        length: the number of random tokens in an example. It is cut to what the context and the vocabulary allow.
        examples: the number of random sequences.
        seed: it draws the tokens.
        memory: as for `Model.experiment`.

    Returns:
        `Scores` for each of the three kinds, by name. Each has a `(layers, heads)` array of scores as its `effect`.
        A score is judged by its size, and not tested against zero, so its `q_value` is NaN. Layers that are delta nets
        have no patterns, and are left out.
    """
    description = description_of(model)
    outline = description.outline
    if outline.task != "causal":
        raise ValueError("these kinds of head are defined for decoder-only models")
    if not outline.attending_layout.size:
        raise ValueError("these kinds of head are defined by attention patterns, and no head of this model has one")
    if length < 2 or examples < 1:
        raise ValueError(f"length must be at least 2, and examples at least 1; not {length} and {examples}")
    vocabulary = description.tokenizer.ordinary_ids(outline.tower.embedding.tokens.shape[0])
    length = min(length, (outline.context - 1) // 2, len(vocabulary))
    rng = np.random.default_rng(seed)
    rows = [np.tile(rng.choice(vocabulary, length, replace=False), 2).tolist() for _ in range(examples)]
    experiment = model.experiment(
        rows, metric=None, parts=HEAD.name, bos=outline.start_token is not None, memory=memory
    )

    layout = outline.attending_layout
    # Prompts are aligned at their ends, so the repeat is the last `length` places. `keys` has a row for each kind.
    queries = np.arange(-length, 0)
    keys = np.stack([queries - 1, queries - length, queries - length + 1])
    found = np.full((len(KINDS), *layout.shape, examples), np.nan, np.float32)
    source, devices = pretrained(experiment, "head_kinds")
    for index, chosen, pattern in batches_of_patterns(source, devices, outline.layout.indices(layout.names)):
        row, head = layout.index(outline.layout.name(*index))
        found[:, row, head, chosen] = pattern[:, queries, keys].mean(-1).T

    of_the_model = "model", "revision", "base", "base_revision", "dtype"
    settings = {name: source.settings[name] for name in of_the_model if name in source.settings}
    by_kind = {
        kind.name: Scores(
            analysis=kind.name,
            layout=layout,
            axes=Heads.names,
            effect=per_example.mean(-1, dtype=np.float64),
            stderr=standard_error(per_example),
            per_example=per_example,
            exact=layout.present,
            baseline_per_example=np.zeros(examples, np.float32),
            examples=experiment.examples,
            settings={**settings, "length": length, "seed": seed},
        )
        for kind, per_example in zip(KINDS, found)
    }
    return {name: with_provenance(scores, source, range(examples)) for name, scores in by_kind.items()}
