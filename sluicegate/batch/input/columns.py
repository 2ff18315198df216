"""Which of a row's fields are its task's options, and which its parameters."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from sluicegate.batch.input.json_rows import parse_value
from sluicegate.batch.input.rows import KnownNames, Unnamed, Unusable
from sluicegate.model.errors import BadInput, unknown_name

OPTIONS = ("id", "tenant", "account", "priority", "delay", "timeout")
_BESIDE_A_TEMPLATE = (*OPTIONS, "params", "file")


class _Uses(NamedTuple):
    """Pairs of a name in the task and the field that gives its value."""

    options: list[tuple[str, str]]
    params: list[tuple[str, str]]


class Columns:
    """Without `columns` or `mapping` every field is used, and with either only those named.

    A prompt's template also names fields, the `wanted` ones, and so leaves out the others.
    With `legacy`, a field that has an option's name is always that option, as in release 0.1.
    """

    def __init__(
        self,
        parameters: Iterable[str],
        columns: Sequence[str] | None,
        mapping: Mapping[str, str],
        *,
        legacy: bool = False,
        wanted: Sequence[str] = (),
    ) -> None:
        own = [*wanted, *OPTIONS, "params", *parameters]
        self._wanted = wanted
        self.chosen = columns is not None or bool(mapping)
        self.known = KnownNames([*own, *filter(None, columns or ()), *mapping.values()])
        self._legacy = legacy and not mapping
        spelling = self.known.spelling
        self._sources = {spelling(name): spelling(name) for name in columns or () if name}
        """For each name in the task, its field's."""
        self._sources |= {KnownNames(own).spelling(to): spelling(of) for to, of in mapping.items()}
        self._flags = {spelling(column): "--map" for column in mapping.values()}
        self.nested = [name for name in mapping if "." in name]
        self._seen: dict[str, str] = {}
        self._beside_params: dict[str, None] = {}
        self._uses = lru_cache(100)(self._read_uses)

    def split(
        self, fields: dict[str, Any], *, table: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a row's options and its parameters. A table's empty cells are left out."""
        uses = self._uses(tuple(fields))
        if table:
            options = {name: cell for name, field in uses.options if (cell := fields[field])}
            params = {name: cell for name, field in uses.params if (cell := fields[field])}
            if Unusable in map(type, fields.values()):
                for _, field in (*uses.options, *uses.params):
                    if isinstance(cell := fields[field], Unusable):
                        raise BadInput(f"the column {field!r} {cell.why}")
            if not params and (uses.params or self.chosen):
                raise BadInput("all its parameters are empty; fill them in or delete the row")
        else:
            given = ((name, fields[field]) for name, field in uses.options)
            options = {
                name: _option(name, value) for name, value in given if value not in (None, "")
            }
            params = {name: fields[field] for name, field in uses.params}
            if not params and self.chosen:
                raise BadInput("it has none of the fields that are to be sent")
        if "params" in params and not (self.chosen and self._legacy):
            whole = _parsed(params.pop("params"), table)
            if self.chosen:
                return options, whole | params
            self._beside_params |= dict.fromkeys(params)
            return options, whole
        return options, params

    def used(self, fields: tuple[str, ...]) -> list[str]:
        uses = self._uses(fields)
        return [field for _, field in (*uses.options, *uses.params)]

    def check_all_found(self) -> None:
        for source in self._sources.values():
            if source not in self._seen:
                problem = unknown_name("column", source, self._seen.values())
                raise BadInput(f"{self._flags.get(source, '--columns')}: {problem}")

    @property
    def unused_options(self) -> list[str]:
        """The options that the rows have fields for, which `columns` and `mapping` leave out."""
        if self._legacy or not self.chosen:
            return []
        return [n for n in OPTIONS if n in self._seen and n not in self._sources.values()]

    def report(self, warn: Callable[[str], None]) -> None:
        """Name the fields that a user may think are used, and that are not."""
        if self._beside_params:
            warn(f"Not sent, as they are outside `params`: {', '.join(self._beside_params)}")
        if unused := [self._seen[name] for name in self.unused_options]:
            warn(
                f"Not taken as options, as --columns and --map leave them out: {', '.join(unused)}"
            )

    def _read_uses(self, fields: tuple[str, ...]) -> _Uses:
        written: dict[str, str] = {}
        for field in fields:
            if not isinstance(field, Unnamed):
                if (name := self.known.spelling(field)) in written:
                    raise BadInput(
                        f"two fields mean {name!r}; remove one, or move it into `params`"
                    )
                written[name] = field
        self._seen |= written
        used = written
        if self.chosen:
            used = {name: written[of] for name, of in self._sources.items() if of in written}
        elif self._wanted:
            used = {name: field for name, field in written.items() if name in _BESIDE_A_TEMPLATE}
        wanted = {name: written[name] for name in self._wanted if name in written} | used
        options = written | used if self._legacy else used
        keeps = self.chosen and self._legacy
        return _Uses(
            [(name, field) for name, field in options.items() if name in OPTIONS],
            [(n, f) for n, f in wanted.items() if keeps or n not in OPTIONS or n in self._wanted],
        )


def _option(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        raise BadInput(f"{name}: cannot be {json.dumps(value)}")
    # Databases export numbered ids, tenants and accounts as numbers.
    return str(value) if name in ("id", "tenant", "account") and isinstance(value, int) else value


def _parsed(params: Any, table: bool) -> dict[str, Any]:
    try:
        params = parse_value(params) if table else params
    except ValueError as error:
        raise BadInput(f"params: not valid JSON: {error}") from None
    if not isinstance(params, dict):
        raise BadInput('params: must be a JSON object, such as {"url": "https://..."}')
    return dict(params)
