"""The checks on what reaches the application: records, webhooks and files."""

import hashlib

from sluicegate import Status
from sluicegate.model.records import ErrorCode
from tests.chaos.backend import content_of
from tests.chaos.evidence import Violation


def untold(evidence):
    """Each receiver, with an ended task's record that it has still to take."""
    heard = {(each.task, each.status) for each in evidence.deliveries}
    return [
        (receiver, record)
        for receiver, taken in (("on_final", evidence.finals), ("webhook", heard))
        for record in evidence.all_records()
        if record.status.final and (record.id, record.status) not in taken
        # A task that is terminated before any worker has seen it has nobody to tell.
        if not (record.error and record.error.code == ErrorCode.TERMINATED)
    ]


def events(evidence):
    for receiver, record in untold(evidence):
        yield Violation(receiver, f"it never took {record.id} as {record.status}")
    for task, status, signed in sorted(evidence.deliveries):
        if not signed:
            yield Violation("webhook", f"that of {task} as {status} had no valid signature")


def with_files(evidence):
    """The records of the tasks that must have a file."""
    records = (each for each in evidence.all_records() if each.status is Status.SUCCEEDED)
    return [each for each in records if isinstance(each.result, dict) and each.result.get("file")]


def files(evidence):
    for record in evidence.late_records.values():
        if record.params.get("file") and record.status is not Status.SUCCEEDED:
            yield Violation(
                "file", f"{record.id} did not outlast the store's fault: {record.error}"
            )
    for record in with_files(evidence):
        content = content_of(record.id)
        whole = [(len(content), hashlib.sha256(content).hexdigest())]
        if (listed := [(file.size, file.sha256) for file in record.files]) != whole:
            yield Violation("file", f"the record of {record.id} lists {listed}, and not {whole}")
        elif (read := evidence.files.get(record.id)) != whole:
            yield Violation("file", f"reading those of {record.id} gave {read}, and not {whole}")
