"""The application's policy can hold a task back, and nothing more."""

import sys
from types import SimpleNamespace

import pytest

from sluicegate import Reject, Status, Wait
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, nothing_is_held, settles, submit, waits_for


@pytest.fixture
def policy(monkeypatch):
    """Gives each answer in `answers` once, and then lets tasks go."""
    state = SimpleNamespace(asked=[], answers=[])

    def admit(task):
        state.asked.append(task)
        answer = state.answers.pop(0) if state.answers else None
        if isinstance(answer, Exception):
            raise answer
        return answer

    monkeypatch.setitem(sys.modules, "the_policy", SimpleNamespace(admit=admit))
    return state


@pytest.fixture
async def client(deploy, provider, policy):
    return await deploy(acme(provider, rate="1/day") | {"policy": "the_policy:admit"})


async def test_it_is_asked_when_the_task_is_due_and_before_its_submit(client, policy):
    await all_succeed(
        [await submit(client, "x", tenant="t", priority=3, metadata={"plan": "free"})]
    )

    assert [task.status for task in policy.asked] == [Status.PENDING_SUBMIT, Status.SUBMITTING]
    for task in policy.asked:
        assert (task.id, task.tenant, task.priority) == ("x", "t", 3)
        assert (task.params["name"], task.metadata) == ("x", {"plan": "free"})


@pytest.mark.parametrize("before", [[], [None]], ids=["when due", "before the submit"])
async def test_a_rejected_task_fails_and_spends_nothing(client, provider, policy, before):
    policy.answers = [*before, Reject("the card has expired")]

    record = await (await submit(client, "x")).wait()

    assert (record.error.code, record.error.message) == ("policy_rejected", "the card has expired")
    await all_succeed([await submit(client, "next")])
    assert provider.log.names == ["next"]


@pytest.mark.parametrize("before", [[], [None]], ids=["when due", "before the submit"])
async def test_a_held_task_says_why_and_holds_nothing(client, provider, policy, before):
    policy.answers = [*before, Wait("1h", "outside office hours")]
    held = await submit(client, "held", tenant="t")

    async def explained():
        return "outside office hours" in (await waits_for(client, held, "policy")).message

    await until(explained)
    await nothing_is_held(client)
    await settles(client, waiting=0, stops=[])
    await held.cancel()
    assert ((await held.wait()).status, provider.log.submits) == (Status.CANCELED, [])


@pytest.mark.parametrize("fault", [ConnectionError("no database"), True, Wait("soon")])
async def test_a_policy_that_fails_makes_the_task_wait(client, policy, caplog, fault):
    policy.answers = [fault, None, fault]

    record = await (await submit(client, "x")).wait()

    assert (record.status, len(policy.asked)) == (Status.SUCCEEDED, 5)
    assert caplog.text.count("the policy failed") == 2


async def test_a_tenant_is_not_shown_why_the_policy_failed(client, policy):
    policy.answers = [ConnectionError("no row for the customer Smith")] * 20

    why = await waits_for(client, task := await submit(client, "x"), "policy")

    assert "Smith" not in why.message + (await task.get()).model_dump_json()
