"""Recognise token ids that have been written as text, such as `[7150, 6134]`.

A table can hold a list only as text, and such text survives when the table is loaded or converted. Its brackets and
digits would be tokenised, and give a plausible number. But `[1, 2, 3]` is also a fair answer to "Sort [3, 1, 2]:", so
whole columns are judged, with their names and their prompts.
"""

import re
from collections.abc import Sequence
from decimal import Decimal
from numbers import Integral

from .columns import Cell, key
from .limits import MAX_LENGTH
from .literals import NotALiteral, parse_literal

_EAP_IG_COLUMNS = ("correctidx", "incorrectidx")
# NumPy, JAX and PyTorch print their arrays and integers inside calls, as in `tensor([1, 2], device='cuda:0')`.
_CALL = re.compile(r"(?:np\.\w+|[Aa]rray|[Tt]ensor)\(([-\d\s,.\[\]]*)(?:[a-z_]+=[^()]*)?\)")
_GAP = re.compile(r"(?<=[\d\]])\s+(?=[-\d\[])")
_NUMBERS = re.compile(r"[-0-9\s.,;|\[\](){}]+")
_TWO_NUMBERS = re.compile(r"\d\s*,\s*-?\d|\[\s*-?\d")


def is_eap_ig(path: str) -> bool:
    """Whether a column is one of the two in which EAP-IG keeps token ids."""
    return key(path) in _EAP_IG_COLUMNS


def is_named_as_ids(path: str) -> bool:
    """Whether a column has a name such as `answer_id` or `targetIdx`. A classifier's `label_id` holds no tokens."""
    if re.search("label|class", key(path)):
        return False
    return bool(re.search(r"(?:^|[\W_])(?i:idxs?|ids?|index|indices)$|[a-z](?:Idxs?|Ids?|IDs?|Index)$", path.strip()))


def written_ids(cell: Cell) -> list[Cell] | None:
    """Return the list of integers, or of lists of them, that a cell's text spells, or `None` if it spells none.

    >>> [written_ids(text) for text in ("[1, 2]", "[1 2]", "tensor([[1], [2]])", "(1,)", "7", "[a]")]
    [[1, 2], [1, 2], [[1], [2]], [1], [7], None]
    """
    if not isinstance(cell, str) or len(cell) > 10 * MAX_LENGTH:
        return None
    # NumPy may break the line between a long list and its `dtype=`.
    text = _CALL.sub(lambda call: call[1].rstrip().removesuffix(","), cell).strip()
    # pandas writes 7 as 7.0 in a column that has ever had a missing value.
    text = re.sub(r"(?<=\d)\.0\b", "", text).replace("(", "[").replace(")", "]")
    if not re.fullmatch(r"[-0-9\s,\[\]]+", text):
        return None
    text = _GAP.sub(",", text)
    try:
        value = parse_literal(text if text.startswith("[") else f"[{text}]")
    except NotALiteral:
        return None
    if _are_integers(value) or (isinstance(value, list) and value and all(map(_are_integers, value))):
        return value
    return None


def _are_integers(value: Cell) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, int) for item in value)


def with_integers(cell: Cell) -> Cell:
    """Turn whole floats into integers, in a cell and its lists. pandas makes floats of a column that has a gap."""
    if isinstance(cell, list):
        return list(map(with_integers, cell))
    is_whole = isinstance(cell, float | Decimal) and re.fullmatch(r"-?[0-9]+\.0+", str(cell))
    return int(cell) if is_whole else cell


def are_numbers(cells: Sequence[Cell]) -> bool:
    """Whether most of a column's filled `cells` are numbers that would be read as text. A stray cell is outvoted."""
    return 2 * sum(map(_is_numbers, cells)) > len(cells)


def _is_numbers(cell: Cell) -> bool:
    if isinstance(cell, list):
        # A real list of integers is never read as text, and `Cells` decides about it.
        return all(not isinstance(item, Integral | list) and _is_numbers(item) for item in cell)
    text = _CALL.sub(r"\1", str(cell))
    return bool(_NUMBERS.fullmatch(text)) and any(map(str.isdecimal, text))


def spell_id_lists(cells: Sequence[Cell]) -> bool:
    """Whether most of a column's filled `cells` are numbers written as text, with a list of integers among them."""
    has_list = any(isinstance(cell, str) and "[" in cell and written_ids(cell) for cell in cells)
    return has_list and are_numbers(cells)


def are_about_lists(prompts: Sequence[str]) -> bool:
    """Whether most prompts list numbers themselves, so that a list of numbers is a natural answer."""
    return 2 * sum(bool(_TWO_NUMBERS.search(prompt)) for prompt in prompts) > len(prompts)
