"""What a batch remembers between runs, in a SQLite file beside its output."""

import json
import re
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from sluicegate.batch.input.taskfile import Entry, digest
from sluicegate.model.errors import BadInput, SluicegateError
from sluicegate.model.records import Record, Status
from sluicegate.model.usage import Usage, format_amount

FORMAT = 2
"""Format 1 has the same tables, but its rows are read as release 0.1 read them."""
TASK_ID = re.compile(r"batch-[0-9a-f]{12}-")
"""Matches the start of the id of any batch's task."""

_NOT_PLAIN = re.compile(r"[^A-Za-z0-9]+")
_RAN_WITH = {"handler", "account"}
_APPLICATION = int.from_bytes(b"SLGB")
_SCHEMA = f"""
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
PRAGMA user_version = {FORMAT};
"""
_USAGE = "CREATE TABLE IF NOT EXISTS usage (key TEXT PRIMARY KEY, amounts TEXT NOT NULL)"
_TEXTS = "CREATE TABLE IF NOT EXISTS texts (path TEXT PRIMARY KEY, key, input, sha256)"
"""A batch that release 0.1.0 began lacks these two."""


class Stage(StrEnum):
    """Where a task stands until it has a final `Status`."""

    STARTING = "STARTING"
    """It is about to be created, and may or may not exist."""
    STARTED = "STARTED"
    WITHDRAWN = "WITHDRAWN"
    """Its row left the file while it was waiting, so the batch cancels it."""
    UNKNOWN = "UNKNOWN"
    """It was started, and Temporal no longer has it."""


class Known(NamedTuple):
    """A task without its bulky parts."""

    row_id: str | None
    status: Stage | Status
    intended_at: float
    replaces: str | None
    download_error: str | None
    lacks_files: bool
    """It has succeeded, and its files have not all been saved."""


class SavedText(NamedTuple):
    key: str
    input: str
    """The name of what the text was made from."""
    sha256: str


def task_key(entry: Entry) -> str:
    """Name a row's task within its batch. A row that has changed gets another task."""
    id: str = entry.task["id"]
    if not entry.has_id:
        return id
    return f"{_NOT_PLAIN.sub('_', id)[:40]}-{digest(id, entry.content)[:16]}"


