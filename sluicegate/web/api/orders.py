"""The arguments of actions, and their replies."""

from typing import Annotated

from pydantic import BaseModel, Field, StrictBool, StrictInt

from sluicegate.model.config import TenantLimits
from sluicegate.model.records import LONGEST_JOB_ID, Name, Status
from sluicegate.model.units import Duration
from sluicegate.web.api.queries import Filter
from sluicegate.web.api.shapes import Given, NewTask, Priority

Rules = str | list[str] | None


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


class Canceled(BaseModel):
    canceled: bool
    """False if the task had ended already, or its status was not one of `only`."""


class Done(BaseModel):
    ids: list[str]
