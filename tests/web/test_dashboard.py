"""The dashboard's pages and forms, over HTTP."""

import asyncio
import csv
import html
import io
import re
import time
from collections import Counter
from decimal import Decimal
from unittest.mock import AsyncMock

from temporalio.client import WorkflowHandle

from sluicegate import Outcome, Status
from sluicegate.admission.journal import HEALTH, payer
from sluicegate.cli.demo_web import write_past
from sluicegate.client.actions.tasks import Cancel
from sluicegate.client.connection import NoWorker
from sluicegate.testing import Fault, until
from sluicegate.web.dashboard.page import STATUS_EVERY
from sluicegate.web.dashboard.readings import Readings
from sluicegate.web.hiding import HIDDEN
from tests.tasks import acme, all_succeed, reaches, settles, status_of, submit, waits_for
from tests.web.pages import confirming, shows, words
from tests.web.support import READ_TOKEN, TOKEN, by_role, open_to_tenants

SECRET = "s3cr3t"
AS_A_BROWSER = {"Accept": "text/html"}


async def test_signing_in_leads_only_to_the_sites_own_pages(web, deploy):
    site = await web(await deploy(worker=False), prefix="/ops")
    form = await site.stranger.get("/tasks/a%2Fb?x=1")
    assert 'name="after" value="/ops/tasks/a%2Fb?x=1"' in form.text
    assert "default-src 'none'" in form.headers["content-security-policy"]
    wrong = await site.stranger.post("/sign-in", data={"token": "wrong"})
    assert (wrong.status_code, dict(wrong.cookies)) == (401, {})

    for after in ("//other.example", "/\\other.example", "/\t/other.example", "https://a.example"):
        reply = await site.http().post("/sign-in", data={"token": TOKEN, "after": after})
        assert reply.headers["location"] == "/ops/"
    browser = site.http()
    assert (await browser.get(f"/sign-in?token={READ_TOKEN}")).headers["location"] == "/ops/"
    assert "read only" in words(await browser.get("/changes"))
    await browser.post("/sign-out")
    assert (await browser.get("/changes")).status_code == 401


async def test_ten_tabs_ask_admission_no_more_than_one(web, deploy, provider, monkeypatch):
    client = await deploy(acme(provider, concurrency=0))
    await waits_for(client, await submit(client, "t", tenant="t1"), "provider_concurrency")
    site = await web(await deploy(acme(provider), worker=False))
    asked, query = Counter(), WorkflowHandle.query

    async def counting(handle, name, **options):
        if handle._client is site.client.deployment.temporal:
            asked[name] += 1
        return await query(handle, name, **options)

    monkeypatch.setattr(WorkflowHandle, "query", counting)

    async def tab(http):
        for _ in range(2):
            for path in ("/", "/providers/acme", "/tenants", "/tenants/t1"):
                await shows(http, path, "Waiting")
            await shows(http, "/tasks/t", "Place in line 1")

    began = time.monotonic()
    await asyncio.gather(*(tab(http) for http in [site.operator, site.reader] * 5))

    # One tab alone asks this often. The ten have loaded a hundred pages.
    for_one_tab = 1 + (time.monotonic() - began) // STATUS_EVERY
    assert 1 <= asked["status"] <= for_one_tab
    assert 1 <= asked["standing"] <= for_one_tab
    assert 1 <= asked["tenants"] <= for_one_tab


async def test_five_thousand_tenants_are_paged_and_searched(web, deploy, provider):
    budgets = ["9/hour", "99/day", "999/month"]  # Together, more than one payload holds.
    client = await deploy(acme(provider, tenants={"*": {"budget": budgets}}))
    await client.set_tenants({f"customer-{n:04}": {"quota": 2} for n in range(5000)})
    http = (await web(client)).reader

    first = await shows(http, "/tenants?sort=name", "of 5,001")
    assert first.text.count("<tr data-key") == 50
    last = await shows(http, "/tenants?sort=name&p=999", "customer-4999", "jobs per month 0 of 999")
    assert last.text.count("<tr data-key") == 1
    found = await shows(http, "/tenants?q=MER-123", "customer-1239")
    assert found.text.count("<tr data-key") == 10
    await shows(http, "/tenants/idle", "with no limit", "per hour 0 of 9 The default for all")


