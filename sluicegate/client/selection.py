"""Choosing a handler for a request by its type."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import BaseModel

from sluicegate.client.connection import reaching_temporal
from sluicegate.client.explaining import ask_provider_status
from sluicegate.client.selectors import Candidate, Selector
from sluicegate.model.errors import InvalidTask, Unavailable, unknown_name
from sluicegate.model.records import TaskSpec
from sluicegate.model.reports import ProviderStatus
from sluicegate.store.deployment import Deployment

if TYPE_CHECKING:
    from sluicegate.handlers.catalog import Catalog

_STATUS_LIFETIME = 1.0


@dataclass
class _Sight:
    """A provider's status, and how many tasks this client has chosen it for since."""

    status: ProviderStatus | None
    expires: float
    chosen: int = 0


def matching(catalog: Catalog, request: BaseModel) -> list[str]:
    kind = type(request)
    keys = [key for key, handler in catalog.handlers.items() if handler.params_model is kind]
    if not keys:
        raise InvalidTask(f"no handler takes a {kind.__name__}")
    return keys


class Chooser:
    def __init__(self, deployment: Deployment, selector: Selector | None) -> None:
        self._deployment = deployment
        self._selector = selector
        self._sights: dict[str, _Sight] = {}
        self._asking: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def forget(self, provider: str) -> None:
        self._sights.pop(provider, None)

    async def choose(self, catalog: Catalog, spec: TaskSpec, keys: list[str]) -> TaskSpec:
        """Return the checked task for one of `keys`."""
        if len(keys) == 1:
            return catalog.check(spec)
        if self._selector is None:
            raise InvalidTask(
                f"several handlers take a {type(spec.params).__name__}: {', '.join(keys)}; "
                "name one, or give the client a selector"
            )
        checked, problems = {}, []
        for key in keys:
            try:
                checked[key] = catalog.check(spec.model_copy(update={"handler": key}))
            except InvalidTask as error:
                problems.append(f"{key}: {error}")
        if not checked:
            raise InvalidTask("; ".join(problems))
        looks = (self._look(task.provider or "") for task in checked.values())
        sights = dict(zip(checked, await asyncio.gather(*looks), strict=True))
        # Nothing is awaited from here on, so each of many submits at once sees the earlier ones.
        candidates = [_candidate(catalog, checked[key], sights[key]) for key in checked]
        key = self._selector(spec.params, candidates).key
        if key not in checked:
            raise InvalidTask(f"the selector chose an {unknown_name('candidate', key, checked)}")
        sights[key].chosen += 1
        return checked[key]

    async def _look(self, provider: str) -> _Sight:
        async with self._asking[provider]:
            sight = self._sights.get(provider)
            if sight is None or time.monotonic() > sight.expires:
                status, lifetime = None, 60.0  # without a worker, every question takes seconds
                with suppress(Unavailable), reaching_temporal():
                    status = await ask_provider_status(self._deployment, provider)
                    lifetime = _STATUS_LIFETIME
                sight = self._sights[provider] = _Sight(status, time.monotonic() + lifetime)
            return sight


def _candidate(catalog: Catalog, spec: TaskSpec, sight: _Sight) -> Candidate:
    assert spec.provider is not None
    # A copy, so that a selector cannot change a task that has been checked.
    task, status = spec.model_copy(deep=True), sight.status
    if status is None:
        return Candidate(spec.handler, spec.provider, True, waiting=sight.chosen, task=task)
    return Candidate(
        spec.handler,
        spec.provider,
        available=not (
            status.pause or _is_stopped(spec, status) or _is_spent(catalog, spec, status)
        ),
        running=status.running,
        waiting=status.waiting + sight.chosen,
        concurrency=status.concurrency,
        task=task,
    )


def _is_stopped(spec: TaskSpec, status: ProviderStatus) -> bool:
    stops = {(stop.scope, stop.name) for stop in status.stops if not stop.partial}
    accounts = [spec.account] if spec.account else [a.name for a in status.accounts if a.pooled]
    if accounts and all(("account", account) in stops for account in accounts):
        return True
    return bool(stops & {("provider", spec.provider), ("handler", spec.handler)})


def _is_spent(catalog: Catalog, spec: TaskSpec, status: ProviderStatus) -> bool:
    budgets = [limit for limit in status.limits if limit.kind == "budget"]
    estimate = catalog.estimate(spec) if budgets else {}
    return any(b.used + estimate[b.unit] > b.limit for b in budgets if estimate.get(b.unit))
