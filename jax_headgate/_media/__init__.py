"""Models whose input is not text. They gain nothing from trees of tokens, and so run through the function supplier.

A family gives its network an `ArrayEmbedding`, which names a *medium*. The `Medium` of that name reads each row's cells
into an `Example`, and says which tokens a metric reads. `rows.py` finds the rows, `reading.py` decodes them into
a `MediaStudy`, and `source.py` traces the network on that. To add a medium, register it in a new file, and import that
file here.
"""

from . import images as images
from . import speech as speech
from .medium import Medium, medium_of, reads_text
from .reading import make_media_study
from .source import MediaSource
from .study import MediaStudy

__all__ = ["MediaSource", "MediaStudy", "Medium", "make_media_study", "medium_of", "reads_text"]
