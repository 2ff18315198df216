"""Searches a reply with an expression, and says why that has found nothing."""

from contextlib import suppress
from typing import Any

from jmespath.exceptions import JMESPathError
from jmespath.parser import ParsedResult
from jmespath.visitor import TreeInterpreter

_KEYS_SHOWN = 12
_KINDS: dict[type, str] = {dict: "a table", list: "a list", str: "text"}


_INTERPRETER = TreeInterpreter()


def search(expression: ParsedResult, document: dict[str, Any]) -> Any:
    """As the expression's own `search`, which sets up an interpreter each time."""
    return _INTERPRETER.visit(expression.parsed, document)


def mismatch(expression: ParsedResult, document: dict[str, Any]) -> str | None:
    """Say where a reply is not shaped as the expression expects. None if it is."""
    walk = _Walk()
    try:
        walk.visit(expression.parsed, document)
    except JMESPathError:
        walk.problems.append("a function is given a value of the wrong type")
    return walk.problems[0] if walk.problems else None


def reaches_an_item(expression: ParsedResult, document: dict[str, Any]) -> bool:
    """Whether the expression takes an item out of a list, whatever it then finds in that item."""
    walk = _Walk()
    with suppress(JMESPathError):
        walk.visit(expression.parsed, document)
    return walk.reached_an_item


def builds_its_value(expression: ParsedResult) -> bool:
    """Whether the outermost table or list is the expression's own, as in `{text: body.text}`."""
    node: Any = expression.parsed
    while node["type"] in ("subexpression", "pipe"):
        node = node["children"][-1]
    return node["type"] in ("multi_select_dict", "multi_select_list")


class _Walk(TreeInterpreter):
    def __init__(self) -> None:
        super().__init__()
        self.problems: list[str] = []
        self.reached_an_item = False

    def visit_field(self, node: Any, value: Any) -> Any:
        name = node["value"]
        if isinstance(value, dict) and name not in value:
            keys = ", ".join(list(value)[:_KEYS_SHOWN]) + ", ..." * (len(value) > _KEYS_SHOWN)
            self.problems.append(f"there is no {name!r}" + (f", only {keys}" if keys else ""))
        self._expect(dict, value, f"a table with {name!r}")
        return super().visit_field(node, value)

    def visit_index(self, node: Any, value: Any) -> Any:
        self._expect(list, value, "a list")
        item = super().visit_index(node, value)
        self.reached_an_item |= item is not None
        return item

    def visit_projection(self, node: Any, value: Any) -> Any:
        self._expect(list, self.visit(node["children"][0], value), "a list")
        return super().visit_projection(node, value)

    def visit_filter_projection(self, node: Any, value: Any) -> Any:
        self._expect(list, self.visit(node["children"][0], value), "a list")
        return super().visit_filter_projection(node, value)

    def visit_flatten(self, node: Any, value: Any) -> Any:
        self._expect(list, self.visit(node["children"][0], value), "a list")
        return super().visit_flatten(node, value)

    def visit_or_expression(self, node: Any, value: Any) -> Any:
        """One alternative that fits the reply is enough."""
        before, fits = len(self.problems), False
        for child in node["children"]:
            known = len(self.problems)
            self.visit(child, value)
            fits |= len(self.problems) == known
        found = super().visit_or_expression(node, value)
        if fits:
            del self.problems[before:]
        return found

    def _expect(self, kind: type, value: object, wanted: str) -> None:
        if value is not None and not isinstance(value, kind):
            found = _KINDS.get(type(value), "a single value")
            self.problems.append(f"there is {found} in place of {wanted}")
