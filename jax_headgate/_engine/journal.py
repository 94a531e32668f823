"""Finished pieces of work, kept on disk so that an interrupted run can go on."""

import hashlib
import io
import sqlite3
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


def digest(*parts: Any) -> bytes:
    """A name for a piece of work, from arrays and plain values."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(repr((part.shape, part.dtype)).encode())
            state.update(np.ascontiguousarray(part).data)
        else:
            state.update(repr(part).encode())
    return state.digest()


class Journal:
    """Arrays by `digest`. Whoever opens one answers for its belonging to this experiment.

    Analyses are deterministic, so a rerun asks for the same pieces in the same order, and replays them.
    """

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        # The write-ahead log survives a kill without a flush for each entry. An exclusive lock keeps a
        # second run out, and lets the log work on network file systems.
        self._database.executescript(
            "pragma busy_timeout = 0; pragma locking_mode = exclusive; pragma journal_mode = wal;"
            "pragma synchronous = normal; create table if not exists done (key blob primary key, arrays blob)"
        )

    def get(self, key: bytes) -> list[np.ndarray] | None:
        with self._lock:
            row = self._database.execute("select arrays from done where key = ?", (key,)).fetchone()
        return None if row is None else list(np.load(io.BytesIO(row[0])).values())

    def put(self, key: bytes, arrays: Sequence[np.ndarray]) -> None:
        data = io.BytesIO()
        np.savez(data, *arrays)
        with self._lock:
            self._database.execute("insert or replace into done values (?, ?)", (key, data.getvalue()))

    def close(self) -> None:
        self._database.close()
