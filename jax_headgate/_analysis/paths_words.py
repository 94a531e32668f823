"""What a report says of path patching. It describes the receivers, and does not count on a reader knowing that word."""

import re
from collections.abc import Sequence

from .._parts import Name
from .._scores import Analysis, Finding, ScoreData, register, sentences
from .._scores.axes import Heads
from .._scores.data import clip

_INPUTS_OF_A_HEAD = {"q": "queries", "k": "keys", "v": "values"}
_LONGEST_IN_HEADING, _LONGEST_IN_SENTENCE = 70, 300


class PathPatching(Analysis):
    name = "paths"
    title = "What each earlier head sends to the chosen inputs"
    contrast = "{ablated} on that path - baseline"
    absent = "too late to send anything there"
    format_version = 2
    distinguishing_settings = ("into",)

    def heading(self, scores: ScoreData) -> str:
        inputs = _inputs(scores)
        if len(inputs) > _LONGEST_IN_HEADING:
            return self.title
        return f"What each earlier head sends to {inputs}"

    def method(self, scores: ScoreData) -> list[str]:
        names = scores.settings.get("into", ())
        reading = [sentences.HOW_HEADS_READ] if any(name[:1] in _INPUTS_OF_A_HEAD for name in names) else []
        return [
            "Each head and MLP reads the sum of what the embedding and all earlier heads and MLPs wrote.",
            *reading,
            *super().method(scores),
            "The rest of the model still read that part's own output, so the change could spread only from there.",
        ]

    def what_was_ablated(self, scores: ScoreData) -> str:
        inputs = clip(_inputs(scores), _LONGEST_IN_SENTENCE)
        return f"In each trial, what one earlier head, MLP or the embedding sends to {inputs}"

    def findings(self, scores: ScoreData) -> list[Finding]:
        if "into" not in scores.settings:
            return super().findings(scores)
        return [
            Finding("sent to", f"{_inputs(scores)} ({', '.join(scores.settings['into'])})"),
            *super().findings(scores),
        ]

    def explanations(self, scores: ScoreData) -> list[str]:
        paragraphs = super().explanations(scores)
        # A result that a user built may have this analysis's name, and other axes.
        if tuple(scores.axes) == Heads.names and (scores.layout.present & ~scores.exact).any():
            inputs = clip(_inputs(scores), _LONGEST_IN_SENTENCE)
            paragraphs.append(
                f"Some parts are grey in the map. They write too late to reach {inputs}, so they have no such path."
            )
        return paragraphs

    def reasons_for_zeros(self, scores: ScoreData) -> list[str]:
        usual = sentences.reasons_for_zeros(scores, self.metric(scores))
        return [*usual, "a part reaches those inputs only at tokens that are not scored"]


def _inputs(scores: ScoreData) -> str:
    return describe_receivers(scores.settings["into"]) if "into" in scores.settings else "the chosen inputs"


def describe_receivers(names: Sequence[str]) -> str:
    """Put the names of some receivers into words.

    >>> describe_receivers(["q.9.6", "q.9.9", "v.8.*@S2"])
    'the queries of 9.6 and 9.9 and the values of the heads of layer 8 at token S2'
    >>> describe_receivers(["mlp.3", "out", "*.9.9"])
    'the MLP of layer 3, the output and the inputs that match *.9.9'
    """
    groups: dict[tuple[str, str | None], list[str]] = {}
    for subject, position in map(Name.parse, names):
        part, _, numbers = subject.partition(".")
        if part in _INPUTS_OF_A_HEAD:
            words, item = f"the {_INPUTS_OF_A_HEAD[part]} of {{}}", _heads(numbers)
        elif part == "mlp" and numbers.isdecimal():
            words, item = "the MLP of {}", f"layer {numbers}"
        elif subject == "out":
            words, item = "the output", ""
        else:
            words, item = "the inputs that match {}", subject
        groups.setdefault((words, position), []).append(item)

    phrases = []
    for (words, position), items in groups.items():
        phrase = words.format(sentences.listed(items))
        phrases.append(phrase if position is None else f"{phrase} at token {position}")
    return sentences.listed(phrases)


def _heads(numbers: str) -> str:
    if whole_layer := re.fullmatch(r"(\d+)\.\*", numbers):
        return f"the heads of layer {whole_layer[1]}"
    return "all heads" if numbers in ("*", "*.*") else numbers


PATHS = register(PathPatching())
