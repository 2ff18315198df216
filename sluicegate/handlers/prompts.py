"""Prompt templates, whose `{name}` stands for one of a task's parameters."""

import re
from collections.abc import Mapping
from typing import Any

from sluicegate.handlers.http.templates import as_text
from sluicegate.model.errors import InvalidInput
from sluicegate.model.files import is_file

_NAME = r"""\w(?:[^{}":,\n]*[^{}":,\s])?"""
"""It may be a column's heading, with spaces. An example of JSON in a prompt does not match."""
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


class Prompt:
    def __init__(self, template: str) -> None:
        self._start, *rest = _PLACEHOLDER.split(template)
        self._pieces = list(zip(rest[::3], rest[1::3], rest[2::3], strict=True))
        """Each placeholder, as an escaped one or a name, with the text that follows it."""
        self.names = list(dict.fromkeys(name for _, name, _ in self._pieces if name))

    @property
    def unfilled(self) -> list[str]:
        """What else stands in braces. It is sent as it is."""
        texts = self._start, *(after for _, _, after in self._pieces)
        return [name for text in texts for name in re.findall(r"\{([^{}]+)\}", text)]

    def apply(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the parameters with `prompt` in place of those that went into it."""
        text = self._start
        for escaped, name, after in self._pieces:
            text += (escaped or _text(name, params.get(name))) + after
        others = {name: given for name, given in params.items() if name not in self.names}
        return others | {"prompt": text}


def _text(name: str, value: object) -> str:
    if value is None:
        raise InvalidInput(f"the prompt needs a value for {{{name}}}")
    if is_file(value):
        raise InvalidInput(f"{{{name}}} is a local file; give it as `file`, not in the text")
    return as_text(value)
