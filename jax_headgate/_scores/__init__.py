"""The result of every analysis."""

from .scores import Scores

__all__ = ["Scores"]
