from datetime import UTC, datetime, timedelta
from decimal import Decimal

from sluicegate import Status
from sluicegate.admission.journal import payer
from sluicegate.cli.demo_web import write_past
from sluicegate.store.journal import read_book
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, delete, reaches, waits_for
from tests.usage.support import counts, metered, read


async def test_usage_budgets_and_what_shows_them(cli, serve, provider):
    prices = {"prices": {"usd": {"pages": 0.0015}}}
    client = await serve(metered(provider, prices, budget="20 pages/month", accounts={"*": {}}))
    await all_succeed([await read(client, "a", 9, used=7, tenant="[red]t", account="main")])
    assert (await cli("submit", "ocr", "--usage", '{"pages": 3}', "--wait")).status == 0
    await counts(client, used=10)

    async def rows():
        found = (await cli("usage", "--by", "tenant,account", "--json")).lines
        return len(found) == 2 and found

    assert (await until(rows))[1] == {
        "group": {"tenant": "[red]t", "account": "acme/main"},
        "usage": {"pages": "7", "tasks": "1", "usd": "0.0105"},
        "estimated": {},
    }
    assert "[red]t" in (await cli("usage", "--by", "tenant", "--by", "day")).out
    month = f"{datetime.now(UTC):%Y-%m}"
    table = (await cli("usage", "--month", month, "--by", "tenant", "--csv")).out
    assert table.splitlines() == ["tenant,tasks,pages,usd", ",1,3,0.0045", "[red]t,1,7,0.0105"]
    assert "No job" not in (await cli("usage", "--since", "yesterday")).out
    assert "No job" in (await cli("usage", "--until", "yesterday")).out
    assert "No job" in (await cli("usage", "--month", "2020-12")).out
    assert "No job" in (await cli("usage", "--until", "1h")).out
    assert "is after `until`" in (await cli("usage", "--until", "2020-12-01")).err
    assert "7 pages" in (await cli("get", "a")).out
    assert "20 pages/month" in (await cli("check")).out

    assert (await cli("limit", "budget", "provider", "acme", "12 pages/month")).status == 0
    assert (await cli("limit", "budget", "account", "acme", "main", "1 usd/day")).status == 0
    assert (await cli("limit", "budget", "tenant", "t", "5 pages/week")).status == 0
    waiting = await read(client, "b", 5)
    await waits_for(client, waiting, "budget")
    assert "has used 10 of 12 pages/month" in (await cli("why", "b")).out
    status = (await cli("status")).out
    assert all(each in status for each in ("12 pages/month", "1 usd/day", "5 pages/week"))
    too_large = await (await read(client, "c", 13)).wait()
    assert (too_large.error.code, "never fit" in too_large.error.message) == (
        "invalid_request",
        True,
    )

    assert (await cli("limit", "budget", "provider", "acme", "--reset")).status == 0
    await all_succeed([waiting])
    for wrong in (
        ("limit", "budget", "tenant", "t", "5 page/week"),
        ("limit", "budget", "tenant", "t"),
        ("limit", "rate", "acme", "5 tokens/s"),
        ("usage", "--by", "colour"),
        ("usage", "--month", "January"),
        ("usage", "--month", "2027-01", "--since", "1d"),
    ):
        assert (await cli(*wrong)).status == 2


async def test_an_override_lies_over_the_plan_and_the_plan_over_the_file(cli, serve, provider):
    client = await serve(acme(provider, tenants={"t": {"quota": 1}}))

    async def quota():
        return (await client.status()).tenants[0].quota

    await client.set_tenants({"t": {"quota": 4}})
    await cli("limit", "tenant", "t", "3")
    await client.set_tenants({"t": {"quota": 5}}, replace=True)
    assert await quota() == 3
    await cli("limit", "tenant", "t", "--reset")
    assert await quota() == 5
    await client.set_tenants({"t": None})
    assert await quota() == 1


async def test_usage_says_what_is_an_estimate_and_what_a_deleted_page_has_lost(
    cli, serve, make_provider
):
    provider = make_provider(job_seconds=None)
    noon = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0)
    lost, kept = noon - timedelta(days=3), noon - timedelta(days=2)
    past = [
        {payer("", "", "ocr"): {int(day.timestamp()): {"pages": Decimal(pages)}}}
        for day, pages in ((lost, 100), (kept, 20))
    ]
    deployment = (await serve(metered(provider), worker=False)).deployment
    await write_past(deployment, "past", past)
    client = await serve(metered(provider))
    await reaches(await read(client, "x", 9), Status.RUNNING)
    await delete(client, deployment.page((await read_book(deployment, "past")).segments[0].page))

    outcome = await cli("usage", "--csv")

    assert outcome.out.splitlines() == ["provider,tasks,pages", "acme,1,9", "past,0,20"]
    assert "have not reported yet are estimated at 9 pages" in outcome.err
    assert f"The records are whole only from {lost:%Y-%m-%d} 12:15 UTC." in outcome.err
    assert "whole only" not in (await cli("usage", "--since", f"{kept:%Y-%m-%d}")).err
