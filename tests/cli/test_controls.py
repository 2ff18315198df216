import io
import json
import signal
import sys

from rich.console import Console

from sluicegate.cli import progress, render
from sluicegate.cli.common import out, say
from sluicegate.model.reports import DeploymentStatus, TenantStatus
from sluicegate.testing import until
from tests.tasks import acme


async def test_pause_why_and_resume(cli, serve, provider):
    client = await serve(
        {"handlers": {"ocr": provider.handler()}, "providers": {"acme": {"rate": "5/s"}}}
    )
    assert (await cli("pause", "acme", "--reason", "maintenance", "--for", "10m")).status == 0
    task = await client.submit("ocr", {}, id="a")

    async def in_line():
        return (await cli("why", "a", "--json")).json["place"]

    assert await until(in_line) == 1
    why = (await cli("why", "a")).out
    assert "maintenance" in why
    assert "Place in line: 1\nEstimated start: in " in why
    status = (await cli("status")).out
    assert "paused" in status
    assert "maintenance" in status
    assert "acme: 1 of 1 wait because provider acme was paused" in status
    assert "the last should start in " in " ".join(status.split())
    assert not provider.log.submits

    resumed = (await cli("resume", "acme", "--json")).json
    assert (resumed["provider"], resumed["before"], resumed["after"]) == ("acme", "paused", "open")
    assert (await task.wait()).status == "SUCCEEDED"


async def test_a_limit_or_a_pause_replaces_more_only_when_told_to(cli, serve, provider):
    await serve(acme(provider, rate=["5/s", "100/day"]))

    assert "→ 1/s, 100/day." in (await cli("limit", "rate", "acme", "1/s")).out
    assert "→ 2/s." in (await cli("limit", "rate", "acme", "2/s", "--replace")).out

    async def until_after(*options):
        await cli("pause", "acme", *options)
        return (await cli("status", "--json")).json["providers"][0]["pause"]["until"]

    long = await until_after("--for", "1h")
    assert await until_after("--for", "1m") == long > await until_after("--for", "1m", "--shorten")


async def test_limits_override_the_file_until_reset(cli, serve, provider):
    await serve(
        {
            "handlers": {"ocr": provider.handler()},
            "providers": {"acme": {"rate": "5/s", "accounts": {"main": {"concurrency": 2}}}},
            "tenants": {"t1": {"quota": 3}},
        }
    )

    async def limits():
        status = (await cli("status", "--json")).json
        [acme], [tenant] = status["providers"], status["tenants"]
        rates = [window["rate"] for window in acme["rate"]]
        return rates, acme["accounts"][0]["concurrency"], tenant["quota"]

    changes = {"rate acme": "9/s 100/min", "account acme main": "0", "tenant t1": "7"}
    replies = [await cli("limit", *f"{subject} {to}".split()) for subject, to in changes.items()]
    assert [reply.out for reply in replies] == [
        "acme: rate 5/s → 9/s, 100/min.\n",
        "main: concurrency 2 → 0.\n",
        "t1: quota 3 → 7.\n",
    ]
    assert await limits() == (["9/s", "100/min"], 0, 7)
    assert "0 of 7" in (await cli("status")).out

    for subject in changes:
        assert (await cli("limit", *subject.split(), "--reset")).status == 0
    assert await limits() == (["5/s"], 2, 3)
    assert (await cli("limit", "tenant", "t1", "--reset")).out == "t1: quota stays 3.\n"
    budget = await cli("limit", "budget", "tenant", "t1", "1,000 tasks/day")
    assert budget.out == "t1: budget no limit → 1000 tasks/day.\n"
    slots = await cli("limit", "concurrency", "acme", "4")
    assert slots.out == "acme: concurrency no limit → 4.\n"
    assert (await cli("limit", "concurrency", "acme", "1", "--account", "main")).status == 0
    assert await limits() == (["5/s"], 1, 3)


async def test_a_mistyped_provider_is_refused_but_a_broken_handler_is_no_obstacle(
    cli, serve, provider, config_file
):
    client = await serve({"handlers": {"ocr": provider.handler()}})
    config_file({"imports": ["not_installed_here:handlers"]})
    for line in ("pause acem", "resume acem", "limit rate acem 1/s", "list --provider acem"):
        outcome = await cli(*line.split())
        assert outcome.status == 2
        assert "the nearest known provider is 'acme'" in outcome.err
    assert (await cli("pause", "acme")).status == 0
    assert (await client.status()).providers[0].pause


async def test_top_follows_changes_until_it_is_interrupted(serve, provider, spawn):
    client = await serve({"handlers": {"ocr": provider.handler()}})
    top = spawn("top", "--json", "--interval", "100ms")
    await top.prints('"pause": null')
    await client.pause("acme", reason="maintenance")
    await top.prints("maintenance")
    assert await top.stop(signal.SIGINT) == 130
    assert top.err == ""
    assert json.loads(top.out.splitlines()[-1])["providers"][0]["name"] == "acme"


def test_a_short_screen_shows_the_busiest_tenants():
    tenants = [
        TenantStatus(name=f"t{n}", quota=5, weight=1, overridden=False, active=0, waiting=0)
        for n in range(50)
    ]
    tenants[30].waiting, tenants[40].active = 9, 1
    with out.capture() as screen:
        out.print(render.deployment(DeploymentStatus(providers=[], tenants=tenants), rows=2))
    for expected in ("t30", "t40", "and 48 more"):
        assert expected in screen.get()


async def test_changes_lists_who_changed_what(cli, serve, provider):
    client = await serve({"handlers": {"ocr": provider.handler()}})
    assert "Nothing has been changed" in (await cli("changes")).out
    await client.pause("acme", reason="red \x1b[31m", by="on-call")

    row = (await cli("changes")).out.splitlines()[1]
    assert row.split()[1:5] == ["on-call", "pause", "provider", "acme"]
    assert row.rstrip().endswith(r"red \x1b[31m")
    assert (await cli("changes", "--json")).json["after"] == "paused"


def test_on_a_terminal_a_line_replaces_the_progress_bar(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(progress, "err", Console(file=screen, force_terminal=True))

    with progress.progress("Submitting", 2):
        say("first")

    erase_line = "\x1b[2K"
    assert f"{erase_line}first\n" in screen.getvalue()
