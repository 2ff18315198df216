"""Caps on what one tenant may ask of a server, so that it cannot slow the others.

Each copy of the server counts for itself, in memory.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, nullcontext
from dataclasses import astuple, dataclass
from typing import TypeVar

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluicegate.client.task import Task, is_taken
from sluicegate.model.errors import BadInput
from sluicegate.web.errors import TooManyRequests

T = TypeVar("T")

_BURST_SECONDS = 5
"""A tenant that has been idle may use this many seconds' worth of a rate at once."""
_LONGEST_WAIT = 0.5
"""A request waits this many seconds for its turn, so that one sent after another is only slowed."""
_REPLY_BYTES_PER_REQUEST = 2**20
_REFUSALS_PER_SECOND = 100
_SHORTEST_DELAY, _LONGEST_DELAY = 0.5, 10.0
_MOST_DELAYED = 4000
_RECHECK_SECONDS = 0.1
"""Temporal is asked at most this often whether workers have taken a tenant's tasks."""
_FORGOTTEN_AFTER = 600
_MEASURE_HOLDS = 30
"""The seconds after which a tenant's uploads are measured again, since other servers add some."""
_FREE_SEARCH_SECONDS = 0.02
"""A search that takes no longer counts as one request."""


@dataclass(frozen=True)
class TenantCaps:
    """What each tenant may ask of one server. Past these the answer is 429, or for bytes 413.

    Higher caps let one tenant keep more of the server and the workers from the others.
    """

    open_requests: int = 100
    """Requests under way at once, with waits and event streams."""
    requests_per_second: float = 20
    """A large body or reply, or a slow search, counts as several requests."""
    changes_per_second: float = 5
    """Of those, the requests other than a GET. Each gives the workers something to do."""
    untaken_tasks: int = 10
    """Tasks that were submitted here, and that no worker has taken yet."""
    search_share: float = 0.2
    """The share of the time for which its lists, counts and usage may be under way."""
    upload_bytes: int = 100 * 2**20
    """Of one upload. Each MiB of it counts as a request, and waits for its turn."""
    stored_bytes: int = 10 * 2**30
    """Once its uploads have this many together, it can add none until some are deleted."""

    def __post_init__(self) -> None:
        if not all(0 < cap < math.inf for cap in astuple(self)):
            raise BadInput("each of a tenant's caps must be a finite number above 0")


class _TokenBucket:
    def __init__(self, rate: float, what: str) -> None:
        self._rate, self._what = rate, what
        self._size = self._tokens = max(rate * _BURST_SECONDS, 1)
        self._filled_at = time.monotonic()

    def take(self, cost: float = 1, *, taken: float = 0) -> float:
        """Return the seconds until there is a token, or refuse if that is too long to wait.

        One token is enough for any cost. The rest is a debt that later requests wait for. What the
        same request has `taken` before is not held against it, or it might never pass.
        """
        self.charge(0)
        if (wait := (1 - self._tokens - taken) / self._rate) > _LONGEST_WAIT:
            message = f"a tenant may make {self._rate:g} {self._what} a second"
            raise TooManyRequests(message, math.ceil((1 - self._tokens) / self._rate))
        self._tokens -= cost
        return max(wait, 0)

    def charge(self, cost: float) -> float:
        """Return the seconds until the debt is paid."""
        now = time.monotonic()
        self._tokens = min(self._size, self._tokens + (now - self._filled_at) * self._rate) - cost
        self._filled_at = now
        return max(0, -self._tokens / self._rate)


