"""What every worker checks every few seconds. While all is well, none of it writes anything."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from datetime import UTC, timedelta
from functools import partial

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
    ListWorkflowExecutionsRequest,
)
from temporalio.service import RPCError, RPCStatusCode

from sluicegate.activities.track import Tracker
from sluicegate.admission.ledger import LEDGER, LedgerState, TenantTerms
from sluicegate.admission.messages import Configure
from sluicegate.admission.state import STATE, AdmissionState, Holder
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.logs import log
from sluicegate.model.markdown import code
from sluicegate.recovery.gauges import Gauges
from sluicegate.recovery.restart import ensure_running
from sluicegate.store.deployment import Deployment
from sluicegate.store.names import PROVIDER, STATUS, keyword, quoted
from sluicegate.store.retries import persistently
from sluicegate.store.singletons import LedgerSettings
from sluicegate.store.slots import reconcile
from sluicegate.workflows.admission import AdmissionWorkflow
from sluicegate.workflows.ledger import LedgerWorkflow

_CHECK_INTERVAL = 2.0
_AUDIT_INTERVAL = 5.0
"""A holder is looked into when two audits in a row have seen it."""
_QUERY_TIMEOUT = timedelta(seconds=20)


class Supervisor:
    def __init__(
        self, deployment: Deployment, catalog: Catalog, tracker: Tracker, identity: str
    ) -> None:
        self._deployment = deployment
        self._catalog = catalog
        self._tracker = tracker
        self._identity = identity
        self._tenants = {
            name: TenantTerms(t.quota, t.weight) for name, t in catalog.config.tenants.items()
        }
        self._holders: dict[str, set[str]] = {}
        self._idle_at: dict[str, tuple[str, int]] = {}

    async def start(self) -> None:
        """Put this worker's file into force."""
        catalog, deployment = self._catalog, self._deployment
        settings = LedgerSettings(
            providers=list(catalog.providers),
            handlers=list(catalog.handlers),
            tenants=self._tenants,
        )

        async def configure_ledger() -> None:
            await self._ensure_ledger()
            await deployment.ledger.signal("configure", settings)

        async def configure(provider: str) -> None:
            await self._ensure_admission(provider)
            await deployment.tell(provider, [Configure(catalog.limits(provider))])
            await self._share_poll_rate(provider)

        await persistently("configure the ledger", configure_ledger, until_found=True)
        await asyncio.gather(
            *(
                persistently("configure admission", partial(configure, p), until_found=True)
                for p in catalog.providers
            )
        )

    async def run(self) -> None:
        gauges = Gauges(self._deployment)
        duties = [_every(_CHECK_INTERVAL, self._ensure_ledger)]
        for provider in self._catalog.providers:
            duties += [
                _every(_CHECK_INTERVAL, partial(self._ensure_admission, provider)),
                _every(_CHECK_INTERVAL, partial(self._share_poll_rate, provider)),
                _every(_AUDIT_INTERVAL, partial(self._audit, provider)),
                _every(_AUDIT_INTERVAL, partial(gauges.update, provider)),
            ]
        await asyncio.gather(*duties)

    async def _ensure_ledger(self) -> None:
        blank = partial(LEDGER.pack, LedgerState(file=self._tenants))
        summary = "Keeps each tenant within its quota, across all providers"
        deployment = self._deployment
        await ensure_running(deployment, deployment.ledger, LedgerWorkflow, blank, summary)

    async def _ensure_admission(self, provider: str) -> None:
        def blank() -> bytes:
            epoch = uuid.uuid4().hex[:12]
            return STATE.pack(
                AdmissionState(provider, epoch, limits=self._catalog.limits(provider))
            )

        summary = f"Admits tasks to provider {code(provider)}, within its limits"
        deployment = self._deployment
        await ensure_running(
            deployment, deployment.admission(provider), AdmissionWorkflow, blank, summary
        )

    async def _audit(self, provider: str) -> None:
        """Find the slots of terminated tasks, and the rate tokens that a dying worker left out."""
        admission = self._deployment.admission(provider)
        run = await admission.describe()
        if self._idle_at.get(provider) == (run.run_id, run.history_length):
            return
        if run.raw_description.pending_workflow_task.attempt > 1:
            return  # it is struggling to replay, and a query would be one more replay
        holders: dict[str, Holder] = await admission.query(
            "grants", result_type=dict[str, Holder], rpc_timeout=_QUERY_TIMEOUT
        )
        if not holders:
            self._idle_at[provider] = run.run_id, run.history_length
        old = self._holders.get(provider, set()) & holders.keys()
        self._holders[provider] = set(holders)
        if not old:
            return
        alive = await self._active_tasks(provider)
        for grant in old:
            holder, ticket = holders[grant], holders[grant].entry.ticket
            # A run that began later may be a retry, which knows nothing of this grant.
            doubtful = holder.attempt or alive.get(ticket.task) != ticket.created
            if doubtful and (
                messages := await reconcile(self._deployment, provider, grant, holder)
            ):
                await self._deployment.tell(provider, messages)

    async def _active_tasks(self, provider: str) -> dict[str, int]:
        """When each began. One list spares asking about thousands of healthy holders."""
        names = self._deployment.names
        query = (
            f"TaskQueue = {quoted(names.task_queue)} AND ExecutionStatus = 'Running' AND "
            f"{PROVIDER.name} = {quoted(keyword(provider))} AND "
            f"{STATUS.name} IN ('SUBMITTED', 'RUNNING')"
        )
        # Not `list_workflows`, which would stall the worker while it decodes thousands of runs.
        temporal, began = self._deployment.temporal, {}
        request = ListWorkflowExecutionsRequest(namespace=temporal.namespace, query=query)
        try:
            while True:
                page = await temporal.workflow_service.list_workflow_executions(request)
                for run in page.executions:
                    seconds = run.start_time.ToDatetime(UTC).timestamp()
                    began[names.task_id(run.execution.workflow_id)] = round(seconds * 1000)
                request.next_page_token = page.next_page_token
                if not page.next_page_token:
                    return began
        except RPCError as error:
            log.debug("cannot list tasks, so asking about each: %s", error)
            return began

    async def _share_poll_rate(self, provider: str) -> None:
        if not self._catalog.providers[provider].poll_rate:
            return
        temporal, workers = self._deployment.temporal, set()
        request = DescribeTaskQueueRequest(
            namespace=temporal.namespace,
            task_queue=TaskQueue(name=self._deployment.names.task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        )
        try:
            for poller in (await temporal.workflow_service.describe_task_queue(request)).pollers:
                workers.add(poller.identity)
        except RPCError as error:
            if error.status != RPCStatusCode.UNIMPLEMENTED:
                raise
        self._tracker.share_poll_rate(provider, len(workers | {self._identity}))


async def _every(seconds: float, duty: Callable[[], Awaitable[None]]) -> None:
    complained = -60.0
    while True:
        await asyncio.sleep(seconds)
        try:
            await duty()
        except Exception as error:
            if time.monotonic() > complained + 60:
                complained = time.monotonic()
                log.warning("a routine check failed, and will be repeated: %r", error)
