"""A table through a language model: what is paid for, what it will cost, and the columns."""

import json
import re
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest

from sluicegate import Config
from sluicegate.batch.plan import shape_of
from sluicegate.batch.progress import Standing
from sluicegate.handlers.catalog import Catalog
from sluicegate.testing import Fault


@pytest.mark.parametrize("way", [(), ("--task-per-row",), ("--batch-api",)])
async def test_what_is_paid_for_is_what_the_commands_file_says(batch, serve, model, way):
    def saying(system):
        return model.handlers(defaults={"model": "simulated", "system": system})

    await serve(model.provider, handlers=saying("old"))
    batch.write_reviews(5)
    await batch.run(*way)

    await serve(model.provider, worker=False, handlers=saying("new"))
    assert "5 changed" in (await batch.run("--dry-run")).stdout
    await batch.run("--yes", *way)
    systems = [job.params["messages"][0]["content"] for job in model.log.jobs]
    assert systems == ["old"] * 5 + ["new"] * 5

    await serve(model.provider, worker=False, handlers=saying("old"))
    await batch.run(*way)
    assert len(model.log.jobs) == 10


async def test_a_rows_task_asks_again_as_often_as_the_commands_file_says(batch, serve, model):
    await serve(model.provider, handlers=model.handlers(reasks=2))
    await serve(model.provider, worker=False, handlers=model.handlers(reasks=0))
    batch.write_reviews(1)
    model.provider.chat.answer = lambda _: "{"

    await batch.run("--task-per-row", status=1)

    assert model.billed_once(1)


@pytest.mark.parametrize("change", [{"prompt": "Judge {review}"}, {"output": {"about": "str"}}])
async def test_trying_a_change_on_a_few_rows_keeps_the_others_results(batch, serve, model, change):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(6)
    await batch.run(out="out.csv")
    model.provider.chat.answer = lambda _: (
        {"about": "new"} | ({"stars": 1} if "prompt" in change else {})
    )

    await serve(model.provider, worker=False, handlers=model.handlers(**change))
    await batch.run("--limit", "2", "--yes", out="out.csv")

    shown = [(row["status"], row["about"]) for row in batch.table()]
    assert shown == [("SUCCEEDED", "new")] * 2 + [("OUTDATED", f"r{n}") for n in range(2, 6)]


