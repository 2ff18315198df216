"""A bundled row that goes wrong is tried as often as a task would be, and each bill counts."""

import asyncio
import json
import time
from decimal import Decimal

import pytest
from pydantic import BaseModel

from sluicegate import Failed, Handler, InvalidTask, Status, Succeeded
from sluicegate.admission.messages import Outcome
from sluicegate.batch.tries import Sending, Tries, judge
from sluicegate.store.bundles import Answer
from sluicegate.testing import Fault, until


def used(result):
    return Decimal(json.loads(result.stdout)["used"]["usd"])


def priced(provider, usd, name="acme", **changes):
    return provider.handler(name, prices={"usd": {"tasks": usd}}, **changes)


async def test_a_row_that_keeps_being_refused_gets_a_task_and_is_billed_once(batch, serve, model):
    client = await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(4)
    model.fail("r2", Fault.throttled(0), times=6)

    first = await batch.run("--json")

    assert batch.has_own_answers()
    lines = batch.lines()
    assert ["-bundle-" in line["task_id"] for line in lines] == [True, True, False, True]
    assert (await client.get(lines[2]["task_id"])).result == lines[2]["result"]

    second = await batch.run("--json")
    assert batch.lines() == lines
    assert len(model.log.submits) == 4 + 6
    assert model.billed_once(4)
    assert used(first) == used(second) == model.log.used("usd")


async def test_a_row_that_vendors_batches_keep_refusing_fails_and_is_not_sent_at_full_price(
    batch, serve, model
):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(5)
    model.batches.set(errors=1, error_status=401)

    first = await batch.run("--batch-api", "--yes", "--json", status=1)

    assert batch.statuses() == ["SUCCEEDED"] * 3 + ["FAILED"] * 2
    assert batch.lines()[4]["error"]["code"] == "rejected"
    assert "simulated 401" in batch.lines()[4]["error"]["message"]
    await batch.run("--batch-api", "--yes", status=1)
    assert (len(model.log.submits), len(model.batches.created)) == (3, 6)
    assert model.billed_once(3)
    assert used(first) == model.log.used("usd")


async def test_on_unknown_resend_sends_once_more_and_both_count(batch, serve, make_provider):
    provider = make_provider(direct=True)
    await serve(provider, handlers={"ocr": priced(provider, 1, on_unknown="resend")})
    batch.write("name", "fine", "once", "always")
    faults = {"once": [Fault.dropped()], "always": [Fault.dropped()] * 9}
    provider.on_submit.rule = lambda sent: (faults.get(sent.name) or [None]).pop()

    result = await batch.run("--json", status=1)

    assert batch.statuses() == ["SUCCEEDED", "SUCCEEDED", "SUBMIT_UNKNOWN"]
    assert used(result) == 5
    await batch.run("--yes", status=1)
    assert provider.log.jobs_per_name() == {"fine": 1, "once": 2, "always": 2}


async def test_a_row_whose_resend_is_rejected_stays_unknown(batch, serve, make_provider):
    provider = make_provider(direct=True, idempotent=True)
    await serve(provider, handlers={"ocr": priced(provider, 1)})
    batch.write("name", "a")
    provider.on_submit.inject(Fault.dropped())
    provider.on_submit.inject(Fault.error(400))

    await batch.run(status=1)
    result = await batch.run("--retry-failed", "--yes", "--json", status=1)

    assert batch.statuses() == ["SUBMIT_UNKNOWN"]
    assert len(provider.log.submits) == 2
    assert used(result) == len(provider.log.jobs) == 1


def test_a_row_that_always_meets_a_server_error_fails_after_five_resends(read):
    """With a server, the waits would take half a minute."""
    handler, tries = read.catalog.handler("chat"), Tries()
    answer = Answer(call=0, outcome=Outcome.SERVER_ERROR, reason="HTTP 503", retry_after=3)
    sent = Sending(time.time(), "", had_keys=False)

    *resends, last = (judge(answer, tries, handler, sent) for _ in range(6))

    assert resends == [(None, seconds) for seconds in (3, 3, 4, 8, 16)]
    assert (last.ending.status, last.again_in) == (Status.FAILED, None)
    assert last.ending.error.code == "server_error"
    assert not last.ending.was_billed


class Word(BaseModel):
    name: str


class Picky(Handler[Word]):
    key = "picky"

    def __init__(self):
        self.sent, self.has_raised = [], False

    async def prepare(self, params, ctx):
        if params.name == "invalid":
            raise InvalidTask("no such word")
        if params.name == "flaky" and not self.has_raised:
            self.has_raised = True
            raise OSError("the disk is busy")
        return Failed("not this one") if params.name == "refused" else params

    async def submit(self, params, ctx):
        self.sent.append(params.name)
        return Succeeded(params.name.upper())


async def test_a_row_that_cannot_be_prepared_touches_no_other(batch, deploy):
    client = await deploy({}, handlers=[picky := Picky()])
    names = ["a", "b", "invalid", "c", "refused", "d", "flaky", "e"]

    rows = await client.map("picky", [{"name": name} for name in names])

    assert [row["result"] for row in rows] == ["A", "B", None, "C", None, "D", "FLAKY", "E"]
    assert [rows[n]["status"] for n in (2, 4)] == ["FAILED"] * 2
    assert "no such word" in rows[2]["error_message"]
    assert "not this one" in rows[4]["error_message"]
    assert sorted(picky.sent) == [*"abcde", "flaky"]
    assert await client.count() < len(names)


@pytest.mark.parametrize("how", ["fallback", "change"])
async def test_a_bundle_that_moves_is_priced_by_its_new_handler(batch, serve, make_provider, how):
    provider, spare = make_provider(direct=True), make_provider(direct=True)
    falling_back = {"fallback": ["ocr2"], "fallback_after": 0} if how == "fallback" else {}
    handlers = {"ocr": priced(provider, 1, **falling_back), "ocr2": priced(spare, 5, "spare")}
    client = await serve(provider, handlers=handlers)
    batch.write("name", "a")
    await batch.run()  # A handler's first call goes alone.
    await client.pause("acme")
    batch.write("name", *"abc")

    running = asyncio.create_task(batch.run("--json"))
    if how == "change":

        async def waiting():
            ids = [task.id async for task in client.list(status=Status.PENDING_SUBMIT)]
            return [id for id in ids if id != batch.lines()[0]["task_id"]]  # The index may lag.

        [bundle] = await until(waiting)
        await client.change(bundle, handler="ocr2")

    assert used(await running) == 1 + 5 + 5
    assert (provider.log.names, sorted(spare.log.names)) == (["a"], ["b", "c"])

    async def journal_is_whole():
        return sum(row.usage.get("usd", 0) for row in await client.usage()) == 11

    await until(journal_is_whole)


async def test_rows_too_large_for_one_bundle_are_split(batch, serve, make_provider):
    provider = make_provider(direct=True)
    await serve(provider)
    batch.write("name", "first")
    await batch.run()  # A handler's first call goes alone.
    batch.write("name,text", *(f"{n},{'x' * 110_000}" for n in range(5)))

    await batch.run(out="large.jsonl")

    lines = batch.lines("large.jsonl")
    assert [line["result"]["name"] for line in lines] == list("01234")
    assert provider.log.jobs_per_name() == dict.fromkeys(["first", *"01234"], 1)
    bundles = [line["task_id"] for line in lines]
    assert max(map(bundles.count, bundles)) == 3