async def test_without_a_worker_pages_say_so_and_a_pause_still_works(
    web, deploy, spawn_worker, provider
):
    worker = await spawn_worker(acme(provider, rate="7/s"))
    http = (await web(await deploy(acme(provider), worker=False))).operator
    await shows(http, "/", "Nothing needs attention", "0 of 7")

    await worker.stop()

    old = await shows(http, "/", "No worker is running", "What is shown was read", "0 of 7")
    assert old.status_code == 503
    assert "Nothing needs attention" not in old.text
    assert (await http.post("/providers/acme/pause", data={"reason": "down"})).status_code == 303
    assert "Nothing needs attention" not in words(await http.get("/"))
    await shows(http, "/changes", "Pause provider acme", "down", "No worker is running")
    for path in ("/tasks", "/usage"):
        await shows(http, path, "⚠ (1)", "No worker is running")


async def test_a_slow_answer_is_shown_as_loading_and_then_as_late(
    web, deploy, provider, monkeypatch
):
    client = await deploy(acme(provider, rate="7/s"))
    (site := await web(client)).app.state.readings = Readings(late_after=0.1)
    http, answers, status = site.operator, asyncio.Semaphore(0), client.status

    async def when_allowed():
        await answers.acquire()
        return await status()

    monkeypatch.setattr(client, "status", when_allowed)
    loading = words(await http.get("/", headers=AS_A_BROWSER))
    assert "Asking the workers" in loading
    answers.release()
    late = await shows(http, "/", "Waiting for an answer", "0 of 7")
    assert "Nothing needs attention" not in loading + late.text


async def test_leaving_the_page_stops_a_change_to_many(web, deploy, provider, monkeypatch):
    client = await deploy(acme(provider))
    http, stopped = (await web(client)).operator, asyncio.Event()

    await submit(client, "a", delay="1h")

    async def endless(*_):
        try:
            yield Outcome("a", True, "")
            await asyncio.Event().wait()
        finally:
            stopped.set()

    monkeypatch.setattr(Cancel, "change_all", endless)
    form = await confirming(http, "/many/cancel", "Cancel 1 task")
    async with http.stream("POST", "/many/cancel", data=form) as reply:
        async for line in reply.aiter_lines():
            if "Canceled 1 so far" in line:
                assert not stopped.is_set()
                break
    await until(stopped.is_set)


async def test_a_reader_sees_no_payload_and_no_button(web, deploy, make_provider):
    provider = make_provider()
    client = await deploy(acme(provider))
    site = await web(client)
    secrets = {"params": {"x": SECRET}, "metadata": {"x": SECRET}, "tenant": "t1"}
    await (await submit(client, "done", **secrets)).wait()
    provider.on_submit.inject(Fault.answer({"message": SECRET}, 500))
    await (await submit(client, "unknown", **secrets)).wait()
    provider.on_submit.always(Fault.answer({"message": SECRET}, 401))
    await waits_for(client, await submit(client, "stopped", **secrets), "stopped")

    for path in (
        "/",
        "/providers/acme",
        "/tasks",
        "/tasks?status=SUBMIT_UNKNOWN",
        "/tasks/done",
        "/tasks/unknown",
        "/tasks/stopped",
    ):
        own = await shows(site.operator, path, SECRET)
        theirs = await shows(site.reader, path, HIDDEN)
        assert SECRET not in theirs.text
        button = r'(href|formaction)="/(limits|many|\w+/\w+)/'
        assert re.search(button, own.text)
        assert not re.search(button, theirs.text)
    assert (await site.reader.get("/tasks/done?download=json")).status_code == 404
    for path in ("/tasks/unknown/retry", "/many/retry", "/limits/rate?provider=acme"):
        assert (await site.reader.get(path)).status_code == 403


