"""Shorthand for handlers that count pages."""

from sluicegate.testing import until
from tests.tasks import acme, answered, submit

PAGES = {"usage": {"pages": "params.pages"}}


def paged(provider, name="acme", **handler):
    """A handler's table. The provider echoes a task's `used`, and that is its report."""
    table = provider.handler(name, **PAGES, **handler)
    table["poll"]["usage"] = {"pages": "body.output.used"}
    return table


def metered(provider, handler=None, tenants=None, **limits):
    config = acme(provider, tenants=tenants, **limits)
    return config | {"handlers": {"ocr": paged(provider, **(handler or {}))}}


async def read(client, name, pages, *, used=None, handler="ocr", params=None, **options):
    params = {"pages": pages, "used": used, **(params or {})}
    return await submit(client, name, handler, params=params, **options)


async def counts(client, used, reserved=0):
    """Wait until every budget of every provider and named tenant shows these amounts."""
    shown = []

    async def as_expected():
        status = await answered(client.status)
        owners = [*status.providers, *(tenant for tenant in status.tenants if tenant.name != "*")]
        shown[:] = [(each.used, each.reserved) for owner in owners for each in owner.limits]
        return set(shown) == {(used, reserved)}

    try:
        await until(as_expected, interval=0.2)
    except AssertionError:
        raise AssertionError(f"the budgets show {shown}, and not {(used, reserved)}") from None
