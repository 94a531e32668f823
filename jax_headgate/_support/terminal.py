"""Keep control characters in users' files, names and generated texts from acting on a terminal."""

import re

# These are the C0 and C1 controls, the separators of lines and paragraphs, and the marks that reorder the text around
# them. Joiners and wide spaces are ordinary in many scripts, so they stay.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def inert_line(text: str) -> str:
    r"""Write each control character, line breaks included, as its Python escape.

    >>> print(inert_line("red\x1b[31m\né"))
    red\x1b[31m\né
    """
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def inert_lines(text: str) -> str:
    """Write each control character as its Python escape, but keep the line breaks."""
    return "\n".join(map(inert_line, text.split("\n")))


def make_inert(error: BaseException) -> None:
    """Rewrite the messages of an error and of its causes, since a traceback prints them as they are."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        # A `KeyError` holds a key, which it shows with `repr`.
        if not isinstance(link, KeyError):
            link.args = tuple(inert_lines(part) if isinstance(part, str) else part for part in link.args)
        link = link.__cause__ or link.__context__
