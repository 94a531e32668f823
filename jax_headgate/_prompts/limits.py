"""The largest prompt set that is read."""

MAX_BYTES = 128 * 2**20
MAX_ROWS = 100_000
MAX_LINES = 2_000_000
"""Checked at empty rows, of which a spreadsheet can export a million."""
MAX_NESTING = 32
MAX_LENGTH = 100_000
"""Of one prompt or answer, in characters or token ids. Below the `csv` module's own limit on a cell."""
MAX_TITLE_LINES = 20


def check_row_count(count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"there are more than {MAX_ROWS:,} rows, which is the limit: use a sample of them")
