"""Say early how long a long run will take. Unlike a progress bar, this reaches a log file too."""

import logging
import threading
from time import monotonic

import jax

# The pace is measured over this many seconds and pieces of work, after the first pieces have compiled the programs.
_SECONDS_MEASURED, _PIECES_MEASURED, _PIECES_IGNORED = 4, 6, 2
_WORTH_SAYING = 60


class Forecast:
    def __init__(self, label: str, total: float) -> None:
        """With no `label`, it says nothing."""
        self._label, self._left = label if jax.process_index() == 0 else "", total
        self._latest = monotonic()
        self._pieces: list[tuple[float, float]] = []
        """The seconds and the amount of each."""
        self._lock = threading.Lock()

    def add(self, amount: float, recalled: bool) -> None:
        """Count finished work. What was `recalled` from an earlier run says nothing of the pace."""
        with self._lock:
            now = monotonic()
            self._left -= amount
            if self._label and not recalled:
                self._pieces.append((now - self._latest, amount))
                self._consider(self._pieces[_PIECES_IGNORED:])
            self._latest = now

    def _consider(self, pieces: list[tuple[float, float]]) -> None:
        if len(pieces) < _PIECES_MEASURED or sum(seconds for seconds, _ in pieces) < _SECONDS_MEASURED:
            return
        # A piece that had to compile takes far longer than its like, so the slowest third is left out.
        usual = sorted(pieces, key=lambda piece: piece[0] / piece[1])[: 2 * len(pieces) // 3]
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
