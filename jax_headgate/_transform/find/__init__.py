"""Find the places in a jaxpr that hold the outputs of attention heads, and number their layers.

Start with `locate.py`, which runs these steps in turn:

1. `flattening.py` turns the jaxpr into the one graph that `graph.py` defines.
2. `attention.py` and `linear.py` find the matrix products whose results are head outputs.
3. `flow.py` and `projection.py` follow each result to its output projection, which shows what the heads are.
   `widths.py` has the steps on the way that change their width, and `mixing.py` notices a norm across them.
4. `views.py` and `examples.py` decide which of the other axes count examples, and which count positions.
5. `marks.py` adds what the user has marked, once `mismarks.py` has checked its layout. `opaque.py` notices calls that
   may hide more attention.
6. `places.py` numbers the layers, and asks `sharing.py` which of them have the same weights. Inside a `shard_map`,
   `devices.py` says whether the devices divide examples, positions or heads.

These steps follow axes through operations with `axes.py`, `pieces.py`, `shards.py` and `sizes.py`.

Other parts are looked for only when they are asked for. That search starts in `layers.py`: `vectors.py` finds the
queries, keys and values, `stream.py` finds the residual stream and the MLP, and `wiring.py` checks that there are
edges. They carry the heads' axes to those values with `units.py`.

`fingerprint.py` compares equations within one process, and `signature.py` hashes them for stored runs. `locations.py`
and `unclear.py` write parts of error messages.
"""
