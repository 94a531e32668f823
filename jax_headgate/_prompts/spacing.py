"""Where the space between a prompt and its answer goes."""

import re
import unicodedata

_SPACES = " \N{NO-BREAK SPACE}"

# Thai, Lao, Tibetan, Burmese, Khmer, kana, Han and full-width forms. Korean is written with spaces.
_UNSPACED_SCRIPT = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]"
)
# A straight quote that opens, or a hyphen or slash that is attached to a word.
_OPEN_END = re.compile(r"""(?:^|[\s(\[{=])["'`]$|\w[-/_]$""")


def join(prompt: str, answer: str) -> tuple[str, str]:
    """The prompt without trailing spaces, and the answer with the space that belongs before it.

    Tokenizers attach a space to the word after it, and spreadsheets drop leading spaces. A space that was
    written, on either side, is kept, once. Otherwise one is added where prose would have one.

    >>> join("gave it to", "Mary"), join("gave it to ", "Mary")
    (('gave it to', ' Mary'), ('gave it to', ' Mary'))
    >>> join("the year 17", "33")
    ('the year 17', '33')
    """
    stem = prompt.rstrip(_SPACES)
    if not stem or not answer.strip(_SPACES):
        return stem, answer
    written, word = prompt[len(stem) :], answer.strip(_SPACES)
    if stem.endswith("\n"):
        return stem, written + answer.rstrip(_SPACES)  # Indentation, whose width matters.
    spaced = written or answer[0] in _SPACES or not _attached(stem[-2:], word[0])
    return stem, f" {word}" if spaced else word


def _attached(end: str, first: str) -> bool:
    """Whether text that starts with `first` follows text that ends with `end` without a space."""
    last = end[-1]
    return bool(
        last.isspace()
        or first.isspace()
        or (first.isdigit() and re.search(r"\d\.?$", end))
        or unicodedata.category(first)[0] in "PM"
        or first in "<>=+^`|~"
        or unicodedata.category(last) in ("Ps", "Pi")
        or (unicodedata.category(last) == "Sc" and first.isdigit())
        or _OPEN_END.search(end)
        or _UNSPACED_SCRIPT.search(last + first)
    )
