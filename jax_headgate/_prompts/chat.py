"""Turn rows of messages into the text that a chat model reads.

A row has one prompt, whether it is scored, looked at or continued. That is the template's prompt for generation, and
then anything that the template writes before each of the row's answers. With a template like Qwen3's:

    the row has              its prompt ends with                 and this is scored
    no answer                <assistant>
    Paris                    <assistant><think></think>           Paris
    <think>Hm</think>Paris   <assistant>                          <think>Hm</think>Paris
    a begun turn, and Paris  <assistant><think></think>It is      " Paris"

A template like DeepSeek-R1's opens a thought for the model, and writes none before a finished answer. Where the answers
have no thought, the prompt then ends before that opening.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .._checkpoints.chat import THINKING, ChatTemplate, Turn
from .conversation import Conversation, has_thought, opens_thought
from .rows import UNCLEAR_TURN, Problems, Row, Text, refuse_rows
from .spacing import indentation, join


def through_template(
    rows: Sequence[Row], template: ChatTemplate, verbatim: bool, used_columns: Callable[[Row], Row]
) -> tuple[list[Row], Problems]:
    """Return the rows as the chat template writes them, and what a user should be warned of in each.

    A plain prompt counts as a user's turn. `used_columns` drops the cells that the experiment does not use. Those are
    not written, though the answers still decide where the prompt ends.
    """
    rendered = []
    problems: Problems = []
    notes: Problems = []
    for row in rows:
        try:
            chat = _Chat(template, row, row.messages or (_users_turn(row.prompt),), row.begun, verbatim)
            used = used_columns(row)
            rendered.append(_rendered(chat, used))
            notes += [(row.number, note) for note in chat.notes(is_scored=bool(used.answers))]
        except ValueError as error:
            problems.append((row.number, str(error)))
    refuse_rows(problems)
    return rendered, notes


class _Chat:
    """A row's prompt, or its counterfactual, with the row's answers."""

    def __init__(
        self, template: ChatTemplate, row: Row, turns: Sequence[Turn], begun: str | None, verbatim: bool
    ) -> None:
        self._template, self._row, self._turns, self._begun, self._verbatim = template, row, turns, begun, verbatim
        self._conversation = Conversation(template, turns)
        self._lead = ""
        """What the template writes before each answer, and the prompt therefore ends with."""
        self._held_back = ""
        """An empty thought that would have been the lead, but is scored with the answer since thinking is on."""
        self._skips_thought = False
        if row.answers and begun is None:
            self._end_before_answers()

    def _end_before_answers(self) -> None:
        """Move the end of the prompt to where the template writes the row's answers."""
        row = self._row
        texts = [self._trimmed(one) for one in row.answers + row.wrong_answers if isinstance(one, str)]
        self._lead = self._conversation.lead(texts)
        if self._template.options.get(THINKING):
            # A user who asks for thinking must not get a prompt in which the thought is over.
            if has_thought(self._lead):
                self._lead, self._held_back = "", self._lead
        elif opens_thought(self._conversation.opening + self._lead) and not any(map(has_thought, texts)):
            self._skips_thought = True
            self._conversation = Conversation(self._template, self._turns, skips_thought=True)
            self._lead = self._conversation.lead(texts)

    def prompt(self) -> str:
        self._conversation.check_turns()
        text = self._text()
        # Tokenizers attach a space to the word after it, so it goes with the answer or the new text. Indentation is
        # left for the tokenising, which treats it as in a plain prompt.
        if (self._row.answers or self._begun is not None) and not self._kept_spaces():
            return text.rstrip(" ")
        return text

    def answer(self, answer: Text) -> Text:
        """Return an answer as it follows `prompt()`."""
        if not isinstance(answer, str):
            return answer
        if self._begun is None:
            written = self._conversation.answer(self._trimmed(answer), self._lead)
        else:
            whole = self._begun + answer if self._verbatim else "".join(join(self._begun, answer))
            written = self._conversation.rest_of_turn(self._begun, whole)
        if not answer.strip() and not written.strip(" "):
            raise ValueError(f"the chat template trims the answer {answer!r} to nothing")
        return written.removeprefix(self._kept_spaces())

    def counterfactual(self) -> "_Chat":
        row, turns = self._row, self._row.counterfactual_messages
        if not turns:
            if self._begun is not None:
                raise ValueError(UNCLEAR_TURN)
            # A counterfactual that is plain text replaces the text of the last turn.
            last_turn = self._turns[-1]._replace(content=_users_turn(row.counterfactual).content)
            turns = (*self._turns[:-1], last_turn)
        begun = None if self._begun is None else row.counterfactual_begun or self._begun
        return _Chat(self._template, row, turns, begun, self._verbatim)

    def spans(self) -> tuple[tuple[int, int], ...]:
        """Find where each turn's own text starts and stops in the prompt."""
        conversation, text = self._conversation, self._text()
        spans = [(start, stop) for start, stop in conversation.spans() if text[:stop] == conversation.opened[:stop]]
        if self._begun is not None and spans:
            start = text.rfind(self._begun.strip(), spans[-1][1])
            if start < 0:  # The template has respaced the turn, as it does around a thought.
                start = len(conversation.opened)
            spans.append((start, len(text)))
        return tuple(spans)

    def notes(self, is_scored: bool) -> list[str]:
        """List what the template does to this row that its author may not expect."""
        notes = []
        if self._skips_thought:
            notes.append(
                "the chat template opens a thought for the model, but the answer has none, so the prompt ends before "
                "it: to keep it, write the answer's thought too"
            )
        if has_thought(self._lead):
            note = (
                "the chat template writes an empty thought before the answer, so the prompt ends with one, and the "
                "model does not think"
            )
            if self._template.has_option(THINKING):
                note += f": to choose for yourself, set the chat option {THINKING}"
            notes.append(note)
        if is_scored and self._held_back:
            notes.append(
                "the answer has no thought, so the empty one that the chat template writes is scored as part of it: "
                f"to put that in the prompt, set the chat option {THINKING} to false"
            )
        if is_scored and self._answers_within_thought():
            notes.append(
                "the chat template opens a thought, and the answer is scored inside it: to score the answer "
                "after it, add a last turn of the assistant's that closes the thought"
            )
        if self._conversation.drops_thoughts():
            notes.append("the chat template leaves out the thoughts of earlier answers")
        return notes

    def _answers_within_thought(self) -> bool:
        """Whether the prompt opens a thought that the answer does not close."""
        answer = self._row.answers[0]
        if self._begun is not None or not isinstance(answer, str):
            return False
        return opens_thought(self._text()) and not has_thought(self._held_back + answer)

    def _text(self) -> str:
        if self._begun is None:
            return self._conversation.opened + self._lead
        return self._conversation.continued(self._begun)

    def _kept_spaces(self) -> str:
        """Return the spaces that end a begun turn and stay in the prompt."""
        if self._begun is None:
            return ""
        text = self._text()
        return text.removeprefix(text.rstrip(" ")) if self._verbatim else indentation(text)

    def _trimmed(self, answer: str) -> str:
        """Drop the spaces around an answer, since the template settles what goes before it."""
        return answer if self._verbatim else answer.strip(" ")


def _rendered(chat: _Chat, row: Row) -> Row:
    return replace(
        row,
        answers=tuple(map(chat.answer, row.answers)),
        wrong_answers=tuple(map(chat.answer, row.wrong_answers)),
        prompt=chat.prompt(),
        counterfactual=None if row.counterfactual is None else chat.counterfactual().prompt(),
        # Only named positions need the spans, which cost another rendering.
        said=chat.spans() if row.positions else (),
    )


def _users_turn(prompt: Text | None) -> Turn:
    if not isinstance(prompt, str) or not prompt:
        raise ValueError("a chat needs a prompt that is text")
    return Turn("user", prompt)
