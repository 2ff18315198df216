"""Telling SQLite which indexes of the embedded server's search table are worth using.

Without statistics it reads every task for most searches, and the server writes nothing meanwhile.
`ANALYZE` cannot help, since the table grows while the server runs. Only speed depends on this.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from sluicegate.model.logs import log

_TABLE = "executions_visibility"
_ROWS = 1_000_000
_ROWS_PER_VALUE = {
    "sqlite_autoindex": 1,  # run ids
    "by_workflow_id": 1,
    "by_status": 1_000,
    "by_keyword": 5_000,
    "by_workflow_type": 20_000,
}
"""By the start of an index's name. They only rank the indexes, and any other counts as useless."""


def write_statistics(database: Path) -> None:
    """The server must not be running."""
    try:
        with closing(sqlite3.connect(database)) as connection, connection:
            connection.execute("ANALYZE sqlite_master")  # creates sqlite_stat1
            connection.execute("DELETE FROM sqlite_stat1 WHERE tbl = ?", (_TABLE,))
            indexes = connection.execute("SELECT name FROM pragma_index_list(?)", (_TABLE,))
            rows = [(_TABLE, name, _statistics(name)) for (name,) in indexes]
            connection.executemany("INSERT INTO sqlite_stat1 VALUES (?, ?, ?)", rows)
    except sqlite3.Error as error:
        log.warning("searches of %s may be slow: %s", database, error)


def _statistics(index: str) -> str:
    """Rows in all, in a namespace, and with one value of the column that follows the namespace."""
    each = next((n for start, n in _ROWS_PER_VALUE.items() if index.startswith(start)), _ROWS)
    return f"{_ROWS} {_ROWS} {each}"
