"""Bad units, amounts and expressions are refused before a task exists."""

import re
from decimal import Decimal

import pytest
from pydantic import BaseModel

from sluicegate import BadInput, Config, ConfigError, Handler, Succeeded, TaskSpec
from sluicegate.handlers.catalog import Catalog
from tests.usage.support import PAGES

TABLE = {
    "provider": "acme",
    "base_url": "https://acme.example",
    "submit": {"path": "/jobs", "job_id": "body.id"},
    "poll": {"path": "/jobs/{job_id}", "status": "body.state", "succeeded": ["done"]},
}


def catalog(handler=PAGES, top=None, **limits):
    tables = {"handlers": {"ocr": TABLE | handler}, "providers": {"acme": limits}}
    return Catalog(Config.parse(tables | (top or {})))


def estimate(catalog, params, **options):
    return catalog.estimate(TaskSpec.parse(handler="ocr", params=params, **options))


def test_prices_are_exact_and_the_callers_estimate_wins():
    priced = catalog(PAGES | {"prices": {"usd": {"pages": 0.1, "tasks": 0.00000015}}})

    assert estimate(priced, {"pages": 3}) == {"tasks": 1, "pages": 3, "usd": Decimal("0.30000015")}
    assert estimate(priced, {}, usage={"pages": "0.5"})["usd"] == Decimal("0.05000015")


@pytest.mark.parametrize("per", [3, 7, 60, 3600])
def test_a_price_by_the_minute_or_hour_is_exact_for_whole_ones(per):
    for cents in range(1, 100, 3):
        price = Decimal(cents) / 100
        priced = catalog(PAGES | {"prices": {"usd": {"per": per, "pages": price}}})
        assert estimate(priced, {"pages": 5 * per})["usd"] == 5 * price


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": "5 pages/year"}, "is not a budget"),
        ({"budget": "-5 pages/day"}, "is not a budget"),
        ({"budget": "1.2.3 pages/day"}, "is not an amount"),
        ({"budget": "5 pa-ges/day"}, "is not a unit"),
        ({"budget": "5 page/day"}, "nearest known unit is 'pages'"),
        ({"rate": "9 tokens/min"}, "none of its handlers gives the unit of '9 tokens/min'"),
        ({"rate": "0.5/s"}, "is not a rate"),
        ({"poll_rate": "9 pages/s"}, "takes no unit"),
        ({"accounts": {"a": {"budget": "1 usd/day"}}}, "none of its handlers gives"),
        ({"top": {"tenants": {"t": {"budget": "1 usd/day"}}}}, "tenants.t: none of its handlers"),
        ({"timezone": "Mars/Olympus"}, "is not a time zone"),
        ({"timezone": "../passwd"}, "is not a time zone"),
        ({"pool": ["k"], "accounts": {"k1": {}}}, "unknown account 'k'"),
        ({"handler": {"usage": {"pages": "pages"}}}, "must start at params"),
        ({"handler": {"usage": {"pages": "params.["}}}, "not a JMESPath expression"),
        ({"handler": {"usage": {"tasks": 2}}}, "tasks is always 1"),
        ({"handler": {"prices": {"usd": {}}}}, "prices.usd: a price derives"),
        ({"handler": {"usage": {"pages": -1}}}, "must be between 0 and"),
        ({"handler": PAGES | {"prices": {"usd": {"page": 1}}}}, "prices.usd: unknown unit 'page'"),
    ],
)
def test_a_bad_file(options, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        catalog(**options)


@pytest.mark.parametrize(
    ("params", "usage", "words"),
    [
        ({}, None, "finds nothing in the parameters"),
        ({"pages": "many"}, None, "is not an amount"),
        ({"pages": True}, None, "is not an amount"),
        ({"pages": "NaN"}, None, "is not an amount"),
        ({"pages": "1e999999"}, None, "must be between 0 and"),
        ({"pages": 51}, None, "51 pages can never fit the 50 pages/day of provider acme"),
        ({"pages": 1}, {"page": 1}, "nearest known unit is 'pages'"),
        ({"pages": 1}, {"tasks": 2}, "tasks is always 1"),
    ],
)
def test_a_bad_task(params, usage, words):
    with pytest.raises(BadInput, match=re.escape(words)):
        estimate(catalog(budget="50 pages/day"), params, usage=usage)


def test_a_limited_unit_needs_an_estimate():
    reported_only = catalog({"units": ["pages"]}, budget="50 pages/day")

    with pytest.raises(BadInput, match="has no estimate of pages"):
        estimate(reported_only, {})
    assert estimate(reported_only, {}, usage={"pages": 2})["pages"] == 2


class Text(BaseModel):
    text: str


class Words(Handler[Text]):
    key = "words"

    def usage(self, params):
        return {"words": len(params.text.split())}

    async def submit(self, params, ctx):
        return Succeeded("ok", usage={"words": -1 if "broken" in params.text else 0.5})

    async def poll(self, job, ctx):
        raise AssertionError


async def test_a_python_handler_reports_and_a_bad_report_leaves_the_estimate(deploy):
    client = await deploy({"providers": {"words": {"budget": "9 words/day"}}}, [Words()])

    for text, words in (("one two", Decimal("0.5")), ("a broken report", 3)):
        record = await (await client.submit("words", {"text": text})).wait()
        assert (record.result, record.usage) == ("ok", {"tasks": 1, "words": words})


def test_a_callers_price_stands_until_a_priced_unit_is_reported():
    estimator = catalog(PAGES | {"prices": {"usd": {"pages": 2}}}).handlers["ocr"].estimator
    estimate = {"pages": Decimal(1), "usd": Decimal(5)}

    assert estimator.used({}, estimate)["usd"] == 5
    assert estimator.used({"pages": 3}, estimate)["usd"] == 6


def test_a_tables_expression_reads_the_params_of_a_python_handler():
    config = Config.parse({"handlers": {"words": {"usage": {"letters": "length(params.text)"}}}})
    spec = TaskSpec.parse(handler="words", params={"text": "one two"})

    assert Catalog(config, [Words()]).estimate(spec) == {"tasks": 1, "words": 2, "letters": 7}


def test_an_expression_that_is_given_the_wrong_type_refuses_the_task():
    counting = catalog({"usage": {"pages": "length(params.pages)"}})

    with pytest.raises(BadInput, match=r"pages = .*a value of the wrong type"):
        estimate(counting, {"pages": 3})
