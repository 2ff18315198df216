"""Which of a row's fields are its task's options, and which its parameters."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from sluicegate.batch.input.json_rows import parse_value
from sluicegate.batch.input.links import Links
from sluicegate.batch.input.rows import Cell, KnownNames, Unnamed, Unusable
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
        links: Links,
        *,
        legacy: bool = False,
        wanted: Sequence[str] = (),
    ) -> None:
        own = [*wanted, *OPTIONS, "params", *parameters]
        self._wanted = wanted
        self._links = links
        self.chosen = columns is not None or bool(mapping)
        self.known = KnownNames([*own, *filter(None, columns or ()), *mapping.values()])
        self._legacy = legacy and not mapping
        spelling = self.known.spelling
        self._sources = {spelling(name): spelling(name) for name in columns or () if name}
        """For each name in the task, its field's."""
        self._sources |= {KnownNames(own).spelling(to): spelling(of) for to, of in mapping.items()}
        self._renamed = {KnownNames(own).spelling(to) for to in mapping}
        self._flags = {spelling(column): "--map" for column in mapping.values()}
        self.nested = [name for name in mapping if "." in name]
        self._seen: dict[str, str] = {}
        self._sent: dict[str, str] = {}
        self._beside_params: dict[str, None] = {}
        self._uses = lru_cache(100)(self._read_uses)

    def options(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value if type(value) is str else _option(name, _usable(field, value))
            for name, field in self._uses(tuple(fields)).options
            if (value := fields[field]) not in (None, "")
        }

    def params(self, fields: dict[str, Any], *, table: bool, nulls: bool) -> dict[str, Any]:
        """Empty cells and a template's blanks are left out. So is None, unless it is a value."""
        uses = self._uses(tuple(fields)).params
        if table:
            params = {name: cell for name, field in uses if (cell := fields[field])}
        else:
            params = {
                name: fields[field]
                for name, field in uses
                if (nulls or fields[field] is not None)
                and not (name in self._wanted and _is_blank(fields[field]))
            }
        whole = {}
        if "params" in params and not (self.chosen and self._legacy):
            whole = _parsed(_usable("params", params.pop("params")), table)
            if not self.chosen:
                self._beside_params |= dict.fromkeys(params)
                return whole
        for name, field in uses:
            if isinstance(cell := params.get(name), Cell):
                params[name] = _usable(field, self._links.sent(name, field, cell))
        return whole | params

    def all_blank(self, fields: dict[str, Any], *, nulls: bool) -> str | None:
        """Say so if the row has nothing to send."""
        uses = self._uses(tuple(fields)).params
        for _, field in uses:
            if not _is_blank(fields[field]):
                return None
        if not uses:
            return "it has none of the columns that are to be sent" if self.chosen else None
        # A JSON row that is sent whole may mean its nulls.
        if nulls and not (self.chosen or self._wanted):
            return None
        return _empty([field for _, field in uses])

    def lacking(self, fields: dict[str, Any], needed: Collection[str], table: bool) -> str | None:
        """For a row that makes no task, say which blank column is the cause, if one is."""
        uses = dict(self._uses(tuple(fields)).params)
        if not table:  # A JSON row may leave a blank field out.
            uses = {name: name for name in self._wanted} | self._sources | uses
        blank = {name: field for name, field in uses.items() if _is_blank(fields.get(field))}
        if lacking := [field for name, field in blank.items() if name in needed]:
            return _empty(lacking)
        # A task is about a prompt or a document, which any one of several columns may give.
        about = [
            name
            for name in uses
            if name in ("prompt", "messages", *self._wanted) or self._links.is_location(name)
        ]
        if about and blank.keys() >= set(about):
            return _empty([blank[name] for name in about])
        return None

    def named_in(self, names: Iterable[str]) -> list[str]:
        """Those of the names that stand for a column."""
        columns = KnownNames(self._seen.values())
        return [name for name in names if name in columns]

    def sent_besides(self, parameters: Collection[str]) -> list[str]:
        """The columns that are sent under their own names, and are none of these."""
        apart = {*parameters, *self._wanted, *self._renamed, *self._beside_params, "params"}
        return [field for name, field in self._sent.items() if name not in apart]

    def used(self, fields: tuple[str, ...]) -> list[str]:
        uses = self._uses(fields)
        return [field for _, field in (*uses.options, *uses.params)]

    def check_all_found(self) -> None:
        for source in self._sources.values():
            if source not in self._seen:
                problem = unknown_name("column", source, self._seen.values())
                raise BadInput(f"{self._flags.get(source, '--columns')}: {problem}")

    def check_template(self, needed: Collection[str]) -> None:
        """For rows that make no task. A row's own `prompt` or `params` may replace a column."""
        given = {*self._seen, *self._sources}
        missing = [name for name in self._wanted if name in needed and name not in given]
        if missing and self._sent.keys().isdisjoint({"prompt", "params"}.difference(self._wanted)):
            problem = unknown_name("column", missing[0], self._seen.values())
            raise BadInput(f"the prompt needs a value for {{{missing[0]}}}: {problem}")

    @property
    def unused_options(self) -> list[str]:
        """The options that the rows have fields for, which `columns` and `mapping` leave out."""
        if self._legacy or not self.chosen:
            return []
        return [n for n in OPTIONS if n in self._seen and n not in self._sources.values()]

    @property
    def options_by_chance(self) -> str:
        """Beside a template, a table may have columns of these names that mean something else."""
        names = [n for n in OPTIONS[2:] if n in self._seen and self._wanted and not self.chosen]
        if not names:
            return ""
        wanted = ",".join([*(n for n in OPTIONS[:2] if n in self._seen), *self._wanted])
        return (
            f"Taken as options of the tasks: {', '.join(self._seen[name] for name in names)}. "
            f"To have them only pass through, add --columns {wanted!r}"
        )

    def report(self, warn: Callable[[str], None]) -> None:
        """Name the fields that a user may think are used, and that are not, and the reverse."""
        if self.options_by_chance:
            warn(self.options_by_chance)
        if linked := ", ".join(self._links.left_out):
            warn(f"Sent as the words that they show, without their links: {linked}")
        if self._beside_params:
            warn(f"Not sent, as they are outside `params`: {', '.join(self._beside_params)}")
        if unused := [self._seen[name] for name in self.unused_options]:
            warn(
                f"Not taken as options, as --columns and --map leave them out: {', '.join(unused)}"
            )

    def _read_uses(self, fields: tuple[str, ...]) -> _Uses:
        written: dict[str, str] = {}
        twice = {}
        for field in fields:
            if not isinstance(field, Unnamed):
                if (name := self.known.spelling(field)) in written:
                    twice[field] = name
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
        uses = _Uses(
            [(name, field) for name, field in options.items() if name in OPTIONS],
            [(n, f) for n, f in wanted.items() if keeps or n not in OPTIONS or n in self._wanted],
        )
        for _, field in (*uses.options, *uses.params):
            if field in twice:
                raise BadInput(
                    f"two fields mean {twice[field]!r}; remove one, or move it into `params`"
                )
        self._sent |= uses.params
        return uses


def _option(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        raise BadInput(f"{name}: cannot be {json.dumps(value)}")
    if name not in ("id", "tenant", "account"):
        return value
    # Databases export these as numbers, and pandas as floats once one is missing.
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return str(int(value)) if whole or isinstance(value, int) else value


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _empty(columns: Sequence[str]) -> str:
    names = ", ".join(map(repr, columns))
    return f"the column {names} is empty" if len(columns) == 1 else f"the columns {names} are empty"


def _usable(field: str, value: Any) -> Any:
    if isinstance(value, Unusable):
        raise BadInput(f"the column {field!r} {value.why}")
    return str(value) if isinstance(value, Cell) else value


def _parsed(params: Any, table: bool) -> dict[str, Any]:
    try:
        params = parse_value(params) if table else params
    except ValueError as error:
        raise BadInput(f"params: not valid JSON: {error}") from None
    if not isinstance(params, dict):
        raise BadInput('params: must be a JSON object, such as {"url": "https://..."}')
    return dict(params)
