"""Encrypted data, and erased tasks."""

from sluicegate import Failed, NotSent, Succeeded
from tests.replay.keys import OLD, ROTATED
from tests.replay.scenarios.common import no_reply, pages, scenario, start_metered


def on_final(record):
    if record.id == "failed":  # Only a call that fails gets a workflow of its own.
        raise RuntimeError("secret")


@scenario(singletons=True)
async def encrypted(stage):
    """Every type of workflow, and one task that has events in plain text and under both keys."""
    hooks = {"on_final": f"{__name__}:on_final", "public_url": "https://gate.example"}
    await start_metered(stage, **hooks)
    throughout = await stage.running("throughout", metadata={"customer": "secret"}, **pages(3))
    for keys in (OLD, ROTATED):
        await stage.stop()
        stage.settings["encryption_keys_env"] = keys
        await start_metered(stage, unknown_hold="1h", **hooks)
        await stage.workflow(throughout).signal("resume", "secret")
        await stage.end_run()

    answer = Succeeded({"text": "secret"}, usage={"pages": 5})
    done = await stage.submit("done", poll=[answer], metadata={"customer": "secret"}, **pages(7))
    await stage.ends(done)
    await stage.ends(await stage.submit("failed", submit=[Failed("secret")], **pages(7)), "FAILED")
    await stage.ends(await stage.submit("large", poll=[Succeeded("secret" * 200_000)], **pages(1)))
    unknown = await stage.submit("unknown", submit=[no_reply()], **pages(2))
    await stage.ends(unknown, "SUBMIT_UNKNOWN")
    await stage.ends(await stage.client.resolve("unknown", job_id="found"))
    await stage.workflow(await stage.running("terminated", **pages(1))).terminate()
    stage.work.lasting.clear()
    await stage.ends(stage.client.task("throughout"))
    await stage.settles(running=0)
    await stage.newest("Event")
    await stage.pause(reason="secret")
    await stage.in_line("waiting", **pages(1))
    await stage.end_run("admission/acme", "ledger", "changes", "controls/ledger")


@scenario(singletons=True)
async def erased(stage):
    await start_metered(stage, accounts={"a": {}})
    await stage.ends(await stage.submit("kept", **pages(1)))
    await stage.ends(await stage.submit("read", account="a", **pages(7, used=5)))
    # Admission quotes the provider's refusal, so it has to drop that and begin another run.
    await stage.ends(await stage.submit("quoted", submit=[NotSent("secret")], **pages(2)))
    for id in ("read", "quoted"):
        await stage.client.erase(id)
    await stage.counts(8)
    await stage.stop()
    await stage.delete("admission/acme", "ledger")
    await stage.serve()
    await stage.counts(8)
