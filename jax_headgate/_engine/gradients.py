"""Gradients in the gates, stage by stage.

Each stage is differentiated on its own, from the inputs that the forward pass kept. So stages of equal
structure share one backward program, and only one stage's intermediates are in memory at a time.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._stages import Key, Site, bind, jit_alone, run, site_gates
from .batch import Batch
from .experiment import Experiment
from .journal import digest
from .runtime import Worker

Weigh = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Gradients:
    """Differentiates the metric of `examples` (all by default), at one setting of the gates after another."""

    def __init__(self, experiment: Experiment, examples: Sequence[int] | None = None, by_example: bool = False) -> None:
        self._source, self._runtime = experiment._source, experiment._runtime
        self._wanted = list(range(len(self._source.examples)) if examples is None else examples)
        self._chains = self._source.chains(self._runtime.scope(self._wanted, by_example=by_example))
        self._runtime.require(max(2 * chain.kept_bytes + 3 * chain.working_bytes for chain in self._chains))
        sites = [step for chain in self._chains for step in chain.steps if isinstance(step, Site)]
        self.by_example = by_example and all(site.example is not None for site in sites)
        """False if it was not asked for, or if the model's tokens cannot be assigned to examples."""
        self._latest: dict[Worker, Batch] = {}

    def __call__(self, gates: np.ndarray, weigh: Weigh | None = None, label: str = "") -> tuple[np.ndarray, np.ndarray]:
        """The metric `(settings, examples)` and its gradient at each of `(settings, layers, heads)` gates.

        The gradient is `(settings, layers, heads, examples)` by example, and else summed to a last axis
        of 1. `weigh(metric, example indices)` gives each example's weight in it: a loss's derivative.
        """
        runtime, n_examples = self._runtime, len(self._source.examples)
        gates = gates.astype(np.float32)
        metric = np.zeros((len(gates), n_examples), np.float32)
        slopes = np.zeros((*gates.shape, n_examples if self.by_example else len(self._chains)), np.float32)
        n_parts = runtime.parts(len(self._chains))

        def work(worker: Worker, index: int, parts: list[int]) -> bool:
            chain = self._chains[index]
            if worker not in self._latest or self._latest[worker].chain is not chain:
                self._latest[worker] = Batch(self._source, chain, worker)
            mine = [setting for setting in range(len(gates)) if setting % n_parts in parts]
            for setting in mine:
                key = digest("gradient", gates[setting], chain.examples, self._wanted, self.by_example, weigh is None)
                known = runtime.recall(key)
                if known is None:
                    known = self._backward(self._latest[worker], gates[setting], weigh)
                    runtime.remember(key, known)
                metric[setting, chain.examples] = known[0]
                slopes[setting][..., chain.examples if self.by_example else [index]] = known[1]
                bar.update(1 / runtime.local_share)
            return bool(mine)

        with runtime.bar(label, len(gates) * len(self._chains)) as bar:
            runtime.share(len(self._chains), work)
        metric, slopes = runtime.combine(metric, slopes)
        return metric[:, self._wanted], slopes[..., self._wanted] if self.by_example else slopes.sum(-1, keepdims=True)

    def check(self, slopes: np.ndarray) -> None:
        """Refuse a gradient that cannot order the heads."""
        if not np.isfinite(slopes).all():
            raise ValueError("the metric's gradient in the gates is not finite: check the model's output, or use sweep")
        if not slopes.any():
            raise ValueError(
                "the metric's gradient is zero in every gate, as for accuracy, or for counterfactuals equal to "
                "their prompts: choose a smooth metric such as logprob, or use sweep"
            )

    def _backward(self, batch: Batch, gates: np.ndarray, weigh: Weigh | None) -> list[np.ndarray]:
        chain = batch.chain

        def token_gates(site: Site) -> np.ndarray:
            shared = site_gates(site, gates[site.layer, batch.head_numbers(site), None, None])
            tokens = site.example.shape if self.by_example and site.example is not None else shared.shape[:-1]
            return np.ascontiguousarray(np.broadcast_to(shared, (*tokens, shared.shape[-1])))

        values = run(batch.gated_steps, batch.fixed, token_gates)
        metric = batch.metric(values[chain.output])
        weights = np.zeros(values[chain.output].shape, np.float32)
        weights[: len(metric)] = np.where(
            np.isin(chain.examples, self._wanted), weigh(metric, chain.examples) if weigh else 1, 0
        )
        cotangents: dict[Key, list[Any]] = {chain.output: [weights]}
        found = []
        for step in reversed(batch.gated_steps):
            incoming = [cotangents.pop(key, None) for key in step.writes]
            for key in step.writes:
                del values[key]
            if all(cotangent is None for cotangent in incoming):
                continue
            if isinstance(step, Site):
                fn, args = bind(step, values, token_gates(step))
                to_heads, (to_gates,) = _pullback(fn, (0, 1))(args, incoming)
                found.append((step, to_gates))
                outgoing = [(step.heads, to_heads)]
            else:
                fn, args = bind(step, values)
                wrt = tuple(index for index, key in enumerate(step.reads) if key in batch.streams)
                outgoing = list(zip((step.reads[index] for index in wrt), _pullback(fn, wrt)(args, incoming)))
            for key, cotangent in outgoing:
                if key in batch.gated_keys:
                    cotangents[key] = _add(cotangents[key], cotangent) if key in cotangents else cotangent

        slopes = np.zeros((*gates.shape, len(self._source.examples) if self.by_example else 1), np.float32)
        for site, to_gates in found:
            to_gates = np.asarray(to_gates).reshape(-1, to_gates.shape[-1])
            owners = site.example.ravel() if self.by_example and site.example is not None else np.zeros(1, int)
            np.add.at(slopes[site.layer], (np.array(batch.head_numbers(site))[None], owners[:, None]), to_gates)
        return [metric, slopes[..., chain.examples] if self.by_example else slopes]


def _floats(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _with_floats(tree: Any, floats: list[jax.Array]) -> Any:
    supply = iter(floats)
    return jax.tree.map(lambda leaf: next(supply) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf, tree)


@jax.jit
def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


@lru_cache(maxsize=1024)
def _pullback(fn: Callable[..., Any], wrt: tuple[int, ...]) -> Any:
    """From a step's arguments and its results' cotangents to those of the arguments in `wrt`.

    A cotangent is a list over a value's float leaves, or `None` for a result that the metric ignores.
    """

    def pull(args: list[Any], cotangents: list[Any]) -> Any:
        def restricted(floats: list[Any]) -> list[Any]:
            varied = dict(zip(wrt, floats))
            results = fn(*(_with_floats(arg, varied[i]) if i in varied else arg for i, arg in enumerate(args)))
            return [None if cotangent is None else _floats(result) for result, cotangent in zip(results, cotangents)]

        return jax.vjp(restricted, [_floats(args[index]) for index in wrt])[1](cotangents)[0]

    return jit_alone(pull)
