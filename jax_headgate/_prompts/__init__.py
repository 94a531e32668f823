"""Prompt files to rows, and rows to tokens."""

from .read import Prompts, read_prompts
from .rows import Row, refuse_rows
from .spacing import join

__all__ = ["Prompts", "Row", "join", "read_prompts", "refuse_rows"]
