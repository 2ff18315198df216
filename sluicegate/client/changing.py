"""`change`: another priority, account or handler for a task that waits."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypedDict

from sluicegate import handlers
from sluicegate.client.actions import CHANGE
from sluicegate.client.connection import needing_a_worker, reaching_temporal
from sluicegate.model.errors import BadInput, unknown_name
from sluicegate.model.records import TaskSpec
from sluicegate.store.changing import change_task
from sluicegate.store.deployment import Deployment
from sluicegate.store.shapes import Change
from sluicegate.store.tasks import describe_task, read_life, read_request

if TYPE_CHECKING:
    from sluicegate.handlers.catalog import Catalog


class Changes(TypedDict, total=False):
    priority: int | None
    account: str | None
    handler: str | None


async def change(
    deployment: Deployment, id: str, to: Changes, catalog: Callable[[], Catalog]
) -> None:
    """A new priority needs no catalog, so it works while a handler fails to import."""
    if unknown := to.keys() - Changes.__optional_keys__:
        raise BadInput(unknown_name("change", min(unknown), Changes.__optional_keys__))
    TaskSpec.parse(**{"handler": "-"} | {k: v for k, v in to.items() if v is not None})
    with reaching_temporal():
        life = await read_life(deployment, await describe_task(deployment, id))
        if life.status not in CHANGE.possible:
            raise BadInput(f"task {id!r} is {life.status}; only one that waits can be changed")
        new = old = await read_request(deployment, id)
        if to.get("handler") or to.get("account"):
            new = handlers.moved(
                catalog(), old, life.created_at, to.get("handler"), to.get("account")
            )
        if (priority := to.get("priority")) is not None:
            new = new.model_copy(update={"priority": priority})
        async with needing_a_worker(deployment):
            changed = await change_task(deployment, id, Change.between(old, new))
        if not changed:
            raise BadInput(f"task {id!r} has a job or has just moved on, so it was not changed")
