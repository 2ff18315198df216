"""Rows that travel in bundles keep every promise that a task of their own would."""

import asyncio
import json
import resource
import signal
import time
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pytest

from sluicegate import Status
from sluicegate.batch.settling import Settler
from sluicegate.store.missing import describe
from sluicegate.testing import Fault, until
from tests.tasks import acme, delete, settles, waits_for


def limited(**limits):
    return {"acme": limits}


async def test_many_rows_share_few_tasks_and_the_journal_has_their_bill(batch, serve, model):
    client = await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(300)

    await batch.run("--yes", "--tenant", "t")

    assert batch.has_own_answers()
    assert model.billed_once(300)
    assert await client.count() == len({line["task_id"] for line in batch.lines()}) < 30

    async def journal_is_whole():
        used = [row.usage for row in await client.usage(tenant="t")]
        return used and (used[0]["tasks"], used[0]["usd"]) == (300, model.log.used("usd"))

    await until(journal_is_whole)
    await batch.run("--tenant", "t")
    assert model.billed_once(300)


async def test_task_per_row_gives_each_row_a_task(batch, serve, model):
    client = await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(4)
    await batch.run("--task-per-row", "--limit", "3")
    first = await client.get(batch.lines()[0]["task_id"])
    assert first.result["data"]["about"] == "r0"

    await batch.run()
    assert batch.has_own_answers()
    assert model.billed_once(4)


@pytest.mark.parametrize("rate", ["40/s", ["40/s", "60/2s"]])
async def test_no_window_of_a_rate_is_passed(batch, serve, make_provider, rate):
    provider = make_provider(direct=True, rate=rate)
    await serve(provider, providers=limited(rate=rate))
    batch.write("name", *map(str, range(150)))

    await batch.run("--yes")

    assert not provider.log.over_limit
    assert provider.log.jobs_per_name() == dict.fromkeys(map(str, range(150)), 1)
    assert len({line["task_id"] for line in batch.lines()}) < 50


@pytest.mark.parametrize(
    "limits", [{"providers": limited(concurrency=24)}, {"tenants": {"t": {"quota": 24}}}]
)
async def test_slots_are_kept_and_a_slow_call_holds_only_its_own(
    batch, serve, make_provider, limits
):
    provider = make_provider(direct=True, job_seconds=0.2)
    await serve(provider, **limits)
    batch.write("name,seconds", *(f"{n},{3600 if n % 5 == 2 else ''}" for n in range(60)))

    running = asyncio.create_task(batch.run("--yes", "--tenant", "t"))
    await until(lambda: len(provider.log.jobs) == 60 and len(provider.log.running) == 12)
    provider.finish()
    await running

    assert provider.log.peak_running() <= 24
    assert batch.statuses() == ["SUCCEEDED"] * 60


async def test_a_rebuild_counts_the_calls_of_a_bundle_that_is_under_way(batch, serve, model):
    client = await serve(model.provider, handlers=model.handlers(provider="acme"))
    batch.write_reviews(1)
    await batch.run()  # A handler's first call goes alone.
    batch.write_reviews(3)

    with model.provider.on_submit.hold():
        running = asyncio.create_task(batch.run())
        await until(lambda: len(model.log.submits) == 3)
        await delete(client, admission := client.deployment.admission("acme"))
        await until(lambda: describe(admission))
        await settles(client, running=2)
    await running

    async def is_the_bill():
        return [row.usage["usd"] for row in await client.usage()] == [model.log.used("usd")]

    await until(is_the_bill)


async def test_a_budget_is_used_up_and_never_passed(batch, serve, make_provider):
    provider = make_provider(direct=True)
    await serve(provider, tenants={"t": {"budget": "70 tasks/month"}})
    batch.write("name", *map(str, range(200)))

    await batch.run("--yes", "--tenant", "t", status=1)

    assert len(provider.log.jobs) == batch.statuses().count("SUCCEEDED") == 70
    assert {line["error"]["code"] for line in batch.lines() if line["error"]} == {"over_budget"}


