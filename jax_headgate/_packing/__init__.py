"""The supplier of chains for pretrained models: tokens to trees, trees to index arrays, and those to steps.

`batching` divides a study's samples. `packer` lays each batch out as a `forest`, and `blocks` says who attends to
whom in it. `forward` writes a pass that runs the functions of `steps` over those arrays, and `writer` makes a chain of
that pass, for `source`.
"""
