"""How `try` shows requests, replies and what expressions picked from them."""

import json
import re
from typing import Any

import httpx

from sluicegate.cli.common import print_json, say
from sluicegate.handlers.contract import Handler
from sluicegate.handlers.credentials import Credentials
from sluicegate.handlers.watching import Watcher
from sluicegate.model.limits import Limit
from sluicegate.model.usage import format_amount

_LONGEST_TEXT = 2000
_SECRET_NAME = re.compile(r"auth|key$|token|secret|password|cookie|sig|credential", re.IGNORECASE)
_HARMLESS_NAME = re.compile(r"idempotency|page|www-|rate-?limit", re.IGNORECASE)
_DULL_HEADERS = {"accept", "accept-encoding", "connection", "content-length", "host", "user-agent"}
_QUERY_FIELD = re.compile(r"([?&])([\w.-]+)=([^&\s\"'\\]+)")


class Transcript(Watcher):
    """Prints what happens, without keys or signatures, and without control characters."""

    def __init__(self, credentials: Credentials, handler: Handler[Any], as_json: bool) -> None:
        self._credentials = credentials
        self._handler = handler
        self._as_json = as_json
        self._picked: set[str] = set()

    def request(self, request: httpx.Request) -> None:
        url = request.url.copy_with(userinfo=b"")
        try:
            body = request.content
        except httpx.RequestNotRead:
            body = f"({request.headers.get('content-length', 'some')} bytes in parts)".encode()
        self._message("request", ">", f"{request.method} {url}", request.headers, body)

    def reply(self, response: httpx.Response) -> None:
        self._picked.clear()
        self._message(
            "reply", "<", f"HTTP {response.status_code}", response.headers, response.content
        )
        for limit in self._handler.limits_in(response.headers):
            left = "" if limit.remaining is None else f", {format_amount(limit.remaining)} left"
            self.event("stated limit", f"{Limit(limit.amount, limit.seconds, limit.unit)}{left}")

    def picked(self, expression: str, value: object) -> None:
        if expression in self._picked:
            return
        self._picked.add(expression)
        try:
            shown = self.clean(json.dumps(value, ensure_ascii=False))
        except RecursionError:
            shown = "..."
        source = " ".join(expression.split())
        if self._as_json:
            print_json({"event": "picked", "expression": source, "value": shown})
        else:
            say(f"  {source} = {shown}", "cyan")

    def event(self, name: str, text: str, **fields: Any) -> None:
        if self._as_json:
            print_json({"event": name, "message": self.clean(text), **fields})
        else:
            say(f"{name}: {self.clean(text)}", "bold")

    def result(self, result: object) -> None:
        """Print it whole and with its links intact, since it was paid for and is kept nowhere."""
        data = json.dumps(result, ensure_ascii=False).encode(errors="replace")
        text = self._credentials.scrub(data).decode()
        if self._as_json:
            print_json({"event": "succeeded", "result": json.loads(text)})
        else:
            say(f"succeeded: {text}")

    def clean(self, text: str) -> str:
        text = self._credentials.scrub_text(text)
        shown = _QUERY_FIELD.sub(
            lambda m: f"{m[1]}{m[2]}={_masked(m[2], m[3])}", text[:_LONGEST_TEXT]
        )
        return shown + "..." * (len(text) > _LONGEST_TEXT)

    def _message(
        self, kind: str, mark: str, line: str, headers: httpx.Headers, body: bytes
    ) -> None:
        shown = {
            name: self.clean(_masked(name, value))
            for name, value in headers.items()
            if name not in _DULL_HEADERS
        }
        # The key goes before the body is cut, since half a key could not be found.
        text = self.clean(
            self._credentials.scrub(body)[: 4 * _LONGEST_TEXT + 1].decode(errors="replace")
        )
        if self._as_json:
            print_json({"event": kind, "line": self.clean(line), "headers": shown, "body": text})
            return
        say(f"{mark} {self.clean(line)}", "bold")
        for name, value in shown.items():
            say(f"{mark}   {self.clean(name)}: {value}", "dim")
        if text:
            say(f"{mark}   {' '.join(text.split())}")


def _masked(name: str, value: str) -> str:
    """A table may hold a secret of its own, which only its name gives away."""
    if not _SECRET_NAME.search(name) or _HARMLESS_NAME.search(name):
        return value
    scheme = re.match(r"(Bearer|Basic|Token|Key) ", value)
    return f"{scheme[0] if scheme else ''}[redacted]"
