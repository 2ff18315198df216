"""What a provider's reply says, and what it means when it is not the one hoped for."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, Literal, get_args
from urllib.parse import urljoin

import httpx
import jmespath
from jmespath.exceptions import JMESPathTypeError
from jmespath.parser import ParsedResult

from sluicegate.handlers.bodies import MAX_REPLY_BYTES, TooLarge
from sluicegate.handlers.contract import AccountRejected, Throttled
from sluicegate.handlers.credentials import redact
from sluicegate.handlers.documents import LongNumber, memory_needed, parse
from sluicegate.handlers.http.blame import Blame, blame
from sluicegate.handlers.http.expressions import mismatch, search
from sluicegate.handlers.http.tables import Errors, origin_of
from sluicegate.handlers.http.templates import as_text
from sluicegate.handlers.watching import watcher
from sluicegate.model.errors import SluicegateError

Refusal = Literal["throttled", "account_rejected", "rejected", "lost", "server_error"]

_MEMORY_PER_BYTE = 2.25
"""A parsed reply may take this many times `max_reply_bytes` of memory."""

_REFUSALS: tuple[Refusal, ...] = get_args(Refusal)
_EXCERPT = 500
_SHORT_BODY = 2**16
_BY_STATUS: dict[int, Refusal | None] = {
    429: "throttled",
    401: "account_rejected",
    402: "account_rejected",
    403: "account_rejected",
    404: "lost",
    410: "lost",
    # A gateway gave up waiting, perhaps after it passed the request on.
    408: None,
    499: None,
}
_BY_BLAME: dict[Blame | None, Refusal] = {
    Blame.CONTENT: "rejected",
    Blame.REQUEST: "rejected",
    Blame.KEY: "account_rejected",
    Blame.LOAD: "throttled",
}
_USUAL_WORDS = jmespath.compile(
    "body.error.message || body.error || body.message || body.detail || body.reason"
)
_MARKUP = re.compile(r"<(style|script)\b.*?(</\1>|$)|<[^<>]*>", re.DOTALL | re.IGNORECASE)


class UnexpectedReply(SluicegateError):
    """From a submit, the outcome is unknown. From any other call, it is made again."""


class UnreadableJob(UnexpectedReply):
    """The reply says that all went well, but names no job that can be polled."""


@dataclass
class Reply:
    response: httpx.Response
    api_key: str | None
    trusted: bool = True
    """It came from an origin that gets the key."""
    max_bytes: int = MAX_REPLY_BYTES
    inner_status: int | None = None
    """The status that an error in the body of a 2xx gives itself."""

    @property
    def status(self) -> int:
        return self.inner_status or self.response.status_code

    @property
    def key_sent(self) -> bool:
        return self.trusted and bool(self.api_key)

    @property
    def max_memory(self) -> float:
        return max(self.max_bytes, MAX_REPLY_BYTES) * _MEMORY_PER_BYTE

    @cached_property
    def memory(self) -> int:
        """Roughly the bytes that the reply takes once it is parsed."""
        content = self.response.content
        is_json = content[:100].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"["))
        return memory_needed(content) if is_json else len(content)

    @cached_property
    def document(self) -> dict[str, Any]:
        """What expressions search. It has no `body` unless the reply is JSON."""
        response = self.response
        document: dict[str, Any] = {
            "status": response.status_code,
            "headers": dict(response.headers.items()),
        }
        if "link" in document["headers"]:
            document["links"] = {name: link["url"] for name, link in response.links.items()}
        if len(response.content) > _SHORT_BODY and self.memory > self.max_memory:
            raise TooLarge(
                f"the reply holds so many values that they would take {self.memory >> 20} MiB of "
                f"memory; raise max_reply_bytes to read it ({describe(response.request)})"
            )
        # Nothing that is wrong with the body of an error may hide its status.
        with suppress(ValueError if response.is_success else Exception):
            document["body"] = parse(response.content)
        return document

    def pick(self, expression: ParsedResult | None, **more: Any) -> Any:
        """Return the expression's value, or None if the reply is not shaped as it expects."""
        if not expression:
            return None
        try:
            value = search(expression, self.document | more)
        except JMESPathTypeError:
            value = None
        watcher.get().picked(expression.expression, value)
        return value

    def word(self, expression: ParsedResult | None, *, flags: bool = True) -> str | None:
        """Return an id, URL, status or code as text. Without `flags`, false stands for none."""
        value = self.pick(expression)
        if isinstance(value, bool) and not flags:
            return None
        if isinstance(value, LongNumber) or (isinstance(value, float) and math.isinf(value)):
            return None
        return as_text(value) if isinstance(value, str | int | float) and value != "" else None

    def usage(self, expressions: Mapping[str, ParsedResult]) -> dict[str, Any] | None:
        """Return the amounts that the reply reports. They are checked when they are stored."""
        picked = {unit: self.pick(expression) for unit, expression in expressions.items()}
        return {unit: amount for unit, amount in picked.items() if amount is not None} or None

    def link(self, expression: ParsedResult | None) -> str | None:
        """Return a URL that the reply names, made absolute."""
        url = self.word(expression, flags=False)
        return url and urljoin(str(self.response.url), url)

    def listed(self, errors: Errors) -> Refusal | None:
        """Return the list that names the reply's code, or else the one that names its status."""
        code, status = self.word(errors.code), self.status
        by_code = (kind for kind in _REFUSALS if code and code in map(str, getattr(errors, kind)))
        by_status = (kind for kind in _REFUSALS if status in getattr(errors, kind))
        return next(by_code, None) or next(by_status, None)

    def refusal(self, errors: Errors) -> Refusal | None:
        """Say why the provider did not act on the request. None if it may have."""
        otherwise: Refusal | None = "rejected" if 400 <= self.status < 500 else None
        return self.listed(errors) or _BY_STATUS.get(self.status, otherwise)

    def blame(self, asked: str) -> Blame | None:
        """Whose fault the reply's words say it is. `asked` is the task's parameters, as text."""
        start = self.response.content[:_EXCERPT].decode(errors="replace")
        return blame(self.document.get("body", start), asked)

    def refusal_of_submit(self, errors: Errors, asked: str) -> Refusal | None:
        """As `refusal`, but the words outweigh a status, unless the table gives that a culprit.

        They say only why the provider did not act, and never that it did not.
        """
        refusal = self.refusal(errors)
        if refusal is None or self.listed(errors) not in (None, "server_error"):
            return refusal
        return _BY_BLAME.get(self.blame(asked), refusal)

    def error(self, what: str, errors: Errors) -> Exception:
        """Return what to raise for a reply that did not answer a request which creates nothing."""
        match self.refusal(errors):
            case "throttled":
                return Throttled(str(self), retry_after=self.retry_after)
            case "account_rejected" if self.key_sent:
                return AccountRejected(f"the provider refuses the key: {self}")
            case "account_rejected":
                return UnexpectedReply(f"{self.why_no_key}: {self}")
        return UnexpectedReply(f"{what}: {self}")

    @property
    def why_no_key(self) -> str:
        if self.trusted:
            return "the provider wants a key, and neither api_key_env nor credential gives one"
        return (
            f"the key was withheld from {origin_of(self.response.url)}; if that is the "
            "provider's own and wants the key, add it to trusted_origins"
        )

    def lacks(self, name: str, expression: ParsedResult, **more: Any) -> str:
        """Say why the expression of this name gave nothing of use, so that it can be corrected."""
        if "body" not in self.document and "body" in expression.expression:
            reason = "the reply is not JSON" if self.response.content else "the reply has no body"
        elif not (reason := mismatch(expression, self.document | more) or ""):
            with suppress(JMESPathTypeError):
                picked = search(expression, self.document | more)
                reason = f"it picks {self.excerpt([picked])[1:-1]}"
        source = " ".join(expression.expression.split())
        return f"{name} = {source[:150]!r} finds nothing of use ({self.excerpt(reason)})"

    def words(self, expression: ParsedResult | None) -> str | None:
        """Return the provider's explanation, from where the table or common usage puts it."""
        words = self.pick(expression) or search(_USUAL_WORDS, self.document)
        return self.excerpt(words) if words else None

    @property
    def retry_after(self) -> float | None:
        headers = self.response.headers
        for name, unit in (
            ("retry-after-ms", 1000),
            ("x-ms-retry-after-ms", 1000),
            ("retry-after", 1),
        ):
            with suppress(ValueError):
                if math.isfinite(seconds := float(headers.get(name, "")) / unit):
                    return max(seconds, 0)
        # Measured on the provider's clock where it shows it, since ours may differ.
        now = _date(headers.get("date", "")) or datetime.now(UTC)
        then = _date(headers.get("retry-after", ""))
        return max((then - now).total_seconds(), 0) if then else None

    def excerpt(self, value: object) -> str:
        """Return one short line. The key goes first, since half a key could not be found later."""
        try:
            text = redact(as_text(value), self.api_key)
        except RecursionError:
            return "..."
        line = " ".join("".join(c if c.isprintable() else " " for c in text[:_EXCERPT]).split())
        return line + "..." * (len(text) > _EXCERPT)

    def __str__(self) -> str:
        response = self.response
        start = response.content[:_SHORT_BODY].decode(response.encoding or "utf-8", "replace")
        body: object = start
        if start.lstrip().startswith("<"):
            body = " ".join(_MARKUP.sub(" ", start).split())
        elif len(response.content) <= _SHORT_BODY and "NaN" not in start:
            body = self.document.get("body", start)  # Parsed, its escapes are readable.
        said = self.excerpt(body) or "no body"
        for header in ("location", "operation-location"):
            if target := response.headers.get(header):
                said += f"; its {header} header points to {self.excerpt(target.partition('?')[0])}"
        return f"HTTP {response.status_code}: {said} ({self.excerpt(describe(response.request))})"


def describe(request: httpx.Request) -> str:
    """Name a request without its query or password, either of which may be secret."""
    path = request.url.raw_path.decode().partition("?")[0]
    return f"{request.method} {origin_of(request.url)}{path}"


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
