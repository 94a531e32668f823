"""Prompt files to rows, and rows to tokens.

`files` reads a file's records, `layouts` finds their columns, `record` reads the cells of each, and `read` checks them
into `rows`. A `request` adds the question that is asked of them. `preparation` tokenises its rows into `samples` for
one model, which gives a `study`.
"""

from .read import Prompts, read_prompts
from .rows import Row, refuse_rows
from .spacing import join

__all__ = ["Prompts", "Row", "join", "read_prompts", "refuse_rows"]
