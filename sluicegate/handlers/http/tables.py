"""The keys of a `[handlers.x]` table."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import httpx
import jmespath
from jmespath.exceptions import JMESPathError, UnknownFunctionError
from jmespath.parser import ParsedResult
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    PlainValidator,
    StrictBool,
    StrictInt,
    StringConstraints,
    Tag,
    model_validator,
)

from sluicegate.handlers.bodies import MAX_REPLY_BYTES
from sluicegate.handlers.http.expressions import search
from sluicegate.handlers.http.templates import as_text, header_value, placeholders
from sluicegate.model.config import Table
from sluicegate.model.limits import Rate
from sluicegate.model.records import Name
from sluicegate.model.units import Duration
from sluicegate.model.usage import NUMBER, TASKS, GivenAmount, Unit, parse_amount

BUILT_IN = frozenset({"task_id", "idempotency_key", "callback_url"})
"""The placeholders that any call may use. Each is the field of `Context` with that name."""
INLINE = ("base64", "data_url")
"""The forms of a placeholder that stand for a file's content."""

DottedName = Annotated[str, StringConstraints(pattern=r"^[^.]+(\.[^.]+)*$")]

_REPLY = ("status", "headers", "body", "links", "poll")


def _compile(source: object, roots: tuple[str, ...] = _REPLY) -> ParsedResult:
    start, example = (
        ("status, headers or body", "body.id") if roots is _REPLY else ("params", "params.pages")
    )
    if not isinstance(source, str):
        raise ValueError(f'must be a JMESPath expression, such as "{example}"')
    try:
        expression = jmespath.compile(source)
    except JMESPathError:
        raise ValueError(f"{source!r} is not a JMESPath expression") from None
    # The commonest slip, "id" for "body.id", would otherwise show only after a job was paid for.
    node: Any = expression.parsed
    while node["type"] in ("subexpression", "index_expression"):
        node = node["children"][0]
    if node["type"] == "field" and node["value"] not in roots:
        raise ValueError(f'{source!r} must start at {start}, as in "{example}"')
    try:
        search(expression, {})
    except UnknownFunctionError as error:
        raise ValueError(str(error)) from None
    except JMESPathError:
        pass  # It needs a real reply.
    return expression


def _estimate(source: object) -> Decimal | ParsedResult:
    if isinstance(source, str) and not re.fullmatch(NUMBER, source):
        return _compile(source, ("params",))
    return parse_amount(source)


def _base_url(text: str) -> str:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise ValueError(str(error)) from None
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("must start with https:// or http:// and a host")
    if url.userinfo or url.query or url.fragment:
        raise ValueError("cannot hold a password, query or fragment; see api_key_env and query")
    return text.rstrip("/")


def _origin(text: str) -> str:
    url = httpx.URL(_base_url(text))
    if url.path != "/" or "*" in text:
        raise ValueError('must be one origin, with no path or *, such as "https://eu.acme.example"')
    return origin_of(url)


def origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _code(value: object) -> object:
    """Keep a number that could be an HTTP status apart from the codes, which are text."""
    return value if type(value) is int and 400 <= value < 600 else as_text(value)


def _path(text: str) -> str:
    if text.startswith(("http://", "https://")) or not text.isprintable():
        raise ValueError('must be a path below base_url, such as "/jobs"')
    return "/" + text.removeprefix("/")


def _header_text(value: object) -> str:
    return header_value("value", value).decode()


