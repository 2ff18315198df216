"""What a handler is given, and what it may answer."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from types import MappingProxyType
from typing import IO, Any, Generic, Literal, TypeVar, cast, get_args

import httpx
from pydantic import BaseModel

from sluicegate.model.errors import BadInput, ConfigError, SluicegateError
from sluicegate.model.files import File
from sluicegate.model.records import ErrorCode
from sluicegate.model.units import DurationLike
from sluicegate.model.usage import UsageLike

P = TypeVar("P", bound=BaseModel)

CALL_TIMEOUT = 600.0
"""The longest that a handler may take to poll or cancel a job."""


class Copies(dict[str, IO[bytes]]):
    """Temporary files by name. No call marks the end of a submit, so they last as long as this."""

    def __del__(self) -> None:
        for file in self.values():
            file.close()


@dataclass(frozen=True)
class Context:
    """The task that a call is made for."""

    task_id: str
    idempotency_key: str
    http: httpx.AsyncClient
    """Shared. It follows no redirect and never sends a request twice."""
    account: str | None = None
    api_key: str | None = field(default=None, repr=False)
    tenant: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    callback_url: str | None = None
    """Where the provider may announce that the job has ended, if the deployment has an address."""
    not_before: datetime | None = None
    """For `find`: a time before which the task certainly sent nothing, if one is known."""
    not_after: datetime | None = None
    """For `find`: a time by which its last submit has certainly ended. It may be still to come."""
    copies: Copies = field(default_factory=Copies, repr=False, compare=False)
    """The task's files by digest, checked before `prepare`. Read them with `open`."""

    def open(self, file: File) -> IO[bytes]:
        """Read one of the task's files, in `prepare` or `submit`. Read it once at a time."""
        if file.sha256 is None or file.sha256 not in self.copies:
            raise BadInput(f"{file.path!r} can be opened only while its task is being submitted")
        reader = os.fdopen(os.dup(self.copies[file.sha256].fileno()), "rb", buffering=0)
        reader.seek(0)
        return reader


@dataclass(frozen=True)
class Job:
    """The provider's side of a task. `state` is the JSON that the handler last returned for it."""

    id: str
    state: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Submitted:
    """The provider created a job."""

    job_id: str
    state: Mapping[str, Any] = field(default_factory=dict)
    provider_status: str | None = None
    retry_after: float | None = None
    """Seconds before the first poll, if the provider says."""


@dataclass(frozen=True)
class Running:
    """The job has not ended."""

    state: Mapping[str, Any] | None = None
    """Replaces the job's state, unless None."""
    progress: float | None = None
    retry_after: float | None = None
    provider_status: str | None = None
    warning: str | None = None
    """Words for `why`, `run` and the log, such as that the handler does not know the status."""


@dataclass(frozen=True)
class Succeeded:
    """The job has ended with a result: JSON, or a pydantic model."""

    result: Any = None
    provider_status: str | None = None
    job_id: str | None = None
    """For a submit that is answered with the result at once."""
    usage: UsageLike | None = None
    """What the job really used. A unit that is left out keeps its estimate."""
    warning: str | None = None
    """Words for the log and `try`, such as why the provider's report of usage was not believed."""


@dataclass(frozen=True)
class Failed:
    """The provider rejected the request, or the job has ended without a result."""

    message: str
    code: str | None = None
    """Defaults to `rejected` from a submit and to `job_failed` from a poll."""
    provider_status: str | None = None
    job_id: str | None = None
    misconfigured: bool = False
    """The handler is probably at fault, as with "no such path or model". Three in a row stop it."""
    usage: UsageLike | None = None
    """As for `Succeeded`. A rejected submit without this or a `job_id` has used nothing."""
    partial_result: Any = None
    """With `truncated` or `invalid_output`: what was paid for. It becomes the record's `result`."""
    warning: str | None = None
    """As for `Succeeded`."""


