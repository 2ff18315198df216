"""`run --batch-api`, against the simulated batch APIs of both vendors."""

import asyncio
import json
import signal
from decimal import Decimal
from pathlib import Path

import pytest

from sluicegate import Status
from sluicegate.testing import Fault, until

VENDORS = pytest.mark.parametrize("preset", ["openai-chat", "anthropic-messages"])
BATCH_API = "--batch-api", "--yes"


def vendor_keeps_nothing(model, preset):
    return not (model.batches.files if preset == "openai-chat" else model.batches.held)


@VENDORS
async def test_three_rows_go_directly_and_the_rest_at_half_price(batch, serve, model, preset):
    client = await serve(model.provider, handlers=model.handlers(preset))
    batch.write_reviews(200)

    async def estimate(*options):
        dry = await batch.run("--dry-run", "--json", *options)
        return Decimal(json.loads(dry.stdout)["estimate"]["usd"])

    assert await estimate("--batch-api") == await estimate() * (3 + Decimal(197) / 2) / 200

    result = await batch.run(*BATCH_API, "--json")

    assert batch.has_own_answers()
    assert model.billed_once(200)
    assert len(model.log.submits) == 3
    assert [len(each.requests) for each in model.batches.created] == [197]
    assert Decimal(json.loads(result.stdout)["used"]["usd"]) == model.log.used("usd")
    assert vendor_keeps_nothing(model, preset)
    assert not await client.deployment.storage.names("batches")

    async def journal_is_whole():
        used = [row.usage for row in await client.usage()]
        return used and (used[0]["tasks"], used[0]["usd"]) == (200, model.log.used("usd"))

    await until(journal_is_whole)


