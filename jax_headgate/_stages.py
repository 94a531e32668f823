"""The protocol between whatever supplies a model and the engine that runs it.

A `Source` turns its examples into `Chain`s. A chain is a straight-line program over named values:
`Stage`s compute, and `Site`s gate. The engine runs a chain once for the baseline. For each chunk of gate
configurations it then reruns, under `vmap`, only the steps that a changed value reaches. So a stage that
no site feeds (a counterfactual pass, a prefix that cannot change) costs once, however many configurations
there are.

Gates inside the package are `(layers, heads, examples or 1, positions or 1)`.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from ._heads import blend
from ._layout import Layout

Key = Hashable
ABLATIONS = ("zero", "mean", "patch", "template")


@dataclass(frozen=True, eq=False)
class Stage:
    """`fn(*values read)` returns a tuple with one pytree of arrays for each key in `writes`.

    `fn` is pure, holds no weights, and is hashable: stages whose `fn`s are equal share a compiled program.
    """

    fn: Callable[..., tuple[Any, ...]]
    reads: tuple[Key, ...]
    writes: tuple[Key, ...]


@dataclass(frozen=True, eq=False)
class Site:
    """Gates the head outputs `heads`, of shape `(*tokens, head, dim)`, and writes them to `result`."""

    layer: int
    """The row of gates. Several sites may share one. The head axis follows `Layer.heads`."""
    heads: Key
    result: Key
    example: np.ndarray | None
    """Each token's index among the source's examples; of rank `len(tokens)`, broadcasting against them.
    `None` if tokens cannot be assigned to examples."""
    position: np.ndarray
    """Likewise, each token's index on the position axis; -1 for padding, which has no position."""
    reference: Key | None = None
    """What stands in at gate 0, broadcasting against the heads; zero if `None`. No site may feed it."""
    projection: Key | None = None
    """`(head, dim, width)` weights. If given, `result` is the projected `(*tokens, width)`, which lets the
    engine project only one head's change."""

    @property
    def reads(self) -> tuple[Key, ...]:
        return tuple(key for key in (self.heads, self.reference, self.projection) if key is not None)

    @property
    def writes(self) -> tuple[Key, ...]:
        return (self.result,)


@dataclass(frozen=True, eq=False)
class Chain:
    """The computation for one batch of examples. Every key is given or written exactly once."""

    given: Mapping[Key, Any]
    """Weights and inputs, as pytrees of arrays. Chains share weights by identity."""
    steps: tuple[Stage | Site, ...]
    output: Key
    """One float32 number for each of `examples`, and then any padding."""
    examples: np.ndarray
    rows: int
    """About how many rows its matrix products have for one configuration."""
    working_bytes: int
    """An upper estimate of the memory that one configuration needs while its largest step runs."""
    kept_bytes: int
    """An upper estimate of all that the steps write, which the baseline keeps."""


@dataclass(frozen=True)
class Scope:
    """What the engine is about to ask of the chains, and what they may use."""

    examples: tuple[int, ...]
    """The examples wanted. The chains hold each once, and may hold others too."""
    rows: int
    """The most rows that this device multiplies at full speed."""
    memory: int
    """Bytes left on a device beside the weights. A chain should need at most this for
    `2 * kept_bytes + 3 * working_bytes`, the cost of a gradient."""
    by_example: bool = False
    """Gates differ between examples, so no token can serve two of them."""
    by_position: bool = False
    first_position: int = 0
    """Every gate before this index of the position axis is 1."""


