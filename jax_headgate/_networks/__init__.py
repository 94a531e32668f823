"""Pretrained networks as pytrees: the layers that all share, and a short file for each family.

A `Network` has one `Tower`, or two if it has an encoder and a decoder. A tower is an embedding and a list of `Block`s,
and `walk` runs one block. A file in `families/` describes a network with the tools of `builder`, and `description`
loads that network's weights.
"""
