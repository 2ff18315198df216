"""Requests and replies that are not the client's own models. Their fields are its arguments."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, StrictInt

from sluicegate.client.listing import LARGEST_PAGE
from sluicegate.model.config import TenantLimits
from sluicegate.model.errors import BadInput
from sluicegate.model.records import LONGEST_JOB_ID, Name, Status, TaskSpec
from sluicegate.model.reports import UsageKey
from sluicegate.model.units import Duration, parse_duration


def _time(value: object) -> datetime:
    """The caller's own time zone is not known here, so a time has to name one."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, str) and (time := datetime.fromisoformat(value)).tzinfo:
            return time.astimezone(UTC)
    raise BadInput('write a time with its zone, such as "2030-01-31T09:00:00Z"; in a URL, + is %2B')


def _moment(value: object) -> datetime | timedelta:
    with suppress(BadInput):
        return timedelta(seconds=parse_duration(value))
    try:
        return _time(value)
    except BadInput as error:
        raise BadInput(f'for how long ago, write a duration such as "2h"; or {error}') from None


def _printable(text: object) -> object:
    if isinstance(text, str) and not text.isprintable():
        raise BadInput("must be printable text")
    return text


Time = Annotated[datetime, BeforeValidator(_time)]
Moment = Annotated[
    datetime | timedelta, BeforeValidator(_moment, json_schema_input_type=str | float)
]
Priority = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
Rules = str | list[str] | None


def _without_defaults(schema: dict[str, Any]) -> None:
    """Generators of types take a field with a default to be always present."""
    for field in schema["properties"].values():
        field.pop("default", None)


class Given(BaseModel):
    """A misspelt key is an error, since a filter without it would match more."""

    model_config = ConfigDict(
        extra="forbid", json_schema_extra=_without_defaults, use_attribute_docstrings=True
    )

    def arguments(self, *without: str) -> dict[str, Any]:
        return {name: value for name, value in self if name not in without}


class NewTask(TaskSpec, Given):
    """A handler's key, its parameters, and the options of `submit`."""

    priority: Priority = 0
    at: Time | None = None


class Filter(Given):
    """Which tasks. What is left out matches all."""

    status: list[Status] = []
    tenant: Name | None = None
    provider: Name | None = None
    handler: Name | None = None
    account: Name | None = None
    id_prefix: Annotated[str, Field(max_length=200), BeforeValidator(_printable)] | None = None
    since: Moment | None = None
    """Created at or after this time, or within this long."""
    until: Moment | None = None
    """Created before this time, or longer ago than this."""


class PageQuery(Filter):
    limit: Annotated[int, Field(ge=1, le=LARGEST_PAGE)] = 100
    cursor: str | None = None
    """The `next_cursor` of the page before."""


class UsageQuery(Given):
    by: list[UsageKey] = []
    since: Moment | None = None
    """30 days unless given."""
    until: Moment | None = None
    tenant: Name | None = None
    provider: Name | None = None
    handler: Name | None = None


class Cancel(Given):
    only: list[Status] = list(Status)
    """Leave the task alone unless it has one of these statuses."""


class NewTerms(Given):
    priority: Priority | None = None
    account: Name | None = None
    handler: Name | None = None


class Retry(Given):
    may_pay_twice: StrictBool = False


class Resolve(Given):
    job_id: Annotated[str, Field(max_length=LONGEST_JOB_ID)] | None
    """Null says that there is no job."""


class SubmitMany(Given):
    tasks: Annotated[list[NewTask], Field(max_length=1000)]


class Many(Given):
    filter: Filter


class ChangeMany(Many):
    to: NewTerms


class RetryMany(Many, Retry):
    pass


class Resume(Given):
    reason: Annotated[str, Field(max_length=1000)] = ""


class Pause(Resume):
    duration: Duration | None = None


class RateLimit(Given):
    provider: Name
    rate: Rules
    """Such as "5/s". Null returns to the file's value."""


class AccountLimit(Given):
    provider: Name
    account: Name
    concurrency: StrictInt | None
    """Null returns to the file's value."""


class TenantLimit(Given):
    tenant: Name
    quota: StrictInt | None
    """Null returns to the tenant's plan."""


class BudgetLimit(Given):
    """For a tenant, a provider, or a provider and one of its accounts."""

    budget: Rules
    """Such as "50 pages/month". An empty list is no budget, and null undoes the change."""
    tenant: Name | None = None
    provider: Name | None = None
    account: Name | None = None


class Plan(TenantLimits, Given):
    """What is left out stays as it is, and null returns to the file's value."""


class Plans(Given):
    tenants: dict[str, Plan | None]
    """Null removes a tenant's plan."""
    replace: StrictBool = False
    """Remove all other plans."""


class Counted(BaseModel):
    count: int


class Canceled(BaseModel):
    canceled: bool
    """False if the task had ended already, or its status was not one of `only`."""


class Done(BaseModel):
    ids: list[str]
