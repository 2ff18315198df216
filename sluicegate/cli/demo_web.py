"""`demo --web`: a deployment that stays busy and has its troubles, to see on the dashboard."""

import asyncio
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from sluicegate.cli.common import note, on_stop
from sluicegate.cli.web import DEFAULT_PORT, Site
from sluicegate.client import Client
from sluicegate.client.connection import connect_local
from sluicegate.embedded import embedded_server
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, Unavailable
from sluicegate.model.records import TaskSpec
from sluicegate.testing import Fault, RequestEntry, SimulatedProvider
from sluicegate.worker import Worker

_TENANTS = {"northwind": 8, "lakeside": 5, "orchard": 3, "trial": 1}
"""With their shares of the work."""
_WAVES = {"ocr": 45, "video": 14}
"""So many tasks arrive at a provider whenever its line has nearly drained."""
_KEYS = {"key-1": 3, "key-2": 2}


async def run_until_stopped() -> None:
    try:
        site = Site("127.0.0.1", DEFAULT_PORT, or_any_port=True)
    except ImportError as error:
        raise BadInput(str(error)) from None
    note("Starting Temporal, a worker and two simulated providers.")
    async with AsyncExitStack() as stack:
        stack.enter_context(closing(site))
        directory = stack.enter_context(TemporaryDirectory(prefix="sluicegate-demo-"))
        ocr = stack.enter_context(SimulatedProvider(usage={"pages": "pages"}))
        video = stack.enter_context(SimulatedProvider(cancellable=True))
        _add_troubles(ocr, video)
        server = await stack.enter_async_context(embedded_server(Path(directory)))
        config = _configuration(ocr, video, server.ui_url)
        client = Client(await connect_local(server.address), config=config)
        await stack.enter_async_context(Worker(client))
        await stack.enter_async_context(site.serving(client))
        note("One submit loses its answer, and a key runs dry now and then. Ctrl-C ends the demo.")
        feeding = asyncio.create_task(_feed(client))
        on_stop(feeding.cancel)
        with suppress(asyncio.CancelledError):
            await feeding


def pool_of(keys: dict[str, int]) -> dict[str, object]:
    """A provider's settings for made-up keys and their slots. The keys go into the environment."""
    variables = {key: f"SLUICEGATE_DEMO_KEY_{n}" for n, key in enumerate(keys)}
    os.environ.update({variable: key for key, variable in variables.items()})
    accounts = {key: {"concurrency": keys[key], "api_key_env": variables[key]} for key in keys}
    return {"pool": [*keys], "accounts": accounts}


def _configuration(ocr: SimulatedProvider, video: SimulatedProvider, ui: str | None) -> Config:
    by_page = {"usage": {"pages": "params.pages"}, "prices": {"usd": {"pages": 0.0015}}}
    return Config.parse(
        {
            "temporal_ui_url": ui,
            "providers": {
                "ocr": {"rate": "15/10s", "concurrency": 12, "budget": "100 usd/hour"},
                "video": {"rate": "2/s", **pool_of(_KEYS)},
            },
            "tenants": {
                "*": {"quota": 8},
                "northwind": {"quota": 12, "weight": 2, "budget": "50000 pages/hour"},
                "trial": {"quota": 2, "budget": "120 pages/hour"},
            },
            "handlers": {
                "ocr": ocr.handler("ocr", poll_interval="1s", **by_page),
                "video": video.handler("video", poll_interval="1s"),
            },
        }
    )


def _add_troubles(ocr: SimulatedProvider, video: SimulatedProvider) -> None:
    began = time.monotonic()

    def run_dry(request: RequestEntry) -> Fault | None:
        dry = request.api_key == "key-2" and 20 < (time.monotonic() - began) % 300 < 140
        return Fault.answer({"message": "this key is out of credit"}, 402) if dry else None

    video.on_submit.rule = run_dry
    ocr.on_submit.inject(Fault.dropped())


async def _feed(client: Client) -> None:
    random = Random(0)
    tasks = {handler: _tasks(handler, random) for handler in _WAVES}
    while True:
        with suppress(Unavailable):  # A laptop may have been asleep.
            for provider in (await client.status()).providers:
                if provider.waiting < _WAVES[provider.name] / 4:
                    wave = itertools.islice(tasks[provider.name], _WAVES[provider.name])
                    async for _ in client.submit_many(wave):
                        pass
        await asyncio.sleep(5)


def _tasks(handler: str, random: Random) -> Iterator[TaskSpec]:
    for number in itertools.count(1001):
        [tenant] = random.choices([*_TENANTS], [*_TENANTS.values()])
        params: dict[str, object] = {"fail": random.random() < 0.04}
        if handler == "ocr":
            params |= {"pages": random.randint(1, 20), "seconds": random.randint(2, 7)}
        else:
            params |= {"prompt": "a canal lock at dawn", "seconds": random.randint(8, 20)}
        yield TaskSpec(handler=handler, params=params, tenant=tenant, id=f"{handler}-{number}")
