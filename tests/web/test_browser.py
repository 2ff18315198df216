"""The dashboard in Chromium, against real workers."""

import re
from contextlib import AsyncExitStack

import pytest
from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from playwright.async_api import expect

from sluicegate import Status
from sluicegate.model.segments import segment
from sluicegate.testing import Fault, until
from sluicegate.web.server import listen, serving
from tests.tasks import acme, reaches, settles, status_of, submit, submit_each, waits_for
from tests.web.browser import chromium, follow, send, signed_in
from tests.web.support import served

PHONE = {"width": 360, "height": 740}


@pytest.fixture
async def browser():
    async with chromium() as browser:
        yield browser


async def test_an_operator_gets_through_an_incident(
    browser, web, deploy, spawn_worker, make_provider
):
    provider = make_provider(job_seconds=None)
    config = acme(provider, accounts={"main": {"concurrency": 1}, "spare": {}})
    await spawn_worker(config)
    client = await deploy(config | {"temporal_ui_url": "http://127.0.0.1:8233"}, worker=False)
    site = await web(client, prefix="/ops")

    async with signed_in(browser, site) as page:
        main = page.locator("main")
        await expect(main).to_contain_text("Nothing needs attention")
        provider.on_submit.inject(Fault.dropped())
        lost = await submit(client, "scans/17.pdf", params={"text": 'Dear "Zoë",\n'})
        await lost.wait()
        dry = Fault.answer({"message": "out of credit"}, 402)
        provider.on_submit.rule = lambda request: dry if request.account == "spare" else None
        await submit(client, "refused", account="spare")
        await submit_each(client, ["a", "b", "c"], account="main")

        # The trouble appears with no reload.
        attention = page.get_by_role("region", name="Needs attention")
        await expect(attention).to_contain_text("acme (account spare) is held back")
        await expect(attention).to_contain_text("out of credit")
        await expect(attention).to_contain_text("outcome of 1 submit is unknown")
        await expect(page).to_have_title(re.compile(r"⚠ \(2\) Overview"))
        await expect(main).to_contain_text("Account main runs 1 of 1 job")

        await follow(page, "Open acme")
        await expect(page.locator("tr[data-key=spare]")).to_contain_text("Held back")
        await follow(page, "Pause acme")
        await send(page, "Pause", reason="topping up", duration="soon")
        await expect(page.get_by_role("alert")).to_contain_text("'soon' is not a duration")
        await send(page, "Pause", duration="1h")
        await expect(attention).to_contain_text("topping up")
        sent = len(provider.log.submits)

        await follow(page, "Set the concurrency of account main at acme")
        await expect(page.get_by_label("Amount")).to_have_value("1")
        await page.wait_for_load_state()
        for key in ("Backspace", "3", "Enter"):
            await page.keyboard.press(key)
        await expect(page.locator("tr[data-key=main]")).to_contain_text("1 of 3")

        await page.goto(f"{site.url}/tasks/c")
        await expect(page.locator("#why")).to_contain_text("paused by ann@127.0.0.1 (topping up)")
        await expect(page.locator("#why")).to_contain_text(re.compile(r"Place in line\s*[23]"))
        await expect(page.locator("#why")).to_contain_text(re.compile(r"start\s*in (5\dm|1h)"))
        workflow = segment(client.deployment.names.task("c"))
        await expect(page.get_by_role("link", name="History in Temporal")).to_have_attribute(
            "href", f"http://127.0.0.1:8233/namespaces/default/workflows/{workflow}"
        )

        await follow(page, "Overview")
        await follow(page, "Review")
        await follow(page, "scans/17.pdf")
        await follow(page, "Resolve…")
        await send(page, "Resolve the task", job_id=provider.log.jobs[0].id)
        await expect(page.locator("#timeline")).to_contain_text(provider.log.jobs[0].id)
        provider.finish("scans/17.pdf")
        await expect(page.get_by_role("group", name="Result")).to_contain_text("scans/17.pdf")
        await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        await page.get_by_role("button", name="Copy").first.click()
        await expect(page.get_by_role("button", name="Copied")).to_be_visible()
        assert await page.evaluate("navigator.clipboard.readText()") == 'Dear "Zoë",\n'

        assert len(provider.log.submits) == sent
        provider.calm()
        await page.goto(f"{site.url}/")
        await follow(page, "Resume acme")
        await send(page, "Resume", reason="credit is back")
        await until(lambda: len(provider.log.jobs) == 5)
        assert provider.log.peak_running(account="main") == 3
        assert set(provider.log.jobs_per_name().values()) == {1}

        await follow(page, "Changes")
        await expect(page.locator("tbody tr")).to_have_text(
            [
                re.compile(r"Resume\s+provider acme\s+paused → open\s+ann@\S+\s+credit is back"),
                re.compile(r"Resolve\s+task scans/17.pdf\s+“Unknown outcome” → job j1\s+ann@"),
                re.compile(r"Concurrency\s+account main at acme\s+1 → 3\s+ann@"),
                re.compile(r"Pause\s+provider acme\s+open → paused for 1h\s+ann@\S+\s+topping up"),
            ]
        )
        await follow(page, "Overview")
        await expect(main).to_contain_text("Nothing needs attention")
        chart = page.get_by_role("group", name="Jobs that succeeded and failed")
        await follow(page, "7 days")
        await expect(chart).to_contain_text(re.compile(r"Succeeded\s*[1-9]"))
        await chart.press("ArrowLeft")
        await expect(chart).to_contain_text(re.compile(r"Succeeded\s*0"))


