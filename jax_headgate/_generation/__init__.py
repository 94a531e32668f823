"""Text from a model with gated heads. It is no chain, but one loop over a key-value cache, on the same layers.

`cache` runs the prompts, `decoding` goes on from there, and `batches` divides the work to fit the memory budget.
"""

from .batches import check_lengths, checked_gates, continuations
from .sampling import Sampling

__all__ = ["Sampling", "check_lengths", "checked_gates", "continuations"]
