"""What every handler that a table describes does: build, send and judge the billed request."""

import re
import weakref
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from tempfile import TemporaryFile
from typing import Any, ClassVar, Generic, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ConfigDict

from sluicegate.handlers.bodies import TooLarge
from sluicegate.handlers.contract import (
    AccountRejected,
    Context,
    Failed,
    Handler,
    NotSent,
    Submitted,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.fetch import FetchRefused, download
from sluicegate.handlers.http.callbacks import asking_for_callback
from sluicegate.handlers.http.endpoint import Endpoint, Files
from sluicegate.handlers.http.jobs import (
    last_segment,
    with_built_ins,
)
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.http.tables import BilledCall, EndpointTable
from sluicegate.handlers.http.templates import Values, fill, placeholders
from sluicegate.handlers.media import MediaRequest, MediaResult, OcrRequest, VideoRequest
from sluicegate.model.errors import InvalidTask

T = TypeVar("T", bound=EndpointTable)

_NO_SUCH_MODEL = re.compile(
    r"(unknown|no such|invalid|unsupported)[ _]model\b"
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
    """Parameters, with the files that their submit uploads."""

    params: BaseModel
    files: Files


_MODELS: dict[str, type[BaseModel]] = {"json": JsonParams, "ocr": OcrRequest, "video": VideoRequest}


class TableHandler(Handler[Any], Generic[T]):
    table_model: ClassVar[type[EndpointTable]]
    single_request = True

    def __init__(self, key: str, table: T, *, allow_private: bool):
        self.key = key
        self.table = table
        self.idempotent = table.idempotency_header is not None
        self.units = (*self.units, *table.reported_units)
        self._allow_private = allow_private
        self._endpoint = Endpoint(table, allow_private)

    @property
    def params_model(self) -> type[BaseModel]:
        return _MODELS[self.table.request]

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
        self._submit_request(params, {}, ctx)
        _, submit = self._billed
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
        refused = self._refused(reply)
        # One tenant's typing mistakes must not stop the handler for all.
        if self._given(prepared.params).keys() & {"model", *placeholders(self._billed[1].path)}:
            return replace(refused, misconfigured=False)
        return refused

    def stored(self, params: BaseModel) -> dict[str, Any]:
        """The parameters as they are before any hook has run."""
        given = params.model_dump(mode="json", exclude_none=True)
        options = params.options if isinstance(params, MediaRequest) else {}
        return self.table.defaults | options | given

    def file_headers(self, url: httpx.URL, ctx: Context) -> Mapping[str, str] | None:
        return self._endpoint.key_header(ctx) if self._endpoint.trusts(url) else None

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
            body: Values = {
                name: value for name, value in values.items() if name not in call.upload
            }
            values = with_built_ins(values, ctx) if ctx else BEFORE_THE_TASK | values
            if missing := call.upload.keys() - fill(call.upload, values).keys():
                raise ValueError(f"the upload {min(missing)!r} needs {call.upload[min(missing)]}")
            if ctx:
                call, body = asking_for_callback(self.table, call, values, body, ctx)
            return self._endpoint.build(call, values, body=body, files=files)
        except (ValueError, httpx.InvalidURL) as error:
            raise InvalidTask(f"handler {self.key!r} cannot send this: {error}") from None

    def _refused(self, reply: Reply) -> Failed:
        table, response, name = self.table, reply.response, self._billed[0]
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
                advice = f"; check base_url, {name}.path and the model's name" * no_path
                return Failed(f"{reply}{advice}", misconfigured=no_path or bool(no_model))
        if response.is_redirect:
            raise UnexpectedReply(
                f"the {name} was redirected, and is never sent twice; check base_url and "
                f"{name}.path: {reply}"
            )
        raise UnexpectedReply(f"the reply does not say whether a job was created: {reply}")
