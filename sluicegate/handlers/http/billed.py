"""What every handler that a table describes does: build, send and judge the billed request."""

import asyncio
import os
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from tempfile import TemporaryFile
from typing import IO, Any, ClassVar, Generic, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ConfigDict

from sluicegate.handlers.bodies import TooLarge
from sluicegate.handlers.contract import (
    AccountRejected,
    Context,
    Failed,
    Handler,
    ServerError,
    Stated,
    Submitted,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.fetch import FetchRefused, download
from sluicegate.handlers.http.blame import Blame
from sluicegate.handlers.http.callbacks import asking_for_callback
from sluicegate.handlers.http.endpoint import Endpoint, Files
from sluicegate.handlers.http.inline import FORMS, fill_in, named_by_content
from sluicegate.handlers.http.jobs import last_segment, with_built_ins
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.http.stated import stated_limits
from sluicegate.handlers.http.tables import BUILT_IN, INLINE, BilledCall, EndpointTable
from sluicegate.handlers.http.templates import (
    Values,
    as_text,
    fill,
    lone_placeholders,
    placeholders,
)
from sluicegate.handlers.media import MediaRequest, MediaResult, OcrRequest, VideoRequest
from sluicegate.handlers.prompts import Prompt
from sluicegate.model.config import PRACTICE_PORT
from sluicegate.model.errors import BadInput, InvalidTask, unknown_name
from sluicegate.model.files import File, check_total, files_in, is_file, replace_files
from sluicegate.model.records import ErrorCode
from sluicegate.model.units import parse_duration
from sluicegate.model.usage import Usage

T = TypeVar("T", bound=EndpointTable)

_PRACTICE = re.compile(rf"http://(127\.0\.0\.1|localhost):{PRACTICE_PORT}\b")
_NO_SUCH_MODEL = re.compile(
    r"(unknown|no such|invalid|unsupported|access to)[ _]model\b"
    r"|model.{0,80}?(not[ _]?(found|exist)|retired)",
    re.IGNORECASE,
)
BEFORE_THE_TASK = {"task_id": "id", "idempotency_key": "key"}
"""Stand-ins for checking a request whose task does not exist yet."""


class JsonParams(BaseModel):
    """Any JSON object."""

    model_config = ConfigDict(extra="allow")


@dataclass(frozen=True)
class Prepared:
    """A task's parameters, with the request that sends them."""

    params: BaseModel
    request: httpx.Request


_MODELS: dict[str, type[BaseModel]] = {"json": JsonParams, "ocr": OcrRequest, "video": VideoRequest}


class TableHandler(Handler[Any], Generic[T]):
    table_model: ClassVar[type[EndpointTable]]
    priced_by: ClassVar[Mapping[str, str | None]] = {"model": None, "service_tier": "default"}
    """The parameters that choose the provider's prices, each with what it assumes without one."""
    single_request = True
    prompt: Prompt | None = None
    """The template that a preset for language models fills with a task's parameters."""

    def __init__(self, key: str, table: T, *, allow_private: bool):
        self.key = key
        self.table = table
        self.idempotent = table.idempotency_header is not None
        self.units = (*self.units, *table.reported_units)
        self._allow_private = allow_private
        self.endpoint = Endpoint(table, allow_private)

    @property
    def params_model(self) -> type[BaseModel]:
        return _MODELS[self.table.request]

    @property
    def file_params(self) -> Collection[str]:
        call = self._billed[1]
        names = {*super().file_params, *self.table.file_params}
        if self.params_model is JsonParams:
            names |= placeholders([call.path, call.headers, call.query, call.body], FORMS)
            if not self.table.prepare:  # A hook may make a URL of what looks like a path.
                names |= lone_placeholders(call.upload)
        return names

    @property
    def _result_model(self) -> type[MediaResult] | None:
        request = self.params_model
        return request.result_model if issubclass(request, MediaRequest) else None

    @property
    @abstractmethod
    def _billed(self) -> tuple[str, BilledCall]:
        """The billed call, with its name in the table."""

    def adapt(self, values: dict[str, Any]) -> BilledCall:
        """Return the billed call for these values. A preset may rewrite either, or refuse."""
        return self._billed[1]

    def wrap(self, call: BilledCall) -> BilledCall:
        """Return the call as it is sent, once its body has every field, a callback's too."""
        return call

    def read_text(self, response: httpx.Response) -> str | None:
        """Return the body of a result whose `result_format` is text."""
        return response.text

    def shape(self) -> dict[str, Any]:
        """The keys of the table that decide what is asked for, as JSON."""
        call = self._billed[1]
        return {"defaults": self.table.defaults, "body": call.body, "query": call.query}

    @property
    def is_practice(self) -> bool:
        """Whether it calls `sluicegate practice`, whose answers must not pass for real ones."""
        return bool(_PRACTICE.match(self.table.base_url))

    @property
    def kind(self) -> str:
        """Who answers its requests, whichever address the provider has from here."""
        return f"{type(self).__name__} {self._billed[1].path}{' practice' * self.is_practice}"

    def reshaped(self, shape: Mapping[str, Any]) -> dict[str, Any]:
        """The table's fields that give it another `shape`."""
        name, call = self._billed
        billed = call.model_copy(update={"body": shape["body"], "query": shape["query"]})
        return {"defaults": shape["defaults"], name: billed}

    def with_table(self, table: T) -> Self:
        return type(self)(self.key, table, allow_private=self._allow_private)

    def limits_in(self, headers: httpx.Headers) -> Sequence[Stated]:
        return list(stated_limits(headers, self.table.limit_headers))

    def submit_seconds(self, estimate: Usage) -> float:
        """How long a task's submit may take, unless the table says."""
        return parse_duration(self.submit_timeout)

    def typical(self, estimate: Usage) -> Usage:
        """What a call is likely to use, where its estimate is the most that it can."""
        return {}

    def check_priced(self, name: str, given: object, usual: str | None) -> None:
        """Refuse a task that would be charged other prices than those of the table."""
        priced = self.table.defaults.get(name, usual)
        if self.table.prices and priced and given not in (None, priced):
            raise InvalidTask(
                f"the prices of handler {self.key!r} are those of the {name.replace('_', ' ')} "
                f"{priced!r}; give {given!r:.100} a handler of its own"
            )

    def check(self, params: BaseModel) -> None:
        for name, usual in self.priced_by.items():
            self.check_priced(name, getattr(params, name, None), usual)
        if not self.table.prepare:
            self._check(params)
        elif isinstance(params, MediaRequest):
            # The hook will sign the keys. What it makes of plain JSON or a file cannot be foreseen.
            urls = {
                url: f"https://signed.invalid/{quote(key)}"
                for field, url in params.key_fields.items()
                if (key := getattr(params, field))
            }
            if not files_in(params):
                self._check(params.model_copy(update=urls))

    @property
    @abstractmethod
    def gives_whole_reply(self) -> bool:
        """Whether a task's result is all that the provider says of its job."""

    def check_open_to_tenants(self, param: str) -> None:
        """Raise `BadInput` for a parameter that cannot be sent, or gives a tenant too much say."""
        call, has_options = self._billed[1], issubclass(self.params_model, MediaRequest)
        if has_options and param == "options":
            raise BadInput('list each option that a tenant may set, as "options.NAME"')
        name = (param.removeprefix("options.") if has_options else param).partition(".")[0]
        if name in BUILT_IN:
            raise BadInput(f"{name!r} would replace the value that Sluicegate gives each task")
        if f"{{+{name}}}" in call.path:
            raise BadInput(
                f"with {name!r} a tenant could send your key to any path at the provider"
            )
        if name in self.priced_by and self.table.prices:
            raise BadInput(f"the prices are those of one {name}; give each a handler of its own")
        # A preset's code or a hook may rename parameters before they meet the body.
        renames = self.table.prepare or type(self).adapt is not TableHandler.adapt
        takes = call.placeholders | {"file_name"}
        if self.params_model is JsonParams and call.body and not renames and name not in takes:
            raise BadInput(unknown_name("parameter", name, call.placeholders))

    async def prepare(self, params: BaseModel, ctx: Context) -> Prepared:
        if local := files_in(params):
            params = replace_files(params, lambda file: named_by_content(file, ctx.copies))
        call, values, _ = adapted = self._adapted(params, ctx)
        request = self._submit_request(adapted, (), ctx)
        self.check_sizes(local)
        if not (call.upload or local):
            return Prepared(params, request)
        uploads = []
        for field, given in fill(call.upload, values).items():
            for each in given if isinstance(given, list) else [given]:
                uploads.append((field, await self._upload(field, each, values, ctx)))
                check_total([os.fstat(copy.fileno()).st_size for copy in ctx.copies.values()])
        request = self._submit_request(adapted, uploads, ctx)
        if local and (call.inline_files or placeholders(call.body, INLINE) or not call.upload):
            request, ctx.copies["body"] = await asyncio.to_thread(fill_in, request, ctx.copies)
        return Prepared(params, request)

    async def _upload(
        self, field: str, given: object, values: Values, ctx: Context
    ) -> tuple[str, IO[bytes], str]:
        if is_file(given):
            file = File.of(given)
            name = str(values.get("file_name") or file.name)
            return name, ctx.copies[str(file.sha256)], file.media_type
        copy = ctx.copies[f"fetched {len(ctx.copies)}"] = TemporaryFile()  # noqa: SIM115
        try:
            media_type = await download(
                str(given),
                copy,
                max_bytes=self._billed[1].max_upload_bytes,
                allow_private=self._allow_private,
            )
        except (FetchRefused, TooLarge) as error:
            raise InvalidTask(f"cannot fetch the upload {field!r}: {error}") from None
        name = str(values.get("file_name") or last_segment(str(given)) or field)
        return name, copy, media_type

    async def submit(self, params: Prepared, ctx: Context) -> Submitted | Succeeded | Failed:
        request = params.request
        if header := self.table.idempotency_header:
            request.headers[header] = quote(ctx.idempotency_key, safe="/:")
        reply = await self.endpoint.send(request, ctx)
        return await self.judge(reply, params.params, ctx)

    async def judge(
        self, reply: Reply, params: BaseModel, ctx: Context
    ) -> Submitted | Succeeded | Failed:
        """Say what the reply to the billed call means."""
        if 200 <= reply.status < 300 and not reply.listed(self.table.errors):
            return await self._accepted(reply, ctx)
        given = self._given(params)
        refused = self._refused(reply, as_text(params.model_dump(mode="json")))
        # One tenant's typing mistakes must not stop the handler for all.
        if given.keys() & {"model", *placeholders(self._billed[1].path)}:
            return replace(refused, misconfigured=False)
        return refused

    def stored(self, params: BaseModel) -> dict[str, Any]:
        """The parameters as they are before any hook has run."""
        given = params.model_dump(mode="json", exclude_none=True)
        options = params.options if isinstance(params, MediaRequest) else {}
        return self.table.defaults | options | given

    def file_headers(self, url: httpx.URL, ctx: Context) -> Mapping[str, str] | None:
        return self.endpoint.key_header(ctx) if self.endpoint.trusts(url) else None

    @abstractmethod
    async def _accepted(self, reply: Reply, ctx: Context) -> Submitted | Succeeded | Failed:
        """Read a 2xx reply that carries none of the table's error codes."""

    def _given(self, params: BaseModel) -> dict[str, Any]:
        if not isinstance(params, MediaRequest):
            return params.model_dump(mode="json")
        for field, url in params.key_fields.items():
            if getattr(params, field) and not getattr(params, url):
                raise InvalidTask(
                    f"{field}: handler {self.key!r} needs a `prepare` hook that turns it into {url}"
                )
        fields = params.model_dump(exclude_none=True)
        for field in ("options", *params.key_fields):
            fields.pop(field, None)
        # A file takes the place of its URL, unless the table has a placeholder for the file itself.
        for field, url in params.file_fields.items():
            if field in fields and field not in self._billed[1].placeholders:
                fields[url] = fields.pop(field)
        if isinstance(params, OcrRequest) and params.file and self._names_its_file:
            fields.setdefault("file_name", params.file.name)
        return params.options | fields

    @cached_property
    def _names_its_file(self) -> bool:
        return "file_name" in self._billed[1].placeholders

    def _check(self, params: BaseModel) -> None:
        call, values, body = self._adapted(params)
        try:
            self.endpoint.fill(self.wrap(call), values, body=body)
        except ValueError as error:
            raise self._cannot_send(error) from None
        self.check_sizes(files_in(params))

    def check_sizes(self, files: list[File]) -> None:
        for file in files:
            if (file.size or 0) > (most := self._billed[1].max_upload_bytes):
                raise InvalidTask(
                    f"the file {file.path!r} has {file.size:,} bytes, and handler {self.key!r} "
                    f"sends at most {most:,} (max_upload_bytes)"
                )

    def _adapted(
        self, params: BaseModel, ctx: Context | None = None
    ) -> tuple[BilledCall, Values, Values]:
        """Return the call, the values of its placeholders, and its body unless it has its own."""
        values = self.table.defaults | self._given(params)
        try:
            call = self.adapt(values)
            if call.body is not None and (
                unused := values.keys() - call.placeholders - {"file_name"}
            ):
                raise ValueError(
                    f"it cannot honour {', '.join(sorted(unused))}; "
                    f"it takes {', '.join(sorted(call.placeholders))}"
                )
            body = values
            values = with_built_ins(values, ctx) if ctx else BEFORE_THE_TASK | values
            if call.upload:
                if missing := call.upload.keys() - fill(call.upload, values).keys():
                    field = min(missing)
                    raise ValueError(f"the upload {field!r} needs {call.upload[field]}")
                uploaded = {name for name in placeholders(call.upload) if files_in(body.get(name))}
                body = {k: v for k, v in body.items() if k not in {*call.upload, *uploaded}}
        except ValueError as error:
            raise self._cannot_send(error) from None
        return call, values, body

    def _submit_request(
        self, adapted: tuple[BilledCall, Values, Values], files: Files, ctx: Context
    ) -> httpx.Request:
        call, values, body = adapted
        try:
            call, body = asking_for_callback(self.table, call, values, body, ctx)
            return self.endpoint.build(self.wrap(call), values, body=body, files=files)
        except (ValueError, httpx.InvalidURL) as error:
            raise self._cannot_send(error) from None

    def _cannot_send(self, error: Exception) -> InvalidTask:
        return InvalidTask(f"handler {self.key!r} cannot send this: {error}")

    def _refused(self, reply: Reply, asked: str) -> Failed:
        table, response, name = self.table, reply.response, self._billed[0]
        # To a repeated idempotency key, 409 says that the first request is still at work.
        repeated = response.status_code == 409 and (table.idempotency_header or table.idempotent)
        match refusal := reply.refusal_of_submit(table.errors, asked):
            case "throttled":
                raise Throttled(str(reply), retry_after=reply.retry_after)
            case "account_rejected":
                raise AccountRejected(
                    str(reply) if reply.key_sent else f"{reply.why_no_key}: {reply}"
                )
            case "server_error":
                raise ServerError(str(reply), retry_after=reply.retry_after)
            case "lost" if response.is_server_error:
                pass  # That says how the provider answers about jobs, not that it created none.
            case "rejected" | "lost" if not repeated:
                no_path = response.status_code in (404, 405, 410) and not (
                    refusal == "rejected" and reply.listed(table.errors)
                )
                no_model = _NO_SUCH_MODEL.search(str(reply).rpartition(" (")[0])
                advice = f"; check base_url, {name}.path and the model's name" * no_path
                code = ErrorCode.REFUSED if reply.blame(asked) is Blame.CONTENT else None
                return Failed(f"{reply}{advice}", code, misconfigured=no_path or bool(no_model))
        if response.is_redirect:
            raise UnexpectedReply(
                f"the {name} was redirected, and is never sent twice; check base_url and "
                f"{name}.path: {reply}"
            )
        raise UnexpectedReply(f"the reply does not say whether a job was created: {reply}")
