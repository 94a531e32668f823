"""The result of every analysis.

`data` holds the numbers. `axes` knows what each kind of axis means, and `analyses` what each analysis wants said of
it. `reading`, `table` and `plots` ask those two, and `scores` puts it all behind one class.
"""

from .analyses import Analysis, register
from .reading import non_finite
from .scores import Scores

__all__ = ["Analysis", "Scores", "non_finite", "register"]
