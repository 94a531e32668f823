"""Cut a function into stages at the places that were found, so that the engine can run it.

`source.py` presents the function to the engine, and `stream.py` does so for one whose examples come from `batches.py`.
Both take these steps:

1. `staged.py` traces the function for each batch size, and `cut.py` cuts each trace into stages.
2. `bound.py` binds the stages to arrays. To learn which axis counts examples, `trials.py` runs the function a few
   times, or under a transform `proof.py` reads the jaxpr.
3. `method.py`, `tokens.py` and `labels.py` check the other arguments: the ablation, masks, templates and positions.
   `references.py` computes the means that an ablation needs.
4. `writer.py` writes the chains. `suffixes.py` lets them skip tokens, and `edges.py` moves their gates to edges.

`reader.py`, `projections.py` and `patterns.py` read values for `record` and `attention`. `digests.py` hashes the
examples, which `example_arrays.py` tells from the weights, for results to record.
"""
