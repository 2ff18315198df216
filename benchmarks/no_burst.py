"""How much of a rate is used behind nginx's `limit_req` with no burst.

nginx refuses a submit that comes less than 100 ms after the last that it let through.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from benchmarks.nginx import nginx
from benchmarks.report import Row
from benchmarks.systems import Setup, Sluicegate

_PER_SECOND = 10
_RATES = {"10/s": "10r/s", "600/min": "600r/m"}
"""As Sluicegate and nginx are each given it."""
_TARGET = 0.9


class _BehindNginx(Sluicegate):
    def __init__(self, rate: str) -> None:
        super().__init__(Setup())
        self._rate = rate

    async def _start_workers(self) -> None:
        limiter = nginx(self.provider.url, _RATES[self._rate])
        self.nginx = await self._stack.enter_async_context(limiter)
        await super()._start_workers()

    def _config(self) -> dict[str, Any]:
        config = super()._config()
        config["providers"]["acme"]["rate"] = self._rate
        config["handlers"]["job"]["base_url"] = self.nginx.url
        return config


async def no_burst(quick: bool) -> AsyncIterator[Row]:
    warm_up, seconds = (2, 2) if quick else (15, 15)
    for rate in _RATES:
        async with (system := _BehindNginx(rate)).running():
            await system.client.pause("acme")
            await system.load((warm_up + seconds + 1) * _PER_SECOND)
            await system.wait_for_line(system.created)
            await system.client.resume("acme")
            start, wall_start = time.monotonic() + warm_up, time.time() + warm_up
            await asyncio.sleep(warm_up + seconds)
            submits, refusals = (await system.provider.log()).submits, system.nginx.refusals()
        use = sum(start <= each.at < start + seconds for each in submits) / seconds / _PER_SECOND
        early = sum(at < wall_start for at in refusals)
        yield Row(
            f"Use of `{rate}` behind nginx with no burst, after {warm_up} s",
            f"{use:.1%}, with {early} submits refused before and {len(refusals) - early} since",
            f"{_TARGET:.0%}",
            use >= _TARGET,
        )
