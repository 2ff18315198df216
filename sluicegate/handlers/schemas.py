"""JSON Schemas: made from a table of fields, and cut down to what a vendor can enforce."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from sluicegate.model.errors import unknown_name

Schema = dict[str, Any]

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_TABLES = ("properties", "$defs", "definitions", "patternProperties")
_SINGLES = ("items", "additionalProperties", "not", "if", "then", "else", "contains")
_ENFORCED_BY_ALL = {
    *("type", "enum", "const", "anyOf", "items", "title", "description"),
    *("properties", "required", "additionalProperties", "$defs", "definitions"),
}
_UNSAID = ("$schema", "$id", "$comment", "discriminator")


def schema_of_table(fields: dict[str, Any]) -> Schema:
    """Such as `{"mood": ["good", "bad"], "topics": "list[str]", "age": "int | None"}`."""
    if not fields:
        raise ValueError("a table of fields needs at least one")
    properties = {}
    for name, kind in fields.items():
        try:
            properties[name] = _schema_of(kind)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _schema_of(kind: object) -> Schema:
    match kind:
        case dict():
            return schema_of_table(kind)
        case [dict() | list() as item]:
            return {"type": "array", "items": _schema_of(item)}
        case [str() as only] if only in _TYPES:  # As the only choice, it would be every answer.
            raise ValueError(f'a list holds choices; for many values, write "list[{only}]"')
        case [first, *_] if type(first) in (str, int) and {*map(type, kind)} == {type(first)}:
            return {"type": _TYPES[type(first).__name__], "enum": kind}
        case str():
            if optional := re.fullmatch(r"(.+?) *\| *None", kind):
                return {"anyOf": [_schema_of(optional[1]), {"type": "null"}]}
            if items := re.fullmatch(r"list\[(.+)\]", kind):
                return {"type": "array", "items": _schema_of(items[1])}
            if kind in _TYPES:
                return {"type": _TYPES[kind]}
            raise ValueError(unknown_name("type", kind, [*_TYPES, "list[str]", "str | None"]))
    raise ValueError('write a type such as "str", a list of choices, or a table of fields')


def check_references(schema: Schema) -> None:
    """A reference that leads nowhere would otherwise show only once an answer is paid for."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))
    for node in _nodes(schema):
        try:
            resolver.lookup(node.get("$ref", "#"))
        except Unresolvable:
            raise ValueError(f"the $ref {node['$ref']!r} is not within the schema") from None


def enforceable(schema: Schema, keywords: Collection[str]) -> Schema | None:
    """The schema for a vendor that enforces `keywords` beside the usual ones.

    Other keywords are told to the model in descriptions. Vendors take only an object in which
    each value has a type and each object has fixed keys, so for any other schema this is None.
    """

    def cut_down(node: Schema) -> Schema:
        if "$ref" in node:
            return {"$ref": node["$ref"]}
        node = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
        if "properties" in node:
            # A field with a default loses nothing by being required, which strict modes ask for.
            fields = node["properties"].items()
            filled = [name for name, of in fields if isinstance(of, dict) and "default" in of]
            node["required"] = list(dict.fromkeys([*node.get("required", ()), *filled]))
            node["additionalProperties"] = False
        kept = {key: node[key] for key in node if key in _ENFORCED_BY_ALL or key in keywords}
        if told := {key: node[key] for key in node if key not in (*kept, *_UNSAID)}:
            kept["description"] = f"{kept.get('description', '')} {json.dumps(told)}".strip()
        return _with_children(kept, cut_down)

    if schema.get("type") != "object" or not all(
        map(_is_definite, _nodes(sent := cut_down(schema)))
    ):
        return None
    return sent


def requires_every_field(schema: Schema) -> bool:
    return all({*n.get("properties", ())} <= {*n.get("required", ())} for n in _nodes(schema))


def _is_definite(node: Schema) -> bool:
    kinds = node.get("type", ())
    if "object" in kinds:
        return "properties" in node
    if "array" in kinds:
        return "items" in node
    return bool(node.keys() & {"type", "enum", "const", "anyOf", "$ref"})


def _nodes(schema: Schema) -> Iterator[Schema]:
    """The schema and every schema within it."""
    yield schema
    children: list[Any] = []
    _with_children(schema, children.append)
    for child in children:
        yield from _nodes(child)


def _with_children(schema: Schema, change: Callable[[Schema], Any]) -> Schema:
    def each(child: object) -> Any:
        return change(child) if isinstance(child, dict) else child

    return (
        schema
        | {key: each(schema[key]) for key in _SINGLES if key in schema}
        | {key: list(map(each, schema[key])) for key in _LISTS if key in schema}
        | {key: {n: each(s) for n, s in schema[key].items()} for key in _TABLES if key in schema}
    )
