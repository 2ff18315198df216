"""The shape of a provider's side of the wire, and what several providers share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from io import BytesIO
from zipfile import ZipFile

from tests.handlers.stub import KEY, Answer

PDF = b"%PDF-1.7 \x00\xff scan"
TEXT = "# 发票\n\nTotal: 17"
LATER = {"Retry-After": "7"}


@dataclass(kw_only=True)
class Direct:
    """A provider that answers in one request."""

    params: dict
    submit: str
    sent: dict
    accepted: object
    result: object
    throttled: Answer
    expired: Answer
    rejected: Answer
    job_id: str = "j1"
    auth: tuple = ("Authorization", f"Bearer {KEY}")
    headers: dict = field(default_factory=dict)
    more: dict = field(default_factory=dict)
    empty: object = None
    """The reply that reports success without a result, unless the result has its own request."""


@dataclass(kw_only=True)
class Protocol(Direct):
    """A provider whose jobs are polled."""

    poll: str
    state: Callable
    """The reply to a poll, given a status."""
    running: list
    succeeded: object
    failed: object
    lost: object = field(default_factory=lambda: Answer({"message": "no such task"}, 404))
    cancel: str | None = None


def files():
    """What a storage host, which is not the provider's API, serves."""
    archive = BytesIO()
    with ZipFile(archive, "w") as zipped:
        zipped.writestr("layout.json", "{}")
        zipped.writestr("full.md", TEXT)
    return {
        "GET /scan.pdf": Answer(PDF, headers={"Content-Type": "application/pdf"}),
        "GET /out.md": Answer(TEXT.encode(), headers={"Content-Type": "application/octet-stream"}),
        "GET /fox.mp4": Answer(b"frames", headers={"Content-Type": "video/mp4"}),
        "GET /out.json": Answer(b"{}"),
        "GET /out.zip": Answer(archive.getvalue()),
    }


def gitee(output, **particular):
    return Protocol(
        accepted={"task_id": "j1", "status": "waiting"},
        poll="GET /task/j1",
        state=lambda status: {"task_id": "j1", "status": status},
        running=["waiting", "in_progress"],
        succeeded={"status": "success", "output": output},
        empty={"status": "success", "output": {}},
        failed={"status": "failure", "output": {"error": {"code": 500, "message": "it broke"}}},
        throttled=Answer({"error": {"message": "too many tasks"}}, 429, LATER),
        expired=Answer({"error": {"message": "token expired"}}, 401),
        rejected=Answer({"error": {"message": "bad input"}}, 400),
        cancel="POST /task/j1/cancel",
        **particular,
    )
