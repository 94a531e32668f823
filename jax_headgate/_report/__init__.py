"""Stored runs, and the page that goes with each."""

from .store import RUN_FILES, load_run, save_run

__all__ = ["RUN_FILES", "load_run", "save_run"]
