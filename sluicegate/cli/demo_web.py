"""`demo --web`: a deployment that stays busy and has its troubles, to see on the dashboard."""

import asyncio
import itertools
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, chdir, closing, suppress
from decimal import Decimal
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from sluicegate.admission.journal import BOOK, HEALTH, STARTED, WAITED, Book, Sums, payer
from sluicegate.cli.common import note, on_stop
from sluicegate.cli.web import DEFAULT_PORT, Site
from sluicegate.client import Client
from sluicegate.client.connection import connect_local
from sluicegate.embedded import embedded_server
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, Unavailable
from sluicegate.model.periods import QUARTER
from sluicegate.model.records import ErrorCode, TaskSpec
from sluicegate.model.reports import SUCCEEDED
from sluicegate.store.deployment import Deployment
from sluicegate.store.journal import into_pages, write_segment
from sluicegate.store.names import JOURNAL_WORKFLOW
from sluicegate.testing import Fault, RequestEntry, SimulatedProvider
from sluicegate.worker import Worker

_TENANTS = {"northwind": 8, "lakeside": 5, "orchard": 3, "trial": 1}
"""With their shares of the work."""
_WAVES = {"ocr": 45, "video": 14}
"""So many tasks arrive at a provider whenever its line has nearly drained."""
_KEYS = {"key-1": 3, "key-2": 2}
_PRICES = {"ocr": ("pages", Decimal("0.0015")), "video": ("tasks", Decimal("0.25"))}
_PAST_DAYS = 35
_BANNER = "This is a demo. Its providers, and all figures from before it began, are simulated."
_TEXT = "INVOICE {0}\n\nLock gates, oak\t2\t1,840.00\nPaddle gear\t4\t  312.50\n\nDue in 30 days."


async def run_until_stopped() -> None:
    try:
        site = Site("127.0.0.1", DEFAULT_PORT, or_any_port=True)
    except ImportError as error:
        raise BadInput(str(error)) from None
    note("Starting Temporal, a worker and two simulated providers.")
    async with AsyncExitStack() as stack:
        stack.enter_context(closing(site))
        directory = stack.enter_context(TemporaryDirectory(prefix="sluicegate-demo-"))
        stack.enter_context(chdir(directory))  # A batch keeps its state in the working directory.
        ocr = stack.enter_context(SimulatedProvider(usage={"pages": "pages"}))
        video = stack.enter_context(SimulatedProvider(cancellable=True))
        _add_troubles(ocr, video)
        server = await stack.enter_async_context(embedded_server(Path(directory)))
        config = _configuration(ocr, video, server.ui_url)
        client = Client(await connect_local(server.address), config=config)
        for name in _WAVES:
            await write_past(client.deployment, name, [_simulated_past(name)])
        await stack.enter_async_context(Worker(client))
        await stack.enter_async_context(site.serving(client, _BANNER))
        note("One submit loses its answer, and a key runs dry now and then. Ctrl-C ends the demo.")
        feeding = asyncio.gather(_feed(client), _run_a_batch(client))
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
    by_job = {"prices": {"usd": {"tasks": 0.25}}}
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
                "video": video.handler("video", poll_interval="1s", **by_job),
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


def _simulated_past(name: str) -> Sums:
    """Busy days and quiet nights, with one bad afternoon. Its account is named "simulated"."""
    random, (unit, price), now = Random(name), _PRICES[name], int(time.time()) // 3600 * 3600
    sums: Sums = {}
    for quarter in range(now - _PAST_DAYS * 86400, now, QUARTER):
        busy = (1.3 - math.cos(quarter % 86400 / 86400 * math.tau)) * random.uniform(0.6, 1.4)
        busy *= 0.4 if time.gmtime(quarter).tm_wday >= 5 else 1
        jobs = {
            tenant: round(busy * share * _WAVES[name] / 9) for tenant, share in _TENANTS.items()
        }
        for tenant, count in jobs.items():
            used = {"tasks": Decimal(count), unit: Decimal(count * (10 if unit == "pages" else 1))}
            dated = sums.setdefault(payer(tenant, "simulated", name), {})
            dated[quarter] = used | {"usd": used[unit] * price}
        started, is_bad = sum(jobs.values()), 8 * 3600 < now - quarter < 10 * 3600
        failed = round(started * random.uniform(0, 0.05))
        errors = started // 3 * is_bad
        counts = {
            SUCCEEDED: started - failed - errors,
            ErrorCode.JOB_FAILED.value: failed,
            ErrorCode.SERVER_ERROR.value: errors,
            STARTED: started,
            WAITED: round(started * busy * (40 if is_bad else 8)),
        }
        dated = sums.setdefault(f"{HEALTH}\t{name}", {})
        dated[quarter] = {key: Decimal(count) for key, count in counts.items() if count}
    return sums


async def write_past(deployment: Deployment, provider: str, parts: Iterable[Sums]) -> None:
    """Begin a provider's journal with made-up sums. No worker may have served it yet."""
    book = Book()
    for sums in parts:
        for segment, data in into_pages(provider, sums, None):
            await write_segment(deployment, segment.page, data)
            book.segments.append(segment)
    await deployment.temporal.start_workflow(
        JOURNAL_WORKFLOW,
        BOOK.pack(book),
        id=deployment.names.journal(provider),
        task_queue=deployment.names.admission_queue,
    )


async def _run_a_batch(client: Client) -> None:
    rows = [{"id": f"scan-{n}", "pages": 1 + n % 5, "fail": n % 9 == 4} for n in range(60)]
    await client.map("ocr", rows, tenant="orchard", progress=False)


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
            params["text"] = _TEXT.format(number)
        else:
            params |= {"prompt": "a canal lock at dawn", "seconds": random.randint(8, 20)}
        yield TaskSpec(handler=handler, params=params, tenant=tenant, id=f"{handler}-{number}")
