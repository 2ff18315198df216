"""The simulated provider's batches: their lines, their queue and their faults."""

import random
import threading
import time
from dataclasses import dataclass, field
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from sluicegate.testing.chat import Settings, Share, SimulatedChat, input_tokens
from sluicegate.testing.chat_protocols import Protocol
from sluicegate.testing.faults import Faults
from sluicegate.testing.log import JobEntry, RequestEntry

Status = Literal["in_progress", "completed", "expired", "cancelled", "failed"]


class _Settings(Settings):
    seconds: Annotated[float, Field(ge=0)] | None = 0
    expiries: Share = 0
    done_at_expiry: Share = 0.5
    queue_requests: Annotated[int, Field(ge=0)] | None = None
    queue_tokens: Annotated[int, Field(ge=0)] | None = None
    errors: Share = 0
    error_status: Annotated[int, Field(ge=400, lt=600)] = 500
    missing: Share = 0
    repeated: Share = 0
    unknown: Share = 0
    unreadable: Share = 0


class Line(NamedTuple):
    """A line of a batch's results."""

    custom_id: str | None
    """None if the line is unreadable."""
    status: int | None
    """None if its request was never attempted."""
    body: dict[str, Any]


@dataclass
class StoredFile:
    id: str
    name: str
    purpose: str
    content: bytes = field(repr=False)
    expires_after: int | None = None
    created: float = field(default_factory=time.time)


@dataclass
class BatchEntry:
    id: str
    protocol: Protocol
    requests: list[tuple[str, dict[str, Any]]] = field(repr=False)
    """Each one's `custom_id` and body."""
    api_key: str | None
    labels: dict[str, Any]
    """What the vendor repeats of the request that created it, such as its `metadata`."""
    at: float = field(default_factory=time.monotonic)
    created: float = field(default_factory=time.time)
    status: Status = "in_progress"
    succeeded: int = 0
    errored: int = 0
    tokens: int = 0
    lines: list[Line] = field(default_factory=list, repr=False)
    errors: list[dict[str, Any]] = field(default_factory=list)
    """Why it has failed as a whole."""
    deleted: bool = False

    @property
    def running(self) -> bool:
        return self.status == "in_progress"

    @property
    def done(self) -> int:
        return self.succeeded + self.errored