async def test_a_page_updates_around_its_user_and_says_when_it_cannot(browser, deploy, provider):
    client = await deploy(acme(provider, concurrency=0))
    await submit(client, "first")
    listener = listen("127.0.0.1", 0)
    port = listener.getsockname()[1]

    async with AsyncExitStack() as server, AsyncExitStack() as tab:
        site = await server.enter_async_context(served(client, listener=listener))
        page = await tab.enter_async_context(signed_in(browser, site, at="/tasks?provider=acme"))
        rows, field = page.locator("tbody th"), page.get_by_label("Id begins with")
        await expect(rows).to_have_text(["first"])

        await field.press_sequentially("sec")
        await submit_each(client, ["second", "third"])
        await expect(rows).to_have_text(["third", "second", "first"])
        await expect(field).to_be_focused()
        await expect(field).to_have_value("sec")

        # An ended task moves down the list, and takes the focus with it.
        await page.get_by_role("link", name="third").focus()
        await client.cancel("third")
        await expect(rows).to_have_text(["second", "first", "third"])
        await expect(page.get_by_role("link", name="third")).to_be_focused()

        await page.get_by_role("button", name="Waiting 2").click()
        await expect(rows).to_have_text(["second"])
        assert "id_prefix=sec&tenant=&provider=acme" in page.url

        await server.aclose()
        await expect(page.get_by_role("alert")).to_contain_text("server does not answer")
        await expect(rows).to_have_text(["second"])
        await server.enter_async_context(served(client, listener=listen("127.0.0.1", port)))
        await expect(page.get_by_role("alert")).to_have_count(0)

        await follow(page, "Clear")
        await page.get_by_label("Choose second").check()
        # The rows stand still while one is ticked, and the rest of the page goes on.
        await submit(client, "fourth")
        await expect(page.get_by_role("button", name="Waiting 3")).to_be_visible()
        await expect(rows).to_have_text(["second", "first", "third"])
        await page.get_by_role("button", name="Cancel ticked").click()
        await expect(page.get_by_role("heading")).to_have_text("Cancel 1 task")
        await send(page, "Cancel 1 task")
        await expect(page.get_by_role("status")).to_have_text("Canceled 1 task.")
        await reaches(client.task("second"), Status.CANCELED)
        assert (await client.get("first")).status is Status.PENDING_SUBMIT

        await follow(page, "Back to the tasks")
        await page.get_by_role("button", name="Live").click()
        await page.get_by_role("button", name=re.compile(r"Frozen at [\d:]+ UTC")).click()

        # The notice of a pause goes with the pause.
        await page.goto(f"{site.url}/providers/acme/pause")
        await send(page, "Pause")
        await expect(page.locator("h1 .badge")).to_have_text("Paused")
        await client.resume("acme")
        await expect(page.locator("h1 .badge")).to_have_text("Open")
        assert await page.locator("#notice").count() == 0

        await page.context.clear_cookies()
        await expect(page.get_by_role("alert")).to_contain_text("You are signed out")


