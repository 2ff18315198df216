"""The handler that a `[handlers.x]` table describes."""

import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from tempfile import TemporaryFile
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ConfigDict

from sluicegate.handlers.bodies import TooLarge
from sluicegate.handlers.contract import (
    AccountRejected,
    Context,
    Failed,
    Handler,
    Job,
    NoResult,
    NotSent,
    Running,
    Submitted,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.fetch import FetchRefused, download
from sluicegate.handlers.http import lookups
from sluicegate.handlers.http.endpoint import Endpoint, Files
from sluicegate.handlers.http.expressions import mismatch
from sluicegate.handlers.http.jobs import (
    job_values,
    named_job,
    poll_url,
    why_no_job,
    with_built_ins,
)
from sluicegate.handlers.http.jobs import last_segment as last_segment
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.http.results import Collector
from sluicegate.handlers.http.statuses import Meaning, meaning
from sluicegate.handlers.http.tables import HttpTable, Submit
from sluicegate.handlers.http.templates import Values, fill
from sluicegate.handlers.media import MediaRequest, OcrRequest, VideoRequest
from sluicegate.model.errors import InvalidTask
from sluicegate.model.records import ErrorCode

_NO_SUCH_MODEL = re.compile(
    r"(unknown|no such|invalid|unsupported)[ _]model\b"
    r"|model.{0,80}?(not[ _]?(found|exist)|retired)",
    re.IGNORECASE,
)
_BEFORE_THE_TASK = {"task_id": "id", "idempotency_key": "key"}
"""Stand-ins for checking a request whose task does not exist yet."""


class JsonParams(BaseModel):
    """Any JSON object."""

    model_config = ConfigDict(extra="allow")


@dataclass(frozen=True)
class Prepared:
    """Parameters, with the files that their submit uploads."""

    params: BaseModel
    files: Files


_MODELS: dict[str, type[BaseModel]] = {"json": JsonParams, "ocr": OcrRequest, "video": VideoRequest}


class HttpHandler(Handler[Any]):
    single_request = True

    def __init__(self, key: str, table: HttpTable, *, allow_private: bool):
        self.key = key
        self.table = table
        self.idempotent = table.idempotency_header is not None
        self.units = (*self.units, *table.poll.usage)
        self._allow_private = allow_private
        self._endpoint = Endpoint(table, allow_private)

    @property
    def params_model(self) -> type[BaseModel]:
        return _MODELS[self.table.request]

    @property
    def can_find(self) -> bool:
        return self.table.find is not None

    def adapt(self, values: dict[str, Any]) -> Submit:
        """Return the submit call for these values. A preset may rewrite either, or refuse."""
        return self.table.submit

    def read_text(self, response: httpx.Response) -> str | None:
        """Return the body of a result whose `result_format` is text."""
        return response.text

    def check(self, params: BaseModel) -> None:
        if self.table.find:
            try:
                lookups.check_reference(self.table.find, _BEFORE_THE_TASK | self.stored(params))
            except ValueError as error:
                raise InvalidTask(f"handler {self.key!r} cannot send this: {error}") from None
        if not self.table.prepare:
            self._submit_request(params, {})
        elif isinstance(params, MediaRequest):
            # The hook will sign the keys. What it makes of plain JSON cannot be foreseen.
            urls = {
                url: f"https://signed.invalid/{quote(key)}"
                for field, url in params.key_fields.items()
                if (key := getattr(params, field))
            }
            self._submit_request(params.model_copy(update=urls), {})

    async def prepare(self, params: BaseModel, ctx: Context) -> Any:
        self._submit_request(params, {}, ctx)
        submit = self.table.submit
        if not submit.upload:
            return params
        files: dict[str, Any] = {}
        prepared = Prepared(params, files)
        values = with_built_ins(self.table.defaults | self._given(params), ctx)
        for field, url in fill(submit.upload, values).items():
            # No call marks the end of an attempt, so the file lives as long as its holder.
            file = TemporaryFile()  # noqa: SIM115
            weakref.finalize(prepared, file.close)
            try:
                fetched = await download(
                    str(url),
                    file,
                    max_bytes=submit.max_upload_bytes,
                    allow_private=self._allow_private,
                )
            except (FetchRefused, TooLarge) as error:
                raise InvalidTask(f"cannot fetch the upload {field!r}: {error}") from None
            name = values.get("file_name") or last_segment(url) or field
            files[field] = (str(name), file, fetched.content_type)
        return prepared

    async def submit(self, params: Any, ctx: Context) -> Submitted | Succeeded | Failed:
        prepared = params if isinstance(params, Prepared) else Prepared(params, {})
        try:
            request = self._submit_request(prepared.params, prepared.files, ctx)
        except InvalidTask as error:
            raise NotSent(str(error)) from None
        if header := self.table.idempotency_header:
            request.headers[header] = quote(ctx.idempotency_key, safe="/:")
        reply = await self._endpoint.send(request, ctx)
        if reply.response.is_success and not reply.listed(self.table.errors):
            return await self._accepted(reply, ctx)
        return self._refused(reply)

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed | NoResult:
        poll = self.table.poll
        reply, status = await self._ask(job, ctx)
        if status is None:
            return Failed(f"the provider does not know the job: {reply}", ErrorCode.JOB_LOST)
        label, warning = reply.excerpt(status), None
        unlisted = f"the status {label!r} is not in poll.succeeded, poll.failed or poll.running"
        match its_meaning := meaning(status, poll):
            case Meaning.SUCCEEDED:
                return await self._collect(reply, label, job_values(job, poll, ctx), ctx)
            case Meaning.FAILED | Meaning.LOST:
                message = reply.words(poll.error) or f"the provider reports {label!r}: {reply}"
                code = ErrorCode.JOB_LOST if its_meaning is Meaning.LOST else None
                return Failed(message, code, label, usage=reply.usage(poll.usage))
            case Meaning.SEEMS_FAILED:
                message = reply.words(poll.error) or f"the provider reports {label!r}"
                return Failed(
                    f"{message}; {unlisted}, and was taken for the end: {reply}", None, label
                )
            case Meaning.SEEMS_SUCCEEDED:
                # The result is probably there, and `retry` fetches it once the table is corrected.
                return NoResult(f"{unlisted}, and was taken for the end: {reply}", label)
            case Meaning.UNKNOWN:
                warning = f"{unlisted}, so the job is taken to be running"
        progress = reply.pick(poll.progress)
        return Running(
            progress=progress if isinstance(progress, int | float) else None,
            retry_after=reply.retry_after,
            provider_status=label,
            warning=warning,
        )

    async def find(self, params: BaseModel, ctx: Context) -> Submitted | None:
        values = with_built_ins(self.stored(params), ctx)
        return await lookups.find(self.table, self._endpoint, values, ctx)

    async def probe(self, ctx: Context) -> None:
        await lookups.probe(self.table, self._endpoint, ctx)

    def file_headers(self, url: httpx.URL, ctx: Context) -> Mapping[str, str] | None:
        return self._endpoint.key_header(ctx) if self._endpoint.trusts(url) else None

    async def cancel(self, job: Job, ctx: Context) -> None:
        if not (cancel := self.table.cancel):
            return
        if cancel.when:
            reply, status = await self._ask(job, ctx)
            if status is None:
                raise UnexpectedReply(f"the provider does not know the job to cancel: {reply}")
            if status.casefold() not in cancel.when:
                return
        request = self._endpoint.build(cancel, job_values(job, self.table.poll, ctx))
        reply = await self._endpoint.follow(request, ctx)
        # A job that the provider does not know may only be late, so that cancel is repeated.
        refusal = reply.refusal(self.table.errors)
        if refusal != "rejected" and (refusal or not reply.response.is_success):
            raise reply.error("the cancel failed", self.table.errors)

    def stored(self, params: BaseModel) -> dict[str, Any]:
        """The parameters as they are before any hook has run."""
        given = params.model_dump(mode="json", exclude_none=True)
        options = params.options if isinstance(params, MediaRequest) else {}
        return self.table.defaults | options | given

    def _given(self, params: BaseModel) -> dict[str, Any]:
        if not isinstance(params, MediaRequest):
            return params.model_dump(mode="json")
        for field, url in params.key_fields.items():
            if getattr(params, field) and not getattr(params, url):
                raise InvalidTask(
                    f"{field}: handler {self.key!r} needs a `prepare` hook that turns it into {url}"
                )
        fields = params.model_dump(exclude_none=True, exclude={"options", *params.key_fields})
        return params.options | fields

    def _submit_request(
        self, params: BaseModel, files: Files, ctx: Context | None = None
    ) -> httpx.Request:
        given = self._given(params)
        values = self.table.defaults | given
        try:
            call = self.adapt(values)
            usable = call.placeholders | {"file_name"}
            if call.body is not None and (unused := values.keys() - usable):
                raise ValueError(
                    f"it cannot honour {', '.join(sorted(unused))}; "
                    f"it takes {', '.join(sorted(call.placeholders))}"
                )
            body = {name: value for name, value in values.items() if name not in call.upload}
            values = with_built_ins(values, ctx) if ctx else _BEFORE_THE_TASK | values
            if missing := call.upload.keys() - fill(call.upload, values).keys():
                raise ValueError(f"the upload {min(missing)!r} needs {call.upload[min(missing)]}")
            return self._endpoint.build(call, values, body=body, files=files)
        except (ValueError, httpx.InvalidURL) as error:
            raise InvalidTask(f"handler {self.key!r} cannot send this: {error}") from None

    async def _accepted(self, reply: Reply, ctx: Context) -> Submitted | Succeeded | Failed:
        submit, poll = self.table.submit, self.table.poll
        job, status = named_job(reply, submit, poll), reply.word(poll.status)
        label = status and reply.excerpt(status)
        if job:
            return replace(job, provider_status=label, retry_after=reply.retry_after)
        inline = not (poll.result_path or poll.result_url) and "result" in poll.model_fields_set
        if inline and label and meaning(label, poll) is Meaning.SUCCEEDED:
            answer = await self._collect(reply, label, with_built_ins({}, ctx), ctx)
            # Without a place for a result, "success" may only mean that a job was created.
            fits = not mismatch(poll.result, reply.document | {"poll": reply.document})
            if isinstance(answer, NoResult):
                if fits:
                    return Failed(answer.message, ErrorCode.NO_RESULT, label)
            elif fits or not poll.allow_empty:
                return answer
        reason = why_no_job(reply, "submit", submit, poll)
        raise UnexpectedReply(f"the reply to the submit holds no job id, since {reason}: {reply}")

    def _refused(self, reply: Reply) -> Failed:
        table, response = self.table, reply.response
        # To a repeated idempotency key, 409 says that the first request is still at work.
        repeated = response.status_code == 409 and (table.idempotency_header or table.idempotent)
        match refusal := reply.refusal(table.errors):
            case "throttled":
                raise Throttled(str(reply), retry_after=reply.retry_after)
            case "account_rejected":
                raise AccountRejected(
                    str(reply) if reply.key_sent else f"{reply.why_no_key}: {reply}"
                )
            case "lost" if response.is_server_error:
                pass  # That says how the provider answers about jobs, not that it created none.
            case "rejected" | "lost" if not repeated:
                no_path = response.status_code in (404, 405, 410) and not (
                    refusal == "rejected" and reply.listed(table.errors)
                )
                no_model = _NO_SUCH_MODEL.search(str(reply).rpartition(" (")[0])
                advice = "; check base_url, submit.path and the model's name" * no_path
                return Failed(f"{reply}{advice}", misconfigured=no_path or bool(no_model))
        if response.is_redirect:
            raise UnexpectedReply(
                f"the submit was redirected, and is never sent twice; check base_url and "
                f"submit.path: {reply}"
            )
        raise UnexpectedReply(f"the reply does not say whether a job was created: {reply}")

    async def _ask(self, job: Job, ctx: Context) -> tuple[Reply, str | None]:
        """Poll once. The status is None if the provider does not know the job."""
        poll, errors = self.table.poll, self.table.errors
        request = self._endpoint.build(poll, job_values(job, poll, ctx), url=poll_url(job, poll))
        reply = await self._endpoint.follow(request, ctx)
        status = reply.word(poll.status) if reply.response.is_success else None
        refusal = reply.refusal(errors)
        # Beside a listed status, a code is about the job and not about this poll.
        if status is not None and (not refusal or poll.lists(status)):
            return reply, status
        if refusal == "lost":
            return reply, None
        if refusal or not reply.response.is_success:
            raise reply.error("the poll failed", errors)
        raise UnexpectedReply(f"{reply.lacks('poll.status', poll.status)}: {reply}")

    async def _collect(
        self, polled: Reply, status: str, values: Values, ctx: Context
    ) -> Succeeded | Failed | NoResult:
        request = self.params_model
        model = request.result_model if issubclass(request, MediaRequest) else None
        collector = Collector(
            self.table, self._endpoint, self.read_text, model, polled, values, ctx
        )
        answer = await collector.collect(status)
        if isinstance(answer, NoResult):
            return answer
        return replace(answer, usage=polled.usage(self.table.poll.usage))