class State:
    """Every change is on disk when its method returns."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._db = database
        self._path = path
        self._id: str = database.execute("SELECT id FROM batch").fetchone()[0]
        self.format: int = database.execute("PRAGMA user_version").fetchone()[0]

    def task_id(self, key: str) -> str:
        return f"batch-{self._id}-{key}"

    def tasks(self) -> dict[str, Known]:
        rows = self._db.execute(
            "SELECT key, row_id, status, intended_at, replaces, download_error,"
            " status = 'SUCCEEDED' AND (files IS NULL OR download_error IS NOT NULL)"
            " FROM tasks ORDER BY rowid"
        )
        statuses: dict[str, Stage | Status] = {**Stage.__members__, **Status.__members__}
        return {key: Known(id, statuses[status], *rest) for key, id, status, *rest in rows}

    def outcome(self, key: str) -> dict[str, Any]:
        """Return the `job_id`, `result` and `error` of a task that has ended, and its `files`."""
        query = "SELECT outcome, files FROM tasks WHERE key = ?"
        outcome, files = self._db.execute(query, (key,)).fetchone() or (None, None)
        stored = json.loads(outcome or "{}")
        ended = {name: stored.get(name) for name in ("job_id", "result", "error")}
        return ended | {"files": json.loads(files or "[]")}

    def ran_with(self, key: str) -> dict[str, str | None]:
        """Where an ended task ran, which a pool, a fallback or `change` may have chosen."""
        query = "SELECT outcome FROM tasks WHERE key = ?"
        (outcome,) = self._db.execute(query, (key,)).fetchone() or (None,)
        return {name: v for name, v in json.loads(outcome or "{}").items() if name in _RAN_WITH}

    def bind(self, server: str) -> None:
        """Tie the batch to the server that knows which of its rows were paid for."""
        query = "SELECT server FROM batch WHERE EXISTS (SELECT 1 FROM tasks)"
        (first,) = self._db.execute(query).fetchone() or (server,)
        if first != server:
            raise BadInput(
                f"the batch in {self._path} was started on another server ({first}) than this one"
                f" ({server}); use the same TEMPORAL_ADDRESS, or the same working directory, as"
                " then. To start afresh and pay again, choose another --out"
            )
        self._db.execute("UPDATE batch SET server = ?", (server,))
        self._db.execute(_USAGE)
        self._db.execute(_TEXTS)

    def intend(self, key: str, row_id: str | None, replaces: str | None) -> None:
        self._db.execute(
            "REPLACE INTO tasks (key, row_id, status, intended_at, replaces) VALUES (?,?,?,?,?)",
            (key, row_id, Stage.STARTING, time.time(), replaces),
        )

    def mark(self, key: str, stage: Stage) -> None:
        self._db.execute("UPDATE tasks SET status = ?, outcome = NULL WHERE key = ?", (stage, key))

    def forget(self, key: str) -> None:
        self._db.execute("DELETE FROM tasks WHERE key = ?", (key,))

    def end(self, key: str, record: Record) -> None:
        error = record.error and record.error.model_dump()
        ended = {"job_id": record.job_id, "result": record.result, "error": error}
        outcome = json.dumps(ended | record.model_dump(include=_RAN_WITH))
        self._db.execute(
            "UPDATE tasks SET status = ?, outcome = ? WHERE key = ?", (record.status, outcome, key)
        )

    def usage(self) -> dict[str, Usage]:
        if not self._has_table("usage"):
            return {}
        rows = self._db.execute("SELECT key, amounts FROM usage")
        return {key: {u: Decimal(n) for u, n in json.loads(text).items()} for key, text in rows}

    def set_usage(self, key: str, usage: Usage) -> None:
        amounts = json.dumps(usage, default=format_amount)
        self._db.execute("REPLACE INTO usage VALUES (?, ?)", (key, amounts))

    def texts(self) -> dict[str, SavedText]:
        """The text files that the batch has written, by path."""
        if not self._has_table("texts"):
            return {}
        return {path: SavedText(*rest) for path, *rest in self._db.execute("SELECT * FROM texts")}

    def set_text(self, path: str, text: SavedText) -> None:
        self._db.execute("REPLACE INTO texts VALUES (?, ?, ?, ?)", (path, *text))

    def set_files(self, key: str, files: list[str | None], error: str | None) -> None:
        self._db.execute(
            "UPDATE tasks SET files = ?, download_error = ? WHERE key = ?",
            (json.dumps(files), error, key),
        )

    def _has_table(self, name: str) -> bool:
        return bool(
            self._db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone()
        )


@contextmanager
def open_state(path: Path) -> Iterator[State]:
    """Open or create the state, and keep other processes out of it."""
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("PRAGMA synchronous = FULL")
            database.executescript("BEGIN EXCLUSIVE; COMMIT")
            _create_or_check(database, path)
            database.execute("PRAGMA journal_mode = WAL")
            yield State(database, path)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise BadInput(f"another `sluicegate run` is using {path}") from None
        raise SluicegateError(f"cannot use the batch's state in {path}: {error}") from None


def _create_or_check(database: sqlite3.Connection, path: Path) -> None:
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not tables:
        identify = f"INSERT INTO batch (id) VALUES ('{secrets.token_hex(6)}');"
        database.executescript(f"BEGIN; {_SCHEMA} {identify} COMMIT")
    elif application != _APPLICATION:
        raise BadInput(f"{path} is not a batch's state; choose another --out")
    elif version > FORMAT:
        raise BadInput(
            f"{path} has format {version}, and this release reads up to {FORMAT};"
            " upgrade Sluicegate"
        )