class _Tenant:
    """What one tenant is using."""

    def __init__(self, caps: TenantCaps) -> None:
        self.caps = caps
        self.requests = _TokenBucket(caps.requests_per_second, "requests")
        self.changes = _TokenBucket(caps.changes_per_second, "changes")
        self.searching = asyncio.Lock()
        self.open = 0
        self.seen_at = 0.0
        self.measured_at = -math.inf
        self.stored = 0
        """Its uploads' bytes at that time, and all that it has sent here since."""
        self._retry_at = 0.0
        self._delayed = 0
        self._submitting = 0
        self._untaken: set[Task] = set()
        self._checking = asyncio.Lock()
        self._checked_at = -math.inf

    def leave(self) -> None:
        self.open -= 1

    async def delay_refusal(self, retry_after: int) -> None:
        """Slow a client that ignores Retry-After, whose loop would otherwise take all our CPU.

        The more connections it uses, the longer each waits.
        """
        early, self._retry_at = time.monotonic() < self._retry_at, time.monotonic() + retry_after
        if (early or self._delayed) and self._delayed < _MOST_DELAYED:
            self._delayed += 1
            try:
                delay = self._delayed / _REFUSALS_PER_SECOND
                await asyncio.sleep(min(max(delay, _SHORTEST_DELAY), _LONGEST_DELAY))
            finally:
                self._delayed -= 1

    @asynccontextmanager
    async def room_for_task(self) -> AsyncIterator[set[Task]]:
        if self._full():
            await self._forget_taken()
        if self._full():
            most = self.caps.untaken_tasks
            raise TooManyRequests(f"a tenant may have {most} tasks that no worker has taken yet")
        self._submitting += 1
        try:
            yield self._untaken
        finally:
            self._submitting -= 1

    def _full(self) -> bool:
        return self._submitting + len(self._untaken) >= self.caps.untaken_tasks

    async def _forget_taken(self) -> None:
        async with self._checking:
            if self._full() and time.monotonic() >= self._checked_at + _RECHECK_SECONDS:
                tasks = list(self._untaken)
                taken = await asyncio.gather(*map(is_taken, tasks))
                self._untaken -= {task for task, gone in zip(tasks, taken, strict=True) if gone}
                # Room that is used up at once must not be taken for a queue that stands still.
                self._checked_at = -math.inf if any(taken) else time.monotonic()


class _Visit:
    """One request. It counts against nobody until it is known to be a tenant's."""

    def __init__(self, find: Callable[[str], _Tenant], stack: ExitStack) -> None:
        self.find = find
        self.stack = stack
        self.tenant: _Tenant | None = None
        self.cost = 1.0
        """How many requests it has been counted as."""


class CapTenants:
    """Middleware that counts a tenant's request as open until its reply has been sent."""

    def __init__(self, app: ASGIApp, caps: TenantCaps) -> None:
        self._app, self._caps = app, caps
        self._tenants: OrderedDict[str, _Tenant] = OrderedDict()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state = scope.setdefault("state", {})

        async def counting(message: Message) -> None:
            if tenant := visit.tenant:
                tenant.requests.charge(len(message.get("body", b"")) / _REPLY_BYTES_PER_REQUEST)
                if message.get("status") == 429:  # whether as JSON or as a page
                    seconds = state.get("sluicegate_retry_after", 1)
                    MutableHeaders(scope=message).setdefault("Retry-After", str(seconds))
                    if drop_first := state.get("sluicegate_drop_first"):  # see `server.py`
                        drop_first()
                    await tenant.delay_refusal(seconds)
            await send(message)

        with ExitStack() as stack:
            visit = state["sluicegate_visit"] = _Visit(self._find, stack)
            return await self._app(scope, receive, counting)

    def _find(self, name: str) -> _Tenant:
        """The tenants are kept in the order of their last requests, and the idle ones dropped."""
        now = time.monotonic()
        tenant = self._tenants[name] = self._tenants.get(name) or _Tenant(self._caps)
        self._tenants.move_to_end(name)
        tenant.seen_at = now
        while (oldest := next(iter(self._tenants.values()))).seen_at < now - _FORGOTTEN_AFTER:
            if oldest.open:
                oldest.seen_at = now
                self._tenants.move_to_end(next(iter(self._tenants)))
            else:
                self._tenants.popitem(last=False)
        return tenant


