"""Makes up JSON that fits a schema's types, choices, ranges and lengths."""

import math
import random
from functools import reduce
from operator import getitem
from typing import Any

_FORMATS = {"date": "2027-01-02", "date-time": "2027-01-02T03:04:05Z", "email": "a@example.com"}
_WORDS = ("price", "quality", "delivery", "service")
_DEEPEST = 8
"""Below this, lists are empty and the last alternative is taken, so that recursion ends."""


def sample(schema: dict[str, Any], chance: random.Random) -> Any:
    def of(node: dict[str, Any], depth: int) -> Any:
        if "$ref" in node:
            return of(reduce(getitem, node["$ref"].split("/")[1:], schema), depth + 1)
        if options := node.get("anyOf") or node.get("oneOf"):
            return of(options[0 if depth < _DEEPEST else -1], depth + 1)
        if "const" in node or "enum" in node:
            return chance.choice(node.get("enum") or [node["const"]])
        kind = node.get("type")
        match kind[0] if isinstance(kind, list) else kind:
            case "object":
                return {
                    key: of(item, depth + 1) for key, item in node.get("properties", {}).items()
                }
            case "array":
                if "prefixItems" in node:
                    return [of(item, depth + 1) for item in node["prefixItems"]]
                count = min(node.get("minItems", int(depth < _DEEPEST)), 100)
                return [of(node.get("items", {}), depth + 1) for _ in range(count)]
            case "integer" | "number" as numeric:
                return _number(node, whole=numeric == "integer")
            case "boolean":
                return chance.random() < 0.5
            case "null":
                return None
        word = chance.choice(_WORDS).ljust(node.get("minLength", 0), ".")
        return _FORMATS.get(node.get("format", "")) or word[: node.get("maxLength")]

    return of(schema, 0)


def _number(node: dict[str, Any], *, whole: bool) -> float:
    """The middle of its range, or else close to its one bound."""
    high = node.get("maximum", node.get("exclusiveMaximum"))
    low = node.get("minimum", node.get("exclusiveMinimum", 0 if high is None else min(0, high - 2)))
    middle: float = (low + (low + 2 if high is None else high)) / 2
    if not (step := node.get("multipleOf", int(whole))):
        return middle
    steps = (math.ceil if "exclusiveMinimum" in node else math.floor)(middle / step)
    multiple: float = max(steps, math.ceil(low / step)) * step
    return multiple
