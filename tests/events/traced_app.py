"""An application with OpenTelemetry's SDK and Temporal's interceptor. It prints its spans."""

import asyncio
import json
import sys

import temporalio.client
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from temporalio.contrib.opentelemetry import TracingInterceptor

from sluicegate import Client, Worker
from sluicegate.testing import until


def follow_up(record, ctx):
    if not record.id.endswith("-next"):
        ctx.client.submit("ocr", id=f"{record.id}-next", tenant=record.tenant)


async def main(address, config):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    temporal = await temporalio.client.Client.connect(address, interceptors=[TracingInterceptor()])
    client = Client(temporal, config)

    async def request(tenant):
        with trace.get_tracer("app").start_as_current_span(f"request {tenant}"):
            await client.submit("ocr", {"name": "private"}, id=tenant, tenant=tenant)

    async with Worker(client):
        await asyncio.gather(*(request(f"t{n}") for n in range(8)))
        await until(lambda: sum(s.name == "task ocr" for s in spans.get_finished_spans()) == 16)
    print(json.dumps([json.loads(span.to_json()) for span in spans.get_finished_spans()]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
