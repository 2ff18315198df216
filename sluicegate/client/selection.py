"""Choosing a handler for a request by its type."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel

from sluicegate.client.connection import reaching_temporal
from sluicegate.client.explaining import ask_provider_status
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.errors import InvalidTask, Unavailable, unknown_name
from sluicegate.model.records import TaskSpec
from sluicegate.model.reports import ProviderStatus
from sluicegate.store.deployment import Deployment

_STATUS_LIFETIME = 1.0


@dataclass(frozen=True)
class Candidate:
    """A handler that accepts the request."""

    key: str
    provider: str
    available: bool
    """Its provider is not paused, and neither it nor the task's account is stopped."""


Selector = Callable[[BaseModel, Sequence[Candidate]], Candidate]


def weighted(weights: Mapping[str, float] | None = None) -> Selector:
    """A selector that picks at random by handler key, and passes over what is not available.

    A handler that is not listed has weight 1. One with weight 0 only stands in for the others.
    """

    def select(request: BaseModel, candidates: Sequence[Candidate]) -> Candidate:
        pool = [candidate for candidate in candidates if candidate.available] or candidates
        shares = [(weights or {}).get(candidate.key, 1) for candidate in pool]
        return random.choices(pool, shares if any(shares) else None)[0]

    return select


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
        self._statuses: dict[str, tuple[float, ProviderStatus | None]] = {}

    def forget(self, provider: str) -> None:
        self._statuses.pop(provider, None)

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
        candidates = await asyncio.gather(*map(self._candidate, checked.values()))
        key = self._selector(spec.params, candidates).key
        if key not in checked:
            raise InvalidTask(f"the selector chose an {unknown_name('candidate', key, checked)}")
        return checked[key]

    async def _candidate(self, spec: TaskSpec) -> Candidate:
        assert spec.provider is not None
        expires, status = self._statuses.get(spec.provider, (0, None))
        if time.monotonic() > expires:
            status, lifetime = None, 60.0  # without a worker, every question takes seconds
            with suppress(Unavailable), reaching_temporal():
                status = await ask_provider_status(self._deployment, spec.provider)
                lifetime = _STATUS_LIFETIME
            self._statuses[spec.provider] = time.monotonic() + lifetime, status
        mine = {("provider", spec.provider), ("handler", spec.handler), ("account", spec.account)}
        blocked = status and (status.pause or any((s.scope, s.name) in mine for s in status.stops))
        return Candidate(spec.handler, spec.provider, available=not blocked)
