"""A step of `mkdocs build`. The examples in docstrings are bare `>>>` lines, which Markdown takes for quotations."""

import re

import griffe


class FenceExamples(griffe.Extension):
    """Put each paragraph of a docstring that begins with `>>>` in a code fence."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
