"""Stored runs, and the page that goes with each."""

from .store import GRAPH, RUN_FILES, TEXTS, load_run, redraw, save_run, stored_files

__all__ = ["GRAPH", "RUN_FILES", "TEXTS", "load_run", "redraw", "save_run", "stored_files"]
