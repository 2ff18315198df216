"""What each row of the file needs, given what the batch has done so far.

There may be millions of rows, so the plan is a temporary SQLite database.
"""

import json
import re
import sqlite3
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from enum import StrEnum
from hashlib import blake2b
from typing import Any, NamedTuple

from sluicegate.batch.input.taskfile import Entry, digest
from sluicegate.batch.spool import Spool
from sluicegate.batch.state import NAMES, Names, State, read_usage, write_usage
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.http.billed import TableHandler
from sluicegate.handlers.presets.chat import Chat
from sluicegate.model.records import Status
from sluicegate.model.usage import Usage
from sluicegate.store.job_record import OUT_OF_REACH

_NOT_PLAIN = re.compile(r"[^A-Za-z0-9]+")
_TABLES = """
PRAGMA cache_size = -32000;
PRAGMA journal_mode = OFF;
CREATE TABLE rows (
    place INTEGER PRIMARY KEY, key, row_id, content, source, tenant, base, lane, estimate, need,
    replaces, outdated, chosen
);
CREATE TABLE known (
    age INTEGER PRIMARY KEY, key UNIQUE, row_id, content, source, tenant, replaces, status, error,
    bundled
);
CREATE TABLE lanes (id INTEGER PRIMARY KEY, delay, priority, owner);
"""
_RETRIED_LIKE = """CASE
    WHEN bundled AND status IN ('CANCELED', 'TRACKING_TIMED_OUT') THEN 'FAILED'
    WHEN bundled AND error IN (SELECT value FROM json_each(:paid)) THEN 'SUBMIT_UNKNOWN'
    ELSE status END"""
"""A bundled row has no task that `retry` could start again, or that would refuse to pay twice."""
_NEEDS = f"""
UPDATE rows SET need = CASE
    WHEN status IN ('STARTING', 'STARTED') THEN 'unfinished'
    WHEN {_RETRIED_LIKE} IN (SELECT value FROM json_each(:retry)) THEN 'retry'
    ELSE 'done' END
FROM known WHERE known.key = rows.key AND status != 'WITHDRAWN' AND need = 'new'
"""
_UNSHAPED = "substr({0}, 1, instr({0} || '~', '~') - 1)"
_GONE = f"""
CREATE TABLE gone AS SELECT *, {_UNSHAPED.format("key")} AS base,
    {_UNSHAPED.format("content")} AS plain
FROM known WHERE status != 'WITHDRAWN' AND key NOT IN (SELECT key FROM rows)
"""
"""The rows that were started, and that the file no longer has as they were."""
_ADOPTED = """
UPDATE rows SET key = old.key, base = old.base FROM (
    SELECT place, content, row_number() OVER (PARTITION BY content ORDER BY need, place) AS turn
    FROM rows WHERE content IN (SELECT content FROM gone)
    AND key NOT IN (SELECT key FROM known WHERE status != 'WITHDRAWN')
) AS new JOIN (
    SELECT *, row_number() OVER (PARTITION BY content ORDER BY status != 'SUCCEEDED', age) AS turn
    FROM gone
) AS old USING (content, turn) WHERE rows.place = new.place
"""
"""A row takes over what was bought for an equal one that has gone, as when ids are renumbered."""
_LATEST = "ifnull((SELECT max(age) FROM gone WHERE {0} = rows.{0} AND {{0}}), 0)"
_EARLIER = "(SELECT key FROM gone WHERE age = max({}))".format(
    ", ".join(map(_LATEST.format, ("row_id", "base", "source")))
)
"""The latest of those that are the same row: by id, by parameters, or as written."""
_EQUAL = f"""(
    SELECT key FROM gone WHERE plain = {_UNSHAPED.format("rows.content")} AND status = 'SUCCEEDED'
    ORDER BY age DESC
)"""
"""The latest success of these very parameters. Their id may have been another row's."""
_LENGTH_LIMITS = ("max_tokens", "max_completion_tokens")
_STEP = f"place, {NAMES}, need, lane, estimate"
_TO_START = "need IN ('new', 'changed', 'retry', 'unfinished')"


