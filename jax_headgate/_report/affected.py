"""The data from which a report's script lists the examples that the chosen effect is largest on."""

from collections.abc import Sequence

import numpy as np

from .._scores import Scores, analysis_of, reading
from .._scores.axes import axes_of
from .._scores.data import PROMPTS_SHOWN, clip, most_affected, signed
from .tokens import StoredAttention

_LONGEST_PROMPT, _SHORTEST_PROMPT, _MOST_CHARACTERS_OF_PROMPTS = 400, 40, 500_000


def most_affected_examples(scores: Scores, cells: Sequence[int]) -> dict[str, object]:
    """Collect the most affected examples of some effects, which are given as indices into `effect.flat`.

    For each effect, `affected` has an `[example, effect, lines of attention]` for each of those examples. For each
    example among them, `examples` has `[row number, prompt, baseline]`.
    """
    analysis, axes, attention = analysis_of(scores), axes_of(scores), StoredAttention(scores)
    per_example = scores.per_example.reshape(scores.effect.size, -1)
    n_shown = PROMPTS_SHOWN if analysis.examples_heading(scores) else 0
    affected = []
    for cell in cells:
        index, examples = axes.index_at(cell), most_affected(scores, cell, n_shown)
        affected.append([(i, signed(per_example[cell, i], 3), attention.lines(index, i)) for i in examples])

    used = sorted({example for entries in affected for example, _, _ in entries})
    length = int(np.clip(_MOST_CHARACTERS_OF_PROMPTS // max(len(used), 1), _SHORTEST_PROMPT, _LONGEST_PROMPT))
    labels, shown = reading.example_rows(scores), {}
    for example in used:
        number, prompt = labels[example]
        shown[example] = number, clip(prompt, length), analysis.example_note(scores.baseline_per_example[example])
    return {"affected": affected, "examples": shown}
