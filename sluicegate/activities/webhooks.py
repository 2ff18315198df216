"""Events as webhooks: their bodies, and one signed request in the Standard Webhooks form."""

import asyncio
import html
import json
import os
import sys
from datetime import UTC, datetime
from typing import Any, Literal

import httpx
from pydantic_core import to_json
from standardwebhooks import Webhook as Signer

from sluicegate.handlers.connections import http_client
from sluicegate.model.alerts import Alert
from sluicegate.model.config import Config, EventType, WebhookConfig
from sluicegate.model.errors import ConfigError, SluicegateError
from sluicegate.model.markdown import code
from sluicegate.model.records import Record
from sluicegate.store.events import WEBHOOK

TRIED_FOR = 3 * 86400.0
LONGEST_WAIT = 900.0
"""Between two tries."""

_TIMEOUT = 15.0
_AT_ONCE = 50
_LONGEST_LINE = 60.0
"""An event that has not had its turn by then is tried later, so that a worker can stop."""
_LARGEST_BODY = 64 * 2**10
"""Many servers refuse a body of over 100 kB unless told otherwise."""
_ANY_SIZE = {"max_bytes": sys.maxsize}
"""Of a reply, since only its status is read."""
_BULKY = ("params", "metadata", "jobs", "result", "files")
"""What a body that is too large leaves out, in this order."""


class WebhookFailed(SluicegateError):
    """It names no URL, since a chat's is a secret."""


class Webhook:
    """It has connections of its own, so that a receiver that hangs takes none from another."""

    def __init__(self, name: str, config: WebhookConfig) -> None:
        self.events = config.events
        self._url = config.url or _variable(name, config.url_env or "")
        try:
            is_valid = (url := httpx.URL(self._url)).scheme in ("http", "https") and url.host
        except httpx.InvalidURL:
            is_valid = False
        if not is_valid:
            raise ConfigError(f"webhooks.{name}: {config.url_env or 'url'} is not an http(s) URL")
        secrets = _variable(name, config.secret_env).split(",") if config.secret_env else []
        try:
            self._signers = [Signer(secret.strip()) for secret in secrets]
        except Exception:
            raise ConfigError(
                f"webhooks.{name}: {config.secret_env} must hold base64, with or without whsec_ "
                "before it; `openssl rand -base64 32` makes a secret"
            ) from None
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self.http = http_client(timeout=None, limits=httpx.Limits(max_connections=None))

    async def send(self, id: str, body: str) -> None:
        now, id = datetime.now(UTC), f"msg_{id}"
        headers = {
            "content-type": "application/json",
            "webhook-id": id,
            "webhook-timestamp": str(int(now.timestamp())),
        }
        if self._signers:
            headers["webhook-signature"] = " ".join(s.sign(id, now, body) for s in self._signers)
        try:
            async with asyncio.timeout(_LONGEST_LINE) as limit, self._turns:
                limit.reschedule(asyncio.get_running_loop().time() + _TIMEOUT)
                async with self.http.stream(
                    "POST", self._url, content=body, headers=headers, extensions=_ANY_SIZE
                ) as reply:
                    status = reply.status_code
        except TimeoutError:
            raise WebhookFailed("no answer in time") from None
        except httpx.HTTPError as error:
            raise WebhookFailed(f"no answer: {type(error).__name__}") from None
        if not httpx.codes.is_success(status):
            raise WebhookFailed(f"it answered HTTP {status}")


def load_webhooks(config: Config, event: EventType | None = None) -> dict[str, Webhook]:
    """By their names as receivers. Raises `ConfigError` for a variable that is missing or wrong."""
    return {
        WEBHOOK + name: Webhook(name, table)
        for name, table in config.webhooks.items()
        if event is None or event in table.events
    }


def _variable(webhook: str, name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise ConfigError(f"webhooks.{webhook} names the variable {name}, which is not set")
    return value


def task_ended(record: Record) -> str:
    sizes = {name: len(to_json(getattr(record, name), inf_nan_mode="null")) for name in _BULKY}
    room, omitted = _LARGEST_BODY - len(record.model_dump_json(exclude=set(_BULKY))), []
    for name in reversed(_BULKY):
        if sizes[name] < room - 500:
            room -= sizes[name]
        else:
            omitted.append(name)
    data = record.model_dump(mode="json", exclude=set(omitted))
    return _body("task.ended", record.ended_at, data=data, omitted=omitted)


def attention(alert: Alert, state: Literal["started", "ended"]) -> str:
    """A provider's own words are left out, since they may quote a task."""
    # In a code span, and with these characters changed, no chat finds a mention or a link.
    quoted = html.escape(code(alert.text, 1000), quote=False).replace("@", "@\N{ZERO WIDTH SPACE}")
    text = f"{'Needs attention' if state == 'started' else 'Resolved'}: {quoted}"
    data = alert.model_dump(mode="json", exclude={"detail"}) | {"state": state}
    return _body("attention", None, text=text, data=data)


def _body(type: EventType, at: datetime | None, **fields: Any) -> str:
    timestamp = (at or datetime.now(UTC)).isoformat().replace("+00:00", "Z")
    body = {"type": type, "timestamp": timestamp, **fields}
    return json.dumps(body, ensure_ascii=False, separators=(",", ":"))
