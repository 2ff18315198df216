"""The job on DBOS: a workflow for each row, on a queue. It calls with the faster aiohttp client."""

import asyncio

from dbos import DBOS, SetWorkflowID
from openai import AsyncOpenAI, DefaultAioHttpClient

from benchmarks.peers.labels import PROMPTS, SETTINGS, write
from benchmarks.peers.with_openai import ask

_QUEUE = "rows"
_CALLERS = 8

DBOS(config={"name": "labels", "system_database_url": SETTINGS.database, "log_level": "ERROR"})
client = AsyncOpenAI(base_url=SETTINGS.url, http_client=DefaultAioHttpClient())


@DBOS.step()
async def call(prompt: str) -> str | None:
    return await ask(client, prompt)


@DBOS.workflow()
async def label(prompt: str) -> str | None:
    return await call(prompt)


async def main() -> None:
    DBOS.launch()
    await DBOS.register_queue_async(
        _QUEUE,
        worker_concurrency=SETTINGS.at_once,
        limiter=SETTINGS.per_second and {"limit": SETTINGS.per_second, "period": 1},
        polling_interval_sec=0.1,
    )
    left, handles = enumerate(PROMPTS), {}

    async def enqueue() -> None:
        for row, prompt in left:
            with SetWorkflowID(f"row-{row}"):  # so that a second run finds it
                handles[row] = await DBOS.enqueue_workflow_async(_QUEUE, label, prompt)

    await asyncio.gather(*(enqueue() for _ in range(_CALLERS)))
    write([await handles[row].get_result() for row in range(len(PROMPTS))])
    await client.close()


asyncio.run(main())
DBOS.destroy()
