"""One file for each question that can be asked of an `Experiment`."""

from .ablate import ablate
from .circuit import circuit
from .pairs import pairs
from .pruning import least_important
from .rank import rank
from .shapley import shapley
from .sweep import sweep

__all__ = ["ablate", "circuit", "least_important", "pairs", "rank", "shapley", "sweep"]
