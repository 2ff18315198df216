"""What a batch remembers between runs, in a SQLite file beside its output."""

import json
import re
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from sluicegate.model.errors import BadInput, SluicegateError
from sluicegate.model.records import Record, Status
from sluicegate.model.usage import Usage

FORMAT = 3
TASK_ID = re.compile(r"batch-[0-9a-f]{12}-")
"""Matches the start of the id of any batch's task."""

_RAN_WITH = {"handler", "account"}
_APPLICATION = int.from_bytes(b"SLGB")
_FORMAT_1 = f"""
CREATE TABLE batch (id TEXT NOT NULL, server TEXT);
CREATE TABLE tasks (
    key TEXT PRIMARY KEY,
    row_id TEXT,
    status TEXT NOT NULL,
    intended_at REAL NOT NULL,
    replaces TEXT,
    download_error TEXT,
    files TEXT,
    outcome TEXT
);
PRAGMA application_id = {_APPLICATION};
"""
_MIGRATION = f"""
CREATE TABLE IF NOT EXISTS usage (key TEXT PRIMARY KEY, amounts TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS texts (path TEXT PRIMARY KEY, key, input, sha256);
CREATE TABLE bundles (id TEXT PRIMARY KEY, intended_at REAL, is_batch INTEGER, calls TEXT, created);
CREATE TABLE charges (key TEXT NOT NULL, amounts TEXT NOT NULL);
ALTER TABLE batch ADD began_in INTEGER;
ALTER TABLE batch ADD shape TEXT;
ALTER TABLE batch ADD dedupe INTEGER;
ALTER TABLE tasks ADD content TEXT;
ALTER TABLE tasks ADD source TEXT;
ALTER TABLE tasks ADD tenant TEXT;
ALTER TABLE tasks ADD bundle TEXT;
ALTER TABLE tasks ADD in_bundle INTEGER;
ALTER TABLE tasks ADD tries TEXT;
UPDATE batch SET began_in = (SELECT * FROM pragma_user_version);
PRAGMA user_version = {FORMAT};
"""
"""From format 1 or 2, which differ in two tables and in how their rows are read."""
_STATUS = "iif(in_bundle, 'STARTED', status)"
_LACKS_FILES = "status = 'SUCCEEDED' AND (files IS NULL OR download_error IS NOT NULL)"


class Stage(StrEnum):
    """Where a task stands until it has a final `Status`."""

    STARTING = "STARTING"
    """It is about to be created, and may or may not exist."""
    STARTED = "STARTED"
    WITHDRAWN = "WITHDRAWN"
    """The row has yet to be sent: its task was cancelled, or its bundle has given it back."""
    UNKNOWN = "UNKNOWN"
    """It was started, and Temporal no longer has it."""


STATUSES: dict[str, Stage | Status] = {**Stage.__members__, **Status.__members__}


class Names(NamedTuple):
    """What a row is known by, so that it is recognised when it has been edited."""

    key: str
    row_id: str | None
    content: str | None
    """A digest of what is paid for. Here and below, None for a row of an earlier format."""
    source: str | None
    """A digest of the row as it was written."""
    tenant: str | None
    replaces: str | None
    """The key that a changed row had before."""


NAMES = ", ".join(Names._fields)


class Known(NamedTuple):
    """A row's own task, without its bulky parts."""

    row_id: str | None
    status: Stage | Status
    intended_at: float


class Stored(NamedTuple):
    """All that the output says of a row."""

    status: Stage | Status
    task_id: str
    outcome: dict[str, Any]
    """Its `job_id`, `result`, `error` and `files`."""
    download_error: str | None
    kept: list[dict[str, Any]]
    """The files that a worker has put into `storage`."""


class OpenBundle(NamedTuple):
    id: str
    intended_at: float
    is_batch: bool
    """It goes through a vendor's batch API."""


class Settled(NamedTuple):
    """What a bundle has made of a row."""

    key: str
    status: Stage | Status | None
    """None keeps the one that it had. Likewise the next two."""
    outcome: dict[str, Any] | None
    tries: str | None
    usage: Usage
    has_files: bool = False


class SavedText(NamedTuple):
    key: str
    input: str
    """The name of what the text was made from."""
    sha256: str


def write_usage(usage: Usage) -> str:
    return json.dumps({unit: str(amount) for unit, amount in usage.items()}, separators=(",", ":"))


def read_usage(text: str) -> Usage:
    return {unit: Decimal(amount) for unit, amount in json.loads(text).items()}


