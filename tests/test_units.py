"""Durations, amounts, times and filters, as people write them."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import repeat

import pytest
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from sluicegate import BadInput, Status
from sluicegate.model.filters import check_filters
from sluicegate.model.limits import Budgets, parse_budget, parse_rate
from sluicegate.model.times import parse_moment, parse_time
from sluicegate.model.units import Duration, format_duration, parse_duration
from sluicegate.model.usage import parse_amount, parse_quantities


@pytest.mark.parametrize(
    ("seconds", "texts"),
    [
        (0, ["0", "0s"]),
        (0.5, ["500ms", ".5s", "500 milliseconds"]),
        (600, ["10m", "10 min", "10 minutes", " 10 Minutes ", "600 secs"]),
        (
            5400,
            ["1h30m", "1h 30m", "1.5 hours", "1 hour, 30 minutes", "1 hr and 30 mins", "5,400s"],
        ),
        (129600, ["1.5 days", "1d12h", format_duration(129600)]),
        (1209600, ["2w", "2 weeks"]),
    ],
)
def test_durations(seconds, texts):
    assert {parse_duration(t, typed=typed) for t in texts for typed in (False, True)} == {seconds}


@pytest.mark.parametrize(
    "value",
    [
        "",
        "h",
        "1h30",
        "30m 1h",
        "1m 1m",
        "1M",
        "1 month",
        "-5s",
        "1h,",
        "1,5h",
        "1.2.3s",
        "4000d",
        "1" * 10**5,
        "1h " * 10**5,
        True,
        None,
        float("nan"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_is_no_duration(value):
    with pytest.raises(BadInput) as refusal:
        parse_duration(value)
    assert len(str(refusal.value)) < 200


def test_only_a_person_has_to_name_the_unit():
    duration, budgets = TypeAdapter(Duration), TypeAdapter(Budgets)
    assert duration.validate_python("30") == duration.validate_python(30) == 30
    assert str(*budgets.validate_python("500/day")) == "500 tasks/day"
    with pytest.raises(ValidationError, match='needs a unit; write "10s", "10m"'):
        duration.validate_python("10", context={"typed": True})
    with pytest.raises(ValidationError, match='needs a unit; write "500 tasks/day"'):
        budgets.validate_python("500/day", context={"typed": True})


@pytest.mark.parametrize(
    ("parse", "value", "rules"),
    [
        (parse_budget, "1,000 pages/day", ["1000 pages/day"]),
        (parse_budget, "20 USD per Month", ["20 usd/month"]),
        (parse_budget, "1,000 pages/d,20usd/h", ["1000 pages/day", "20 usd/hour"]),
        (parse_budget, ["1 a/day, 2 b/week", "3/w"], ["1 a/day", "2 b/week", "3 tasks/week"]),
        (parse_budget, "none", []),
        (parse_budget, ["None"], []),
        (parse_rate, "5/second, 5 per second, 3/10", ["5/s", "5/s", "3/10s"]),
        (parse_rate, "30,000 Tokens per minute", ["30000 tokens/min"]),
        (parse_rate, ["1 / 2 seconds", "0.5 usd/1h 30m"], ["1/2s", "0.5 usd/5400s"]),
    ],
)
def test_rates_and_budgets(parse, value, rules):
    parsed = parse(value)
    assert list(map(str, parsed)) == rules
    assert parse(parsed) == parse(rules) == parsed


@pytest.mark.parametrize(
    ("parse", "value", "message"),
    [
        (parse_budget, "1,5 usd/day", "write decimals with a point"),
        (parse_budget, "1,00 usd/day", "ambiguous"),
        (parse_budget, "0,500 usd/day", "ambiguous"),
        (parse_budget, "1 000 pages/day", "not a budget"),
        (parse_budget, "5 usd/m", "not a budget"),
        (parse_budget, "none, 5 usd/day", "not a budget"),
        (parse_budget, "", "not a budget"),
        (parse_budget, ", ".join(["1 a/day"] * 9), "at most 8"),
        (parse_rate, "1.5/s", "not a rate"),
        (parse_rate, "5/month", "not a rate"),
        (parse_rate, "5/1,5s", "ambiguous"),
        (parse_rate, "5/s," * 200, "characters long"),
        (parse_amount, "1.000,5", "ambiguous"),
        (parse_quantities, "5", "an amount and a unit"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:20]),
)
def test_what_is_unclear_is_refused(parse, value, message):
    with pytest.raises(BadInput, match=message):
        parse(value)


def test_amounts():
    assert parse_amount("1,234,567.5") == Decimal("1234567.5")
    assert parse_quantities("1,000 pages, 5 USD,9usd") == {"pages": 1000, "usd": 5}


def test_a_time_without_a_zone_is_in_the_files():
    midnight = datetime(2030, 1, 31, tzinfo=UTC)
    for text in "2030-01-31 09:00", "2030-01-31T01:00+01:00", "2030-01-31 00:00:00 UTC":
        assert parse_time(text, "Asia/Tokyo") == parse_moment(text, "Asia/Tokyo") == midnight
    assert parse_time("2030-01-31", None) == midnight
    assert parse_time(midnight.astimezone().replace(tzinfo=None), "Asia/Tokyo") == midnight
    for value in "2030-13-01", "0001-01-01T00:00+01:00", "2h", 5:
        with pytest.raises(BadInput, match="not a time"):
            parse_time(value, None)


def test_checked_filters_stay_as_they_are():
    given = {"status": ["failed, canceled", Status.FAILED], "tenant": None, "id_prefix": ""}
    checked = check_filters(given | {"since": "2030-01-31 09:00", "until": "2h"}, "Asia/Tokyo")

    assert checked.keys() == {"status", "since", "until"}
    assert checked["status"] == [Status.FAILED, Status.CANCELED]
    assert timedelta(hours=2) <= datetime.now(UTC) - checked["until"] < timedelta(hours=2.1)
    for again in checked, to_jsonable_python(checked):
        assert check_filters(again, "America/Lima", typed=True) == checked


@pytest.mark.parametrize(
    "filters",
    [
        {"tennant": "a"},
        {"tenant": ""},
        {"tenant": ["a", "b"]},
        {"tenant": "a" * 101},
        {"error": "\ud800"},
        {"id_prefix": "a" * 201},
        {"status": ""},
        {"status": 5},
        {"status": repeat("FAILED")},
        {"status": "FAILED," * 10**5},
        {"ended_since": "9" * 10**5},
    ],
)
def test_bad_filters_are_refused_briefly(filters):
    with pytest.raises(BadInput, match=next(iter(filters))) as refusal:
        check_filters(filters, None)
    assert len(str(refusal.value)) < 300
