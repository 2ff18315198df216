"""Saving a result's files, which a job's polls do last. Its task succeeds only after that."""

import asyncio
import re
from collections import defaultdict
from contextlib import suppress

import httpx
from pydantic_core import to_json
from temporalio.service import RPCError

from sluicegate.activities.calls import Calls, unless_stopped
from sluicegate.activities.poll import LASTING
from sluicegate.handlers.contract import Context
from sluicegate.handlers.downloads import PASSING, Download, links_of
from sluicegate.handlers.endings import as_json, inline
from sluicegate.model.backoff import backoff
from sluicegate.model.links import inputs_in
from sluicegate.model.records import ErrorCode, Status, TaskError, TaskSummary
from sluicegate.model.units import parse_duration, utc
from sluicegate.store.blobs import PIECE, read_result
from sluicegate.store.files import Manifest, result_key, write_manifest
from sluicegate.store.job_record import Call, Ending, Tracking

_AT_ONCE = 32
"""Files of one handler. Each takes a few MiB, and for S3 up to 30."""
_LONGEST_WAIT = 15.0
"""Between tries. It is short, since the links are running out."""
_LONGEST_ROW = 120.0
"""How long a bundle stays open for the files of a row."""
_WHOSE = {"handler", "provider", "account", "tenant"}


class Keeper:
    def __init__(self, calls: Calls, http: httpx.AsyncClient) -> None:
        self._calls, self._http = calls, http
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_AT_ONCE))

    async def save(self, call: Call, tracking: Tracking, *, overdue: bool) -> Ending | None:
        """Return how the job ends. None if a fault that may pass is in the way.

        Past its task's deadline it is `overdue`, and goes on only until its `job_timeout`.
        """
        calls = self._calls
        try:
            ending = await self._save(call, tracking)
        except Exception as error:
            tracking.error = calls.complain(call.task_id, "cannot save its files", error)
            wait = backoff(tracking.errors, longest=_LONGEST_WAIT)
            tracking.next_poll = calls.clock.earliest() + wait
            tracking.errors += 1
            patience = parse_duration(calls.catalog.for_call(call).job_timeout)
            if overdue and calls.clock.earliest() >= tracking.submitted + patience:
                assert tracking.unsaved
                return _missing(tracking.unsaved, tracking.error)
            # After a `retry`, a host that only fails now leaves the result as missing as it was.
            stands = isinstance(error, PASSING) and tracking.errors >= LASTING
            return tracking.earlier_ending if stands else None
        tracking.error, tracking.errors = None, 0
        return ending if ending.error else await self._inlined(ending)

    async def save_row(self, call: Call, params: object, ending: Ending, ctx: Context) -> None:
        """Keep a bundled row's files under its own id, since its command may be away for long.

        That command copies and deletes them, and fetches for itself those of a row that lacks any.
        """
        if b"://" not in to_json(ending.result):
            return
        call = call.model_copy(update={"task_id": ctx.task_id, "inputs": inputs_in(params)})
        if links := links_of(ending.result, call.inputs, ctx, self._calls.catalog.credentials):
            tracking = Tracking(job_id=ending.job_id or "", submitted=self._calls.clock.earliest())
            tracking.save_first(Ending(status=ending.status, links=links))
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_ROW):
                    await unless_stopped(self.save(call, tracking, overdue=False))

    async def _inlined(self, ending: Ending) -> Ending:
        """A result may be on a page only because it had to wait, and `run_task` cannot read one."""
        if len(ending.result_pages) == 1:
            with suppress(ValueError, RPCError):
                data = as_json(await read_result(self._calls.deployment, ending.result_pages))
                if len(data) <= PIECE:
                    ending.result, ending.result_pages = inline(data), []
        return ending

    async def _save(self, call: Call, tracking: Tracking) -> Ending:
        calls, unsaved = self._calls, tracking.unsaved
        assert unsaved
        ending, handler = unsaved.model_copy(update={"links": []}), calls.catalog.for_call(call)
        if not handler.keep_files:
            return ending
        ctx, storage = calls.context(call, self._http), calls.deployment.storage
        download = Download(
            handler,
            ctx,
            calls.catalog.credentials,
            calls.job(tracking, ctx) if tracking.job_id else None,
            call.inputs,
            calls.catalog.config.allow_private_urls,
            storage,
            self._turns[call.handler],
            name=re.sub(r"[^\w-]+", "-", call.task_id, flags=re.ASCII).strip("-")[-80:] or "file",
            key=lambda id, _: result_key(call.tenant, call.task_id, id),
        )
        failures = await download.fetch(unsaved.links)
        ending.files = [link.file for link in unsaved.links if link.file]
        if ending.files:
            lacks_one = ending.more_links or any(link.required for link, _ in failures)
            task = TaskSummary(
                id=call.task_id,
                status=Status.FAILED if lacks_one else ending.status,
                created_at=utc(tracking.submitted),
                ended_at=utc(calls.clock.earliest()),
                **call.model_dump(include=_WHOSE),
            )
            await write_manifest(storage, Manifest(task=task, files=ending.files))
        for link, error in sorted(failures, key=lambda failure: not failure[0].required)[:1]:
            problem = calls.text(f"cannot fetch the file in {link.field or 'the result'}: {error}")
            if not link.required:
                ending.warning = ending.warning or problem
            elif isinstance(error, PASSING):
                raise error
            else:
                return _missing(ending, problem)
        if more := ending.more_links:
            kept = f"a task keeps {len(ending.files)} of these files"
            return _missing(ending, f"{kept}, so fetch the other {more:,} by the result's links")
        return ending


def _missing(ending: Ending, problem: str) -> Ending:
    advice = "`retry` asks for it again for nothing, and keep_files = false skips it"
    error = TaskError(code=ErrorCode.NO_RESULT, message=f"{problem}; {advice}")
    return ending.model_copy(update={"links": [], "status": Status.FAILED, "error": error})
