"""How long `usage` takes for a month of 1,000,000 jobs and 5,000 tenants.

    python -m benchmarks.journal

The journal is filled directly, in pages of the size that its workflow writes. The server, the
worker and the client are the real ones.
"""

import asyncio
import random
import statistics
import tempfile
import time
from decimal import Decimal
from pathlib import Path

from sluicegate import Client, Worker
from sluicegate.admission.cost import add_dated
from sluicegate.admission.journal import BOOK, Book, Sums, payer
from sluicegate.client.connection import connect_local
from sluicegate.embedded import embedded_server
from sluicegate.model.config import Config
from sluicegate.model.periods import quarter_of
from sluicegate.model.reports import UsageKey
from sluicegate.store.journal import into_pages, write_segment
from sluicegate.store.names import JOURNAL_WORKFLOW
from sluicegate.testing import SimulatedProvider

JOBS, TENANTS, DAYS, RUNS = 1_000_000, 5000, 30, 5
DAY = 86400


async def fill(client: Client) -> None:
    deployment, book, chance = client.deployment, Book(), random.Random(0)
    today = time.time() // DAY * DAY
    for day in range(DAYS):
        sums: Sums = {}
        for job in range(day, JOBS, DAYS):
            pages = Decimal(1 + job % 20)
            usage = {"tasks": Decimal(1), "pages": pages, "usd": pages * Decimal("0.0015")}
            who = payer(f"tenant-{chance.randrange(TENANTS)}", "", "ocr")
            add_dated(sums, who, quarter_of(today - (day + chance.random()) * DAY), usage)
        for segment, data in into_pages("benchmark", sums, None):
            await write_segment(deployment, segment.page, data)
            book.segments.append(segment)
    await deployment.temporal.start_workflow(
        JOURNAL_WORKFLOW,
        BOOK.pack(book),
        id=deployment.names.journal("acme"),
        task_queue=deployment.names.admission_queue,
    )


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder, SimulatedProvider() as provider:
        async with embedded_server(Path(folder), ui=False) as server:
            config = Config.parse({"handlers": {"ocr": provider.handler("acme")}})
            client = Client(await connect_local(server.address), config=config)
            async with Worker(client):
                await fill(client)
                keys: tuple[UsageKey, ...] = ("provider", "tenant", "day")
                for by in keys:
                    seconds = []
                    for _ in range(RUNS):
                        started = time.monotonic()
                        rows = await client.usage(by=by, since=f"{DAYS + 1}d")
                        seconds.append(time.monotonic() - started)
                        assert sum(row.usage["tasks"] for row in rows) == JOBS
                    print(f"By {by:10} {len(rows):6,} rows {statistics.median(seconds):6.2f} s")


if __name__ == "__main__":
    asyncio.run(main())
