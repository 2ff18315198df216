"""Histories that earlier versions wrote must replay on this one."""

import gzip
import json
import sys

import pytest
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from sluicegate.activities.delivery import PAGE
from sluicegate.admission import provider
from sluicegate.worker import ADMISSION_WORKFLOWS, TASK_WORKFLOWS
from tests.replay.record import HISTORIES

WORKFLOWS = [*ADMISSION_WORKFLOWS, *TASK_WORKFLOWS]
VERSIONS = pytest.mark.parametrize("folder", sorted(HISTORIES.iterdir()), ids=lambda f: f.name)


def load(folder):
    for file in sorted(folder.iterdir()):
        history = json.loads(gzip.decompress(file.read_bytes()))
        id = history["events"][0]["workflowExecutionStartedEventAttributes"]["workflowId"]
        yield WorkflowHistory.from_json(id, history)


def started(history):
    return history.events[0].workflow_execution_started_event_attributes


def sandbox():
    """Workers run without one. This one imports the workflows' own modules anew, restricted."""
    outside = {
        name
        for name in sys.modules
        if name.startswith("sluicegate.") and not name.startswith("sluicegate.workflows")
    }
    return SandboxedWorkflowRunner(
        restrictions=SandboxRestrictions.default.with_passthrough_modules(*outside, "pydantic")
    )


async def replay(histories):
    async def stream():
        for history in histories:
            yield history

    replayer = Replayer(
        workflows=WORKFLOWS, workflow_runner=sandbox(), data_converter=pydantic_data_converter
    )
    await replayer.replay_workflows(stream())


@VERSIONS
async def test_every_type_of_workflow_replays(folder):
    histories = list(load(folder))

    await replay(histories)

    assert len({started(history).workflow_type.name for history in histories}) == len(WORKFLOWS)


@VERSIONS
def test_pages_still_open(folder):
    pages = [started(h).input.payloads[0].data for h in load(folder) if "/page/" in h.workflow_id]
    assert {entry.lane.account for page in pages for entry in PAGE.unpack(page)} == {"closed"}


async def test_a_changed_rule_is_noticed(monkeypatch):
    monkeypatch.setattr(provider.Admission, "decide", lambda self, now: None)
    histories = [h for h in load(max(HISTORIES.iterdir())) if "/admission/" in h.workflow_id]
    with pytest.raises(workflow.NondeterminismError):
        await replay(histories)
