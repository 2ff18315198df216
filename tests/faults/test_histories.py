"""No history outgrows Temporal's limits, and replaying many at once stalls nothing."""

import asyncio
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from sluicegate import Handler, Running, Submitted, Succeeded, TaskSpec
from sluicegate.testing import Fault, until
from tests.tasks import acme, all_succeed, settles, submit


class Nothing(BaseModel):
    pass


class Chatty(Handler[Nothing]):
    key = "chatty"
    poll_interval = "1ms"
    polls = 0
    done = False

    async def submit(self, params, ctx):
        return Submitted("j", state={"polls": 0})

    async def poll(self, job, ctx):
        self.polls = job.state["polls"] + 1
        if self.done:
            return Succeeded(self.polls)
        await asyncio.sleep(0 if self.polls < 3000 else 0.1)
        step = min(self.polls, 3000)
        return Running({"polls": self.polls}, progress=step, provider_status=f"step {step}")


async def test_a_days_polls_that_each_bring_news_fit_200_events(deploy):
    # The default interval makes about 2,900 polls in 24 hours.
    handler = Chatty()
    client = await deploy("", [handler])
    task = await client.submit("chatty")

    async def shown():
        return (await task.get()).progress == 3000

    await until(shown, interval=0.5)
    handler.done = True

    assert (await task.wait()).result > 3000
    assert len((await client.deployment.task(task.id).fetch_history()).events) < 200


async def nearly_fill(handle, signal, *args):
    """Harmless signals bring a history to just under the 400 events at which it is long."""
    for _ in range(385 - (await handle.describe()).history_length):
        await handle.signal(signal, args=args)


async def test_a_task_that_is_refused_again_and_again_continues_as_new(deploy, provider):
    config = acme(provider, tenants={"t": {"quota": 1}})
    client = await deploy(config, worker=False)
    provider.on_submit.inject(Fault.throttled(1), times=3)
    task = await submit(client, "x", tenant="t", metadata={"row": 1})
    first = await client.deployment.task("x").describe()
    await nearly_fill(client.deployment.task("x"), "resume")
    await deploy(config)

    record = await task.wait()

    assert (await client.deployment.task("x").describe()).run_id != first.run_id
    assert (record.result["name"], record.metadata) == ("x", {"row": 1})
    assert record.created_at == first.start_time
    assert provider.log.names == ["x"]
    assert await client.count() == 1


async def test_tasks_all_due_at_a_cold_start_are_each_admitted_once(deploy, provider, caplog):
    client = await deploy(acme(provider))
    await client.pause("acme")
    due = datetime.now(UTC) + timedelta(seconds=5)
    specs = [TaskSpec(handler="ocr", params={"name": n}, at=due) for n in range(60)]
    tasks = [task async for task in client.submit_many(specs)]
    await deploy.workers.aclose()
    await nearly_fill(client.deployment.admission("acme"), "receive", [])
    await client.resume("acme")
    await until(lambda: datetime.now(UTC) > due)

    await deploy(acme(provider))
    await all_succeed(tasks)

    assert sorted(entry.name for entry in provider.log.submits) == list(range(60))
    await settles(client, waiting=0, running=0)
    runs = await client.temporal.count_workflows(
        f"WorkflowId = '{client.deployment.admission('acme').id}'"
    )
    assert runs.count > 1
    assert "TMPRL1101" not in caplog.text
