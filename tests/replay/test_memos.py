"""The memos that earlier versions wrote must say the same to this one."""

import gzip
import json

from sluicegate import Status, TaskSummary
from sluicegate.store.encryption import PLAIN, key_id
from sluicegate.store.job_record import JobRecord
from sluicegate.store.key_check import KeyRecord
from sluicegate.store.purchases import Receipt
from sluicegate.store.shapes import Details
from sluicegate.store.singletons import Directory, FilesInForce
from tests.replay import keys
from tests.replay.record import STORED
from tests.replay.recordings import cut_to, releases

SINCE_0_2 = releases(STORED, since="0.2.0")


def summary_again(memo):
    if isinstance(memo, list):
        return [summary_again(*memo)]
    # A client's memo lacks the time, which readers take from the run.
    again = TaskSummary.model_validate({"id": "x", "created_at": 0} | memo).for_memo()
    return {key: value for key, value in again.items() if key != "created_at" or key in memo}


FIXED = {
    "sluicegate.task": summary_again,
    "sluicegate.custody": lambda memo: JobRecord.model_validate(memo).for_memo(),
    "sluicegate.directory": lambda memo: Directory.model_validate(memo).model_dump(),
}
GROWING = {
    "sluicegate.details": Details,
    "sluicegate.files": FilesInForce,
    "sluicegate.receipt": Receipt,
}
OF_FORMAT_2 = ("metered", "run")
"""Fields that only kept the workers of format 1 out."""
OTHERS = {"sluicegate.keys", "sluicegate.copied", "sluicegate.summary"}
"""The record of keys has a test of its own, and the other two are text."""


def memos(folder):
    return json.loads(gzip.decompress((folder / "memos.json.gz").read_bytes()))


def each_of(folder, key):
    found = {name: memo[key] for name, memo in memos(folder).items() if memo.get(key)}
    assert found
    return found


@releases(STORED)
def test_every_status_is_recorded_and_no_memo_is_overlooked(folder):
    summaries = each_of(folder, "sluicegate.task").values()

    assert {each["status"] for each in summaries if isinstance(each, dict)} == {*Status}
    assert {key for memo in memos(folder).values() for key in memo} <= {*FIXED, *GROWING, *OTHERS}


@releases(STORED)
def test_memos_are_written_back_as_they_were(folder):
    for key, again in FIXED.items():
        for name, memo in each_of(folder, key).items():
            assert again(memo) == memo, name


@SINCE_0_2
def test_memos_that_may_grow_lose_nothing(folder):
    for key, model in GROWING.items():
        for name, memo in each_of(folder, key).items():
            kept = {field: value for field, value in memo.items() if field not in OF_FORMAT_2}
            assert cut_to(model.model_validate(memo).model_dump(mode="json"), kept) == kept, name


@SINCE_0_2
def test_details_give_the_jobs_of_all_lives_and_where_a_task_began(folder):
    details = each_of(folder, "sluicegate.details")

    retried = Details.model_validate(details["budgets.task-retried.2"]).for_record()
    moved = Details.model_validate(details["fallback-spent.task-x.2"])

    jobs = [(job.id, job.usage["pages"]) for job in retried["jobs"]]
    assert jobs == [("job-retried", 1), ("second", 3)]
    assert retried["usage"] == {"pages": 4, "tasks": 2}
    assert moved.first_handler == "work"
    assert [(each.handler, each.provider) for each in moved.purchases] == [("other", "beta")]


@SINCE_0_2
def test_receipts_say_what_erased_tasks_used(folder):
    receipts = map(Receipt.model_validate, each_of(folder, "sluicegate.receipt").values())

    jobs = [(each.tenant, job) for each in receipts for job in each.purchases]

    assert [(tenant, job.account, job.job_id, job.usage) for tenant, job in jobs] == [
        ("t", "a", None, {"pages": 5, "tasks": 1}),
        ("t", None, None, {"pages": 2, "tasks": 1}),
    ]


@SINCE_0_2
def test_the_record_of_keys_names_those_that_stored_data_needs(folder):
    old, new = key_id(keys.OLD_KEY), key_id(keys.NEW_KEY)

    first, rotated = map(KeyRecord.model_validate, each_of(folder, "sluicegate.keys").values())

    assert (first.writes, first.needed) == (old, {old})
    assert (rotated.writes, rotated.reads, rotated.needed) == (new, {PLAIN, old, new}, {old, new})
