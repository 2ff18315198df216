"""Makes up JSON that fits a schema's types, choices and ranges."""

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
                count = min(node.get("minItems", int(depth < _DEEPEST)), 100)
                return [of(node.get("items", {}), depth + 1) for _ in range(count)]
            case "integer" | "number":
                above = node.get("exclusiveMinimum", 0)
                return math.ceil(node.get("minimum", min(above + 1, node.get("maximum", math.inf))))
            case "boolean":
                return chance.random() < 0.5
            case "null":
                return None
        return _FORMATS.get(node.get("format", "")) or chance.choice(_WORDS)

    return of(schema, 0)
