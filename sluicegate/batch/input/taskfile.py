"""Turning the rows of a task file, or the files of a folder, into checked tasks."""

import hashlib
import json
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AnyUrl, HttpUrl, ValidationError

from sluicegate.batch.input.columns import Columns
from sluicegate.batch.input.folder_rows import FIELD, folder_rows
from sluicegate.batch.input.links import Links
from sluicegate.batch.input.memory_rows import memory_rows
from sluicegate.batch.input.reading import read_rows
from sluicegate.batch.input.rows import Hints, Row, Rows
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.chat import MORE_FIELDS, ChatRequest
from sluicegate.handlers.contract import mentions
from sluicegate.handlers.folder import Folder, refuse_paths_as_text
from sluicegate.handlers.http.billed import TableHandler
from sluicegate.handlers.prompts import Prompt
from sluicegate.model.errors import BadInput, InvalidTask, describe_invalid
from sluicegate.model.files import KEY, by_content, files_in
from sluicegate.model.params import strings_in
from sluicegate.model.records import TaskSpec
from sluicegate.model.units import counted
from sluicegate.model.usage import Usage

_MOST_PROBLEMS = 5
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


class Entry(NamedTuple):
    """A row and its task."""

    fields: dict[str, Any]
    """The row as it was written."""
    task: dict[str, Any]
    """The fields of `spec`, which are quicker to store."""
    has_id: bool
    content: str
    """A digest of what would be paid for: handler, tenant and parameters."""
    estimate: Usage
    skipped: str | None = None
    """Why the row is not to be sent. Its `estimate` is then empty."""

    @property
    def spec(self) -> TaskSpec:
        """Its `id` is the row's own, or else derived."""
        return TaskSpec.model_construct(**self.task)


