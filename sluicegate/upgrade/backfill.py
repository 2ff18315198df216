"""Filling the journals with what was bought before the upgrade, from the records that remain."""

import asyncio
import time

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import WorkflowExecution

from sluicegate.admission.cost import add_dated, decode
from sluicegate.admission.journal import Backfill, Book, Sums, payer, split_grant
from sluicegate.model.periods import quarter_of
from sluicegate.model.records import Status
from sluicegate.store.deployment import Deployment
from sluicegate.store.jobs import find_job
from sluicegate.store.journal import fill, into_pages, write_segment
from sluicegate.store.missing import describe
from sluicegate.store.names import FIRST_RUN, STATUS, digest
from sluicegate.store.purchases import read_receipts, runs_since
from sluicegate.store.queries import in_groups, quoted
from sluicegate.store.shapes import Purchase
from sluicegate.store.tasks import read_life, read_purchases

Bought = tuple[str, str | None, Purchase]
"""A purchase, after its task's id and its tenant."""


async def backfill(deployment: Deployment, books: dict[str, Book], timezone: str | None) -> None:
    """`books` are those that wait for it, by provider. Doing it twice adds nothing."""
    sums: dict[str, Sums] = {provider: {} for provider in books}
    orders = {provider: book.backfill for provider, book in books.items() if book.backfill}
    entered = {provider: set(order.entered) for provider, order in orders.items()}
    for task, tenant, job in (await _bought(deployment)).values():
        if (order := orders.get(job.provider)) is None or not _is_earlier(job, order):
            continue
        # Format 1 names no grant, but its task had only the one job.
        id = job.grant if split_grant(job.grant)[0] else digest(task)
        if id in entered[job.provider]:
            continue
        if charge := order.estimates.get(job.grant):
            add_dated(sums[job.provider], charge.payer, charge.quarter, decode(charge.cost))
        else:
            whose = payer(tenant or "", job.account or "", job.handler)
            add_dated(sums[job.provider], whose, quarter_of(job.at), job.usage)
    since = time.time() - await _retention(deployment)
    for provider in orders:
        pages = list(into_pages(provider, sums[provider], timezone))
        for segment, data in pages:
            await write_segment(deployment, segment.page, data)
        await fill(deployment, provider, [segment for segment, _ in pages], since)


def _is_earlier(job: Purchase, order: Backfill) -> bool:
    epoch, number = split_grant(job.grant)
    return number <= order.grants if epoch == order.epoch else job.at < order.before


async def _bought(deployment: Deployment) -> dict[str, Bought]:
    """By grant. A first run that still waits has bought nothing, so the backlog is not read."""
    sent = f"{STATUS.name} != {quoted(Status.PENDING_SUBMIT)} OR ExecutionStatus != 'Running'"
    query = f"{runs_since(deployment, 0)} AND ({FIRST_RUN.name} IS NULL OR {sent})"
    latest: dict[str, tuple[float, list[Bought]]] = {}

    async def read(run: WorkflowExecution) -> None:
        life = await read_life(deployment, run)
        still_open = None if run.close_time else await describe(deployment.handle(run))
        latest_job = await find_job(deployment, still_open) if still_open else None
        jobs = await read_purchases(deployment, run, job=latest_job)
        # A task's last run lists the jobs of all its earlier ones.
        if (began := run.start_time.timestamp()) > latest.get(run.id, (0, []))[0]:
            latest[run.id] = began, [(life.id, life.tenant, job) for job in jobs]

    async for runs in in_groups(deployment.temporal.list_workflows(query)):
        await asyncio.gather(*map(read, runs))
    bought = {each[2].grant: each for _, jobs in latest.values() for each in jobs}
    for receipt in await read_receipts(deployment, 0):
        bought |= {job.grant: ("", receipt.tenant, job) for job in receipt.purchases}
    return bought


async def _retention(deployment: Deployment) -> float:
    request = DescribeNamespaceRequest(namespace=deployment.temporal.namespace)
    namespace = await deployment.temporal.workflow_service.describe_namespace(request)
    return namespace.config.workflow_execution_retention_ttl.ToSeconds()