async def test_ids_that_a_spreadsheet_has_made_numbers_are_not_paid_again(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("id,review", "007,r0", "008,r1")
    await batch.run()
    batch.write("id,review", "7,r0", "8,r1", "9,r2")

    await batch.run()

    assert batch.has_own_answers()
    assert model.billed_once(3)


async def test_a_blank_cell_skips_its_row(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("who,review", "a,r0", "b,", "c,r1")

    await batch.run()

    assert batch.statuses() == ["SUCCEEDED", "SKIPPED", "SUCCEEDED"]
    assert "review" in batch.lines()[1]["error"]["message"]


async def test_dedupe_pays_once_for_equal_rows_and_a_dry_run_counts_them(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("who,review", *(f"{n},r{n % 4}" for n in range(10)))
    assert "Equal to another row: 6 rows" in (await batch.run("--dry-run")).stdout

    await batch.run("--dedupe")
    assert batch.has_own_answers()

    batch.write("who,review", *(f"{n},r{n % 5}" for n in reversed(range(12))))
    await batch.run()
    assert batch.has_own_answers()
    assert model.billed_once(5)


async def test_an_equal_row_keeps_its_answer_when_the_row_that_bought_it_is_edited(
    batch, serve, model
):
    await serve(model.provider, handlers=model.handlers())
    batch.write("id,review", "1,r0", "2,r0", "3,r0")
    await batch.run("--dedupe")

    batch.write("id,review", "1,r1", "2,r0", "3,r0")
    await batch.run("--limit", "0")
    assert batch.statuses() == ["NOT_STARTED", "SUCCEEDED", "SUCCEEDED"]
    for _ in range(2):
        await batch.run("--yes")
        assert batch.has_own_answers()
        assert model.billed_once(2)


@pytest.mark.parametrize("way", [(), ("--task-per-row",)])
async def test_workers_with_another_provider_for_the_handler_send_nothing(batch, serve, model, way):
    await serve(model.provider, handlers=model.handlers())
    await serve(model.provider, False, handlers=model.handlers(base_url="http://127.0.0.1:8250"))
    batch.write_reviews(2)

    result = await batch.run(*way, status=1)

    assert ("restart them with the command's file" in result.output, model.log.jobs) == (True, [])
    assert way or "FAILED" not in batch.statuses()  # Bundled rows stay for the next run.


def test_another_preset_or_path_changes_the_rows():
    tables = [{"preset": "datalab"}, {"preset": "mineru"}]
    tables += ({"preset": "datalab", "submit": {"path": path}} for path in ("/small", "/large"))
    assert len({shape_of(Catalog(Config(handlers={"h": each})), "h") for each in tables}) == 4


def test_only_leaving_practice_makes_a_new_address_change_the_rows():
    def shape(address):
        table = {"preset": "openai-chat", "base_url": address, "defaults": {"model": "m"}}
        return shape_of(Catalog(Config.parse({"handlers": {"h": table}})), "h")

    assert shape("https://a.example") == shape("http://127.0.0.1:8000")
    assert shape("https://a.example") != shape("http://127.0.0.1:8250")


async def test_the_ceiling_of_a_batch_that_must_finish_in_time_is_the_full_price(
    batch, serve, model
):
    await serve(model.provider, handlers=model.handlers(), worker=False)
    batch.write_reviews(10)

    async def ceiling(*options):
        said = (await batch.run("--dry-run", *options)).stdout
        return Decimal(re.search(r"at most: .*?([\d.]+) usd", said)[1])

    in_time = await ceiling("--batch-api", "--finish-within", "6h")
    assert in_time == await ceiling()
    assert await ceiling("--batch-api") == in_time * (3 + Decimal(7) / 2) / 10  # Three go directly.


async def test_a_row_that_has_had_a_task_of_its_own_is_estimated_at_the_full_price(
    batch, serve, model
):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(1)
    model.fail("r0", Fault.error(400))
    await batch.run("--task-per-row", status=1)

    async def estimate(*options):
        dry = await batch.run("--retry-failed", "--dry-run", "--json", *options)
        return Decimal(json.loads(dry.stdout)["estimate"]["usd"])

    assert await estimate("--batch-api") == await estimate() > 0


async def test_a_sample_comes_from_all_over_and_prices_the_rest(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(400)

    result = await batch.run("--sample", "40", "--json")
    places = [n for n, status in enumerate(batch.statuses()) if status == "SUCCEEDED"]
    assert len(places) == 40
    assert {place // 100 for place in places} == {0, 1, 2, 3}
    projected = model.log.used("usd") + Decimal(json.loads(result.stdout)["expected"]["usd"])

    await batch.run("--yes")
    assert model.billed_once(400)
    assert projected == pytest.approx(model.log.used("usd"), rel=Decimal("0.03"))


@pytest.mark.parametrize("price", [{"pages": 0.01}, {"tasks": 0.05}])
async def test_a_projection_goes_by_the_rows_that_are_left(batch, serve, make_provider, price):
    provider = make_provider(direct=True)
    table = provider.handler(usage={"pages": "params.pages"}, prices={"usd": price})
    await serve(provider, handlers={"ocr": table})
    batch.write("name,pages", *(f"r{n},{500 if n % 25 == 7 else 1}" for n in range(100)))

    sampled = json.loads((await batch.run("--sample", "10", "--json")).stdout)
    whole = json.loads((await batch.run("--yes", "--json")).stdout)

    projected = Decimal(sampled["used"]["usd"]) + Decimal(sampled["expected"]["usd"])
    assert projected == pytest.approx(Decimal(whole["used"]["usd"]))


async def test_long_rows_after_short_ones_are_not_projected_as_short(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("review", *(f"r{n}{' word' * 1000 * (n >= 20)}" for n in range(40)))
    await batch.run("--limit", "20")
    before = model.log.used("usd")

    expected = json.loads((await batch.run("--dry-run", "--json")).stdout)["expected"]

    await batch.run()
    used = model.log.used("input_tokens")
    assert Decimal(expected["input_tokens"]) == pytest.approx(used, rel=Decimal("0.5"))
    assert Decimal(expected["usd"]) > 2 * before


async def test_a_sample_of_repeated_rows_has_many_of_them(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("review", *(f"r{n % 10}" for n in range(500)))
    await batch.run("--sample", "30")
    assert len(model.bills) >= 7


async def test_a_row_never_shows_another_tenants_result(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("id,review", "1,r0")
    await batch.run("--tenant", "a")
    await batch.run("--tenant", "b", "--limit", "0")
    assert (batch.statuses(), batch.lines()[0]["result"]) == (["NOT_STARTED"], None)


async def test_a_dry_run_gives_the_likely_price_and_the_rate_that_sets_the_pace(
    batch, serve, model
):
    handlers = model.handlers(defaults={"model": "simulated"})
    await serve(
        model.provider, worker=False, handlers=handlers, providers={"acme": {"rate": "5/s"}}
    )
    batch.write_reviews(1500)

    said = (await batch.run("--dry-run")).stdout
    figures = json.loads((await batch.run("--dry-run", "--json")).stdout)

    assert "The rate of 5/s makes this take about 4m 59s" in said
    assert Decimal(figures["expected"]["usd"]) * 50 < Decimal(figures["estimate"]["usd"])


async def test_the_fields_of_data_are_columns_with_their_types(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("review,stars", "r0,mine", "=1+1,mine")

    await batch.run(out="out.xlsx")

    names, *rows = openpyxl.load_workbook("out.xlsx").active.iter_rows()
    assert [cell.value for cell in names[:5]] == [
        *("review", "stars", "about", "output_stars", "status")
    ]
    assert [(cell.value, cell.data_type) for cell in rows[1][2:4]] == [("=1+1", "s"), (4, "n")]


@pytest.mark.parametrize(("given", "written"), [(";", ";"), ("\t", ",")])
async def test_a_csv_has_a_separator_that_a_spreadsheet_splits_at(
    batch, serve, model, given, written
):
    await serve(model.provider, handlers=model.handlers())
    batch.write(f"who{given}review", f"ann{given}r0")

    await batch.run("--limit", "0", out="out.csv")

    assert Path("out.csv").read_text("utf-8-sig").split(written)[:2] == ["who", "review"]


def test_the_progress_line_gives_speed_spending_time_left_and_the_limit():
    spent = {"tasks": Decimal(1200), "tokens": Decimal(90_000), "usd": Decimal("0.12345")}
    standing = Standing(1200, 20_000, 3, 160, spent, "the rate is 10000/min")
    assert standing.line(["usd"]) == (
        "1,200 of 20,000 rows, 3 unsuccessful, 160.0/s, 0.123 usd, about 1m 58s left; "
        "the rate is 10000/min"
    )


async def test_ids_of_an_earlier_release_are_known_again_as_numbers(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("id,review", "007,r0", "008,r1")
    await batch.run()
    with closing(sqlite3.connect("out.batch")) as db, db:
        db.execute("UPDATE tasks SET content = NULL")  # Those releases kept no such digest.

    batch.write("id,review", "7,r0", "8.0,r1")

    assert "2 done, 0 new, 0 changed" in (await batch.run()).stderr
    assert (batch.has_own_answers(), model.billed_once(2)) == (True, True)


async def test_rows_that_are_renumbered_or_lose_their_ids_keep_their_answers(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write("id,review", "0,r1", "1,r2", "2,r3")
    await batch.run("--text-dir", "texts")

    batch.write("id,review", "0,r0", "1,r1", "2,r2", "3,r3")
    await batch.run("--text-dir", "texts", "--limit", "0")
    assert not Path("texts/0.txt").exists()  # It had the answer of what is now row 1.
    assert "3 done, 1 new, 0 changed" in (await batch.run("--text-dir", "texts")).stderr
    assert batch.has_own_answers()
    texts = {path.name: json.loads(path.read_text())["about"] for path in Path("texts").iterdir()}
    assert texts == {f"{n}.txt": f"r{n}" for n in range(4)}

    batch.write("id,review", "0,r0", "1,edited", "2,changed", "3,r3")
    await batch.run("--limit", "0")
    shown = [(line["status"], line["result"]["data"]["about"]) for line in batch.lines()]
    assert shown[1:3] == [("OUTDATED", "r1"), ("OUTDATED", "r2")]

    batch.write_reviews(4)
    assert "4 done" in (await batch.run()).stderr

    assert (batch.has_own_answers(), model.billed_once(4)) == (True, True)
