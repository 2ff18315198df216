"""What `check` and `status` say of a deployment that is running."""

import pytest
from temporalio.bridge.services_generated import WorkflowService
from temporalio.service import RPCError, RPCStatusCode

from tests.support import PrivateServer, change_server
from tests.tasks import acme


async def test_check_and_status_show_the_limits_in_force_when_files_differ(cli, serve, provider):
    await serve(acme(provider, rate="3/s", concurrency=4))
    await (await serve(acme(provider))).pause("acme", reason="an invoice")

    [report] = (await cli("check", "--json")).lines

    assert report["providers"] == "acme (no rate limit)"
    assert report["limits"] == "in force: acme (3/s, 4 at once)"
    assert "files differ on provider acme" in report["attention"]
    assert "an invoice" in report["attention"]
    assert "files differ on provider acme" in (await cli("status")).out


async def test_check_and_try_say_that_accounts_keys_are_no_pool(cli, serve, provider, monkeypatch):
    monkeypatch.setenv("CUSTOMER_KEY", "a-customers-key")
    accounts = {"customer": {"api_key_env": "CUSTOMER_KEY"}}
    await serve(acme(provider, accounts=accounts))

    assert "none for handler ocr at acme" in (await cli("check", "--json")).json["pool"]
    assert "names no account" in (await cli("try", "ocr", "{}")).err
    assert not provider.log.submits

    await serve(acme(provider, accounts=accounts, require_account=True), worker=False)
    assert "pool" not in (await cli("check", "--json")).json


@pytest.mark.parametrize("hook", ["policy", "on_final"])
async def test_check_refuses_a_hook_that_no_worker_could_load(cli, config_file, provider, hook):
    config_file(acme(provider) | {hook: "nosuch:function"})
    assert "nosuch" in (await cli("check")).err


async def test_check_names_a_handler_that_a_budget_does_not_count(cli, serve, provider):
    config = acme(provider, {"prices": {"usd": {"tasks": 1}}}, budget="5 usd/day")
    config["handlers"]["unpriced"] = provider.handler("acme")
    await serve(config, worker=False)

    found = (await cli("check", "--json")).json["not counted"]
    assert found.startswith("handler unpriced by budgets in usd. ")


@pytest.mark.slow
async def test_check_says_when_temporal_denies_updates(
    cli, config_file, provider, tmp_path, task_queue, monkeypatch
):
    setting = "--dynamic-config-value=frontend.enableUpdateWorkflowExecution=false"
    change_server(monkeypatch, tmp_path, add=setting)
    async with PrivateServer(tmp_path / "server", task_queue) as server:
        monkeypatch.setenv("TEMPORAL_ADDRESS", server.address)
        config_file(acme(provider))
        await server.deploy(acme(provider))

        outcome = await cli("check", "--json")

    assert outcome.status == 1
    assert "refuses workflow updates" in outcome.json["error"]
    assert "disabled" in outcome.json["error"]


async def test_check_says_when_temporal_denies_the_key(cli, serve, provider, monkeypatch):
    async def denied(*_, **__):
        raise RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b"")

    await serve(acme(provider), worker=False)
    monkeypatch.setattr(WorkflowService, "describe_workflow_execution", denied)

    outcome = await cli("check", "--json")

    assert outcome.status == 1
    assert "Request unauthorized" in outcome.json["error"]


async def test_check_lists_budgets_webhooks_and_a_pool(cli, serve, provider, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", "whsec_" + "a" * 32)
    accounts = {"k1": {"rate": "2/s", "budget": "9 tasks/day"}, "k2": {}}
    tenants = {"t": {"budget": "5 tasks/week"}}
    config = acme(provider, tenants=tenants, accounts=accounts, pool=["k1", "k2"])
    config["webhooks"] = {"billing": {"url": f"{provider.url}/hook", "secret_env": "HOOK_SECRET"}}
    await serve(config)

    [report] = (await cli("check", "--json")).lines

    assert report["usage"] == "tenant t: 5 tasks/week; account acme/k1: 2/s, 9 tasks/day"
    assert report["webhooks"] == "billing; none was called"
    assert report["providers"] == "acme (no rate limit, a pool of 2)"
    assert report["limits"] == "in force: acme (no rate limit, a pool of 2)"
