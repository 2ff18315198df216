"""What a task becomes when it moves to another handler or account."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from sluicegate.handlers.catalog import Catalog, provider_of
from sluicegate.model.errors import InvalidTask
from sluicegate.model.records import TaskSpec
from sluicegate.store.bundles import unpack_calls


def moved(
    catalog: Catalog, spec: TaskSpec, created: datetime, handler: str | None, account: str | None
) -> TaskSpec:
    """The task with this handler and account, checked. Raises `InvalidTask`."""
    packed = spec.bundle and spec.bundle.calls
    if packed and any(call.is_resend for call in unpack_calls(packed)):
        raise InvalidTask("the bundle repeats idempotency keys that only its own account knows")
    update: dict[str, str | None] = {"account": account or spec.account}
    if handler and handler != spec.handler:
        update |= {"handler": handler, "provider": None}
        # An account is one credential at one provider, so it goes along only where it exists.
        if handler in catalog.handlers and spec.account and not account:
            provider = provider_of(catalog.handlers[handler])
            listed = catalog.providers[provider].accounts.keys() & {spec.account, "*"}
            if not listed and provider != spec.provider:
                update["account"] = None
    return catalog.check(spec.model_copy(update=update), created)


def fallbacks(
    catalog: Catalog,
    spec: TaskSpec,
    created: datetime,
    first_handler: str | None,
    first_account: str | None,
) -> Iterator[TaskSpec]:
    """The task at each handler that it may go on to and that accepts it, the best first."""
    for key in alternatives(catalog, spec.handler, first_handler):
        with suppress(InvalidTask):
            yield moved(
                catalog, spec, created, key, first_account if key == first_handler else None
            )


def alternatives(catalog: Catalog, handler: str, first_handler: str | None) -> list[str]:
    """The handler that a task fell back from, that one's fallbacks, and then its present one's."""
    keys = list(catalog.handlers[handler].fallback)
    if first := catalog.handlers.get(first_handler or ""):
        back = [first.key] if handler in first.fallback else []
        keys = [*back, *first.fallback, *keys]
    return [key for key in dict.fromkeys(keys) if key != handler]