class State:
    """Nothing is written before `bind`. After that, a change is on disk when its call returns."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._db = database
        self._path = path
        id, began_in, shape, dedupe = database.execute(
            "SELECT id, began_in, shape, dedupe FROM batch"
        ).fetchone()
        self._id: str = id
        self.began_in: int = began_in
        """The format that the batch was begun in."""
        self.first_shape: str | None = shape
        self.dedupes = bool(dedupe)

    def task_id(self, key: str) -> str:
        return f"batch-{self._id}-{key}"

    def bind(self, server: str, shape: str, *, dedupe: bool) -> None:
        """Tie the batch to the server that knows which of its rows were paid for."""
        query = "SELECT server FROM batch WHERE EXISTS (SELECT 1 FROM tasks)"
        (first,) = self._db.execute(query).fetchone() or (server,)
        if first != server:
            raise BadInput(
                f"the batch in {self._path} was started on another server ({first}) than this one"
                f" ({server}); use the same TEMPORAL_ADDRESS, or the same working directory, as"
                " then. To start afresh and pay again, choose another --out"
            )
        values = server, self.first_shape or shape, dedupe
        self._db.execute("UPDATE batch SET server = ?, shape = ?, dedupe = ?", values)
        self._db.commit()
        self.first_shape, self.dedupes = values[1:]

    # Any row.

    @property
    def is_empty(self) -> bool:
        return not self._db.execute("SELECT 1 FROM tasks").fetchone()

    def known(self) -> Iterator[tuple[Any, ...]]:
        """Each row's `Names`, status and error code, and whether it is bundled. Oldest first."""
        error = "iif(status = 'FAILED', json_extract(outcome, '$.error.code'), NULL)"
        return self._db.execute(
            f"SELECT {NAMES}, {_STATUS}, {error}, bundle IS NOT NULL FROM tasks ORDER BY rowid"
        )

    def rename(self, rows: Iterable[Names]) -> None:
        with self._transaction():
            self._db.executemany(
                "UPDATE tasks SET row_id = ?, content = ?, source = ? WHERE key = ?",
                ((row.row_id, row.content, row.source, row.key) for row in rows),
            )

    def stored(self, key: str) -> Stored | None:
        query = f"SELECT {_STATUS}, outcome, files, download_error FROM tasks WHERE key = ?"
        if not (found := self._db.execute(query, (key,)).fetchone()):
            return None
        status, ended, files, download_error = found
        ended = json.loads(ended or "{}")
        outcome = {name: ended.get(name) for name in ("job_id", "result", "error")}
        outcome["files"] = json.loads(files) if files else []
        task_id = self.task_id(ended.get("bundle", key))
        return Stored(STATUSES[status], task_id, outcome, download_error, ended.get("kept", []))

    def data_fields(self, key: str) -> str:
        """The names in a result's `data`, as a JSON list."""
        query = (
            "SELECT json_group_array(data.key) FROM tasks, json_each(outcome, '$.result.data') data"
            " WHERE tasks.key = ? AND typeof(data.key) = 'text'"
        )
        return str(self._db.execute(query, (key,)).fetchone()[0])

    def ran_with(self, key: str) -> dict[str, str | None]:
        """Where an ended task ran, which a pool, a fallback or `change` may have chosen."""
        query = "SELECT outcome FROM tasks WHERE key = ?"
        (outcome,) = self._db.execute(query, (key,)).fetchone() or (None,)
        return {name: v for name, v in json.loads(outcome or "{}").items() if name in _RAN_WITH}

    def lacking_files(self) -> list[str]:
        """The rows that have succeeded, and whose files have not all been saved."""
        return [key for (key,) in self._db.execute(f"SELECT key FROM tasks WHERE {_LACKS_FILES}")]

    def set_files(self, key: str, files: list[str | None], error: str | None) -> None:
        self._db.execute(
            "UPDATE tasks SET files = ?, download_error = ? WHERE key = ?",
            (json.dumps(files), error, key),
        )

    def texts(self) -> dict[str, SavedText]:
        """The text files that the batch has written, by path."""
        return {path: SavedText(*rest) for path, *rest in self._db.execute("SELECT * FROM texts")}

    def set_text(self, path: str, text: SavedText) -> None:
        self._db.execute("REPLACE INTO texts VALUES (?, ?, ?, ?)", (path, *text))

    # Rows that have tasks of their own.

    def tasks(self) -> dict[str, Known]:
        query = "SELECT key, row_id, status, intended_at FROM tasks WHERE bundle IS NULL"
        rows = self._db.execute(f"{query} ORDER BY rowid")
        return {key: Known(id, STATUSES[status], at) for key, id, status, at in rows}

    def intend(self, names: Names) -> None:
        self._db.execute(
            f"REPLACE INTO tasks ({NAMES}, status, intended_at) VALUES (?,?,?,?,?,?,?,?)",
            (*names, Stage.STARTING, time.time()),
        )

    def mark(self, key: str, stage: Stage) -> None:
        self._db.execute("UPDATE tasks SET status = ?, outcome = NULL WHERE key = ?", (stage, key))

    def forget(self, key: str) -> None:
        self._db.execute("DELETE FROM tasks WHERE key = ?", (key,))

    def end(self, key: str, record: Record) -> None:
        error = record.error and record.error.model_dump()
        ended = {"job_id": record.job_id, "result": record.result, "error": error}
        ended |= {"kept": [file.model_dump() for file in record.files]} if record.files else {}
        outcome = json.dumps(ended | record.model_dump(include=_RAN_WITH))
        self._db.execute(
            "UPDATE tasks SET status = ?, outcome = ? WHERE key = ?", (record.status, outcome, key)
        )

    def usage(self) -> dict[str, Usage]:
        rows = self._db.execute("SELECT key, amounts FROM usage")
        return {key: read_usage(text) for key, text in rows}

    def set_usage(self, key: str, usage: Usage) -> None:
        self._db.execute("REPLACE INTO usage VALUES (?, ?)", (key, write_usage(usage)))

    # Rows in bundles.

    def open_bundles(self) -> list[OpenBundle]:
        rows = self._db.execute("SELECT id, intended_at, is_batch FROM bundles ORDER BY rowid")
        return [OpenBundle(id, at, bool(is_batch)) for id, at, is_batch in rows]

    def calls_of(self, bundle: str) -> list[tuple[str, Usage]]:
        """The key of each row in an open bundle, with what it counts for until it is answered."""
        [(calls,)] = self._db.execute("SELECT calls FROM bundles WHERE id = ?", (bundle,))
        return [(key, read_usage(usage)) for key, usage in json.loads(calls)]

    def at_vendor(self) -> list[str]:
        """The rows of the vendor's batches that earlier runs have sent."""
        sent = self._db.execute("SELECT id FROM bundles WHERE is_batch AND created").fetchall()
        return [key for (bundle,) in sent for key, _ in self.calls_of(bundle)]

    def tries(self, key: str) -> str | None:
        found = self._db.execute("SELECT tries FROM tasks WHERE key = ?", (key,)).fetchone()
        return found[0] if found else None

    def charges(self) -> Iterator[tuple[str, Usage]]:
        """What each bundled call has used. A row may have had several."""
        return ((key, read_usage(text)) for key, text in self._db.execute("SELECT * FROM charges"))

    def open_bundle(self, rows: list[tuple[Names, Usage, str]], *, is_batch: bool) -> OpenBundle:
        """Note a bundle before its task is created. Each row comes with its estimate and tries."""
        bundle = OpenBundle(f"bundle-{secrets.token_hex(6)}", time.time(), is_batch)
        calls = json.dumps([(names.key, write_usage(usage)) for names, usage, _ in rows])
        with self._transaction():
            self._db.execute("INSERT INTO bundles VALUES (?,?,?,?, 0)", (*bundle, calls))
            self._db.executemany(
                f"INSERT INTO tasks ({NAMES}, bundle, intended_at, tries, status, in_bundle)"
                " VALUES (?,?,?,?,?,?,?,?,?, 'WITHDRAWN', 1) ON CONFLICT"
                " DO UPDATE SET bundle = excluded.bundle, tries = excluded.tries, in_bundle = 1",
                ((*names, bundle.id, bundle.intended_at, tries) for names, _, tries in rows),
            )
        return bundle

    def mark_created(self, bundle: str) -> None:
        self._db.execute("UPDATE bundles SET created = 1 WHERE id = ?", (bundle,))

    def was_created(self, bundle: str) -> bool:
        query = "SELECT 1 FROM bundles WHERE id = ? AND created"
        return bool(self._db.execute(query, (bundle,)).fetchone())

    def close_bundle(self, bundle: str, rows: Iterable[Settled]) -> None:
        with self._transaction():
            self._db.execute("DELETE FROM bundles WHERE id = ?", (bundle,))
            for key, status, outcome, tries, usage, has_files in rows:
                ended = outcome and json.dumps(outcome | {"bundle": bundle}, separators=(",", ":"))
                self._db.execute(
                    "UPDATE tasks SET in_bundle = NULL, status = coalesce(?, status), files = ?,"
                    " outcome = coalesce(?, outcome), tries = coalesce(?, tries) WHERE key = ?",
                    (status, None if has_files else "[]", ended, tries, key),
                )
                if usage:
                    self._db.execute("INSERT INTO charges VALUES (?, ?)", (key, write_usage(usage)))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN")
            yield


