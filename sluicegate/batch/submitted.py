"""Submitting a task file so that no row is paid for twice, however long Temporal keeps its tasks.

Temporal forgets an id when its retention ends, so each row also leaves a digest in a SQLite file.
"""

import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing

from sluicegate.batch.input.taskfile import Entry, digest
from sluicegate.batch.server import Server
from sluicegate.batch.spool import Spool
from sluicegate.client import Client, Task
from sluicegate.store.disk import DEFAULT_DIRECTORY
from sluicegate.store.missing import describe

_PATH = DEFAULT_DIRECTORY / "submitted.db"


async def submit_rows(
    client: Client, rows: Spool, warn: Callable[[str], None], *, may_pay_twice: bool
) -> AsyncIterator[Task]:
    """Yield the tasks of the rows that are not skipped, in order.

    One that Temporal has forgotten is not created again.
    """
    server = (await Server.describe(client, own=False)).identity

    def key(row: Entry) -> str:
        return digest(server, row.task["id"], row.content)

    def sent() -> Iterator[Entry]:
        return (row for row in rows if not row.skipped)

    with closing(_open(warn)) as database:
        forgotten = set()
        for row in () if may_pay_twice else sent():
            known = database.execute("SELECT 1 FROM rows WHERE key = ?", (key(row),)).fetchone()
            if known and not await describe(client.deployment.task(row.task["id"])):
                forgotten.add(row.task["id"])
        if forgotten:
            warn(
                f"Rows that were submitted before, and whose tasks Temporal no longer has: "
                f"{len(forgotten):,}. Only --may-pay-twice creates them again."
            )
        tasks = client.submit_many(row.spec for row in sent() if row.task["id"] not in forgotten)
        for row in sent():
            if row.task["id"] in forgotten:
                yield client.task(row.task["id"])
                continue
            task = await anext(tasks)
            database.execute("INSERT OR IGNORE INTO rows VALUES (?)", (key(row),))
            yield task
        await anext(tasks, None)  # so that it ends


def _open(warn: Callable[[str], None]) -> sqlite3.Connection:
    try:
        DEFAULT_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
        return _connect(str(_PATH))
    except (OSError, sqlite3.Error) as error:  # as in a container whose folder is read-only
        warn(f"Cannot write {_PATH} ({error}), so only Temporal will remember these rows.")
        return _connect("")


def _connect(path: str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=30, isolation_level=None)
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
        " CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY) WITHOUT ROWID"
    )
    return database
