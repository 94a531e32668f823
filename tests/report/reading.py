"""Read a report's text without a browser."""

import html
import re

from jax_headgate._report.page import page


def words(scores, command=None):
    body = page(scores, command).partition("<body>")[2].partition("<script")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def table(scores):
    """Each row of the table of effects, as a dict from heading to text."""
    [written] = re.findall(r'(?s)<table id="effects".*?</table>', page(scores, None))
    headings, *rows = (
        [html.unescape(re.sub("<[^>]*>", "", cell)) for cell in re.findall(r"(?s)<t[dh][ >].*?</t[dh]>", row)]
        for row in re.findall(r"(?s)<tr.*?</tr>", written)
    )
    return [dict(zip(headings, row, strict=True)) for row in rows]
