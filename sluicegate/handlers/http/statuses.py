"""What a job's status means: by the table's lists, or else by its plain sense."""

import re
from enum import Enum, auto

from sluicegate.handlers.http.tables import Poll


class Meaning(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    LOST = auto()
    RUNNING = auto()
    SEEMS_FAILED = auto()
    SEEMS_SUCCEEDED = auto()
    UNKNOWN = auto()


# A failure may follow a prefix, as in JOB_STATE_FAILED. A success may not, since
# `upload_complete` is only a stage.
_FAILED = re.compile(
    r"(.+_)?(fail(ed|ure)?|error(ed)?|expired|cancell?ed|aborted|timed?_?out|terminated|killed"
    r"|rejected|deleted|dismissed|revoked|crashed)"
)
_NOT_YET = re.compile(r"(^|_)(no|not|non|without|recoverable|temporary|transient|retr[a-z]+)_")
_SUCCEEDED = re.compile(r"succe(ss|ssful|eded)|completed?|done|finished")
_RUNNING = re.compile(
    r"running|queued|queuing|in_?queue|pending|waiting|processing|in_?progress|start(ed|ing)"
    r"|not_?started|submitted|accepted|created"
)


def meaning(status: str, poll: Poll) -> Meaning:
    status = status.casefold()
    for listed, its_meaning in (
        (poll.succeeded, Meaning.SUCCEEDED),
        (poll.lost, Meaning.LOST),
        (poll.failed, Meaning.FAILED),
        (poll.running, Meaning.RUNNING),
    ):
        if status in listed:
            return its_meaning
    words = re.sub(r"[\W_]+", "_", status[:200]).strip("_")
    if _FAILED.fullmatch(words) and not _NOT_YET.search(words):
        return Meaning.SEEMS_FAILED
    if _SUCCEEDED.fullmatch(words):
        return Meaning.SEEMS_SUCCEEDED
    # A table without `running` would otherwise draw a warning for every healthy job.
    return Meaning.RUNNING if _RUNNING.fullmatch(words) and not poll.running else Meaning.UNKNOWN
