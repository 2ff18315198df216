"""A caller's mistake is refused by name, and a submit that may have been taken says so."""

import pytest
from temporalio.service import RPCError, RPCStatusCode

from sluicegate import BadInput, Unavailable, Unconfirmed
from sluicegate.client.starting import in_doubt
from sluicegate.model.errors import StorageError
from tests.tasks import acme
from tests.web.support import open_to_tenants, refusal, served


async def test_an_argument_of_the_wrong_kind_changes_nothing(deploy, provider):
    client = await deploy(acme(provider), worker=False)
    await client.upload(b"a scan", "a.png", tenant="ann")
    with pytest.raises(BadInput, match="the tenant must be text"):
        client.for_tenant(17)
    for call, complaint in [
        (lambda: client.delete_uploads("0s", tenant=""), "the tenant is empty"),
        (lambda: client.get(17), "the id must be text"),
        (lambda: client.for_tenant("ann").submit("ocr", {}, id=17), "id: "),
        (lambda: client.retry("a", may_pay_twice="false"), "may_pay_twice: "),
        (lambda: anext(client.cancel_many(tenant="ann", status=[])), "status: it is empty"),
        (lambda: client.set_tenants({}, replace="false"), "replace: "),
        (lambda: client.map("ocr", [{"a": 1}], may_pay_twice="false"), "must be a bool"),
        (lambda: client.map("ocr", [{"a": 1}], max_usage=5), "max_usage must be a str"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            await call()
    assert await client.delete_uploads("0s") == 1


@pytest.mark.parametrize("call", ["start_workflow_execution", "describe_workflow_execution"])
async def test_a_submit_without_an_id_is_never_called_safe_to_repeat(
    deploy, provider, monkeypatch, call
):
    client = await deploy(acme(provider, open_to_tenants()), worker=False)
    await client.submit("ocr", {})
    service = client.temporal.workflow_service
    answered = getattr(service, call)

    async def lost(request, **options):
        reply = await answered(request, **options)
        if "/task/" in str(request):
            raise RPCError("the reply was lost", RPCStatusCode.UNAVAILABLE, b"")
        return reply

    monkeypatch.setattr(service, call, lost)
    async with served(client) as site:
        for given, code in (({}, "unconfirmed"), ({"id": "a"}, "unavailable")):
            reply = await site.operator.post("/v1/tasks", json={"handler": "ocr"} | given)
            assert refusal(reply) == (503, code)
        reply = await (await site.tenant("ann")).post("/v1/tasks", json={"handler": "ocr"})
        assert "with the id" in reply.text
    if call == "start_workflow_execution":
        with pytest.raises(Unconfirmed, match="may have been created"):
            await client.for_tenant("ann").submit("ocr", {})
        with pytest.raises(Unavailable) as named:
            await client.for_tenant("ann").submit("ocr", {}, id="b")
        assert not isinstance(named.value, Unconfirmed)


def test_a_submit_that_fails_at_the_storage_is_in_no_doubt():
    with pytest.raises(StorageError), in_doubt("x", given=None):
        raise StorageError("the bucket does not answer")
