"""Turning what a handler has answered into what is stored: plain data, without keys, priced."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from sluicegate.admission.messages import Outcome
from sluicegate.handlers.contract import (
    AccountRejected,
    Failed,
    NotSent,
    ServerError,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.credentials import Credentials
from sluicegate.handlers.estimates import Estimator
from sluicegate.model.errors import BadInput
from sluicegate.model.records import WITH_PARTIAL_RESULT, ErrorCode, Status
from sluicegate.model.usage import Usage
from sluicegate.store.job_record import Ending

_LONGEST_LABEL = 200
_ENVELOPE_DEPTH = 10
_NO_JOB = (
    (Throttled, Outcome.THROTTLED),
    (AccountRejected, Outcome.ACCOUNT_REJECTED),
    (ServerError, Outcome.SERVER_ERROR),
    (NotSent, Outcome.NOT_SENT),
)


@dataclass(frozen=True)
class Tallied(Succeeded):
    """The end of a job that has carried many calls."""

    outcomes: dict[str, int] = field(default_factory=dict)


class Ended(NamedTuple):
    ending: Ending
    """Without its result."""
    result: bytes | None
    """As JSON, if there is one to keep."""


def ended(
    answer: Succeeded | Failed,
    failure: ErrorCode,
    estimate: Usage,
    estimator: Estimator,
    credentials: Credentials,
) -> Ended:
    """`failure` is the code of a `Failed` that has none."""
    if isinstance(answer, Failed):
        code = label(answer.code, credentials) or failure
        ending = Ending.because(Status.FAILED, code, credentials.scrub_message(answer.message))
        keeps = code in WITH_PARTIAL_RESULT and answer.partial_result is not None
        result = credentials.scrub(as_json(answer.partial_result)) if keeps else None
    else:
        ending, result = Ending(status=Status.SUCCEEDED), credentials.scrub(as_json(answer.result))
    ending.outcomes = answer.outcomes if isinstance(answer, Tallied) else None
    ending.job_id = label(answer.job_id, credentials)
    ending.provider_status = label(answer.provider_status, credentials)
    warning = answer.warning
    if answer.usage is not None:
        try:
            ending.usage = estimator.used(answer.usage, estimate)
        except BadInput as error:  # A paid job must not be lost over it.
            warning = f"its estimate stands for its usage: {error}"
    if warning:
        ending.warning = credentials.scrub_message(warning)
    return Ended(ending, result)


def outcome_of(error: Exception) -> Outcome:
    """What an error from a handler's `submit` says about the call."""
    return next((each for kind, each in _NO_JOB if isinstance(error, kind)), Outcome.UNKNOWN)


def label(text: object, credentials: Credentials) -> str | None:
    """A provider's id, code or status."""
    return None if text is None else credentials.scrub_message(text)[:_LONGEST_LABEL]


def inline(data: bytes) -> Any:
    """Parse JSON. Raises ValueError for what could not be decoded once it is inside a message."""
    value = from_json(b"[" * _ENVELOPE_DEPTH + data + b"]" * _ENVELOPE_DEPTH)
    for _ in range(_ENVELOPE_DEPTH):
        [value] = value
    return value


def as_json(value: object, fallback: Callable[[Any], Any] | None = None) -> bytes:
    how: dict[str, Any] = {"bytes_mode": "base64", "inf_nan_mode": "null", "fallback": fallback}
    with suppress(PydanticSerializationError):
        return to_json(value, **how)
    # Half a surrogate pair, as at the end of a truncated text, is valid JSON but not UTF-8.
    plain = to_jsonable_python(value, **how)
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