@contextmanager
def open_state(path: Path) -> Iterator[State]:
    """Open or create the state, and keep other processes out of it."""
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("PRAGMA synchronous = FULL")
            database.execute("PRAGMA cache_size = -32000")
            database.executescript("BEGIN EXCLUSIVE; COMMIT")
            version = _create_or_check(database, path)
            database.execute("PRAGMA journal_mode = WAL")
            if version < FORMAT:  # `bind` commits it, so a dry run changes nothing.
                database.executescript(f"BEGIN; {_MIGRATION}")
            yield State(database, path)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise BadInput(f"another `sluicegate run` is using {path}") from None
        raise SluicegateError(f"cannot use the batch's state in {path}: {error}") from None


def _create_or_check(database: sqlite3.Connection, path: Path) -> int:
    """Return the state's format."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not tables:
        identify = f"INSERT INTO batch (id) VALUES ('{secrets.token_hex(6)}');"
        begin = f"BEGIN; PRAGMA user_version = {FORMAT};"
        database.executescript(f"{begin} {_FORMAT_1} {identify} {_MIGRATION} COMMIT")
        return FORMAT
    if application != _APPLICATION:
        raise BadInput(f"{path} is not a batch's state; choose another --out")
    if version > FORMAT:
        raise BadInput(
            f"{path} has format {version}, and this release reads up to {FORMAT};"
            " upgrade Sluicegate"
        )
    return int(version)
