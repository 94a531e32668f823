"""One batch of samples as the index arrays that the steps read."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._chains.stages import ChainRequest
from .._metrics.logits import AnswerTokens
from .._networks.attention.tiling import Tiling
from .._prompts.samples import Sample
from .._prompts.study import Study
from .._support.pytrees import node
from .blocks import Blocks, best_block_size, make_blocks
from .forest import Forest, Span
from .sequences import Sequences, make_sequences


class TokenIds(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray


@node
class Stream:
    """The nodes that go through a tower together. Each array is `(node,)`, and zero on padding."""

    prompt: TokenIds
    counterfactual: TokenIds
    depth: np.ndarray
    example: np.ndarray
    place: np.ndarray
    """The node's index on the position axis, plus 1, so that padding has no position."""
    mean_group: np.ndarray
    """The node's index in a table of means."""
    mean_weight: np.ndarray
    """How many times the node counts in a mean."""
    sees_a_change: np.ndarray
    """Whether the token attends to any, itself included, that is different in the counterfactual."""
    blocks: Blocks
    cross_blocks: Blocks | None
    sequences: Sequences | None = None
    """Only a network with delta nets needs these."""


@node
class Pack:
    """All the index arrays of one batch of samples."""

    live: Stream
    """The nodes that a gate can change."""
    frozen: Stream
    """A decoder's first tokens, which no gate can change."""
    encoder: Stream | None
    asked: np.ndarray
    """The rows of `live` whose logits are needed."""
    asked_is_real: np.ndarray
    """This is false on the padding of `asked`."""
    asked_blocks: Blocks
    """The blocks of attention for a last layer that computes only the asked nodes."""
    answers: AnswerTokens


class _Content(NamedTuple):
    """What two sequences must agree on to share a node."""

    token: int
    segment: int
    counterfactual_token: int
    counterfactual_segment: int


class _AnswerNodes(NamedTuple):
    """The nodes that predict the tokens of one answer, and those tokens."""

    nodes: np.ndarray
    outputs: Sequence[int]


