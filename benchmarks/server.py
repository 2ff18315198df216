"""A fresh embedded Temporal server, and its own counts of what it was asked to do."""

import asyncio
import re
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from temporalio.client import Client

from sluicegate.embedded import LOG, embedded_server

METRICS_LAG = 1.5
"""The server publishes its counters once a second."""


@dataclass(frozen=True)
class Server:
    address: str
    pid: int
    directory: Path
    temporal: Client

    async def events(self) -> Counter[str]:
        """The events of all histories, by type of workflow."""
        events: Counter[str] = Counter()
        async for run in self.temporal.list_workflows():
            handle = self.temporal.get_workflow_handle(run.id, run_id=run.run_id)
            # A list gives the length of closed runs only.
            length = run.history_length or (await handle.describe()).history_length
            events[run.workflow_type] += length
        return events

    async def actions(self) -> Counter[str]:
        """By kind, the server's `action` metric: its estimate of what Temporal Cloud bills."""
        await asyncio.sleep(METRICS_LAG)
        port = re.findall(r":(\d+)/metrics", (self.directory / LOG).read_text())[0]
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            metrics = (await http.get(f"http://127.0.0.1:{port}/metrics")).text
        actions: Counter[str] = Counter()
        for labels, count in re.findall(r"^action\{(.*)\} (\S+)$", metrics, re.MULTILINE):
            label = dict(re.findall(r'(\w+)="([^"]*)"', labels))
            if label["namespace"] == "default":
                actions[label["action_type"]] += round(float(count))
        if not actions:
            raise RuntimeError("this Temporal server has no `action` metric")
        return actions

    async def completed(self, workflow: str) -> int:
        query = f"WorkflowType = '{workflow}' AND ExecutionStatus = 'Completed'"
        return (await self.temporal.count_workflows(query)).count


@asynccontextmanager
async def temporal_server() -> AsyncIterator[Server]:
    with tempfile.TemporaryDirectory(prefix="sluicegate-bench-") as name:
        async with embedded_server(Path(name), ui=False) as server:
            temporal = await Client.connect(server.address)
            yield Server(server.address, server.pid, Path(name), temporal)