async def test_a_tenant_sees_and_changes_only_its_own(web, deploy, provider):
    client = await deploy(acme(provider, open_to_tenants("x"), {"*": {"budget": "10/month"}}))
    site = await web(client, authenticate=by_role)
    ann, bob = site.http("tenant:ann"), site.http("tenant:bob")
    await (await client.for_tenant("ann").submit("ocr", {"x": SECRET}, id="same")).wait()
    await client.for_tenant("ann").submit("ocr", id="hers", delay="1h")
    await client.for_tenant("bob").submit("ocr", id="same", delay="1h")
    assert (await bob.get("/")).headers["location"] == "/tasks"

    # Her pages are read first, so that an answer shared with him would show.
    await shows(ann, "/tasks", "All 2", "hers")
    await shows(ann, "/tasks/same", SECRET)
    await shows(ann, "/usage", "per month 1 of 10", "1 job ")
    assert "hers" not in words(await shows(bob, "/tasks", "All 1"))
    assert SECRET not in (await shows(bob, "/tasks/same", "Why it waits")).text
    await shows(bob, "/usage", "per month 0 of 10", "No job was submitted")
    assert (await bob.get("/usage.csv")).text.splitlines()[1:] == []
    for path in ("/tasks?tenant=ann", "/usage?tenant=ann", "/usage.csv?tenant=ann"):
        await shows(bob, path, "is for tenant 'bob' alone")
    for id in ("hers", "ann%2Fhers"):
        assert (await bob.get(f"/tasks/{id}")).status_code == 404
        assert (await bob.post(f"/tasks/{id}/cancel")).status_code == 404
    for action in ("change", "resolve"):
        assert (await bob.post(f"/tasks/same/{action}", data={"priority": 9})).status_code == 403

    form = await confirming(bob, "/tasks/same/cancel", "Cancel task same")
    assert (await bob.post("/tasks/same/cancel", data=form)).status_code == 303
    await reaches(client.task("bob/same"), Status.CANCELED)
    assert (await client.get("ann/hers")).status is Status.PENDING_SUBMIT


