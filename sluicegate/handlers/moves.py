"""What a task becomes when it moves to another handler or account."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from sluicegate.handlers.catalog import Catalog, provider_of
from sluicegate.model.errors import InvalidTask
from sluicegate.model.records import TaskSpec


def moved(
    catalog: Catalog, spec: TaskSpec, created: datetime, handler: str | None, account: str | None
) -> TaskSpec:
    """The task with this handler and account, checked. Raises `InvalidTask`."""
    update: dict[str, str | None] = {"account": account or spec.account}
    if handler and handler != spec.handler:
        update |= {"handler": handler, "provider": None}
        # An account is one credential at one provider, so it goes along only where it exists.
        if handler in catalog.handlers and spec.account and not account:
            try:
                catalog.check_account(provider_of(catalog.handlers[handler]), spec.account)
            except InvalidTask:
                update["account"] = None
    return catalog.check(spec.model_copy(update=update), created)


def fallbacks(
    catalog: Catalog, spec: TaskSpec, created: datetime, first_handler: str | None
) -> Iterator[TaskSpec]:
    """The task at each fallback that accepts it: its first handler's, then its present one's."""
    owners = (catalog.handlers.get(key or "") for key in (first_handler, spec.handler))
    keys = (key for owner in owners if owner for key in owner.fallback if key != spec.handler)
    for key in dict.fromkeys(keys):
        with suppress(InvalidTask):
            yield moved(catalog, spec, created, key, None)
