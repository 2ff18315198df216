"""OpenTelemetry, where the application or the `OTEL_*` variables have set it up."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from sluicegate.model.logs import log

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Tracer

_ENABLING = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)
_NAME = "sluicegate"


def tracer() -> "Tracer | None":
    """The application's own provider comes first. Without either, nothing is imported."""
    if api := sys.modules.get("opentelemetry.trace"):
        provider = api.get_tracer_provider()
        if not isinstance(provider, api.ProxyTracerProvider | api.NoOpTracerProvider):
            found: Tracer = provider.get_tracer(_NAME)
            return found
    return _from_environment() if any(map(os.environ.get, _ENABLING)) else None


@cache
def _from_environment() -> "Tracer | None":
    variable = os.environ.get
    name = variable("OTEL_TRACES_EXPORTER") or "otlp"
    if name == "none" or variable("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if name == "otlp":
        protocol = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or variable(
            "OTEL_EXPORTER_OTLP_PROTOCOL"
        )
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    if not (exporters := list(entry_points(group="opentelemetry_traces_exporter", name=name))):
        log.warning("no traces: the exporter %s is missing; pip install 'sluicegate[otel]'", name)
        return None
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes.get("service.name")).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": _NAME}))
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(exporters[0].load()()))
    return provider.get_tracer(_NAME)


@contextmanager
def creating(handler: str, attributes: Mapping[str, str | None]) -> Iterator[str | None]:
    """A span for the creation of a task. Yields its `traceparent`, for the task to keep."""
    if (found := tracer()) is None:
        yield None
        return
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    with found.start_as_current_span(
        f"create {handler}",
        kind=SpanKind.PRODUCER,
        attributes=named(attributes),
        record_exception=False,  # An error may quote a parameter.
        set_status_on_exception=False,
    ):
        TraceContextTextMapPropagator().inject(carrier)
        yield carrier.get("traceparent")


@contextmanager
def within(traceparent: str | None, *, unless_traced: bool = False) -> Iterator[None]:
    """The block's spans go under this one. With None, each begins a trace."""
    if tracer() is None:
        yield
        return
    from opentelemetry import context, trace

    stays = unless_traced and trace.get_current_span().get_span_context().is_valid
    token = context.attach(context.get_current() if stays else context_of(traceparent))
    try:
        yield
    finally:
        context.detach(token)


def context_of(traceparent: str | None) -> "Context":
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""}, Context())


def named(attributes: Mapping[str, str | float | None]) -> dict[str, str | float]:
    return {f"{_NAME}.{key}": value for key, value in attributes.items() if value is not None}


def is_temporals_tracing(interceptor: object) -> bool:
    """It gives each step of a task a span, and shared workflows would mix the tasks' traces."""
    modules = (kind.__module__ for kind in type(interceptor).__mro__)
    return any(module.startswith("temporalio.contrib.opentelemetry") for module in modules)
