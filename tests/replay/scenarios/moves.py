"""Waiting tasks that are changed, or that move to a fallback."""

from tests.replay.scenarios.common import pages, scenario, start_metered


@scenario(singletons=True)
async def change(stage):
    stage.other.provider = "beta"
    await start_metered(stage, stage.work, stage.other, accounts={"a": {}, "b": {}})
    await stage.pause()
    changes = {"priority": 9, "account": "b", "handler": "other"}
    tasks = [await stage.in_line(name, **pages(1)) for name in changes]
    for name, value in changes.items():
        await stage.client.change(name, **{name: value})
    await stage.client.resume("acme")
    for task in tasks:
        await stage.ends(task)


@scenario("paused", "delayed", "backing-off", "no-worker")
async def change_while(stage, how):
    await stage.start()
    await stage.pause()
    if how == "no-worker":
        task = await stage.submit(handler="other")
    elif how == "delayed":
        task = await stage.submit(delay="1h")
    else:
        task = await stage.in_line()
    if how == "paused":
        await task.pause()
    if how == "backing-off":
        await stage.refuse(task)
    await stage.waits(task, "task_paused" if how == "paused" else how.replace("-", "_"))
    await stage.client.change("x", **{"handler": "work"} if how == "no-worker" else {"priority": 1})

    async def changed():
        record = await task.get()
        return record.handler == "work" if how == "no-worker" else record.priority == 1

    await stage.until(changed)
    await task.cancel()
    await stage.ends(task, "CANCELED")


@scenario("paused", "spent")
async def fallback(stage, how):
    stage.other.provider = "beta"
    stage.work.fallback, stage.work.fallback_after = ["other"], "1s"
    await start_metered(stage, stage.work, stage.other, budget="10 pages/month")
    await stage.ends(await stage.submit("first", **pages(7)))
    if how == "paused":
        await stage.pause()
    record = await stage.ends(
        await stage.submit(timeout="1h", **pages(1 if how == "paused" else 7))
    )
    assert record.handler == "other", record
