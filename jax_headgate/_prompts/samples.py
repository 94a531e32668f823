"""Rows of text to tokens, as each task poses its question."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from .._checkpoints.tokenizer import Ids, Tokenizer
from .._networks.network import Network
from .rows import Row, Text, refuse_rows
from .spacing import join

# No tokenizer packs this many characters into a token of real text, so longer text need not be tokenised.
_LONGEST_TOKEN = 64


@dataclass(frozen=True)
class Input:
    tokens: Ids
    segments: Ids


@dataclass(frozen=True)
class Sample:
    """A row in tokens."""

    prompt: Input
    counterfactual: Input | None
    answers: tuple[Ids, ...]
    wrong_answers: tuple[Ids, ...]
    asked_at: int
    """The token whose output predicts an answer's first token. For a seq2seq model, the decoder's."""
    template: str | None
    whole: bool
    """The answers are whole sequences: the decoder's, or sentences with no prompt."""


class RowTokenizer:
    """Tokenises rows for one network."""

    def __init__(
        self, network: Network, tokenizer: Callable[[], Tokenizer], bos: bool, verbatim: bool, scored: bool = True
    ) -> None:
        """Prompts that are not `scored`, but only averaged over, need no mask token."""
        if bos and network.task != "causal":
            raise ValueError("`bos=True` is for decoder-only models: this one's tokenizer adds what it needs")
        self.network, self.tokenizer, self.bos, self.verbatim = network, tokenizer, bos, verbatim
        self.scored = scored

    def __call__(self, rows: Sequence[Row], answers: bool, counterfactuals: bool) -> list[Sample]:
        """Answers and counterfactuals are tokenised, and so can be at fault, only if they are asked for."""
        if any(isinstance(row.prompt, str) for row in rows):
            self.tokenizer()  # Its faults are not a row's.
        samples, problems = [], []
        for row in rows:
            row = row if answers else replace(row, answers=(), wrong_answers=())
            try:
                samples.append(self._sample(row, counterfactuals))
            except ValueError as error:
                problems.append((row.number, str(error)))
        refuse_rows(problems)
        return samples

    def _sample(self, row: Row, counterfactuals: bool) -> Sample:
        task, is_chat = self.network.task, row.said is not None
        prompt, other = self._input(row.prompt, row.pair, is_chat), None
        if counterfactuals and row.counterfactual is not None:
            other = self._input(row.counterfactual, row.counterfactual_pair or row.pair, is_chat)
            if len(other.tokens) != len(prompt.tokens):
                raise ValueError(
                    f"the counterfactual has {len(other.tokens)} tokens but the prompt has {len(prompt.tokens)}; "
                    "their lengths must be equal"
                )
        right, wrong = (
            _exclusive([self._answer(row, answer) for answer in side]) for side in (row.answers, row.wrong_answers)
        )
        fed = max(map(len, right + wrong), default=1) - 1
        self._check_length(len(prompt.tokens) + fed if task == "causal" else fed, "the prompt and answer have")
        asked_at = len(prompt.tokens) - 1 if task == "causal" else 0
        if task == "masked" and self.scored:
            asked_at = self._mask(prompt)
        return Sample(prompt, other, right, wrong, asked_at, row.template, task == "seq2seq" or not row.prompt)

    def _check_length(self, length: int, subject: str, unit: str = "tokens", per_token: int = 1) -> None:
        if length > self.network.context * per_token:
            raise ValueError(f"{subject} {length} {unit}, beyond the context length of {self.network.context} tokens")

    def _trimmed(self, prompt: str) -> str:
        return prompt if self.verbatim or self.network.task != "causal" else join(prompt, "")[0]

    def _input(self, text: Text, pair: str | None, is_chat: bool) -> Input:
        network = self.network
        if pair is not None and (network.task in ("causal", "seq2seq") or not isinstance(text, str)):
            raise ValueError("a sentence pair needs an encoder such as BERT, and prompts that are text")
        if not text and network.task != "causal":
            raise ValueError("the prompt is empty; whole sentences can be compared only on a decoder-only model")
        if isinstance(text, str):
            self._check_length(len(text) + len(pair or ""), "the prompt has", "characters", _LONGEST_TOKEN)
        if isinstance(text, str) and not is_chat:
            tokens, segments = self.tokenizer().encode(self._trimmed(text), pair)
        else:
            # A chat template writes all the special tokens that its model expects.
            tokens = self.tokenizer().bare(text) if isinstance(text, str) else text
            segments = (0,) * len(tokens)
        if network.task == "causal":
            tokens = self._opened(tokens, isinstance(text, str) and not is_chat)
        table = network.tower.embedding.segments
        if table is None or table.shape[0] == 1:
            segments = (0,) * len(tokens)
        self._check_length(len(tokens), "the prompt has")
        return Input(_within(tokens, network.tower.embedding.tokens.shape[0]), segments)

    def _opened(self, tokens: Ids, from_text: bool) -> Ids:
        """With one beginning-of-sequence token if any is wanted, never two."""
        start = self.network.start_token
        if from_text:
            named = self.tokenizer().special("bos_token")
            start = start if named is None else named
            added = self.tokenizer().encode("")[0]
            if added not in ((), (start,)):
                raise ValueError(
                    f"the tokenizer adds {self.tokenizer().decode(added)!r} to prompts, which is not implemented"
                )
            if added and tokens[:2] == (start, start):
                tokens = tokens[1:]
        if (self.bos or not tokens) and tokens[:1] != (start,):
            if start is None:
                raise ValueError("the model has no beginning-of-sequence token to put first")
            tokens = (start, *tokens)
        return tokens

    def _mask(self, prompt: Input) -> int:
        mask = self.tokenizer().special("mask_token", "[MASK]", "<mask>")
        if mask is None:
            raise ValueError("the tokenizer has no mask token")
        if prompt.tokens.count(mask) != 1:
            name = self.tokenizer().decode((mask,))
            raise ValueError(f"the prompt must hold {name} once, not {prompt.tokens.count(mask)} times")
        return prompt.tokens.index(mask)

    def _answer(self, row: Row, answer: Text) -> Ids:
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
        if network.end_token is not None and ids[-1] != network.end_token:
            ids = (*ids, network.end_token)
        return _within(ids, network.readout.weight.shape[0])

    def _answer_text(self, row: Row, answer: str) -> Ids:
        tokenizer, prompt, as_written = self.tokenizer(), row.prompt, self.verbatim or row.said is not None
        if self.network.task == "causal" and isinstance(prompt, str):
            return tokenizer.continuation(*((prompt, answer) if as_written else join(prompt, answer)))
        if self.verbatim or self.network.task == "causal":
            return tokenizer.bare(answer)
        # RoBERTa's mask token swallows the space before it, which then belongs to the answer.
        spaced = self.network.task == "masked" and isinstance(prompt, str) and re.search(r"\s(<mask>|\[MASK\])", prompt)
        return tokenizer.bare(" " * bool(spaced) + answer.strip())


def _exclusive(alternatives: Sequence[Ids]) -> tuple[Ids, ...]:
    """Alternatives whose probabilities can be summed. That of "New" already includes that of "New York"."""
    distinct = dict.fromkeys(alternatives)
    return tuple(ids for ids in distinct if not any(ids[:length] in distinct for length in range(1, len(ids))))


def _within(ids: Ids, size: int) -> Ids:
    if not 0 <= min(ids) <= max(ids) < size:
        raise ValueError(f"token id {max(ids) if max(ids) >= size else min(ids)} is not among the model's {size}")
    return ids


def _label(answer: str, labels: tuple[str, ...]) -> int:
    """A label by its name, in any case if that is unambiguous, or by its number."""
    text = answer.strip()
    named = [i for i, label in enumerate(labels) if label == text] or [
        i for i, label in enumerate(labels) if label.casefold() == text.casefold()
    ]
    if len(named) == 1:
        return named[0]
    # Where labels are named by numbers, a number that is not one of them is a mistake, not an index.
    if re.fullmatch(r"[0-9]+(\.0)?", text) and float(text) < len(labels) and not any(map(str.isdigit, labels)):
        return int(float(text))
    raise ValueError(f"{answer!r} is not one of the model's labels: {', '.join(labels[:20])}")
