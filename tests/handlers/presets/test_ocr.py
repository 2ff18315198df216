"""What is particular to each OCR preset."""

import pytest

from sluicegate import File, InvalidTask
from sluicegate.handlers.contract import Failed, Running, Throttled
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.store.blobs import MAX_RESULT
from tests.handlers.presets.peer import Peer
from tests.handlers.presets.protocols.common import TEXT
from tests.handlers.stub import KEY, Answer, load, submit


@pytest.mark.parametrize(
    ("preset", "body"),
    [("baidu-ocr", {"error_code": 282000}), ("mineru", {"code": -10001})],
)
async def test_an_internal_error_inside_http_200_is_unknown(preset, body, serve, ctx):
    peer = Peer(preset, serve)
    peer.on_submit(body)
    with pytest.raises(UnexpectedReply):
        await peer.submit(ctx)


@pytest.mark.parametrize(
    ("preset", "body"),
    [
        ("mineru", {"code": -60023}),
        *[("baidu-ocr", {"error_code": n}) for n in (216100, 216101, 216102, 216103, 216110)],
    ],
)
async def test_a_refusal_inside_http_200_fails_the_task(preset, body, serve, ctx):
    peer = Peer(preset, serve)
    peer.on_submit(body)
    assert isinstance(await peer.submit(ctx), Failed)


async def test_azure_gets_its_features_joined_with_commas(serve, ctx):
    peer = Peer("azure-ocr", serve)
    options = {"features": ["barcodes", "formulas"]}
    await submit(peer.handler, peer.speaks.params | {"options": options}, ctx)
    assert peer.api.requests[0].target.endswith("&features=barcodes%2Cformulas")


async def test_azures_layout_is_dropped_where_it_would_cost_the_text(serve, ctx):
    peer = Peer("azure-ocr", serve)
    result = {"content": TEXT, "pages": ["x" * MAX_RESULT]}
    peer.on_poll({"status": "succeeded", "analyzeResult": result})
    assert (await peer.poll(ctx)).result.model_dump() == {"text": TEXT, "files": [], "raw": None}


@pytest.mark.parametrize(("page", "usage"), [({"width": 8.5}, {"pages": 3}), ({}, {})])
async def test_azure_reports_the_pages_of_what_has_real_ones(serve, ctx, page, usage):
    peer = Peer("azure-ocr", serve)
    peer.on_poll({"status": "succeeded", "analyzeResult": {"content": TEXT, "pages": [page] * 3}})
    assert ((await peer.poll(ctx)).usage or {}) == usage


async def test_datalab_may_put_the_result_behind_a_signed_link(serve, ctx):
    peer = Peer("datalab", serve)
    peer.store.routes["GET /signed"] = {"success": True, "markdown": TEXT}
    peer.on_poll({"status": "complete", "success": True, "result_url": f"{peer.store.url}/signed"})
    assert (await peer.poll(ctx)).result.text == TEXT
    assert KEY not in str(peer.store.requests[0].headers)


async def test_datalabs_page_limit_throttles_a_submit_but_ends_a_job(serve, ctx):
    peer = Peer("datalab", serve)
    over = Answer({"detail": "Page rate limit exceeded. Try fewer pages."}, 429)
    peer.on_submit(over)
    peer.on_poll(over)
    with pytest.raises(Throttled):
        await peer.submit(ctx)
    failed = await peer.poll(ctx)
    assert isinstance(failed, Failed)
    assert "Page rate limit" in failed.message


async def test_a_datalab_job_that_has_not_succeeded_yet_is_still_running(serve, ctx):
    peer = Peer("datalab", serve)
    peer.on_poll({"status": "processing", "success": False, "progress_percent": 40})
    assert await peer.poll(ctx) == Running(progress=40, provider_status="processing")


async def test_docling_may_report_the_failure_only_in_the_result(serve, ctx):
    peer = Peer("docling", serve)
    errors = [{"error_message": "not a PDF"}]
    peer.on("GET /v1/result/j1", {"document": {"md_content": None}, "errors": errors})
    assert "without a result: not a PDF" in (await peer.poll(ctx)).message


@pytest.mark.parametrize("statuses", [("success", "partial_success"), ("partial_success", None)])
async def test_a_document_that_docling_has_read_in_part_fails_with_its_text(serve, ctx, statuses):
    peer, errors = Peer("docling", serve), [{"error_message": "page 3 timed out"}]
    peer.on("GET /v1/status/poll/j1", {"task_status": statuses[0]})
    document = {"md_content": TEXT}
    peer.on("GET /v1/result/j1", {"document": document, "status": statuses[1], "errors": errors})

    failed = await peer.poll(ctx)

    assert (failed.code, failed.partial_result.text) == ("truncated", TEXT)
    assert failed.message.endswith("page 3 timed out")


async def test_a_503_from_docling_may_follow_a_queued_job(serve, ctx):
    peer = Peer("docling", serve)
    peer.on_submit(Answer({"detail": "Server is busy"}, 503, {"Retry-After": "1"}))
    with pytest.raises(UnexpectedReply):
        await peer.submit(ctx)


@pytest.mark.parametrize("preset", ["datalab", "mineru"])
def test_a_local_file_may_be_as_large_as_the_provider_allows(preset):
    handler = load({"preset": preset})
    handler.check_size(File(path="scan.pdf", size=200_000_000))
    with pytest.raises(InvalidTask, match="at most 200,000,000"):
        handler.check_size(File(path="scan.pdf", size=200_000_001))
