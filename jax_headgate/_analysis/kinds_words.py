"""What a report says of each kind of head."""

import numpy as np

from .._scores import Analysis, Column, ScoreData, Section, reading, register, sentences
from .._scores.axes import axes_of
from .._scores.data import clip

# A head stands out if its target gets more of its attention than all other tokens together.
_STANDS_OUT, _MOST_NAMED = 0.5, 12

_EXAMPLE = "the", "red", "fox", "ran", "the", "red", "fox"
_QUERY = 5
_PICTURE = """
<p class="hint">The words stand for random tokens.</p>
<ol id="example" class="tokens">
{% for token in tokens %}
<li class="{{ marks.get(loop.index0, "") }}"><span class="token">{{ token }}</span>
<small>{{ marks.get(loop.index0, "") }}</small></li>
{% endfor %}
</ol>
"""
_PICTURE_STYLE = "#example .from, #example .to { background: var(--chosen); outline: 2px solid var(--blue); }"


class HeadKind(Analysis):
    """The score of one kind of head, which is the attention that it gives to its `target`."""

    format_version = 2
    is_fraction = True
    value_heading = "Score"

    def __init__(self, name: str, *, kind: str, target: str, habit: str, key: int) -> None:
        """`key` is the index of the target in `_EXAMPLE`, and `habit` says what such a head does."""
        self.name, self.title, self.quantity = name, f"{kind.capitalize()} score of each head", f"attention to {target}"
        self.meaning = f"A score is the share of a head's attention that goes to {target}, averaged over the repeat."
        self._a_head, self._habit, self._key = f"{reading.with_article(kind)} head", habit, key

    def opening(self, scores: ScoreData) -> list[str]:
        text, query, key = (
            sentences.quoted(words) for words in (" ".join(_EXAMPLE), _EXAMPLE[_QUERY], _EXAMPLE[self._key])
        )
        which = "first" if _EXAMPLE.index(_EXAMPLE[self._key]) == self._key else "second"
        definition = (
            f"{self._a_head.capitalize()} {self._habit}. In {text}, it attends from the "
            f"second {query} to the {which} {key}."
        )
        length = scores.settings.get("length")
        tokens = f"{length} random tokens" if length else "some random tokens"
        method = (
            f"To find such heads, the model {clip(str(scores.settings.get('model', '')), 80)} read "
            f"{reading.counted(len(scores.examples), 'sequence')}, each of {tokens} and then the same ones again. "
            "Nothing in the model was changed."
        )
        return [definition, method, " ".join([self.meaning, *self.direction(scores)])]

    def direction(self, scores: ScoreData) -> list[str]:
        text = "Every head gives that token some attention, so no score is tested for significance."
        if length := scores.settings.get("length"):
            # In the repeat, a token sees `n` tokens, from `length` to twice that. This is the mean of `1 / n`.
            even = np.log(2) / length
            text += f" A head that attends evenly scores about {even:.1g}, and the most possible is 1."
        return [text]

    def conclusion(self, scores: ScoreData) -> str:
        axes = axes_of(scores)
        entries = sorted(axes.entries(), key=lambda index: -np.nan_to_num(scores.effect[index], nan=-1))
        named = [f"{axes.name(index)} ({scores.effect[index]:.2f})" for index in entries[:_MOST_NAMED]]
        count = sum(scores.effect[index] > _STANDS_OUT for index in entries)
        if not count:
            return (
                f"No head stands out as {self._a_head} by giving that token over half of its attention. The highest "
                f"scores are those of {sentences.listed(named[:3])}."
            )
        named = named[:count]
        if count > _MOST_NAMED:
            named.append(f"{count - _MOST_NAMED:,} more")
        return (
            f"Of {len(entries):,} heads, {count:,} {'stands' if count == 1 else 'stand'} out, with over half of the "
            f"attention on that token: {sentences.listed(named)}."
        )

    def sections(self, scores: ScoreData) -> list[Section]:
        values = {"tokens": _EXAMPLE, "marks": {_QUERY: "from", self._key: "to"}}
        return [Section("Where such a head attends", _PICTURE, values, _PICTURE_STYLE)]

    def examples_heading(self, scores: ScoreData) -> None:
        return None  # Random tokens would tell a reader nothing.

    def page_columns(self, scores: ScoreData) -> list[Column]:
        values = scores.per_example.reshape(scores.effect.size, -1)
        lowest, highest = values.min(-1), values.max(-1)
        texts = [f"{low:.2g} to {high:.2g}" for low, high in zip(lowest, highest)]
        return [Column("Range over the sequences", lowest.tolist(), texts)]

    def has_test(self, scores: ScoreData) -> np.ndarray:
        """No score is tested. Attention is never negative, so a test against zero would pass every head.

        Nor is even attention a useful null: any head that favours recent tokens would pass as a previous-token head.
        """
        return np.zeros(scores.effect.shape, bool)


_PREVIOUS = HeadKind(
    "previous",
    kind="previous-token",
    target="the token before",
    habit="attends from each token to the one just before it, and so can tell it what came before",
    key=4,
)
_DUPLICATE = HeadKind(
    "duplicate",
    kind="duplicate-token",
    target="the earlier copy of the same token",
    habit="attends from a token to an earlier copy of it, and so can tell the model that the token is a repeat",
    key=1,
)
_INDUCTION = HeadKind(
    "induction",
    kind="induction",
    target="the token after the earlier copy",
    habit="finds an earlier copy of a token and attends to what followed it, and so can help to predict that again",
    key=2,
)
KINDS = register(_PREVIOUS), register(_DUPLICATE), register(_INDUCTION)
