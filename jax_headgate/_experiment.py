"""`Experiment`: a pure function from gates to one number per example."""

import os
import sys
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ._ablations import Ablation, Steering
from ._ablations.given import GivenArrays
from ._chains.calls import run, with_gates
from ._chains.precision import checked_dtype
from ._chains.programs import under_a_transform
from ._chains.stages import ChainRequest, Site, Source, site_gates
from ._engine import Devices, Options, Runner, full_gates
from ._heads import Values
from ._media import MediaSource
from ._packing.source import PromptSource
from ._parts import Layout, PartsArgument, count_of
from ._parts.layout import warning_of_other_parts
from ._support.arguments import public
from ._support.pytrees import PyTree
from ._transform import Batches, trace, trace_stream
from ._transform.stage.source import AnyFunction
from ._transform.versions import varying_axes


@jax.tree_util.register_pytree_node_class
class Experiment:
    """A model, its inputs, a metric and an ablation: what every analysis studies.

    `Experiment(fn, *args)` takes any JAX function that returns one number per example. For a pretrained
    language model, use `load_model(name).experiment(prompts)`. An experiment is a pytree of its weights
    and inputs, and calling it with gates returns the metric.

    >>> def metric(x):  # (examples, positions, width) to (examples,)
    ...     return hg.mark(x, n_heads=2).sum(axis=(1, 2))
    >>> experiment = hg.Experiment(metric, np.ones((3, 5, 4)))
    >>> experiment([[1.0, 0.0]]).tolist()
    [10.0, 10.0, 10.0]

    Args:
        fn: a function that JAX can trace, and that returns one number for each example.
        args: its arguments.
        ablation: what stands in for a head at gate 0. `"zero"`; `"mean"`, its mean over all real tokens;
            `"patch"`, its output on `counterfactual`; or `"template"`, its mean at that position over
            the counterfactuals with the same label in `templates`. By default it is zero, or patch with `restore`,
            or mean with `reference`. To steer, give `Add(vector)` or `ProjectOut(directions)`.
        counterfactual: other arguments for `fn`, shaped as `args`.
        restore: run `counterfactual`, and patch from `args`.
        reference: arrays in place of the means: a list with one for each row of the layout, or a dict by the rows'
            names. Each is `(heads, dim)`, or `(examples, positions, heads, dim)` as from `record_heads`. A row that a
            dict leaves out keeps its mean.
        mask: `(examples, positions)`, true on real tokens; or a dict of them by stack, or a list by layer.
        templates: a label for each example.
        example_args: the indices in `args` of those with a leading example axis. With them, the
            examples can be run in batches, and a `numpy.memmap` among them is read a batch at a time.
        batches: the last arguments of `fn`, for data that does not fit in memory. It is a list, a data loader, or a
            function that returns an iterator, and must give the same batches each time. Each is one array or pytree, a
            tuple of arguments, or a `Batch`, which also carries a counterfactual, a mask and templates.
        parts: what has gates: any of `"head"`, `"mlp"`, `"neuron"`, `"resid"`, `"q"`, `"k"`, `"v"` and `"pattern"`, as
            a list or as in `"head,mlp"`; or else `"edge"`. Those that are not marked are found. By default, the heads
            have gates, and so do any parts that are marked. The list may also hold `Features`.
        positions: a dict of named tokens, as in `{"S2": indices}`, so that `"5.5@S2"` can be studied. Each example has
            an index into its arrays' position axis, which counts any padding.
        tokens: for each example, a label for each of its positions, padding included. `attention` and
            reports show them.
        tie: give layers that share their weights one row of gates, which has the name of the first of them.
        dtype: with `"bfloat16"`, what an ablation changes is multiplied in bfloat16, which is faster on hardware that
            has it, and leaves each effect right to about 1% of its size. The function itself stays in float32.
        memory: bytes to use on each device, weights included. By default, most of what it has.
        devices: how many local devices to use, or which. By default, all.
        progress: show progress bars on a terminal.
        resume: a folder in which analyses keep their finished work. After an interruption, the same
            analysis of the same experiment goes on from there.
    """

    _in_place_of_marking = (
        "an experiment has its gates already, and its heads are listed in `experiment.layout`: "
        "to record them, pass the model and its inputs, as in record_heads(model, tokens)"
    )

    @public()
    def __init__(
        self,
        fn: Callable[..., ArrayLike],
        *args: PyTree,
        ablation: str | Ablation | None = None,
        counterfactual: Sequence[PyTree] | None = None,
        restore: bool = False,
        reference: GivenArrays | None = None,
        mask: PyTree = None,
        templates: Sequence[Hashable] | None = None,
        example_args: Sequence[int] | None = None,
        batches: Batches | None = None,
        parts: PartsArgument | None = None,
        positions: Mapping[str, ArrayLike] | None = None,
        tokens: Sequence[Sequence[object]] | None = None,
        tie: bool = False,
        dtype: DTypeLike = "float32",
        memory: int | None = None,
        devices: int | Sequence[jax.Device] | None = None,
        progress: bool = False,
        resume: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = Options.checked(memory, devices, progress, resume)
        of_examples = {"counterfactual": counterfactual, "mask": mask, "templates": templates, "positions": positions}
        common: dict[str, Any] = {
            "ablation": ablation,
            "restore": restore,
            "reference": reference,
            "tie": tie,
            "dtype": checked_dtype(dtype),
            "parts": parts,
        }
        if batches is None:
            self._source: Source = trace(fn, args, example_args=example_args, tokens=tokens, **of_examples, **common)
            return
        for name, value in of_examples.items():
            if value is not None:
                raise ValueError(f"with `batches=`, each batch brings its own `{name}`: give Batch(..., {name}=...)")
        if example_args is not None:
            raise ValueError("`batches=` already says which arguments have the examples: leave out `example_args=`")
        if tokens is not None:
            raise ValueError("`tokens=` labels examples that are all at hand, so not those of `batches=`: leave it out")
        self._source = trace_stream(fn, args, batches, **common)

    @cached_property
    def _devices(self) -> Devices:
        return Devices(self._source, self._options)

    @property
    def layout(self) -> Layout:
        """The heads, other parts or edges that have gates."""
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
        """Compute the metric under some gates, in one differentiable pass over all examples.

        Args:
            gates: `(layers, heads)`, `(layers, heads, positions)` or `(layers, heads, examples, positions)`. By
                default, every gate is 1.

        Returns:
            The metric of each example, as `(examples,)`.
        """
        layout, n_examples = self.layout, len(self.examples)
        warning = warning_of_other_parts(gates, layout)
        gates = jnp.ones(layout.shape) if gates is None else jnp.asarray(gates, float)
        # Gates that are the same at every position need no position axis, which a traced mask would leave unknown.
        by_position = gates.ndim > 2 and gates.shape[-1] > 1
        is_misshapen = gates.shape[:2] != layout.shape  # The error for that gives the number of positions.
        n_positions = len(self.positions) if by_position or is_misshapen else 1
        full = full_gates(gates, layout, n_examples, n_positions)
        if warning:
            warnings.warn(warning, stacklevel=2)
        request = ChainRequest(
            examples=tuple(range(n_examples)),
            rows=sys.maxsize,
            memory=sys.maxsize,
            by_example=full.shape[2] > 1,
            by_position=full.shape[3] > 1,
            gate_axes=varying_axes(gates),
        )

        def token_gates(site: Site) -> jax.Array:
            return site_gates(site, full[site.layer, np.array(layout.layers[site.layer].heads, int)])

        metric = jnp.zeros(n_examples, jnp.float32)
        for chain in self._source.chains(request):
            given = with_gates(chain.given, chain.sites, token_gates)
            output = run(chain.calls, given, keep={chain.output})[chain.output]
            metric = metric.at[chain.examples].set(output[: len(chain.examples)])
        return metric

    def __repr__(self) -> str:
        return (
            f"Experiment({count_of(self.layout)}, "
            f"{len(self.examples)} examples, ablation={self._source.settings['ablation']!r})"
        )

    def __reduce__(self) -> tuple[Callable[[Source, Options], "Experiment"], tuple[Source, Options]]:
        # The devices and their copies of the weights belong to this process, so they are left out.
        options = self._options
        if isinstance(options.devices, tuple):
            options = replace(options, devices=None)
        return experiment_of, (self._source, options)

    def tree_flatten(self) -> tuple[tuple[Source], Options]:
        return (self._source,), self._options

    @classmethod
    def tree_unflatten(cls, options: Options, children: Sequence[Source]) -> "Experiment":
        experiment = object.__new__(cls)
        experiment._source, experiment._options = children[0], options
        return experiment


def experiment_of(source: Source, options: Options) -> Experiment:
    """Make an experiment from any supplier's source."""
    return Experiment.tree_unflatten(options, [source])


def running(experiment: Experiment) -> AbstractContextManager[Runner]:
    """Start an analysis, as in `with running(experiment) as runner`."""
    refuse_transform(experiment._source)
    return Runner.open(experiment._source, experiment._devices, experiment._options)


def source_of(experiment: Experiment) -> Source:
    return experiment._source


def pretrained(experiment: Experiment, analysis: str) -> tuple[PromptSource, Devices]:
    """Open up a pretrained model's experiment, for an analysis that needs more than a function from gates."""
    if isinstance(experiment._source, MediaSource):
        raise ValueError(
            f"{analysis} is not implemented for a model whose input is {experiment._source.study.medium.name}: to see "
            "what some heads do for its answers, use ablate"
        )
    if not isinstance(experiment._source, PromptSource):
        raise ValueError(f"{analysis} needs the layers of a model from load_model, which a JAX function does not show")
    refuse_transform(experiment._source)
    return experiment._source, experiment._devices


def opened(experiment: Experiment) -> tuple[PromptSource | AnyFunction, Devices]:
    """Open up an experiment of either supplier, for an analysis that needs its attention or its edges."""
    assert isinstance(experiment._source, PromptSource | AnyFunction)
    refuse_transform(experiment._source)
    return experiment._source, experiment._devices


def steering_of(source: Source) -> Steering | None:
    """The source's ablation, if that is a steering."""
    ablation = None
    if isinstance(source, PromptSource):
        ablation = source.study.ablation
    elif isinstance(source, AnyFunction):
        ablation = source.method.ablation
    return ablation if isinstance(ablation, Steering) else None


def is_under_a_transform(source: Source) -> bool:
    """Tell whether running a source would be part of a caller's trace. A steering's arrays are not among its leaves."""
    return under_a_transform((source, steering_of(source)))


def refuse_transform(source: Source) -> None:
    """Refuse an analysis that needs values on the host, before it can leave a tracer anywhere."""
    if is_under_a_transform(source):
        raise ValueError(
            "this analysis runs on the host, so it cannot be called under jit, vmap, scan or grad. There, use "
            "effects(experiment), which is a sweep as a JAX function, or call experiment(gates)"
        )


def source_and_memory(experiment: Experiment) -> tuple[Source, int | None]:
    """Open up an experiment for an analysis that is itself a JAX function, and so uses no devices of its own."""
    return experiment._source, experiment._options.memory


def with_source(experiment: Experiment, source: Source) -> Experiment:
    """Make an experiment on another source, which runs on the same devices and with the same options."""
    return experiment_of(source, experiment._options)


def with_steering(experiment: Experiment, steering: Steering) -> Experiment:
    """Make the same experiment with another steering of the same parts."""
    source: Any = experiment._source
    if isinstance(source, PromptSource):
        source = replace(source, study=source.study.with_steering(steering))
    else:
        source = replace(source, method=replace(source.method, ablation=steering))
    # A command's name for its run is that of the first steering, whose finished work must not be taken for this one's.
    return experiment_of(source, replace(experiment._options, resume=None, run_name=None))