async def admit(request: Request, tenant: str) -> None:
    """Count the request as this tenant's, once. Raises `TooManyRequests` if it is one too many."""
    visit: _Visit = request.state.sluicegate_visit
    if visit.tenant:
        return
    use = visit.tenant = visit.find(tenant)
    if use.open >= (most := use.caps.open_requests):
        raise TooManyRequests(f"a tenant may have {most} requests and streams open at once")
    # Changes first, so that a tenant whose changes are refused can still read.
    wait = 0.0 if request.method in ("GET", "HEAD") else use.changes.take()
    wait = max(wait, use.requests.take())
    use.open += 1
    visit.stack.callback(use.leave)
    if wait:
        await asyncio.sleep(wait)


def charge(request: Request, requests: float) -> None:
    """Count costly work as so many more requests, before it is done, if the caller is a tenant."""
    visit: _Visit = request.state.sluicegate_visit
    if visit.tenant:
        visit.tenant.requests.take(requests, taken=visit.cost)
        visit.cost += requests


def upload_bytes(request: Request) -> int | None:
    """The caller's cap, if it is a tenant."""
    tenant: _Tenant | None = request.state.sluicegate_visit.tenant
    return tenant.caps.upload_bytes if tenant else None


async def refuse_if_full(request: Request, measure: Callable[[], Awaitable[int]]) -> None:
    """One tenant's uploads must not fill the disk that the others' results go to."""
    tenant: _Tenant | None = request.state.sluicegate_visit.tenant
    if tenant is None:
        return
    most, came = tenant.caps.stored_bytes, time.monotonic()

    async def measure_once() -> None:
        if tenant.measured_at < came:  # Uploads that wait together share one answer.
            tenant.stored, tenant.measured_at = await measure(), time.monotonic()

    if tenant.stored >= most or came > tenant.measured_at + _MEASURE_HOLDS:
        await search_in_turn(request, measure_once)
    if tenant.stored >= most:
        raise HTTPException(
            413,
            f"a tenant's uploads may have {most:,} bytes together; delete old ones with "
            "DELETE /v1/files?older_than=7d",
        )


async def pace_upload(request: Request, size: int) -> None:
    """An upload that has begun is slowed to its tenant's rate, and not refused."""
    if tenant := request.state.sluicegate_visit.tenant:
        tenant.stored += size
        await asyncio.sleep(tenant.requests.charge(size / _REPLY_BYTES_PER_REQUEST))
    if still_sending := getattr(request.state, "sluicegate_still_sending", None):  # `server.py`
        still_sending(size)


async def pace_download(request: Request) -> None:
    """Wait until what was sent is paid for. A long file's debt would shut its tenant out."""
    if tenant := request.state.sluicegate_visit.tenant:
        await asyncio.sleep(tenant.requests.charge(0))


async def search_in_turn(request: Request, search: Callable[[], Awaitable[T]]) -> T:
    """A search may read thousands of tasks. A tenant has one at a time, and pays for its length."""
    tenant: _Tenant | None = request.state.sluicegate_visit.tenant
    if tenant is None:
        return await search()
    async with tenant.searching:
        await asyncio.sleep(tenant.requests.take(0, taken=1))
        began = time.monotonic()
        try:
            return await search()
        finally:
            seconds = max(time.monotonic() - began - _FREE_SEARCH_SECONDS, 0)
            tenant.requests.charge(
                seconds / tenant.caps.search_share * tenant.caps.requests_per_second
            )


@asynccontextmanager
async def starting_task(request: Request) -> AsyncIterator[set[Task]]:
    """Refuse a tenant with too many tasks that no worker has taken. Add the new one to the set."""
    tenant: _Tenant | None = request.state.sluicegate_visit.tenant
    async with tenant.room_for_task() if tenant else nullcontext(set[Task]()) as untaken:
        yield untaken
