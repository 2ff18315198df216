"""What a provider's reply says, and what it means when it is not the one hoped for."""

import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, Literal, get_args
from urllib.parse import urljoin

import httpx
from jmespath.exceptions import JMESPathTypeError
from jmespath.parser import ParsedResult

from sluicegate.handlers.http.tables import Errors
from sluicegate.handlers.http.templates import as_text

Refusal = Literal["throttled", "account_rejected", "rejected", "lost"]

_REFUSALS: tuple[Refusal, ...] = get_args(Refusal)
_EXCERPT = 500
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


class UnexpectedReply(Exception):
    """From a submit, the outcome is unknown. From a poll, the job is asked about again."""


@dataclass
class Reply:
    response: httpx.Response
    api_key: str | None

    @cached_property
    def document(self) -> dict[str, Any]:
        """What expressions search. It has no `body` unless the reply is JSON."""
        document = {"status": self.response.status_code, "headers": dict(self.response.headers)}
        with suppress(ValueError):
            document["body"] = self.response.json()
        return document

    def pick(self, expression: ParsedResult | None) -> Any:
        """Return the expression's value, or None if the reply is not shaped as it expects."""
        try:
            return expression.search(self.document) if expression else None
        except JMESPathTypeError:
            return None

    def word(self, expression: ParsedResult | None) -> str | None:
        """Return an id, URL, status or code as text."""
        value = self.pick(expression)
        return as_text(value) if isinstance(value, str | int | float) and value != "" else None

    def link(self, expression: ParsedResult | None) -> str | None:
        """Return a URL that the reply names, made absolute."""
        url = self.word(expression)
        return url and urljoin(str(self.response.url), url)

    def refusal(self, errors: Errors) -> Refusal | None:
        """Say why the provider did not act on the request. None if it may have."""
        if self.response.is_success or self.response.is_client_error:
            code = self.word(errors.code)
            for kind in _REFUSALS:
                if code in map(str, getattr(errors, kind)):
                    return kind
        otherwise: Refusal | None = "rejected" if self.response.is_client_error else None
        return _BY_STATUS.get(self.response.status_code, otherwise)

    @property
    def retry_after(self) -> float | None:
        headers = self.response.headers
        value = headers.get("retry-after", "")
        with suppress(ValueError):
            return max(float(value), 0) if math.isfinite(float(value)) else None
        # Measured on the provider's clock where it shows it, since ours may differ.
        now = _date(headers.get("date", "")) or datetime.now(UTC)
        return max((then - now).total_seconds(), 0) if (then := _date(value)) else None

    def excerpt(self, value: object) -> str:
        """Return one short line. The key goes first, since half a key could not be found later."""
        text = as_text(value)
        if self.api_key:
            text = text.replace(self.api_key, "[redacted]")
        line = " ".join("".join(c if c.isprintable() else " " for c in text[:_EXCERPT]).split())
        return line + "..." * (len(text) > _EXCERPT)

    def __str__(self) -> str:
        body = self.excerpt(self.document.get("body", self.response.text))
        return f"HTTP {self.response.status_code}: {body or 'no body'}"


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
