"""A network and a metric as a JAX function with one number for each example, which the function supplier traces."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._chains.precision import Matrix, Precision
from .._metrics import Metric
from .._metrics.logits import AnswerTokens, Logits
from .._networks.network import Network
from .._parts import HEADS_ONLY, NOTHING, Selection, gateable_parts
from .._parts.attention import HEAD
from .._support.pytrees import Array, PyTree
from .._transform import ungated
from .medium import Medium
from .study import MediaStudy


class Scored(NamedTuple):
    """What the metric reads of each example."""

    outputs: Array
    """The ids of the answers' labels or tokens, as `(example, right or wrong, alternative, output)`."""
    real: Array
    """This has the same shape, and is false on padding."""
    row_index: Array
    """For each example, the index that a user's metric is given."""

    @classmethod
    def of(cls, study: MediaStudy) -> "Scored":
        n_sides = 2 if study.answers.has_wrong else 1
        sides = [(each.answers, each.wrong_answers)[:n_sides] for each in study.examples]
        n_alternatives = max(1, *(len(side) for each in sides for side in each))
        length = max((len(answer) for each in sides for side in each for answer in side), default=1)
        outputs = np.full((len(sides), n_sides, n_alternatives, length), -1, np.int32)
        for example, side in np.ndindex(outputs.shape[:2]):
            for alternative, answer in enumerate(sides[example][side]):
                outputs[example, side, alternative, : len(answer)] = answer
        return cls(np.maximum(outputs, 0), outputs >= 0, study.row_indices)


class MediaArguments(NamedTuple):
    """The arguments of a `MediaFunction`. All but the first have an axis of examples."""

    network: Network
    inputs: Array
    contexts: PyTree
    scored: Scored
    unchanged: Array | None
    """The inputs on which the baseline runs, for a metric that compares with it. A counterfactual has the same."""

    @classmethod
    def of(cls, network: Network, study: MediaStudy) -> "MediaArguments":
        unchanged = None
        if study.metric is not None and study.metric.needs_baseline:
            unchanged = study.counterfactuals if study.question.restore else study.inputs
        return cls(network, study.inputs, study.medium.stack_contexts(study.examples), Scored.of(study), unchanged)

    @property
    def with_examples(self) -> list[int]:
        """The indices of the arguments that have an axis of examples."""
        return [index for index, argument in enumerate(self) if index > 0 and jax.tree.leaves(argument)]


@dataclass(frozen=True)
class MediaFunction:
    """Runs a network on `MediaArguments`, with the `marked` parts marked, and returns each example's metric."""

    medium: Medium
    metric: Metric | None
    softmax_cancels: bool
    marked: Selection = HEADS_ONLY

    # The transform reads this, and skips the trial runs that would check it, which cost as much as a dozen passes.
    _keeps_examples_apart = True

    def __call__(
        self, network: Network, inputs: jax.Array, contexts: PyTree, scored: Scored, unchanged: jax.Array | None
    ) -> jax.Array:
        if self.marked == NOTHING:
            network = _with_plain_products(network)
        baseline = None
        if unchanged is not None:
            # This comes before every gate, so that no rerun repeats it.
            baseline = jax.lax.collapse(ungated(self.medium.last_stream)(network, unchanged, contexts, NOTHING), 0, 2)
        stream = self.medium.last_stream(network, inputs, contexts, self.marked)
        if self.metric is None:
            return stream.sum((1, 2))  # Nothing measures this, but every layer must lead to a result.

        # `Logits` takes one row for each example and asked position. Output `i` of an answer is read at position `i`.
        n_examples, n_asked, _ = stream.shape
        first = n_asked * jnp.arange(n_examples)
        rows = first[:, None, None, None] + jnp.arange(scored.outputs.shape[-1])[None, None, None]
        rows = jnp.broadcast_to(rows, scored.outputs.shape)
        answers = AnswerTokens(rows, scored.outputs, scored.real, first, scored.row_index)
        return self.metric(
            Logits(network.readout, jax.lax.collapse(stream, 0, 2), answers, self.softmax_cancels, baseline)
        )

    def _marking(self, selection: Selection | None) -> tuple["MediaFunction", Selection | None]:
        """Return this function with marks on the parts that are asked for, and those parts. The transform calls it."""
        if selection is None:
            return self, None
        if selection.edges:
            # Edges lead into the products that make queries, keys and values, which only the search finds.
            _check_edges(self.medium.model.outline)
            return (self if self.marked == NOTHING else replace(self, marked=NOTHING)), selection
        # The heads are always marked, so that no attention has to be searched for.
        wanted = {HEAD, *selection.with_hosts().parts}
        marked = Selection(tuple(part for part in gateable_parts().values() if part in wanted))
        return (self if marked == self.marked else replace(self, marked=marked)), selection


def _check_edges(outline: Network) -> None:
    """Refuse a network that has no edges, or whose heads the search would give other numbers."""
    outline.edge_layout()
    heads = [tensor.heads for tensor in jax.tree.leaves(outline) if tensor.heads]
    if any(len(axis.numbers) < axis.full for axis in heads):
        raise ValueError("the edges of a model that has lost heads are not implemented: prune it with `full_size=True`")


def _with_plain_products(network: Network) -> Network:
    """Return the same network with each product as one operation, and not a sum of terms, so that it can be found."""

    def plain(leaf: object) -> object:
        return Matrix(leaf.array, Precision.FULL) if isinstance(leaf, Matrix) else leaf

    return jax.tree.map(plain, network, is_leaf=lambda each: isinstance(each, Matrix))
