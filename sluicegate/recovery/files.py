"""Keeping this worker's file in force, and ending the files that no live worker has.

Each worker serves a task queue named after the digest of its file's limits. A file is live while
a query on that queue is answered, so a worker writes nothing to stay live.
"""

import asyncio
import hashlib
from contextlib import suppress
from datetime import timedelta

from pydantic_core import to_json
from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from sluicegate.admission.messages import Configure, Lapse
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.logs import log
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import describe
from sluicegate.store.singletons import FilesInForce, LedgerSettings, files_in_force

_PROBE_TIMEOUT = timedelta(seconds=3)
_PROBES = 2
_BEACON_TIMEOUT = timedelta(minutes=1)
"""A beacon completes as soon as a worker runs it. This ends one that nobody serves."""
_USABLE = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.COMPLETED)
_UNANSWERED = (
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.FAILED_PRECONDITION,
    RPCStatusCode.RESOURCE_EXHAUSTED,  # another worker's probe is already waiting
)


class WorkerFile:
    """In its methods, a `provider` of None stands for the ledger."""

    def __init__(self, deployment: Deployment, catalog: Catalog) -> None:
        self._deployment = deployment
        self.limits = {provider: catalog.limits(provider) for provider in catalog.providers}
        self.tenants = catalog.tenants()
        self._handlers = sorted(catalog.handlers)
        content = to_json([self.limits, self.tenants, self._handlers])
        self.digest = hashlib.sha256(content).hexdigest()[:16]
        self._seen: dict[str | None, FilesInForce] = {}

    async def announce(self, provider: str | None) -> None:
        if provider is not None:
            await self._deployment.tell(provider, [Configure(self.limits[provider], self.digest)])
            return
        settings = LedgerSettings(
            providers=list(self.limits),
            handlers=self._handlers,
            tenants=self.tenants,
            digest=self.digest,
        )
        await self._deployment.ledger.signal("configure", settings)

    async def keep_in_force(self, provider: str | None, run: WorkflowExecutionDescription) -> None:
        if (files := await files_in_force(run)) is None:
            return
        before, self._seen[provider] = self._seen.get(provider), files
        if files.differ != bool(before and before.differ):
            subject = "tenants" if provider is None else f"provider {provider}"
            if files.differ:
                log.warning(
                    "workers' files differ on %s; the strictest of each limit holds", subject
                )
            else:
                log.info("workers' files agree on %s again", subject)
        if self.digest not in files.digests:
            await self.announce(provider)

    async def end_lapsed_files(self) -> None:
        others = {digest for files in self._seen.values() for digest in files.digests}
        silent = sorted(others - {self.digest})
        for _ in range(_PROBES):
            if not silent:
                return
            own, *answers = await asyncio.gather(*map(self._answers, [self.digest, *silent]))
            if not own:
                return  # Temporal or this worker is slow, so silence proves nothing
            silent = [d for d, answered in zip(silent, answers, strict=True) if not answered]
        for provider, files in list(self._seen.items()):
            for digest in silent:
                if digest in files.digests and self.digest in files.digests:
                    await self._lapse(provider, digest)
                    files.digests.remove(digest)

    async def _lapse(self, provider: str | None, digest: str) -> None:
        if provider is None:
            await self._deployment.ledger.signal("lapse", digest)
        else:
            await self._deployment.tell(provider, [Lapse(digest)])

    async def _answers(self, digest: str) -> bool:
        name = self._deployment.names.beacon(digest)
        beacon = self._deployment.temporal.get_workflow_handle(name)
        if (run := await describe(beacon)) is None or run.status not in _USABLE:
            with suppress(WorkflowAlreadyStartedError):
                summary = "Shows whether a worker with a certain file is alive"
                await self._deployment.start_page(
                    name, summary, task_queue=name, execution_timeout=_BEACON_TIMEOUT
                )
        try:
            # Temporal Cloud does not bill this query.
            await beacon.query("__temporal_workflow_metadata", rpc_timeout=_PROBE_TIMEOUT)
        except RPCError as error:
            if error.status in _UNANSWERED:
                return False
            raise
        return True
