"""Prompt files to rows, and rows to tokens.

`files` reads a file's records, `layouts` finds their columns, and `read` checks them into `rows`. `samples`
tokenises those for one model, and `study` adds the question that is asked of them.
"""

from .columns import Wanted
from .read import Prompts, read_prompts, read_reference, read_rows
from .rows import Row, refuse_rows
from .spacing import join

__all__ = ["Prompts", "Row", "Wanted", "join", "read_prompts", "read_reference", "read_rows", "refuse_rows"]
