"""Ways to make a simulated provider misbehave."""

import math
import random
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, Self

from sluicegate.testing.http import Reply
from sluicegate.testing.log import JobEntry, RequestEntry

_MIB = 2**20


@dataclass(frozen=True)
class Fault:
    """What to send in place of the true reply. None closes the connection."""

    reply: Reply | None
    takes_effect: bool = False
    """The request is carried out first: a submit creates its job."""
    during: Literal["job", "success"] | None = None
    """It meets only requests about a job, or about a job that has succeeded."""
    seconds: float = math.inf
    """For how long after the job's start, or after its success."""
    ends_job_as: str | None = None
    """The job fails for good, with this status."""
    copies: int = 0
    """How often a callback is sent, if there is no `reply` to send in its place."""

    @classmethod
    def repeated(cls, times: int = 2) -> Self:
        """A callback is sent several times at once."""
        return cls(None, copies=times)

    @classmethod
    def throttled(cls, retry_after: float | str | None = None) -> Self:
        headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
        return cls(Reply(429, {"message": "slow down"}, headers))

    @classmethod
    def error(
        cls, status: int = 500, *, code: str | int | None = None, takes_effect: bool = False
    ) -> Self:
        coded = {} if code is None else {"code": code}
        return cls(Reply(status, {"message": f"simulated {status}"} | coded), takes_effect)

    @classmethod
    def dropped(cls, *, takes_effect: bool = True) -> Self:
        return cls(None, takes_effect)

    @classmethod
    def garbage(cls, *, takes_effect: bool = True) -> Self:
        return cls(Reply(200, b"<html>\xff not JSON", {"Content-Type": "text/html"}), takes_effect)

    @classmethod
    def answer(cls, body: bytes | dict[str, Any], status: int = 200, **headers: str) -> Self:
        """Any reply. An underscore in a header's name stands for a hyphen."""
        return cls(Reply(status, body, {k.replace("_", "-"): v for k, v in headers.items()}))

    @classmethod
    def not_found(cls, seconds: float = math.inf) -> Self:
        """The provider does not know a job for its first `seconds`."""
        return cls(Reply(404, {"message": "no such job"}), during="job", seconds=seconds)

    @classmethod
    def not_listed(cls, seconds: float = math.inf) -> Self:
        """A look-up misses a job for its first `seconds`."""
        return cls(Reply(200, {"jobs": []}), during="job", seconds=seconds)

    @classmethod
    def status(cls, status: str) -> Self:
        """A poll reports this status, and the job goes on."""
        return cls(Reply(200, {"state": status}), during="job")

    @classmethod
    def ended(cls, status: str = "expired") -> Self:
        """The job fails for good, with a status that the provider's handler does not list."""
        return cls(Reply(200, {"state": status}), during="job", ends_job_as=status)

    @classmethod
    def empty_result(cls, seconds: float = math.inf, message: str = "no output") -> Self:
        """A job that has succeeded has no output for `seconds`."""
        body = {"state": "done", "output": None, "message": message}
        return cls(Reply(200, body), during="success", seconds=seconds)

    @classmethod
    def refused_result(cls, status: int = 422, seconds: float = math.inf) -> Self:
        """The result of a job that has succeeded is refused for `seconds`."""
        return replace(cls.error(status), during="success", seconds=seconds)

    @classmethod
    def endless(cls, *, takes_effect: bool = True) -> Self:
        return cls(Reply(200, b" " * 2**16, endless=True), takes_effect)

    @classmethod
    def gzip_bomb(cls, *, takes_effect: bool = True) -> Self:
        """1 MiB of gzip that holds 1 GiB."""
        return cls(Reply(200, _gzip_bomb(), {"Content-Encoding": "gzip"}), takes_effect)

    def meets(self, job: JobEntry | None) -> bool:
        if self.during is None:
            return True
        if job is None or (self.during == "success" and (job.running or job.error)):
            return False
        return time.monotonic() - (job.start if self.during == "job" else job.end) < self.seconds


@cache
def _gzip_bomb() -> bytes:
    # After a full flush a block stands alone, so it can be repeated without compressing it again.
    packer = zlib.compressobj(9, wbits=zlib.MAX_WBITS | 16)
    first, block = (
        packer.compress(b" " * _MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first + block * 1023


@dataclass(frozen=True)
class _Standing:
    fault: Fault
    share: float
    until: float


class Faults:
    """The faults in store for one kind of request."""

    def __init__(self) -> None:
        self.rule: Callable[[RequestEntry], Fault | None] | None = None
        """Asked about each request that meets no other fault."""
        self._injected: list[Fault] = []
        self._standing: list[_Standing] = []
        self._random = random.Random(0)
        self._released = threading.Event()
        self._released.set()

    def inject(self, fault: Fault, times: int = 1) -> None:
        """Answer the next requests that `fault` meets with it, after those injected before."""
        self._injected.extend([fault] * times)

    def always(self, fault: Fault, *, share: float = 1, seconds: float = math.inf) -> None:
        """For the next `seconds`, answer a random `share` of the requests that `fault` meets."""
        self._standing.append(_Standing(fault, share, time.monotonic() + seconds))

    def clear(self) -> None:
        """Behave well from now on."""
        self.rule, self._injected, self._standing = None, [], []

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Log and carry out requests, but keep their replies back until the block ends."""
        self._released.clear()
        try:
            yield
        finally:
            self._released.set()

    def take(self, request: RequestEntry, job: JobEntry | None = None) -> Fault | None:
        injected = self._injected
        for place, fault in enumerate(injected):
            if fault.meets(job):
                del injected[place]
                return fault
        for standing in self._standing:
            current = time.monotonic() < standing.until and standing.fault.meets(job)
            if current and self._random.random() < standing.share:
                return standing.fault
        ruled = self.rule(request) if self.rule else None
        return ruled if ruled and ruled.meets(job) else None

    def wait_for_release(self) -> None:
        self._released.wait()
