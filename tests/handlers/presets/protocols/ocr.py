"""OCR providers, written from their material and not from our presets."""

from tests.handlers.presets.protocols.common import LATER, PDF, TEXT, Protocol, gitee
from tests.handlers.stub import KEY, Answer


def gitee_ocr(api, store):
    return gitee(
        {"segments": [{"content": part} for part in TEXT.split("\n\n")]},
        params={"url": f"{store}/scan.pdf"},
        submit="POST /async/documents/parse",
        sent={"model": "PaddleOCR-VL", "output_format": "md", "file": ("scan.pdf", PDF)},
        result={"text": TEXT, "files": []},
    )


def baidu_ocr(api, store):
    def error(code, message, headers=()):
        return Answer(
            {"error_code": code, "error_msg": message, "result": "null"}, 200, dict(headers)
        )

    def state(status, **rest):
        return {"error_code": 0, "result": {"task_id": "j1", "status": status, **rest}}

    path = "/rest/2.0/brain/online/v2/paddle-vl-parser/task"
    links = {"markdown_url": f"{store}/out.md", "parse_result_url": f"{store}/out.json"}
    return Protocol(
        params={"url": f"{store}/scan.pdf?sig=a&b", "options": {"merge_tables": True}},
        submit=f"POST {path}",
        sent={
            "file_url": f"{store}/scan.pdf?sig=a&b",
            "file_name": "scan.pdf",
            "merge_tables": "true",
        },
        headers={"Content-Type": "application/x-www-form-urlencoded"},
        accepted={"error_code": 0, "result": {"task_id": "j1"}},
        poll=f"POST {path}/query",
        state=state,
        running=["pending", "processing", "running"],
        succeeded=lambda request: request.body == {"task_id": "j1"} and state("success", **links),
        result={"text": TEXT, "files": list(links.values())},
        empty=state("success"),
        failed=state("failed", task_error="it broke"),
        throttled=error(18, "Open api qps request limit reached", LATER),
        expired=error(111, "Access token expired"),
        rejected=error("216201", "bad input"),
        lost=error("282007", "task not exist"),
    )


def mineru(api, store):
    def state(status, **rest):
        return {"code": 0, "data": {"task_id": "j1", "state": status, "err_msg": "", **rest}}

    return Protocol(
        params={"url": f"{store}/scan.pdf", "pages": "1-3", "language": "ch"},
        submit="POST /extract/task",
        sent={
            "url": f"{store}/scan.pdf",
            "model_version": "vlm",
            "page_ranges": "1-3",
            "language": "ch",
        },
        accepted={"code": 0, "data": {"task_id": "j1"}},
        poll="GET /extract/task/j1",
        state=state,
        running=["pending", "running", "converting"],
        succeeded=state("done", full_zip_url=f"{store}/out.zip"),
        result={"text": TEXT, "files": [f"{store}/out.zip"]},
        empty=state("done"),
        failed=state("failed", err_msg="it broke"),
        throttled=Answer({"code": -60009, "msg": "queue full"}, 200, LATER),
        expired=Answer({"success": False, "msgCode": "A0211", "msg": "token expired"}),
        rejected=Answer({"code": "-60005", "msg": "bad input"}),
        lost={"code": -60012, "msg": "no such task"},
    )


def azure_ocr(api, store):
    model = "/documentintelligence/documentModels/prebuilt-read"
    location = f"{api}{model}/analyzeResults/j1?api-version=2024-11-30"
    return Protocol(
        params={"url": f"{store}/scan.pdf", "pages": "1-3"},
        auth=("Ocp-Apim-Subscription-Key", KEY),
        submit=f"POST {model}:analyze?api-version=2024-11-30&pages=1-3",
        sent={"urlSource": f"{store}/scan.pdf"},
        accepted=Answer(status=202, headers={"Operation-Location": location, "Retry-After": "0"}),
        job_id=location,
        poll=f"GET {model}/analyzeResults/j1",
        state=lambda status: {"status": status},
        running=["notStarted", "running"],
        succeeded={"status": "succeeded", "analyzeResult": {"content": TEXT, "pages": []}},
        result={"text": TEXT, "files": []},
        empty={"status": "succeeded"},
        failed={"status": "failed", "error": {"code": "InvalidRequest", "message": "it broke"}},
        throttled=Answer({"error": {"code": "429"}}, 429, LATER),
        expired=Answer({"error": {"code": "401", "message": "key expired"}}, 401),
        rejected=Answer({"error": {"code": "InvalidRequest", "message": "bad input"}}, 400),
    )


