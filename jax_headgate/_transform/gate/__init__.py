"""Evaluate a function with a change at each place that was found.

`gating.py` has the public functions. They trace the user's function with `tracing.py`, check their gates with
`tables.py`, and evaluate the jaxpr with `rewrite.py`. `segments.py` divides a `shard_map` at its places, `stateful.py`
passes Flax NNX modules in and out, and `batching.py` lets `vmap` through equations that have no batching rule.

For parts other than heads, which `selecting.py` names, `parts.py` writes the function again with a place on each.
`unrolling.py` makes it one straight jaxpr, and `tagging.py` prepares the edits that `editing.py` carries out. `core.py`
runs attention again on other queries, keys or values. `edges.py` adds the wires of `wires.py`, and `features.py` adds
the dictionaries that `dictionary.py` has checked.

`piece.py` turns any list of equations into a function.
"""
