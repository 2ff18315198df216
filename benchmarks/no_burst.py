"""How much of a rate is used at a provider that allows no burst, as nginx's `limit_req` does.

    python -m benchmarks.no_burst

The simulated provider refuses a submit that comes less than 100 ms after the last that it took.
"""

import asyncio
import math
import tempfile
import time
from pathlib import Path

from sluicegate import Client, TaskSpec, Worker
from sluicegate.client.connection import connect_local
from sluicegate.embedded import embedded_server
from sluicegate.model.config import Config
from sluicegate.testing import Fault, SimulatedProvider
from sluicegate.testing.log import RequestEntry

GAP, WARM_UP, SECONDS = 0.1, 15, 15


async def measure(address: str, rate: str) -> float:
    taken = [-math.inf]

    def limit(request: RequestEntry) -> Fault | None:
        if request.at < taken[-1] + GAP:
            return Fault.throttled()
        taken.append(request.at)
        return None

    with SimulatedProvider() as provider:
        provider.on_submit.rule = limit
        tables = {
            "task_queue": rate.replace("/", "-"),
            "handlers": {"ocr": provider.handler("acme")},
            "providers": {"acme": {"rate": rate}},
        }
        client = Client(await connect_local(address), config=Config.parse(tables))
        async with Worker(client):
            await client.pause("acme")
            specs = [TaskSpec(handler="ocr") for _ in range(int((WARM_UP + SECONDS) / GAP))]
            async for _ in client.submit_many(specs):
                pass
            await client.resume("acme")
            start = time.monotonic() + WARM_UP
            await asyncio.sleep(WARM_UP + SECONDS)
    return sum(start <= at < start + SECONDS for at in taken) * GAP / SECONDS


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with embedded_server(Path(folder), ui=False) as server:
            for rate in ("10/s", "600/min"):
                print(f"{rate:8} {await measure(server.address, rate):.1%}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
