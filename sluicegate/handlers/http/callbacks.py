"""A table's `callback`: asking the provider for one, and reading which job it names."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

import httpx
from jmespath.exceptions import JMESPathError

from sluicegate.handlers.bodies import Unusable
from sluicegate.handlers.contract import Context
from sluicegate.handlers.documents import parse
from sluicegate.handlers.http.expressions import search
from sluicegate.handlers.http.jobs import with_built_ins
from sluicegate.handlers.http.tables import BilledCall, Callback, EndpointTable, SubmitCallback
from sluicegate.handlers.http.templates import Values, fill
from sluicegate.model.records import LONGEST_JOB_ID

LARGEST_CALLBACK = 2**20
"""A larger body is not read. Its callback still has the job polled."""


def asking_for_callback(
    table: EndpointTable, call: BilledCall, values: Values, body: Values, ctx: Context
) -> tuple[BilledCall, Values]:
    """The submit and its default body, with the callback's fields if they can be used."""
    callback = table.callback
    if not (isinstance(callback, SubmitCallback) and _usable(callback, table, ctx.callback_url)):
        return call, body
    own: dict[str, Values] = {
        "headers": call.headers,
        "query": call.query,
        "body": body if call.body is None else call.body,
    }
    merged: dict[str, Any] = {}
    for part, fields in own.items():
        added = fill(getattr(callback, part), with_built_ins({}, ctx))
        sent = fields if fields is body else fill(dict(fields), values)
        if sent.keys() & added.keys():  # The task has a webhook of its own.
            return call, body
        merged[part] = {**fields, **added}
    if call.body is None:
        body = merged.pop("body")
    return call.model_copy(update=merged), body


def _usable(callback: SubmitCallback, table: EndpointTable, url: str | None) -> bool:
    """A provider that cannot use an address may reject the whole submit for it."""
    if url is None or len(url) > (callback.max_url_length or len(url)):
        return False
    return _is_public(url) or not _is_public(table.base_url)


def _is_public(url: str) -> bool:
    """Whether it is HTTPS, to a name such as the internet has."""
    parsed = httpx.URL(url)
    with suppress(ValueError):
        ip_address(parsed.host)
        return False
    private = parsed.host.endswith((".localhost", ".local", ".internal")) or "." not in parsed.host
    return parsed.scheme == "https" and not private


def named_job(callback: Callback | None, body: bytes, headers: Mapping[str, str]) -> str | None:
    """The id that `callback.job_id` picks, if it is one that a job can have."""
    if not (callback and callback.job_id) or len(body) > LARGEST_CALLBACK:
        return None
    document: dict[str, Any] = {"headers": {name.lower(): text for name, text in headers.items()}}
    with suppress(ValueError, Unusable):
        document["body"] = parse(body)
    with suppress(JMESPathError):
        if type(value := search(callback.job_id, document)) in (str, int):
            id = str(value)
            return id if id.strip() and id.isprintable() and len(id) <= LONGEST_JOB_ID else None
    return None