class Need(StrEnum):
    DONE = "done"
    UNFINISHED = "unfinished"
    NEW = "new"
    CHANGED = "changed"
    RETRY = "retry"
    DUPLICATE = "duplicate"
    """Another row's answer serves for it."""
    SKIPPED = "skipped"


class Lane(NamedTuple):
    """The options that the rows of one bundle share. The least goes first."""

    is_fresh: bool
    """False for resends, whose idempotency keys do not last."""
    delay: float
    rank: int
    """The priority, negated."""
    tenant: str
    account: str
    timeout: float

    @property
    def owner(self) -> tuple[str, str]:
        return self.tenant, self.account


class Step(NamedTuple):
    place: int
    """In the file, from 0."""
    names: Names
    need: Need
    lane: Lane
    estimate: Usage

    @property
    def key(self) -> str:
        return self.names.key


class Shown(NamedTuple):
    """A row, and the keys of the outcomes that the output may show for it."""

    entry: Entry
    key: str
    outdated: str | None
    """The last that succeeded before the row changed."""


class Choice(NamedTuple):
    """Which of the rows that have yet to be paid for a run takes."""

    limit: int | None = None
    sample: bool = False
    """Take them from all over the file, and not from its top."""


def retried(*, may_pay_twice: bool) -> tuple[Status, ...]:
    """The outcomes that `--retry-failed` runs again."""
    return (Status.FAILED, Status.SUBMIT_UNKNOWN) if may_pay_twice else (Status.FAILED,)


def shape_of(catalog: Catalog, handler: str) -> str:
    """A digest of all that the user's file adds to a row's request.

    A preset's own values are left out, since they may change from one release to the next. So is
    a language model's `max_tokens`, or raising it for a few cut-off answers would buy all again.
    """
    table, loaded = catalog.config.handlers.get(handler, {}), catalog.handler(handler)
    call = table.get("call") or table.get("submit") or {}
    defaults = table.get("defaults") or {}
    if isinstance(loaded.inner, Chat):
        defaults = {name: value for name, value in defaults.items() if name not in _LENGTH_LIMITS}
    own = defaults or None, table.get("prompt"), call.get("body"), call.get("query")
    # The provider's address may change freely.
    is_practice = isinstance(loaded.inner, TableHandler) and loaded.inner.is_practice
    who = table.get("preset"), call.get("path"), is_practice
    return digest(own, loaded.overlay and loaded.overlay.table.get("output"), who)[:8]


def task_key(entry: Entry, row_id: str | None) -> str:
    """Name a row's task within its batch. A row that has changed gets another task."""
    if row_id is None:
        return str(entry.task["id"])
    return f"{_NOT_PLAIN.sub('_', row_id)[:40]}-{digest(row_id, entry.content)[:16]}"


