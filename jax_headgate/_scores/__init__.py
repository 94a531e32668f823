"""The result of every analysis."""

from .reading import non_finite
from .scores import Scores

__all__ = ["Scores", "non_finite"]