async def test_a_budget_that_has_refused_a_row_is_asked_again_later(
    batch, serve, make_provider, monkeypatch
):
    client = await serve(make_provider(direct=True), tenants={"t": {"budget": "1 tasks/month"}})
    batch.write("name", *"abcd")
    loop, settle, skipped = asyncio.get_running_loop(), Settler.settle, []

    def raise_it_after_a_refusal(settler, bundle, harvest, **options):
        if harvest.task and harvest.task.error and not skipped:
            raising = client.limit_budget("9 tasks/month", tenant="t", replace=True)
            asyncio.run_coroutine_threadsafe(raising, loop).result()
            skipped.append(60)
        return settle(settler, bundle, harvest, **options)

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped), time=time.time)
    monkeypatch.setattr("sluicegate.batch.bundler.time", clock)
    monkeypatch.setattr(Settler, "settle", raise_it_after_a_refusal)

    await batch.run("--tenant", "t", "--window", "1", status=1)

    assert sorted(batch.statuses()) == ["FAILED"] + ["SUCCEEDED"] * 3


async def test_max_usage_stops_close_to_its_amount_and_a_higher_one_goes_on(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(200)

    result = await batch.run("--yes", "--max-usage", "0.002 usd")
    assert "Stopped at the maximum" in result.stdout
    assert Decimal("0.0018") < model.log.used("usd") <= Decimal("0.002")

    await batch.run("--yes", "--max-usage", "1 usd")
    assert batch.has_own_answers()
    assert model.billed_once(200)


async def test_a_pause_holds_the_calls_until_it_is_lifted(batch, serve, make_provider):
    provider = make_provider(direct=True)
    client = await serve(provider, providers=limited(rate="30/s"))
    batch.write("name", *map(str, range(150)))
    running = asyncio.create_task(batch.run("--yes"))
    await until(lambda: len(provider.log.jobs) > 20)

    await client.pause(provider="acme")

    async def at_rest():
        sending = await client.count(status=Status.SUBMITTING)
        return not sending and time.monotonic() > provider.log.jobs[-1].start + 2

    await until(at_rest)
    assert len(provider.log.jobs) < 150
    await client.resume(provider="acme")
    await running
    assert provider.log.jobs_per_name() == dict.fromkeys(map(str, range(150)), 1)


async def test_another_tenants_task_does_not_wait_for_the_batch(batch, serve, make_provider):
    provider = make_provider(direct=True)
    client = await serve(provider, providers=limited(rate="30/s"))
    batch.write("name", *map(str, range(3000)))
    batch.spawn("--yes", "--tenant", "bulk")
    await until(lambda: len(provider.log.jobs) > 30)

    await (await client.submit("ocr", {"name": "single"}, tenant="other")).wait()

    assert provider.log.names.index("single") < 1000


async def test_one_rows_trouble_touches_no_other(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(60)
    model.fail("r10", Fault.error(400))
    model.fail("r20", Fault.throttled(0))
    model.fail("r30", Fault.error(503))
    model.fail("r40", Fault.dropped())

    await batch.run(status=1)

    odd = {n: status for n, status in enumerate(batch.statuses()) if status != "SUCCEEDED"}
    assert odd == {10: "FAILED", 40: "SUBMIT_UNKNOWN"}
    assert model.bills == {f"r{n}": 1 for n in range(60) if n != 10}

    asked = await batch.run("--retry-failed", "--yes", status=1)
    assert "Cut off, and perhaps billed: 1 call, estimated at" in asked.stderr
    assert "Estimated usage" in (await batch.run("--dry-run", "--may-pay-twice")).stdout
    assert "Estimated usage" not in (await batch.run("--dry-run")).stdout
    await batch.run(answer="n\n", status=1)
    assert model.billed_once(60)

    await batch.run(answer="y\n")
    assert batch.has_own_answers()
    assert model.bills == {f"r{n}": 1 + (n == 40) for n in range(60)}


async def test_an_answer_of_the_wrong_form_is_asked_for_again_and_each_is_counted(
    batch, serve, model
):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(20)
    good = model.provider.chat.answer

    def answer(body):
        review = model.review_in(body)
        return "{" if review == "r7" or (review == "r3" and not model.bills[review]) else good(body)

    model.provider.chat.answer = answer

    result = await batch.run("--json", status=1)

    assert batch.lines()[7]["error"]["code"] == "invalid_output"
    assert batch.statuses().count("SUCCEEDED") == 19
    assert model.bills == {f"r{n}": {3: 2, 7: 3}.get(n, 1) for n in range(20)}
    assert f'"usd": "{model.log.used("usd").normalize():f}"' in result.stdout


@pytest.mark.parametrize("how", [[], ["--task-per-row"]])
async def test_raising_max_tokens_pays_only_for_the_answers_that_were_cut_off(
    batch, serve, model, how
):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(3)
    short = model.provider.chat.answer
    model.provider.chat.answer = lambda body: (
        short(body) | ({"stars": 10**250} if model.review_in(body) == "r1" else {})
    )
    await batch.run(*how, status=1)
    assert batch.lines()[1]["error"]["code"] == "truncated"

    longer = model.handlers(defaults={"model": "simulated", "max_tokens": 500})
    await serve(model.provider, handlers=longer, worker=False)
    result = await batch.run(*how, "--retry-failed", "--json")

    assert batch.has_own_answers()
    assert model.bills == {"r0": 1, "r1": 2, "r2": 1}
    assert f'"usd": "{model.log.used("usd").normalize():f}"' in result.stdout


async def test_a_row_that_was_cut_off_keeps_its_upload_for_the_retry(batch, serve, model, tmp_path):
    def allowing(tokens):
        handlers = model.handlers(defaults={"model": "simulated", "max_tokens": tokens})
        return {"handlers": handlers, "storage": str(tmp_path / "kept"), "files": str(tmp_path)}

    client = await serve(model.provider, **allowing(50))
    model.provider.chat.answer = lambda _: {"about": "a scan", "stars": 10**250}
    file = await client.upload(b"a scan", "a.png")
    Path("rows.jsonl").write_text(json.dumps({"review": "r0", "file": file.model_dump()}))
    how = "--file", "rows.jsonl", "--task-per-row"
    await batch.run(*how, status=1)
    assert batch.lines()[0]["error"]["code"] == "truncated"

    await serve(model.provider, worker=False, **allowing(500))
    await batch.run(*how, "--retry-failed")

    assert (batch.statuses(), await client.delete_uploads("0s")) == (["SUCCEEDED"], 1)


async def test_max_usage_holds_while_rows_own_tasks_ask_again(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(8)
    model.provider.chat.answer = lambda _: "{"

    result = await batch.run("--task-per-row", "--max-usage", "7 tasks", status=1)

    assert sorted(model.bills.values()) == [3, 3]
    assert "5 of the 8 rows fit" in result.output
    assert "unless answers have to be asked for again" in result.output


async def test_a_lost_reply_is_sent_again_under_its_idempotency_key(batch, serve, make_provider):
    provider = make_provider(direct=True, idempotent=True)
    await serve(provider)
    batch.write("name", *map(str, range(30)))
    provider.on_submit.always(Fault.dropped(), share=0.2)

    await batch.run()

    assert len(provider.log.submits) > 30
    assert provider.log.jobs_per_name() == dict.fromkeys(map(str, range(30)), 1)
    assert [line["result"]["name"] for line in batch.lines()] == list(map(str, range(30)))


async def test_a_resend_goes_although_reports_have_passed_the_maximum(batch, serve, make_provider):
    provider = make_provider(direct=True, idempotent=True, usage={"pages": lambda _: 5})
    await serve(provider, handlers={"ocr": provider.handler(usage={"pages": 1})})
    batch.write("name", "a", "b")
    provider.on_submit.inject(Fault.dropped())

    await asyncio.wait_for(batch.run("--max-usage", "2 pages"), 60)

    assert provider.log.jobs_per_name() == {"a": 1, "b": 1}


async def test_a_resend_goes_first_and_never_once_its_key_has_lapsed(batch, serve, make_provider):
    provider = make_provider(direct=True, idempotent=True)
    await serve(provider, providers=limited(rate="30/s"))
    batch.write("name", *map(str, range(300)))
    provider.on_submit.inject(Fault.dropped())
    await batch.run("--yes")
    sent = [each.name for each in provider.log.submits]
    assert sent.index(sent[0], 1) < 250

    await serve(provider, worker=False, handlers={"ocr": provider.handler(idempotent_for="2s")})
    batch.write("name", "late")
    provider.on_submit.inject(Fault.dropped())
    await batch.run(out="late.jsonl", status=1)
    assert batch.statuses("late.jsonl") == ["SUBMIT_UNKNOWN"]
    assert len(provider.log.submits) == 302


async def test_a_paid_call_without_a_result_goes_again_only_with_consent(batch, serve, model):
    await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(1)
    good, model.provider.chat.answer = model.provider.chat.answer, lambda _: ""
    await batch.run(status=1)
    assert batch.lines()[0]["error"]["code"] == "no_result"
    model.provider.chat.answer = good

    await batch.run("--retry-failed", status=1)
    assert model.billed_once(1)
    await batch.run("--retry-failed", "--may-pay-twice")
    assert batch.has_own_answers()


async def test_rows_whose_bundle_timed_out_in_line_can_be_retried(batch, serve, model):
    client = await serve(model.provider, handlers=model.handlers())
    batch.write_reviews(2)
    await client.pause("acme")
    await batch.run("--timeout", "1s", status=1)
    assert batch.statuses() == ["TRACKING_TIMED_OUT"] * 2
    await client.resume("acme")

    await batch.run("--retry-failed")

    assert batch.has_own_answers()


async def test_a_full_line_is_asked_again_only_after_a_while(batch, serve, model):
    client = await serve(
        model.provider, handlers=model.handlers(), providers=limited(max_waiting=1)
    )
    await client.pause("acme")
    await waits_for(client, await client.submit("ocr", {"review": "other"}), "provider_paused")
    batch.write_reviews(1)
    running = asyncio.create_task(batch.run())

    async def refused():
        tasks = [task async for task in client.list(status=Status.FAILED)]
        return len(tasks) >= 3 and sorted(task.created_at for task in tasks)

    first, _, third, *_ = await until(refused)
    await client.resume("acme")
    await running
    assert (third - first).total_seconds() >= 3
    assert batch.has_own_answers()


async def test_workers_with_a_policy_take_no_bundle(batch, serve, model):
    await serve(model.provider, handlers=model.handlers(), policy="builtins:print")
    await serve(model.provider, handlers=model.handlers(), worker=False)
    batch.write_reviews(1)

    result = await batch.run(status=1)

    assert ("--task-per-row" in result.output, model.log.submits) == (True, [])
    assert "FAILED" not in batch.statuses()  # The row is not at fault.


async def test_a_row_that_is_skipped_since_its_bundle_was_made_is_not_sent(batch, serve, model):
    client = await serve(model.provider, handlers=model.handlers())
    await client.pause("acme")
    book = openpyxl.Workbook()
    for row in ("review", "r0", "r1"):
        book.active.append([row])
    book.save("rows.xlsx")
    process = batch.spawn("--file", "rows.xlsx")

    async def both_wait():
        return await client.count() == 2

    await until(both_wait)
    await batch.stop(process, signal.SIGKILL)
    book.active.row_dimensions[3].hidden = True
    book.save("rows.xlsx")
    await batch.run("--file", "rows.xlsx", "--limit", "0")
    await client.resume("acme")

    await batch.run("--file", "rows.xlsx")

    assert batch.statuses() == ["SUCCEEDED", "SKIPPED"]
    assert model.billed_once(1)


async def test_the_rows_of_an_erased_bundle_are_not_paid_again(batch, serve, make_provider):
    provider = make_provider(direct=True, job_seconds=None)
    client = await serve(provider)
    batch.write("name", "a")
    process = batch.spawn()
    await until(lambda: provider.log.jobs)
    bundle = await until(lambda: anext(client.list(status=Status.SUBMITTING), None))
    await batch.stop(process, signal.SIGKILL)
    provider.finish()
    await client.task(bundle.id).wait()
    await client.erase(bundle.id)

    await batch.run(status=1)

    assert (batch.statuses(), len(provider.log.jobs)) == (["SUBMIT_UNKNOWN"], 1)


async def test_a_worker_that_was_taken_for_dead_still_delivers_its_answers(
    batch, serve, spawn_worker, make_provider
):
    provider = make_provider(direct=True, job_seconds=None)
    client = await serve(provider, worker=False)
    frozen = await spawn_worker({"handlers": {"ocr": provider.handler()}})
    batch.write("name", *map(str, range(10)))
    running = asyncio.create_task(batch.run())
    await until(lambda: len(provider.log.jobs) == 10)
    frozen.freeze()
    provider.finish()

    async def timed_out():
        bundle = client.deployment.task((await anext(client.list())).id)
        events = (await bundle.fetch_history()).events
        return any(each.HasField("activity_task_timed_out_event_attributes") for each in events)

    await until(timed_out)
    frozen.thaw()

    await running
    assert batch.statuses() == ["SUCCEEDED"] * 10


async def test_answers_too_large_for_a_message_arrive_whole(batch, serve, make_provider):
    provider = make_provider(direct=True)
    await serve(provider)
    batch.write(
        "name,result_bytes", *(f"{n},{3_000_000 if n == 9 else 200_000}" for n in range(40))
    )

    await batch.run()

    results = {job.name: provider.result_of(job) for job in provider.log.jobs}
    assert [line["result"] for line in batch.lines()] == [results[str(n)] for n in range(40)]


@pytest.mark.slow
async def test_a_handler_in_python_is_bundled(batch, config_file, monkeypatch):
    Path("shouting.py").write_text(
        "from pydantic import BaseModel\n"
        "from sluicegate import Handler, Succeeded\n"
        "class Word(BaseModel):\n"
        "    name: str\n"
        "class Shout(Handler[Word]):\n"
        "    key = 'ocr'\n"
        "    async def submit(self, params, ctx):\n"
        "        return Succeeded([params.name.upper(), ctx.idempotency_key])\n"
    )
    monkeypatch.syspath_prepend(".")
    config_file({"imports": ["shouting:Shout"]})
    batch.write("name", *(f"a{n}" for n in range(50)))

    await batch.run()

    words, keys = zip(*(line["result"] for line in batch.lines()), strict=True)
    assert words == tuple(f"A{n}" for n in range(50))
    assert len(set(keys)) == 50 > len({line["task_id"] for line in batch.lines()})


@pytest.mark.slow
async def test_a_kill_keeps_the_answers_that_had_arrived(batch, make_provider, config_file):
    provider = make_provider(direct=True)
    config_file(acme(provider))
    slow = {"15", "25", "35"}
    batch.write("name,seconds", *(f"{n},{3600 if str(n) in slow else ''}" for n in range(40)))
    process = batch.spawn()
    # The promise is 2 s. A busy machine gets more.
    await until(lambda: len(provider.log.jobs) == 40)
    await until(lambda: time.monotonic() > provider.log.jobs[-1].start + 6)
    await batch.stop(process, signal.SIGKILL)

    result = await batch.run(status=1)
    assert "Cut off, and perhaps billed: 3 calls" in result.stderr
    unknown = [line for line in batch.lines() if line["status"] != "SUCCEEDED"]
    assert {line["input"]["name"] for line in unknown} == slow
    assert len(provider.log.jobs) == 40

    running = asyncio.create_task(batch.run("--may-pay-twice"))
    await until(lambda: len(provider.log.jobs) == 43)
    provider.finish()
    await running
    assert {name for name, n in provider.log.jobs_per_name().items() if n > 1} == slow


@pytest.mark.slow
async def test_ctrl_c_waits_for_the_open_calls_and_loses_none(batch, make_provider, config_file):
    provider = make_provider(direct=True, job_seconds=0.5)
    config_file(acme(provider, rate="30/s"))
    batch.write("name", *map(str, range(5000)))
    process = batch.spawn()
    await until(lambda: len(provider.log.jobs) > 30)

    assert await batch.stop(process, signal.SIGINT) == 130

    paid = {line["input"]["name"] for line in batch.lines() if line["status"] == "SUCCEEDED"}
    assert paid == set(provider.log.names)
    await batch.run("--limit", "10")
    assert batch.statuses().count("SUCCEEDED") == len(provider.log.jobs) == len(paid) + 10
    assert set(batch.statuses()) == {"SUCCEEDED", "NOT_STARTED"}


@pytest.mark.slow
async def test_more_calls_are_open_than_a_shell_allows_files(batch, make_provider, config_file):
    provider = make_provider(direct=True, job_seconds=None)
    config_file(acme(provider, concurrency=300))
    batch.write("name", *map(str, range(300)))
    few = 256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]

    batch.spawn("--yes", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, few))

    await until(lambda: len(provider.log.running) == 300)


async def test_a_refused_key_costs_few_requests_and_no_row(batch, serve, make_provider):
    provider = make_provider(direct=True, api_keys=["other"])
    await serve(provider)
    batch.write("name", *map(str, range(600)))
    running = asyncio.create_task(batch.run("--yes"))
    await until(lambda: provider.log.submits)
    await until(lambda: time.monotonic() > provider.log.submits[-1].at + 2)
    assert len(provider.log.submits) < 200

    provider.api_keys = None
    await running
    assert len(provider.log.jobs) == batch.statuses().count("SUCCEEDED") == 600
