"""`try`: one job with no server, and every request and reply on the way to its result."""

import asyncio
import shlex
import time
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar
from uuid import uuid4

import httpx
import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from sluicegate.activities.pace import poll_delay
from sluicegate.cli import costs
from sluicegate.cli.arguments import parse_json, typed_duration
from sluicegate.cli.common import command, note
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.cli.transcript import Transcript
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.connections import http_client
from sluicegate.handlers.contract import (
    CALL_TIMEOUT,
    Context,
    Failed,
    Handler,
    Job,
    NoResult,
    NotSent,
    Running,
    Submitted,
    Succeeded,
    describe_error,
)
from sluicegate.handlers.estimates import Estimate, Estimator
from sluicegate.handlers.folder import refuse_paths_as_text
from sluicegate.handlers.watching import watcher
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput, ConfigError, InvalidTask
from sluicegate.model.params import from_stored
from sluicegate.model.records import ErrorCode, TaskSpec
from sluicegate.model.units import parse_duration

T = TypeVar("T")

_ERRORS_IN_A_ROW = 3
_NEVER_CONNECTED = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


@command
async def try_handler(
    handler: Annotated[str, typer.Argument(metavar="HANDLER", help="The handler's key.")],
    params: Annotated[
        str, typer.Argument(metavar="PARAMS_JSON", help="A JSON object, or - for standard input.")
    ] = "{}",
    account: Annotated[str | None, typer.Option(help="The account whose key is used.")] = None,
    job_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Poll this job, and pay for no new one.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Stop polling after this long.")
    ] = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> int:
    catalog = Catalog(Config.load(config).with_files(Path()))
    spec = TaskSpec.parse(
        handler=handler, params=parse_json("PARAMS_JSON", params), account=account
    )
    if job_id == "":
        raise BadInput("--job-id is empty")
    if job_id is None or handler not in catalog.handlers:
        # No quota applies here, so a deployment that requires a tenant can do with any.
        tenant = "try" if catalog.config.require_tenant else None
        spec = catalog.check(catalog.attach(spec.model_copy(update={"tenant": tenant})))
        refuse_paths_as_text(spec.params, catalog.handlers[handler], catalog.config.files or Path())
    chosen = catalog.handlers[handler]
    if job_id and chosen.direct:
        raise BadInput(f"--job-id: handler {handler!r} makes direct calls, and has no job to poll")
    patience = parse_duration(chosen.job_timeout)
    if timeout is not None:
        patience = typed_duration("--timeout", timeout)
    async with http_client(timeout=httpx.Timeout(None, connect=10)) as http:
        ctx = catalog.direct_context(f"try-{uuid4()}", spec, http)
        if ctx.api_key == "":
            catalog.check_credentials()
        transcript = Transcript(catalog.credentials, chosen, as_json)
        watcher.set(transcript)
        estimate = Estimate({}, {}) if job_id else catalog.check_and_estimate(spec)[1]
        job = Job(job_id) if job_id else None
        trial = _Trial(chosen, ctx, transcript, job, chosen.submit_seconds(estimate.usage))
        try:
            answer = await trial.run(spec.params, patience)
        except asyncio.CancelledError:
            trial.offer_to_go_on()
            raise
    if not job_id:
        _show_usage(transcript, chosen.estimator, estimate, answer)
    if answer.warning:
        transcript.event("warning", answer.warning)
    if isinstance(answer, Succeeded):
        result = to_jsonable_python(answer.result, bytes_mode="base64", inf_nan_mode="null")
        transcript.result(result)
        return 0
    transcript.event("failed", f"{answer.code}: {answer.message}", code=answer.code)
    if answer.code not in (None, ErrorCode.JOB_FAILED):
        trial.offer_to_go_on()
    return 1


def _show_usage(
    transcript: Transcript, estimator: Estimator, estimate: Estimate, answer: Succeeded | Failed
) -> None:
    if estimated := costs.spoken(estimate.usage):
        transcript.event("estimated", estimated)
    for caveat in estimate.caveats:
        transcript.event("warning", caveat)
    if answer.usage:
        try:
            transcript.event("used", costs.spoken(estimator.used(answer.usage, estimate.usage)))
        except BadInput as error:
            transcript.event("used", f"the report is of no use, so the estimate stands: {error}")


