"""Taking an operator's order to admission or the ledger, and into the log of changes."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio.client import WorkflowUpdateFailedError

from sluicegate.admission.changes import asked_for, tenant_term
from sluicegate.admission.messages import Control, Pause
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.admission.terms import Layer, TenantTerms
from sluicegate.client.connection import (
    WORKER_TIMEOUT,
    ask,
    awaiting_worker,
    needing_a_worker,
    reaching_temporal,
    require_worker,
)
from sluicegate.client.explaining import directory
from sluicegate.client.logbook import new_entry, record, sending
from sluicegate.client.runs import pauses
from sluicegate.model.config import TenantLimits
from sluicegate.model.errors import BadInput, Unavailable, unknown_name
from sluicegate.model.reports import Change
from sluicegate.store.changes import read_entries, with_ids
from sluicegate.store.controls import has_admission, note_change
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.retries import warning_on_failure
from sluicegate.store.singletons import Replaced, TenantChanges
from sluicegate.store.updates import send_update

_IN_FLIGHT = 0.25
"""For a request that left at the last moment to arrive."""


async def tell(deployment: Deployment, provider: str, order: Control, reason: str = "") -> Change:
    """Once this returns, every later decision takes the order into account. It needs no worker."""
    admission = deployment.admission(provider)
    with reaching_temporal():
        if not await has_admission(deployment, provider):
            known = (await directory(deployment)).providers
            raise BadInput(unknown_name("provider", provider, known))
    id, change = uuid.uuid4().hex, asked_for(provider, order, time.time())
    change.reason = change.reason or reason

    async def signal() -> bool:
        async with sending(deployment, {id: change}):
            with unless_missing():
                await deployment.tell(provider, [replace(order, id=id)])
                return True
        return False

    while not await signal():
        await _await_admission(deployment, provider)
    await record(deployment, {id: change})
    await _note(deployment, admission.id, "receive", [order])
    if not isinstance(order, Pause):
        return await _carried_out(deployment, id, change)
    change, _ = await asyncio.gather(
        _carried_out(deployment, id, change), _outwait_grants(deployment, provider)
    )
    return change


async def _carried_out(deployment: Deployment, id: str, asked: Change) -> Change:
    """The entry as admission writes it, with the value before. With no worker, the one `asked`."""
    with suppress(Unavailable), reaching_temporal():
        async with needing_a_worker(deployment, WORKER_TIMEOUT):
            async for _ in pauses("log the change"):
                if not (change := (await read_entries(deployment)).get(id, asked)).pending:
                    return change
    return asked


async def _outwait_grants(deployment: Deployment, provider: str) -> None:
    """Wait until the grants made before a pause are over. Admission can tell if that is sooner."""
    quiet = time.monotonic() + LONGEST_TERM + _IN_FLIGHT
    with suppress(Unavailable), reaching_temporal():
        admission, within = deployment.admission(provider), timedelta(seconds=LONGEST_TERM)
        left = await ask(deployment, admission, "quiet_in", kind=float, within=within)
        quiet = min(quiet, time.monotonic() + (left and left + _IN_FLIGHT))
    await asyncio.sleep(quiet - time.monotonic())


async def set_tenants(
    deployment: Deployment,
    tenants: dict[str, TenantLimits],
    layer: Layer,
    by: str,
    *,
    replace: bool = False,
    keep_budgets: bool = False,
    reason: str = "",
) -> list[Change]:
    """A value that is left out stays as it is, and None returns it to the layer below."""
    values: dict[str, dict[str, Any]] = {}
    for name, limits in tenants.items():
        given = {key: getattr(limits, key) for key in sorted(limits.model_fields_set)}
        if given.get("budget") is not None:
            given["budget"] = list(map(str, given["budget"]))
        values[name] = given
    how = {"replace": replace, "layer": layer, "keep_budgets": keep_budgets, "by": by[:200]}
    changes = TenantChanges.model_validate({"tenants": values, **how})
    # An update that waits for a worker cannot be taken back, so none is sent without one.
    await require_worker(deployment)
    asked = with_ids(_entries(changes, None, by, reason))
    try:
        async with sending(deployment, asked), awaiting_worker(deployment):
            answer = await send_update(
                deployment.ledger, "set_tenants", changes, rpc_timeout=WORKER_TIMEOUT
            )
    except WorkflowUpdateFailedError as error:
        raise BadInput(str(error.cause)) from None
    entries = list(_entries(changes, answer, by, reason))
    await record(deployment, with_ids(entries))
    await _note(deployment, deployment.names.ledger, "set_tenants", changes)
    return entries


async def _await_admission(deployment: Deployment, provider: str) -> None:
    """An admission workflow that was terminated or deleted is soon back, if a worker runs."""
    with reaching_temporal():
        async with needing_a_worker(deployment, WORKER_TIMEOUT):
            async for _ in pauses("start the provider's line again"):
                if (run := await describe(deployment.admission(provider))) and not run.close_time:
                    return


async def _note(deployment: Deployment, owner: str, name: str, argument: object) -> None:
    """The order has been given, so a failure to copy it must not pass for its own."""
    with warning_on_failure("copy a change for a rebuild"):
        await note_change(deployment, owner, name, argument)


def _entries(changes: TenantChanges, answer: object, by: str, reason: str) -> Iterator[Change]:
    """Plans that are set again as they were get none, since applications do that routinely.

    Without the ledger's answer, they say only what was asked for.
    """
    entry = partial(new_entry, by, reason=reason)
    replaced = Replaced.model_validate(answer or {"count": len(changes.tenants), "terms": {}})
    if changes.layer == "operator":
        for tenant, values in changes.tenants.items():
            name = "quota" if "quota" in values else "budget"
            words = [tenant_term(terms, name) for terms in replaced.terms.get(tenant, ())]
            asked = values.get("quota", values.get("budget"))
            if isinstance(asked, list):
                asked = ", ".join(asked) or "no limit"
            before, after = words or (None, "reset" if asked is None else str(asked))
            yield entry(action=name, tenant=tenant, before=before, after=after)
    elif replaced.terms:
        for tenant, (old, new) in replaced.terms.items():
            yield entry(action="plan", tenant=tenant, before=_plan(old), after=_plan(new))
    elif replaced.count or not answer:
        yield entry(action="plan", after=f"new plans for {replaced.count:,} tenants")


def _plan(terms: TenantTerms) -> str:
    given = (name for name, value in terms._asdict().items() if value is not None)
    return "; ".join(f"{name} {tenant_term(terms, name)}" for name in given) or "no plan"
