"""Tokenise rows for one network.

Where an answer is predicted depends on the network's task:

    task         the first token of an answer is predicted at     an answer is
    causal       the prompt's last token                          the tokens that continue the prompt
    masked       the mask token                                   one token
    classifier   the first token                                  the index of a label
    seq2seq      the decoder's first token                        the whole output, with its end token
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from .._checkpoints.tokenizer import Ids, Tokenizer
from .._networks.network import Network
from .labels import class_index
from .rows import Row, Text, refuse_rows
from .spacing import indentation, join

# No tokenizer packs this many characters into a token of real text, so longer text need not be tokenised.
_LONGEST_TOKEN = 64


@dataclass(frozen=True)
class Input:
    """One sequence, as a network reads it."""

    tokens: Ids
    segments: Ids
    """For each token, which sentence of a pair it belongs to. `transformers` calls these `token_type_ids`."""


@dataclass(frozen=True)
class Sample:
    """A row once it has been tokenised."""

    prompt: Input
    counterfactual: Input | None
    answers: tuple[Ids, ...]
    wrong_answers: tuple[Ids, ...]
    asked_at: int
    """The index of the token whose output predicts an answer's first token. In seq2seq, it is a decoder's token."""
    template: str | None
    whole: bool
    """Whether the answers are whole sequences: a decoder's outputs, or sentences with no prompt."""
    indented: Input | None = None
    """The prompt with the indentation that ends it, if it has any. When it is scored, that belongs to the answer."""

    @property
    def to_continue(self) -> Input:
        """The prompt from which text is generated."""
        return self.indented or self.prompt


