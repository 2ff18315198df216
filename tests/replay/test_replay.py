"""Histories that earlier versions wrote must replay on this one."""

import dataclasses
import gzip
import json
import sys
from collections import defaultdict

import pytest
from temporalio import workflow
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DefaultFailureConverterWithEncodedAttributes
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from sluicegate.activities.delivery import PAGE
from sluicegate.admission import provider
from sluicegate.store.encryption import Encryption
from sluicegate.worker import ADMISSION_WORKFLOWS, TASK_WORKFLOWS
from tests.replay import keys
from tests.replay.record import HISTORIES, id_after_reset, load, started
from tests.replay.recordings import number, releases

WORKFLOWS = [*ADMISSION_WORKFLOWS, *TASK_WORKFLOWS]
ADDED_AFTER = {
    "0.1.0": {
        "SluicegateChanges",
        "SluicegateConfirm",
        "SluicegateControls",
        "SluicegateOnFinalBatch",
    }
}
"""The types of workflow that the next release brought."""
NUMBERED = "[0-9]*"
ENCRYPTED = "encrypted.*"


def scenarios():
    """A file's name begins with its scenario. The earliest recordings have a number instead.

    The sandbox takes most of a replay's time, so only a scenario's first recording gets it.
    """
    seen = set()
    for folder in sorted(HISTORIES.iterdir()):
        names = {file.name.partition(".")[0] for file in folder.iterdir()}
        for pattern in sorted({NUMBERED if n[0].isdigit() else f"{n}.*" for n in names}):
            runner = UnsandboxedWorkflowRunner if pattern in seen else sandbox
            seen.add(pattern)
            yield pytest.param(folder, pattern, runner, id=f"{folder.name}/{pattern}")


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


class AfterReset(WorkflowRunner):
    """Gives a run that a reset made its own id, as a worker does.

    The SDK's replayer gives it that of the run it was copied from, which would hide the reset.
    """

    def __init__(self, run_id, runner):
        self._run_id, self._runner = run_id, runner

    def prepare_workflow(self, defn):
        self._runner.prepare_workflow(defn)

    def create_instance(self, det):
        info = dataclasses.replace(det.info, run_id=self._run_id)
        return self._runner.create_instance(dataclasses.replace(det, info=info))


def converter(variable):
    return dataclasses.replace(
        pydantic_data_converter,
        payload_codec=Encryption(keys.VARIABLES[variable], variable),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )


async def replay(histories, make_runner=sandbox, data_converter=pydantic_data_converter):
    """Return the id and the error of each workflow that fails."""
    groups = defaultdict(list)
    for history in histories:
        groups[id_after_reset(history)].append(history)
    failures = []
    for run_id, group in groups.items():
        runner = AfterReset(run_id, make_runner()) if run_id else make_runner()
        failures += await replay_with(runner, group, data_converter)
    return failures


async def replay_with(runner, histories, data_converter):
    async def stream():
        for history in histories:
            yield history

    # The sandbox imports each workflow that it is given once more, which takes a while.
    kinds = {started(history).workflow_type.name for history in histories}
    replayer = Replayer(
        workflows=[each for each in WORKFLOWS if name_of(each) in kinds],
        workflow_runner=runner,
        data_converter=data_converter,
        build_id="tests",
    )
    results = await replayer.replay_workflows(stream(), raise_on_replay_failure=False)
    ids = {history.run_id: history.workflow_id for history in histories}
    return [(ids.get(run, run), error) for run, error in results.replay_failures.items()]


@pytest.mark.parametrize(("folder", "pattern", "make_runner"), list(scenarios()))
async def test_histories_replay(folder, pattern, make_runner):
    histories = list(load(folder, pattern))
    codec = [converter(keys.ROTATED)] if pattern == ENCRYPTED else []

    assert histories
    assert await replay(histories, make_runner, *codec) == []


def types_in(folder):
    """Those of today's types of workflow that a release had."""
    later = (kinds for after, kinds in ADDED_AFTER.items() if number(after) >= number(folder.name))
    return set(map(name_of, WORKFLOWS)).difference(*later)


@releases(HISTORIES)
def test_every_type_of_workflow_is_recorded(folder):
    firsts = (json.loads(gzip.decompress(f.read_bytes()))["events"][0] for f in folder.iterdir())
    starts = (event["workflowExecutionStartedEventAttributes"] for event in firsts)
    assert {start["workflowType"]["name"] for start in starts} == types_in(folder)


@releases(HISTORIES, since="0.2.0")
def test_every_type_of_workflow_is_recorded_with_encryption(folder):
    starts = map(started, load(folder, ENCRYPTED))
    encrypted = (s for s in starts if s.input.payloads[0].metadata["encoding"] == b"binary/fernet")
    assert {start.workflow_type.name for start in encrypted} == types_in(folder)


def test_the_earliest_page_still_opens():
    (page,) = load(HISTORIES / "0.1.0", "20-page-*")
    entries = PAGE.unpack(started(page).input.payloads[0].data)
    assert {entry.lane.account for entry in entries} == {"closed"}


@releases(HISTORIES)
async def test_a_changed_rule_is_noticed(folder, monkeypatch):
    monkeypatch.setattr(provider.Admission, "decide", lambda self, now: None)

    ((_, error),) = await replay(list(load(folder, "plain.admission.1")))

    assert isinstance(error, workflow.NondeterminismError)
