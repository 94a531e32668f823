"""Find the attention heads in any JAX function, gate them, and cut the function into stages.

`_graph` flattens a jaxpr. `_attention` finds the products of weights and values in it, `_projection` follows
each to the place to gate, and `_places` numbers the layers. `_rewrite` evaluates the jaxpr with a change at
each place: `_gated` blends there, and `_cut` cuts there for `_source`.
"""

from ._gated import find_heads, gated, record_heads
from ._marker import mark
from ._source import trace

__all__ = ["find_heads", "gated", "mark", "record_heads", "trace"]
