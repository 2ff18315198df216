import json
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from sluicegate.model.records import Status
from sluicegate.store.tasks import read_request
from sluicegate.testing import Fault, until

HOSTILE = "[red]x[/red] :smile: \x1b]0;title\x07\x9b2J\nforged\u202e"


async def test_submit_wait_and_get(cli, serve, provider):
    await serve({"handlers": {"ocr": provider.handler()}})
    options = ("--id", "a", "--tenant", "t1", "--account", "main", "--priority", "-3", "--json")
    [record] = (await cli("submit", "ocr", "-", *options, "--wait", input='{"name": "é"}')).lines
    assert (record["status"], record["result"]) == ("SUCCEEDED", {"name": "é"})
    assert (record["tenant"], record["account"], record["priority"]) == ("t1", "main", -3)
    assert (await cli("get", "a", "--json")).lines == [record]

    again = await cli("submit", "ocr", '{"name": "é"}', *options)
    assert again.json["created"] is False
    assert (await cli("submit", "ocr", '{"name": "other"}', *options)).status == 2
    assert provider.log.names == ["é"]

    assert (await cli("submit", "ocr", '{"fail": true}', "--id", "b", "--wait")).status == 1
    assert (await cli("get", "b", "--wait")).status == 1
    failed = await cli("get", "b")
    assert failed.status == 0
    assert "job_failed: the job failed, as asked" in failed.out
    assert (await cli("get", "nobody")).status == 2


async def test_submit_file_applies_the_options(cli, serve, provider, tmp_path):
    await serve({"handlers": {"ocr": provider.handler()}})
    (tmp_path / "rows.jsonl").write_text('{"name": "a"}\n{"name": "b", "tenant": "own"}\n')
    outcome = await cli("submit", "ocr", "--file=rows.jsonl", "--tenant=t1", "--wait", "--json")
    assert [record["tenant"] for record in outcome.lines] == ["t1", "own"]
    assert sorted(provider.log.names) == ["a", "b"]


async def test_a_time_without_a_zone_is_in_the_files(cli, serve, provider):
    client = await serve({"handlers": {"ocr": provider.handler()}, "timezone": "Asia/Tokyo"})
    at = datetime.now(ZoneInfo("Asia/Tokyo")).replace(microsecond=0) + timedelta(hours=1)
    typed = f"{at:%Y-%m-%d %H:%M:%S}"

    await cli("submit", "ocr", "--id", "a", "--at", typed, "--timeout", "1 day")

    assert (await read_request(client.deployment, "a")).at == at
    await until(client.count)
    # Read in UTC, this would be seven hours from now.
    earlier = f"{at - timedelta(hours=3):%Y-%m-%d %H:%M}"
    assert [task["id"] for task in (await cli("list", "--json", "--since", earlier)).lines] == ["a"]