async def test_a_request_that_fails_directly_goes_into_no_batch(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(50)
    model.provider.on_submit.always(Fault.error(400))

    result = await batch.run(*BATCH_API, status=1)

    assert "no batch was sent" in result.stderr
    assert "simulated 400" in result.stderr
    assert not model.batches.created


async def test_a_handler_without_a_batch_api_is_refused(batch, serve, provider):
    await serve(provider, worker=False)
    batch.write("name", "a")
    assert "has no batch API" in (await batch.run(*BATCH_API, status=2)).stderr


@VENDORS
async def test_lost_replies_are_settled_by_looking(batch, serve, model, preset):
    await serve(model.provider, handlers=model.handlers(preset))
    batch.write_reviews(40)
    model.batches.on_upload.inject(Fault.dropped())
    model.batches.on_create.inject(Fault.dropped())

    await batch.run(*BATCH_API)

    assert batch.has_own_answers()
    assert model.billed_once(40)
    assert vendor_keeps_nothing(model, preset)


@VENDORS
async def test_only_the_lines_that_an_expired_batch_has_left_go_again(batch, serve, model, preset):
    await serve(model.provider, handlers=model.handlers(preset))
    batch.write_reviews(103)
    model.batches.set(seconds=None, repeated=0.1, unknown=0.1)
    running = asyncio.create_task(batch.run(*BATCH_API))
    await until(lambda: model.batches.running)

    model.batches.set(seconds=0)
    model.batches.finish(0.6)
    await running

    assert [len(each.requests) for each in model.batches.created] == [100, 40]
    assert batch.has_own_answers()
    assert model.billed_once(103)


async def test_a_line_that_is_missing_from_the_results_is_not_sent_again(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(103)
    model.batches.set(missing=0.1)

    await batch.run(*BATCH_API, status=1)

    assert batch.statuses().count("SUBMIT_UNKNOWN") == 100 - len(model.batches.created[0].lines) > 0
    assert model.billed_once(103)


async def test_a_batch_that_is_refused_with_429_waits_for_room(batch, serve, model):
    await serve(model.provider, handlers=model.handlers("anthropic-messages"))
    batch.write_reviews(20)
    model.batches.set(queue_requests=0)
    running = asyncio.create_task(batch.run(*BATCH_API))
    await until(lambda: any(each.over_limit for each in model.batches.requests))

    model.batches.set(queue_requests=None)
    await running

    assert batch.has_own_answers()
    assert model.billed_once(20)


async def test_an_upload_that_no_batch_came_of_is_deleted(batch, serve, model):
    client = await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(20)
    model.batches.on_create.always(Fault.throttled(300))
    process = batch.spawn(*BATCH_API)
    await until(lambda: any(each.status == 429 for each in model.batches.requests))
    await until(lambda: anext(client.list(status=Status.PENDING_SUBMIT, error="throttled"), None))
    await batch.stop(process, signal.SIGKILL)
    assert model.batches.files

    await batch.run("--limit", "0")

    assert not model.batches.files


async def test_a_batch_whose_task_has_given_up_is_still_collected(batch, serve, model):
    client = await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(20)
    await batch.run("--limit", "1")
    model.batches.on_create.inject(Fault.dropped())
    model.batches.on_list.rule = lambda _: Fault.error(503) if model.batches.created else None
    process = batch.spawn(*BATCH_API)
    await until(lambda: model.batches.created)
    await batch.stop(process, signal.SIGKILL)
    bundle = await until(lambda: anext(client.list(status=Status.SUBMITTING), None))
    await client.deployment.task(bundle.id).terminate()
    model.provider.calm()

    await batch.run()

    assert batch.has_own_answers()
    assert model.billed_once(20)


async def test_a_missing_line_is_not_resent_on_the_strength_of_a_key(batch, serve, model):
    await serve(model.provider, handlers=model.handlers(idempotency_header="Idempotency-Key"))
    batch.write_reviews(33)
    model.batches.set(missing=0.5)

    await batch.run(*BATCH_API, status=1)

    assert model.billed_once(33)


async def test_a_batch_that_fails_for_a_full_queue_is_split(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(103)
    model.batches.set(queue_requests=60)

    await batch.run(*BATCH_API)

    assert batch.has_own_answers()
    assert model.billed_once(103)
    assert len(model.log.submits) == 3


async def test_max_usage_holds_at_the_batchs_price(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(400)

    await batch.run(*BATCH_API, "--max-usage", "0.002 usd")

    assert Decimal("0.0018") < model.log.used("usd") <= Decimal("0.002")
    assert batch.statuses().count("SUCCEEDED") == len(model.log.jobs)


@VENDORS
async def test_finish_within_cancels_collects_and_sends_the_rest(batch, serve, model, preset):
    await serve(model.provider, handlers=model.handlers(preset))
    batch.write_reviews(43)
    model.batches.set(seconds=None)
    running = asyncio.create_task(batch.run(*BATCH_API, "--finish-within", "30s"))
    await until(lambda: model.batches.running)
    model.batches.advance(0.5)

    await running

    assert [each.status for each in model.batches.created] == ["cancelled"]
    assert len(model.log.submits) == 23
    assert batch.has_own_answers()
    assert model.billed_once(43)
    assert vendor_keeps_nothing(model, preset)


@pytest.mark.parametrize(("rate", "direct"), [("100/h", 8), ("10000/h", 3)])
async def test_finish_within_leaves_the_time_that_the_limits_need(
    batch, serve, model, rate, direct
):
    await serve(model.provider, handlers=model.handlers(), providers={"acme": {"rate": rate}})
    batch.write_reviews(8)

    await batch.run(*BATCH_API, "--finish-within", "4m")

    assert (len(model.log.submits), model.billed_once(8)) == (direct, True)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
async def test_a_batch_goes_on_while_no_command_runs(batch, model, config_file, stop):
    config_file({"handlers": model.handlers()})
    batch.write_reviews(50)
    model.batches.set(seconds=None)
    process = batch.spawn(*BATCH_API)

    def is_polled():
        return any("GET /batches/" in each.params["request"] for each in model.batches.requests)

    await until(is_polled)
    await batch.stop(process, stop)
    model.batches.finish()

    await batch.run()

    assert batch.has_own_answers()
    assert model.billed_once(50)
    assert not list(Path(".sluicegate").rglob("bundle-*"))


async def test_a_batch_that_cannot_be_read_for_a_while_is_not_given_up(batch, serve, model):
    await serve(model.provider, handlers=model.handlers(result_wait=0))
    batch.write_reviews(20)
    model.batches.on_download.always(Fault.answer(b"<html>Please sign in</html>"))
    assert "the vendor may have the answers" in (await batch.run(*BATCH_API, status=1)).stderr

    # What is at the vendor is paid for, so a limit counts other rows.
    batch.write_reviews(22)
    dry = json.loads((await batch.run("--dry-run", "--json", "--limit", "17")).stdout)
    assert dry["estimate"]["tasks"] == "2"

    model.batches.on_download.clear()
    await batch.run(*BATCH_API)
    assert (batch.has_own_answers(), model.billed_once(22)) == (True, True)


async def test_a_batch_whose_answers_are_gone_can_be_given_up(batch, serve, model):
    await serve(model.provider, handlers=model.handlers(result_wait=0))
    batch.write_reviews(5)
    model.batches.set(missing=1)

    await batch.run(*BATCH_API, "--may-pay-twice", status=1)

    assert batch.statuses().count("SUBMIT_UNKNOWN") == 2
