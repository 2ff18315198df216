"""A submit-and-poll service with limits of its own, for tests to run against."""

import base64
import json
import math
import random
import secrets
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Self
from urllib.parse import parse_qs

from pydantic import BaseModel, Field, ValidationError

from sluicegate.model.errors import BadInput, describe_invalid
from sluicegate.model.limits import parse_rate
from sluicegate.testing.batch_protocols import route_batches
from sluicegate.testing.batches import SimulatedBatches
from sluicegate.testing.callbacks import Caller
from sluicegate.testing.chat import PRICES, SimulatedChat
from sluicegate.testing.chat_protocols import Anthropic, OpenAi, Protocol
from sluicegate.testing.faults import Faults
from sluicegate.testing.http import Listener, Reply, Request
from sluicegate.testing.log import JobEntry, Log, RequestEntry


class _JobParams(BaseModel):
    """The parameters that shape a job. Any others are only logged and echoed."""

    seconds: Annotated[float, Field(ge=0)] | None = None
    fail: bool = False
    result_bytes: Annotated[int, Field(ge=0)] = 0


class _RateLimit:
    def __init__(self, rate: str | Sequence[str] | None) -> None:
        self._windows = [(int(w.amount), w.seconds) for w in parse_rate(rate or ())]
        self._admitted: list[float] = []

    def admit(self, at: float) -> bool:
        # Threads may get here out of order, so the windows that hold later arrivals count too.
        times = self._admitted
        place = bisect_right(times, at)
        times.insert(place, at)
        for limit, seconds in self._windows:
            for last in range(max(place, limit), len(times)):
                if times[last] - times[last - limit] < seconds:
                    del times[place]
                    return False
        return True


