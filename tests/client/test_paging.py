import pytest
from temporalio.service import RPCError, RPCStatusCode, WorkflowService

from sluicegate import BadInput
from sluicegate.client.paging import _cursor
from sluicegate.testing import until
from tests.tasks import acme, submit


async def pages(view, limit, between=None, **filters):
    found, cursor = [], None
    while True:
        page = await view.page(limit=limit, cursor=cursor, **filters)
        found.append([task.id for task in page.tasks])
        if not (cursor := page.next_cursor):
            return found
        if between:
            await between()


async def test_pages_are_the_list_in_pieces(deploy, provider, monkeypatch):
    client = await deploy(acme(provider))
    for n in range(24):
        # The index ignores case, so it finds more than a filter by prefix takes.
        id = f"x{n}" if n in (1, 2, 3, 13, 22) else f"X{n}"
        await client.for_tenant(f"t{n % 2}").submit("ocr", {}, id=id, delay="1h")

    async def counts(number):
        return await client.count(status="PENDING_SUBMIT") == number

    await until(lambda: counts(24))
    for view, start in ((client, "t1/"), (client.for_tenant("t1"), "")):
        for filters in ({}, *({"id_prefix": start + letter} for letter in "xXy")):
            whole = [task.id async for task in view.list(**filters)]
            for limit in (1, 2, 5, 24, 1000):
                pieces = [whole[start : start + limit] for start in range(0, len(whole), limit)]
                assert await pages(view, limit, **filters) in (pieces, [*pieces, []])

    # A filter that matches little ends its page early, and still loses nothing. Here Temporal
    # gives one run for each page, so that a few runs stand for thousands.
    async def short_pages(service, request, send=WorkflowService.list_workflow_executions, **how):
        request.page_size = min(request.page_size, 1)
        return await send(service, request, **how)

    with monkeypatch.context() as patch:
        patch.setattr(WorkflowService, "list_workflow_executions", short_pages)
        short = await pages(client, 1000, id_prefix="t1/x")
    assert len(short) > 2
    assert [id for page in short for id in page] == ["t1/x13", "t1/x3", "t1/x1"]

    # New tasks shift no page.
    whole, added = [task.id async for task in client.list()], []

    async def add_one():
        added.append(await submit(client, f"new-{len(added)}", delay="1h"))
        await until(lambda: counts(24 + len(added)))

    assert await pages(client, 10, add_one) == [whole[:10], whole[10:20], whole[20:]]

    cursor = (await client.page(limit=1)).next_cursor
    made_up = map(_cursor, (b"junk", b"[1]", b'{"CloseTime": "x"}', b" " * 5000 + b"{}"))
    for damaged in (cursor[:-3], cursor[1:], "é", "AAAAAA", "5", *made_up):
        with pytest.raises(BadInput, match="cursor"):
            await client.page(cursor=damaged)
    for limit in (0, 1001):
        with pytest.raises(BadInput, match="1 to 1,000"):
            await client.page(limit=limit)


async def test_a_made_up_cursor_is_named_although_temporal_is_busy(deploy, provider, monkeypatch):
    client = await deploy(acme(provider))

    async def busy(service, request, send=WorkflowService.list_workflow_executions, **how):
        if request.next_page_token and not how.get("retry"):
            raise RPCError("too many searches", RPCStatusCode.RESOURCE_EXHAUSTED, b"")
        return await send(service, request, **how)

    monkeypatch.setattr(WorkflowService, "list_workflow_executions", busy)
    with pytest.raises(BadInput, match="cursor"):
        await client.page(cursor=_cursor(b"junk"))
