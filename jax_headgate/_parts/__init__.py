"""The parts of a model that can be gated, their names, and the layout of their gates.

Each `Part` sits at one of a block's `points`. A `Selection` says which parts an experiment gates, and a `Layout` has a
row of gates, called a `Layer`, for each of those in each layer. `edges` lays out the gates of edges, and `names` reads
what users write. `features` has a user's dictionary, and `feature_rows` its gates. To add a part, register it in a new
file, and import that file here.
"""

# Parts that are at the same point are gated in this order.
# isort: off
from . import attention as attention
from . import neuron as neuron
from . import stream as stream

# isort: on
from .features import Features
from .layer import Layer, Unit, part_of
from .layout import Layout, count_of, explain_names, parts_in, units_of
from .names import HeadNames, Name, parse_names, position_number, split_names
from .part import Part, all_parts, gateable_parts
from .points import BlockShape, Point
from .selection import EDGES, HEADS_ONLY, NOTHING, PartsArgument, Selection

__all__ = [
    "EDGES",
    "HEADS_ONLY",
    "NOTHING",
    "BlockShape",
    "Features",
    "HeadNames",
    "Layer",
    "Layout",
    "Name",
    "Part",
    "PartsArgument",
    "Point",
    "Selection",
    "Unit",
    "all_parts",
    "count_of",
    "explain_names",
    "gateable_parts",
    "parse_names",
    "part_of",
    "parts_in",
    "position_number",
    "split_names",
    "units_of",
]
