"""One batch of samples as the index arrays that the stages read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._pytrees import node
from .._stages import Scope
from .forest import Forest, Span, View, block_size, view
from .metrics import Questions
from .samples import Sample
from .study import Study
from .tiling import Tiling


@node
class Stream:
    """Nodes that go through a tower together. Arrays are `(node,)`, and zero on padding."""

    tokens: Any
    segments: Any
    other_tokens: Any
    """The counterfactual's."""
    other_segments: Any
    depth: Any
    example: Any
    place: Any
    """One more than the index on the position axis."""
    group: Any
    """The row in a table of means."""
    count: Any
    """The weight in that mean."""
    sees_a_change: Any
    """Whether the token attends to any, itself included, that is different in the counterfactual."""
    view: View
    cross_view: View | None


@node
class Pack:
    live: Stream
    frozen: Stream
    encoder: Stream | None
    asked: Any
    """The live nodes whose logits are needed."""
    asked_is_real: Any
    """False on the padding of `asked`."""
    asked_view: View
    questions: Questions


class Packer:
    """Adds samples to forests, and turns those into a `Pack`."""

    def __init__(self, study: Study, scope: Scope) -> None:
        self.study, self.scope = study, scope
        self.forest = Forest(causal=study.task in ("causal", "seq2seq"))
        self.encoder = Forest(causal=False) if study.task == "seq2seq" else None
        self.examples: list[int] = []
        self._counted: dict[Forest, list[np.ndarray]] = {}
        self._terms: list[list[list[tuple[np.ndarray, Sequence[int]]]]] = []
        self._firsts: list[int] = []
        self._asked: dict[int, tuple[np.ndarray, int]] = {}

    def __len__(self) -> int:
        return len(self.forest) + len(self.encoder or ())

    def add(self, example: int) -> None:
        study, scope, sample = self.study, self.scope, self.study.samples[example]
        prompt = sample.prompt
        other = (sample.counterfactual if study.ablation == "patch" else None) or prompt
        content = list(zip(prompt.tokens, prompt.segments, other.tokens, other.segments))
        # Two samples may share a node only if it has the same gates and the same reference in both.
        tag: Any = (
            example if scope.by_example else len(content) * scope.by_position,
            study.templates.get(sample.template),
        )
        context = None
        if self.encoder is not None:
            context = self.encoder.add(content, tag, example)
            self._counted.setdefault(self.encoder, []).append(context)
            tag, content = int(context[0]), _plain(study.stem(sample))
        first_asked = 0 if study.scores_prompt(sample) else sample.asked_at
        frozen = min(self._unchanging(sample), first_asked)

        def path(answer: Sequence[int] = ()) -> np.ndarray:
            return self.forest.add(content + _plain(answer[:-1]), tag, example, frozen, context)

        def ask(nodes: np.ndarray, outputs: Sequence[int], start: int) -> tuple[np.ndarray, Sequence[int]]:
            for depth in range(start, start + len(outputs)):
                self._asked.setdefault(int(nodes[depth]), (nodes, depth))
            return nodes[start : start + len(outputs)], outputs

        sides = [[(path(answer), answer) for answer in side] for side in (sample.answers, sample.wrong_answers) if side]
        stem = path()
        terms = [[ask(nodes, answer, first_asked) for nodes, answer in side] for side in sides]
        self._terms.append(
            terms or [[ask(stem, prompt.tokens[1:] if study.scores_prompt(sample) else (0,), first_asked)]]
        )
        self._firsts.append(stem[first_asked])
        counted = sides if study.ablation == "template" else sides[:1] if sample.whole else []
        nodes = np.unique(np.concatenate([stem, *(nodes for side in counted for nodes, _ in side)]))
        self._counted.setdefault(self.forest, []).append(nodes)
        self.examples.append(example)

    def _unchanging(self, sample: Sample) -> int:
        """How many of a causal model's first tokens no gate can change."""
        if self.study.task != "causal":
            return 0
        tokens = sample.prompt.tokens
        count = max(0, self.scope.first_position - (self.study.longest - len(tokens)))
        if self.study.ablation == "patch" and sample.counterfactual:
            same = np.equal(tokens, sample.counterfactual.tokens)
            count = max(count, len(tokens) if same.all() else int(same.argmin()))
        return count

    def pack(self, sizes: dict[str, int], tiling: Tiling | None) -> Pack:
        """`sizes` holds the attention block sizes, chosen on first use, that batches of one shape share.

        With `tiling`, attention is computed in tiles instead.
        """
        forest = self.forest
        asked = np.array(sorted(self._asked))
        asked_row = np.zeros(len(forest), np.int32)
        asked_row[asked] = np.arange(len(asked))
        spans: list[Span] = []
        for path, depth in map(self._asked.__getitem__, asked.tolist()):
            follows = spans and spans[-1].path is path and spans[-1].stop == depth
            spans.append(Span(path, spans.pop().start if follows else depth, depth + 1))

        def shape_of(name: str, forest: Forest, spans: list[Span]) -> int | Tiling:
            if tiling is not None:
                return tiling
            if spans and name not in sizes:
                sizes[name] = block_size(forest, spans)
            return sizes.get(name, 1)

        def stream(name: str, forest: Forest, frozen: bool) -> Stream:
            own = [span for span in forest.spans if forest.frozen[span.path[span.start]] == frozen]
            return self._stream(forest, frozen, own, shape_of(name, forest, own))

        return Pack(
            stream("live", forest, frozen=False),
            stream("frozen", forest, frozen=True),
            None if self.encoder is None else stream("encoder", self.encoder, frozen=False),
            forest.table.row[asked],
            np.ones(len(asked), bool),
            view(forest, spans, shape_of("asked", forest, spans), asked_row),
            self._questions(asked_row),
        )

    def _stream(self, forest: Forest, frozen: bool, spans: list[Span], shape: int | Tiling) -> Stream:
        study, table = self.study, forest.table
        mine = table.frozen == frozen
        example, depth = np.array(forest.example, np.int32)[mine], table.depth[mine]
        owners, owner = np.unique(example, return_inverse=True)
        samples = [study.samples[index] for index in owners]
        decoder = self.encoder is not None and forest is self.forest
        start = np.array([study.longest - len(s.prompt.tokens) * (not decoder) for s in samples], np.int32)[owner]
        group = np.array([study.templates.get(s.template, 0) for s in samples], np.int32)[owner]
        tokens, segments, other_tokens, other_segments = np.array(forest.content, np.int32)[mine].T
        return Stream(
            tokens,
            segments,
            other_tokens,
            other_segments,
            depth,
            example,
            start + depth + 1,
            group + depth if study.templates else group,
            np.bincount(np.concatenate(self._counted[forest]), minlength=len(forest))[mine].astype(np.float32),
            self._sees_a_change(forest)[mine],
            view(forest, spans, shape, table.row),
            view(forest, spans, shape, table.row, self.encoder) if decoder else None,
        )

    def _sees_a_change(self, forest: Forest) -> np.ndarray:
        seen = np.zeros(len(forest), bool)
        own, context = _differs(forest), _differs(self.encoder or forest)
        for span in forest.spans:
            if span.context is not None:
                seen[span.path] = context[span.context].any()
            elif forest.causal:
                seen[span.path] = np.logical_or.accumulate(own[span.path])
            else:
                seen[span.path] = own[span.path].any()
        return seen

    def _questions(self, asked_row: np.ndarray) -> Questions:
        sides = [side for terms in self._terms for side in terms]
        longest = max(len(outputs) for side in sides for _, outputs in side)
        shape = len(self._terms), max(map(len, self._terms)), max(map(len, sides)), longest
        rows, tokens, real = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, bool)
        for example, terms in enumerate(self._terms):
            for side, alternatives in enumerate(terms):
                for alternative, (nodes, outputs) in enumerate(alternatives):
                    at = np.s_[example, side, alternative, : len(outputs)]
                    rows[at], tokens[at], real[at] = asked_row[nodes], outputs, True
        return Questions(rows, tokens, real, asked_row[self._firsts], np.array(self.examples, np.int32))


def _differs(forest: Forest) -> np.ndarray:
    """Which nodes have another token or segment in the counterfactual."""
    content = np.array(forest.content, np.int32)
    return (content[:, :2] != content[:, 2:]).any(axis=1)


def _plain(tokens: Sequence[int]) -> list[tuple[int, int, int, int]]:
    """Tokens that are the same in the counterfactual."""
    return [(token, 0, token, 0) for token in tokens]


def for_means(study: Study) -> Study:
    """The study whose baseline gives the head outputs to average."""
    if study.ablation == "mean":
        return study
    swapped = tuple(replace(sample, prompt=sample.counterfactual or sample.prompt) for sample in study.samples)
    return replace(study, samples=swapped, packs={})