class SimulatedBatches:
    def __init__(self, lock: threading.Condition, chat: SimulatedChat) -> None:
        self.created: list[BatchEntry] = []
        """Every batch, the oldest first, deleted ones too."""
        self.files: dict[str, StoredFile] = {}
        """The files that it still holds, by id."""
        self.requests: list[RequestEntry] = []
        self.on_upload, self.on_create, self.on_poll = Faults(), Faults(), Faults()
        self.on_list, self.on_download = Faults(), Faults()
        self.on_cancel, self.on_delete = Faults(), Faults()
        self._lock = lock
        self._chat = chat
        self._settings = _Settings()
        self._chance = random.Random(0)
        self._file_numbers = count(1)
        self._timed: dict[str, tuple[float, float]] = {}
        """For each batch that ends by itself, its seconds and the share that it will finish."""
        self._timers: list[threading.Timer] = []

    @property
    def held(self) -> list[BatchEntry]:
        """The batches that have not been deleted."""
        return [batch for batch in self.created if not batch.deleted]

    @property
    def running(self) -> list[BatchEntry]:
        return [batch for batch in self.created if batch.running]

    def set(self, /, **changes: Any) -> None:
        """Change these settings from now on, and keep the others. Raises `BadInput`."""
        with self._lock:
            self._settings = self._settings.changed(changes)

    def advance(self, share: float, id: str | None = None) -> None:
        """Answer the lines of a running batch, or of all, until this share of them is done."""
        with self._lock:
            for batch in self._chosen(id):
                self._work(batch, share)

    def finish(self, share: float = 1, id: str | None = None) -> None:
        """As `advance`, and then end. A batch that has lines left expires."""
        with self._lock:
            for batch in self._chosen(id):
                self._work(batch, share)
                self.end(batch, "completed" if batch.done == len(batch.requests) else "expired")

    def fail(self, code: str, lines: list[int] | None = None, id: str | None = None) -> None:
        """Fail a running batch of OpenAI's, or all, and blame these lines. The first is 1."""
        with self._lock:
            for batch in self._chosen(id):
                error: dict[str, Any] = {"code": code, "message": f"simulated {code}"}
                batch.errors = [error | {"line": line} for line in lines or ()] or [error]
                self.end(batch, "failed")

    def calm(self) -> None:
        for faults in vars(self).values():
            if isinstance(faults, Faults):
                faults.clear()

    def close(self) -> None:
        for timer in self._timers:
            timer.cancel()

    # The protocols call the following under the provider's lock.

    def store(self, name: str, purpose: str, content: bytes) -> StoredFile:
        file = StoredFile(f"file-{next(self._file_numbers)}", name, purpose, content)
        self.files[file.id] = file
        return file

    def has_room(self, batch: BatchEntry) -> bool:
        settings, queued = self._settings, [*self.running, batch]
        if settings.queue_tokens is not None:
            batch.tokens = sum(input_tokens(body) for _, body in batch.requests)
            if sum(each.tokens for each in queued) > settings.queue_tokens:
                return False
        waiting = sum(len(each.requests) - each.done for each in queued)
        return settings.queue_requests is None or waiting <= settings.queue_requests

    def start(self, batch: BatchEntry) -> None:
        settings = self._settings
        self.created.append(batch)
        if batch.running and settings.seconds is not None:
            share = settings.done_at_expiry if self._happens(settings.expiries) else 1
            self._timed[batch.id] = settings.seconds, share
            # A batch is billed whether or not anybody asks about it.
            timer = threading.Timer(settings.seconds, self.catch_up)
            timer.daemon = True
            timer.start()
            self._timers.append(timer)

    def catch_up(self) -> None:
        """Answer the lines that are due. A batch works through them at an even pace."""
        with self._lock:
            for batch in self.running:
                if batch.id in self._timed:
                    seconds, share = self._timed[batch.id]
                    if (age := time.monotonic() - batch.at) >= seconds:
                        self.finish(share, batch.id)
                    else:
                        self._work(batch, share * age / seconds)

    def end(self, batch: BatchEntry, status: Status) -> None:
        if status != "failed":
            for custom_id, _ in batch.requests[batch.done :]:
                self._deliver(batch, Line(custom_id, None, {}))
        self._chance.shuffle(batch.lines)
        batch.status = status

    def _chosen(self, id: str | None) -> list[BatchEntry]:
        batches = [batch for batch in self.running if id in (None, batch.id)]
        if id is not None and not batches:
            raise LookupError(f"no batch with the id {id!r} is running")
        return batches

    def _work(self, batch: BatchEntry, share: float) -> None:
        for place in range(batch.done, int(len(batch.requests) * min(share, 1))):
            custom_id, params = batch.requests[place]
            if self._happens(self._settings.errors):
                status = self._settings.error_status
                body = batch.protocol.error(status, f"simulated {status}")
            else:
                now, id = time.monotonic(), f"{batch.id}-{place}"
                job = JobEntry(
                    id, now, now, params=params, reference=custom_id, api_key=batch.api_key
                )
                status, body = self._chat.serve_line(batch.protocol, job)
            batch.succeeded += status == 200
            batch.errored += status != 200
            self._deliver(batch, Line(custom_id, status, body))

    def _deliver(self, batch: BatchEntry, line: Line) -> None:
        settings = self._settings
        if not self._happens(settings.missing):
            batch.lines += [line] * (1 + self._happens(settings.repeated))
        if self._happens(settings.unknown):
            batch.lines.append(line._replace(custom_id=f"unknown-{len(batch.lines)}"))
        if self._happens(settings.unreadable):
            batch.lines.append(line._replace(custom_id=None))

    def _happens(self, share: float) -> bool:
        return self._chance.random() < share
