"""The handler that a `[handlers.x]` table describes."""

import weakref
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import httpx
from pydantic import BaseModel, ConfigDict, ValidationError

from sluicegate.handlers.contract import (
    AccountRejected,
    Context,
    Failed,
    Handler,
    Job,
    NotSent,
    Running,
    Submitted,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.fetch import FetchRefused, TooLarge, download
from sluicegate.handlers.http.endpoint import Endpoint, Files
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.http.tables import BUILT_IN, Call, HttpTable, Submit
from sluicegate.handlers.http.templates import Values, fill
from sluicegate.handlers.media import MediaRequest, OcrRequest, VideoRequest
from sluicegate.model.errors import InvalidTask, describe_invalid
from sluicegate.model.records import ErrorCode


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
        self._submit_request(params, {})
        submit = self.table.submit
        if not submit.upload:
            return params
        files: dict[str, Any] = {}
        prepared = Prepared(params, files)
        values = self.table.defaults | self._given(params)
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
            except FetchRefused as error:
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
        if reply.response.is_success and (outcome := self._accepted(reply)):
            return outcome
        # To a repeated idempotency key, 409 says that the first request is still at work.
        repeated = reply.response.status_code == 409 and (header or self.table.idempotent)
        match reply.refusal(self.table.errors):
            case "throttled":
                raise Throttled(str(reply), retry_after=reply.retry_after)
            case "account_rejected":
                raise AccountRejected(str(reply))
            case "rejected" | "lost" if not repeated:
                return Failed(str(reply))
        raise UnexpectedReply(f"the reply to the submit holds no job id: {reply}")

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed:
        poll = self.table.poll
        reply = await self._ask(job, ctx)
        status = reply.word(poll.status) if reply.response.is_success else None
        if status is None:
            if reply.refusal(self.table.errors) == "lost":
                return Failed(f"the provider does not know the job: {reply}", ErrorCode.JOB_LOST)
            raise self._unexpected("the reply to the poll holds no status", reply)
        if status.casefold() in poll.succeeded:
            try:
                return Succeeded(await self._collect(job, reply, ctx), status)
            except TooLarge as error:
                return Failed(str(error), ErrorCode.RESULT_TOO_LARGE, status)
        if status.casefold() in poll.failed + poll.lost:
            message = reply.excerpt(reply.pick(poll.error) or f"the provider reports {status!r}")
            return Failed(
                message, ErrorCode.JOB_LOST if status.casefold() in poll.lost else None, status
            )
        progress = reply.pick(poll.progress)
        return Running(
            progress=progress if isinstance(progress, int | float) else None,
            retry_after=reply.retry_after,
            provider_status=reply.excerpt(status),
        )

    async def find(self, params: BaseModel, ctx: Context) -> Submitted | None:
        assert self.table.find
        values = {name: getattr(ctx, name) for name in BUILT_IN} | self._given(params)
        reply = await self._endpoint.follow(self._endpoint.build(self.table.find, values), ctx)
        if not (reply.response.is_success and "body" in reply.document):
            raise self._unexpected("the look-up failed", reply)
        job_id = reply.word(self.table.find.job_id)
        return Submitted(job_id) if job_id else None

    async def cancel(self, job: Job, ctx: Context) -> None:
        if not (cancel := self.table.cancel):
            return
        if cancel.when:
            now = await self.poll(job, ctx)
            if str(now.provider_status).casefold() not in cancel.when:
                return
        reply = await self._endpoint.follow(self._endpoint.build(cancel, self._about(job)), ctx)
        too_late = reply.refusal(self.table.errors) in ("rejected", "lost")
        if not (reply.response.is_success or too_late):
            raise self._unexpected("the cancel failed", reply)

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
            if missing := call.upload.keys() - fill(call.upload, values).keys():
                raise ValueError(f"the upload {min(missing)!r} needs {call.upload[min(missing)]}")
            body = {name: value for name, value in values.items() if name not in call.upload}
            values = {name: getattr(ctx, name, name) for name in BUILT_IN} | values
            return self._endpoint.build(call, values, body=body, files=files)
        except (ValueError, httpx.InvalidURL) as error:
            raise InvalidTask(f"handler {self.key!r} cannot send this: {error}") from None

    def _accepted(self, reply: Reply) -> Submitted | Succeeded | None:
        submit, poll = self.table.submit, self.table.poll
        job_id, status = reply.word(submit.job_id), reply.word(poll.status)
        state = {}
        if url := reply.link(submit.poll_url):
            state = {"poll_url": url}
            # The id alone must be enough to poll by, so without a path it is the whole URL.
            job_id = job_id or (last_segment(url) if poll.path else url)
        if job_id and (poll.path or url):
            return Submitted(job_id, state, status and reply.excerpt(status), reply.retry_after)
        inline = not (poll.result_path or poll.result_url) and "result" in poll.model_fields_set
        if (
            inline
            and str(status).casefold() in poll.succeeded
            and reply.pick(poll.result) is not None
        ):
            return Succeeded(self._result(reply, reply), status)
        return None

    def _about(self, job: Job) -> Values:
        return {"job_id": last_segment(job.id) if self._id_is_url(job) else job.id}

    def _id_is_url(self, job: Job) -> bool:
        return not self.table.poll.path and job.id.startswith(("http://", "https://"))

    async def _ask(self, job: Job, ctx: Context) -> Reply:
        poll = self.table.poll
        url = job.id if self._id_is_url(job) else job.state.get("poll_url")
        if not (url or poll.path):
            raise ValueError("without poll.path, the job id must be the job's whole poll URL")
        request = self._endpoint.build(poll, self._about(job), url=url)
        return await self._endpoint.follow(request, ctx)

    async def _collect(self, job: Job, polled: Reply, ctx: Context) -> Any:
        poll, url = self.table.poll, None
        if poll.result_url:
            if not (url := polled.link(poll.result_url)):
                raise UnexpectedReply(f"the reply to the poll holds no result URL: {polled}")
        elif not poll.result_path:
            return self._result(polled, polled)
        call = Call(method="GET", path=poll.result_path, headers=poll.headers, query=poll.query)
        request = self._endpoint.build(call, self._about(job), url=url)
        return self._result(await self._endpoint.follow(request, ctx), polled)

    def _result(self, reply: Reply, polled: Reply) -> Any:
        poll, response = self.table.poll, reply.response
        if not response.is_success:
            raise self._unexpected("cannot fetch the result", reply)
        raw = polled.document.get("body")
        if poll.result_format == "text":
            reply.document["body"] = self.read_text(response)
        elif "body" in reply.document:
            raw = reply.document["body"]
        elif response.content:
            raise UnexpectedReply(f"the result is not JSON: {reply}")
        result = poll.result.search(reply.document | {"poll": polled.document})
        if not issubclass(self.params_model, MediaRequest):
            return result
        try:
            common = self.params_model.result_model.model_validate(result)
        except ValidationError as error:
            raise UnexpectedReply(describe_invalid(error, "poll.result")) from None
        return common.model_copy(update={"raw": raw})

    def _unexpected(self, what: str, reply: Reply) -> Exception:
        if reply.refusal(self.table.errors) == "throttled":
            return Throttled(str(reply), retry_after=reply.retry_after)
        return UnexpectedReply(f"{what}: {reply}")


def last_segment(url: str) -> str:
    return unquote(urlsplit(url).path.rstrip("/").rpartition("/")[2])
