"""Turning the rows of a task file into checked tasks."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sluicegate.batch.input.json_rows import parse_value
from sluicegate.batch.input.reading import read_rows
from sluicegate.batch.input.rows import KnownNames, Row
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.errors import BadInput, InvalidTask, describe_invalid, unknown_name
from sluicegate.model.records import TaskSpec
from sluicegate.model.usage import Usage

OPTIONS = ("id", "tenant", "account", "priority", "delay", "timeout")
_MOST_PROBLEMS = 5


@dataclass(frozen=True)
class Entry:
    """A row and its task."""

    fields: dict[str, Any]
    """The row as it was written."""
    spec: TaskSpec
    """Its `id` is the row's own, or else derived."""
    has_id: bool
    content: str
    """A digest of what would be paid for: handler, tenant and parameters."""
    estimate: Usage


@dataclass
class TaskFile:
    path: Path
    handler: str
    catalog: Catalog
    warn: Callable[[str], None]
    encoding: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Options for the rows that do not have their own."""
    columns: Sequence[str] | None = None
    """The fields that are parameters, if not all."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Parameters for every row."""

    def __post_init__(self) -> None:
        if self.handler not in self.catalog.handlers:
            raise InvalidTask(unknown_name("handler", self.handler, self.catalog.handlers))
        model = self.catalog.handlers[self.handler].params_model
        parameters = (info.alias or name for name, info in model.model_fields.items())
        self._known = KnownNames([*OPTIONS, "params", *parameters, *(self.columns or ())])
        self._columns = self.columns and [self._known.spelling(name) for name in self.columns]
        self._names: dict[str, None] = {}
        self._beside_params: dict[str, None] = {}

    def __iter__(self) -> Iterator[Entry]:
        """Yield the good rows, and then raise BadInput if there were bad ones.

        So nothing may be started before the iteration has ended.
        """
        problems: list[str] = []
        try:
            yield from self._entries(problems)
        except BadInput as error:
            problems.append(str(error))
        if problems:
            raise BadInput(f"{self.path}: {'. Also '.join(problems)}")
        if self._beside_params:
            self.warn(f"Not sent, as they are outside `params`: {', '.join(self._beside_params)}")

    def _entries(self, problems: list[str]) -> Iterator[Entry]:
        rows, table = read_rows(self.path, self.encoding, self._known, self.warn)
        occurrences: Counter[str] = Counter()
        places: dict[str | None, str] = {}
        for row in rows:
            try:
                entry = self._entry(row, table, occurrences)
                if entry.spec.id in places:
                    first = places[entry.spec.id]
                    raise BadInput(f"the id {entry.spec.id!r} is on {first} too; change one")
            except BadInput as error:
                problems.append(f"{row.place}: {error}")
                # In a table, a column that is missing from one row is missing from all.
                if table:
                    self._check_columns()
                if len(problems) == _MOST_PROBLEMS:
                    return
            else:
                places[entry.spec.id] = row.place
                yield entry
        if not places and not problems:
            raise BadInput("there are no rows")
        self._check_columns()

    def _check_columns(self) -> None:
        for name in self._columns or ():
            if name not in self._names:
                raise BadInput(f"--columns: {unknown_name('column', name, self._names)}")

    def _entry(self, row: Row, table: bool, occurrences: Counter[str]) -> Entry:
        fields = self._respelled(row)
        if table:
            fields = {name: cell for name, cell in fields.items() if cell}
        options = {name: _option(name, fields.get(name)) for name in OPTIONS}
        options = {name: value for name, value in options.items() if value is not None}
        params = self._params(fields, table)
        if table and not params and self._names.keys() - OPTIONS and "params" not in fields:
            raise BadInput("all its parameters are empty; fill them in or delete the row")
        params |= self.constants
        defaults = {name: value for name, value in self.defaults.items() if value is not None}
        if "delay" in options:
            defaults.pop("at", None)
        try:
            spec = TaskSpec(handler=self.handler, params=params, **(defaults | options))
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            typed = f" (it is {str(options[name])[:60]!r})" if name in options else ""
            raise InvalidTask(describe_invalid(error) + typed) from None
        # The parameters as written: a model's defaults may change from one release to the next.
        content = digest(self.handler, spec.tenant, params)
        if spec.id is None:
            occurrences[content] += 1
            spec.id = f"{content}-{occurrences[content]}"
        spec, (estimate, _) = self.catalog.check_and_estimate(spec)
        return Entry(row.fields, spec, "id" in options, content, estimate)

    def _respelled(self, row: Row) -> dict[str, Any]:
        fields = {}
        for written, value in row.fields.items():
            name = self._known.spelling(written)
            if name in fields:
                raise BadInput(f"two fields mean {name!r}; remove one, or move it into `params`")
            fields[name] = value
            self._names[name] = None
        return fields

    def _params(self, fields: dict[str, Any], table: bool) -> dict[str, Any]:
        if self._columns:
            return {name: fields[name] for name in self._columns if name in fields}
        others = {name: value for name, value in fields.items() if name not in OPTIONS}
        if "params" not in others:
            return others
        params = others.pop("params")
        self._beside_params |= dict.fromkeys(others)
        try:
            params = parse_value(params) if table else params
        except ValueError as error:
            raise BadInput(f"params: not valid JSON: {error}") from None
        if not isinstance(params, dict):
            raise BadInput('params: must be a JSON object, such as {"url": "https://..."}')
        return dict(params)


def _option(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        raise BadInput(f"{name}: cannot be {json.dumps(value)}")
    # Databases export numbered ids, tenants and accounts as numbers.
    if name in ("id", "tenant", "account") and isinstance(value, int):
        return str(value)
    return None if value == "" else value


def digest(*values: Any) -> str:
    """Ids are made of this, so changing it would bill every file that is submitted again."""
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]