async def test_a_change_to_many_takes_only_what_was_counted(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    await client.pause("acme")
    for name, tenant in (("a", "t1"), ("b", "t1"), ("other", "t2")):
        await submit(client, name, tenant=tenant)
    assert "Look at what would be changed first" in words(await http.post("/many/cancel?tenant=t1"))

    form = await confirming(http, "/many/change?tenant=t1", "Change 2 tasks")
    assert "Changed 2 tasks." in words(
        await http.post("/many/change?tenant=t1", data=form | {"priority": "5"})
    )
    await shows(http, "/tasks/a", "Priority 5")

    form = await confirming(http, "/many/cancel?tenant=t1", "Cancel 2 tasks")
    late = await submit(client, "late", tenant="t1")
    await shows(http, "/many/cancel?tenant=t1", "Cancel 3 tasks")
    assert "Canceled 2 tasks." in words(await http.post("/many/cancel?tenant=t1", data=form))

    form = await confirming(http, "/many/retry?status=CANCELED", "Retry 2 tasks")
    assert "Retried 2 tasks." in words(await http.post("/many/retry", data=form))
    await client.resume("acme")
    await all_succeed([late, *map(client.task, ["a", "b", "other"])])


async def test_a_change_to_ticked_tasks_is_logged(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    for name in "abc":
        await submit(client, name, delay="1h")

    form = await confirming(http, path := "/many/cancel?id=a&id=b", "Cancel 2 tasks")
    assert "Canceled 2 tasks." in words(await http.post(path, data=form))

    await shows(http, "/changes", "Cancel", "2 “Waiting”")
    assert (await client.get("c")).status is Status.PENDING_SUBMIT


async def test_no_unknown_submit_is_resolved_unseen(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    provider.on_submit.inject(Fault.dropped(takes_effect=False), times=2)
    await (await submit(client, "seen")).wait()
    form = await confirming(http, "/many/resolve", "Resolve 1 task")
    await (await submit(client, "unseen")).wait()
    path = "/many/retry?status=SUBMIT_UNKNOWN"
    both = await confirming(http, path, "Retry 2 tasks")

    assert "tasks may have jobs" in words(await http.post(path, data=both))
    assert "not one that a preview of retry gave" in words(await http.post(path, data=form))
    one = await confirming(http, "/tasks/seen/retry", "Retry task seen")
    assert "may have a job" in words(await http.post("/tasks/seen/retry", data=one))
    assert (await http.post("/many/resolve", data=form)).status_code == 400
    assert len(provider.log.submits) == 2

    reply = await http.post("/many/resolve", data=form | {"no_job": "true"})
    assert "Resolved 1 task." in words(reply)
    assert (await client.get("unseen")).status is Status.SUBMIT_UNKNOWN
    await shows(http, "/tasks/seen", "No job was created", "Correct its job…")

    # The overview's link takes unknown outcomes too, but this set has none.
    path = "/many/retry?status=FAILED,SUBMIT_UNKNOWN&id_prefix=seen&since=2020-01-31 09:00"
    await shows(http, path, "Created since 2020-01-31 09:00:00 UTC")
    reply = await http.post(path, data=await confirming(http, path, "Retry 1 task"))
    assert "Retried 1 task." in words(reply)


async def test_each_limit_is_changed_and_reset(web, deploy, provider):
    client = await deploy(acme(provider, rate=["5/s", "99/h"], tenants={"t1": {"quota": 3}}))
    http = (await web(client)).operator
    await (await submit(client, "t")).wait()

    async def save(path, *rows, **more):
        form = await http.get(path)
        was = re.findall(r'name="was" value="([^"]*)"', form.text)
        fields = dict(
            zip(("amount", "unit", "period"), map(list, zip(*rows, strict=True)), strict=False)
        )
        return await http.post(path, data={"was": was, **fields, **more})

    rate, hourly = "/limits/rate?provider=acme", ("99", "tasks", "h")
    for wrong in ("-1", "1,5", "0", "2.5", "five"):
        refused = await save(rate, (wrong, "tasks", "s"))
        assert (refused.status_code, f'value="{wrong}"' in refused.text) == (400, True)
        assert "Write a whole number above 0" in words(refused)
    assert "same unit and period" in words(await save(rate, hourly, hourly))
    for path, rows, *shown in [
        (rate, [("5", "tasks", "s"), hourly], "Nothing has changed"),
        (rate, [("2", "tasks", "s"), hourly], "in place of 5/s", "of 99 From the configuration"),
        (rate, [("2", "tasks", "s"), ("", "tasks", "h")], "→ 2/s."),
        ("/limits/budget?provider=acme", [("1,000", "tasks", "day")], "per day 1 of 1,000"),
        ("/limits/budget?provider=acme&account=main", [("6", "tasks", "week")], "week 0 of 6"),
        ("/limits/concurrency?provider=acme", [("4", "tasks")], "Jobs at once 0 of 4"),
        ("/limits/quota?tenant=t1", [("9",)], "Tasks at once 0 of 9", "a trial"),
        ("/limits/budget?tenant=t1", [("8", "tasks", "month")], "month 0 of 8"),
        ("/limits/budget?tenant=t1", [("", "tasks", "month")], "Budget None"),
    ]:
        reply = await save(path, *rows, reason="a trial")
        await shows(http, reply.headers["location"], *shown)
    assert {change.reason for change in await client.changes()} == {"a trial"}

    await shows(http, "/limits/quota?tenant=t1", "Reset to 3")
    await save(rate, reset="true")
    await settles(client, rate_overridden=False)
    assert [window.rate for window in (await status_of(client)).rate] == ["5/s", "99/h"]
    await shows(http, (await save(rate, reset="true")).headers["location"], "Nothing has changed")
    assert (await http.post("/limits/quota?provider=acme", data={"amount": "1"})).status_code == 400


async def test_health_and_usage_come_from_the_journal(web, deploy, provider):
    priced = {"usage": {"pages": "params.pages"}, "prices": {"usd": {"pages": 0.125}}}
    config = acme(provider, priced, tenants={"*": {"budget": "100 pages/day"}})
    client = await deploy(config, worker=False)
    earlier = int(time.time()) // 900 * 900 - 3 * 86400
    past = {
        payer("Zoë, Inc", "", "ocr"): {"tasks": 9, "pages": 8000, "usd": 1000},
        f"{HEALTH}\tocr": {"succeeded": 6, "job_lost": 3, "started": 9, "waited": 5400},
    }
    dated = {who: {earlier: {u: Decimal(n) for u, n in sums.items()}} for who, sums in past.items()}
    await write_past(client.deployment, "acme", [dated])
    await deploy(config)
    http = (await web(client)).reader
    await all_succeed([await submit(client, "a", tenant="=1+1", params={"pages": 95})])
    await (await submit(client, "b", tenant="=1+1", params={"pages": 50})).wait()

    await shows(http, "/?range=1h", "Succeeded 50% 1 job", "11.88 USD", "over budget ocr 1")
    await shows(
        http, "/?range=7d", "63.6% 7 jobs", "start 9m", "1,011.88 USD", "lost the job ocr 3"
    )
    table = "Zoë, Inc 1,000.000 8,000 9 =1+1 11.875 95 1 Total 1,011.875 8,095 10"
    await shows(http, "/usage?period=31d", table)
    text = (await http.get("/usage.csv?period=31d")).content.decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(text))) == [
        ["tenant", "usd", "pages", "tasks"],
        ["Zoë, Inc", "1000", "8000", "9"],
        ["'=1+1", "11.875", "95", "1"],
    ]
    await shows(http, "/usage?period=today&by=provider", "acme 11.875 95 1 Total")
    await shows(http, "/usage?tenant=Zoe, Inc", "Did you mean “Zoë, Inc”?")
    await shows(http, "/tasks?tenant=Zoe, Inc", "Did you mean “Zoë, Inc”?")
    # It is idle, and its budget is that of "*".
    await shows(http, "/tenants?sort=budget", "This month =1+1 0", "95 of 100")
    await shows(http, "/tenants/%3D1%2B1", "Today 11.88 USD", "Refused: over budget ocr 1")


async def test_a_batch_of_bundles_has_its_rows_and_price(
    web, deploy, provider, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    provider.direct = True
    client = await deploy(acme(provider, {"prices": {"usd": {"tasks": 0.5}}}))
    http = (await web(client)).operator
    rows = [{"id": f"r{n}", "fail": n == 3} for n in range(20)]
    await client.map("ocr", rows, limit=12)
    await client.map("ocr", [{"id": "other"}], name="second")

    async def earlier():
        return re.findall(r'href="(/batches/\w+)"', (await http.get("/batches")).text)[1:]

    [first] = await until(earlier)
    counts = "Succeeded 11 rows Failed 1 Under way 0 Not sent yet 8"
    page = await shows(http, first, counts, "6.00 USD", " r3 ")
    assert "-bundle-" in page.text
    mended = [{"id": f"r{n}", "fail": False, "edited": n == 5} for n in range(20)]
    await client.map("ocr", [mended[n] if n in (3, 5) else rows[n] for n in range(20)])
    await shows(http, first, "Succeeded 20 rows Failed 0 Under way 0 Not sent yet 0")

    async for _ in client.erase_many(id_prefix=f"batch-{first.rpartition('/')[2]}-"):
        pass
    await shows(http, first, "No task belongs")


async def test_a_delayed_task_starts_now_and_a_mistaken_answer_is_corrected(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    late = await submit(client, "late", delay="1h", params={"text": "Zoë\n" + "x" * 30_000})
    await shows(http, "/tasks/late", "Start now…")
    form = await confirming(http, "/tasks/late/change?now=true", "Start now")
    assert (await http.post("/tasks/late/change?now=true", data=form | {"now": "1"})).is_redirect
    await all_succeed([late])
    page = await shows(http, "/tasks/late", "The first 20,000 characters", "Sent, as job j1")
    assert "data-every" not in page.text
    assert (await http.get("/tasks/late?download=text")).text == "Zoë\n" + "x" * 30_000

    provider.on_submit.inject(Fault.dropped())
    await (await submit(client, "lost")).wait()
    await (await client.resolve("lost", job_id=None)).wait()
    form = await confirming(http, "/tasks/lost/resolve", "Resolve the task")
    await http.post("/tasks/lost/resolve", data=form | {"job_id": provider.log.jobs[1].id})
    await all_succeed([client.task("lost")])
    await shows(http, "/tasks/lost", "Resolved by", "no job", "job j2")


def link(page, label):
    """Where the link with this text or label leads."""
    links = re.findall(r'<a [^>]*?href="([^"]*)"([^>]*>.*?)</a>', page.text, re.DOTALL)
    return html.unescape(next(href for href, rest in links if label in html.unescape(rest)))


async def test_one_cause_of_failure_is_listed_and_retried_alone(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    await (await submit(client, "broken", params={"fail": True})).wait()
    provider.on_submit.inject(Fault.error(400))
    await (await submit(client, "turned-down")).wait()

    page = await shows(http, "/tasks?status=FAILED&ended_since=1h", "broken", "turned-down")
    alone = await shows(http, link(page, "The provider rejected the request"), "turned-down")
    assert 'data-key="broken"' not in alone.text
    retry = link(page, "Retry: The provider rejected the request")
    await http.post(retry, data=await confirming(http, retry, "Retry 1 task"))

    await reaches(client.task("turned-down"), Status.SUCCEEDED)
    assert provider.log.jobs_per_name() == {"broken": 1, "turned-down": 1}


async def test_a_pools_line_its_limit_and_its_units_are_shown(web, deploy, provider):
    accounts = {"accounts": {"a": {}, "b": {}}, "pool": ["a", "b"]}
    client = await deploy(acme(provider, {"usage": {"pages": 2}}, concurrency=0, **accounts))
    http = (await web(client)).operator
    for name in "xyz":
        await waits_for(client, await submit(client, name), "provider_concurrency")

    await shows(http, "/providers/acme", "3 for the pool")
    assert 'href="/providers/acme#limits"' in (await shows(http, "/", "Waiting 3")).text
    form = (await http.get("/limits/budget?provider=acme")).text
    units = form.partition('name="unit"')[2].partition("</select>")[0]
    assert set(re.findall(r'value="(\w+)"', units)) == {"tasks", "pages"}


async def test_a_paused_task_is_resumed_and_the_log_tells_each_pause_apart(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    await client.resume("acme")
    await client.pause("acme")
    await (task := await submit(client, "x")).pause()
    await client.resume("acme")

    resume = link(await shows(http, "/tasks/x", "Paused until somebody resumes it"), "Resume…")
    await http.post(resume, data=await confirming(http, resume, "Resume"))

    await all_succeed([task])
    await client.pause("acme", duration="1s")
    await shows(http, "/changes", " UTC", "It was not paused", "Its time was up")


async def test_tasks_are_paged_both_ways_and_the_line_is_in_its_order(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).reader
    provider.on_submit.always(Fault.answer({"message": "no such key"}, 401))
    for number in range(52):
        await submit(
            client, f"n{number}", tenant="b" if number == 51 else "a", priority=int(number == 9)
        )

    await shows(http, "/", "acme Stopped")
    line = await shows(http, "/tasks?status=PENDING_SUBMIT", "Waiting 52", "of 52")
    assert re.findall(r'<tr data-key="(\w+)"', line.text)[:4] == ["n9", "n0", "n51", "n1"]
    page = await shows(http, "/tasks", "Next")
    for link, rows in (("next", 2), ("previous", 50)):
        query = html.unescape(re.search(rf'id="{link}" class="button" href="(.*?)"', page.text)[1])
        page = await shows(http, f"/tasks{query}")
        assert page.text.count("<tr data-key") == rows


async def test_a_wrong_address_gets_a_page_that_names_the_cause(web, deploy, provider):
    http = (await web(await deploy(acme(provider)), prefix="/gate")).operator
    for path, code, cause in [
        ("/tasks?status=DONE", 400, "Unknown status 'DONE'"),
        ("/tasks?provider=acne", 400, "the nearest known provider is 'acme'"),
        ("/tasks?since=lately", 400, "'lately' is not a duration"),
        ("/tasks?tenant=a%00", 400, "printable"),
        ("/tasks?cursor=x", 400, "The cursor is not"),
        ("/tasks/none", 404, "No task has the id 'none'"),
        ("/providers/acne", 404, "the nearest known provider is 'acme'"),
        ("/usage?first=2020-01-01", 400, "1 to 1,000 days"),
        ("/usage?last=soon", 400, "Write a day as"),
        ("/tasks?tenat=a", 400, "address is 'tenant'"),
        ("/batches/0123456789ab", 404, "No task belongs"),
        ("/many/cancel?status=FAILED", 400, "“Failed” task cannot be canceled"),
    ]:
        assert (await shows(http, path, cause)).status_code == code
    lost = await http.get("/taks", headers=AS_A_BROWSER)
    assert (lost.status_code, "No page has this address" in words(lost)) == (404, True)
    assert (await http.get("/taks")).json()["error"]["code"] == "not_found"
    await shows(http, "/tasks?since=2027-01-31+14:00", "No task matches")
    await shows(http, "/tasks", "There is no task yet")


async def test_a_form_that_was_left_open_does_not_undo_a_colleagues_resolve(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    provider.on_submit.inject(Fault.dropped())
    await (await submit(client, "a")).wait()
    form = await confirming(http, "/tasks/a/resolve", "No job")
    await all_succeed([await client.resolve("a", job_id=provider.log.jobs[0].id)])

    reply = await http.post("/tasks/a/resolve", data=form | {"no_job": "true"})

    assert (reply.status_code, "has moved on" in words(reply)) == (400, True)
    assert (await client.get("a")).result["name"] == "a"


async def test_a_tenant_is_not_told_what_is_wrong_with_the_server(
    web, deploy, provider, monkeypatch
):
    client = await deploy(acme(provider), worker=False)
    site = await web(client, authenticate=by_role)
    await client.for_tenant("ann").submit("ocr", id="a")
    monkeypatch.setattr("sluicegate.client.connection.full_disk", lambda: f"/{SECRET} is full")
    for target in ("explaining.ask", "steering.cancel"):
        monkeypatch.setattr(f"sluicegate.client.{target}", AsyncMock(side_effect=NoWorker))

    for caller, id, is_told in (("operator:bob", "ann%2Fa", True), ("tenant:ann", "a", False)):
        http = site.http(caller)
        assert (SECRET in (await http.get(f"/v1/tasks/{id}/why")).text) == is_told
        form = await confirming(http, f"/tasks/{id}/cancel", "Cancel task")
        assert (SECRET in (await http.post(f"/tasks/{id}/cancel", data=form)).text) == is_told


async def test_a_tenants_change_leaves_others_their_answers(web, deploy, provider, monkeypatch):
    client = await deploy(acme(provider))
    site = await web(client, authenticate=by_role)
    reader, ann = site.http("reader:bob"), site.http("tenant:ann")
    await client.for_tenant("ann").submit("ocr", id="a", delay="1h")

    async def endless(**query):
        await asyncio.Event().wait()

    monkeypatch.setattr(client, "usage", usage := AsyncMock(side_effect=endless))

    await reader.get("/usage", headers=AS_A_BROWSER)
    form = await confirming(ann, "/tasks/a/cancel", "Cancel task a")
    assert (await ann.post("/tasks/a/cancel", data=form)).status_code == 303
    await reader.get("/usage", headers=AS_A_BROWSER)

    assert usage.await_count == 2  # the table and the chart
