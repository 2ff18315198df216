"""What the workers' audit costs."""

from temporalio.bridge.services_generated import WorkflowService

from sluicegate.model.timings import Timings
from sluicegate.recovery import audit, listing
from sluicegate.testing import until
from tests.support import record_calls
from tests.tasks import acme, reaches, settles, submit

BRISK = Timings(between_rounds=0.2)


async def rounds_pass(rounds, number):
    seen = len(rounds)
    await until(lambda: len(rounds) >= seen + number)


async def test_a_round_takes_one_list_for_all_providers_and_looks_into_no_healthy_job(
    deploy, make_provider, monkeypatch
):
    rounds = record_calls(monkeypatch, audit.Audit, "round")
    provider = make_provider(job_seconds=None)
    names = [f"p{n}" for n in range(4)]
    client = await deploy(
        {"handlers": {name: provider.handler(provider=name) for name in names}}, timings=BRISK
    )
    for name in names:
        await submit(client, name, name)
    query = f"TaskQueue = '{deploy.task_queue}' AND SluicegateStatus IN ('SUBMITTED', 'RUNNING')"

    async def all_listed():
        return (await client.temporal.count_workflows(query)).count == len(names)

    await until(all_listed)
    await rounds_pass(rounds, 2)
    lists = record_calls(monkeypatch, WorkflowService, "list_workflow_executions")
    looks = record_calls(monkeypatch, audit, "reconcile")

    await rounds_pass(rounds, 3)

    assert 1 <= len(lists) <= 4
    assert not looks


def test_workers_together_list_about_once_a_second_however_many_they_are():
    for workers in (1, 10, 1000):
        for pages in (1, 3):
            assert (
                workers * pages / listing.interval(workers, pages, Timings().between_rounds) <= 1.25
            )


async def test_jobs_that_outlive_their_tasks_add_no_events_to_admission(
    deploy, make_provider, monkeypatch
):
    rounds = record_calls(monkeypatch, audit.Audit, "round")
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider), timings=BRISK)
    tasks = [await submit(client, name, tenant="t") for name in "abc"]
    for task in tasks:
        await reaches(task, "RUNNING")
        await task.cancel()
        await task.wait()
    admission = client.deployment.admission("acme")

    async def quiet():
        """Not at first, since the journal has yet to be written."""
        before = await admission.describe()
        await rounds_pass(rounds, 6)
        after = await admission.describe()
        return (after.run_id, after.history_length) == (before.run_id, before.history_length)

    await until(quiet)
    await settles(client, running=3)
