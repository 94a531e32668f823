"""Find the attention heads in any JAX function, gate them, and cut the function into stages.

The function is traced to a jaxpr. A variable of that jaxpr which holds head outputs is called a *place*.

- `find/` finds the places, and gives each layer its row of gates.
- `gate/` evaluates the jaxpr with a change at each place.
- `narrow/` leaves out the tokens that cannot matter to an effect.
- `stage/` cuts the jaxpr at the places, so that the engine reruns only what a gate can reach.
- `changes/` lets the reruns of any chain multiply only what changed, in bfloat16.
- `marker.py` lets users name places by hand.
- `versions.py` holds everything that depends on the version of JAX.
"""

from .gate.gating import find_heads, find_parts, gated, record_heads
from .gate.selecting import with_parts
from .marker import mark, mark_layer, ungated
from .stage.batches import Batch, Batches
from .stage.source import trace
from .stage.stream import trace_stream

__all__ = [
    "Batch",
    "Batches",
    "find_heads",
    "find_parts",
    "gated",
    "mark",
    "mark_layer",
    "record_heads",
    "trace",
    "trace_stream",
    "ungated",
    "with_parts",
]
