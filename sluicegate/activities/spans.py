"""A task's spans. They are made from its record once it has ended, so no crash leaves one open."""

import json
from contextlib import suppress
from datetime import datetime

from sluicegate.model.records import Record
from sluicegate.model.units import utc
from sluicegate.store import traces
from sluicegate.store.deployment import Deployment, Handle, start_of
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.tasks import parse_request, read_details, read_life

_TEMPORALS_HEADER = "_tracer-data"


async def trace_of(deployment: Deployment, handle: Handle) -> str | None:
    """The caller's `traceparent`: from our client, or from a workflow or client of Temporal's."""
    if traces.tracer() is None:
        return None
    with unless_missing(), suppress(ValueError, LookupError, TypeError):
        start = await start_of(handle)
        request, *_ = await deployment.decode(handle, start.input.payloads)
        header = start.header.fields[_TEMPORALS_HEADER]
        return parse_request(request).trace or str(json.loads(header.data)["traceparent"])
    return None


async def export_spans(deployment: Deployment, handle: Handle, record: Record) -> None:
    tracer, run = traces.tracer(), await describe(handle)
    if not (tracer and run and record.ended_at):
        return
    from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

    began, ended = (await read_life(deployment, run)).created_at, record.ended_at
    accepted = (await read_details(run)).accepted_at
    # A retry may take over the job of an earlier life, which was sent before this one began.
    sent = min(max(record.submitted_at or ended, began), ended)
    answered = min(max(utc(accepted), sent), ended) if accepted else ended
    names = {"task_id": record.id, "tenant": record.tenant, "handler": record.handler}
    facts = {
        "provider": record.provider,
        "status": record.status.value,
        "error": record.error.code if record.error else None,
        **{f"usage.{unit}": float(amount) for unit, amount in record.usage.items()},
    }
    task = tracer.start_span(
        f"task {record.handler}",
        traces.context_of(await trace_of(deployment, handle)),
        SpanKind.CONSUMER,
        traces.named(names | facts),
        start_time=_nanoseconds(began),
    )
    stages = ("waiting", began, sent), ("submit", sent, answered), ("job", answered, ended)
    for name, start, end in stages:
        if start < end:
            under, attributes = set_span_in_context(task), traces.named(names)
            span = tracer.start_span(
                name, under, attributes=attributes, start_time=_nanoseconds(start)
            )
            span.end(_nanoseconds(end))
    if record.error:
        task.set_status(StatusCode.ERROR, record.error.code)
    task.end(_nanoseconds(ended))


def _nanoseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e6) * 1000
