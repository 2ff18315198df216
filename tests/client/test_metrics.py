"""The metrics that the docs name are served, and say what happened."""

import re
from pathlib import Path

import httpx
from temporalio.client import Client, WorkflowHandle
from temporalio.runtime import MetricBuffer, Runtime, TelemetryConfig

from sluicegate.recovery.gauges import Gauges
from sluicegate.store.deployment import Deployment
from sluicegate.testing import Fault, until
from tests.support import record_calls
from tests.tasks import acme, all_succeed, submit, submit_each
from tests.usage.support import metered, read

OPERATIONS = Path(__file__).parents[2] / "docs" / "operations.md"


async def test_metrics(deploy, spawn_worker, provider, unused_tcp_port):
    config = acme(provider, concurrency=1)
    worker = await spawn_worker(config, "--metrics-port", str(unused_tcp_port))
    client = await deploy(config, worker=False)
    provider.on_submit.inject(Fault.throttled())
    await all_succeed([await submit(client, "invoice-17", tenant="customer")])
    await submit_each(client, "abc", params={"seconds": None})

    async with httpx.AsyncClient() as http:

        async def scrape():
            text = (await http.get(f"http://127.0.0.1:{unused_tcp_port}/metrics")).text
            waiting = re.search(r"^sluicegate_backlog\{.*\} 2$", text, re.M)
            return waiting and "sluicegate_attention" in text and text

        text = await until(scrape)

    for name in set(re.findall(r"sluicegate_[a-z_]+", OPERATIONS.read_text())):
        assert f"# TYPE {name} " in text
    assert re.search(r'^sluicegate_submits_total\{.*outcome="throttled".*\} 1$', text, re.M)
    assert re.search(r'^sluicegate_tasks_total\{.*status="SUCCEEDED".*\} 1$', text, re.M)
    assert re.search(r'^sluicegate_admission_wait_seconds_bucket\{.*le="3600"', text, re.M)
    assert "customer" not in text
    assert "task invoice-17: submit throttled" in worker.output


async def test_metrics_of_usage(deploy, spawn_worker, provider, unused_tcp_port):
    tenants, accounts = {"*": {"budget": "5 pages/day"}}, {"main": {"budget": "8 pages/day"}}
    config = metered(provider, tenants=tenants, budget="50 pages/month", accounts=accounts)
    config["handlers"]["label"] = provider.chat_handler(output={"stars": "int"}, reasks=1)
    provider.chat.answer = lambda _: {"mood": "good"}
    await spawn_worker(config, "--metrics-port", str(unused_tcp_port))
    client = await deploy(config, worker=False)
    await (await client.submit("label", {"prompt": "Rate it"})).wait()
    for name in "ab":
        await (await read(client, name, 4, tenant="customer", account="main")).wait()

    async with httpx.AsyncClient() as http:

        async def scrape():
            text = (await http.get(f"http://127.0.0.1:{unused_tcp_port}/metrics")).text
            used = re.search(r"^sluicegate_limit_used\{.*\} 4$", text, re.M)
            return used and "sluicegate_over_budget" in text and text

        text = await until(scrape)

    for name in set(
        re.findall(r"sluicegate_[a-z_]+", OPERATIONS.with_name("usage.md").read_text())
    ):
        assert f"# TYPE {name} " in text
    assert re.search(r"^sluicegate_account_limit_ratio\{.*\} 0.5$", text, re.M)
    # The answer that did not fit and was asked for again counts too.
    assert re.search(r'^sluicegate_usage_count\{.*unit="output_tokens".*\} 2$', text, re.M)
    assert "customer" not in text


async def test_the_gauges_of_a_provider_at_rest_cost_no_query(deploy, provider, monkeypatch):
    client = await deploy(acme(provider))
    measuring = Runtime(telemetry=TelemetryConfig(metrics=MetricBuffer(100_000)))
    temporal = await Client.connect(deploy.address, runtime=measuring)
    gauges = Gauges(Deployment(temporal, deploy.task_queue))
    queries = record_calls(monkeypatch, WorkflowHandle, "query")

    async def asks():
        queries.clear()
        await gauges.update("acme")
        return any(call[1] == "status" for call in queries)

    async def rests():
        return not await asks()

    assert await asks()
    await until(rests)
    await client.pause("acme")
    assert await asks()