@dataclass
class _Trial:
    """A task's life without the engine: nothing is stored, limited or sent twice."""

    handler: Handler[Any]
    ctx: Context
    transcript: Transcript
    job: Job | None
    submit_seconds: float

    async def run(self, stored: object, patience: float) -> Succeeded | Failed:
        if self.job:
            return await self._follow(self.job, 0, patience)
        params = from_stored(self.handler.params_model, stored)
        answer = await self._submit(params)
        if not isinstance(answer, Submitted):
            return answer
        self.job = Job(str(answer.job_id), answer.state)
        self.transcript.event("job", self.job.id)
        ending = await self._follow(self.job, answer.retry_after or 0, patience)
        if self.handler.can_find:
            await self._check_find(params, self.job)
        return ending

    def offer_to_go_on(self) -> None:
        if self.job:
            job_id = self.transcript.clean(self.job.id)
            note(f"To poll the same job again, at no cost, add: --job-id {shlex.quote(job_id)}")

    async def _submit(self, params: BaseModel) -> Submitted | Succeeded | Failed:
        try:
            prepared = await _bounded(self.handler.prepare(params, self.ctx))
        except (InvalidTask, ConfigError) as error:
            raise BadInput(self.transcript.clean(str(error))) from None
        except Exception as error:
            return Failed(describe_error(error), ErrorCode.NOT_SENT)
        try:
            answer = await _bounded(self.handler.submit(prepared, self.ctx), self.submit_seconds)
        except NotSent as error:
            return Failed(describe_error(error), error.error_code)
        except Exception as error:
            if self.handler.single_request and isinstance(error, _NEVER_CONNECTED):
                return Failed(describe_error(error), ErrorCode.NOT_SENT)
            return Failed(f"{describe_error(error)}; a job may exist", ErrorCode.SUBMIT_UNKNOWN)
        if isinstance(answer, Failed):
            return replace(answer, code=answer.code or ErrorCode.REJECTED)
        if not isinstance(answer, Submitted | Succeeded):
            return Failed(
                "submit must return Submitted, Succeeded or Failed", ErrorCode.SUBMIT_UNKNOWN
            )
        return answer

    async def _follow(self, job: Job, wait: float, patience: float) -> Succeeded | Failed:
        handler, began = self.handler, time.monotonic()
        errors, missing_since = 0, None
        while True:
            await asyncio.sleep(min(wait, began + patience - time.monotonic()))
            answer = await self._poll(job)
            now = time.monotonic()
            wait = poll_delay(handler, now - began)
            errors = errors + 1 if isinstance(answer, Exception) else 0
            match answer:
                case Exception():
                    # Here an error is more likely a mistake in the handler than an outage.
                    if errors >= _ERRORS_IN_A_ROW:
                        return Failed(describe_error(answer), ErrorCode.POLL_ERROR)
                    self.transcript.event("poll failed", describe_error(answer))
                    wait = max(wait, getattr(answer, "retry_after", None) or 0)
                case Running():
                    job = job if answer.state is None else Job(job.id, answer.state)
                    missing_since, wait = None, max(wait, answer.retry_after or 0)
                    self.transcript.event("running", answer.warning or answer.provider_status or "")
                case NoResult() | Failed(code=ErrorCode.JOB_LOST):
                    lost, missing_since = isinstance(answer, Failed), missing_since or now
                    grace = parse_duration(handler.lost_after if lost else handler.result_wait)
                    if now - missing_since >= grace:
                        code = ErrorCode.JOB_LOST if lost else ErrorCode.NO_RESULT
                        return Failed(answer.message, code)
                    self.transcript.event("missing", answer.message)
                case Failed():
                    return replace(answer, code=answer.code or ErrorCode.JOB_FAILED)
                case Succeeded():
                    return answer
            if now - began >= patience:
                return Failed("the job has not ended in time, and goes on", ErrorCode.DEADLINE)

    async def _poll(self, job: Job) -> Running | Succeeded | Failed | NoResult | Exception:
        try:
            answer = await _bounded(self.handler.poll(job, self.ctx))
            if not isinstance(answer, Running | Succeeded | Failed | NoResult):
                raise TypeError("poll must return Running, Succeeded, Failed or NoResult")
        except Exception as error:
            return error
        return answer.cause if isinstance(answer, NoResult) and answer.cause else answer

    async def _check_find(self, params: BaseModel, job: Job) -> None:
        """A wrong `find` would otherwise show only in an outage, by paying twice."""
        other = f"try-{uuid4()}"
        stranger = replace(self.ctx, task_id=other, idempotency_key=other)
        try:
            own = await _bounded(self.handler.find(params, self.ctx))
            if own is None or str(own.job_id) != job.id:
                got = f"the job {own.job_id}" if own else "no job"
                verdict = f"gives {got} for this task, so do not rely on it yet"
            elif await _bounded(self.handler.find(params, stranger)):
                verdict = (
                    "gives a job for another task too, which is right only if it looks jobs up "
                    "by a parameter"
                )
            else:
                verdict = "finds this task's job, and none for another task"
        except Exception as error:
            verdict = f"failed: {describe_error(error)}"
        self.transcript.event("find", verdict)


async def _bounded(call: Awaitable[T], seconds: float = CALL_TIMEOUT) -> T:
    try:
        return await asyncio.wait_for(call, seconds)
    except TimeoutError:
        raise TimeoutError(f"no answer within {seconds:g} s") from None
