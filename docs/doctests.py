"""A Griffe extension that fences the examples in docstrings. Markdown would take their `>>>` for nested quotations."""

import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)  # it ends at a blank line


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
