"""LlamaParse's tiers, and finding a job in its list."""

from dataclasses import replace
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

import pytest

from sluicegate.handlers import OcrRequest
from sluicegate.handlers.http.replies import UnexpectedReply
from tests.handlers.presets.peer import Peer
from tests.handlers.presets.protocols.common import TEXT
from tests.handlers.stub import Answer, load


@pytest.fixture
def peer(serve):
    return Peer("llamaparse", serve)


def job(id, key):
    return {"id": id, "user_metadata": key and {"sluicegate_key": key}}


def listing(*pages):
    def answer(request):
        number = int(parse_qs(urlsplit(request.target).query).get("page_token", [0])[0])
        more = number + 1 < len(pages)
        return {"items": pages[number], "next_page_token": str(number + 1) if more else None}

    return answer


def find(peer, ctx):
    return peer.handler.find(OcrRequest(**peer.speaks.params), ctx)


async def test_a_job_is_found_on_a_later_page_by_the_tag_that_was_sent(peer, ctx):
    await peer.submit(ctx)
    sent = {"id": "j1", "user_metadata": peer.api.requests[0].body["user_metadata"]}
    peer.on("GET /parse", listing([job("a", None), job("b", "once-10")], [sent]))
    assert peer.handler.can_find
    assert (await find(peer, ctx)).job_id == "j1"


@pytest.mark.parametrize("pages", [[[]], [[job("a", None)], [job("b", "another")]]])
async def test_the_end_of_the_list_shows_that_there_is_no_job(peer, ctx, pages):
    peer.on("GET /parse", listing(*pages))
    assert await find(peer, ctx) is None
    assert len(peer.api.requests) == len(pages)


@pytest.mark.parametrize(
    "answer",
    [{"items": [], "next_page_token": "more"}, {"jobs": []}, Answer({"items": []}, 404)],
    ids=["endless", "another shape", "error"],
)
async def test_a_list_that_was_not_read_to_its_end_shows_nothing(peer, ctx, answer):
    peer.on("GET /parse", answer)
    with pytest.raises(UnexpectedReply):
        await find(peer, ctx)


def test_the_look_up_can_be_turned_off():
    assert not load({"preset": "llamaparse", "find": False}).can_find


async def test_the_fast_tier_is_asked_for_plain_text(peer, ctx):
    def completed(request):
        text = {"text_full": TEXT} if request.target.endswith("?expand=text_full") else {}
        return peer.speaks.state("COMPLETED", tier="fast") | text

    peer.on_poll(completed)
    assert (await peer.poll(ctx)).result.text == TEXT


async def test_only_jobs_since_the_task_are_listed(peer, ctx):
    peer.on("GET /parse", listing([]))
    assert await find(peer, replace(ctx, not_before=datetime(2027, 1, 2, 12, tzinfo=UTC))) is None
    query = parse_qs(urlsplit(peer.api.requests[0].target).query)
    assert query["created_at_on_or_after"] == ["2027-01-02T11:00:00+00:00"]


async def test_an_upload_can_be_found_but_is_never_taken_to_have_no_job(peer, ctx):
    upload = OcrRequest(file="scan.pdf", model="agentic")
    peer.on("GET /parse", listing([job("j1", ctx.idempotency_key)]))
    assert (await peer.handler.find(upload, ctx)).job_id == "j1"
    peer.on("GET /parse", listing([job("j1", None)]))
    with pytest.raises(UnexpectedReply, match="upload"):
        await peer.handler.find(upload, ctx)


async def test_credits_are_asked_for_and_reported(peer, ctx):
    def completed(request):
        usage = {"credits": 7.5} if request.target.endswith("?expand=usage") else None
        return peer.speaks.state("COMPLETED", usage=usage) | {"markdown_full": TEXT}

    peer.on_poll(completed)
    assert (await peer.poll(ctx)).usage == {"credits": 7.5}
