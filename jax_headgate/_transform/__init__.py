"""Find the attention heads in any JAX function, gate them, and cut the function into stages.

`graph` flattens a jaxpr. `attention` finds the products of weights and values in it, `projection` follows each
to the place to gate, and `places` numbers the layers. `rewrite` evaluates the jaxpr with a change at each place:
`gating` blends there, and `cut` cuts there for `source`.
"""

from .gating import find_heads, gated, record_heads
from .marker import mark, mark_layer
from .source import trace

__all__ = ["find_heads", "gated", "mark", "mark_layer", "record_heads", "trace"]
