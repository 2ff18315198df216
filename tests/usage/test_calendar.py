"""Budgets begin again by the calendar of their time zone."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from sluicegate.model.periods import period_of
from tests.tasks import all_succeed, waits_for
from tests.usage.support import metered, read

PACIFIC = "America/Los_Angeles"
MOMENT = timedelta(minutes=5)


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("span", "zone", "moment", "start", "end"),
    [
        ("month", None, "2028-02-29T23:45Z", "2028-02-01T00:00Z", "2028-03-01T00:00Z"),
        ("month", "Asia/Tokyo", "2027-12-31T15:00Z", "2027-12-31T15:00Z", "2028-01-31T15:00Z"),
        ("week", None, "2027-01-03T23:45Z", "2026-12-28T00:00Z", "2027-01-04T00:00Z"),
        ("day", PACIFIC, "2024-03-10T20:00Z", "2024-03-10T08:00Z", "2024-03-11T07:00Z"),
        ("day", PACIFIC, "2024-11-03T09:30Z", "2024-11-03T07:00Z", "2024-11-04T08:00Z"),
        ("hour", PACIFIC, "2024-11-03T09:30Z", "2024-11-03T09:00Z", "2024-11-03T10:00Z"),
        ("hour", "Asia/Kathmandu", "2027-01-01T00:00Z", "2026-12-31T23:15Z", "2027-01-01T00:15Z"),
        # Cuba's clocks skipped midnight.
        ("day", "America/Havana", "2024-03-10T12:00Z", "2024-03-10T05:00Z", "2024-03-11T04:00Z"),
    ],
)
def test_periods(span, zone, moment, start, end):
    assert period_of(span, zone, int(at(moment)))[1:] == (at(start), at(end))


async def skip_to(time_skipping, moment):
    await time_skipping.skip(moment - await time_skipping.now())


async def two_workers(time_skipping, config):
    await time_skipping.deploy(config)
    return await time_skipping.deploy(config)


async def waits_until(time_skipping, client, provider, name, end, reason, **options):
    """A task that the spent budget holds is sent when the next period begins, and no sooner."""
    task = await read(client, name, 10, **options)
    await waits_for(client, task, reason)
    await skip_to(time_skipping, end - MOMENT)
    await waits_for(client, task, reason)
    assert name not in provider.log.names

    await skip_to(time_skipping, end + timedelta(seconds=1))
    await all_succeed([task])
    assert name in provider.log.names


async def test_a_tenants_month_ends_in_the_files_time_zone(time_skipping, provider):
    tenants = {"*": {"budget": "10 pages/month", "over_budget": "wait"}}
    first = datetime((await time_skipping.now()).year + 1, 2, 1, tzinfo=ZoneInfo("Asia/Tokyo"))
    await skip_to(time_skipping, first - timedelta(days=20))
    config = metered(provider, tenants=tenants) | {"timezone": "Asia/Tokyo"}
    client = await two_workers(time_skipping, config)
    await all_succeed([await read(client, "January", 10, tenant="t")])

    for name, end in (("February", first), ("March", first.replace(month=3))):
        await waits_until(time_skipping, client, provider, name, end, "tenant_budget", tenant="t")


async def test_a_providers_day_follows_the_change_to_summer_time(time_skipping, provider):
    march = datetime((await time_skipping.now()).year + 1, 3, 8, tzinfo=UTC)
    sunday = march + timedelta(days=6 - march.weekday(), hours=8)
    await skip_to(time_skipping, sunday - timedelta(hours=12))
    config = metered(provider, budget="10 pages/day", timezone=PACIFIC)
    client = await two_workers(time_skipping, config)
    await all_succeed([await read(client, "Saturday", 10)])

    for name, end in (("Sunday", sunday), ("Monday", sunday + timedelta(hours=23))):
        await waits_until(time_skipping, client, provider, name, end, "budget")
