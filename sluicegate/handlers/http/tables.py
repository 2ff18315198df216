"""The keys of a `[handlers.x]` table."""

# pydantic copies mutable defaults, and ruff cannot see that a Table is a model.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal, Self

import httpx
import jmespath
from jmespath.exceptions import JMESPathError, UnknownFunctionError
from jmespath.parser import ParsedResult
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PlainValidator,
    StrictBool,
    StringConstraints,
    model_validator,
)

from sluicegate.handlers.http.templates import as_text, header_value, placeholders
from sluicegate.model.config import Table
from sluicegate.model.records import Name
from sluicegate.model.units import Duration, Rate


def _compile(source: object) -> ParsedResult:
    if not isinstance(source, str):
        raise ValueError('must be a JMESPath expression, such as "body.id"')
    try:
        expression = jmespath.compile(source)
    except JMESPathError:
        raise ValueError(f"{source!r} is not a JMESPath expression") from None
    # The commonest slip, "id" for "body.id", would otherwise show only after a job was paid for.
    node: Any = expression.parsed
    while node["type"] in ("subexpression", "index_expression"):
        node = node["children"][0]
    if node["type"] == "field" and node["value"] not in ("status", "headers", "body", "poll"):
        raise ValueError(f'{source!r} must start at status, headers or body, as in "body.id"')
    try:
        expression.search({})
    except UnknownFunctionError as error:
        raise ValueError(str(error)) from None
    except JMESPathError:
        pass  # It needs a real reply.
    return expression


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


def _path(text: str) -> str:
    if text.startswith(("http://", "https://")) or not text.isprintable():
        raise ValueError('must be a path below base_url, such as "/jobs"')
    return "/" + text.removeprefix("/")


def _header_text(value: object) -> str:
    return header_value("value", value).decode()


Expression = Annotated[ParsedResult, PlainValidator(_compile)]
UrlPath = Annotated[str, AfterValidator(_path)]
HeaderName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]+$")]
Method = Annotated[
    Literal["GET", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(lambda v: str(v).upper())
]
Period = Annotated[Duration, Field(gt=0)]
# Statuses and codes are compared as text, since providers send 18 one day and "18" the next.
Words = list[Annotated[str, BeforeValidator(as_text)]]


class Settings(Table):
    """What the table of any handler may set. Only the keys that are present apply."""

    provider: Name | None = None
    api_key_env: str | None = None
    poll_interval: Period | None = None
    submit_timeout: Period | None = None
    job_timeout: Period | None = None
    default_rate: Rate = ()
    idempotent: StrictBool = False
    prepare: str | None = None


class Call(Table):
    method: Method = "POST"
    path: UrlPath | None = None
    headers: dict[HeaderName, Annotated[str, BeforeValidator(_header_text)]] = {}
    query: dict[str, JsonValue] = {}
    body: dict[str, JsonValue] | None = None
    encoding: Literal["json", "form", "multipart"] = "json"

    @property
    def placeholders(self) -> set[str]:
        return placeholders(list(dict(self).values()))


class Submit(Call):
    path: UrlPath
    job_id: Expression | None = None
    poll_url: Expression | None = None
    upload: dict[str, str] = {}
    max_upload_bytes: Annotated[int, Field(gt=0)] = 100 * 2**20

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.job_id or self.poll_url):
            raise ValueError("needs job_id or poll_url")
        if self.upload and self.encoding != "multipart":
            raise ValueError('upload needs encoding = "multipart"')
        return self


class Poll(Call):
    method: Method = "GET"
    status: Expression
    succeeded: Annotated[Words, Field(min_length=1)]
    failed: Words = []
    lost: Words = []
    progress: Expression | None = None
    error: Expression | None = None
    result: Expression = jmespath.compile("body")
    result_path: UrlPath | None = None
    result_url: Expression | None = None
    result_format: Literal["json", "text"] = "json"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if both := set(self.succeeded) & {*self.failed, *self.lost}:
            raise ValueError(f"the status {min(both)!r} cannot mean both success and failure")
        if self.result_path and self.result_url:
            raise ValueError("give result_path or result_url, not both")
        return self


class Cancel(Call):
    path: UrlPath
    when: Words = []


class Errors(Table):
    """The provider's own error codes, which say more than its HTTP statuses."""

    code: Expression | None = None
    throttled: Words = []
    account_rejected: Words = []
    rejected: Words = []
    lost: Words = []

    @model_validator(mode="after")
    def _has_a_code(self) -> Self:
        if self.model_fields_set and not self.code:
            raise ValueError("needs code, the expression that finds the code in a reply")
        return self


class HttpTable(Settings):
    base_url: Annotated[str, AfterValidator(_base_url)]
    auth_header: HeaderName = "Authorization"
    auth_prefix: Annotated[str, StringConstraints(pattern=r"^[ -~]*$")] | None = None
    idempotency_header: HeaderName | None = None
    request: Literal["json", "ocr", "video"] = "json"
    defaults: dict[str, JsonValue] = {}
    submit: Submit
    poll: Poll
    # TOML has no null, so `cancel = false` takes a preset's cancel call away.
    cancel: Annotated[Cancel | None, BeforeValidator(lambda v: None if v is False else v)] = None
    errors: Errors = Errors()

    @model_validator(mode="after")
    def _can_follow_a_job(self) -> Self:
        if not (self.poll.path or self.submit.poll_url):
            raise ValueError("needs poll.path, or submit.poll_url")
        if not self.submit.poll_url and "job_id" not in self.poll.placeholders:
            raise ValueError("poll must use {job_id} in its path, query, headers or body")
        for name, call in (("poll", self.poll), ("cancel", self.cancel)):
            if call and (unknown := call.placeholders - {"job_id"}):
                raise ValueError(f"{name} can use only {{job_id}}, not {{{min(unknown)}}}")
        return self