async def test_list_and_cancel_by_filter(cli, serve, make_provider):
    provider = make_provider(job_seconds=None)
    client = await serve({"handlers": {"ocr": provider.handler()}})
    await client.submit("ocr", {"name": "running"}, id="running", tenant="t1")
    for id, tenant in (("a", "t1"), ("b", "t1"), ("other", "t2")):
        assert (
            await cli("submit", "ocr", "--id", id, "--tenant", tenant, "--delay", "1h")
        ).out == (f"{id}\n")

    async def listed(*filters):
        return [task["id"] for task in (await cli("list", "--json", *filters)).lines]

    async def only_waiting(*ids):
        return await listed("--status", "pending_submit") == list(ids)

    await until(lambda: only_waiting("other", "b", "a"))
    assert await listed("--tenant", "t2", "--since", "1h", "--handler", "ocr") == ["other"]
    assert await listed("--since", "2999-01-01") == []
    assert "No task matches." in (await cli("list", "--tenant", "nobody")).err
    nothing = await cli("cancel", "--tenant", "nobody")
    assert (nothing.status, nothing.out) == (0, "")
    assert "Found 0 tasks with status " in nothing.err
    await client.submit("ocr", {}, id="long" * 50, delay="1h")
    await until(lambda: only_waiting("long" * 50, "other", "b", "a"))
    assert "long" * 50 in (await cli("list")).out
    await client.cancel("long" * 50)
    assert "the first 2;" in (await cli("list", "--limit", 2)).err

    declined = await cli("cancel", "--tenant", "t1", input="n\n")
    assert declined.status == 1
    assert "Cancel 2 tasks" in declined.err
    unanswered = await cli("cancel", "--tenant", "t1")
    assert unanswered.status == 2
    assert "--yes" in unanswered.err
    assert (await cli("cancel", "--tenant", "t1", input="y\n")).out == "Canceled 2 tasks.\n"
    await until(lambda: only_waiting("other"))
    assert not (await client.get("running")).status.final

    by_id = await cli("cancel", "nobody", "a", "other", "--json")
    assert by_id.status == 2
    assert list(map(json.loads, by_id.out.splitlines())) == [
        {"id": "a", "canceled": False},
        {"id": "other", "canceled": True},
    ]
    assert (await client.task("other").wait()).status is Status.CANCELED


async def test_retry_by_filter_leaves_unknown_submits_to_resolve(cli, serve, provider):
    client = await serve({"handlers": {"ocr": provider.handler()}})
    for id, fault in (("refused", Fault.error(400)), ("unknown", Fault.dropped())):
        provider.on_submit.inject(fault)
        await (await client.submit("ocr", {"name": id}, id=id)).wait()
    await until(lambda: client.count(status=Status.FAILED))

    retried = await cli("retry", "--handler", "ocr", "--yes", "--json")
    assert retried.lines == [{"id": "refused", "retried": True}]
    assert (await cli("get", "refused", "--wait")).status == 0
    assert (await cli("retry", "refused")).status == 2

    assert (await client.get("unknown")).status is Status.SUBMIT_UNKNOWN
    assert (await cli("resolve", "unknown", "--job-id", provider.log.jobs[0].id)).status == 0
    assert (await cli("get", "unknown", "--wait")).status == 0
    assert provider.log.names == ["unknown", "refused"]


async def test_users_text_stays_text(cli, serve, make_provider):
    provider = make_provider(job_seconds=None)
    client = await serve({"handlers": {"ocr": provider.handler()}})
    task = await client.submit("ocr", {"name": HOSTILE}, id="[/bold]", tenant="[red]t")
    await until(lambda: provider.log.running)
    provider.finish(error=HOSTILE)
    await task.wait()
    await client.pause("acme", reason=HOSTILE)
    await until(client.count)

    for args, shown in (
        (("get", "[/bold]"), "[red]x[/red] :smile: "),
        (("get", "[/bold]", "--json"), r"\u009b"),
        (("get", HOSTILE), "error"),
        (("list",), "[red]t"),
        (("status",), r"[red]x[/red] :smile: \x1b"),
    ):
        outcome = await cli(*args)
        text = outcome.out + outcome.err
        assert shown in text
        assert text.replace("\n", "").isprintable()
        assert not any(line.startswith("forged") for line in text.splitlines())


async def test_retry_by_filter_says_how_many_it_left_alone(cli, serve, make_provider):
    provider = make_provider(direct=True)
    client = await serve({"handlers": {"ocr": provider.handler()}})
    for id, fault in (("refused", Fault.error(400)), ("paid", Fault.answer({"output": ""}))):
        provider.on_submit.inject(fault)
        await (await client.submit("ocr", {"name": id}, id=id)).wait()

    async def listed():
        return await client.count(status=Status.FAILED) == 2

    await until(listed)

    outcome = await cli("retry", "--handler", "ocr", "--yes")

    assert (outcome.status, outcome.out) == (0, "Retried 1 task.\n")
    assert "Left 1 task alone" in outcome.err
    assert (await client.get("paid")).status is Status.FAILED