def llamaparse(api, store):
    def state(status, **rest):
        return {"job": {"id": "j1", "status": status, "tier": "agentic", **rest}}

    def completed(request):
        expanded = request.target.endswith("?expand=markdown_full")
        return state("COMPLETED") | {"markdown_full": TEXT if expanded else None}

    return Protocol(
        params={"url": f"{store}/scan.pdf", "model": "agentic", "pages": "1-3", "language": "de"},
        submit="POST /parse",
        sent={
            "source_url": f"{store}/scan.pdf",
            "tier": "agentic",
            "version": "latest",
            "page_ranges": {"target_pages": "1-3"},
            "processing_options": {"ocr_parameters": {"languages": ["de"]}},
            "processing_control": {"job_failure_conditions": {"allowed_page_failure_ratio": 1e-4}},
            "user_metadata": {"sluicegate_key": "once-1"},
        },
        accepted={"id": "j1", "project_id": "p", "status": "PENDING"},
        poll="GET /parse/j1",
        state=state,
        running=["PENDING", "RUNNING"],
        succeeded=completed,
        result={"text": TEXT, "files": []},
        empty=state("COMPLETED"),
        failed=state("FAILED", error_message="it broke"),
        throttled=Answer({"detail": "Too many requests"}, 429, LATER),
        expired=Answer({"detail": "key expired"}, 401),
        rejected=Answer({"detail": [{"msg": "bad input"}]}, 422),
        cancel="POST /parse/j1/cancel",
    )


def datalab(api, store):
    return Protocol(
        params={"url": f"{store}/scan.pdf", "pages": "1-3,10", "model": "fast"},
        auth=("X-Api-Key", KEY),
        submit="POST /convert",
        sent={
            "file_url": f"{store}/scan.pdf",
            "output_format": "markdown",
            "mode": "fast",
            "page_range": "0-2,9",
        },
        accepted={"success": True, "request_id": "j1", "request_check_url": f"{api}/convert/j1"},
        poll="GET /convert/j1",
        state=lambda status: {"status": status, "success": None, "markdown": None},
        running=["processing"],
        succeeded={"status": "complete", "success": True, "markdown": TEXT, "error": None},
        result={"text": TEXT, "files": []},
        empty={"status": "complete", "success": True, "markdown": None},
        failed={"status": "complete", "success": False, "error": "it broke"},
        throttled=Answer({"detail": "Not queued"}, 503, LATER),
        expired=Answer({"detail": "key expired"}, 401),
        rejected=Answer({"success": False, "error": "bad input", "request_id": "r"}),
    )


def docling(api, store):
    def state(status, **rest):
        return {"task_id": "j1", "task_type": "convert", "task_status": status, **rest}

    return Protocol(
        params={"url": f"{store}/scan.pdf", "pages": "2-5", "language": "de"},
        auth=("X-Api-Key", KEY),
        submit="POST /v1/convert/source/async",
        sent={
            "sources": [{"kind": "http", "url": f"{store}/scan.pdf"}],
            "target": {"kind": "inbody"},
            "options": {
                "to_formats": ["md"],
                "pipeline": "standard",
                "page_range": [2, 5],
                "ocr_lang": ["de"],
                "image_export_mode": "placeholder",
            },
        },
        accepted=state("pending", task_position=1),
        poll="GET /v1/status/poll/j1",
        state=state,
        running=["pending", "started"],
        succeeded=state("success"),
        more={"GET /v1/result/j1": {"document": {"md_content": TEXT}, "status": "success"}},
        result={"text": TEXT, "files": []},
        failed=state("failure", error_message="it broke"),
        throttled=Answer({"detail": "slow down"}, 429, LATER),
        expired=Answer({"detail": "key expired"}, 401),
        rejected=Answer({"detail": [{"msg": "bad input"}]}, 422),
    )


def mineru_server(api, store):
    def state(status, **file):
        return {"job_id": "j1", "status": status, "files": [{"name": "scan.pdf", **file}]}

    def error(status, code, message, headers=()):
        return Answer({"error": {"code": code, "message": message}}, status, dict(headers))

    return Protocol(
        params={"url": f"{store}/scan.pdf", "model": "flash"},
        submit="POST /v1/parse/jobs",
        sent={
            "files": [{"source": {"type": "url", "url": f"{store}/scan.pdf"}, "page_range": ""}],
            "tier": "flash",
            "output_formats": ["markdown"],
        },
        accepted=Answer(state("queued"), 202),
        poll="GET /v1/parse/jobs/j1",
        state=state,
        running=["queued", "running"],
        succeeded=state("completed", output_files={"markdown": {"file_id": "f1", "bytes": 19}}),
        more={"GET /v1/files/f1/content": Answer(TEXT.encode())},
        result={"text": TEXT, "files": []},
        empty=state("completed", output_files=None),
        failed=state("failed", error={"code": "parse_failed", "message": "it broke"}),
        throttled=error(503, "server_shutting_down", "Server is shutting down", LATER),
        expired=error(401, "invalid_api_key", "key expired"),
        rejected=error(503, "quality_tier_unavailable", "bad input"),
        cancel="DELETE /v1/parse/jobs/j1",
    )
