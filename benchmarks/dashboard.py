"""What the dashboard costs with 100,000 tasks waiting for 5,000 tenants.

    python -m benchmarks.dashboard

Admission and the ledger are the pure core, and their answers pass through JSON as they do through
Temporal. The app and its templates are the real ones, with a full hour of samples. The times are
this process's CPU time. Pages that search Temporal's index, the tasks and usage, are not measured.
"""

import asyncio
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import httpx
from pydantic import TypeAdapter

from benchmarks.core import Loop
from sluicegate import Client
from sluicegate.admission.explain import standing
from sluicegate.admission.messages import Configure, Entry, ProviderSettings
from sluicegate.admission.status import provider_status
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.config import Config
from sluicegate.model.limits import parse_budget, parse_concurrency, parse_rate
from sluicegate.model.reports import DeploymentStatus, ProviderStatus, TenantStatus
from sluicegate.web import Caller, create_app
from sluicegate.web.dashboard.monitor import KEPT, STATUS_EVERY

T = TypeVar("T")

WAITING, TENANTS, RUNS = 100_000, 5000, 5
PAGES = ("/", "/providers/provider", "/tenants", "/tenants?sort=budget", "/tenants?q=123")


def timed(name: str, work: Callable[[], T]) -> T:
    seconds = []
    for _ in range(RUNS):
        started = time.process_time()
        result = work()
        seconds.append(time.process_time() - started)
    print(f"{name:40} {statistics.median(seconds) * 1000:6.0f} ms")
    return result


def crowded_status() -> DeploymentStatus:
    loop = Loop()
    loop.load(WAITING, TENANTS)
    admission, ledger, now = loop.admission, loop.ledger, loop.now
    admission.receive(
        Configure(
            ProviderSettings(
                {"rate": {"": parse_rate("5/s")}, "concurrency": {"main": parse_concurrency(30)}}
            ),
            "file",
        ),
        now,
    )
    ledger.configure(
        {"*": TenantTerms(quota=100, budget=parse_budget("900/month"))}, (), (), "file"
    )
    for _ in range(20):
        loop.step()
    last = next(reversed(admission.backlog.queues.values()))
    tenants, names = TypeAdapter(list[TenantStatus]), list(admission.backlog.by_tenant)

    timed("worker: a task's place", lambda: standing(admission, Entry(last.lane, last.head), now))
    one = timed(
        "worker: admission's status", lambda: provider_status(admission, now).model_dump_json()
    )
    many = timed(
        "worker: the ledger's tenants", lambda: tenants.dump_json(ledger.statuses(names, now))
    )
    status = timed(
        "server: reading both",
        lambda: DeploymentStatus(
            providers=[ProviderStatus.model_validate_json(one)], tenants=tenants.validate_json(many)
        ),
    )
    for tenant in status.tenants:
        tenant.waiting = admission.backlog.by_tenant[tenant.name]
    return status


def main() -> None:
    status = crowded_status()

    def answering(value: object) -> Callable[..., Any]:
        return lambda **_: asyncio.sleep(0, value)

    answers = {"status": answering(status), "count": answering(0), "changes": answering([])}
    client = cast(Client, SimpleNamespace(config=Config(), **answers))
    app = create_app(client, authenticate=lambda _: Caller.operator("benchmark"))
    few = status.model_copy(update={"tenants": status.tenants[:50]})
    for age in range(KEPT, 0, -int(STATUS_EVERY)):
        app.state.monitor.note(few, time.time() - age)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://dashboard")
    with asyncio.Runner() as runner:
        for path in PAGES:
            page = timed(f"server: {path}", lambda path=path: runner.run(http.get(path)))
            print(f"{'':40} {len(page.raise_for_status().content) / 1000:6.0f} kB")


if __name__ == "__main__":
    main()
