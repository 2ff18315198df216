"""Histories that earlier versions wrote must replay on this one."""

import sys

import pytest
from temporalio import workflow
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from sluicegate.activities.delivery import PAGE
from sluicegate.admission import provider
from sluicegate.worker import ADMISSION_WORKFLOWS, TASK_WORKFLOWS
from tests.replay.record import HISTORIES, load, started

WORKFLOWS = [*ADMISSION_WORKFLOWS, *TASK_WORKFLOWS]
ADDED_AFTER = {
    "0.1.0": {
        "SluicegateChanges",
        "SluicegateConfirm",
        "SluicegateControls",
        "SluicegateOnFinalBatch",
    }
}
NUMBERED = "[0-9]*"
VERSIONS = pytest.mark.parametrize("folder", sorted(HISTORIES.iterdir()), ids=lambda f: f.name)


def scenarios():
    """A file's name begins with its scenario. The earliest recordings have a number instead."""
    for folder in sorted(HISTORIES.iterdir()):
        names = {file.name.partition(".")[0] for file in folder.iterdir()}
        for pattern in sorted({NUMBERED if n[0].isdigit() else f"{n}.*" for n in names}):
            yield pytest.param(folder, pattern, id=f"{folder.name}/{pattern}")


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


def name_of(definition):
    return workflow._Definition.must_from_class(definition).name


async def replay(histories):
    async def stream():
        for history in histories:
            yield history

    # The sandbox imports each workflow that it is given once more, which takes a while.
    kinds = {started(history).workflow_type.name for history in histories}
    replayer = Replayer(
        workflows=[each for each in WORKFLOWS if name_of(each) in kinds],
        workflow_runner=sandbox(),
        data_converter=pydantic_data_converter,
        build_id="tests",
    )
    results = await replayer.replay_workflows(stream(), raise_on_replay_failure=False)
    ids = {history.run_id: history.workflow_id for history in histories}
    return [(ids.get(run, run), error) for run, error in results.replay_failures.items()]


@pytest.mark.parametrize(("folder", "pattern"), list(scenarios()))
async def test_histories_replay(folder, pattern):
    histories = list(load(folder, pattern))

    assert histories
    assert await replay(histories) == []


@VERSIONS
def test_every_type_of_workflow_is_recorded(folder):
    recorded = {started(history).workflow_type.name for history in load(folder)}
    assert len(recorded | ADDED_AFTER.get(folder.name, set())) == len(WORKFLOWS)


def test_the_earliest_page_still_opens():
    (page,) = load(HISTORIES / "0.1.0", "20-page-*")
    entries = PAGE.unpack(started(page).input.payloads[0].data)
    assert {entry.lane.account for entry in entries} == {"closed"}


async def test_a_changed_rule_is_noticed(monkeypatch):
    monkeypatch.setattr(provider.Admission, "decide", lambda self, now: None)

    ((_, error),) = await replay(list(load(max(HISTORIES.iterdir()), "plain.admission.1")))

    assert isinstance(error, workflow.NondeterminismError)
