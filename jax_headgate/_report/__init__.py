"""Stored runs, and the page that goes with each."""

from .store import RUN_FILES, load_run, save_run, stored_files

__all__ = ["RUN_FILES", "load_run", "save_run", "stored_files"]
