"""Who calls, and what they may do.

Every route but the callbacks, the sign-in and `/healthz` asks `identify` or `one_of`, as the
annotations at the end of this file do. They raise `Unauthenticated` or `Forbidden`.
"""

import hashlib
import hmac
import inspect
import os
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Annotated, NamedTuple, Self

from fastapi import Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from itsdangerous import BadData, URLSafeSerializer, URLSafeTimedSerializer
from temporalio.service import RPCError

from sluicegate.client.actions.base import Role
from sluicegate.model.errors import BadInput, ConfigError
from sluicegate.store.deployment import Deployment
from sluicegate.store.sign_outs import is_signed_out, write_sign_out
from sluicegate.web.caps import admit
from sluicegate.web.errors import CrossSite, Forbidden, Unauthenticated

TOKEN, READ_TOKEN = "SLUICEGATE_TOKEN", "SLUICEGATE_READ_TOKEN"
_SIGNED_IN_SECONDS = 7 * 86400
_SIGN_OUT_KEPT = timedelta(seconds=_SIGNED_IN_SECONDS, days=1)
"""Longer than any cookie of the session lasts, also where servers' clocks differ."""
_CHECK_TIMEOUT = timedelta(seconds=10)
_SHORT_CHECK_TIMEOUT = timedelta(seconds=2)
"""For a request that can be answered without the check."""
_REMEMBERED_SESSIONS = 10_000
_TENANT_TOKEN = "sgt_"
_SAFE_METHODS = ("GET", "HEAD")


@dataclass(frozen=True)
class Caller:
    """An operator does anything, a reader looks but sees no payloads, a tenant has its tasks."""

    role: Role
    name: str
    """Who the log of changes says it was. For a tenant, the tenant."""

    def __post_init__(self) -> None:
        if self.role not in ("operator", "reader", "tenant") or not self.name:
            raise ValueError("a caller is an operator, a reader or a tenant, and has a name")

    @classmethod
    def operator(cls, name: str) -> Self:
        return cls("operator", name)

    @classmethod
    def reader(cls, name: str) -> Self:
        return cls("reader", name)

    @classmethod
    def tenant(cls, name: str) -> Self:
        return cls("tenant", name)


Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]


class _Session(NamedTuple):
    id: str
    role: Role
    name: str


class Tokens:
    """The default `authenticate`: a Bearer token, or the cookie that signing in with one gives.

    The cookie holds a name and a session's id, signed with the token. So every copy of the server
    accepts it, it does not give the token away, and changing a token signs its users out. Signing
    out stores the id in Temporal, where each request with a cookie looks for it.
    """

    def __init__(self, token: str, read_token: str | None = None) -> None:
        self._tokens: dict[Role, str] = {"operator": _checked(TOKEN, token)}
        if read_token is not None:
            self._tokens["reader"] = _checked(READ_TOKEN, read_token)
        if token == read_token:
            raise ConfigError(f"{READ_TOKEN} must differ from {TOKEN}")
        self._last_seen_open: dict[str, None] = {}
        """The sessions that were not signed out when this process last asked, the oldest first."""

    @classmethod
    def from_environment(cls, otherwise: str | None = None) -> Self:
        if not (token := os.environ.get(TOKEN, "").strip() or otherwise):
            raise ConfigError(f"set {TOKEN}, or give create_app an `authenticate` of your own")
        return cls(token, os.environ.get(READ_TOKEN, "").strip() or None)

    async def __call__(self, request: Request) -> Caller | None:
        if (token := _bearer(request)) is not None:
            role = self._role(token)
            return (
                Caller(role, _at_address("api", request)) if role else self._tenant(request, token)
            )
        if (session := self._session(request)) and await self._is_open(request, session):
            return Caller(session.role, _at_address(session.name, request))
        return None

    def for_tenant(self, request: Request, tenant: str, expires: int) -> str:
        """It is signed with the operator's token, so nothing is stored and a new one ends it."""
        return _TENANT_TOKEN + self._tenant_signer(request).dumps([tenant, expires])

    def _tenant(self, request: Request, token: str) -> Caller | None:
        if token.startswith(_TENANT_TOKEN):
            with suppress(BadData):
                signed = token.removeprefix(_TENANT_TOKEN)
                tenant, expires = self._tenant_signer(request).loads(signed)
                if time.time() < expires:
                    return Caller.tenant(tenant)
                raise Unauthenticated("the token has expired")
        return None

    def _tenant_signer(self, request: Request) -> URLSafeSerializer:
        options = {"digest_method": hashlib.sha256}
        return URLSafeSerializer(self._tenant_key, _salt(request, "tenant"), signer_kwargs=options)

    @cached_property
    def _tenant_key(self) -> bytes:
        """Slow to work out, so that a tenant cannot test guesses at the operator's token fast."""
        return hashlib.pbkdf2_hmac("sha256", self._tokens["operator"].encode(), b"tenants", 200_000)

    async def sign_in(
        self, request: Request, response: Response, token: str, name: str = ""
    ) -> bool:
        """Set the cookie on the response, unless the token is wrong."""
        refuse_other_sites(request)
        if (role := self._role(token.strip())) is None:
            return False
        if len(name := name.strip()) > 50 or not name.isprintable():
            raise BadInput("a name is at most 50 printable characters")
        id = secrets.token_hex(16)
        # A browser that signs in again keeps its session, so signing out ends its old cookie too.
        with suppress(RPCError):
            if (session := self._session(request)) and await self._is_open(request, session):
                id = session.id
        self._remember(id)
        response.set_cookie(
            _cookie_name(request),
            self._signer(request, role).dumps([id, name or role]),
            max_age=_SIGNED_IN_SECONDS,
            path=_cookie_path(request),
            secure=request.url.scheme == "https",
            httponly=True,
            samesite="lax",  # so that a link from an alert opens signed in
        )
        return True

    async def sign_out(self, request: Request, response: Response) -> None:
        """If Temporal is away this raises, and the browser keeps its cookie to try again with."""
        refuse_other_sites(request)
        if session := self._session(request):
            await write_sign_out(_deployment(request), session.id, _SIGN_OUT_KEPT)
            self._last_seen_open.pop(session.id, None)
        response.delete_cookie(_cookie_name(request), path=_cookie_path(request))

    def _session(self, request: Request) -> _Session | None:
        if cookie := request.cookies.get(_cookie_name(request)):
            for role in self._tokens:
                with suppress(BadData):
                    id, name = self._signer(request, role).loads(cookie, max_age=_SIGNED_IN_SECONDS)
                    return _Session(id, role, name)
        return None

    async def _is_open(self, request: Request, session: _Session) -> bool:
        """Raises if Temporal cannot say, unless the session was open before and only looks.

        So during an outage the dashboard goes on showing its last figures, and changes nothing.
        """
        may_look = request.method in _SAFE_METHODS and session.id in self._last_seen_open
        within = _SHORT_CHECK_TIMEOUT if may_look else _CHECK_TIMEOUT
        try:
            signed_out = await is_signed_out(_deployment(request), session.id, within)
        except RPCError:
            if may_look:
                return True
            raise
        self._last_seen_open.pop(session.id, None)
        if not signed_out:
            self._remember(session.id)
        return not signed_out

    def _remember(self, id: str) -> None:
        self._last_seen_open[id] = None
        if len(self._last_seen_open) > _REMEMBERED_SESSIONS:
            del self._last_seen_open[next(iter(self._last_seen_open))]

    def _role(self, given: str) -> Role | None:
        for role, token in self._tokens.items():
            if given.isascii() and hmac.compare_digest(given, token):
                return role
        return None

    def _signer(self, request: Request, role: Role) -> URLSafeTimedSerializer:
        return URLSafeTimedSerializer(self._tokens[role], salt=_salt(request, "session"))


