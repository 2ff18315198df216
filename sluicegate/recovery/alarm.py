"""Telling webhooks and the metrics what needs attention."""

import asyncio
import time
import uuid
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from temporalio.client import WorkflowExecution
from temporalio.common import MetricMeter
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.runtime import Runtime

from sluicegate.activities.webhooks import (
    LONGEST_WAIT,
    TRIED_FOR,
    Webhook,
    WebhookFailed,
    attention,
    load_webhooks,
)
from sluicegate.client.attention import read_status, shortened, unanswered
from sluicegate.client.connection import require_worker
from sluicegate.model.alerts import ALERT_KINDS, Alert
from sluicegate.model.backoff import backoff
from sluicegate.model.config import Config
from sluicegate.model.errors import ConfigError, SluicegateError, Unavailable
from sluicegate.model.logs import log
from sluicegate.store.deployment import Deployment
from sluicegate.store.events import WEBHOOK, Event, start_event
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.names import short
from sluicegate.store.queries import OPEN, with_prefix

State = Literal["started", "ended"]

_PAGES = "alert/"
_MEMO = "sluicegate.alert"
_CONFIRM_AFTER = 3.0
"""A change is told only if it still holds after this long."""
_LISTS = 8
"""What a round counts as. One worker then makes one every 8 s, and several take turns."""
_NO_STATUS = "`status` gets no answer, so other alerts may be missing; see the workers' log"
_WATCH_EVERY = 5.0
_GONE_AFTER = 20.0
"""A deploy may leave no worker for a moment."""


class _Reading(NamedTuple):
    """The alerts of one moment, by the ids of their pages."""

    shown: dict[str, Alert]
    lasting: Container[str] | None
    """Also those that a long list leaves out. None if nobody can tell."""

    def has_ended(self, id: str) -> bool:
        return self.lasting is not None and id not in self.lasting


class Alarm:
    """An open page stands for each alert that has been told, so any worker can tell its end."""

    def __init__(self, deployment: Deployment, config: Config) -> None:
        self._deployment, self._providers = deployment, set(config.providers)
        hooks = config.webhooks.items()
        self._receivers = [WEBHOOK + name for name, hook in hooks if "attention" in hook.events]
        runtime = deployment.temporal.service_client.config.runtime or Runtime.default()
        self._meter = runtime.metric_meter
        self._told: set[str] = set()
        """The runs of the pages whose events this worker has made sure of."""

    @property
    def is_wanted(self) -> bool:
        return bool(self._receivers) or self._meter is not MetricMeter.noop

    async def round(self) -> int:
        before = await self._read()
        if not self._receivers:
            return _LISTS
        prefix = self._deployment.names.page(_PAGES)
        listed = self._deployment.temporal.list_workflows(f"{with_prefix(prefix)} AND {OPEN}")
        pages = {run.id: run async for run in listed if run.id.startswith(prefix)}
        after = before
        if before.shown.keys() - pages.keys() or any(map(before.has_ended, pages)):
            await asyncio.sleep(_CONFIRM_AFTER)
            after = await self._read()
        for id, ended in pages.items():
            if before.has_ended(id) and after.has_ended(id):
                await self._tell(ended, "ended")
                with unless_missing():
                    await self._deployment.handle(ended).signal("discard")
        for id in before.shown.keys() & after.shown.keys():
            page = pages.get(id) or await self._open(id, after.shown[id])
            if page and page.run_id not in self._told:
                await self._tell(page, "started")
                self._told.add(page.run_id)
        return _LISTS

    async def _read(self) -> _Reading:
        deployment = self._deployment

        def by_page(alerts: Iterable[Alert]) -> dict[str, Alert]:
            return {deployment.names.page(f"{_PAGES}{a.kind}/{short(a.key)}"): a for a in alerts}

        try:
            alerts = (await read_status(deployment, self._providers)).attention
            lasting = by_page([*alerts, *shortened(alerts)])
        except Unavailable as error:  # as when one provider's admission keeps failing
            alerts = [Alert.of("no_worker", _NO_STATUS, detail=str(error), about=["status"])]
            lasting = None
        gauge = self._meter.create_gauge("sluicegate_attention", "What needs a person, by kind")
        for kind in ALERT_KINDS if lasting is not None else [alerts[0].kind]:
            count = sum(alert.kind == kind for alert in alerts)
            gauge.set(count, {"kind": kind, "task_queue": deployment.names.task_queue})
        return _Reading(by_page(shortened(alerts)), lasting)

    async def _open(self, id: str, alert: Alert) -> WorkflowExecution | None:
        temporal = self._deployment.temporal
        with suppress(WorkflowAlreadyStartedError):
            summary = "Open while something needs attention"
            memo = {_MEMO: alert.model_dump(exclude={"detail"})}
            await self._deployment.start_page(id, summary, keep=True, memo=memo)
        return await describe(temporal.get_workflow_handle(id))

    async def _tell(self, page: WorkflowExecution, state: State) -> None:
        with suppress(ConfigError):  # It was written under a key that has been removed since.
            body = attention(Alert.model_validate(await page.memo_value(_MEMO)), state)
            for receiver in self._receivers:
                event = Event(receiver=receiver, id=f"{page.run_id}-{state}", body=body)
                await start_event(self._deployment, event)


class Watchdog:
    """For `serve`. With no worker, no workflow can deliver an event, so this sends it itself."""

    def __init__(self, deployment: Deployment, config: Config) -> None:
        self._deployment = deployment
        self._webhooks = load_webhooks(config, "attention")

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                while self._webhooks:
                    alert, id = await self._until_gone(), uuid.uuid4().hex
                    self._tell(group, f"{id}-started", attention(alert, "started"))
                    while await self._look():
                        pass
                    self._tell(group, f"{id}-ended", attention(alert, "ended"))
        finally:
            for webhook in self._webhooks.values():
                await webhook.http.aclose()

    async def _until_gone(self) -> Alert:
        seen_at = time.monotonic()
        while True:
            if (alert := await self._look()) is None:
                seen_at = time.monotonic()
            elif time.monotonic() > seen_at + _GONE_AFTER:
                return alert

    async def _look(self) -> Alert | None:
        await asyncio.sleep(_WATCH_EVERY)
        try:
            await require_worker(self._deployment)
        except SluicegateError as error:
            return unanswered(error if isinstance(error, Unavailable) else Unavailable(error))
        return None

    def _tell(self, group: asyncio.TaskGroup, id: str, body: str) -> None:
        for name, webhook in self._webhooks.items():
            group.create_task(_send_until_taken(name, webhook, id, body))


async def _send_until_taken(name: str, webhook: Webhook, id: str, body: str) -> None:
    give_up, failures = time.monotonic() + TRIED_FOR, 0
    while time.monotonic() < give_up:
        try:
            return await webhook.send(id, body)
        except WebhookFailed as error:
            log.warning("%s: %s", name, error)
        await asyncio.sleep(backoff(failures, longest=LONGEST_WAIT))
        failures += 1
    return None
