"""The most that admission can grant, with no tasks or provider to slow it."""

import asyncio
import time
from collections.abc import AsyncIterator
from decimal import Decimal
from itertools import count

from temporalio import activity
from temporalio.worker import Worker

from benchmarks import core
from benchmarks.report import Row
from benchmarks.server import temporal_server
from sluicegate.activities.delivery import Delivery
from sluicegate.activities.journal import JournalActivities
from sluicegate.admission.messages import (
    Ask,
    Entry,
    Grant,
    Lane,
    Message,
    Outcome,
    Release,
    Settle,
    Ticket,
    Used,
)
from sluicegate.admission.state import STATE, AdmissionState
from sluicegate.model.config import Config
from sluicegate.store.deployment import Deployment
from sluicegate.worker import RUNNER
from sluicegate.workflows.admission import AdmissionWorkflow
from sluicegate.workflows.controls import ControlsWorkflow
from sluicegate.workflows.journal import JournalWorkflow

_WAITING = 1000


async def one_workflow(quick: bool) -> AsyncIterator[Row]:
    numbers, granted = count(), set[str]()

    def ask() -> Ask:
        number = next(numbers)
        return Ask(Entry(Lane("", "", "job"), Ticket(0, number, number, f"{number:032x}")))

    @activity.defn(name="sluicegate.notify")
    async def play_tasks(grants: list[Grant]) -> list[Message]:
        """Use each grant at once, and put another ticket in line."""
        mail: list[Message] = []
        for grant in grants:
            granted.add(grant.id)
            settle = Settle(grant.id, Outcome.ANSWERED, sent=True, at=time.time())
            mail += [settle, Release(grant.id, used=Used(grant.id, {"tasks": Decimal(1)})), ask()]
        await deployment.tell("acme", mail)
        return []

    async with temporal_server() as server:
        deployment = Deployment(server.temporal, "ceiling")
        temporal, names = deployment.temporal, deployment.names
        async with Worker(
            temporal,
            task_queue=names.admission_queue,
            workflows=[AdmissionWorkflow, ControlsWorkflow, JournalWorkflow],
            activities=[
                play_tasks,
                Delivery(deployment).save_controls,
                JournalActivities(deployment, Config()).write,
            ],
            workflow_runner=RUNNER,
            disable_eager_activity_execution=True,
        ):
            await temporal.start_workflow(
                AdmissionWorkflow.run,
                STATE.pack(AdmissionState("acme", "ceiling")),
                id=names.admission("acme"),
                task_queue=names.admission_queue,
            )
            await deployment.tell("acme", [ask() for _ in range(_WAITING)])
            await asyncio.sleep(2)
            before, began = len(granted), time.monotonic()
            await asyncio.sleep(3 if quick else 15)
            speed = (len(granted) - before) / (time.monotonic() - began)
    yield Row("One admission workflow, fed synthetic tickets", f"{speed:,.0f} grants/s")


async def pure_core(quick: bool) -> AsyncIterator[Row]:
    waiting, tenants = (5000, 250) if quick else (100_000, 5000)
    speed = core.measure(waiting, tenants)
    title = f"Pure core, {waiting:,} waiting, {tenants:,} tenants"
    alone, with_pages = speed.grants_per_second, speed.grants_per_second_with_pages
    figure = f"{alone:,.0f} grants/s, {with_pages:,.0f} with page rewrites"
    yield Row(title, figure, "20,000 grants/s", alone >= 20_000)
