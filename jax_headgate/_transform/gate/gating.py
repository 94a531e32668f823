"""The public functions that list, gate and record the heads and other parts of a user's function."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..._ablations import Ablation, choose_ablation
from ..._heads import blend
from ..._parts import Layout, PartsArgument, Selection, part_of
from ..._parts.layout import warning_of_other_parts
from ..._support.pytrees import PyTree
from .. import versions
from ..find.places import Place
from ..find.unclear import unclear
from .parts import findable, with_selection
from .rewrite import Moment, evaluate
from .selecting import selected
from .stateful import with_updates, without_updates
from .tables import References, gates_by_layer, references_by_layer, stack_by_step, table_for
from .tracing import analyse, split


def find_heads(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> Layout:
    """List the attention layers of `fn(*args, **kwargs)`. The function is traced, but nothing is computed.

    >>> def model(x):
    ...     heads = jax.nn.dot_product_attention(x, x, x)
    ...     return heads.reshape(1, 5, 8) @ jnp.eye(8)
    >>> find_heads(model, jnp.ones((1, 5, 2, 4))).names
    ['0.0', '0.1']

    Args:
        fn: any function that JAX can trace.
        args, kwargs: its arguments. A `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        A `Layout` with a row for each attention layer and each marked part, in execution order.
    """
    fn, selection = selected(fn, None)

    def layout(fn: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> Layout:
        traced = with_selection(analyse(fn, *split((args, kwargs))), selection)
        return traced.edges or traced.layout

    return without_updates(layout, fn, args, kwargs)


def find_parts(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> Layout:
    """List all parts of `fn(*args, **kwargs)` that `parts=` can ask for. Nothing is computed.

    >>> def model(x):
    ...     q, k, v = ((x @ w).reshape(3, 5, 2, 4) for w in jnp.ones((3, 8, 8)))
    ...     return x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ jnp.eye(8)
    >>> [row.name for row in find_parts(model, jnp.ones((3, 5, 8))).layers]
    ['resid.0', 'q.0', 'k.0', 'v.0', 'pattern.0', '0']

    Args:
        fn, args, kwargs: as for `find_heads`.

    Returns:
        A `Layout` with a row for each part of each layer. A part that some layer hides is left out; ask for it by name
        to learn why, and what to mark. Edges and unmarked neurons, which come in thousands, are left out too; list
        those with `find_heads(with_parts(fn, "neuron"), ...)`.
    """

    def layout(fn: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> Layout:
        traced = analyse(fn, *split((args, kwargs)))
        return with_selection(traced, findable(traced)).layout

    return without_updates(layout, selected(fn, None)[0], args, kwargs)


def _parts_only(
    fn: Callable[..., PyTree], parts: PartsArgument | None
) -> tuple[Callable[..., PyTree], Selection | None]:
    """Return the function to trace and its selection of parts, which must not be edges."""
    fn, selection = selected(fn, parts)
    if selection is not None and selection.edges:
        raise ValueError('only an experiment can gate edges: use Experiment(fn, *args, parts="edge")')
    return fn, selection


def gated(
    fn: Callable[..., PyTree],
    *,
    reference: References | None = None,
    ablation: str | Ablation | None = None,
    parts: PartsArgument | None = None,
) -> Callable[..., Any]:
    """Give `fn` a first argument that scales its attention heads: `gated(fn)(gates, *args, **kwargs)`.

    >>> def model(x):
    ...     heads = jax.nn.dot_product_attention(x, x, x)
    ...     return heads.reshape(1, 1, 4) @ jnp.eye(4)
    >>> gated(model)([[1.0, 0.0]], jnp.ones((1, 1, 2, 2))).tolist()
    [[[1.0, 1.0, 0.0, 0.0]]]

    `gates` is `(layers, heads)`, `(layers, heads, positions)` or `(layers, heads, examples, positions)`,
    where examples and positions may be 1. Layers that differ in size can take a list with one array each.
    Layers that share their weights can take one row for them all.
    The result traces `fn` at every call: put `jit` around it. It is pure, except that it updates Flax NNX
    modules as `fn` would.

    Args:
        fn: any function that JAX can trace. Leaves of its arguments that are not arrays stay static.
        reference: what stands in for a head at gate 0, in place of zero. It is a list with an array for each layer, or
            a dict of some by the layers' names. Each array broadcasts against `(examples, positions, heads, dim)`, as
            those from `record_heads` do. A layer that a dict leaves out gets zero.
        ablation: as for `Experiment`. The function sees no other inputs than its own, so an ablation that needs means
            or a counterfactual must be given them as `reference`.
        parts: what has gates, as for `Experiment`, but not edges. Finding parts other than heads unrolls any scan over
            the layers. `find_heads(with_parts(fn, parts), *args)` gives the layout of the gates.

    Returns:
        A function that takes `gates` and then the arguments of `fn`, and returns what `fn` returns.
    """
    chosen = choose_ablation(ablation)
    fn, selection = _parts_only(fn, parts)
    if chosen.needs_preparation and reference is None:
        raise ValueError(
            f"gated cannot work out the references of {chosen.name} ablation: pass them as `reference=`, from "
            "record_heads, or use an Experiment"
        )
    if ablation is not None and reference is not None and not chosen.needs_preparation:
        raise ValueError(f"{chosen.name} ablation would ignore `reference=`: leave one of them out")

    def gated_fn(gates: Any, /, *args: PyTree, **kwargs: PyTree) -> Any:
        return with_updates(partial(_gate, gates, reference, chosen, selection), fn, args, kwargs)

    return gated_fn


def _gate(
    gates: Any,
    reference: References | None,
    ablation: Ablation,
    selection: Selection | None,
    fn: Callable[..., PyTree],
    args: PyTree,
    kwargs: PyTree,
) -> Any:
    """Call a pure function with gates on its places. This is the body of the function that `gated` returns."""
    arrays, arguments = split((args, kwargs))
    # Under `shard_map`, a jaxpr serves only the types that it was traced for. Gates that differ between devices make
    # all that follows them differ, so the function is traced as if its arguments did.
    arrays = versions.vary_over(arrays, versions.varying_axes((gates, reference, ablation)))
    traced = with_selection(analyse(fn, arrays, arguments), selection)
    layout = traced.layout
    by_layer = gates_by_layer(gates, layout)
    if warning := warning_of_other_parts(gates, layout):
        warnings.warn(warning, stacklevel=4)
    references = None
    if reference is None:
        ablation.check_parts(map(part_of, layout.layers))
        ablation.check_layout(layout)
    else:
        references = references_by_layer(reference, layout, zero_if_missing=not ablation.needs_preparation)

    tables = {}
    for place in traced.places:
        prepared = None if references is None else table_for(place, references, "a reference")
        own_arrays = [ablation.arrays(layout.layers[row]) for row in place.rows.flat]
        ablation_arrays = jax.tree.map(partial(stack_by_step, place), *own_arrays)
        tables[place] = table_for(place, by_layer, "gates"), prepared, ablation_arrays

    def gate(place: Place, x: jax.Array, moment: Moment) -> jax.Array:
        index = place.index_at(moment.steps)
        gates, prepared, own_arrays = jax.tree.map(lambda table: table[index], tables[place])
        heads = place.view.read(x)
        stand_in = ablation.compute(heads, prepared, own_arrays)
        return place.view.write(blend(heads, gates[..., 0], stand_in), x.shape)

    return traced.results.fill(evaluate(traced.jaxpr, arrays, traced.places, gate, unroll=False))


def record_heads(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> tuple[jax.Array, ...]:
    """Run `fn(*args, **kwargs)`, and record the outputs of its heads.

    >>> def model(x):
    ...     heads = jax.nn.dot_product_attention(x, x, x)
    ...     return heads.reshape(3, 5, 8) @ jnp.eye(8)
    >>> [heads.shape for heads in record_heads(model, jnp.ones((3, 5, 2, 4)))]
    [(3, 5, 2, 4)]

    Args:
        fn: any function that JAX can trace.
        args, kwargs: its arguments.

    Returns:
        An `(examples, positions, heads, dim)` array for each row of `find_heads`.
    """
    fn, selection = _parts_only(fn, None)
    return without_updates(partial(_record, selection), fn, args, kwargs)


def _record(
    selection: Selection | None, fn: Callable[..., PyTree], args: PyTree, kwargs: PyTree
) -> tuple[jax.Array, ...]:
    arrays, arguments = split((args, kwargs))
    traced = with_selection(analyse(fn, arrays, arguments), selection)
    for place in traced.places:
        if not place.view.clear:
            raise unclear(place, "record its heads")
    recorded: dict[int, jax.Array] = {}

    def record(place: Place, x: jax.Array, moment: Moment) -> jax.Array:
        row, heads = place.row(moment.steps), place.view.read(x)
        # A row is visited again only in another branch of a `cond`. The branch that is taken supplies its heads.
        recorded[row] = jnp.where(moment.taken, heads, recorded[row]) if row in recorded else heads
        return x

    evaluate(traced.jaxpr, arrays, traced.places, record, unroll=True)
    return tuple(recorded[row] for row in range(len(traced.layout)))
