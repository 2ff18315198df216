"""What earlier versions stored must open on this one, with nothing left out."""

import gzip
import json
import shutil
import zlib

import pytest

from sluicegate import Status, TaskSummary
from sluicegate.activities.delivery import PAGE
from sluicegate.admission.ledger import LEDGER
from sluicegate.admission.provider import Admission
from sluicegate.admission.state import STATE
from sluicegate.batch.state import open_state
from sluicegate.store.blobs import read_result
from sluicegate.store.job_record import JobRecord
from sluicegate.store.singletons import Directory
from tests.replay.record import STORED

VERSIONS = pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda f: f.name)


def files(folder, pattern):
    found = sorted(folder.glob(pattern))
    assert found
    return found


def opened(data):
    return json.loads(zlib.decompress(data))


def cut_to(new, old):
    """`new` without the fields, named or at the end of a tuple, that `old` did not have yet."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: cut_to(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list):
        return [cut_to(*pair) for pair in zip(new, old, strict=False)]
    return new


@VERSIONS
@pytest.mark.parametrize(
    ("pattern", "packer"),
    [("*.admission.*", STATE), ("*.ledger.*", LEDGER), ("pages.page.*", PAGE)],
    ids=["admission", "ledger", "page"],
)
def test_packed_data_loses_nothing(folder, pattern, packer):
    for file in files(folder, pattern):
        old = opened(file.read_bytes())
        new = opened(packer.pack(packer.unpack(file.read_bytes())))
        assert cut_to(new, old) == old, file.name


@VERSIONS
def test_admission_takes_up_its_holders_backlog_and_controls(folder):
    busy = Admission(STATE.unpack((folder / "still-open.admission.2.zlib").read_bytes()))
    paged = Admission(STATE.unpack((folder / "pages.admission.2.zlib").read_bytes()))

    assert (busy.holders.running_total, busy.backlog.total, paged.backlog.total) == (7, 2, 4011)
    assert busy.state.paused.reason == "recording"
    assert (busy.limits.concurrency("closed"), busy.limits.concurrency("a")) == (0, 1)
    assert [window.limit for window in busy.limits.pace] == [20, 99]


@VERSIONS
async def test_a_large_result_opens(folder, monkeypatch):
    async def read_page(deployment, name):
        return (folder / name).read_bytes()

    monkeypatch.setattr(f"{read_result.__module__}.read_page", read_page)

    assert len(await read_result(None, ["large-result.page.1.zlib"])) == 1_200_000


@VERSIONS
def test_memos_are_written_back_as_they_were(folder):
    """A task upserts its memo only if it differs, so even one more field would break a replay."""
    rewrite = {
        "sluicegate.task": lambda memo: TaskSummary.model_validate(memo | {"id": "x"}).for_memo(),
        "sluicegate.custody": lambda memo: JobRecord.model_validate(memo).for_memo(),
        "sluicegate.directory": lambda memo: Directory.model_validate(memo).model_dump(),
    }
    memos = json.loads(gzip.decompress((folder / "memos.json.gz").read_bytes()))
    assert {key for memo in memos.values() for key in memo} == set(rewrite)
    assert {m["sluicegate.task"]["status"] for m in memos.values() if "sluicegate.task" in m} == {
        *Status
    }

    for name, memo in memos.items():
        for key, value in memo.items():
            if value is not None:
                # A client's memo lacks the time, which readers take from the run.
                timed = {"created_at": "2027-01-01T00:00:00Z"} if key == "sluicegate.task" else {}
                assert rewrite[key](timed | value) == timed | value, name


@VERSIONS
def test_an_interrupted_batch_remembers_every_row(folder, tmp_path):
    lines = [json.loads(line) for line in (folder / "batch.out.jsonl").read_text().splitlines()]

    with open_state(shutil.copy(folder / "batch.out.batch", tmp_path / "out.batch")) as state:
        rows = {state.task_id(key): (row, state.outcome(key)) for key, row in state.tasks().items()}

    assert sorted(line["status"] for line in lines) == [
        "FAILED",
        *["SUCCEEDED"] * 2,
        *["UNFINISHED"] * 2,
    ]
    assert set(rows) == {line["task_id"] for line in lines}
    for line in lines:
        row, outcome = rows[line["task_id"]]
        assert row.status == line["status"].replace("UNFINISHED", "STARTED")
        for field in ("job_id", "result", "error"):
            assert outcome[field] == line[field]
