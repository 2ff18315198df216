"""Histories of today's format must replay, and tasks of earlier formats must not."""

import dataclasses
import gzip
import json
import subprocess
import sys
from collections import defaultdict

import pytest
from temporalio import workflow
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DefaultFailureConverterWithEncodedAttributes
from temporalio.worker import Replayer, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from sluicegate.activities.delivery import PAGE
from sluicegate.admission import provider
from sluicegate.store.encryption import Encryption
from sluicegate.worker import ADMISSION_WORKFLOWS, TASK_WORKFLOWS, WORK_WORKFLOWS
from tests.replay import keys
from tests.replay.record import HISTORIES, ROOT, id_after_reset, load, started, version
from tests.replay.recordings import number, releases

WORKFLOWS = [*ADMISSION_WORKFLOWS, *TASK_WORKFLOWS, *WORK_WORKFLOWS]
ADDED_AFTER = {
    "0.1.0": {
        "SluicegateChanges",
        "SluicegateConfirm",
        "SluicegateControls",
        "SluicegateOnFinalBatch",
    },
    "0.2.0": {"SluicegateEvent", "SluicegateJournal"},
}
"""The types of workflow that the next release brought."""
REMOVED_AFTER = {"0.2.0": {"SluicegateOnFinal"}}
ENCRYPTED = "encrypted.*"
FIRST_OF_THIS_FORMAT = "0.3.0"
FRESH = ("plain", "unknown-job", "encrypted")
"""Between them, these scenarios have every type of workflow."""


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """What this very code writes, and what each release of the same format wrote."""
    into = tmp_path_factory.mktemp("recordings")
    command = [sys.executable, "-m", "tests.replay.record", "--into", into, *FRESH]
    subprocess.run(command, cwd=ROOT, check=True)
    released = (f for f in HISTORIES.iterdir() if number(f.name) >= number(FIRST_OF_THIS_FORMAT))
    return [into / HISTORIES.name / version(), *released]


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


async def replay_all(folder, pattern="*"):
    """Return the id and the error of each workflow that fails."""
    encrypted = {history.run_id: history for history in load(folder, ENCRYPTED)}
    histories = list(load(folder, pattern))
    plain = [history for history in histories if history.run_id not in encrypted]
    others = [history for history in histories if history.run_id in encrypted]
    return await replay(plain) + await replay(others, data_converter=converter(keys.ROTATED))


@pytest.mark.slow
async def test_histories_of_this_format_replay_until_a_rule_changes(recordings, monkeypatch):
    for folder in recordings:
        kinds = {started(history).workflow_type.name for history in load(folder)}
        assert kinds == set(map(name_of, WORKFLOWS))
        assert await replay_all(folder) == []

    monkeypatch.setattr(provider.Admission, "decide", lambda self, now: None)
    ((_, error),) = await replay(list(load(recordings[0], "plain.admission.1")))
    assert isinstance(error, workflow.NondeterminismError)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
@pytest.mark.slow
async def test_no_task_that_an_earlier_format_has_checked_goes_on_as_it_is(release):
    """If one did, it would be run by rules that its history was not written under."""

    def checked(history):
        markers = (event.marker_recorded_event_attributes for event in history.events)
        return any(b"sluicegate.check" in marker.SerializeToString() for marker in markers)

    tasks = [h for h in load(HISTORIES / release, "[a-d]*.task-*") if checked(h)]

    assert len(tasks) > 10
    assert len(await replay(tasks)) == len(tasks)


@releases(HISTORIES)
async def test_a_page_is_the_same_in_every_format(folder):
    assert list(load(folder, "*.page.*"))
    assert await replay_all(folder, "*.page.*") == []


def types_in(folder):
    """The types of workflow that a release had."""
    gone = (kinds for last, kinds in REMOVED_AFTER.items() if number(last) >= number(folder.name))
    later = (kinds for after, kinds in ADDED_AFTER.items() if number(after) >= number(folder.name))
    return set(map(name_of, WORKFLOWS)).union(*gone).difference(*later)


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
