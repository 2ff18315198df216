"""A task is one small trace under its caller's, and never in another's."""

import asyncio
import json
import subprocess
import sys
from collections import Counter, defaultdict

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from sluicegate.testing import until
from tests.handlers.stub import Answer, Stub
from tests.tasks import acme, submit

APP = "tests.events.traced_app"


async def test_tasks_that_end_together_stay_in_their_callers_traces(
    provider, config_file, temporal_server
):
    config = config_file(acme(provider) | {"on_final": f"{APP}:follow_up"})
    command = [sys.executable, "-m", APP, temporal_server.address, config]
    output = await asyncio.to_thread(subprocess.check_output, command, timeout=120)

    traces = defaultdict(list)
    for span in json.loads(output):
        traces[span["context"]["trace_id"]].append(span)
    assert (len(traces), b"private" in output) == (8, False)
    for spans in traces.values():
        [root] = [span for span in spans if span["parent_id"] is None]
        ours = [span for span in spans if span is not root]
        stages = ("create ocr", "task ocr", "waiting", "submit", "job")
        assert Counter(span["name"] for span in ours) == dict.fromkeys(stages, 2)
        assert {f"request {s['attributes']['sluicegate.tenant']}" for s in ours} == {root["name"]}
        assert {span["parent_id"] for span in ours} <= {s["context"]["span_id"] for s in spans}


async def test_the_standard_variables_are_enough_for_a_worker(deploy, spawn_worker, provider):
    provider.direct = True
    with Stub({"POST /v1/traces": Answer()}) as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "100"}
        await spawn_worker(acme(provider), env=env | {"NO_PROXY": "127.0.0.1"})
        await submit(await deploy(acme(provider), worker=False), "x", params={"fail": True})

        def spans():
            sent = [ExportTraceServiceRequest.FromString(r.content) for r in collector.requests]
            scopes = [s for each in sent for r in each.resource_spans for s in r.scope_spans]
            found = {span.name: span for scope in scopes for span in scope.spans}
            return "task ocr" in found and found

        found = await until(spans)
    assert found.keys() == {"task ocr", "waiting", "submit"}
    assert found["task ocr"].status.code == found["task ocr"].status.STATUS_CODE_ERROR
    assert "sluicegate.usage.tasks" in {each.key for each in found["task ocr"].attributes}