@dataclass(frozen=True)
class NoResult:
    """The job has ended well, but its result is not to be had now. Its slot is freed."""

    message: str
    provider_status: str | None = None
    cause: Exception | None = None
    """A passing error, such as a 5xx, after which polling simply goes on.

    Without one, the job is polled for `result_wait`, and then its task fails with `message`.
    """


@dataclass(frozen=True)
class Stated:
    """A limit that the provider states: so much of a unit in so many seconds."""

    amount: Decimal
    seconds: float
    unit: str
    """Requests have the unit "tasks"."""
    remaining: Decimal | None = None
    """What is left of it now, which also shows what other programs take."""


class NotSent(Exception):
    """The submit certainly created no job. The task keeps its place and is sent again."""

    error_code = ErrorCode.NOT_SENT


class Throttled(NotSent):
    """The provider refused the request as over its limits. A poll may raise this too."""

    error_code = ErrorCode.THROTTLED

    def __init__(self, message: str = "over the limit", *, retry_after: float | None = None):
        super().__init__(message)
        self.retry_after = retry_after


class AccountRejected(NotSent):
    """The provider refused the key, or the account's balance is spent. Any call may raise this."""

    error_code = ErrorCode.ACCOUNT_REJECTED


class ServerError(NotSent):
    """The provider says that the call has failed, at no cost. It may be sent again a few times."""

    error_code = ErrorCode.SERVER_ERROR

    def __init__(self, message: str = "the call failed", *, retry_after: float | None = None):
        super().__init__(message)
        self.retry_after = retry_after


class _DefaultSubmitTimeout:
    """Unlike a property, this gives way to an attribute that is set on an instance."""

    def __get__(self, handler: "Handler[Any] | None", owner: type) -> float:
        return 300 if handler and handler.direct else 60