async def test_users_text_stays_text_and_every_page_fits_a_phone(browser, web, deploy, provider):
    text = "</pre></title>\"'><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"
    name = "<i>'\"/&?#%" + "w" * 60
    config = {
        "handlers": {name: provider.handler(name)},
        "providers": {name: {"accounts": {name: {"concurrency": 5}}}},
        "tenants": {name: {"budget": "2/month"}},
    }
    client = await deploy(config)
    site = await web(client)
    whose = {"tenant": name, "account": name, "metadata": {text: text}}
    await (await submit(client, text, name, **whose)).wait()
    provider.on_submit.inject(Fault.answer({"message": text}, 400))
    await (await submit(client, "..", name, account=name)).wait()
    provider.on_submit.always(Fault.answer({"message": text}, 401))
    await waits_for(client, await submit(client, "stopped", name, account=name), "stopped")
    await client.pause(name, reason=text, by=text)
    await until(lambda: client.usage(tenant=name))

    pages = {
        "/": text,
        f"/providers/{segment(name)}": text,
        f"/providers/{segment(name)}/resume": name,
        f"/limits/concurrency?provider={segment(name)}&account={segment(name)}": name,
        "/tasks": text,
        f"/tasks?id_prefix={segment(text)}": text,
        f"/tasks/{segment(text)}": text,
        f"/tasks/{segment('..')}": "<script>alert(1)</script>",
        "/tasks/stopped": text,
        f"/tasks/x{segment(text)}": "onerror=alert(1)",
        f"/many/cancel?id_prefix={segment(text)}": text,
        "/tenants": name,
        f"/tenants?q={segment(text)}": text,
        f"/tenants/{segment(name)}": name,
        "/usage": name,
        "/tasks?status=FAILED": "<script>alert(1)</script>",
        "/changes": text,
    }
    async with signed_in(browser, site, name="<i>ann", viewport=PHONE) as page:
        for path, shown in pages.items():
            await page.goto(site.url + path)
            await expect(page.locator("main")).to_contain_text(shown)
            assert await page.locator("main img, body script, i").count() == 0, path
            assert await page.evaluate("document.documentElement.scrollWidth") <= 360, path
        await page.goto(f"{site.url}/tasks")
        await follow(page, "..")
        await expect(page.get_by_role("heading", level=1)).to_contain_text("Task .. Failed")


async def test_another_sites_page_cannot_act_through_the_browser(browser, web, deploy, provider):
    client = await deploy(acme(provider))
    site = await web(client)
    await settles(client, pause=None)
    other = FastAPI()

    @other.get("/", response_class=HTMLResponse)
    async def form():
        return f'<form method="post" action="{site.url}/providers/acme/pause"><button>Win</button>'

    # Another port is another origin, but the same site, so the browser does send the cookie.
    async with serving(other, listen("127.0.0.1", 0)) as url, signed_in(browser, site) as page:
        tab = await page.context.new_page()
        await tab.goto(url)
        await tab.get_by_role("button").click()
        await expect(tab.locator("main")).to_contain_text("another origin cannot make changes")
    assert (await status_of(client)).pause is None
