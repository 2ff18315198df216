"""Changing limits and pausing providers at run time."""

import asyncio
import getpass
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter, ValidationError
from temporalio.client import WorkflowUpdateFailedError

from sluicegate.admission.messages import Message, Pause
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.client.connection import WORKER_TIMEOUT, NoWorker, ask, reaching_temporal
from sluicegate.client.explaining import directory
from sluicegate.model.config import Count, Table, Weight
from sluicegate.model.errors import BadInput, describe_invalid, unknown_name
from sluicegate.model.records import Name
from sluicegate.store.controls import has_admission, note_change
from sluicegate.store.deployment import Deployment
from sluicegate.store.retries import persistently
from sluicegate.store.singletons import TenantChanges

_IN_FLIGHT = 0.25
"""For a request that left at the last moment to arrive."""
_MOST_TENANTS = 10_000


class TenantLimits(Table):
    """A value that is left out stays as it is, and None returns it to the file's."""

    quota: Count | None = None
    weight: Weight | None = None


_TENANTS = TypeAdapter(dict[Name, TenantLimits | None])


async def tell(deployment: Deployment, provider: str, message: Message) -> None:
    """Once this returns, every later decision takes the message into account."""
    with reaching_temporal():
        if len(provider) > 100 or not await has_admission(deployment, provider):
            known = (await directory(deployment)).providers
            raise BadInput(unknown_name("provider", provider, known))
    try:
        async with asyncio.timeout(WORKER_TIMEOUT.total_seconds()):
            # An admission workflow that was terminated or deleted is soon back, if a worker runs.
            await persistently(
                "reach admission", lambda: deployment.tell(provider, [message]), until_found=True
            )
    except TimeoutError:
        raise NoWorker from None
    with reaching_temporal():
        await note_change(deployment, deployment.names.admission(provider), "receive", [message])


async def pause(
    deployment: Deployment, provider: str, by: str | None, reason: str, seconds: float | None
) -> None:
    await tell(deployment, provider, Pause(by or _whoami(), reason, seconds))
    # Wait out the grants already made. Admission can tell if that is over sooner.
    quiet = time.monotonic() + LONGEST_TERM + _IN_FLIGHT
    with reaching_temporal(), suppress(NoWorker):
        admission, within = deployment.admission(provider), timedelta(seconds=LONGEST_TERM)
        left = await ask(admission, "quiet_in", kind=float, within=within)
        quiet = min(quiet, time.monotonic() + (left and left + _IN_FLIGHT))
    await asyncio.sleep(quiet - time.monotonic())


async def set_tenants(deployment: Deployment, tenants: Mapping[str, Any], replace: bool) -> None:
    if len(tenants) > _MOST_TENANTS:
        raise BadInput(f'at most {_MOST_TENANTS} tenants fit one call; let "*" cover the usual')
    try:
        parsed = _TENANTS.validate_python(tenants)
    except ValidationError as error:
        raise BadInput(describe_invalid(error)) from None
    reset = TenantLimits(quota=None, weight=None)
    values = {name: (t or reset).model_dump(exclude_unset=True) for name, t in parsed.items()}
    changes = TenantChanges.model_validate({"tenants": values, "replace": replace})
    with reaching_temporal():
        await directory(deployment)
        try:
            await deployment.ledger.execute_update(
                "set_tenants", changes, rpc_timeout=WORKER_TIMEOUT
            )
        except WorkflowUpdateFailedError as error:
            raise BadInput(str(error.cause)) from None
        await note_change(deployment, deployment.names.ledger, "set_tenants", changes)


def _whoami() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()