class SimulatedProvider:
    """Serves `POST /jobs`, `GET /jobs/{id}` and `DELETE /jobs/{id}` on loopback.

    A job lasts `job_seconds`, or its own `seconds` parameter; None means until `finish`.
    `POST /answer` is a direct call, which stays open for as long as its job lasts.
    So are `POST /chat/completions` and `POST /messages`, which `chat` answers.
    `batches` serves both vendors' batch APIs.
    """

    def __init__(
        self,
        rate: str | Sequence[str] | None = None,
        concurrency: int | None = None,
        account_concurrency: int | None = None,
        job_seconds: float | None = 0.0,
        reply_seconds: float = 0.0,
        *,
        poll_rate: str | Sequence[str] | None = None,
        api_keys: Collection[str] | None = None,
        cancellable: bool = False,
        idempotent: bool = False,
        findable: bool = False,
        separate_result: bool = False,
        direct: bool = False,
        callbacks: bool = False,
        usage: Mapping[str, str | Callable[[dict[str, Any]], Any]] | None = None,
        port: int = 0,
    ) -> None:
        self.concurrency = concurrency
        self.account_concurrency = account_concurrency
        self.job_seconds = job_seconds
        self.reply_seconds = reply_seconds
        self.api_keys = api_keys
        self.cancellable = cancellable
        self.idempotent = idempotent
        self.findable = findable
        self.separate_result = separate_result
        self.direct = direct
        self.callbacks = callbacks
        self.usage = dict(usage or {})
        """For each unit, the parameter that says how much a job uses, or a function of them all."""
        self.log = Log()
        self._port = port
        self.on_submit, self.on_poll, self.on_cancel = Faults(), Faults(), Faults()
        self.on_find, self.on_result, self.on_callback = Faults(), Faults(), Faults()
        self._key_expiries: dict[str | None, float] = {}
        self._rate, self._poll_rate = _RateLimit(rate), _RateLimit(poll_rate)
        self._jobs: dict[str, JobEntry] = {}
        self._jobs_by_key: dict[str | None, JobEntry] = {}
        self._jobs_by_reference: dict[str | None, list[JobEntry]] = {}
        self._running: list[JobEntry] = []
        self._lock = threading.Condition()
        self._caller = Caller(self._lock, self.log, self.on_callback)
        self.chat = SimulatedChat(self._lock, self.log)
        self.batches = SimulatedBatches(self._lock, self.chat)
        self._closed = False

    def __enter__(self) -> Self:
        self._listener = Listener(self._answer, self._port)
        self.up()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()
        self._caller.close()
        self.batches.close()
        with self._lock:
            self._closed = True
            self._lock.notify_all()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._listener.port}"

    def handler(self, provider: str = "acme", **overrides: Any) -> dict[str, Any]:
        """Return a `[handlers.x]` table that speaks to this provider."""
        table: dict[str, Any] = {"provider": provider, "base_url": self.url}
        table |= self._direct_call() if self.direct else self._job_calls()
        if self.idempotent:
            table["idempotency_header"] = "Idempotency-Key"
        if self.usage:
            reported = {unit: f"body.usage.{unit}" for unit in self.usage}
            table["call" if self.direct else "poll"]["usage"] = reported
        return table | overrides

    def chat_handler(
        self, preset: str = "openai-chat", provider: str = "acme", **overrides: Any
    ) -> dict[str, Any]:
        """Return a table for a chat preset that speaks to this provider, at its prices."""
        table = {"preset": preset, "provider": provider, "base_url": self.url}
        if preset == "openai-chat":
            table["token_limit_counts"] = "larger"
        return table | {"defaults": {"model": "simulated"}, "prices": {"usd": PRICES}} | overrides

    def _direct_call(self) -> dict[str, Any]:
        picks = {"job_id": "body.id", "result": "body.output", "error": "body.message"}
        return {"call": {"path": "/answer", **picks}}

    def _job_calls(self) -> dict[str, Any]:
        table: dict[str, Any] = {
            "poll_interval": "100ms",
            "submit": {"path": "/jobs", "job_id": "body.id"},
            "poll": {
                "path": "/jobs/{job_id}",
                "status": "body.state",
                "succeeded": ["done"],
                "failed": ["error"],
                "result": "body.output",
                "error": "body.message",
            },
        }
        if self.cancellable:
            table["cancel"] = {"method": "DELETE", "path": "/jobs/{job_id}"}
        if self.callbacks:
            table["callback"] = {"headers": {"X-Callback": "{callback_url}"}, "job_id": "body.id"}
        if self.separate_result:
            table["poll"]["result_path"] = "/jobs/{job_id}/result"
        if self.findable:
            table["submit"]["headers"] = {"X-Reference": "{idempotency_key}"}
            table["find"] = {
                "path": "/jobs",
                "query": {"reference": "{idempotency_key}"},
                "job_id": "body.jobs[0].id",
            }
        return table

    def finish(self, name: str | None = None, *, error: str | None = None) -> None:
        """End the running job of this name, or all running jobs. With `error`, they fail."""
        with self._lock:
            jobs = [job for job in self._running if job.running and name in (None, job.name)]
            if name is not None and not jobs:
                raise LookupError(f"no job named {name!r} is running, only {self.log.running}")
            for job in jobs:
                _end(job, error)
            self._lock.notify_all()

    def issue_key(self, seconds: float = math.inf) -> str:
        """Return a new key that works for `seconds`. From now on, a request needs a valid key."""
        key = f"key-{secrets.token_hex(8)}"
        with self._lock:
            self._key_expiries[key] = time.monotonic() + seconds
        return key

    def expire_keys(self) -> None:
        """Refuse every key that has been issued so far."""
        with self._lock:
            self._key_expiries = dict.fromkeys(self._key_expiries, 0)

    def calm(self) -> None:
        """Forget the faults of every kind of request."""
        for faults in (self.on_submit, self.on_poll, self.on_result, self.on_find, self.on_cancel):
            faults.clear()
        self.on_callback.clear()
        self.batches.calm()

    def down(self) -> None:
        """Cut all connections and refuse new ones. Jobs go on."""
        self._listener.close()
        self._listener = Listener(self._answer, self._listener.port)

    def up(self) -> None:
        self._listener.serve()

    def _answer(self, request: Request) -> Reply | None:
        entry = RequestEntry(
            request.at,
            api_key=request.headers.get("Authorization", "").removeprefix("Bearer ") or None,
            idempotency_key=request.headers.get("Idempotency-Key"),
            reference=request.headers.get("X-Reference"),
            callback_url=request.headers.get("X-Callback"),
        )
        if batch_route := route_batches(self.batches, request):
            entry.api_key = entry.api_key or request.headers.get("X-Api-Key")
            entry.params = {"request": f"{request.method} {request.path}"}
            return self._serve(entry, self.batches.requests, *batch_route)
        match request.method, request.path.partition("?")[0].split("/"):
            case "POST", ["", "jobs"]:
                entry.params = _read_params(request.body)
                return self._serve(entry, self.log.submits, self.on_submit, self._submit)
            case "POST", ["", "answer"]:
                entry.params = _read_params(request.body)
                return self._call(entry)
            case "POST", [*_, "chat", "completions"]:
                return self._chat(OpenAi(), entry, request)
            case "POST", [*_, "messages"]:
                return self._chat(Anthropic(), entry, request)
            case "POST", ["", "chat"]:
                try:
                    self.chat.set(**_read_params(request.body))
                except BadInput as error:
                    return Reply(400, {"message": str(error)})
                return Reply(200, {})
            case "POST", ["", "keys"]:
                seconds = _read_params(request.body).get("seconds", math.inf)
                if not isinstance(seconds, int | float):
                    return Reply(400, {"message": "seconds must be a number"})
                return Reply(200, {"key": self.issue_key(seconds)})
            case "GET", ["", "jobs"] if self.findable:
                entry.reference = parse_qs(request.path.partition("?")[2]).get("reference", [""])[0]
                if jobs := self._jobs_by_reference.get(entry.reference):
                    entry.params, entry.job_id = jobs[0].params, jobs[0].id
                return self._serve(entry, self.log.finds, self.on_find, self._find)
            case "GET", ["", "jobs", job_id]:
                route = self.log.polls, self.on_poll, self._poll
            case "GET", ["", "jobs", job_id, "result"] if self.separate_result:
                route = self.log.results, self.on_result, self._result
            case "DELETE", ["", "jobs", job_id]:
                route = self.log.cancels, self.on_cancel, self._cancel
            case _:
                return Reply(404, {"message": "no such path"})
        entry.job_id = job_id
        if job_id in self._jobs:
            entry.params = self._jobs[job_id].params
        return self._serve(entry, *route)

    def _serve(
        self,
        entry: RequestEntry,
        entries: list[RequestEntry],
        faults: Faults,
        carry_out: Callable[[RequestEntry], Reply],
    ) -> Reply | None:
        with self._lock:
            reply: Reply | None = Reply(401, {"message": "bad API key"})
            job = self._jobs.get(entry.job_id or "")
            fault = faults.take(entry, job)
            if self._accepts(entry.api_key) and (fault is None or fault.takes_effect):
                reply = carry_out(entry)
            if fault and fault.ends_job_as and job:
                job.error, job.failed_as = f"the job is {fault.ends_job_as}", fault.ends_job_as
                job.end = min(job.end, time.monotonic())
            if job and not job.running:  # A cancel or a fault may just have ended it.
                self._lock.notify_all()
            if fault:
                reply = fault.reply
            entry.status = reply.status if reply else None
            entries.append(entry)
        faults.wait_for_release()
        if self.reply_seconds:
            time.sleep(self.reply_seconds)
        return reply

    def _call(self, entry: RequestEntry) -> Reply | None:
        """Start a job as a submit does, and keep the request open until the job has ended."""
        reply = self._serve(entry, self.log.submits, self.on_submit, self._submit)
        job = self._jobs.get(entry.job_id or "")
        if job is None or reply != Reply(200, {"id": job.id}):
            return reply
        return Reply(200, {"id": job.id} | self._outcome(job)) if self._outlast(job) else None

    def _chat(self, protocol: Protocol, entry: RequestEntry, request: Request) -> Reply | None:
        entry.params = _read_params(request.body)
        entry.api_key = entry.api_key or request.headers.get("X-Api-Key")
        entry.idempotency_key = None  # Neither vendor honours one.
        answer = partial(self.chat.serve, protocol, self._submit)
        reply = self._serve(entry, self.log.submits, self.on_submit, answer)
        job = self._jobs.get(entry.job_id or "")
        return reply if job is None or reply is None or self._outlast(job) else None

    def _outlast(self, job: JobEntry) -> bool:
        """Wait until the job has ended. False if the provider is closed first."""
        with self._lock:
            while job.running and not self._closed:
                self._lock.wait(min(job.end - time.monotonic(), threading.TIMEOUT_MAX))
        return not self._closed

    def _accepts(self, key: str | None) -> bool:
        if self.api_keys is None and not self._key_expiries:
            return True
        return key in (self.api_keys or ()) or time.monotonic() < self._key_expiries.get(key, 0)

    def _submit(self, entry: RequestEntry) -> Reply:
        if not self._rate.admit(entry.at):
            return _refuse(entry, "rate")
        job = self._jobs_by_key.get(entry.idempotency_key)
        if job is None:
            try:
                wanted = _JobParams.model_validate({"seconds": self.job_seconds} | entry.params)
            except ValidationError as error:
                return Reply(400, {"message": describe_invalid(error)})
            if limit := self._full(entry.account):
                return _refuse(entry, limit)
            job = self._start(entry, wanted)
        entry.job_id = job.id
        return Reply(200, {"id": job.id})

    def _full(self, account: str | None) -> str | None:
        self._running = [job for job in self._running if job.running]
        if self.concurrency is not None and len(self._running) >= self.concurrency:
            return "concurrency"
        if account is None or self.account_concurrency is None:
            return None
        used = sum(job.account == account for job in self._running)
        return "account_concurrency" if used >= self.account_concurrency else None

    def _start(self, entry: RequestEntry, wanted: _JobParams) -> JobEntry:
        now = time.monotonic()
        job = JobEntry(
            f"j{len(self._jobs) + 1}",
            start=now,
            end=math.inf if wanted.seconds is None else now + wanted.seconds,
            error="the job failed, as asked" if wanted.fail else None,
            params=entry.params,
            reference=entry.reference,
            api_key=entry.api_key,
            callback_url=entry.callback_url,
            usage={
                unit: source(entry.params) if callable(source) else entry.params.get(source)
                for unit, source in self.usage.items()
            },
        )
        self._jobs_by_reference.setdefault(job.reference, []).append(job)
        self._jobs[job.id] = job
        self._running.append(job)
        self.log.jobs.append(job)
        if self.callbacks and job.callback_url:
            self._caller.expect(job)
        if self.idempotent and entry.idempotency_key:
            self._jobs_by_key[entry.idempotency_key] = job
        return job

    def _poll(self, entry: RequestEntry) -> Reply:
        if not self._poll_rate.admit(entry.at):
            return _refuse(entry, "poll_rate")
        if not (job := self._jobs.get(entry.job_id or "")):
            return Reply(404, {"message": "no such job"})
        if job.running:
            return Reply(200, {"state": "running"})
        outcome = self._outcome(job)
        if self.separate_result:
            outcome.pop("output", None)
        return Reply(200, outcome)

    def _outcome(self, job: JobEntry) -> dict[str, Any]:
        used = {"usage": job.usage} if job.usage else {}
        if job.error:
            return {"state": job.failed_as, "message": job.error, **used}
        return {"state": "done", "output": self.result_of(job), **used}

    def _result(self, entry: RequestEntry) -> Reply:
        job = self._jobs.get(entry.job_id or "")
        if job is None or job.running or job.error:
            return Reply(404, {"message": "no such result"})
        return Reply(200, {"output": self.result_of(job)})

    def _find(self, entry: RequestEntry) -> Reply:
        jobs = self._jobs_by_reference.get(entry.reference, [])
        return Reply(200, {"jobs": [{"id": job.id} for job in jobs]})

    def _cancel(self, entry: RequestEntry) -> Reply:
        if not self.cancellable:
            return Reply(405, {"message": "jobs cannot be canceled"})
        if not (job := self._jobs.get(entry.job_id or "")):
            return Reply(404, {"message": "no such job"})
        if job.running:
            _end(job, "canceled")
        return Reply(200, {})

    @staticmethod
    def result_of(job: JobEntry) -> dict[str, Any]:
        """A job's output: its parameters, plus `result_bytes` random characters as `data`."""
        if not (size := _JobParams.model_validate(job.params).result_bytes):
            return job.params or {"job": job.id}  # An empty output would count as none.
        noise = base64.b64encode(random.Random(job.id).randbytes(size * 3 // 4 + 1))
        return job.params | {"data": noise[:size].decode()}


def _read_params(body: bytes) -> dict[str, Any]:
    try:
        params = json.loads(body)
    except ValueError:
        return {}
    return params if isinstance(params, dict) else {}


def _refuse(entry: RequestEntry, limit: str) -> Reply:
    entry.over_limit = limit
    return Reply(429, {"message": f"over the {limit} limit"}, {"Retry-After": "1"})


def _end(job: JobEntry, error: str | None) -> None:
    job.error = error or job.error
    job.end = time.monotonic()
