"""Gauges of each provider's admission. No tenant is a label, so their number is bounded."""

import time
from datetime import timedelta

from temporalio.common import MetricMeter
from temporalio.runtime import Runtime

from sluicegate.model.reports import ProviderStatus
from sluicegate.store.deployment import Deployment
from sluicegate.store.names import ADMISSION_WAIT

BUCKETS = {ADMISSION_WAIT: (0.1, 0.3, 1, 3, 10, 30, 60, 300, 900, 3600, 4 * 3600, 86400)}
"""For a runtime's `histogram_bucket_overrides`: the SDK's own end at a few seconds."""
_MOST_ACCOUNTS = 100


class Gauges:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        runtime = deployment.temporal.service_client.config.runtime or Runtime.default()
        self._meter = runtime.metric_meter

    async def update(self, provider: str) -> None:
        if self._meter is MetricMeter.noop:
            return
        status: ProviderStatus = await self._deployment.admission(provider).query(
            "status", time.time(), result_type=ProviderStatus, rpc_timeout=timedelta(seconds=20)
        )
        labels = {"provider": provider, "task_queue": self._deployment.names.task_queue}
        for name, description, value in (
            ("backlog", "Due tasks in line", status.waiting),
            ("oldest_wait_seconds", "How long the oldest has been due", status.oldest_wait or 0),
            ("slots_used", "Jobs that hold a slot", status.running),
            ("paused", "1 while the provider is paused", status.pause is not None),
            ("stops", "Handlers and accounts held back", len(status.stops)),
        ):
            self._meter.create_gauge_float(f"sluicegate_{name}", description).set(value, labels)
        accounts = [(each.name, each.limits) for each in status.accounts if each.limits]
        for account, limits in [("", status.limits), *accounts[:_MOST_ACCOUNTS]]:
            for each in limits:
                # The amount is left out of the labels, so that changing it begins no new series.
                about = {"account": account, "kind": each.kind, "unit": each.unit}
                about["per"] = each.name.rpartition("/")[2]
                for name, description, amount in (
                    ("limit", "A budget, or a rate of an account or in a unit", each.limit),
                    ("limit_used", "How much of it is used or reserved", each.used),
                ):
                    gauge = self._meter.create_gauge_float(f"sluicegate_{name}", description)
                    gauge.set(float(amount), labels | about)