class RowTokenizer:
    """Tokenises rows for one network.

    Args:
        network: the network, whose weights are not needed.
        tokenizer: a function that returns the tokenizer. Rows of token ids can thus be used without one.
        bos: whether each prompt must start with the beginning-of-sequence token.
        verbatim: whether to keep the spaces between a prompt and its answer exactly as they were written.
        scored: false for prompts that are only averaged over, which need no mask token.
    """

    def __init__(
        self, network: Network, tokenizer: Callable[[], Tokenizer], bos: bool, verbatim: bool, scored: bool = True
    ) -> None:
        if bos and network.task != "causal":
            raise ValueError("`bos=True` is for decoder-only models: this one's tokenizer adds what it needs")
        self.network = network
        self.tokenizer = tokenizer
        self.bos = bos
        self.verbatim = verbatim
        self.scored = scored

    def __call__(self, rows: Sequence[Row], answers: bool, counterfactuals: bool) -> list[Sample]:
        """Tokenise the rows. Their answers and counterfactuals are read, and so can be at fault, only if asked for."""
        if any(isinstance(row.prompt, str) for row in rows):
            self.tokenizer()  # Load it here, so that a failure to load is not blamed on every row.
        samples, problems = [], []
        for row in rows:
            if not answers:
                row = replace(row, answers=(), wrong_answers=())
            try:
                samples.append(self._sample(row, counterfactuals))
            except ValueError as error:
                problems.append((row.number, str(error)))
        refuse_rows(problems)
        return samples

    def _sample(self, row: Row, counterfactuals: bool) -> Sample:
        task = self.network.task
        is_chat = row.said is not None
        prompt = self._input(row.prompt, row.pair, is_chat)
        counterfactual = None
        if counterfactuals and row.counterfactual is not None:
            counterfactual = self._input(row.counterfactual, row.counterfactual_pair or row.pair, is_chat)
            if len(counterfactual.tokens) != len(prompt.tokens):
                raise ValueError(
                    f"the counterfactual has {len(counterfactual.tokens)} tokens but the prompt has "
                    f"{len(prompt.tokens)}; their lengths must be equal"
                )
        right = _exclusive([self._answer(row, answer) for answer in row.answers])
        wrong = _exclusive([self._answer(row, answer) for answer in row.wrong_answers])

        # The network reads all of an answer but its last token. Only a causal model reads that after the prompt.
        length = max(map(len, right + wrong), default=1) - 1
        if task == "causal":
            length += len(prompt.tokens)
        self._check_length(length, "the prompt and answer have")

        if task == "causal":
            asked_at = len(prompt.tokens) - 1
        elif task == "masked" and self.scored:
            asked_at = self._mask_index(prompt)
        else:
            asked_at = 0
        whole = task == "seq2seq" or not row.prompt
        indented = None
        if isinstance(row.prompt, str) and self._indentation(row.prompt):
            indented = self._input(row.prompt, row.pair, is_chat, trims=False)
        return Sample(prompt, counterfactual, right, wrong, asked_at, row.template, whole, indented)

    def _check_length(self, length: int, subject: str, unit: str = "tokens", per_token: int = 1) -> None:
        if length > self.network.context * per_token:
            raise ValueError(f"{subject} {length} {unit}, beyond the context length of {self.network.context} tokens")

    def _indentation(self, prompt: str) -> str:
        """Return the indentation that `_trimmed` takes off a prompt."""
        return "" if self.verbatim or self.network.task != "causal" else indentation(prompt)

    def _trimmed(self, prompt: str, is_chat: bool) -> str:
        """Remove the spaces that end a causal model's prompt, since they belong to the answer's first token."""
        if self.verbatim or self.network.task != "causal":
            return prompt
        if is_chat:  # The template has settled any other space.
            return prompt.removesuffix(indentation(prompt))
        trimmed, _ = join(prompt, "")
        return trimmed

    def _input(self, text: Text, pair: str | None, is_chat: bool, trims: bool = True) -> Input:
        """Tokenise a prompt or a counterfactual, with the special tokens that the model expects."""
        network = self.network
        if pair is not None and (network.task in ("causal", "seq2seq") or not isinstance(text, str)):
            raise ValueError("a sentence pair needs an encoder such as BERT, and prompts that are text")
        if not text and network.task != "causal":
            raise ValueError("the prompt is empty; whole sentences can be compared only on a decoder-only model")
        if isinstance(text, str):
            self._check_length(len(text) + len(pair or ""), "the prompt has", "characters", _LONGEST_TOKEN)
            text = self._trimmed(text, is_chat) if trims else text

        if isinstance(text, str) and not is_chat:
            tokens, segments = self.tokenizer().encode(text, pair)
        else:
            # A chat template writes all the special tokens that its model expects, and token ids are taken as given.
            tokens = self.tokenizer().bare(text) if isinstance(text, str) else text
            segments = (0,) * len(tokens)
        if network.task == "causal":
            tokens = self._with_bos(tokens, from_text=isinstance(text, str) and not is_chat)
        # A tokenizer may number the second sentence even though its model has no embedding for that.
        segment_embedding = network.tower.embedding.segments
        if segment_embedding is None or segment_embedding.shape[0] == 1:
            segments = (0,) * len(tokens)
        self._check_length(len(tokens), "the prompt has")
        vocabulary_size = network.tower.embedding.tokens.shape[0]
        return Input(_within(tokens, vocabulary_size), segments)

    def _with_bos(self, tokens: Ids, from_text: bool) -> Ids:
        """Return the tokens with one beginning-of-sequence token if any is wanted, and never with two.

        `from_text` says that the tokenizer has already added its own special tokens.
        """
        bos_id = self.network.start_token
        if from_text:
            named = self.tokenizer().special("bos_token")
            if named is not None:
                bos_id = named
            added, _ = self.tokenizer().encode("")
            if added not in ((), (bos_id,)):
                raise ValueError(
                    f"the tokenizer adds {self.tokenizer().decode(added)!r} to prompts, which is not implemented"
                )
            # The user wrote the token, and the tokenizer added another.
            if added and tokens[:2] == (bos_id, bos_id):
                tokens = tokens[1:]
        # An empty prompt always needs one, since a sentence's first token must be predicted from something.
        wants_bos = self.bos or not tokens
        if wants_bos and tokens[:1] != (bos_id,):
            if bos_id is None:
                raise ValueError("the model has no beginning-of-sequence token to put first")
            tokens = (bos_id, *tokens)
        return tokens

    def _mask_index(self, prompt: Input) -> int:
        mask = self.tokenizer().special("mask_token", "[MASK]", "<mask>")
        if mask is None:
            raise ValueError("the tokenizer has no mask token")
        if prompt.tokens.count(mask) != 1:
            name = self.tokenizer().decode((mask,))
            raise ValueError(f"the prompt must hold {name} once, not {prompt.tokens.count(mask)} times")
        return prompt.tokens.index(mask)

    def _answer(self, row: Row, answer: Text) -> Ids:
        """Return the outputs that make up one answer: its token ids, or a classifier's one label."""
        network = self.network
        if isinstance(answer, str) and network.task == "classifier":
            return (_label(answer, network.labels),)
        if isinstance(answer, str):
            self._check_length(len(answer), "the answer has", "characters", _LONGEST_TOKEN)
            ids = self._answer_text(row, answer)
            unknown = self.tokenizer().unknown
            if unknown in ids and self.tokenizer().decode((unknown,)) not in answer:
                raise ValueError(f"the answer {answer!r} has text that is not in the model's vocabulary")
        else:
            ids = answer
        if not ids:
            raise ValueError(f"the answer {answer!r} has no tokens")
        if network.task in ("masked", "classifier") and len(ids) != 1:
            raise ValueError(f"the answer {answer!r} has {len(ids)} tokens, but this model predicts a single token")
        # A seq2seq model's answer is its whole output, so the probability of stopping there is part of it.
        if network.end_token is not None and ids[-1] != network.end_token:
            ids = (*ids, network.end_token)
        return _within(ids, network.readout.weight.shape[0])

    def _answer_text(self, row: Row, answer: str) -> Ids:
        """Tokenise an answer that is text, with the space that belongs before it."""
        tokenizer, task, prompt = self.tokenizer(), self.network.task, row.prompt
        if task == "causal" and isinstance(prompt, str):
            # In a chat, the template has settled all but the indentation.
            if row.said is not None:
                prompt, answer = self._trimmed(prompt, is_chat=True), self._indentation(prompt) + answer
            elif not self.verbatim:
                prompt, answer = join(prompt, answer)
            return tokenizer.continuation(prompt, answer)
        if self.verbatim or task == "causal":
            return tokenizer.bare(answer)

        answer = answer.strip()
        # RoBERTa's mask token swallows the space before it, which then belongs to the answer.
        if task == "masked" and isinstance(prompt, str) and re.search(r"\s(<mask>|\[MASK\])", prompt):
            answer = " " + answer
        return tokenizer.bare(answer)


