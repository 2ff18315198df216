"""The stored shapes of calls to admission and the ledger, beyond admission's own messages."""

from typing import Any, Literal

from pydantic import BaseModel

from sluicegate.admission.ledger import TenantTerms
from sluicegate.admission.messages import Grant, Term

DIRECTORY_MEMO = "sluicegate.directory"


class Renewed(BaseModel):
    now: float
    terms: dict[str, Term | None]


class Exchanged(BaseModel):
    now: float
    grants: list[Grant]
    """For the batch's asks that fitted at once. The other asks are answered by signal."""


class Directory(BaseModel):
    """The names that workers have served."""

    providers: list[str] = []
    handlers: list[str] = []


class LedgerSettings(Directory):
    tenants: dict[str, TenantTerms]


class TenantChanges(BaseModel):
    tenants: dict[str, dict[Literal["quota", "weight"], Any]]
    replace: bool = False
