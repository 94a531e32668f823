"""One row of a prompt set, whatever file it came from."""

from dataclasses import dataclass

Text = str | tuple[int, ...]
"""Text, or token ids."""


@dataclass(frozen=True, kw_only=True)
class Row:
    """Text is as the user wrote it: spacing is settled when it is tokenised."""

    number: int
    """The row, as messages name it: counted from 1, without the header."""
    prompt: Text
    """Empty when whole sentences are compared: they are then the answers."""
    answers: tuple[Text, ...] = ()
    """Alternatives, whose probabilities are summed."""
    wrong_answers: tuple[Text, ...] = ()
    counterfactual: Text | None = None
    pair: str | None = None
    """The second sentence, for an encoder."""
    counterfactual_pair: str | None = None
    template: str | None = None
