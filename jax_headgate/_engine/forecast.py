"""Say early how long a long run will take. Unlike a progress bar, this reaches a log file too."""

import logging
import threading
from statistics import median
from time import monotonic

import jax

# The pace is measured over this many pieces of work, after the first have compiled the programs.
_PIECES_MEASURED, _PIECES_IGNORED = 6, 2
# Threads often finish together. A piece is all that finishes in at least this many seconds, so that they count as one.
_SHORTEST_PIECE = 1
_WORTH_SAYING = 60


class Forecast:
    def __init__(self, label: str, total: float) -> None:
        """With no `label`, it says nothing."""
        self._label, self._left = label if jax.process_index() == 0 else "", total
        self._began, self._amount = monotonic(), 0.0
        """Of the present piece."""
        self._pieces: list[tuple[float, float]] = []
        """The seconds and the amount of each."""
        self._lock = threading.Lock()

    def add(self, amount: float, recalled: bool) -> None:
        """Count finished work. What was `recalled` from an earlier run says nothing of the pace."""
        with self._lock:
            now = monotonic()
            self._left -= amount
            self._amount += amount
            if recalled or now - self._began >= _SHORTEST_PIECE:
                if self._label and not recalled:
                    self._pieces.append((now - self._began, self._amount))
                    self._consider(self._pieces[_PIECES_IGNORED:])
                self._began, self._amount = now, 0.0

    def _consider(self, pieces: list[tuple[float, float]]) -> None:
        if len(pieces) < _PIECES_MEASURED:
            return
        # A piece that had to compile takes far longer than its like.
        typical = median(seconds / amount for seconds, amount in pieces)
        usual = [(seconds, amount) for seconds, amount in pieces if seconds / amount <= 3 * typical]
        seconds = self._left * sum(seconds for seconds, _ in usual) / sum(amount for _, amount in usual)
        if seconds > _WORTH_SAYING:
            logging.getLogger("jax_headgate").warning("%s: about %s to go", self._label, _duration(seconds))
        self._label = ""


def _duration(seconds: float) -> str:
    """
    >>> _duration(70), _duration(420), _duration(9000)
    ('70 seconds', '7 minutes', '2.5 hours')
    """
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
