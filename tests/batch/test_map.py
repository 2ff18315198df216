"""`map`, as a script or a notebook calls it."""

import asyncio
import sqlite3
from contextlib import closing

import pandas
import polars
import pytest

import sluicegate
from sluicegate import BadInput
from sluicegate.testing import Fault

REVIEWS = [f"r{n}" for n in range(30)]


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
async def test_it_needs_no_server_works_inside_an_event_loop_and_resumes(model, config_file):
    config_file({"handlers": model.handlers()})
    frame = pandas.DataFrame({"review": REVIEWS, "price": 1.5}, index=range(100, 130))

    with closing(sqlite3.connect(":memory:")) as database:  # Only this thread may read it.
        frame.to_sql("reviews", database)
        cursor = database.execute("SELECT review, price FROM reviews")
        rows = ({"review": review, "price": price} for review, price in cursor)
        first = sluicegate.map("ocr", rows, name="reviews", limit=10)
    assert [row["status"] for row in first] == ["SUCCEEDED"] * 10 + ["NOT_STARTED"] * 20

    labelled = sluicegate.map("ocr", frame[::-1], name="reviews")
    assert list(labelled["about"]) == REVIEWS[::-1]
    assert list(labelled.index) == list(range(129, 99, -1))
    assert (labelled["stars"].dtype, labelled["price"].dtype) == ("Int64", "float64")
    assert list(frame.columns) == ["review", "price"]
    assert model.billed_once(30)


async def test_a_polars_frame_comes_back_as_one(deploy, model):
    client = await deploy({"handlers": model.handlers()})
    model.fail("r1", Fault.error(400))

    labelled = await client.map("ocr", polars.DataFrame({"review": ["r0", "r1", None]}))

    assert labelled["status"].to_list() == ["SUCCEEDED", "FAILED", "SKIPPED"]
    assert labelled["stars"].to_list() == [4, None, None]
    assert labelled["stars"].dtype == polars.Int64


async def test_dicts_come_back_as_dicts_and_each_name_is_a_batch(deploy, model):
    client = await deploy({"handlers": model.handlers()})
    rows = [{"review": review} for review in REVIEWS]

    both = await asyncio.gather(
        client.map("ocr", iter(rows), name="one"),
        client.map("ocr", rows, name="two", prompt="Judge {review}", batch_api=True),
    )

    assert [[row["about"] for row in each] for each in both] == [REVIEWS] * 2
    assert set(model.bills.values()) == {2}
    assert await client.map("ocr", []) == []
    assert await client.map("ocr", [], limit=None, max_usage=None) == []


async def test_without_a_name_a_row_shows_no_result_of_another_table(deploy, model):
    client = await deploy({"handlers": model.handlers()})
    await client.map("ocr", [{"id": 1, "review": "r0"}])
    [row] = await client.map("ocr", [{"id": 1, "review": "r1"}], limit=0)
    assert (row["status"], row["result"]) == ("NOT_STARTED", None)


async def test_without_a_name_dedupe_holds_for_one_call(deploy, model):
    client = await deploy({"handlers": model.handlers()})
    await client.map("ocr", [{"review": "r0"}] * 3, dedupe=True)
    await client.map("ocr", [{"review": "r1"}] * 3)
    assert sorted(model.bills.values()) == [1, 3]


async def test_a_call_that_was_cut_off_goes_again_only_with_may_pay_twice(deploy, model, caplog):
    client = await deploy({"handlers": model.handlers()})
    rows = [{"review": "r0"}]
    model.fail("r0", Fault.dropped())
    await client.map("ocr", rows)

    [row] = await client.map("ocr", rows, retry_failed=True)
    assert (row["status"], model.bills) == ("SUBMIT_UNKNOWN", {"r0": 1})
    assert "may_pay_twice=True sends them again" in caplog.text

    [row] = await client.map("ocr", rows, may_pay_twice=True)
    assert (row["status"], model.bills) == ("SUCCEEDED", {"r0": 2})


async def test_it_stops_at_max_usage_and_says_so(deploy, model, caplog):
    client = await deploy({"handlers": model.handlers()})

    rows = await client.map("ocr", [{"review": each} for each in REVIEWS[:3]], max_usage="2 tasks")

    assert [row["status"] for row in rows] == ["SUCCEEDED", "SUCCEEDED", "NOT_STARTED"]
    assert model.billed_once(2)
    assert "stopped at its max_usage" in caplog.text


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (["r0"], {}, "DataFrame, or as dicts"),
        ([{"text": "r0"}], {}, "review"),
        ([{"review": "r0"}], {"name": "../up"}, "cannot name a file"),
        ([{"review": "r0"}], {"limit": -1}, "limit must be"),
        ([{"review": "r0"}], {"max_usage": "5 eur"}, "eur"),
    ],
)
async def test_bad_input_is_refused_before_anything_is_sent(deploy, model, rows, options, words):
    client = await deploy({"handlers": model.handlers()}, worker=False)
    with pytest.raises(BadInput, match=words):
        await client.map("ocr", rows, **options)
