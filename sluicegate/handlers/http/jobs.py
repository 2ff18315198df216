"""How a table's calls name a job: by the id that a reply gave, or by its poll URL."""

from typing import Any
from urllib.parse import unquote, urlsplit

from sluicegate.handlers.contract import Context, Job, Submitted
from sluicegate.handlers.http.replies import Reply, UnreadableJob
from sluicegate.handlers.http.tables import BUILT_IN, JobCall, Poll
from sluicegate.handlers.http.templates import Values
from sluicegate.model.records import LONGEST_JOB_ID


def last_segment(url: str) -> str:
    return unquote(urlsplit(url).path.rstrip("/").rpartition("/")[2])


def with_built_ins(values: Values, ctx: Context) -> dict[str, Any]:
    """Add the placeholders that any call may use. A parameter of the same name wins."""
    unset = {name: getattr(ctx, name) for name in BUILT_IN if values.get(name) is None}
    return {**values, **unset}


def job_values(job: Job, poll: Poll, ctx: Context) -> Values:
    return with_built_ins({"job_id": last_segment(job.id) if _is_url(job, poll) else job.id}, ctx)


def poll_url(job: Job, poll: Poll) -> str | None:
    """Return the URL that takes the place of `poll.path` for this job, if any."""
    url: str | None = job.id if _is_url(job, poll) else job.state.get("poll_url")
    if not (url or poll.path):
        raise ValueError("without poll.path, the job id must be the job's whole poll URL")
    return url


def named_job(reply: Reply, call: JobCall, poll: Poll) -> Submitted | None:
    """Return the job that the reply to a submit or a look-up names."""
    job_id, state = reply.word(call.job_id), {}
    if url := reply.link(call.poll_url):
        state = {"poll_url": url}
        # The id alone must be enough to poll by, so without a path it is the whole URL.
        job_id = job_id or (last_segment(url) if poll.path else url)
    if not (job_id and (poll.path or url)):
        return None
    if len(job_id) > LONGEST_JOB_ID or not job_id.isprintable() or job_id in ("true", "false"):
        raise UnreadableJob(
            f"the job id is not printable text or a number of at most {LONGEST_JOB_ID:,} "
            f"characters: {reply}"
        )
    return Submitted(job_id, state)


def why_no_job(reply: Reply, name: str, call: JobCall, poll: Poll) -> str:
    if call.poll_url and not (call.job_id and poll.path):
        return reply.lacks(f"{name}.poll_url", call.poll_url)
    assert call.job_id
    return reply.lacks(f"{name}.job_id", call.job_id)


def _is_url(job: Job, poll: Poll) -> bool:
    return not poll.path and job.id.startswith(("http://", "https://"))
