"""Text from a model with gated parts. Generation does not use a chain: it is one loop over a key-value cache.

`choice` turns a user's names into gates, and `gating` holds those of each block. `cache` runs the prompts, `decoding`
goes on from there, and `batches` divides the work to fit the memory budget. `texts` decodes the new tokens, and
`checks` refuses what cannot be generated.
"""

from .batches import continuations
from .checks import check_gates, check_question, check_study
from .choice import checked_names, choose_gates, gates_at, parts_named
from .sampling import Sampling
from .texts import Written, checked_stops, write_texts

__all__ = [
    "Sampling",
    "Written",
    "check_gates",
    "check_question",
    "check_study",
    "checked_names",
    "checked_stops",
    "choose_gates",
    "continuations",
    "gates_at",
    "parts_named",
    "write_texts",
]
