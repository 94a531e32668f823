"""Read what a metric needs from the last residual stream, without ever holding all the logits of a long text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from .._networks.attention.tiles import into_tiles
from .._networks.layers import Readout
from .._support.pytrees import Array, node

# A long text's logits would be far larger than all else, so about this many exist at a time.
_LOGITS_AT_ONCE = 2**25

_TokenScores = tuple[jax.Array, jax.Array]


def rows_at_once(n_outputs: int) -> int:
    """The number of tokens whose logits are computed together. It is a power of two."""
    return 2 ** (max(1, _LOGITS_AT_ONCE // n_outputs).bit_length() - 1)


@node
class AnswerTokens:
    """Which logits a batch's metric reads. The first three are `(example, right or wrong, alternative, token)`."""

    rows: Array
    """For each token of each answer, the row of the stream that predicts it."""
    outputs: Array
    """The id of that token."""
    real: Array
    """This is false on padding."""
    first: Array
    """For each example, the row that predicts the first token of an answer."""
    example: Array
    """For each example, the index that a user's metric is given."""

    @property
    def has_wrong_answers(self) -> bool:
        return self.real.shape[1] == 2


@dataclass(frozen=True)
class Logits:
    """The logits of one batch, of which only those that are asked for get computed."""

    readout: Readout
    stream: jax.Array
    """The last residual stream, as `(rows, width)`."""
    answers: AnswerTokens
    softmax_cancels: bool
    """Whether the metric needs only a difference of logits at one position, and so no softmax."""
    baseline_stream: jax.Array | None
    """The stream with nothing ablated, for a metric that needs it."""

    def of_answer_tokens(self) -> tuple[jax.Array, jax.Array | None]:
        """Return each answer token's log-probability, and the likeliest token in its place, both like `answers.rows`.

        Where the softmax cancels, the first is a bare logit and the second is `None`.
        """
        if self.softmax_cancels:
            return self.readout.pick(self.stream, self.answers.rows, self.answers.outputs), None
        return _log_probabilities(self.readout, self.stream, self.answers)

    def map_next_token(self, fn: Callable[[jax.Array, jax.Array | None, jax.Array], jax.Array]) -> jax.Array:
        """Apply `fn(logits, baseline logits, indices)` to the logits after each prompt, for some examples at a time."""

        def of_streams(streams: tuple[jax.Array, jax.Array | None, jax.Array]) -> jax.Array:
            stream, baseline, indices = streams
            return fn(self.readout(stream), None if baseline is None else self.readout(baseline), indices)

        first = self.answers.first
        baseline = None if self.baseline_stream is None else self.baseline_stream[first]
        streams = self.stream[first], baseline, jnp.asarray(self.answers.example)
        size = rows_at_once(self.readout.weight.shape[0])
        if len(first) <= size:
            return of_streams(streams)
        return jax.lax.map(jax.checkpoint(of_streams), into_tiles(streams, size)).ravel()[: len(first)]


def _log_probabilities(readout: Readout, stream: jax.Array, answers: AnswerTokens) -> _TokenScores:
    """Score the answers' tokens. A long stream is scanned in blocks, each of which fills in its own rows' tokens."""

    def score(some_rows: jax.Array, rows: Array) -> _TokenScores:
        logits = readout(some_rows)
        log_probabilities = logits[rows, answers.outputs] - jax.nn.logsumexp(logits, axis=-1)[rows]
        return log_probabilities, logits.argmax(-1)[rows]

    size = rows_at_once(readout.weight.shape[0])
    if len(stream) <= size:
        return score(stream, answers.rows)

    @jax.checkpoint
    def score_block(found: _TokenScores, block: tuple[jax.Array, jax.Array]) -> tuple[_TokenScores, None]:
        some_rows, number = block
        in_this_block = answers.rows // size == number
        return jax.tree.map(partial(jnp.where, in_this_block), score(some_rows, answers.rows % size), found), None

    blocks = into_tiles(stream, size)
    nothing = jnp.zeros(answers.rows.shape, jnp.float32), jnp.zeros(answers.rows.shape, int)
    return jax.lax.scan(score_block, nothing, (blocks, jnp.arange(len(blocks), dtype=jnp.int32)))[0]
