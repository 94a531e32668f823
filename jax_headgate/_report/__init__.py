"""Stored runs, and the page that goes with each.

`store` writes and reads a run's folder, and `archive` the file with its numbers. `page` fills the Jinja templates in
`templates/`, with what `effects`, `affected`, `figures`, `graph`, `images` and `tokens` make of a result.
Before that, `folders` takes the author's folders out of the result, with the help of `commands`.
"""

from .store import RUN_FILES, load_run, redraw, save_numbers, save_run, stored_command, stored_files

__all__ = ["RUN_FILES", "load_run", "redraw", "save_numbers", "save_run", "stored_command", "stored_files"]
