"""How OpenAI and Anthropic word their batch APIs."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, ClassVar
from urllib.parse import parse_qsl

from sluicegate.testing.batches import BatchEntry, Line, SimulatedBatches, StoredFile
from sluicegate.testing.chat_protocols import Anthropic, OpenAi, Protocol
from sluicegate.testing.faults import Faults
from sluicegate.testing.http import Reply, Request
from sluicegate.testing.log import RequestEntry

_CUSTOM_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_PART = re.compile(rb'; name="([^"]*)"(?:; filename="([^"]*)")?')


def route_batches(
    batches: SimulatedBatches, request: Request
) -> tuple[Faults, Callable[[RequestEntry], Reply]] | None:
    """The faults that a request meets, and what carries it out. None if it is of another API."""
    openai, anthropic, id = _OpenAi(batches, request), _Anthropic(batches, request), ""
    path = request.path.partition("?")[0].removeprefix("/v1")
    api = anthropic if path.startswith("/messages/") else openai
    act: Callable[[str], Reply]
    match request.method, path.removeprefix("/messages").split("/")[1:]:
        case "POST", ["batches"]:
            faults, act = batches.on_create, api.create
        case "GET", ["batches"]:
            faults, act = batches.on_list, api.list_batches
        case "GET", ["batches", id]:
            faults, act = batches.on_poll, api.poll
        case "POST", ["batches", id, "cancel"]:
            faults, act = batches.on_cancel, api.cancel
        case "GET", ["batches", id, "results"] if api is anthropic:
            faults, act = batches.on_download, anthropic.results
        case "DELETE", ["batches", id] if api is anthropic:
            faults, act = batches.on_delete, anthropic.delete
        case "POST", ["files"]:
            faults, act = batches.on_upload, openai.upload
        case "GET", ["files"]:
            faults, act = batches.on_list, openai.list_files
        case "GET", ["files", id, "content"]:
            faults, act = batches.on_download, openai.content
        case "DELETE", ["files", id]:
            faults, act = batches.on_delete, openai.delete
        case _:
            return None

    def carry_out(entry: RequestEntry) -> Reply:
        batches.catch_up()
        api.entry, entry.job_id = entry, id or None
        try:
            return act(id)
        except _Refusal as refusal:
            return Reply(refusal.args[0], api.protocol.error(*refusal.args))
        except (ValueError, KeyError, TypeError) as error:
            return Reply(400, api.protocol.error(400, f"the request is malformed: {error!r}"))

    return faults, carry_out


class _Refusal(Exception):
    """Its arguments are a status and a message."""


class _Api(ABC):
    """Answers one request. Each route is given the id in its path, if that has one."""

    protocol: ClassVar[Protocol]
    cursor: ClassVar[str]
    entry: RequestEntry

    def __init__(self, batches: SimulatedBatches, request: Request) -> None:
        self._batches = batches
        self._request = request

    @abstractmethod
    def create(self, _: str) -> Reply: ...

    @abstractmethod
    def _shown(self, batch: BatchEntry) -> dict[str, Any]: ...

    @abstractmethod
    def _worded(self, batch: BatchEntry, line: Line) -> dict[str, Any]: ...

    def poll(self, id: str) -> Reply:
        return Reply(200, self._shown(self._batch(id)))

    def cancel(self, id: str) -> Reply:
        if not (batch := self._batch(id)).running:
            raise _Refusal(400, "the batch has ended")
        self._batches.end(batch, "cancelled")
        return Reply(200, self._shown(batch))

    def list_batches(self, _: str) -> Reply:
        own = [b for b in reversed(self._batches.created) if b.protocol is self.protocol]
        query = dict(parse_qsl(self._request.path.partition("?")[2]))
        start = [b.id for b in own].index(query[self.cursor]) + 1 if self.cursor in query else 0
        rest, limit = [b for b in own[start:] if not b.deleted], int(query.get("limit", 20))
        page = [self._shown(batch) for batch in rest[:limit]]
        last = page[-1]["id"] if page else None
        return Reply(200, {"data": page, "last_id": last, "has_more": len(rest) > limit})

    def _batch(self, id: str) -> BatchEntry:
        for batch in self._batches.held:
            if batch.id == id and batch.protocol is self.protocol:
                return batch
        raise _Refusal(404, "no such batch")

    def _new(self, requests: list[tuple[str, Any]], labels: dict[str, Any]) -> BatchEntry:
        ids = {custom_id for custom_id, _ in requests if _CUSTOM_ID.fullmatch(custom_id)}
        if not requests or len(ids) < len(requests):
            raise _Refusal(400, "a batch needs requests, each with a valid custom_id of its own")
        id = f"batch_{len(self._batches.created) + 1}"
        return BatchEntry(id, self.protocol, requests, self.entry.api_key, labels)

    def _file_of(self, batch: BatchEntry, lines: list[Line]) -> bytes:
        texts = (json.dumps(self._worded(batch, x)) if x.custom_id else '{"cus' for x in lines)
        return "".join(f"{text}\n" for text in texts).encode()


class _OpenAi(_Api):
    protocol = OpenAi()
    cursor = "after"

    def upload(self, _: str) -> Reply:
        # The standard library's parser would take seconds over a large file.
        boundary = f"\r\n--{self._request.headers.get_boundary()}".encode()
        fields, name = {}, b""
        for part in (b"\r\n" + self._request.body).split(boundary):
            head, _blank, content = part.partition(b"\r\n\r\n")
            if named := _PART.search(head):
                fields[named[1].decode()], name = content, named[2] or name
        lasts = int(fields.get("expires_after[seconds]", 0)) or None
        file = self._batches.store(name.decode(), fields["purpose"].decode(), fields["file"])
        file.expires_after = lasts
        return Reply(200, _shown_file(file))

    def list_files(self, _: str) -> Reply:
        files = [_shown_file(file) for file in reversed(self._batches.files.values())]
        return Reply(200, {"data": files, "has_more": False})

    def content(self, id: str) -> Reply:
        return Reply(200, self._file(id).content, {"Content-Type": "application/jsonl"})

    def delete(self, id: str) -> Reply:
        del self._batches.files[self._file(id).id]
        return Reply(200, {"id": id, "deleted": True})

    def create(self, _: str) -> Reply:
        asked = json.loads(self._request.body)
        labels = {key: asked[key] for key in ("input_file_id", "endpoint", "completion_window")}
        lines = map(json.loads, self._file(asked["input_file_id"]).content.splitlines())
        requests = [(line["custom_id"], line["body"]) for line in lines]
        batch = self._new(requests, labels | {"metadata": asked.get("metadata")})
        accepted = self._shown(batch) | {"status": "validating"}
        if not self._batches.has_room(batch):
            self.entry.over_limit, batch.status = "queue", "failed"
            message = "Enqueued token limit reached"
            batch.errors = [{"code": "token_limit_exceeded", "message": message, "line": None}]
        self._batches.start(batch)
        return Reply(200, accepted)

    def _file(self, id: str) -> StoredFile:
        if id not in self._batches.files:
            raise _Refusal(404, "no such file")
        return self._batches.files[id]

    def _shown(self, batch: BatchEntry) -> dict[str, Any]:
        if not batch.running and "output_file_id" not in batch.labels:
            for kind, good in (("output", True), ("error", False)):
                lines = [line for line in batch.lines if (line.status == 200) is good]
                name, content = f"{batch.id}_{kind}.jsonl", self._file_of(batch, lines)
                file = self._batches.store(name, "batch_output", content) if lines else None
                batch.labels[f"{kind}_file_id"] = file and file.id
        total = 0 if batch.errors else len(batch.requests)
        return {
            "id": batch.id,
            "object": "batch",
            "status": batch.status,
            "created_at": int(batch.created),
            "request_counts": {
                "total": total,
                "completed": batch.succeeded,
                "failed": batch.errored,
            },
            "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
            **batch.labels,
        }

    def _worded(self, batch: BatchEntry, line: Line) -> dict[str, Any]:
        if line.status is None:
            error = {"code": f"batch_{batch.status}", "message": "This request was not executed."}
            return {"custom_id": line.custom_id, "response": None, "error": error}
        response = {"status_code": line.status, "body": line.body}
        return {"custom_id": line.custom_id, "response": response, "error": None}


def _shown_file(file: StoredFile) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "filename": file.name,
        "purpose": file.purpose,
        "bytes": len(file.content),
        "created_at": int(file.created),
    }


class _Anthropic(_Api):
    protocol = Anthropic()
    cursor = "after_id"

    def create(self, _: str) -> Reply:
        asked = json.loads(self._request.body)["requests"]
        batch = self._new([(each["custom_id"], each["params"]) for each in asked], {})
        if not self._batches.has_room(batch):
            self.entry.over_limit = "queue"
            error = self.protocol.error(429, "Rate limit reached for requests in the queue")
            return Reply(429, error, {"retry-after": "1"})
        self._batches.start(batch)
        return Reply(200, self._shown(batch))

    def results(self, id: str) -> Reply:
        batch = self._ended(id)
        return Reply(200, self._file_of(batch, batch.lines), {"Content-Type": "application/jsonl"})

    def delete(self, id: str) -> Reply:
        self._ended(id).deleted = True
        return Reply(200, {"id": id, "type": "message_batch_deleted"})

    def _ended(self, id: str) -> BatchEntry:
        if (batch := self._batch(id)).running:
            raise _Refusal(400, "the batch has not ended")
        return batch

    def _shown(self, batch: BatchEntry) -> dict[str, Any]:
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        if batch.running:
            counts["processing"] = len(batch.requests)
        else:
            counts |= {"succeeded": batch.succeeded, "errored": batch.errored}
            counts[_unattempted(batch)] = len(batch.requests) - batch.done
        url = f"http://{self._request.headers['Host']}/v1/messages/batches/{batch.id}/results"
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "in_progress" if batch.running else "ended",
            "created_at": f"{datetime.fromtimestamp(batch.created, UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
            "request_counts": counts,
            "results_url": None if batch.running else url,
        }

    def _worded(self, batch: BatchEntry, line: Line) -> dict[str, Any]:
        result: dict[str, Any] = {"type": _unattempted(batch)}
        if line.status == 200:
            result = {"type": "succeeded", "message": line.body}
        elif line.status:
            result = {"type": "errored", "error": line.body}
        return {"custom_id": line.custom_id, "result": result}


def _unattempted(batch: BatchEntry) -> str:
    return "canceled" if batch.status == "cancelled" else "expired"
