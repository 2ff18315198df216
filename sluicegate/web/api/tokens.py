"""The route that gives a backend a token for one of its tenants."""

import time
from datetime import datetime
from typing import Annotated

from fastapi import Request
from pydantic import BaseModel, Field

from sluicegate.model.errors import BadInput
from sluicegate.model.records import Name
from sluicegate.model.units import Duration, utc
from sluicegate.web.api.common import new_router
from sluicegate.web.api.shapes import Given
from sluicegate.web.auth import Operator, Tokens

router = new_router("tokens")


class NewToken(Given):
    tenant: Name
    expires_in: Annotated[Duration, Field(ge=1, le=366 * 86400)] = 3600.0
    """Such as "15m". Only a new operator's token ends it sooner."""


class Token(BaseModel):
    token: str
    tenant: str
    expires_at: datetime


@router.post("/tokens", status_code=201)
async def token(body: NewToken, request: Request, caller: Operator) -> Token:
    """Make a Bearer token that can do what this tenant may, and nothing else."""
    if not isinstance(tokens := request.app.state.authenticate, Tokens):
        raise BadInput("this app has an `authenticate` of its own, which decides who is a tenant")
    if body.tenant == "*":
        raise BadInput('"*" stands for the defaults, and is not a tenant')
    expires = int(time.time() + body.expires_in)
    made = tokens.for_tenant(request, body.tenant, expires)
    return Token(token=made, tenant=body.tenant, expires_at=utc(expires))