class Plan:
    def __init__(
        self,
        rows: Spool,
        state: State | None,
        shape: str,
        retry: Collection[Status] = (),
        *,
        dedupe: bool | None = None,
    ) -> None:
        self.spool, self.shape = rows, shape
        self.dedupes = bool(state and state.dedupes) if dedupe is None else dedupe
        self.removed = 0
        """Rows that were started, and that have left the file with none in their place."""
        # Keys name the shape only once it differs from that of the batch's first run.
        self._suffix = "" if (state and state.first_shape) in (None, shape) else f"~{shape}"
        self.fields: dict[str, object] = {}
        """Its keys are the names of the rows' fields."""
        self._lanes: dict[Lane, int] = {}
        self._db = db = sqlite3.connect("")
        db.executescript(_TABLES)
        db.create_function("shuffled", 1, lambda key: blake2b(key.encode(), digest_size=6).digest())
        db.executemany(
            "INSERT INTO rows VALUES (?,?,?,?,?,?,?,?,?,?, NULL, NULL, NULL)",
            map(self._row, range(len(rows)), rows),
        )
        db.execute("CREATE INDEX by_key ON rows (key)")
        self.lanes = list(self._lanes)
        db.executemany(
            "INSERT INTO lanes VALUES (?,?,?,?)",
            ((n, lane.delay, -lane.rank, repr(lane.owner)) for n, lane in enumerate(self.lanes)),
        )
        db.executemany(
            "INSERT INTO known VALUES (NULL, ?,?,?,?,?,?,?,?,?)", state.known() if state else ()
        )
        if state:
            self._adopt_ids_as_numbers()
            db.execute(_GONE)
            db.execute(_ADOPTED)
            db.execute("DELETE FROM gone WHERE key IN (SELECT key FROM rows)")
        if self.dedupes:
            self._share_answers()
        if state:
            db.execute(_NEEDS, {"retry": json.dumps(list(retry)), "paid": json.dumps(OUT_OF_REACH)})
            self._match_changed_rows()
        counts = dict(db.execute("SELECT need, count(*) FROM rows GROUP BY need"))
        self.counts = {need: counts.get(need, 0) for need in Need}
        self.size = len(rows) - self.counts[Need.DUPLICATE] - self.counts[Need.SKIPPED]
        """The rows that need an answer of their own, whether or not they have it yet."""

    def close(self) -> None:
        self._db.close()

    @property
    def repeats(self) -> int:
        """How many of the rows to pay for are equal to another, whose answer could serve."""
        unpaid = "need IN ('new', 'changed')"
        query = f"""
            SELECT coalesce(sum(rows - (rows = every)), 0) FROM (
                SELECT sum({unpaid}) AS rows, count(*) AS every FROM rows
                WHERE need != 'skipped' GROUP BY content HAVING rows
            )"""
        return int(self._db.execute(query).fetchone()[0])

    @property
    def has_outdated(self) -> bool:
        query = "SELECT 1 FROM rows WHERE outdated IS NOT NULL"
        return bool(self._db.execute(query).fetchone())

    def renamed(self) -> Iterator[Names]:
        """The rows that the state has under another id, or without the digest of their content."""
        query = f"""SELECT {NAMES} FROM rows WHERE need != 'duplicate' AND EXISTS (
            SELECT 1 FROM known WHERE key = rows.key
            AND (row_id IS NOT rows.row_id OR content IS NULL)
        )"""
        return map(Names._make, self._db.execute(query))

    def forget_outdated(self) -> None:
        self._db.execute("UPDATE rows SET outdated = NULL WHERE outdated IS NOT NULL")

    def choose(
        self,
        choice: Choice,
        also: Iterable[str] = (),
        without: Iterable[str] = (),
        but: Sequence[str] = (),
    ) -> int:
        """Mark the rows that the run may pay for, and count them.

        Until told otherwise, it takes every unfinished row to be still waiting. `also` and
        `without` hold from now on, and `but` leaves rows out only this time.
        """
        db = self._db
        db.execute("DROP INDEX IF EXISTS by_lane")
        db.execute("UPDATE rows SET chosen = NULL WHERE chosen")
        for keys, need in ((without, Need.DONE), (also, Need.RETRY)):
            db.executemany(
                "UPDATE rows SET need = ? WHERE key = ? AND need NOT IN ('duplicate', 'skipped')",
                ((need, key) for key in keys),
            )
        order = "shuffled(key)" if choice.sample else "place"
        wanted = f"{_TO_START} AND key NOT IN (SELECT value FROM json_each(?))"
        chosen = f"SELECT place FROM rows WHERE {wanted} ORDER BY {order} LIMIT ?"
        limit = -1 if choice.limit is None else choice.limit
        count = db.execute(
            f"UPDATE rows SET chosen = 1 WHERE place IN ({chosen})", [json.dumps(but), limit]
        ).rowcount
        db.execute("CREATE INDEX by_lane ON rows (lane, place) WHERE chosen")
        return count

    def lanes_chosen(self) -> list[Lane]:
        chosen = self._db.execute("SELECT DISTINCT lane FROM rows WHERE chosen")
        return [self.lanes[lane] for (lane,) in chosen]

    def chosen(self, need: Need | None = None, *, in_turn: bool = False) -> Iterator[Step]:
        """In the file's order, or else in that of admission: by delay, priority and turns."""
        turn = "row_number() OVER (PARTITION BY delay, priority, owner ORDER BY place)"
        order = f"delay, priority DESC, {turn}, place" if in_turn else "place"
        where = "chosen AND need = coalesce(?, need)"
        return self._steps(
            f"NOT INDEXED CROSS JOIN lanes ON id = lane WHERE {where} ORDER BY {order}", need
        )

    def chosen_in(self, lane: Lane, after: int, most: int) -> list[Step]:
        where = "WHERE chosen AND lane = ? AND place > ? ORDER BY place LIMIT ?"
        return list(self._steps(where, self._lanes[lane], after, most))

    def step(self, key: str) -> Step | None:
        """None if the file no longer has the row."""
        return next(self._steps("WHERE key = ? AND need != 'duplicate'", key), None)

    def sendable(self, key: str) -> Step | None:
        """As `step`, but also None for a row that is skipped now."""
        return step if (step := self.step(key)) and step.need is not Need.SKIPPED else None

    def unfinished(self) -> list[str]:
        return [
            key for (key,) in self._db.execute("SELECT key FROM rows WHERE need = 'unfinished'")
        ]

    def bundled_with(self, status: Status) -> list[str]:
        """The rows of the file that a bundle had left with this status when the plan was made."""
        query = (
            "SELECT key FROM known WHERE bundled AND status = ? AND key IN (SELECT key FROM rows)"
        )
        return [key for (key,) in self._db.execute(query, [status])]

    def count_known(self, status: Status) -> int:
        query = "SELECT count(*) FROM known WHERE status = ? AND key IN (SELECT key FROM rows)"
        return int(self._db.execute(query, [status]).fetchone()[0])

    def shown(self) -> Iterator[Shown]:
        """One for each row, in the file's order."""
        keys = self._db.execute("SELECT key, outdated FROM rows ORDER BY place")
        return (Shown(entry, *each) for entry, each in zip(self.spool, keys, strict=True))

    def shown_keys(self) -> Iterator[str]:
        query = "SELECT key, outdated FROM rows ORDER BY place"
        return (key for keys in self._db.execute(query) for key in keys if key)

    def _steps(self, rest: str, *values: object) -> Iterator[Step]:
        for place, *names, need, lane, estimate in self._db.execute(
            f"SELECT {_STEP} FROM rows {rest}", values
        ):
            yield Step(place, Names(*names), Need(need), self.lanes[lane], read_usage(estimate))

    def _row(self, place: int, entry: Entry) -> tuple[Any, ...]:
        self.fields |= entry.fields
        task = entry.task
        row_id = task["id"] if entry.has_id else None
        base, source = task_key(entry, row_id), None
        if entry.fields and row_id is None:
            written = repr(entry.fields).encode(errors="replace")
            source = blake2b(written, digest_size=9).hexdigest()
        owner = task["tenant"] or "", task["account"] or ""
        lane = Lane(True, task["delay"] or 0, -task["priority"], *owner, task["timeout"] or 0)
        names = base + self._suffix, row_id, entry.content + self._suffix, source, owner[0], base
        need = "skipped" if entry.skipped else "new"
        number = self._lanes.setdefault(lane, len(self._lanes))
        return place, *names, number, write_usage(entry.estimate), need

    def _adopt_ids_as_numbers(self) -> None:
        """An earlier format kept no digest of a row's content, so there 007 is known again as 7."""
        db = self._db
        left = (
            "row_id IS NOT NULL AND row_id NOT IN (SELECT row_id FROM {} WHERE row_id IS NOT NULL)"
        )
        old_ids: dict[object, deque[str]] = {}
        older = "SELECT row_id FROM known WHERE status != 'WITHDRAWN' AND content IS NULL"
        for (row_id,) in db.execute(f"{older} AND {left}".format("rows")):
            if (number := _as_number(row_id)) is not None:
                old_ids.setdefault(number, deque()).append(row_id)
        new = db.execute(f"SELECT place, row_id FROM rows WHERE {left}".format("known"))
        for place, row_id in new.fetchall() if old_ids else ():
            if ids := old_ids.get(_as_number(row_id)):
                old = ids.popleft()
                base = task_key(self.spool[place], old)
                db.execute(
                    "UPDATE rows SET row_id = ?, base = ?, key = ? WHERE place = ?",
                    (old, base, base + self._suffix, place),
                )

    def _share_answers(self) -> None:
        """Give equal rows one key: that of one which has been started, or else of the first."""
        self._db.executescript("""
            CREATE TABLE firsts (content PRIMARY KEY, key, base) WITHOUT ROWID;
            INSERT OR IGNORE INTO firsts SELECT rows.content, key, base
                FROM rows LEFT JOIN known USING (key) WHERE need != 'skipped'
                ORDER BY status IS NOT 'SUCCEEDED', ifnull(status = 'WITHDRAWN', 1), place;
            UPDATE rows SET key = firsts.key, base = firsts.base, need = 'duplicate' FROM firsts
                WHERE firsts.content = rows.content AND firsts.key != rows.key AND need = 'new'
                AND rows.key NOT IN (SELECT key FROM known WHERE status != 'WITHDRAWN');
        """)

    def _match_changed_rows(self) -> None:
        """Give each changed row its earlier task, and count the tasks that are left over."""
        db = self._db
        if not db.execute("SELECT 1 FROM gone").fetchone():
            return
        for name in ("age", "row_id", "base", "source", "plain"):
            db.execute(f"CREATE INDEX gone_by_{name} ON gone ({name}, age)")
        outdated = _EARLIER.format("status = 'SUCCEEDED' AND ifnull(tenant = rows.tenant, true)")
        succeeded = "SELECT key FROM known WHERE status = 'SUCCEEDED'"
        lacking = f"need != 'skipped' AND key NOT IN ({succeeded})"
        db.execute(f"UPDATE rows SET outdated = coalesce({_EQUAL}, {outdated}) WHERE {lacking}")
        db.execute(f"UPDATE rows SET replaces = {_EARLIER.format('true')} WHERE need = 'new'")
        left_over = db.execute("""
            SELECT key, row_id IS NULL FROM gone
            WHERE key NOT IN (SELECT replaces FROM known WHERE replaces IS NOT NULL)
            AND key NOT IN (SELECT replaces FROM rows WHERE replaces IS NOT NULL)
            AND base NOT IN (SELECT base FROM rows)
            AND coalesce(row_id, '') NOT IN (SELECT row_id FROM rows WHERE row_id IS NOT NULL)
            ORDER BY age
        """)
        gone: dict[bool, deque[str]] = {True: deque(), False: deque()}
        for key, is_unnamed in left_over:
            gone[is_unnamed].append(key)
        unnamed, named = gone[True], gone[False]
        new = db.execute("SELECT place, row_id FROM rows WHERE need = 'new' AND replaces IS NULL")
        for place, row_id in new.fetchall() if unnamed or named else ():
            # Without an id, an edited row cannot be told from one removed and one added. Calling
            # it changed errs on the side of asking.
            if candidates := unnamed if row_id or unnamed else named:
                values = candidates.popleft(), place
                db.execute("UPDATE rows SET replaces = ? WHERE place = ?", values)
        db.execute("UPDATE rows SET need = 'changed' WHERE replaces IS NOT NULL")
        self.removed = len(unnamed) + len(named)


def _as_number(id: str) -> Decimal | None:
    with suppress(InvalidOperation):
        if (number := Decimal(id)).is_finite():
            return number
    return None
