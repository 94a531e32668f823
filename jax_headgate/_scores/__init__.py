"""The result of every analysis.

`data` holds the numbers, and `axes` knows what each kind of axis means. An `Analysis` says what is particular to one
kind of result, and takes its usual words from `reading` and `sentences`. `summary`, `table` and `plots` ask the axes
and the analysis, and `scores` puts it all behind one class.
"""

from .analysis import Analysis, Column, EarlierRun, Section, analysis_named, analysis_of, register
from .data import ScoreData
from .drawing import Panel
from .reading import Finding, non_finite
from .scores import Scores

__all__ = [
    "Analysis",
    "Column",
    "EarlierRun",
    "Finding",
    "Panel",
    "ScoreData",
    "Scores",
    "Section",
    "analysis_named",
    "analysis_of",
    "non_finite",
    "register",
]
