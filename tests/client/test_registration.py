"""A server on which no worker has ever run."""

import asyncio
import contextlib
import shlex
from dataclasses import replace

import pytest
from temporalio.service import OperatorService, RPCError, RPCStatusCode, TLSConfig

from sluicegate import ConfigError, Unavailable
from sluicegate.embedded import find_program
from sluicegate.store.registration import register_search_attributes
from sluicegate.testing import until
from tests.support import change_server
from tests.tasks import acme, all_succeed, submit


@pytest.fixture(autouse=True)
def _as_in_production(monkeypatch, tmp_path):
    """The embedded server would have the search attributes from its start."""
    change_server(monkeypatch, tmp_path, drop="--search-attribute=*")


@pytest.fixture
def may_not_register(monkeypatch):
    async def denied(*_):
        raise RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b"")

    monkeypatch.setattr(OperatorService, "add_search_attributes", denied)


async def test_the_first_worker_registers_the_search_attributes(private_server, provider):
    client = await private_server.deploy(acme(provider))

    await all_succeed([await submit(client, "first", tenant="t")])

    await until(lambda: client.count(tenant="t", status="SUCCEEDED"))


async def test_a_worker_that_may_not_register_prints_the_command(
    private_server, provider, may_not_register
):
    client = await private_server.deploy(acme(provider), worker=False)
    early = await submit(client, "early", tenant="t")
    with pytest.raises(Unavailable, match="no worker"):
        await client.count(tenant="t")
    with pytest.raises(ConfigError, match="unauthorized") as refusal:
        await private_server.deploy(acme(provider))

    program, *args = shlex.split(str(refusal.value).splitlines()[-1])
    command = [find_program(program), *args, "--address", private_server.address]
    assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0

    async def usable():
        with contextlib.suppress(Unavailable):
            return await client.count(tenant="nobody") == 0

    await until(usable)
    await private_server.deploy(acme(provider))
    await all_succeed([early])
    await until(lambda: client.count(tenant="t", status="SUCCEEDED"))


async def test_on_temporal_cloud_the_advice_is_clouds_own(
    private_server, provider, may_not_register
):
    temporal = (await private_server.deploy(acme(provider), worker=False)).temporal
    loopback = temporal.service_client.config
    # Those of release 0.1 are there already.
    old = [f"Sluicegate{name}" for name in ("Status", "Handler", "Provider", "Tenant")]
    command = [find_program("temporal"), "operator", "search-attribute", "create"]
    command += [word for name in old for word in ("--name", name, "--type", "Keyword")]
    adding = await asyncio.create_subprocess_exec(*command, "--address", private_server.address)
    assert await adding.wait() == 0

    async def usable():
        with contextlib.suppress(RPCError):
            return await temporal.count_workflows("SluicegateTenant = '-'")

    await until(usable)
    for settings in (
        {"target_host": "documents.a1b2c.tmprl.cloud:7233"},
        {"target_host": "us-east-1.aws.api.temporal.io:7233"},
        {"tls": TLSConfig(domain="documents.a1b2c.tmprl.cloud")},
    ):
        # The connection is made already, so the calls still go to the test's own server.
        temporal.service_client.config = replace(loopback, **settings)
        with pytest.raises(ConfigError, match=r"Account, SluicegateFirstRun.*web UI") as refusal:
            await register_search_attributes(temporal)
        assert str(refusal.value).splitlines()[-1].strip() == (
            "tcld namespace search-attributes add --namespace default "
            "--search-attribute SluicegateAccount=Keyword "
            "--search-attribute SluicegateFirstRun=Bool"
        )