def _exclusive(alternatives: Sequence[Ids]) -> tuple[Ids, ...]:
    """Drop each alternative that repeats or extends another, so that their probabilities can be summed.

    The probability of "New" already includes that of "New York".
    """
    distinct = dict.fromkeys(alternatives)

    def extends_another(ids: Ids) -> bool:
        return any(ids[:length] in distinct for length in range(1, len(ids)))

    return tuple(ids for ids in distinct if not extends_another(ids))


def _within(ids: Ids, size: int) -> Ids:
    """Return the ids if all are from 0 to `size - 1`. JAX would not refuse an index that is out of range."""
    for extreme in (max(ids), min(ids)):
        if not 0 <= extreme < size:
            raise ValueError(f"token id {extreme} is not among the model's {size}")
    return ids


def _label(answer: str, labels: tuple[str, ...]) -> int:
    """Find a classifier's label by its name, ignoring case if that is unambiguous, or else by its number."""
    text = answer.strip()
    named = [index for index, label in enumerate(labels) if label == text]
    if not named:
        named = [index for index, label in enumerate(labels) if label.casefold() == text.casefold()]
    if len(named) == 1:
        return named[0]
    confusing = [label for index, label in enumerate(labels) if _is_confusing(label, index, len(labels))]
    if (number := class_index(text, len(labels), confusing)) is not None:
        return number
    raise ValueError(f"{answer!r} is not one of the model's labels: {', '.join(labels[:20])}")


def _is_confusing(label: str, index: int, n_labels: int) -> bool:
    """Say whether a label's name rules out indices as answers: it is plain digits, or reads as another's index.

    So `0` and `1` may stand for labels named `0.0` and `1.0`, but not for those named `1.0` and `2.0`.
    """
    if label.isdigit():
        return True
    is_whole_number = re.fullmatch(r"\+?[0-9]+(\.0+)?", label.strip()) is not None
    return is_whole_number and float(label) != index and float(label) < n_labels
