"""Taking a provider's callback to whichever workflow has the job.

Nothing here decides an outcome. However many callbacks come, to however many processes, only a few
are passed on: Temporal's own records say how many have been.
"""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Callable, Coroutine, Hashable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from temporalio.client import WorkflowExecutionDescription
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate import handlers
from sluicegate.client.connection import reaching_temporal
from sluicegate.client.resolving import resolve
from sluicegate.client.restarting import last_life
from sluicegate.model.errors import BadInput, TaskNotFound, Unavailable
from sluicegate.model.logs import log, loggable
from sluicegate.model.records import Status
from sluicegate.store.addresses import Address, read_secret, read_token
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import PROMPT_CALLBACKS, Callback
from sluicegate.store.jobs import find_job, read_progress
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.retries import warning_on_failure
from sluicegate.store.shapes import JOB_MEMO
from sluicegate.store.tasks import describe_task, read_details, read_life

if TYPE_CHECKING:
    from sluicegate.handlers.catalog import Catalog

_SIGNAL = "callback"
_SECRET_SECONDS = 10.0
"""How long the secret is trusted to be the same, so that forged addresses cost no requests."""
_TRIES = 3
"""To settle a `SUBMIT_UNKNOWN`, each time that the task's age since its end doubles."""


class Callbacks:
    def __init__(self, deployment: Deployment, catalog: Callable[[], Catalog]) -> None:
        self._deployment = deployment
        self._catalog = catalog
        self._secret: bytes | None = None
        self._secret_expires = 0.0
        self._under_way: dict[Hashable, asyncio.Task[None]] = {}

    async def address(self, token: str) -> Address:
        """Raises `TaskNotFound` for a token that no task was given."""
        if time.monotonic() > self._secret_expires:
            await self._share("secret", self._read_secret)
        if self._secret and (address := read_token(self._secret, token)):
            return address
        raise TaskNotFound("no task has this address")

    async def receive(self, token: str, body: bytes, headers: Mapping[str, str]) -> None:
        address = await self.address(token)
        with reaching_temporal():
            run = await describe(self._deployment.task(address.task_id))
            if run is None:
                return
            life, job_id = await read_life(self._deployment, run), None
            # A process in which the handlers do not import can still have the job polled.
            with warning_on_failure("read the job's id from callbacks"):
                if handler := self._catalog().handlers.get(life.handler):
                    job_id = handlers.named_job(handler.callback, body, headers)
            await self._share(
                (address, job_id), lambda: _deliver(self._deployment, run, address, job_id)
            )

    async def _read_secret(self) -> None:
        with reaching_temporal():
            self._secret = await read_secret(self._deployment)
        self._secret_expires = time.monotonic() + (_SECRET_SECONDS if self._secret else 1)

    async def _share(self, key: Hashable, begin: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Callbacks that come at once share one try, which outlasts a sender's patience."""
        if (work := self._under_way.get(key)) is None:
            work = self._under_way[key] = asyncio.create_task(begin())
            work.add_done_callback(lambda _: self._under_way.pop(key))
        await asyncio.shield(work)


async def _deliver(
    deployment: Deployment, run: WorkflowExecutionDescription, address: Address, job_id: str | None
) -> None:
    callback = Callback(mark=address.mark, job_id=job_id)
    life = await read_life(deployment, run)
    if job_id and job_id != life.job_id:
        await _warn_if_stray(deployment, run, address, job_id)
    if not life.status.final:
        if not await _signal(deployment, run, callback):
            latest = await describe_task(deployment, address.task_id)
            run, life = await last_life(deployment, latest)
        # A task that waits to take a job back has left it with a job workflow so far.
        elif life.status is not Status.PENDING_SUBMIT or not await run.memo_value(JOB_MEMO, None):
            return
    if life.status is Status.SUCCEEDED:
        return
    job = await find_job(deployment, run)
    if job is None or job.call.mark != address.mark:
        return
    if life.status is Status.SUBMIT_UNKNOWN and job_id and not job.resolved:
        await _settle(deployment, run, address.task_id, job_id)
    elif job.running and (watcher := await describe(deployment.job(job.grant))):
        await _signal(deployment, watcher, callback)


async def _warn_if_stray(
    deployment: Deployment, run: WorkflowExecutionDescription, address: Address, job_id: str
) -> None:
    """A submit that was taken to have created nothing may have, and only a person can stop that."""
    if any(each.id == job_id for each in (await read_details(run)).jobs):
        return
    job = await find_job(deployment, run)
    if job is None or job.call.mark != address.mark or job.resolved:
        log.warning(
            "task %s: a callback named job %r, from a submit that the task has given up; "
            "check whether the provider bills it",
            address.task_id,
            job_id[:200],
            extra={"task_id": address.task_id},
        )


async def _signal(
    deployment: Deployment, run: WorkflowExecutionDescription, callback: Callback
) -> bool:
    """False if the workflow has closed. After the first few signals, each waits twice as long."""
    handle = deployment.handle(run)
    if run.close_time:
        return False
    with unless_missing():
        earlier = [
            event.event_time.ToNanoseconds() / 1e9
            async for event in handle.fetch_history_events()
            if event.workflow_execution_signaled_event_attributes.signal_name == _SIGNAL
        ]
        beyond = len(earlier) - PROMPT_CALLBACKS
        if beyond < 0 or time.time() >= earlier[-1] + 2**beyond:
            progress = await read_progress(deployment, run)
            sent = callback.model_copy(update={"tracking": progress and progress.tracking})
            # Temporal takes one request with an id, so processes that got this far at once add one.
            name = f"{run.run_id} {len(earlier)} {bool(callback.job_id)}"
            request_id = str(uuid.uuid5(uuid.NAMESPACE_URL, name))
            await deployment.signal_once(run.id, _SIGNAL, sent, request_id)
        return True
    return False


async def _settle(
    deployment: Deployment, run: WorkflowExecutionDescription, id: str, job_id: str
) -> None:
    if not await _may_try(deployment, run):
        raise Unavailable("too many callbacks have named a job for this task")
    try:
        # A person who still takes the task for unknown must not discard its job and its result.
        await resolve(deployment, run, job_id, correctable=False)
    except BadInput as error:
        words = loggable(str(error), encrypted=deployment.encrypted)
        log.warning("task %s: a callback did not settle it: %s", id, words)


async def _may_try(deployment: Deployment, run: WorkflowExecutionDescription) -> bool:
    """Each try takes an id that Temporal gives out only once, as that of an empty page."""
    age = time.time() - run.close_time.timestamp() if run.close_time else 0
    period = int(max(age, 0) // 10).bit_length()
    for number in range(_TRIES):
        with suppress(WorkflowAlreadyStartedError):
            await deployment.start_page(
                deployment.names.page(f"callback/{run.run_id}/{period}/{number}"),
                "Counts a callback's try at settling an unknown submit",
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            )
            return True
    return False
