"""The application's own functions: `policy` and `on_final`."""

from collections import Counter

from sluicegate import Reject, Wait
from tests.replay.scenarios.common import scenario

_calls = Counter()
"""By function and task. All scenarios share it, so their tasks' ids differ."""


def policy(record):
    """Gives the answers that the task's metadata lists, and then lets it go.

    It is asked before the task joins the line, and again just before the request.
    """
    _calls["policy", record.id] += 1
    answers = record.metadata.get("answers", [])[_calls["policy", record.id] - 1 :]
    if answers[:1] == ["raise"]:
        raise RuntimeError("the accounts are out of reach")
    rulings = {"wait": Wait("1s", "not yet"), "hold": Wait("1h"), "reject": Reject("not paid")}
    return rulings.get(answers[0]) if answers else None


def on_final(record):
    _calls["on_final", record.id] += 1
    if _calls["on_final", record.id] <= record.metadata.get("failures", 0):
        raise RuntimeError("the database is away")


@scenario()
async def with_policy(stage):
    stage.settings["policy"] = f"{__name__}:policy"
    await stage.start()
    for id, answers in {
        "allowed": [],
        "waited": ["wait", "raise"],
        "rejected": ["reject"],
        "waited-late": ["go", "wait"],
        "rejected-late": ["go", "reject"],
    }.items():
        task = await stage.submit(id, metadata={"answers": answers}, tenant="t")
        await stage.ends(task, *["FAILED", "policy_rejected"] if "reject" in answers else [])
    for id in ("held", "held-cancelled"):
        task = await stage.submit(id, metadata={"answers": ["hold"]})
        await stage.waits(task, "policy")
    await task.cancel()
    await stage.ends(task, "CANCELED")


@scenario("cancelled", "changed", "open")
async def asking_policy(stage, how):
    stage.settings["policy"] = f"{__name__}:policy"
    await stage.start()
    asking = stage.hold(how, "policy")
    task = await stage.submit(how)
    await asking.reached.wait()
    if how == "cancelled":
        await task.cancel()
        await stage.ends(task, "CANCELED")
    if how == "changed":
        await stage.client.change(how, priority=1)
        asking.open()
        await stage.ends(task)


@scenario()
async def with_on_final(stage):
    await stage.start(on_final=f"{__name__}:on_final")
    together = [await stage.running(f"together-{n}") for n in range(4)]
    stage.work.lasting.clear()
    await stage.submit("failing", metadata={"failures": 2})
    await stage.submit("always-failing", metadata={"failures": 999})
    await stage.workflow(await stage.running("terminated")).terminate()
    reset = await stage.running("reset")
    steps = await stage.sees(reset, "workflow_task_completed")
    await stage.reset(stage.workflow(reset), steps[0].event_id)
    stage.finish(reset)
    await stage.running("open")
    calls = {task.id: 1 for task in together}
    calls |= {"failing": 3, "always-failing": 2, "terminated": 1, "reset": 1}
    await stage.until(lambda: all(_calls["on_final", id] >= n for id, n in calls.items()))
    await stage.settles(running=1)