@dataclass
class TaskFile:
    path: Path | None
    """None takes `records` for rows, or else the files of `dir`."""
    handler: str
    catalog: Catalog
    warn: Callable[[str], None]
    encoding: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Options for the rows that do not have their own."""
    columns: Sequence[str] | None = None
    """The fields to use under their own names. With `no_header`, every column's name."""
    mapping: Mapping[str, str] = field(default_factory=dict)
    """For a parameter or an option, the field to use."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Parameters for every row."""
    prompt: Prompt | None = None
    """Makes each row's `prompt` here, so that a worker need not know the template."""
    sheet: str | None = None
    separator: str | None = None
    """Once the file has been read, the one that it has."""
    no_header: bool = False
    dir: Path | None = None
    """Where the paths of local files start, if not at the configuration's `files`."""
    glob: str = "*"
    leave_out: Collection[Path] = ()
    legacy: bool = False
    """Release 0.1 began the batch, and its rows must give the tasks that they gave then."""
    records: Iterable[Mapping[str, Any]] | None = None
    """Rows in memory. Their entries have no `fields`, and come one for each, in order."""
    include_hidden: bool = False
    """Also send the rows that a workbook hides or filters out."""
    has_files: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        handler = self._handler = self.catalog.handler(self.handler)
        fields = {i.alias or name: i for name, i in handler.params_model.model_fields.items()}
        if self.prompt and "prompt" not in fields:
            raise BadInput(f"--prompt: handler {self.handler!r} takes no prompt")
        template = self.prompt or handler.prompt
        wanted, self._unfilled = (template.names, template.unfilled) if template else ([], [])
        self._file_params = handler.file_params
        self._caveats: set[str] = set()
        self._skipped = _Skipped()
        required = (name for name, info in fields.items() if info.is_required())
        self._needed = {*wanted, *required}.difference(self.constants)
        root = self.catalog.config.files
        self._start = self.dir or root or (self.path.parent if self.path else Path())
        urls = (
            n for n, i in fields.items() for t in (AnyUrl, HttpUrl) if mentions(i.annotation, t)
        )
        self._columns = Columns(
            [*fields, *self._file_params],
            self.columns,
            self.mapping,
            Links({*urls, *self._file_params}, wanted, self._start),
            legacy=self.legacy,
            wanted=wanted,
        )
        self._numbers = [
            *("priority", "delay", "timeout", *handler.estimator.counted_params),
            *(
                n
                for n, i in fields.items()
                for t in (int, float, Decimal)
                if mentions(i.annotation, t) and n not in wanted
            ),
        ]
        self._defaults = {name: value for name, value in self.defaults.items() if value is not None}
        within = self.dir.absolute() if self.dir else ""
        self._folder = Folder(root, within, handler.check_size, private=False)

    def __iter__(self) -> Iterator[Entry]:
        """Yield the good rows, and then raise BadInput if there were bad ones.

        So nothing may be started before the iteration has ended.
        """
        places: dict[str, list[str]] = {}
        try:
            yield from self._entries(places)
        except BadInput as error:
            places[str(error)] = []
        if places:
            problems = (f"{', '.join(at)}: {what}" if at else what for what, at in places.items())
            source = f"{self.path or self.dir}: " if self.records is None else ""
            said = source + ". Also ".join(problems), self._columns.options_by_chance
            raise BadInput(". ".join(filter(None, said)))
        self._columns.report(self.warn)
        for note in (*self._surprises(), *self._skipped.notes(), *sorted(self._caveats)):
            self.warn(note)

    def refuse_unsure_ids(self) -> None:
        """For `submit`, which cannot tell whether the file was sent before without `columns`."""
        left = {"id", "tenant"}.intersection(self._columns.unused_options)
        if left and not self.mapping:
            raise BadInput(
                f"--columns leaves out {min(left)!r}, so a row that was submitted with it would be"
                " paid for again; add it to --columns, or to do without it, use --map NAME=COLUMN"
            )

    def _read(self) -> Rows:
        if self.records is not None:
            return Rows(memory_rows(self.records, self._columns.used), table=False)
        if self.path is None:
            assert self.dir
            return Rows(folder_rows(self.dir, self.glob, self.leave_out, self.warn))
        columns = self._columns
        names = self.columns if self.no_header else None
        hints = Hints(
            columns.known,
            columns.used,
            self.warn,
            self.encoding,
            self.separator,
            self.sheet,
            names,
            chosen=columns.chosen or bool(self.prompt or self._handler.prompt),
            header_accepted=self.legacy,
            include_hidden=self.include_hidden,
        )
        source = read_rows(self.path, hints)
        self.separator = source.separator
        return source

    def _entries(self, problems: dict[str, list[str]]) -> Iterator[Entry]:
        source, row, any_sent = self._read(), None, False
        self._skipped = _Skipped()
        with closing(_Ids()) as ids:
            for row in source.rows:
                try:
                    entry = self._entry(row, source, ids)
                except BadInput as error:
                    # In a table, a column that is missing from one row is missing from all.
                    if source.table:
                        self._check_columns()
                        self._columns.check_template(self._needed)
                    problems.setdefault(str(error), []).append(row.place)
                    if sum(map(len, problems.values())) == _MOST_PROBLEMS:
                        break
                else:
                    if entry.skipped:
                        self._skipped.add(entry.skipped, row.place)
                    else:
                        any_sent = True
                    yield entry
        if row is None:
            raise BadInput("there are no rows")
        self._check_columns()
        if not (any_sent or problems):
            self._columns.check_template(self._needed)
            raise BadInput(f"every row would be skipped: {', or '.join(self._skipped.counts)}")

    def _entry(self, row: Row, source: Rows, ids: "_Ids") -> Entry:
        in_memory = self.records is not None
        fields = row.fields if self.path or in_memory else {FIELD: {KEY: row.fields[FIELD]}}
        nulls = not (source.table or in_memory)
        skipped = row.skipped or self._columns.all_blank(fields, nulls=nulls)
        options: dict[str, Any] = {}
        params: Any
        try:
            # A skipped row is checked too, since it may have been paid for under its id.
            options = self._columns.options(fields)
            params = self._columns.params(fields, table=source.table, nulls=nulls)
            # A point may mark thousands wherever a comma can mark decimals.
            if source.separator not in (None, ",") and not self.legacy:
                self._refuse_ambiguous_numbers(options | params)
            params = self._completed(params)
            spec, estimate = self.catalog.check_and_estimate(self._spec(options, params))
        except BadInput:
            skipped = skipped or self._columns.lacking(fields, self._needed, source.table)
            if not skipped:
                raise
            params, spec = None, self._unsent(options)
        # The parameters as written: a model's defaults may change from one release to the next.
        content = digest(
            self.handler, spec.tenant, by_content(params) if self.has_files else params
        )
        task, has_id = vars(spec), bool(spec.id)
        task["id"] = ids.claim(spec.id, row.place) if spec.id else ids.derive(content, row.place)
        if not skipped and estimate.lacking:
            self._caveats.update(estimate.caveats)
        shown, usage = {} if in_memory else row.fields, {} if skipped else estimate.usage
        return Entry(shown, task, has_id, content, usage, skipped)

    def _completed(self, params: dict[str, Any]) -> Any:
        params |= self.constants
        for name in self._columns.nested:
            params = _nested(params, name)
        return self._with_files(self.prompt.apply(params) if self.prompt else params)

    def _spec(self, options: dict[str, Any], params: dict[str, Any]) -> TaskSpec:
        given = self._defaults | options
        if "delay" in options:
            given.pop("at", None)
        try:
            return TaskSpec(handler=self.handler, params=params, **given)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            typed = f" (it is {str(options[name])[:60]!r})" if name in options else ""
            raise InvalidTask(describe_invalid(error) + typed) from None

    def _unsent(self, options: dict[str, Any]) -> TaskSpec:
        """Stands for the task of a skipped row that makes none."""
        try:
            return self._spec(options, {})
        except InvalidTask:
            return TaskSpec(handler=self.handler)

    def _check_columns(self) -> None:
        self._columns.check_all_found()
        for name in self._columns.named_in(self._unfilled):
            raise BadInput(
                f"the prompt's {{{name}}} names a column, but a placeholder has no comma, colon or"
                f" quote and begins with a letter or digit; write {{text}} and --map text={name!r}"
            )
        if self.legacy or "prompt" not in self._handler.params_model.model_fields:
            return
        for name, value in self.constants.items():
            if columns := self._columns.named_in(_placeholders(value)):
                raise BadInput(
                    f"--set {name}: {{{columns[0]}}} names a column, but would be sent as it is"
                    " written; only --prompt and a handler's `prompt` are templates"
                )

    def _surprises(self) -> Iterator[str]:
        """Say what is sent that a user may not expect."""
        inner = self._handler.inner
        defaults = inner.table.defaults if isinstance(inner, TableHandler) else {}
        for name, value in {**defaults, **self.constants}.items():
            names = _placeholders(value)
            if names := names if name == "prompt" else self._columns.named_in(names):
                yield f"{{{names[0]}}} in `{name}` is sent as it is written, and is not filled in."
        # A handler's own template drops the fields that it does not know.
        if self._handler.params_model is ChatRequest:
            known = *ChatRequest.model_fields, *MORE_FIELDS, *defaults
            if unknown := ", ".join(self._columns.sent_besides(known)):
                yield (
                    f"Sent as fields of the request, which the model does not read: {unknown}."
                    " --columns leaves them out, and --prompt puts them into the text."
                )

    def _with_files(self, params: dict[str, Any]) -> Any:
        plain = {str}.issuperset(map(type, params.values()))
        if not plain or not params.keys().isdisjoint(self._file_params):
            params = self._folder.attach(params, self._file_params)
            self.has_files = self.has_files or bool(files_in(params))
        # In a template's value, the name of a file is only text.
        if not (self.legacy or self._handler.prompt):
            refuse_paths_as_text(params, self._handler, self._start)
        return params

    def _refuse_ambiguous_numbers(self, values: dict[str, Any]) -> None:
        for name in self._numbers:
            if isinstance(text := values.get(name), str) and (match := _THOUSANDS.fullmatch(text)):
                mark = match[1]
                doubt = "a point may mark thousands" if mark == "." else "a comma may mark decimals"
                raise BadInput(
                    f"{name}: {text!r} is ambiguous, since {doubt} in this file;"
                    f" write {text.replace(mark, '')} or {text.replace(mark, '.')}0"
                )


