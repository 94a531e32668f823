"""The gradient of the metric in the gates, found call by call.

Each call is differentiated on its own, from the inputs that the forward pass kept. So calls of equal
structure share one backward program, and only one call's intermediates are in memory at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .._chains.calls import as_stages, fuse, program_of, with_gates
from .._chains.programs import compiled
from .._chains.stages import GatesOf, Key, Site, Stage, examples_of, site_gates
from .._support.digest import digest
from .._support.pytrees import PyTree
from .cluster import combine
from .context import Baselines, Context
from .devices import Worker
from .placed import PlacedChain

Weigh = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""`weigh(metric, examples)` gives the weight of each of those examples, which is the derivative of a loss in it."""
Cotangent = list[jax.Array | np.ndarray]
"""A value's cotangent has one array for each of its float leaves."""


class ZeroGradient(ValueError):
    """The gradient is zero in every gate, so it cannot put the units in order."""


class Gradients:
    """A function from gates to the metric of some examples and its gradient. `Runner.gradients` makes one."""

    def __init__(self, context: Context, examples: list[int], by_example: bool, fixed_changes: bool) -> None:
        self._fixed_changes = fixed_changes
        self._context, self._wanted = context, examples
        self._n_examples = len(context.source.examples)
        self._chains = context.source.chains(context.devices.request(examples, by_example=by_example))
        context.devices.require(self._chains, gradient=True)
        self.by_example = by_example and all(site.example is not None for chain in self._chains for site in chain.sites)
        """This is false if it was not asked for, or if the model's tokens cannot be assigned to examples."""
        self._baselines = Baselines()

    def __call__(self, gates: np.ndarray, weigh: Weigh | None = None, label: str = "") -> tuple[np.ndarray, np.ndarray]:
        """Differentiate the metric at each of several settings of the gates.

        Args:
            gates: `(settings, units)`, in the order of the layout's names.
            weigh: it gives each example's weight in the gradient. By default, all weights are 1.
            label: the title of the progress bar. There is no bar if it is empty.

        Returns:
            The metric, as `(settings, examples)`, and the gradient. That is `(settings, units, examples)` if
            `by_example` is true. Otherwise it is summed over the examples, and its last axis has length 1.
        """
        context, chains = self._context, self._chains
        if gates.shape[1:] != (context.source.layout.size,):
            raise ValueError(f"gates must have shape (settings, {context.source.layout.size}), not {gates.shape}")
        gates = gates.astype(np.float32)
        metric = np.zeros((len(gates), self._n_examples), np.float32)
        # Summed slopes get a column for each chain, so that their sum does not depend on which finishes first.
        slopes = np.zeros((*gates.shape, self._n_examples if self.by_example else len(chains)), np.float32)
        n_pieces = context.pool.pieces_per_batch(len(chains))

        def work(worker: Worker, index: int, pieces: list[int]) -> bool:
            chain = chains[index]
            placed = self._baselines.get(worker, index, partial(context.place, chain, worker))
            columns = chain.examples if self.by_example else [index]
            mine = [setting for setting in range(len(gates)) if setting % n_pieces in pieces]
            for setting in mine:
                found = self._recall_or_compute(placed, gates[setting], weigh)
                metric[setting, chain.examples], slopes[setting][:, columns] = found
                advance(1 / context.pool.local_share)
            return bool(mine)

        with context.progress(label, len(gates) * len(chains)) as advance:
            context.pool.share(len(chains), work)
        metric, slopes = combine(metric)[:, self._wanted], combine(slopes)
        if self.by_example:
            return metric, slopes[..., self._wanted]
        return metric, slopes.sum(-1, keepdims=True)

    def check(self, slopes: np.ndarray) -> None:
        """Refuse a gradient that cannot put the units in order."""
        if not np.isfinite(slopes).all():
            raise ValueError("the metric's gradient in the gates is not finite: check the model's output, or use sweep")
        if not slopes.any():
            raise ZeroGradient(
                "the metric's gradient is zero in every gate, as for accuracy, or for counterfactuals equal to "
                "their prompts: choose a smooth metric such as logprob, or use sweep"
            )

    def _recall_or_compute(self, placed: PlacedChain, gates: np.ndarray, weigh: Weigh | None) -> list[np.ndarray]:
        """Return the results of `_backward` from the journal. If they are not there, compute them and keep them."""
        journal, examples = self._context.journal, placed.chain.examples
        kind = self.by_example, self._fixed_changes, weigh is None
        key = digest("gradient", gates, examples, self._wanted, kind)
        if weigh is None:
            return journal.recall(key, partial(self._backward, placed, gates, None))

        # The same gates may come again with other weights, so the weights must be part of the gradient's key. They
        # depend on the metric, which therefore has an entry of its own.
        def key_of_gradient(metric: np.ndarray) -> bytes:
            return digest(key, weigh(metric, examples))

        known = journal.get(key)
        found = None if known is None else journal.get(key_of_gradient(known[0]))
        if found is None:
            found = self._backward(placed, gates, weigh)
            journal.put(key, found[:1])
            journal.put(key_of_gradient(found[0]), found)
        return found

    def _backward(self, placed: PlacedChain, gates: np.ndarray, weigh: Weigh | None) -> list[np.ndarray]:
        """Return one chain's metric and its `(units, examples or 1)` gradient, at one setting of the gates."""
        chain = placed.chain
        values = with_gates(placed.fixed, placed.sites, partial(self._token_gates, gates))
        held: set[Key] = set()
        if self._fixed_changes:
            held = {key for site in placed.sites for key in site.carried}
            values.update({key: placed.baseline[key] for key in held})
        stages = [fuse(as_stages(call, values), placed.read_after(i)) for i, call in enumerate(placed.gated_calls)]
        stages = [stage for stage in stages if held.isdisjoint(stage.writes)]
        for stage in stages:
            values.update(zip(stage.writes, program_of(stage)(*(values[key] for key in stage.reads))))

        # Padding has no weight, and neither has an example that shares the batch but was not asked for.
        metric = placed.metric(values[chain.output])
        own_weights = 1 if weigh is None else weigh(metric, chain.examples)
        weights = np.zeros(values[chain.output].shape, np.float32)
        weights[: len(metric)] = np.where(np.isin(chain.examples, self._wanted), own_weights, 0)

        varying = (placed.gated_keys - held) | {GatesOf(site) for site in placed.sites}
        cotangents = _pull_back(stages, values, varying, {chain.output: [weights]})
        slopes = self._sum_over_tokens(placed.sites, cotangents)
        return [metric, slopes[:, chain.examples] if self.by_example else slopes]

    def _token_gates(self, gates: np.ndarray, site: Site) -> np.ndarray:
        """Return a site's gates. For a gradient by example, each token gets its own copy, and so its own slope."""
        shared = site_gates(site, gates[self._context.flat.row(site.layer), None, None])
        if self.by_example:
            shared = np.broadcast_to(shared, (*examples_of(site).shape, shared.shape[-1]))
        return np.ascontiguousarray(shared)

    def _sum_over_tokens(self, sites: Sequence[Site], cotangents: dict[Key, Cotangent]) -> np.ndarray:
        """Gather the slopes of each token's gates into `(units, examples or 1)`."""
        flat = self._context.flat
        slopes = np.zeros((flat.layout.size, self._n_examples if self.by_example else 1), np.float32)
        for site in sites:
            width = flat.width(site.layer)
            # The metric may ignore a site, and pruning may have left it no heads.
            if GatesOf(site) not in cotangents or not width:
                continue
            by_token = np.asarray(cotangents[GatesOf(site)][0]).reshape(-1, width)
            owners = examples_of(site).ravel() if self.by_example else np.zeros(1, int)
            np.add.at(slopes[flat.row(site.layer)], (np.arange(width)[None], owners[:, None]), by_token)
        return slopes


