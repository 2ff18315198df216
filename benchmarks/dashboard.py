"""How long the dashboard's pages take, with a year of usage and many tasks waiting.

    python -m benchmarks.dashboard [WAITING] [TENANTS]

The journal is filled directly, with every tenant active on every day. The server, the worker and
the app are the real ones. "Opens" is the reply to a browser, which may say that a part is loading.
"Whole" is until no part is, first with nothing remembered, and then with only the sums of the
journal's pages, as when somebody comes back later.
"""

import asyncio
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import httpx

from sluicegate import Client, TaskSpec, Worker
from sluicegate.admission.journal import HEALTH, STARTED, Sums, payer
from sluicegate.cli.demo_web import write_past
from sluicegate.client.connection import connect_local
from sluicegate.embedded import embedded_server
from sluicegate.model.config import Config
from sluicegate.model.periods import QUARTER
from sluicegate.testing import SimulatedProvider
from sluicegate.web import Caller, create_app

DAY = 86400
PAGES = (
    *("/", "/?range=1y", "/providers/acme", "/tasks", "/tasks?status=PENDING_SUBMIT"),
    *("/tasks?status=FAILED", "/tasks/task-0", "/batches", "/tenants", "/tenants/tenant-1"),
    *("/usage", "/usage?period=last_month", "/usage?period=1y", "/changes"),
)


def year(tenants: int) -> Iterator[Sums]:
    today, chance = int(time.time()) // DAY * DAY, random.Random(0)
    used = {"tasks": Decimal(7), "pages": Decimal(70), "usd": Decimal("0.105")}
    outcomes = {"succeeded": Decimal(7 * tenants // 96), STARTED: Decimal(7 * tenants // 96)}
    for day in range(today - 365 * DAY, today, DAY):
        quarters = range(day, day + DAY, QUARTER)
        sums = {
            payer(f"tenant-{n}", "", "ocr"): {chance.choice(quarters): used} for n in range(tenants)
        }
        yield sums | {f"{HEALTH}\tocr": dict.fromkeys(quarters, outcomes)}


async def visit(http: httpx.AsyncClient, path: str) -> tuple[float, float]:
    started = time.monotonic()
    page = (await http.get(path, headers={"Accept": "text/html"})).raise_for_status()
    opened, pause = time.monotonic() - started, 0.0
    while 'data-every="0.3"' in page.text:  # Its script asks again at once, then so often.
        await asyncio.sleep(pause)
        page, pause = (await http.get(path)).raise_for_status(), 0.3
    return opened, time.monotonic() - started


async def main(waiting: int = 5000, tenants: int = 500) -> None:
    with tempfile.TemporaryDirectory() as folder, SimulatedProvider() as provider:
        async with embedded_server(Path(folder), ui=False) as server:
            handlers, providers = {"ocr": provider.handler("acme")}, {"acme": {"concurrency": 0}}
            config = Config.parse({"handlers": handlers, "providers": providers})
            client = Client(await connect_local(server.address), config=config)
            await write_past(client.deployment, "acme", year(tenants))
            async with Worker(client):
                specs = (
                    TaskSpec(handler="ocr", id=f"task-{n}", tenant=f"tenant-{n % tenants}")
                    for n in range(waiting)
                )
                async for _ in client.submit_many(specs):
                    pass
                while (await client.status()).providers[0].waiting < waiting:  # noqa: ASYNC110
                    await asyncio.sleep(1)
                app = create_app(client, authenticate=lambda _: Caller.operator("benchmark"))
                transport = httpx.ASGITransport(app)
                async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
                    print(f"{'':32}  opens  whole  again")
                    for path in PAGES:
                        app.state.readings.forget()
                        opened, first = await visit(http, path)
                        app.state.readings.forget()
                        reopened, again = await visit(http, path)
                        print(f"{path:32} {max(opened, reopened):6.2f} {first:6.2f} {again:6.2f}")
                await app.state.readings.close()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
