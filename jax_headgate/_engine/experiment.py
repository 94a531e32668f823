"""`Experiment`: a pure function from gates to one number per example."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._calls import run, with_gates
from .._heads import Values
from .._layout import Layout
from .._stages import Scope, Site, Source, site_gates
from .._transform import trace
from .configs import full_gates
from .runtime import Options, Runtime


@jax.tree_util.register_pytree_node_class
class Experiment:
    """A model, its inputs, a metric and an ablation: what every analysis studies.

    `Experiment(fn, *args)` takes any JAX function that returns one number per example. For a pretrained
    language model, use `load_model(name).experiment(prompts)`. An experiment is a pytree of its weights
    and inputs, and calling it with gates returns the metric.

    Args:
        ablation: what stands in for a head at gate 0. `"zero"`; `"mean"`, its mean over all real tokens;
            `"patch"`, its output on `counterfactual`; or `"template"`, its mean at that position over
            the counterfactuals with the same label in `templates`.
        counterfactual: other arguments for `fn`, shaped as `args`.
        mask: `(examples, positions)`, true on real tokens.
        example_args: the indices in `args` of those with a leading example axis. With them, the
            examples can be run in batches.
        memory: bytes to use on each device, weights included. By default, most of what it has.
        devices: how many local devices to use, or which. By default, all.
        progress: show progress bars on a terminal.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *args: Any,
        ablation: str = "zero",
        counterfactual: Sequence[Any] | None = None,
        mask: Any = None,
        templates: Sequence[Any] | None = None,
        example_args: Sequence[int] | None = None,
        memory: int | None = None,
        devices: int | Sequence[Any] | None = None,
        progress: bool = False,
    ) -> None:
        self._options = Options.checked(memory, devices, progress)
        self._source: Source = trace(
            fn,
            args,
            ablation=ablation,
            counterfactual=counterfactual,
            mask=mask,
            templates=templates,
            example_args=example_args,
        )

    @classmethod
    def _of(cls, source: Source, options: Options) -> "Experiment":
        experiment = object.__new__(cls)
        experiment._source, experiment._options = source, options
        return experiment

    @cached_property
    def _runtime(self) -> Runtime:
        return Runtime(self._source, self._options)

    @property
    def layout(self) -> Layout:
        """Which heads there are."""
        return self._source.layout

    @property
    def examples(self) -> tuple[str, ...]:
        """A label for each example: its prompt, if it has one."""
        return self._source.examples

    @property
    def positions(self) -> tuple[int, ...]:
        """What each index of a position axis means. With mixed lengths, -1 is each prompt's last token."""
        return self._source.positions

    def __call__(self, gates: Values | None = None) -> jax.Array:
        """The metric, `(examples,)`, in one differentiable pass over all examples.

        `gates` is `(layers, heads)`, `(layers, heads, positions)` or `(layers, heads, examples, positions)`;
        by default, all ones.
        """
        source = self._source
        full = full_gates(jnp.ones(self.layout.shape) if gates is None else jnp.asarray(gates, float), source)
        everything = tuple(range(len(source.examples)))
        scope = Scope(everything, sys.maxsize, sys.maxsize, full.shape[2] > 1, full.shape[3] > 1)

        def token_gates(site: Site) -> jax.Array:
            return site_gates(site, full[site.layer, np.array(self.layout.layers[site.layer].heads)])

        metric = jnp.zeros(len(everything), jnp.float32)
        for chain in source.chains(scope):
            given = with_gates(chain.given, chain.sites, token_gates)
            output = run(chain.calls, given, keep={chain.output})[chain.output]
            metric = metric.at[chain.examples].set(output[: len(chain.examples)])
        return metric

    def __repr__(self) -> str:
        return (
            f"Experiment({len(self.layout.names)} heads in {len(self.layout)} layers, "
            f"{len(self.examples)} examples, ablation={self._source.settings['ablation']!r})"
        )

    def tree_flatten(self) -> tuple[tuple[Source], Options]:
        return (self._source,), self._options

    @classmethod
    def tree_unflatten(cls, options: Options, children: Sequence[Source]) -> "Experiment":
        return cls._of(children[0], options)