def _pull_back(
    stages: Sequence[Stage], values: dict[Key, PyTree], varying: set[Key], cotangents: dict[Key, Cotangent]
) -> dict[Key, Cotangent]:
    """Carry `cotangents` back through the stages to the `varying` keys that none writes. This frees `values`."""
    # The first layer's input does not vary, but differentiating it too lets all layers share one program.
    differentiated: dict[Callable[..., PyTree], set[int]] = {}
    for stage in stages:
        differentiated.setdefault(stage.fn, set()).update(i for i, key in enumerate(stage.reads) if key in varying)

    for stage in reversed(stages):
        incoming = [cotangents.pop(key, None) for key in stage.writes]
        for key in stage.writes:
            del values[key]
        if all(cotangent is None for cotangent in incoming):
            continue
        places = tuple(sorted(differentiated[stage.fn]))
        outgoing = compiled(_Pullback(stage.fn, places))([values[key] for key in stage.reads], incoming)
        for place, cotangent in zip(places, outgoing):
            key = stage.reads[place]
            if key not in varying:
                continue
            if key in cotangents:
                cotangent = compiled(_add)(cotangents[key], cotangent)
            cotangents[key] = cotangent
    return cotangents


def _floats(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _with_floats(tree: PyTree, floats: list[jax.Array]) -> PyTree:
    supply = iter(floats)
    return jax.tree.map(lambda leaf: next(supply) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf, tree)


def _add(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, first, second)


@dataclass(frozen=True)
class _Pullback:
    """A stage's backward pass, from its arguments and its results' cotangents to those of the arguments at `places`.

    A cotangent is a list over a value's float leaves, or `None` for a result that the metric ignores.
    """

    fn: Callable[..., PyTree]
    places: tuple[int, ...]

    def __call__(self, args: list[PyTree], cotangents: list[PyTree]) -> PyTree:
        def restricted(floats: list[PyTree]) -> list[PyTree]:
            varied = dict(zip(self.places, floats))
            results = self.fn(*(_with_floats(arg, varied[i]) if i in varied else arg for i, arg in enumerate(args)))
            return [None if cotangent is None else _floats(result) for result, cotangent in zip(results, cotangents)]

        return jax.vjp(restricted, [_floats(args[index]) for index in self.places])[1](cotangents)[0]
