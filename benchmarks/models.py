"""Calls to a language model with no rate in the file: the use of its limit, and the bill."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from decimal import Decimal
from typing import Any, NamedTuple

from benchmarks.report import Row
from benchmarks.systems import Setup, Sluicegate
from sluicegate.testing.chat import PRICES

_LABEL = {"sentiment": ["good", "bad"], "topics": "list[str]"}
_FILLS_IN = 25
"""Seconds that are left out at first, in which the provider's full bucket is emptied."""
_SETTLES_IN = 5


class Phase(NamedTuple):
    name: str
    settings: dict[str, Any]
    per_minute: int
    """What is there to be used."""


class Case(NamedTuple):
    unit: str
    """Of the provider's log."""
    target: float
    phases: list[Phase]
    handler: dict[str, Any]


_CASES = {
    "stated requests": Case(
        "requests",
        0.95,
        [
            Phase("300/min", {"stated": "300/min"}, 300),
            Phase("lowered to 180", {"stated": "180/min"}, 180),
            Phase("raised to 420", {"stated": "420/min"}, 420),
            Phase("of which another program takes 120", {"shared": "120/min"}, 300),
        ],
        {},
    ),
    "stated tokens": Case(
        "limited_tokens",
        0.95,
        [Phase("150,000/min", {"stated": "5000/min, 150000 tokens/min"}, 150_000)],
        {"token_limit_counts": "larger", "defaults": {"model": "simulated", "max_tokens": 500}},
    ),
    "stated output, with the default max_tokens and answers of 300": Case(
        "output_tokens",
        0.9,
        [Phase("90,000/min", {"stated": "90000 output_tokens/min", "answer_tokens": 300}, 90_000)],
        {"preset": "anthropic-messages"},
    ),
    "a hidden limit": Case("requests", 0.85, [Phase("5/s", {"hidden": "5/s"}, 300)], {}),
}


class _Model(Sluicegate):
    def __init__(self, seconds: float, handler: dict[str, Any]) -> None:
        super().__init__(Setup(job_seconds=seconds))
        self._handler = handler

    def _fields(self, name: str) -> dict[str, Any]:
        return {"params": {"review": f"The goods of {name} came late, but they work."}, "id": name}

    def _config(self) -> dict[str, Any]:
        table = {
            "preset": "openai-chat",
            "provider": "acme",
            "base_url": self.provider.url,
            "prompt": "Rate this review: {review}",
            "defaults": {"model": "simulated"},
            "prices": {"usd": PRICES},
        }
        return {"handlers": {"job": table | self._handler}}


async def model_limits(quick: bool) -> AsyncIterator[Row]:
    fills_in, settles_in, seconds = (2, 1, 2) if quick else (_FILLS_IN, _SETTLES_IN, 30)
    for name, (unit, target, phases, handler) in _CASES.items():
        spans = []
        async with (system := _Model(1, handler)).running():
            await system.client.pause("acme")
            await system.load(60 if quick else 500 + 220 * len(phases))
            await system.wait_for_line(system.created)
            for phase in phases:
                await system.provider.set_chat(phase.settings)
                await system.client.resume("acme")
                start = time.monotonic() + (settles_in if spans else fills_in)
                spans.append((start, start + seconds))
                await asyncio.sleep(start + seconds - time.monotonic())
            log = await system.provider.log()
        refused = len(log.over_limit) / len(log.submits)
        for phase, (start, end) in zip(phases, spans, strict=True):
            used = sum(job.usage.get(unit, 1) for job in log.jobs if start <= job.start < end)
            share = used * 60 / seconds / phase.per_minute
            is_stated = "hidden" not in phase.settings
            yield Row(
                f"Use of {name}: {phase.name}",
                f"{share:.1%}, with {refused:.1%} of the run's requests refused",
                f"{target:.0%}" + (", under 1% refused" if is_stated else ""),
                share >= target and (refused < 0.01 or not is_stated),
            )


async def model_bill(quick: bool) -> AsyncIterator[Row]:
    calls = 50 if quick else 2000
    faults = {"server_errors": 0.01, "broken_json": 0.02, "cached": 0.6, "reasoning_tokens": 90}
    async with (system := _Model(0, {"output": _LABEL})).running():
        await system.provider.set_chat(faults | {"reasoning_apart": True})
        await system.load(calls)
        records = [await system.client.task(f"task-{n}").wait() for n in range(calls)]
        [row] = await system.client.usage(by=["provider"])
        log = await system.provider.log()
    ends = Counter(record.status.value for record in records)
    fitting = sum((r.result or {}).get("data", {}).keys() == _LABEL.keys() for r in records)
    ours: Decimal = row.usage["usd"]
    yield Row(
        f"{calls:,} calls with 1% server errors, 2% broken JSON, cached input and reasoning",
        f"{dict(ends)}, {fitting:,} fit; {len(log.submits):,} sent and {len(log.jobs):,} billed; "
        f"{ours} usd against a bill of {log.used('usd')}",
        "none needs a person, and the cost is the bill",
        fitting == calls and ours == log.used("usd"),
    )