class _Skipped:
    """How many rows are skipped for each reason, and the first of them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def add(self, why: str, place: str) -> None:
        self.counts[why] += 1
        if self.counts[why] <= _MOST_PROBLEMS:
            self._places.setdefault(why, []).append(place)

    def notes(self) -> Iterator[str]:
        for why, count in self.counts.items():
            places = ", ".join(self._places[why]) + ", ..." * (count > _MOST_PROBLEMS)
            yield f"Skipping {counted(count, 'row')} ({places}): {why}."


class _Ids:
    """The ids that rows have taken. They are kept on disk, since there may be millions."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA cache_size = -32000")
        self._db.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, place TEXT) WITHOUT ROWID")
        self._run = self._db.cursor().execute
        self._repeated: dict[str, int] = {}

    def claim(self, id: str, place: str) -> str:
        if not self._take(id, place):
            [(first,)] = self._run("SELECT place FROM ids WHERE id = ?", (id,))
            raise BadInput(f"the id {id!r} is on {first} too; change one")
        return id

    def derive(self, content: str, place: str) -> str:
        """Number the rows that have this content."""
        if self._take(f"{content}-1", place):
            return f"{content}-1"
        count = self._repeated[content] = self._repeated.get(content, 1) + 1
        return self.claim(f"{content}-{count}", place)

    def close(self) -> None:
        self._db.close()

    def _take(self, id: str, place: str) -> bool:
        return bool(self._run("INSERT OR IGNORE INTO ids VALUES (?, ?)", (id, place)).rowcount)


def _placeholders(value: object) -> list[str]:
    return [name for text in strings_in(value) for name in Prompt(text).names]


def _nested(params: dict[str, Any], name: str) -> dict[str, Any]:
    """Move the parameter `a.b` into the object `a`."""
    outer, dot, inner = name.partition(".")
    if not dot or name not in params:
        return params
    if not isinstance(within := params.get(outer, {}), dict):
        raise BadInput(f"--map {name}: {outer} is not an object")
    rest = {key: value for key, value in params.items() if key != name}
    return rest | {outer: _nested(within | {inner: params[name]}, inner)}


def digest(*values: Any) -> str:
    """Ids are made of this, so changing it would bill every file that is submitted again."""
    return hashlib.sha256(_canonical(values).encode()).hexdigest()[:24]
