"""Run a layer's attention again, with other queries, keys or values, and read or replace its pattern.

The core of attention is a black box from the three to the mixed values. Two tricks get all that is needed from it.

**Shared keys.** Each query head has a gate on its own copy of the keys. If 3 query heads share each key, the core is
run 3 times under `vmap`. The first run has the keys of the first head in each group, and gives those heads' outputs.

**The pattern.** The core is linear in its values. With values that are 1 at key `k` in column `k`, it returns its
weights, however its softmax is written, and also if a kernel never holds them. A run has room for `dim` keys.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from ..find.units import Located, PartNotFound, variable
from ..find.vectors import Vectors
from ..find.views import HeadView
from .editing import Editor


def variable_of(located: Located | Vectors) -> Var:
    """Return a value's variable in the unrolled jaxpr, for a value that is known to lie outside all containers."""
    var = variable(located.value)
    assert var is not None
    return var


def for_each_head(vectors: Vectors, array: jax.Array) -> jax.Array:
    """Read the model's array as `(examples, positions, heads, dim)`, with a copy for each head that shares one."""
    assert vectors.read_by is not None
    own = vectors.view.read(array)
    return own if vectors.read_by == tuple(range(own.shape[2])) else own[:, :, np.array(vectors.read_by)]


def members_of_groups(vectors: list[Vectors], n_heads: int) -> np.ndarray:
    """Number the query heads within the groups that share some vectors, which must all be shared alike."""
    ways = {each.read_by for each in vectors if each.view.shape[2] < n_heads}
    if None in ways or len(ways) > 1:
        raise PartNotFound("it is not known which query heads share which keys and values")
    read_by = ways.pop() if ways else tuple(range(n_heads))
    assert read_by is not None
    return np.array([read_by[:head].count(read_by[head]) for head in range(n_heads)])


@dataclass(frozen=True)
class Rerun:
    """The core of one layer, with new `(examples, positions, heads, dim)` arrays for some of its vectors."""

    editor: Editor
    mixed: Located
    replaced: Mapping[Vectors, jax.Array]
    marks_inside: tuple[Var, ...] = ()
    """The marked values within the core that have gates."""

    def heads(self) -> jax.Array:
        """Compute the mixed values, as `(examples, positions, heads, dim)`."""
        return self._run({})

    def pattern(self, values: Vectors) -> jax.Array:
        """Compute the attention weights, as `(examples, queries, heads, keys)`."""
        n_examples, n_keys, n_vectors, dim = values.view.shape
        dtype, n_runs = self.editor.values[variable_of(values)].dtype, math.ceil(n_keys / dim)
        columns = jnp.eye(n_keys, n_runs * dim, dtype=dtype).reshape(n_keys, n_runs, dim)
        without_values = Rerun(self.editor, self.mixed, {k: x for k, x in self.replaced.items() if k != values})

        def weights(one_hot: jax.Array) -> jax.Array:
            array = jnp.broadcast_to(one_hot[None, :, None], (n_examples, n_keys, n_vectors, dim))
            return without_values._run({variable_of(values): values.view.write(array, values.value.shape)})

        by_run = jax.vmap(weights, in_axes=1, out_axes=3)(columns)
        return jax.lax.collapse(by_run, 3)[..., :n_keys]

    def _run(self, fixed: Mapping[Var, jax.Array]) -> jax.Array:
        """Run the core with the replaced vectors, and with the arrays `fixed`, which are in the model's own layout."""
        n_heads = self.mixed.view.shape[2]
        member = members_of_groups(list(self.replaced), n_heads)
        own = {each: x for each, x in self.replaced.items() if each.view.shape[2] == n_heads}
        # For the shared vectors, this has one array for each member of the groups.
        shared = [(each, _by_member(each, x, member)) for each, x in self.replaced.items() if each not in own]

        def run(*arrays: jax.Array) -> jax.Array:
            replaced = dict(fixed)
            for each, x in own.items():
                if each.read_by != tuple(range(n_heads)):
                    x = x[:, :, np.argsort(np.array(each.read_by))]  # This puts the vectors back in the model's order.
                replaced[variable_of(each)] = each.view.write(x, each.value.shape)
            for (each, _), x in zip(shared, arrays):
                replaced[variable_of(each)] = each.view.write(x, each.value.shape)
            [mixed] = self.editor.again([variable_of(self.mixed)], replaced, self.marks_inside)
            return self.mixed.view.read(mixed)

        if not shared:
            return run()
        by_member = jax.vmap(run, out_axes=2)(*(x for _, x in shared))
        return by_member[:, :, member, np.arange(n_heads)]


def _by_member(vectors: Vectors, array: jax.Array, member: np.ndarray) -> jax.Array:
    """Turn `(examples, positions, heads, dim)` into `(members, examples, positions, shared vectors, dim)`."""
    heads = np.zeros((member.max() + 1, vectors.view.shape[2]), int)
    heads[member, np.array(vectors.read_by)] = np.arange(len(member))
    return jnp.moveaxis(array[:, :, heads], 2, 0)


def weigh(pattern: jax.Array, values: jax.Array) -> jax.Array:
    """Mix `(examples, keys, heads, dim)` values by an `(examples, queries, heads, keys)` pattern."""
    return jnp.einsum("bqhk,bkhd->bqhd", pattern, values.astype(pattern.dtype))


def check_pattern_fits(mixed: HeadView, values: HeadView) -> None:
    """Refuse a core unless `weigh` can stand in for it."""
    has_same_examples, has_same_width = (mixed.shape[axis] == values.shape[axis] for axis in (0, 3))
    # With no axis of examples, each query is weighed against all the values, so tokens need not be told apart.
    is_known = (mixed.clear and values.clear) or mixed.shape[0] == 1
    if not (is_known and has_same_examples and has_same_width):
        raise PartNotFound("it is not known which keys each example's queries see")
