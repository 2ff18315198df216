"""Prompt templates, whose `{name}` stands for one of a task's parameters."""

import re
from collections.abc import Mapping
from typing import Any

from sluicegate.handlers.http.templates import as_text
from sluicegate.model.errors import InvalidInput
from sluicegate.model.files import is_file

_NAME = r"""\w(?:[^{}"':,\n]*[^{}"':,\s])?"""
"""It may be a column's heading, with spaces. An example of JSON in a prompt does not match."""
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


class Prompt:
    def __init__(self, template: str) -> None:
        self._template = template
        self.names = list(dict.fromkeys(n for _, n in _PLACEHOLDER.findall(template) if n))

    def apply(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the parameters with `prompt` in place of those that went into it."""

        def value(placeholder: re.Match[str]) -> str:
            escaped, name = placeholder.groups()
            if escaped:
                return str(escaped)
            if params.get(name) is None:
                raise InvalidInput(f"the prompt needs a value for {{{name}}}")
            if is_file(params[name]):
                raise InvalidInput(
                    f"{{{name}}} is a local file; give it as `file`, not in the text"
                )
            return as_text(params[name])

        others = {name: given for name, given in params.items() if name not in self.names}
        return others | {"prompt": _PLACEHOLDER.sub(value, self._template)}
