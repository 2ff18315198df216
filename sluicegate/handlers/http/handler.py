"""The handler of a table with `submit` and `poll`."""

from dataclasses import replace

from pydantic import BaseModel

from sluicegate.handlers.contract import (
    Context,
    Failed,
    Job,
    NoResult,
    Running,
    Submitted,
    Succeeded,
)
from sluicegate.handlers.http import lookups
from sluicegate.handlers.http.billed import BEFORE_THE_TASK, TableHandler
from sluicegate.handlers.http.expressions import mismatch
from sluicegate.handlers.http.jobs import (
    job_values,
    named_job,
    poll_url,
    why_no_job,
    with_built_ins,
)
from sluicegate.handlers.http.reading import ResultReader
from sluicegate.handlers.http.replies import Reply, UnexpectedReply, UnreadableJob
from sluicegate.handlers.http.results import Collector
from sluicegate.handlers.http.statuses import Meaning, meaning
from sluicegate.handlers.http.tables import HttpTable, Submit
from sluicegate.handlers.http.templates import Values
from sluicegate.model.records import ErrorCode


class HttpHandler(TableHandler[HttpTable]):
    table_model = HttpTable

    @property
    def _billed(self) -> tuple[str, Submit]:
        return "submit", self.table.submit

    @property
    def gives_whole_reply(self) -> bool:
        poll = self.table.poll
        return poll.result.expression == "body" and not (poll.result_path or poll.result_url)

    @property
    def can_find(self) -> bool:
        return self.table.find is not None

    def check(self, params: BaseModel) -> None:
        if self.table.find:
            try:
                lookups.check_reference(self.table.find, BEFORE_THE_TASK | self.stored(params))
            except ValueError as error:
                raise self._cannot_send(error) from None
        super().check(params)

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed | NoResult:
        poll = self.table.poll
        reply, status = await self._ask(job, ctx)
        if status is None:
            return Failed(f"the provider does not know the job: {reply}", ErrorCode.JOB_LOST)
        label, warning = reply.excerpt(status), None
        unlisted = f"the status {label!r} is not in poll.succeeded, poll.failed or poll.running"
        match its_meaning := meaning(status, poll):
            case Meaning.SUCCEEDED:
                return await self._collect(reply, label, job_values(job, poll, ctx), ctx)
            case Meaning.FAILED | Meaning.LOST:
                message = reply.words(poll.error) or f"the provider reports {label!r}: {reply}"
                code = ErrorCode.JOB_LOST if its_meaning is Meaning.LOST else None
                return Failed(message, code, label, usage=reply.usage(poll.usage))
            case Meaning.SEEMS_FAILED:
                message = reply.words(poll.error) or f"the provider reports {label!r}"
                message += f"; {unlisted}, and was taken for the end: {reply}"
                return Failed(message, None, label, usage=reply.usage(poll.usage))
            case Meaning.SEEMS_SUCCEEDED:
                # The result is probably there, and `retry` fetches it once the table is corrected.
                return NoResult(f"{unlisted}, and was taken for the end: {reply}", label)
            case Meaning.UNKNOWN:
                warning = f"{unlisted}, so the job is taken to be running"
        progress = reply.pick(poll.progress)
        return Running(
            progress=progress if isinstance(progress, int | float) else None,
            retry_after=reply.retry_after,
            provider_status=label,
            warning=warning,
        )

    async def find(self, params: BaseModel, ctx: Context) -> Submitted | None:
        values = with_built_ins(self.stored(params), ctx)
        return await lookups.find(self.table, self.endpoint, values, ctx)

    async def probe(self, ctx: Context) -> None:
        call = self.table.find or (self.table.poll if self.table.poll.path else None)
        await lookups.probe(call, self.table, self.endpoint, ctx)

    async def cancel(self, job: Job, ctx: Context) -> None:
        if not (cancel := self.table.cancel):
            return
        if cancel.when:
            reply, status = await self._ask(job, ctx)
            if status is None:
                raise UnexpectedReply(f"the provider does not know the job to cancel: {reply}")
            if status.casefold() not in cancel.when:
                return
        request = self.endpoint.build(cancel, job_values(job, self.table.poll, ctx))
        reply = await self.endpoint.follow(request, ctx)
        # A job that the provider does not know may only be late, so that cancel is repeated.
        refusal = reply.refusal(self.table.errors)
        if refusal != "rejected" and (refusal or not reply.response.is_success):
            raise reply.error("the cancel failed", self.table.errors)

    async def _accepted(self, reply: Reply, ctx: Context) -> Submitted | Succeeded | Failed:
        submit, poll = self.table.submit, self.table.poll
        job, status = named_job(reply, submit, poll), reply.word(poll.status)
        label = status and reply.excerpt(status)
        if job:
            return replace(job, provider_status=label, retry_after=reply.retry_after)
        inline = not (poll.result_path or poll.result_url) and "result" in poll.model_fields_set
        if inline and label and meaning(label, poll) is Meaning.SUCCEEDED:
            answer = await self._collect(reply, label, with_built_ins({}, ctx), ctx)
            # Without a place for a result, "success" may only mean that a job was created.
            fits = not mismatch(poll.result, reply.document | {"poll": reply.document})
            if isinstance(answer, NoResult):
                if fits:
                    return Failed(answer.message, ErrorCode.NO_RESULT, label)
            elif fits or not poll.allow_empty:
                return answer
        reason = why_no_job(reply, "submit", submit, poll)
        raise UnreadableJob(f"the reply to the submit holds no job id, since {reason}: {reply}")

    async def _ask(self, job: Job, ctx: Context) -> tuple[Reply, str | None]:
        """Poll once. The status is None if the provider does not know the job."""
        poll, errors = self.table.poll, self.table.errors
        request = self.endpoint.build(poll, job_values(job, poll, ctx), url=poll_url(job, poll))
        reply = await self.endpoint.follow(request, ctx)
        status = reply.word(poll.status) if reply.response.is_success else None
        refusal = reply.refusal(errors)
        # Beside a listed status, a code is about the job and not about this poll.
        if status is not None and (not refusal or poll.lists(status)):
            return reply, status
        if refusal == "lost":
            return reply, None
        if refusal or not reply.response.is_success:
            raise reply.error("the poll failed", errors)
        raise UnexpectedReply(f"{reply.lacks('poll.status', poll.status)}: {reply}")

    async def _collect(
        self, polled: Reply, status: str, values: Values, ctx: Context
    ) -> Succeeded | Failed | NoResult:
        reader = ResultReader("poll", self.table.poll, self._result_model, self.read_text, polled)
        collector = Collector(self.table, self.endpoint, reader, polled, values, ctx)
        answer = await collector.collect(status)
        if isinstance(answer, NoResult):
            return answer
        return replace(answer, usage=polled.usage(self.table.poll.usage))
