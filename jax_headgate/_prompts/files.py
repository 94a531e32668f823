"""Read a prompt file of any format as numbered records."""

import io
import json
import re
from itertools import islice
from pathlib import Path

from .binary import read_parquet, read_workbook
from .columns import Wanted, key
from .json_files import read_json
from .limits import MAX_BYTES, MAX_LINES, MAX_ROWS
from .rows import Problems, Records
from .tables import read_table, split_roughly

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".parquet", ".xlsx")
_NOT_READ = (".xls", ".xlsm", ".ods", ".numbers", ".arrow", ".pkl", ".pt", ".gz", ".zip")


def read_file(path: Path, wanted: Wanted, encoding: str | None) -> tuple[Records, Problems]:
    """Return a file's records, and the problems of any rows that could not be split into cells."""
    suffix = path.suffix.lower()
    if suffix in _NOT_READ:
        raise ValueError(f"{suffix} files are not read: save it as CSV UTF-8, .xlsx, Parquet or JSON")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise type(error)(f"cannot read the prompt file {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES >> 20} MiB, which is the limit")

    if suffix == ".parquet":
        return read_parquet(data), []
    if suffix == ".xlsx":
        return read_workbook(data, wanted)
    text = _without_fence(_decode(data, encoding))
    if not text.strip():
        raise ValueError("the file is empty")
    if _is_json(text, suffix):
        return list(enumerate(read_json(text), 1)), []
    if suffix == ".txt" and not _is_table(text, wanted):
        return _read_lines(text), []
    return read_table(text, wanted, suffix)


def _decode(data: bytes, encoding: str | None) -> str:
    try:
        # The first bytes tell UTF-8, UTF-16 and UTF-32 apart. We never guess among 8-bit code pages, since a wrong
        # guess would silently change a prompt.
        return data.decode(encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f'{encoding!r} is not an encoding: name one such as `encoding="cp1252"`') from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        expected = encoding or "UTF-8 or UTF-16"
        raise ValueError(
            f"line {line} is not {expected} text (byte {error.object[error.start]:#04x}): save the file as UTF-8, "
            """which Excel calls 'CSV UTF-8', or name its code page, as in `encoding="cp1252"`"""
        ) from None


def _without_fence(text: str) -> str:
    """Remove a Markdown code fence from around a whole file, since its closing line would be read as a prompt."""
    opening = re.match(r"\s*```\w*[ \t]*(?=[\r\n])", text)
    rest = text[opening.end() :].rstrip() if opening else ""
    return rest.removesuffix("```") if rest.endswith(("\n```", "\r```")) else text


def _is_json(text: str, suffix: str) -> bool:
    """Whether a file is JSON, judged by its suffix or else by how its text begins."""
    if suffix in (".json", ".jsonl", ".ndjson"):
        return True
    if suffix in (".csv", ".tsv"):
        return False
    if suffix == ".txt":
        # A line of prose may begin with a bracket too, as `[MASK] is here` does, so the next character must also fit.
        return bool(re.match(r'\s*(\[\s*[\[{"]|\{\s*")', text))
    return bool(re.match(r"\s*[\[{]", text))


def _is_table(text: str, wanted: Wanted) -> bool:
    """Whether a `.txt` file is a table, as Excel saves one, and not lines of prose. A header tells them apart."""
    top = [line for line in split_roughly(text) if any(line)]
    if wanted.is_reference:
        # The columns are those of the main prompts, and say nothing of this file unless its first line has them.
        if top and wanted.header_score(top[0]):
            first_line, _, _ = text.lstrip().partition("\n")
            if len(top[0]) == 1 or "\t" in first_line:
                return True
        if wanted.numbers and all("\t" in line for line in text.splitlines() if line.strip()):
            return True
    elif wanted.pattern or wanted.columns not in ({}, {"prompt": "prompt"}):
        return True
    if any(wanted.header_score(line) > 1 for line in top):
        return True
    # A single known name could be chance, so it counts only if it is `prompt` and on the first line.
    return bool(top) and any(key(cell) in ("prompt", "prompts") for cell in top[0])


def _read_lines(text: str) -> Records:
    """Read each line that is not blank as one prompt, exactly as it is written."""
    lines = list(islice(io.StringIO(text, newline=None), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        raise ValueError(f"there are more than {MAX_LINES:,} lines, which is the limit")
    prompts = (line.removesuffix("\n") for line in lines if line.strip())
    return list(enumerate(islice(prompts, MAX_ROWS + 1), 1))
