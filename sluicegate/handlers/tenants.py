"""A handler's `tenants` key: what a tenant may set and see of its tasks over HTTP.

A name such as "options.language" stands for a key inside a parameter or a result. It applies to
each item where the outer value is a list.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic.fields import FieldInfo

from sluicegate.handlers.contract import Handler
from sluicegate.handlers.http.billed import TableHandler
from sluicegate.handlers.http.tables import TenantsTable
from sluicegate.model.errors import BadInput, unknown_name

Names = dict[str, "Names | None"]
"""The keys that are allowed. None allows a key's whole value."""

_RAW = "raw"
"""The field in which a result keeps the provider's own reply."""


class TenantAccess:
    def __init__(self, handler: Handler[Any], table: TenantsTable) -> None:
        """Raises `BadInput` for a name that is wrong, or is not safe to leave to a tenant."""
        if any(name.partition(".")[0] == _RAW for name in table.results):
            raise BadInput(f"tenants.results: {_RAW} is the provider's own reply, and is not shown")
        self._results = _names(table.results)
        if isinstance(handler, TableHandler) and handler.gives_whole_reply and not table.results:
            raise BadInput(
                "tenants.results: list the fields that a tenant may see, since the result is the "
                "provider's whole reply, which may hold a job's id or a price"
            )
        try:
            self._params = _with_aliases(_names(table.params), handler.params_model)
            if isinstance(handler, TableHandler):
                for name in table.params:
                    handler.check_open_to_tenants(name)
        except BadInput as error:
            raise BadInput(f"tenants.params: {error}") from None

    def forbidden_param(self, params: object) -> str | None:
        """The name of the first parameter that a tenant may not set, if there is one."""
        return _first_unlisted(params, self._params, "params")

    def visible_params(self, params: object) -> Any:
        """The application may have set more parameters, such as a system prompt."""
        return _only(params, self._params)

    def shows(self, field: str) -> bool:
        """Whether a tenant sees this part of a result, such as "video.url"."""
        keys, names = field.split("."), self._results
        if not names:
            return keys[0] != _RAW
        for key in keys:
            if key not in names:
                return False
            if (inner := names[key]) is None:
                return True
            names = inner
        return False

    def visible_result(self, result: object) -> Any:
        return _only(result, self._results) if self._results else _without_raw(result)


def _names(dotted: Iterable[str]) -> Names:
    inner: dict[str, list[str]] = {}
    for name in dotted:
        key, _, rest = name.partition(".")
        inner.setdefault(key, []).append(rest)
    return {key: None if "" in rests else _names(rests) for key, rests in inner.items()}


def _with_aliases(names: Names, annotation: object) -> Names:
    """Check the names against the type that holds them, and add each field's other spellings."""
    problem = BadInput(f"{min(names, default='')!r} is inside a parameter that has no keys")
    for kind in _tables_in(annotation):
        if kind is None:
            return names
        try:
            return _fields_of(kind, names)
        except BadInput as error:  # Another member of a union may have these fields.
            problem = error
    raise problem


def _fields_of(model: type[BaseModel], names: Names) -> Names:
    readers: dict[str, list[FieldInfo]] = {}
    for name, field in model.model_fields.items():
        for key in {name, *_aliases(field)}:
            readers.setdefault(key, []).append(field)
    allowed: Names = {}
    for name, inner in names.items():
        match readers.get(name):
            case None if model.model_config.get("extra") == "allow":
                allowed[name] = inner
            case None:
                raise BadInput(unknown_name("parameter", name, readers))
            case [field]:
                spellings = (k for k, by in readers.items() if len(by) == 1 and by[0] is field)
                inside = inner and _with_aliases(inner, field.annotation)
                allowed |= dict.fromkeys(spellings, inside)
            case _:
                raise BadInput(
                    f"{name!r} sets several fields of {model.__name__}, by their aliases"
                )
    return allowed


def _aliases(field: FieldInfo) -> Iterator[str]:
    """The keys that validation reads a field from."""
    alias = field.validation_alias
    for each in alias.choices if isinstance(alias, AliasChoices) else [alias]:
        if each is not None:
            yield str(each.path[0]) if isinstance(each, AliasPath) else each


def _tables_in(annotation: object) -> Iterator[type[BaseModel] | None]:
    """The models that a value of this type, or its items, can be. None is a table with any keys."""
    kind = get_origin(annotation) or annotation
    if isinstance(kind, type) and issubclass(kind, RootModel):
        yield from _tables_in(kind.model_fields["root"].annotation)
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        yield kind
    elif isinstance(kind, type) and issubclass(kind, Mapping):
        yield None
    elif kind is not Literal and (parts := get_args(annotation)):
        for part in parts[:1] if kind is Annotated else parts:
            yield from _tables_in(part)
    elif kind not in (str, int, float, bool, NoneType, Literal, ...):
        yield None


def _first_unlisted(value: object, names: Names | None, path: str) -> str | None:
    if names is None or value is None:
        return None
    found: Iterable[str | None]
    if isinstance(value, dict):
        found = (
            _first_unlisted(item, names[key], f"{path}.{key}")
            if key in names
            else f"{path}.{key[:60]}"
            for key, item in value.items()
        )
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        found = (_first_unlisted(item, names, path) for item in value)
    else:
        return path  # A validator could make any keys of a text or a number.
    return next(filter(None, found), None)


def _only(value: object, names: Names | None) -> Any:
    if names is None:
        return value
    if isinstance(value, dict):
        return {key: _only(item, names[key]) for key, item in value.items() if key in names}
    return [_only(item, names) for item in value] if isinstance(value, list) else None


def _without_raw(result: object) -> Any:
    if isinstance(result, dict):
        return {key: item for key, item in result.items() if key != _RAW}
    return list(map(_without_raw, result)) if isinstance(result, list) else result


def reached_from(key: str, fallbacks: Mapping[str, Sequence[str]]) -> set[str]:
    """The handlers that a task of this one can come to by falling back, and the handler itself."""
    reached, new = set[str](), {key}
    while new:
        reached |= new
        new = {other for each in new for other in fallbacks[each]} - reached
    return reached
