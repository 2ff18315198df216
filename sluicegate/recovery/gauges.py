"""Gauges of each provider's admission. No tenant or account is a label, so they are few."""

import time
from datetime import timedelta
from decimal import Decimal

from temporalio.common import MetricMeter
from temporalio.runtime import Runtime

from sluicegate.model.periods import quarter_of
from sluicegate.model.reports import LimitUse, ProviderStatus
from sluicegate.store.deployment import Deployment
from sluicegate.store.names import ADMISSION_WAIT

BUCKETS = {ADMISSION_WAIT: (0.1, 0.3, 1, 3, 10, 30, 60, 300, 900, 3600, 4 * 3600, 86400)}
"""For a runtime's `histogram_bucket_overrides`: the SDK's own end at a few seconds."""

Labels = tuple[tuple[str, str], ...]


class Gauges:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        runtime = deployment.temporal.service_client.config.runtime or Runtime.default()
        self._meter = runtime.metric_meter
        self._idle: dict[str, tuple[str, int, int]] = {}
        """Each admission's run and length, and the quarter of an hour, when it was seen at rest."""

    async def update(self, provider: str) -> None:
        if self._meter is MetricMeter.noop:
            return
        # Temporal Cloud bills a query, and only a message or a new period changes one at rest.
        run = await self._deployment.admission(provider).describe()
        if self._idle.get(provider) == (
            version := (run.run_id, run.history_length, quarter_of(time.time()))
        ):
            return
        status: ProviderStatus = await self._deployment.admission(provider).query(
            "status", time.time(), result_type=ProviderStatus, rpc_timeout=timedelta(seconds=20)
        )
        limits = (*status.limits, *(each for account in status.accounts for each in account.limits))
        sliding = any(each.used and each.kind == "rate" for each in limits)
        if not (status.waiting or status.stops or status.pause or sliding):
            self._idle[provider] = version
        labels = {"provider": provider, "task_queue": self._deployment.names.task_queue}
        for name, description, value in (
            ("backlog", "Due tasks in line", status.waiting),
            ("oldest_wait_seconds", "How long the oldest has been due", status.oldest_wait or 0),
            ("slots_used", "Jobs that hold a slot", status.running),
            ("paused", "1 while the provider is paused", status.pause is not None),
            ("stops", "Handlers and accounts held back", len(status.stops)),
        ):
            self._set(name, description, value, labels)
        for each in status.limits:
            about = labels | dict(_labels(each))
            self._set("limit", "A budget, or a rate in a unit", each.limit, about)
            self._set("limit_used", "How much of it is used or reserved", each.used, about)
        fullest: dict[Labels, Decimal] = {}
        for each in (limit for account in status.accounts for limit in account.limits):
            share = each.used / each.limit if each.limit else Decimal(1)
            fullest[_labels(each)] = max(share, fullest.get(_labels(each), share))
        for kind, share in fullest.items():
            self._set("account_limit_ratio", "Of the fullest account", share, labels | dict(kind))

    def _set(
        self, name: str, description: str, value: float | Decimal, labels: dict[str, str]
    ) -> None:
        self._meter.create_gauge_float(f"sluicegate_{name}", description).set(float(value), labels)


def _labels(limit: LimitUse) -> Labels:
    """Without the amount, so that changing it begins no new series."""
    return ("kind", limit.kind), ("unit", limit.unit), ("per", limit.name.rpartition("/")[2])
