"""`demo`: a burst of tasks through two simulated providers, judged from their own logs."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from sluicegate.cli import render
from sluicegate.cli.common import command, err, log_to_stderr, note, out, print_json, say
from sluicegate.cli.demo_web import pool_of, run_until_stopped
from sluicegate.cli.options import AsJson
from sluicegate.client import Client
from sluicegate.client.connection import connect_local
from sluicegate.embedded import embedded_server
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, Unavailable
from sluicegate.model.records import ErrorCode, Status, TaskSpec
from sluicegate.testing import Log, SimulatedProvider
from sluicegate.worker import Worker

RATES = {"ocr": 5, "video": 2}
POOL = {"key-1": 2, "key-2": 1}
"""The video provider's keys, with the jobs that each may run at once."""
QUOTAS = {"free": 2, "team": 3, "enterprise": 5}
BURST = {
    "video": {"free": 1, "team": 3, "enterprise": 5},
    "ocr": {"free": 5, "team": 9, "enterprise": 15, "trial": 5},
}
PAGES = 7
TRIAL_BUDGET = 25
DELAY = 6
PAUSE = 4
PATIENCE = 150
"""Ends a demo that is stuck, and spares one that only shares an overloaded machine."""


@dataclass
class Story:
    """What was asked of Sluicegate, and when, on the clock of the providers' logs."""

    statuses: list[Status]
    asked_at: float
    """When the urgent and the delayed task were created."""
    paused_at: float
    resumed_at: float
    over_budget: int = 0
    """The tasks that were refused because their tenant's pages were spent."""


@dataclass
class Check:
    name: str
    limit: int
    peak: int


@command
async def demo(
    web: Annotated[
        bool, typer.Option("--web", help="Keep a busy deployment running, with its dashboard.")
    ] = False,
    as_json: AsJson = False,
) -> int:
    log_to_stderr("error")
    if web and as_json:
        raise BadInput("--web shows a dashboard and prints no report, so it takes no --json")
    if web:
        await run_until_stopped()
        return 0
    note("Starting Temporal, a worker and two simulated providers.")
    # These providers refuse nothing, so only Sluicegate can keep to the limits.
    with (
        TemporaryDirectory(prefix="sluicegate-demo-") as directory,
        SimulatedProvider(job_seconds=0.8, usage={"pages": "pages"}) as ocr,
        SimulatedProvider(job_seconds=2.5) as video,
    ):
        async with embedded_server(Path(directory), ui=False) as server:
            client = Client(await connect_local(server.address), config=configuration(ocr, video))
            try:
                async with Worker(client), asyncio.timeout(PATIENCE):
                    story = await _watch(client, ocr.log, video.log)
            except TimeoutError:
                raise Unavailable(f"the demo did not finish within {PATIENCE} s") from None
    return report(story, ocr.log, video.log, as_json=as_json)


def configuration(ocr: SimulatedProvider, video: SimulatedProvider) -> Config:
    # The providers share this busy process, so they may note an arrival late: hence the margin.
    limits = {name: {"rate": f"{rate}/s", "rate_margin": "1s"} for name, rate in RATES.items()}
    quotas = {tenant: {"quota": quota} for tenant, quota in QUOTAS.items()}
    return Config.parse(
        {
            "providers": limits | {"video": limits["video"] | pool_of(POOL)},
            "tenants": quotas | {"trial": {"budget": f"{TRIAL_BUDGET} pages/month"}},
            "handlers": {
                "ocr": ocr.handler("ocr", usage={"pages": "params.pages"}),
                "video": video.handler("video"),
            },
        }
    )


def _spec(handler: str, tenant: str, name: str, **options: int) -> TaskSpec:
    params = {"name": name, "tenant": tenant} | ({"pages": PAGES} if handler == "ocr" else {})
    return TaskSpec.model_validate(
        {"handler": handler, "params": params, "tenant": tenant, **options}
    )


def _burst() -> Iterator[TaskSpec]:
    for handler, counts in BURST.items():
        for tenant, count in counts.items():
            yield from (_spec(handler, tenant, f"{handler}-{tenant}-{n}") for n in range(count))


