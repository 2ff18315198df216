"""Builds a deployment's handlers from its configuration and its Python code."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from sluicegate.handlers.configured import ATTRIBUTES, Configured
from sluicegate.handlers.contract import Handler
from sluicegate.handlers.credentials import Credentials
from sluicegate.handlers.folder import Folder
from sluicegate.handlers.http.tables import DirectTable, HttpTable, Settings
from sluicegate.handlers.output import read_output
from sluicegate.handlers.presets import apply_preset
from sluicegate.handlers.renewal import KeySource
from sluicegate.model.config import Config
from sluicegate.model.errors import ConfigError, describe_invalid, unknown_name
from sluicegate.model.records import Name

T = TypeVar("T", bound=Settings)

_DESCRIBING = {"preset", *HttpTable.model_fields, *DirectTable.model_fields} - {
    *Settings.model_fields
}


def load_handlers(
    config: Config,
    extra: Iterable[Handler[Any]] = (),
    credentials: Credentials | None = None,
    folder: Folder | None = None,
) -> dict[str, Handler[Any]]:
    """Return every handler by its key: those in `imports`, in `extra` and in the file's tables.

    `credentials` is told of each key that a `credential` function issues.
    """
    sources = [(f"imports: {name}", load_object(name, config)) for name in config.imports]
    handlers: dict[str, Handler[Any]] = {}
    for origin, source in [*sources, ("handlers", extra)]:
        for handler in _instances(source, origin):
            _validate(handler)
            if handlers.setdefault(handler.key, handler) is not handler:
                raise ConfigError(f"{origin}: two handlers have the key {handler.key!r}")
    for key, table in config.handlers.items():
        handlers[key] = _from_table(
            key,
            table,
            handlers.get(key),
            config,
            credentials or Credentials(),
            folder or Folder(config.files),
        )
    for key, handler in handlers.items():
        for other in handler.fallback:
            if other not in handlers.keys() - {key}:
                problem = unknown_name("handler", other, handlers.keys() - {key})
                raise ConfigError(f"handlers.{key}.fallback: {problem}")
    return handlers


def load_object(name: str, config: Config) -> object:
    """Import "module:attribute", from the installed packages or from beside the configuration."""
    if ":" not in name:
        raise ConfigError(f'{name!r} must be written as "module:name"')
    if config.path and str(config.path.parent) not in sys.path:
        sys.path.append(str(config.path.parent))
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise ConfigError(f"cannot import {name!r}: {type(error).__name__}: {error}") from error


def _instances(source: object, origin: str) -> Iterator[Handler[Any]]:
    for item in source if isinstance(source, Iterable) else [source]:
        if isinstance(item, type) and issubclass(item, Handler):
            try:
                item = item()
            except Exception as error:
                raise ConfigError(f"{origin}: cannot create {item!r}: {error}") from error
        if not isinstance(item, Handler):
            raise ConfigError(
                f"{origin}: expected a Handler or a list of them, not {type(item).__name__}"
            )
        yield item


def _validate(handler: Handler[Any]) -> None:
    name = type(handler).__name__
    try:
        TypeAdapter(Name).validate_python(getattr(handler, "key", None))
    except ValidationError as error:
        raise ConfigError(describe_invalid(error, name, "key")) from None
    _parse(Settings, {field: getattr(handler, field) for field in ATTRIBUTES}, name)
    model: object = handler.params_model
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ConfigError(f"{name}.params_model must be a pydantic model")
    for method in ("prepare", "submit", "poll", "find", "probe", "cancel"):
        if not inspect.iscoroutinefunction(getattr(handler, method)):
            raise ConfigError(f"{name}.{method} must be defined with `async def`")
    if handler.direct and handler.can_find:
        raise ConfigError(f"{name} has find but no poll, so it could not follow a job it found")


def _from_table(
    key: str,
    table: Mapping[str, Any],
    handler: Handler[Any] | None,
    config: Config,
    credentials: Credentials,
    files: Folder,
) -> Handler[Any]:
    where = f"handlers.{key}"
    describing = table.keys() & _DESCRIBING
    if handler and describing:
        raise ConfigError(f"{where}.{min(describing)}: a Python handler has this key already")
    settings: Settings
    if handler:
        settings = _parse(Settings, table, where)
    elif describing:
        kind, table = apply_preset(table, where)
        folder = config.path.parent if config.path else Path()
        outputs = partial(read_output, folder=folder, load=partial(load_object, config=config))
        settings = _parse(kind.table_model, table, where, {"read_output": outputs})
        handler = kind(key, settings, allow_private=config.allow_private_urls)
    else:
        _parse(Settings, table, where)
        raise ConfigError(
            f"{where}: no Python handler has this key; name one in `imports`, "
            "or give the table a preset, or base_url with submit and poll or with call"
        )
    hook = load_function(settings.prepare, f"{where}.prepare", config)
    issuer = load_function(settings.credential, f"{where}.credential", config)
    keys = KeySource(issuer, credentials) if issuer else None
    return Configured(handler, settings, files, hook, keys)


def load_function(name: str | None, where: str, config: Config) -> Callable[..., Any] | None:
    if not name:
        return None
    if not callable(function := load_object(name, config)):
        raise ConfigError(f"{where}: {name!r} is not a function")
    return function


def _parse(model: type[T], table: Mapping[str, Any], where: str, context: object = None) -> T:
    try:
        return model.model_validate(table, context=context)
    except ValidationError as error:
        raise ConfigError(describe_invalid(error, where)) from None
