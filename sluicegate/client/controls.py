"""Changing limits and pausing providers at run time."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError
from temporalio.client import WorkflowUpdateFailedError

from sluicegate.admission.changes import asked_for, tenant_term
from sluicegate.admission.messages import Control, Pause
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.admission.terms import Layer, TenantTerms
from sluicegate.client.connection import (
    WORKER_TIMEOUT,
    NoWorker,
    ask,
    needing_a_worker,
    reaching_temporal,
)
from sluicegate.client.explaining import directory
from sluicegate.client.logbook import author, record
from sluicegate.model.config import TenantLimits
from sluicegate.model.errors import BadInput, describe_invalid, unknown_name
from sluicegate.model.records import Name
from sluicegate.model.reports import Change
from sluicegate.store.changes import with_ids
from sluicegate.store.controls import has_admission, note_change
from sluicegate.store.deployment import Deployment
from sluicegate.store.metering import start_metering
from sluicegate.store.retries import persistently
from sluicegate.store.singletons import Replaced, TenantChanges
from sluicegate.store.updates import send_update

_IN_FLIGHT = 0.25
"""For a request that left at the last moment to arrive."""
_MOST_TENANTS = 10_000
_NEW_TERMS = ("budget", "over_budget", "timezone")
"""Release 0.1 refuses these keys."""


_TENANTS = TypeAdapter(dict[Name, TenantLimits | None])


async def tell(
    deployment: Deployment, provider: str, message: Control, *, metered: bool = False
) -> None:
    """Once this returns, every later decision takes the message into account."""
    with reaching_temporal():
        if len(provider) > 100 or not await has_admission(deployment, provider):
            known = (await directory(deployment)).providers
            raise BadInput(unknown_name("provider", provider, known))
    if metered:
        async with needing_a_worker(deployment, WORKER_TIMEOUT):
            await start_metering(deployment.admission(provider), until_found=True)
    # An admission workflow that was terminated or deleted is soon back, if a worker runs.
    id, change = uuid.uuid4().hex, asked_for(provider, message, time.time())
    signal = partial(deployment.tell, provider, [replace(message, id=id)])
    await _within_time(persistently("reach admission", signal, until_found=True))
    with reaching_temporal():
        await note_change(deployment, deployment.names.admission(provider), "receive", [message])
    await record(deployment, {id: change})


async def pause(
    deployment: Deployment, provider: str, by: str | None, reason: str, seconds: float | None
) -> None:
    if seconds == 0:  # It would hold nothing back, and would end the pause that is in force.
        raise BadInput("a pause must be longer than 0")
    await tell(deployment, provider, Pause(author(by), reason[:1000], seconds))
    # Wait out the grants already made. Admission can tell if that is over sooner.
    quiet = time.monotonic() + LONGEST_TERM + _IN_FLIGHT
    with reaching_temporal(), suppress(NoWorker):
        admission, within = deployment.admission(provider), timedelta(seconds=LONGEST_TERM)
        left = await ask(deployment, admission, "quiet_in", kind=float, within=within)
        quiet = min(quiet, time.monotonic() + (left and left + _IN_FLIGHT))
    await asyncio.sleep(quiet - time.monotonic())


def tenant_changes(tenants: Mapping[str, Any]) -> dict[str, TenantLimits]:
    """A value that is left out stays as it is, and None returns it to the layer below."""
    if len(tenants) > _MOST_TENANTS:
        raise BadInput(f'at most {_MOST_TENANTS} tenants fit one call; let "*" cover the usual')
    try:
        parsed = _TENANTS.validate_python(tenants)
    except ValidationError as error:
        raise BadInput(describe_invalid(error)) from None
    reset = TenantLimits.model_validate(dict.fromkeys(TenantLimits.model_fields))
    return {name: limits or reset for name, limits in parsed.items()}


async def set_tenants(
    deployment: Deployment,
    tenants: dict[str, TenantLimits],
    layer: Layer,
    by: str | None,
    *,
    replace: bool = False,
) -> None:
    values: dict[str, dict[str, Any]] = {}
    removed: defaultdict[str, list[str]] = defaultdict(list)
    for name, limits in tenants.items():
        values[name] = {}
        for key in sorted(limits.model_fields_set):
            if (value := getattr(limits, key)) is None and key in _NEW_TERMS:
                removed[name].append(key)
            else:
                values[name][key] = list(map(str, value)) if key == "budget" else value
    changes = TenantChanges.model_validate(
        {"tenants": values, "removed": removed, "replace": replace, "layer": layer}
    )
    metered = any(key in _NEW_TERMS for each in values.values() for key in each)
    with reaching_temporal():
        await directory(deployment)
        if metered:
            async with needing_a_worker(deployment, WORKER_TIMEOUT):
                await start_metering(deployment.ledger)
        try:
            async with needing_a_worker(deployment):
                answer = await send_update(
                    deployment.ledger, "set_tenants", changes, rpc_timeout=WORKER_TIMEOUT
                )
        except WorkflowUpdateFailedError as error:
            raise BadInput(str(error.cause)) from None
        await note_change(deployment, deployment.names.ledger, "set_tenants", changes)
    await record(deployment, with_ids(_entries(changes, answer, author(by))))


def _entries(changes: TenantChanges, answer: object, by: str) -> Iterator[Change]:
    """Plans that are set again as they were get none, since applications do that routinely."""
    entry = partial(Change, at=datetime.now(UTC), by=by)
    replaced = Replaced.model_validate(answer or {"count": len(changes.tenants), "terms": {}})
    if changes.layer == "operator":
        for tenant, values in changes.tenants.items():
            name: Literal["quota", "budget"] = "quota" if "quota" in values else "budget"
            words = [tenant_term(terms, name) for terms in replaced.terms.get(tenant, ())]
            asked = values.get(name)  # all that is known, if a worker of 0.1 has answered
            before, after = words or (None, "reset" if asked is None else str(asked))
            yield entry(action=name, tenant=tenant, before=before, after=after)
    elif replaced.terms:
        for tenant, (old, new) in replaced.terms.items():
            yield entry(action="plan", tenant=tenant, before=_plan(old), after=_plan(new))
    elif replaced.count:
        yield entry(action="plan", after=f"new plans for {replaced.count:,} tenants")


def _plan(terms: TenantTerms) -> str:
    given = (name for name, value in terms._asdict().items() if value is not None)
    return "; ".join(f"{name} {tenant_term(terms, name)}" for name in given) or "no plan"


async def _within_time(work: Awaitable[None]) -> None:
    try:
        async with asyncio.timeout(WORKER_TIMEOUT.total_seconds()):
            await work
    except TimeoutError:
        raise NoWorker from None