Expression = Annotated[ParsedResult, PlainValidator(_compile)]
UrlPath = Annotated[str, AfterValidator(_path)]
HeaderName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]+$")]
Headers = dict[HeaderName, Annotated[str, BeforeValidator(_header_text)]]
Method = Annotated[
    Literal["GET", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(lambda v: str(v).upper())
]
Period = Annotated[Duration, Field(gt=0)]
# Statuses and codes are compared as text, since providers send 18 one day and "18" the next.
Statuses = list[Annotated[str, BeforeValidator(lambda value: as_text(value).casefold())]]
Codes = list[Annotated[StrictInt | str, BeforeValidator(_code)]]


def _unless_false(value: object) -> object:
    """TOML has no null, so `cancel = false` takes a preset's cancel call away, and so on."""
    return None if value is False else value


class Callback(Table):
    job_id: Expression | None = None


class SubmitCallback(Callback):
    """What a submit gains where the task has an address."""

    headers: Headers = {}
    query: dict[str, JsonValue] = {}
    body: dict[str, JsonValue] = {}
    max_url_length: Annotated[StrictInt, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _sends_the_address(self) -> Self:
        parts = [self.headers, self.query, self.body]
        if unknown := placeholders(parts) - BUILT_IN:
            raise ValueError(f"cannot use {{{min(unknown)}}}; put the task's parameters in submit")
        if any(parts) and "callback_url" not in placeholders(parts):
            raise ValueError("must send {callback_url} in its headers, query or body")
        return self


class TenantsTable(Table):
    """What a tenant may set and see over HTTP."""

    params: tuple[DottedName, ...] = ()
    results: tuple[DottedName, ...] = ()
    """With none listed, the whole result but for `raw`."""


class Settings(Table):
    """What the table of any handler may set. Only the keys that are present apply."""

    provider: Name | None = None
    api_key_env: str | None = None
    poll_interval: Period | None = None
    submit_timeout: Period | None = None
    job_timeout: Period | None = None
    lost_after: Duration = 60
    result_wait: Duration = 30
    find_wait: Duration = 30
    keep_files: StrictBool = True
    on_unknown: Literal["wait", "resend"] = "wait"
    reasks: Annotated[StrictInt, Field(ge=0, le=10)] = 0
    fallback: tuple[Name, ...] = ()
    fallback_after: Duration = 30
    default_rate: Rate = ()
    default_concurrency: Annotated[StrictInt, Field(gt=0)] | None = None
    idempotent: StrictBool = False
    idempotent_for: Period | None = None
    usage: dict[Unit, Annotated[Decimal | ParsedResult, PlainValidator(_estimate)]] = {}
    units: list[Unit] = []
    prices: dict[Unit, dict[Unit, GivenAmount]] = {}
    refunded_units: tuple[Unit, ...] = ()
    tenants: Annotated[TenantsTable | None, BeforeValidator(_unless_false)] = None
    prepare: str | None = None
    credential: str | None = None
    callback: Annotated[Callback | None, BeforeValidator(_unless_false)] = None


class Call(Table):
    method: Method = "POST"
    path: UrlPath | None = None
    headers: Headers = {}
    query: dict[str, JsonValue] = {}
    body: dict[str, JsonValue] | None = None
    encoding: Literal["json", "form", "multipart"] = "json"

    @cached_property
    def placeholders(self) -> set[str]:
        return placeholders(list(dict(self).values()))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        vars(copy).pop("placeholders", None)
        return copy

    @model_validator(mode="after")
    def _sends_files_in_a_billed_body(self) -> Self:
        body = None if isinstance(self, BilledCall) else self.body
        if names := placeholders([self.path, self.headers, self.query, body], INLINE):
            raise ValueError(f"the content of {min(names)} can only be in the body of a submit")
        return self


class JobCall(Call):
    """A call whose reply names a job."""

    path: UrlPath
    job_id: Expression | None = None
    poll_url: Expression | None = None

    @model_validator(mode="after")
    def _names_a_job(self) -> Self:
        if not (self.job_id or self.poll_url):
            raise ValueError("needs job_id or poll_url")
        return self


class Find(JobCall):
    method: Method = "GET"


class BilledCall(Call):
    """The one request that the provider charges for."""

    path: UrlPath
    upload: dict[str, str] = {}
    inline_files: Literal["base64", "data_url"] | None = None
    """How a file in the body is sent where no placeholder says."""
    max_upload_bytes: Annotated[int, Field(gt=0)] = 100 * 2**20

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.upload and self.encoding != "multipart":
            raise ValueError('upload needs encoding = "multipart"')
        return self


class Submit(JobCall, BilledCall):
    pass


class ResultCall(Call):
    """A call whose reply holds a result."""

    result: Expression = jmespath.compile("body")
    result_format: Literal["json", "text"] = "json"
    error: Expression | None = None
    allow_empty: StrictBool = False
    usage: dict[Unit, Expression] = {}


class DirectCall(BilledCall, ResultCall):
    job_id: Expression | None = None
    """The provider's id for its answer, which the record keeps."""


class Poll(ResultCall):
    method: Method = "GET"
    status: Expression
    succeeded: Annotated[Statuses, Field(min_length=1)]
    failed: Statuses = []
    lost: Statuses = []
    running: Statuses = []
    progress: Expression | None = None
    result_path: UrlPath | None = None
    result_url: Expression | None = None
    result_error: Expression | None = None
    """Finds, in an error from the result's own request, that it is the job that has failed."""
    next_page: Expression | None = None
    """Picks the next page's URL, or else the token that `page_param` sends."""
    page_param: str | None = None

    def lists(self, status: str) -> bool:
        return status.casefold() in (*self.succeeded, *self.failed, *self.lost, *self.running)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if both := set(self.succeeded) & {*self.failed, *self.lost}:
            raise ValueError(f"the status {min(both)!r} cannot mean both success and failure")
        if both := set(self.running) & {*self.succeeded, *self.failed, *self.lost}:
            raise ValueError(f"the status {min(both)!r} cannot mean both running and ended")
        if self.page_param and not self.next_page:
            raise ValueError("page_param needs next_page, the expression that finds its value")
        if self.result_path and self.result_url:
            raise ValueError("give result_path or result_url, not both")
        return self


class Cancel(Call):
    path: UrlPath
    when: Statuses = []


class Errors(Table):
    """The provider's own error codes, and the HTTP statuses that it gives a meaning of its own."""

    code: Expression | None = None
    throttled: Codes = []
    account_rejected: Codes = []
    rejected: Codes = []
    lost: Codes = []
    server_error: Codes = []

    @model_validator(mode="after")
    def _has_a_code(self) -> Self:
        listed = [*self.throttled, *self.account_rejected, *self.rejected, *self.lost]
        listed += self.server_error
        if not self.code and any(isinstance(entry, str) for entry in listed):
            raise ValueError("needs code, the expression that finds the code in a reply")
        return self


class LimitHeaders(Table):
    """The headers that state one limit."""

    limit: HeaderName
    remaining: HeaderName | None = None
    per: Period
    unit: Unit = TASKS


LimitStyle = Literal["openai", "anthropic", "groq", "ietf"]
_LimitSource = Annotated[
    Annotated[LimitStyle, Tag("name")] | Annotated[LimitHeaders, Tag("table")],
    Discriminator(lambda source: "name" if isinstance(source, str) else "table"),
]


def _listed(value: object) -> object:
    return [] if value is False else [value] if isinstance(value, str | dict) else value


class EndpointTable(Settings):
    """What the tables of jobs and of direct calls share."""

    base_url: Annotated[str, AfterValidator(_base_url)]
    trusted_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    auth_header: HeaderName = "Authorization"
    auth_prefix: Annotated[str, StringConstraints(pattern=r"^[ -~]*$")] | None = None
    idempotency_header: HeaderName | None = None
    request: Literal["json", "ocr", "video"] = "json"
    max_reply_bytes: Annotated[int, Field(gt=0)] = MAX_REPLY_BYTES
    defaults: dict[str, JsonValue] = {}
    file_params: list[str] = []
    errors: Errors = Errors()
    limit_headers: Annotated[list[_LimitSource], BeforeValidator(_listed)] = []

    @property
    def reported_units(self) -> list[str]:
        return [unit for _, call in self if isinstance(call, ResultCall) for unit in call.usage]


class DirectTable(EndpointTable):
    call: DirectCall

    @model_validator(mode="before")
    @classmethod
    def _has_no_job(cls, table: Any) -> Any:
        if about_jobs := table.keys() & {"submit", "poll", "cancel", "find", "callback"}:
            raise ValueError(
                f"`call` is answered in one request, so it cannot go with `{max(about_jobs)}`"
            )
        return table


class HttpTable(EndpointTable):
    submit: Submit
    poll: Poll
    cancel: Annotated[Cancel | None, BeforeValidator(_unless_false)] = None
    find: Annotated[Find | None, BeforeValidator(_unless_false)] = None
    callback: Annotated[SubmitCallback | None, BeforeValidator(_unless_false)] = None

    @model_validator(mode="after")
    def _can_follow_a_job(self) -> Self:
        if not (self.poll.path or self.submit.poll_url):
            raise ValueError("needs poll.path, or submit.poll_url")
        if not self.submit.poll_url and "job_id" not in self.poll.placeholders:
            raise ValueError("poll must use {job_id} in its path, query, headers or body")
        if self.callback and self.callback.job_id and not self.poll.path:
            # The id would be a URL, and so a callback could say where the result comes from.
            raise ValueError("callback.job_id needs poll.path")
        for name, call in (("poll", self.poll), ("cancel", self.cancel)):
            if call and (unknown := call.placeholders - {"job_id", *BUILT_IN}):
                raise ValueError(
                    f"{name} can use only {{job_id}}, {{task_id}}, {{idempotency_key}} and "
                    f"{{callback_url}}, not {{{min(unknown)}}}"
                )
        return self

    @model_validator(mode="after")
    def _can_find_a_job(self) -> Self:
        """A look-up that never matches pays twice, and one that matches any job takes another's."""
        if not self.find:
            return self
        used = self.find.placeholders
        if not used or "job_id" in used:
            raise ValueError("find must name the job by our reference, such as {idempotency_key}")
        sent = self.submit.placeholders | (
            {"idempotency_key"} if self.idempotency_header else set()
        )
        # Without a body of its own, the submit sends the parameters that a hook may have added.
        if (unsent := used & BUILT_IN - sent) and not (self.prepare and self.submit.body is None):
            raise ValueError(f"find looks for {{{min(unsent)}}}, which submit does not send")
        if not (self.poll.path or self.find.poll_url):
            raise ValueError("find needs poll_url, since there is no poll.path")
        return self
