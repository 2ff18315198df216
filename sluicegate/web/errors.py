"""Errors as JSON, each with a code that programs can rely on."""

from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from temporalio.service import RPCError

from sluicegate.client.connection import describe_failure
from sluicegate.model.errors import (
    BadInput,
    ConfigError,
    InvalidTask,
    MayPayTwice,
    SluicegateError,
    TaskConflict,
    TaskNotFound,
    Unavailable,
    Unconfirmed,
    UnconfirmedSubmit,
    describe_invalid,
)
from sluicegate.store.retries import warn_retrying

Code = Literal[
    "bad_input",
    "invalid_task",
    "unauthenticated",
    "forbidden",
    "cross_site",
    "not_found",
    "task_not_found",
    "method_not_allowed",
    "task_conflict",
    "may_pay_twice",
    "too_large",
    "too_many_requests",
    "misconfigured",
    "internal",
    "unavailable",
    "unconfirmed",
]


class Problem(BaseModel):
    code: Code
    message: str


class ErrorReply(BaseModel):
    error: Problem
    done: list[str] | None = None
    """Of a request for many tasks, the ids of those that were dealt with before the error."""


class Unauthenticated(SluicegateError):
    """The request does not say who calls, or says it wrongly."""


class Forbidden(SluicegateError):
    """The caller is known, and may not do this."""


class CrossSite(Forbidden):
    """Another origin's page has made a browser send the request."""


class TooManyRequests(SluicegateError):
    """A tenant is past one of its caps."""

    def __init__(self, cap: str, retry_after: int = 1) -> None:
        super().__init__(f"{cap}; try again in {retry_after} s")
        self.retry_after = retry_after


class RefusedBody(HTTPException):
    """Carries an error out of the reading of a body, where FastAPI lets only this kind pass."""

    def __init__(self, error: SluicegateError) -> None:
        super().__init__(400)
        self.error = error


_KINDS: dict[type, tuple[int, Code]] = {
    BadInput: (400, "bad_input"),
    InvalidTask: (400, "invalid_task"),
    Unauthenticated: (401, "unauthenticated"),
    Forbidden: (403, "forbidden"),
    CrossSite: (403, "cross_site"),
    TaskNotFound: (404, "task_not_found"),
    TaskConflict: (409, "task_conflict"),
    MayPayTwice: (409, "may_pay_twice"),
    TooManyRequests: (429, "too_many_requests"),
    ConfigError: (500, "misconfigured"),
    Unavailable: (503, "unavailable"),
    Unconfirmed: (503, "unconfirmed"),
}
_STATUSES: dict[int, Code] = {
    401: "unauthenticated",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    413: "too_large",
    429: "too_many_requests",
    503: "unavailable",
}


def describe(error: Exception, request: Request) -> tuple[int, Problem]:
    """The HTTP status for an error, and what the caller is told."""
    if isinstance(error, RefusedBody):
        error = error.error
    if isinstance(error, TooManyRequests):
        request.state.sluicegate_retry_after = error.retry_after  # `CapTenants` adds the header
    elif isinstance(error, RPCError):
        error = Unavailable(describe_failure(error))
    elif isinstance(error, RequestValidationError):
        error = BadInput(_describe_request(error))
    if isinstance(error, HTTPException):
        status, message = error.status_code, str(error.detail)
        code = _STATUSES.get(status, "bad_input" if status < 500 else "internal")
        if message == "Not Found":
            message = "nothing has this address; within an id or a name, a slash is %2F"
    elif kind := next((kind for kind in type(error).__mro__ if kind in _KINDS), None):
        (status, code), message = _KINDS[kind], str(error)
    else:
        status, code, message = 500, "internal", "the server has failed; its log says why"
    caller = getattr(request.state, "sluicegate_caller", None)
    if status >= 500 and getattr(caller, "role", None) not in ("operator", "reader"):
        # The cause is for operators, and may name the deployment's hosts, files or modules.
        warn_retrying("serve tenants or providers' callbacks", error)
        message = "the service cannot do this just now"
        message += f"; {error.doubt}" if isinstance(error, UnconfirmedSubmit) else ""
    # A message may quote input that is huge, or is not valid Unicode.
    return status, Problem(code=code, message=message[:2000].encode(errors="replace").decode())


def _describe_request(error: RequestValidationError) -> str:
    if isinstance(error.body, bytes):
        return "send the body with `Content-Type: application/json`"
    if (first := error.errors()[0])["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at {first['loc'][1]}"
    return describe_invalid(error)


def handle(app: FastAPI) -> None:
    for kind in (SluicegateError, RPCError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, reply)


async def reply(request: Request, error: Exception) -> Response:
    status, problem = describe(error, request)
    if status == 204:
        return Response(status_code=status)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if status == 401:
        headers.setdefault("WWW-Authenticate", "Bearer")
    body = ErrorReply(error=problem, done=getattr(request.state, "sluicegate_done", None))
    return JSONResponse(body.model_dump(exclude_none=True), status, headers)
