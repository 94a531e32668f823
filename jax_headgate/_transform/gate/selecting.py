"""`with_parts`: say which parts of a function have gates."""

from collections.abc import Callable
from dataclasses import dataclass

from ..._parts import PartsArgument, Selection
from ..._support.arguments import public
from ..._support.pytrees import PyTree


@dataclass(frozen=True)
class _WithParts:
    """A function that carries a choice of parts, which `selected` takes off again."""

    fn: Callable[..., PyTree]
    selection: Selection | None

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.fn(*args, **kwargs)


@public()
def with_parts(fn: Callable[..., PyTree], parts: PartsArgument) -> Callable[..., PyTree]:
    """Choose the parts of a function that `find_heads` lists and `record_heads` records, as `Model.with_parts` does.

    >>> import jax, jax.numpy as jnp
    >>> def model(x):
    ...     q, k, v = ((x @ w).reshape(3, 5, 2, 4) for w in jnp.ones((3, 8, 8)))
    ...     return x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ jnp.eye(8)
    >>> [each.shape for each in hg.record_heads(hg.with_parts(model, "resid,pattern"), jnp.ones((3, 5, 8)))]
    [(3, 5, 1, 8), (3, 5, 2, 5)]

    Args:
        fn: any function that JAX can trace.
        parts: as for `Experiment`.

    Returns:
        A function that computes the same. Pass it directly to one of those two, to `gated` or to `Experiment`: inside
        another function, the choice is not seen.
    """
    return _WithParts(*selected(fn, parts))


def selected(fn: Callable[..., PyTree], parts: PartsArgument | None) -> tuple[Callable[..., PyTree], Selection | None]:
    """Return the function to trace, and the parts that it is to have. `None` stands for its heads and its marks."""
    selection = None if parts is None else Selection.parse(parts)
    if isinstance(fn, _WithParts):
        selection = selection or fn.selection
        fn = fn.fn
    # A loaded model has parts of its own, and marks those that it is asked for, so they need not be looked for.
    if hasattr(fn, "_marking"):
        return fn._marking(selection)
    return fn, selection
