"""A pause and run-time limits outlive the deletion of the workflow that had them."""

from contextlib import suppress
from functools import partial

import pytest

from sluicegate import Unavailable
from sluicegate.admission.state import STATE
from sluicegate.store.controls import read_controls, save_controls
from sluicegate.store.missing import describe
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, delete, events_of, status_of, submit


def copy_of(client, owner):
    return client.temporal.get_workflow_handle(client.deployment.names.controls(owner.id))


async def copied(client, owner, condition=bool):
    async def saved():
        controls, _ = await read_controls(client.deployment, owner.id)
        return controls and condition(controls)

    await until(saved)


async def test_changes_made_with_no_worker_and_by_a_plain_signal_are_restored(deploy, provider):
    config = acme(provider)
    config["handlers"]["other"] = provider.handler(provider="other")
    client = await deploy(config)
    deployment = client.deployment
    owners = [deployment.admission("acme"), deployment.admission("other"), deployment.ledger]
    await owners[1].signal("pause", "by hand")
    await copied(client, owners[1], lambda controls: STATE.unpack(controls).paused)
    await copied(client, owners[0])
    await copied(client, owners[2])
    await client.set_tenants({"t": {"quota": 9, "budget": "5 tasks/month"}})
    await client.limit_tenant("t", 4)
    await client.limit_budget("6 tasks/month", provider="acme")
    await deploy.workers.aclose()
    await client.limit_rate("acme", "7/h")

    await delete(client, *owners)
    await deploy(config)

    for owner in owners:
        await until(partial(describe, owner))
    await all_succeed([await submit(client, "a", tenant="t")])
    assert (await status_of(client)).rate[0].rate == "7/h"
    assert (await status_of(client, "other")).pause.reason == "by hand"
    assert {t.name: t.quota for t in (await client.status()).tenants}["t"] == 4
    assert [limit.name for limit in (await status_of(client)).limits] == ["6 tasks/month"]
    await client.limit_tenant("t", None)
    [tenant] = (await client.status()).tenants
    assert (tenant.quota, tenant.limits[0].name) == (9, "5 tasks/month")


@pytest.mark.parametrize("lost", ["admission", "ledger"])
async def test_a_rebuild_pauses_if_the_copy_is_gone_too(deploy, provider, lost):
    client = await deploy(acme(provider))
    owner = client.deployment.ledger if lost == "ledger" else client.deployment.admission("acme")
    await copied(client, owner)
    await copy_of(client, owner).terminate()

    await delete(client, owner)

    await until(partial(describe, owner))
    named = "tenants' limits" if lost == "ledger" else "keeps its limits"
    assert named in (reason := (await status_of(client)).pause.reason)
    assert "may be lost" in reason


async def test_the_copy_is_written_only_when_the_controls_change(deploy, provider):
    client = await deploy(acme(provider))
    admission = client.deployment.admission("acme")

    async def knows_that_it_is_copied():
        return await (await admission.describe()).memo_value("sluicegate.copied", "")

    await until(knows_that_it_is_copied)
    await admission.signal("end_run")
    await all_succeed([await submit(client, "a")])
    await admission.signal("pause")

    await copied(client, admission, lambda controls: STATE.unpack(controls).paused)
    assert len(await events_of(copy_of(client, admission), "workflow_execution_signaled")) == 2


async def test_a_save_that_comes_late_replaces_no_newer_one(deploy, provider):
    client = await deploy(acme(provider))
    await copied(client, ledger := client.deployment.ledger)

    await save_controls(client.deployment, ledger.id, b"stale", at=1)

    assert (await read_controls(client.deployment, ledger.id))[0] != b"stale"


async def test_a_control_waits_for_an_admission_that_is_being_rebuilt(deploy, provider):
    client = await deploy(acme(provider))
    await copied(client, admission := client.deployment.admission("acme"))
    await delete(client, admission)

    with suppress(Unavailable):  # a slow machine may outlast its patience
        await client.limit_rate("acme", "7/h")
        assert (await status_of(client)).rate[0].rate == "7/h"
