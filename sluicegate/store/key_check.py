"""Keeping out a process whose keys do not fit the deployment, before it writes anything.

A worker that cannot decode a signal drops it, and one that cannot decode a submit's order leaves
the task's outcome unknown. So each worker that starts records which keys it has, in the memo of a
page, and every process compares its own with that record.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

from pydantic import BaseModel
from temporalio import client
from temporalio.api.common.v1 import Payload
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.converter import PayloadCodec, WorkflowSerializationContext
from temporalio.service import RPCError

from sluicegate.model.errors import ConfigError
from sluicegate.store.encryption import PLAIN, Encryption, stored_key_id
from sluicegate.store.missing import describe
from sluicegate.store.names import PAGE_WORKFLOW, Names
from sluicegate.store.queries import at, quoted, with_prefix
from sluicegate.store.singletons import DIRECTORY_MEMO

_OWN_CODEC = "custom"
"""Stands for the key of a codec that is not ours."""
_MEMO = "sluicegate.keys"
_WORKER_TIMEOUT = timedelta(seconds=5)
_DOCS = 'see "Changing keys" in docs/privacy.md'


class KeyRecord(BaseModel):
    """Keys are named by their ids."""

    writes: str = PLAIN
    reads: set[str] = {PLAIN}
    retired: dict[str, float] = {}
    """The keys that stored data may still need, and when each stopped being the one that writes."""
    ahead: set[str] = set()
    """The keys that clients have written with before any worker did."""

    @property
    def needed(self) -> set[str]:
        return {self.writes, *self.retired, *self.ahead}


class KeyCheck(client.Interceptor):
    """As an interceptor, it checks before each call that sends a workflow something."""

    def __init__(self, temporal: client.Client, names: Names, trusted_for: float) -> None:
        self._temporal = temporal
        self._names = names
        self._trusted_for = trusted_for
        self._workers = 0
        self._at_connect: tuple[KeyRecord | None, float] = None, 0.0
        self._trusted_until = 0.0
        self._checking: asyncio.Future[None] | None = None

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _Checked(next, self)

    async def can_read(self) -> None:
        """Raises unless this process can decode what the workers write."""
        self._at_connect = await self._read(), time.monotonic()

    async def retired(self) -> set[str]:
        """The keys that no longer write. None of them, if this process still writes with one."""
        own, record = await self._own(), await self._read()
        if not (record and record.retired and record.writes == own.writes):
            return set()
        # What was stored in plain text is as old, and would keep a retired key from being dropped.
        return {*record.retired, PLAIN} - {own.writes}

    async def before_write(self) -> None:
        """A client may outlive a change of keys, so its check is repeated now and then."""
        if self._workers or time.monotonic() < self._trusted_until:
            return
        if self._checking is None or self._checking.done():
            self._checking = asyncio.ensure_future(self._check_client())
        await asyncio.shield(self._checking)

    @asynccontextmanager
    async def as_worker(self) -> AsyncIterator[None]:
        """A worker may change the keys, and is not checked again, since it must finish its work."""
        await self._check_worker()
        self._workers += 1
        try:
            yield
        finally:
            self._workers -= 1

    async def _check_worker(self) -> None:
        own, record = await self._own(), await self._read()
        if record:
            own.retired = {
                key: at
                for key, at in record.retired.items()
                if key in own.reads or await self._stores_anything_from_before(at)
            }
            own.ahead = record.ahead - {own.writes}
            _require(own.reads, {record.writes, *own.retired, *own.ahead})
            if own.writes not in record.reads and await self._a_worker_answers():
                # That may be one that has started together with this one.
                _require_workers_read(own, await self._read() or record)
            own.retired[record.writes] = time.time()
            own.retired = {k: at for k, at in own.retired.items() if k not in (PLAIN, own.writes)}
        if own != (record or KeyRecord()):
            await self._write(own, WorkflowIDConflictPolicy.TERMINATE_EXISTING)

    async def _check_client(self) -> None:
        own, (record, read_at) = await self._own(), self._at_connect
        stale = time.monotonic() > read_at + self._trusted_for
        if stale or record is None or own.writes not in record.needed:  # so it may be rewritten
            record, read_at = await self._read(), time.monotonic()
        self._at_connect = None, 0.0  # After a refusal, the next try looks again.
        if record is None and own.writes != PLAIN:  # it is here before the first worker
            await self._write(own, WorkflowIDConflictPolicy.USE_EXISTING)
            record = await self._read()
        if record:
            _require(own.reads, record.needed)
            if own.writes == PLAIN != record.writes:
                raise ConfigError(
                    "this deployment is encrypted, and this process would write plain text into "
                    f"it; give it the workers' keys, in their order ({_DOCS})"
                )
            _require_workers_read(own, record)
            if own.writes not in record.needed:
                record.ahead.add(own.writes)
                await self._write(record, WorkflowIDConflictPolicy.TERMINATE_EXISTING)
        self._trusted_until = read_at + self._trusted_for

    async def _own(self) -> KeyRecord:
        codec = self._codec(self._names.keys)
        if codec is None:
            return KeyRecord()
        if isinstance(codec, Encryption):
            return KeyRecord(writes=codec.writes, reads={PLAIN, *codec.reads})
        sample = [Payload(metadata={"encoding": b"json/plain"}, data=b"0")]
        writes = PLAIN if await codec.encode(sample) == sample else _OWN_CODEC
        return KeyRecord(writes=writes, reads={PLAIN, _OWN_CODEC})

    async def _read(self) -> KeyRecord | None:
        """None if nobody has used the deployment. Raises if this process cannot decode it."""
        handles = map(self._temporal.get_workflow_handle, (self._names.keys, self._names.ledger))
        page, ledger = await asyncio.gather(*map(describe, handles))
        if page:
            return KeyRecord.model_validate(await _decoded(page, _MEMO))
        # Workers without a codec write no record, and format 1 has none.
        if ledger is None:
            return None
        await _decoded(ledger, DIRECTORY_MEMO)
        stored = ledger.raw_info.memo.fields.get(DIRECTORY_MEMO)
        codec = self._codec(ledger.id)
        encoded = stored and codec and await codec.decode([stored]) != [stored]
        return await self._own() if encoded else KeyRecord()

    async def _write(self, record: KeyRecord, policy: WorkflowIDConflictPolicy) -> None:
        await self._temporal.start_workflow(
            PAGE_WORKFLOW,
            args=[b"", True],
            id=self._names.keys,
            task_queue=self._names.task_queue,
            id_conflict_policy=policy,
            memo={_MEMO: record},
            static_summary="Records which keys the workers have",
        )

    async def _stores_anything_from_before(self, moment: float) -> bool:
        names = self._names
        older = await self._temporal.count_workflows(
            f"{with_prefix(names.task_queue + '/')} AND "
            f"WorkflowId != {quoted(names.keys)} AND StartTime < {at(moment)}"
        )
        return older.count > 0

    async def _a_worker_answers(self) -> bool:
        ledger = self._temporal.get_workflow_handle(self._names.ledger)
        with suppress(RPCError, client.WorkflowQueryFailedError):
            await ledger.query("__temporal_workflow_metadata", rpc_timeout=_WORKER_TIMEOUT)
            return True
        return False

    def _codec(self, workflow_id: str) -> PayloadCodec | None:
        context = WorkflowSerializationContext(self._temporal.namespace, workflow_id)
        return self._temporal.data_converter.with_context(context).payload_codec


def key_of(stored: Payload) -> str:
    """The id of the key that a payload was written with."""
    plain = stored.metadata.get("encoding", b"").endswith(b"/plain")
    return stored_key_id(stored) or (PLAIN if plain else _OWN_CODEC)


async def _decoded(run: client.WorkflowExecution, memo: str) -> Any:
    try:
        return await run.memo_value(memo, None)
    except ConfigError:
        raise
    except Exception as error:  # A user's codec may raise anything.
        raise ConfigError(
            f"this process's codec cannot read the deployment ({type(error).__name__}: {error}); "
            "give it the codec and keys that the workers have"
        ) from error


def _require(own: set[str], needed: set[str]) -> None:
    if missing := sorted(needed - own):
        raise ConfigError(
            f"this deployment has data that needs key {', '.join(missing)}, which this process "
            f"lacks; {_DOCS}"
        )


def _require_workers_read(own: KeyRecord, workers: KeyRecord) -> None:
    if own.writes not in workers.reads:
        raise ConfigError(
            f"the workers lack key {own.writes}, so they could not read what this process "
            f"writes; restart them with that key first ({_DOCS})"
        )


class _Checked(client.OutboundInterceptor):
    def __init__(self, next: client.OutboundInterceptor, check: KeyCheck) -> None:
        super().__init__(next)
        self._check = check.before_write

    async def start_workflow(
        self, input: client.StartWorkflowInput
    ) -> client.WorkflowHandle[Any, Any]:
        await self._check()
        return await super().start_workflow(input)

    async def signal_workflow(self, input: client.SignalWorkflowInput) -> None:
        await self._check()
        await super().signal_workflow(input)

    async def start_workflow_update(
        self, input: client.StartWorkflowUpdateInput
    ) -> client.WorkflowUpdateHandle[Any]:
        await self._check()
        return await super().start_workflow_update(input)

    async def query_workflow(self, input: client.QueryWorkflowInput) -> Any:
        await self._check()
        return await super().query_workflow(input)

    async def terminate_workflow(self, input: client.TerminateWorkflowInput) -> None:
        await self._check()
        await super().terminate_workflow(input)