def _salt(request: Request, purpose: str) -> str:
    """A signature fits one deployment: another with the same token would not see a sign-out."""
    deployment = _deployment(request)
    return f"sluicegate.{purpose}/{deployment.temporal.namespace}/{deployment.names.task_queue}"


def _deployment(request: Request) -> Deployment:
    deployment: Deployment = request.app.state.client.deployment
    return deployment


def _checked(variable: str, token: str) -> str:
    """Nothing slows down guessing, so a token has to be long."""
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise ConfigError(
            f"{variable} must be 16 or more ASCII characters without spaces; "
            "`openssl rand -hex 24` makes one"
        )
    return token


def _bearer(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _at_address(name: str, request: Request) -> str:
    return f"{name}@{request.client.host}" if request.client else name


def _cookie_name(request: Request) -> str:
    """Browsers share cookies among a host's ports, where each may serve another deployment."""
    port = re.search(r":(\d{1,5})$", request.headers.get("host", ""))
    return f"sluicegate_{port[1]}" if port else "sluicegate"


def _cookie_path(request: Request) -> str:
    return request.scope.get("root_path") or "/"


def refuse_other_sites(request: Request) -> None:
    """Refuse a change that another origin's page has made a browser ask for.

    A browser adds cookies and passwords to such a request, but also says where it came from, in
    headers that no page can set. It never adds a Bearer token by itself.
    """
    headers = request.headers
    if request.method in _SAFE_METHODS or (_bearer(request) and "cookie" not in headers):
        return
    origin = headers.get("origin")
    of_route = getattr(request.state, "sluicegate_origins", ())
    if origin in request.app.state.trusted_origins or origin in of_route:
        return
    if site := headers.get("sec-fetch-site"):
        own = site in ("same-origin", "none")
    else:  # browsers send that header only over HTTPS and to localhost
        own = origin is None or origin.partition("://")[2] == headers.get("host")
    if not own:
        raise CrossSite("a page of another origin cannot make changes here")


async def identify(request: Request) -> Caller:
    """Ask the app's `authenticate`, once for each request."""
    if (known := getattr(request.state, "sluicegate_caller", None)) is None:
        refuse_other_sites(request)
        authenticate = request.app.state.authenticate
        if isinstance(authenticate, Tokens) or inspect.iscoroutinefunction(authenticate):
            known = authenticate(request)
        else:  # it may block on a database
            known = await run_in_threadpool(authenticate, request)
        known = await known if inspect.isawaitable(known) else known
        request.state.sluicegate_caller = known
    if known is None:
        raise Unauthenticated("send a valid token as `Authorization: Bearer TOKEN`, or sign in")
    if not isinstance(known, Caller):
        raise TypeError(f"authenticate must return a Caller or None, not a {type(known).__name__}")
    if known.role == "tenant":
        await admit(request, known.name)
    return known


def one_of(*roles: Role) -> Callable[[Request], Awaitable[Caller]]:
    async def check(request: Request) -> Caller:
        if (caller := await identify(request)).role not in roles:
            raise Forbidden(f"a {caller.role} may not do this")
        return caller

    return check


Anyone = Annotated[Caller, Depends(identify)]
Operator = Annotated[Caller, Depends(one_of("operator"))]
OperatorOrReader = Annotated[Caller, Depends(one_of("operator", "reader"))]
OperatorOrTenant = Annotated[Caller, Depends(one_of("operator", "tenant"))]