class Source(Protocol):
    """A model with its inputs, metric and ablation. It is a pytree whose leaves are weights and inputs."""

    @property
    def layout(self) -> Layout: ...

    @property
    def examples(self) -> tuple[str, ...]:
        """A label for each example."""

    @property
    def positions(self) -> tuple[int, ...]:
        """A label for each index of the position axis: from 0, or negative when counted from the end."""

    @property
    def causal(self) -> bool:
        """Whether `chains` gains from `Scope.first_position`."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """What a stored run records, as JSON values. It includes `ablation`."""

    def chains(self, scope: Scope) -> Sequence[Chain]:
        """This must also work while the leaves are tracers."""


def site_gates(site: Site, gates: Any) -> Any:
    """From `(..., head, examples or 1, positions or 1)` gates to each token's: `(..., *tokens, head)`.

    The token axes may be 1. NumPy gates give NumPy gates.
    """
    by_example, by_position = gates.shape[-2] > 1, gates.shape[-1] > 1
    if by_example and site.example is None:
        raise ValueError(f"gates cannot vary by example: the batch axis of layer {site.layer} is not the example axis")
    first = np.zeros((1,) * site.position.ndim, np.int32)
    picked = gates[..., site.example if by_example else first, site.position if by_position else first]
    xp = np if isinstance(picked, np.ndarray) else jnp
    picked = xp.moveaxis(picked, gates.ndim - 3, -1)
    if by_position:
        picked = xp.where(xp.broadcast_to(site.position[..., None] < 0, picked.shape), 1, picked)
    return picked


def project(heads: jax.Array, weights: jax.Array) -> jax.Array:
    """`(*tokens, head, dim)` through `(head, dim, width)`."""
    merged = rearrange(heads, "... head dim -> ... (head dim)")
    return jnp.tensordot(merged, rearrange(weights, "head dim width -> (head dim) width"), 1, precision="highest")


def gate_site(heads: jax.Array, gates: Any, reference: Any, projection: Any) -> tuple[jax.Array]:
    """What a site computes. `gates` come from `site_gates`; `None` leaves the heads as they are."""
    if gates is not None:
        heads = blend(heads, gates, reference)
    return (heads if projection is None else project(heads, projection),)


def jit_alone(fn: Callable[..., Any]) -> Any:
    """`jax.jit` for a program that is never part of a caller's trace, and so can have compiler options."""
    # On a GPU, XLA would time many kernels for each product, which takes far longer than a sweep does and
    # may choose differently in each process. These options leave the choice to cuBLAS.
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    return jax.jit(fn, compiler_options=options if jax.default_backend() == "gpu" else None)


@lru_cache(maxsize=1024)
def compiled(fn: Callable[..., Any], axes: tuple[int | None, ...] | None = None, traced: bool = False) -> Any:
    """The one jitted program of a step, mapped over configurations if `axes` is given."""
    return (jax.jit if traced else jit_alone)(fn if axes is None else jax.vmap(fn, in_axes=axes))


def bind(step: Stage | Site, values: Mapping[Key, Any], gates: Any = None) -> tuple[Any, list[Any]]:
    """A step's function and its arguments."""
    if isinstance(step, Stage):
        return step.fn, [values[key] for key in step.reads]
    reference = None if gates is None or step.reference is None else values[step.reference]
    projection = None if step.projection is None else values[step.projection]
    return gate_site, [values[step.heads], gates, reference, projection]


def run(
    steps: Sequence[Stage | Site],
    given: Mapping[Key, Any],
    gates: Callable[[Site], Any] = lambda _: None,
    keep: Collection[Key] | None = None,
) -> dict[Key, Any]:
    """The values of one pass through the steps. `gates(site)` is the site's `site_gates`, or `None`.

    With `keep`, every other value is dropped after the last step that uses it.
    """
    values = dict(given)
    last_use = {key: step for step in steps for key in (*step.writes, *step.reads)}
    # Under a caller's `jit` even this is a tracer. Under `grad` or `vmap`, only some arguments are.
    probe = jnp.negative(0)
    for step in steps:
        fn, args = bind(step, values, gates(step) if isinstance(step, Site) else None)
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((probe, args)))
        # An ungated site with nothing to project would only copy its heads.
        plain = isinstance(step, Site) and args[1] is None and step.projection is None
        values.update(zip(step.writes, args[:1] if plain else compiled(fn, None, traced)(*args)))
        for key in () if keep is None else {*step.reads, *step.writes}:
            if last_use[key] is step and key not in (keep or ()):
                del values[key]
    return values