async def _play(client: Client) -> Story:
    tasks = [task async for task in client.submit_many(_burst())]
    note(f"Submitted {len(tasks)} tasks from {len(QUOTAS) + 1} tenants.")
    note(f"Videos share a pool of {len(POOL)} keys. The trial tenant has {TRIAL_BUDGET} pages.")

    asked_at = time.monotonic()
    extras = [
        _spec("ocr", "enterprise", "urgent", priority=100),
        _spec("ocr", "team", "delayed", priority=100, delay=DELAY),
    ]
    tasks += [task async for task in client.submit_many(extras)]
    note(f"Submitted an urgent task, and one delayed by {DELAY}s.")

    await client.pause("video", reason="maintenance", by="the demo")
    paused_at = time.monotonic()
    note("Paused video. Its jobs are still polled, and ocr goes on.")
    await asyncio.sleep(PAUSE)
    resumed_at = time.monotonic()
    await client.resume("video")
    note("Resumed video.")

    records = [await task.wait() for task in tasks]
    refused = sum(r.error.code == ErrorCode.OVER_BUDGET for r in records if r.error)
    return Story([record.status for record in records], asked_at, paused_at, resumed_at, refused)


async def _watch(client: Client, ocr: Log, video: Log) -> Story:
    """Play the story under a live view, or without a terminal under a line now and then."""
    playing = asyncio.create_task(_play(client))
    with Live(console=err, transient=True, auto_refresh=False) as live, ExitStack() as stack:
        stack.callback(playing.cancel)
        while not (await asyncio.wait([playing], timeout=1 if err.is_terminal else 2))[0]:
            status = await client.status()
            done = sum(not job.running for job in (ocr + video).jobs)
            use = (f"{p.name}: {p.running} running, {p.waiting} waiting" for p in status.providers)
            if err.is_terminal:
                live.update(
                    Group("", render.deployment(status), "", f"{done} jobs done"), refresh=True
                )
            else:
                note(f"  {done} jobs done; {'; '.join(use)}")
    return playing.result()


def judge(story: Story, ocr: Log, video: Log) -> Iterator[Check]:
    both = ocr + video
    for name, log in (("ocr", ocr), ("video", video)):
        yield Check(f"{name}: submits in any second", RATES[name], log.peak_rate())
    for key, slots in POOL.items():
        yield Check(f"video pool, {key}: jobs at once", slots, video.peak_running(api_key=key))
    for tenant, quota in QUOTAS.items():
        yield Check(f"tenant {tenant}: jobs at once", quota, both.peak_running(tenant=tenant))
    yield Check("tenant trial: pages this month", TRIAL_BUDGET, _trial_pages(ocr))
    paused = sum(story.paused_at < submit.at < story.resumed_at for submit in video.submits)
    yield Check("video: submits while paused", 0, paused)
    early = sum(s.name == "delayed" and s.at < story.asked_at + DELAY for s in ocr.submits)
    yield Check("delayed task: submits before its time", 0, early)
    yield Check("jobs bought for one task", 1, max(both.jobs_per_name().values(), default=0))


def _trial_pages(ocr: Log) -> int:
    return int(ocr.used("pages", tenant="trial"))


def report(story: Story, ocr: Log, video: Log, *, as_json: bool) -> int:
    """Print each limit beside the peak that the providers saw, and return the exit status."""
    checks = list(judge(story, ocr, video))
    broken = [check for check in checks if check.peak > check.limit]
    tasks, succeeded = len(story.statuses), story.statuses.count(Status.SUCCEEDED)
    # A refusal is right only if the budget had no room for the task.
    refused = story.over_budget if _trial_pages(ocr) + PAGES > TRIAL_BUDGET else 0
    if as_json:
        results = [asdict(check) | {"held": check not in broken} for check in checks]
        print_json(
            {"tasks": tasks, "succeeded": succeeded, "over_budget": refused, "limits": results}
        )
    else:
        verdicts = {False: Text("held", "green"), True: Text("EXCEEDED", "bold red")}
        rows = [(c.name, c.limit, c.peak, verdicts[c in broken]) for c in checks]
        out.print("", render.table(("FROM THE PROVIDERS' LOGS", "LIMIT", "PEAK", ""), rows), "")
        for place, job in enumerate(ocr.jobs, start=1):
            if job.name in ("urgent", "delayed"):
                wait, later = job.start - story.asked_at, len(ocr.jobs) - place
                say(f"The {job.name} task started after {wait:.1f}s, ahead of {later} others.")
        if refused:
            say(
                f"{refused} trial tasks of {PAGES} pages were over its budget, and were never sent."
            )
        verdict = f"Limits exceeded: {len(broken)}." if broken else "Every limit held."
        say(f"{succeeded} of {tasks} tasks succeeded. {verdict}")
    return 1 if broken or succeeded + refused < tasks else 0