class Packer:
    """A packer adds samples to forests, and then turns those into a `Pack`."""

    def __init__(self, study: Study, request: ChainRequest, examples: Iterable[int] = ()) -> None:
        self._study, self._request = study, request
        self._forest = Forest(causal=study.task in ("causal", "seq2seq"))
        self._encoder = Forest(causal=False) if study.task == "seq2seq" else None
        self._examples: list[int] = []
        self._counted: dict[Forest, list[np.ndarray]] = {}
        """For each sample, the nodes that count towards means."""
        self._readings: list[list[list[_AnswerNodes]]] = []
        """The answers, indexed by example, by right or wrong, and by alternative."""
        self._firsts: list[int] = []
        """For each example, the node that predicts an answer's first token."""
        self._asked: dict[int, np.ndarray] = {}
        """Each node whose logits are needed, with a path through it."""
        for example in examples:
            self.add(example)

    def __len__(self) -> int:
        return len(self._forest) + len(self._encoder or ())

    def add(self, example: int) -> None:
        """Add a sample's prompt and answers to the forests, and note the nodes whose logits its metric reads."""
        study, sample = self._study, self._study.samples[example]
        content, tag, context = self._content(sample), self._tag(example), None
        if self._encoder is not None:
            context = self._encoder.add(content, tag, example)
            self._counted.setdefault(self._encoder, []).append(context)
            # Decoders may share nodes exactly where they read the same input.
            content, tag = _same_in_both([study.start_token or 0]), int(context[0])
        first_asked = 0 if study.scores_prompt(sample) else sample.asked_at
        n_frozen = min(self._n_unchanging(sample), first_asked)

        def path(answer: Sequence[int] = ()) -> np.ndarray:
            # An answer's last token is only predicted, never read.
            return self._forest.add(content + _same_in_both(answer[:-1]), tag, example, n_frozen, context)

        sides = [side for side in (sample.answers, sample.wrong_answers) if side]
        paths = [[path(answer) for answer in side] for side in sides]
        stem = path()
        readings = [
            [self._ask(nodes, first_asked, answer) for nodes, answer in zip(side_paths, side)]
            for side_paths, side in zip(paths, sides)
        ]
        if not readings:
            # With no answer, the prompt's own tokens are scored, or else the metric reads whole logits.
            predicted = sample.prompt.tokens[1:] if study.scores_prompt(sample) else (0,)
            readings = [[self._ask(stem, first_asked, predicted)]]

        # A template has a mean at every position that is gated. A plain mean is over the text itself, which
        # includes the right answer only where that is the whole sequence.
        counted = []
        if study.ablation.by_template:
            counted = paths
        elif sample.whole:
            counted = paths[:1]
        nodes = np.unique(np.concatenate([stem, *(nodes for side in counted for nodes in side)]))
        self._counted.setdefault(self._forest, []).append(nodes)
        self._readings.append(readings)
        self._firsts.append(stem[first_asked])
        self._examples.append(example)

    def _content(self, sample: Sample) -> list[_Content]:
        prompt = other = sample.prompt
        if self._study.ablation.runs_counterfactual and sample.counterfactual:
            other = sample.counterfactual
        return list(map(_Content, prompt.tokens, prompt.segments, other.tokens, other.segments))

    def _tag(self, example: int) -> Hashable:
        """Return a sample's tag. Two samples may share a node only if its gates and reference are the same in both."""
        gates: Hashable = None
        if self._request.by_example:
            gates = example
        elif self._request.by_position:
            # Positions count from the end, so a token has the same one only in prompts of equal length.
            gates = len(self._study.samples[example].prompt.tokens)
        return gates, int(self._study.template_numbers[example])

    def _n_unchanging(self, sample: Sample) -> int:
        """How many of a causal model's first tokens no gate can change."""
        if self._study.task != "causal":
            return 0
        tokens = sample.prompt.tokens
        count = max(0, self._request.first_position - (self._study.longest - len(tokens)))
        if self._study.ablation.changes_only_differences and sample.counterfactual:
            same = np.equal(tokens, sample.counterfactual.tokens)
            count = max(count, len(tokens) if same.all() else int(same.argmin()))
        return count

    def _ask(self, path: np.ndarray, start: int, outputs: Sequence[int]) -> _AnswerNodes:
        nodes = path[start : start + len(outputs)]
        for asked in nodes.tolist():
            self._asked.setdefault(asked, path)
        return _AnswerNodes(nodes, outputs)

    def pack(self, block_sizes: dict[str, int], tiling: Tiling | None, with_sequences: bool = False) -> Pack:
        """Turn the forests into index arrays.

        Args:
            block_sizes: the number of queries in a block of attention, for each stream. Any that is missing is chosen
                and added, so that batches of one shape can share this dict.
            tiling: if it is given, attention is computed in tiles, and not in blocks.
            with_sequences: whether the network has delta nets, which need whole sequences.
        """

        def shape_of(name: str, forest: Forest, spans: list[Span]) -> int | Tiling:
            if tiling is not None:
                return tiling
            if spans and name not in block_sizes:
                block_sizes[name] = best_block_size(forest, spans)
            return block_sizes.get(name, 1)

        def stream(name: str, forest: Forest, frozen: bool) -> Stream:
            spans = [span for span in forest.spans if forest.frozen[span.nodes[0]] == frozen]
            made = self._stream(forest, frozen, spans, shape_of(name, forest, spans))
            return replace(made, sequences=make_sequences(forest, frozen)) if with_sequences else made

        forest, asked = self._forest, np.array(sorted(self._asked))
        asked_row = np.zeros(len(forest), np.int32)
        asked_row[asked] = np.arange(len(asked))
        asked_spans = self._asked_spans()
        return Pack(
            live=stream("live", forest, frozen=False),
            frozen=stream("frozen", forest, frozen=True),
            encoder=None if self._encoder is None else stream("encoder", self._encoder, frozen=False),
            asked=forest.table.row[asked],
            asked_is_real=np.ones(len(asked), bool),
            asked_blocks=make_blocks(forest, asked_spans, shape_of("asked", forest, asked_spans), asked_row),
            answers=self._answer_tokens(asked_row),
        )

    def _asked_spans(self) -> list[Span]:
        """List the asked nodes in order, and join those that follow each other on one path."""
        spans: list[Span] = []
        for asked, path in sorted(self._asked.items()):
            start = depth = self._forest.depth[asked]
            if spans and spans[-1].path is path and spans[-1].stop == depth:
                start = spans.pop().start
            spans.append(Span(path, start, depth + 1))
        return spans

    def _stream(self, forest: Forest, frozen: bool, spans: list[Span], shape: int | Tiling) -> Stream:
        """Make a stream of the frozen nodes of a forest, or of the others. `spans` must cover the same nodes."""
        study, table = self._study, forest.table
        mine = table.frozen == frozen
        is_decoder = self._encoder is not None and forest is self._forest
        depth = table.depth[mine]
        # Samples that share a node agree on all that follows, as `_tag` ensures, so the first speaks for them.
        example = np.array(forest.example, np.int32)[mine]

        # Prompts end together on the position axis. A decoder's tokens come after them.
        first_position = study.longest if is_decoder else study.longest - study.prompt_lengths[example]
        # A template's rows in a table of means are its positions, counted from the start of the sequence.
        mean_group = np.zeros_like(depth)
        if study.ablation.by_template:
            mean_group = study.template_numbers[example] * len(study.positions) + depth
        elif study.references_by_token:
            mean_group = example * len(study.positions) + first_position + depth
        # A token that several prompts share counts once for each of them in a mean.
        uses = np.bincount(np.concatenate(self._counted[forest]), minlength=len(forest))

        content = np.array(forest.content, np.int32)[mine].T
        return Stream(
            prompt=TokenIds(*content[:2]),
            counterfactual=TokenIds(*content[2:]),
            depth=depth,
            example=example,
            place=first_position + depth + 1,
            mean_group=mean_group,
            mean_weight=uses[mine].astype(np.float32),
            sees_a_change=self._sees_a_change(forest)[mine],
            blocks=make_blocks(forest, spans, shape, table.row),
            cross_blocks=make_blocks(forest, spans, shape, table.row, self._encoder) if is_decoder else None,
        )

    def _sees_a_change(self, forest: Forest) -> np.ndarray:
        seen = np.zeros(len(forest), bool)
        own, context = _differs(forest), _differs(self._encoder or forest)
        for span in forest.spans:
            if span.context is not None:
                seen[span.path] = context[span.context].any()
            elif forest.causal:
                seen[span.path] = np.logical_or.accumulate(own[span.path])
            else:
                seen[span.path] = own[span.path].any()
        return seen

    def _answer_tokens(self, asked_row: np.ndarray) -> AnswerTokens:
        sides = [side for readings in self._readings for side in readings]
        longest = max(len(reading.outputs) for side in sides for reading in side)
        shape = len(self._readings), max(map(len, self._readings)), max(map(len, sides)), longest
        rows, outputs, real = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, bool)
        for example, readings in enumerate(self._readings):
            for side, alternatives in enumerate(readings):
                for alternative, reading in enumerate(alternatives):
                    at = np.s_[example, side, alternative, : len(reading.outputs)]
                    rows[at], outputs[at], real[at] = asked_row[reading.nodes], reading.outputs, True
        return AnswerTokens(
            rows, outputs, real, first=asked_row[self._firsts], example=self._study.row_indices[self._examples]
        )


def _differs(forest: Forest) -> np.ndarray:
    """Mark the nodes that have another token or segment in the counterfactual."""
    content = np.array(forest.content, np.int32)
    return (content[:, :2] != content[:, 2:]).any(axis=1)


def _same_in_both(tokens: Sequence[int]) -> list[_Content]:
    return [_Content(token, 0, token, 0) for token in tokens]