class Handler(ABC, Generic[P]):
    """Submits one job and polls it once. Sluicegate does the waiting, retrying and limiting.

    One without `poll` makes direct calls: its `submit` returns `Succeeded` or `Failed`.
    """

    key: str
    provider: str | None = None
    """Defaults to `key`."""
    api_key_env: str | None = None
    poll_interval: DurationLike | None = None
    """Unset, polls follow the job's age and when recent jobs ended, at most 30 s apart."""
    submit_timeout: DurationLike = cast(DurationLike, _DefaultSubmitTimeout())
    """Unset, it is 60 s, or 5 minutes for a direct call, which does all its work in that time."""
    job_timeout: DurationLike = "24h"
    lost_after: DurationLike = 60
    """How long the provider must keep saying that it does not know a job to be believed."""
    result_wait: DurationLike = 30
    """How long an empty or missing result is asked for again."""
    keep_files: bool = True
    """The files that a result links to are saved in `storage` before its task succeeds."""
    find_wait: DurationLike = 30
    """How long after a submit its job may still be missing from the answers of `find`."""
    on_unknown: Literal["wait", "resend"] = "wait"
    """What follows an unknown outcome that nothing can settle. "resend" may pay twice."""
    reasks: int = 0
    """How many more answers may be bought after one that fails as `invalid_output`."""
    fallback: Sequence[str] = ()
    """The handlers that a waiting task moves to, in this order, while this one is closed."""
    fallback_after: DurationLike = 30
    default_rate: str | Sequence[str] = ()
    """The provider's rate, unless the configuration gives one."""
    default_concurrency: int | None = None
    """The provider's concurrency, unless the configuration gives one or lists accounts."""
    units: Sequence[str] = ()
    """The units that it estimates or reports. Listing them lets a misspelt limit be refused."""
    prices: Mapping[str, UsageLike] = MappingProxyType({})
    """Derived units, such as `{"usd": {"pages": 1.5, "per": 1000}}`."""
    unit_parts: Mapping[str, str] = MappingProxyType({})
    """For a unit that is counted in another too, that other one. A part's price replaces its."""
    refunded_units: Sequence[str] = ()
    """The units whose unused estimate returns to the provider's window with the report."""
    tenants: Mapping[str, Sequence[str]] | None = None
    """Opens it to tenants over HTTP: `{"params": ["prompt"], "results": ["text"]}`."""
    idempotent: bool = False
    idempotent_for: DurationLike = "24h"
    """The provider honours `ctx.idempotency_key`, so an unknown outcome may be sent again."""
    single_request: bool = False
    """The first request that `submit` makes on `ctx.http` is the one that the provider counts.

    A rate token then returns once that request is written, rather than once `submit` returns,
    which keeps the whole rate in use when replies are slow.
    """

    @property
    def direct(self) -> bool:
        """Whether the provider answers in one request, and has no job to poll."""
        return type(self).poll is Handler.poll

    @property
    def params_model(self) -> type[P]:
        """The model that parameters are validated against: the `P` in `Handler[P]`."""
        for cls in type(self).__mro__:
            for base in vars(cls).get("__orig_bases__", ()):
                for argument in get_args(base):
                    if isinstance(argument, type) and issubclass(argument, BaseModel):
                        return argument  # type: ignore[return-value]
        raise ConfigError(f"{type(self).__name__} must subclass Handler[YourPydanticModel]")

    @property
    def file_params(self) -> Collection[str]:
        """The parameters in which a path stands for a local file: the model's `File` fields."""
        fields = self.params_model.model_fields.items()
        return [info.alias or name for name, info in fields if mentions(info.annotation, File)]

    @property
    def can_find(self) -> bool:
        """Whether `find` can settle an unknown outcome."""
        return type(self).find is not Handler.find

    def check(self, params: P) -> None:
        """Raise `InvalidTask` for parameters that fit the model but not this provider."""

    def usage(self, params: P) -> UsageLike:
        """Estimate what the job will use, such as `{"pages": 7}`. It must be quick, with no I/O."""
        return {}

    def limits_in(self, headers: httpx.Headers) -> Sequence[Stated]:
        """Return the limits that the headers of any reply to a submit state. It must be quick."""
        return ()

    async def prepare(self, params: P, ctx: Context) -> P:
        """Return what `submit` is given. It runs before each submit and is never stored.

        A failure means not sent, and is tried again later. `InvalidTask` fails the task.
        """
        return params

    @abstractmethod
    async def submit(self, params: P, ctx: Context) -> Submitted | Succeeded | Failed:
        """Create the job. Any exception but a `NotSent` leaves the outcome unknown."""

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed | NoResult:
        """Ask once how the job is doing. An exception never ends it: polling backs off."""
        raise BadInput(f"handler {self.key!r} makes direct calls, so it has no job to poll")

    async def find(self, params: P, ctx: Context) -> Submitted | None:
        """Look for the job of a submit whose outcome is unknown. `params` are the stored ones.

        Return None only if the provider clearly says that there is none, since the task is then
        submitted again. Raise in any doubt, to be asked again.
        """
        raise NotImplementedError(f"handler {self.key!r} cannot look a job up")

    async def probe(self, ctx: Context) -> None:
        """Make a request that costs nothing, and raise if the provider is plainly still down.

        It is called before a task is spent on trying a stopped handler. Raise `AccountRejected`
        if the key is refused.
        """

    def file_headers(self, url: httpx.URL, ctx: Context) -> Mapping[str, str] | None:
        """Return the headers for a result's file, if `url` is the provider's own. Else None."""
        return None

    async def cancel(self, job: Job, ctx: Context) -> None:
        """Ask the provider to stop a job whose task has ended. Raise to be asked again.

        Either way the job keeps its slot until a poll shows that it has ended.
        """


def mentions(annotation: object, kind: type) -> bool:
    """Whether a type is `kind`, or is built from it, as `list[kind] | None` is."""
    return annotation is kind or any(mentions(part, kind) for part in get_args(annotation))


def describe_error(error: BaseException) -> str:
    """Our own errors are worded for users. Any other needs its type to be understood."""
    spoken = isinstance(error, NotSent | SluicegateError) and str(error)
    return spoken or f"{type(error).__name__}: {error}".removesuffix(": ")
