"""What the table of the MinerU preset cannot say."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import httpx
import jmespath

from sluicegate.handlers.bodies import unzip
from sluicegate.handlers.contract import (
    Context,
    Failed,
    Job,
    NoResult,
    NotSent,
    Running,
    Submitted,
    Succeeded,
    describe_error,
)
from sluicegate.handlers.fetch import FetchRefused, upload
from sluicegate.handlers.http.billed import Prepared
from sluicegate.handlers.http.handler import HttpHandler
from sluicegate.handlers.http.inline import FileStream
from sluicegate.handlers.http.tables import Submit
from sluicegate.model.files import File, files_in, is_file
from sluicegate.model.records import ErrorCode

_BATCH = "batch:"
"""Begins the id of a job for a local file, which is polled at another path."""
_OF_EACH_FILE = ("is_ocr", "page_ranges", "data_id")


class MinerU(HttpHandler):
    """Delivers the Markdown inside a zip file, and takes a local file as a batch of one.

    The submit of a batch gives a signed URL, and the job starts once the file has been put there.
    """

    def read_text(self, response: httpx.Response) -> str | None:
        markdown = unzip(response.content, "full.md")
        return None if markdown is None else markdown.decode(errors="replace")

    def adapt(self, values: dict[str, Any]) -> Submit:
        if not is_file(values.get("url")):
            return self.table.submit
        values.setdefault("file_name", File.of(values.pop("url")).name)
        body = dict(self.table.submit.body or {})
        # An item of a list is left out whole if it lacks a value, so only those given are named.
        own = {key: body.pop(key) for key in _OF_EACH_FILE if key in body}
        given = {key: text for key, text in own.items() if str(text).strip("{}") in values}
        body["files"] = [{"name": "{file_name}", **given}]
        return self._batch.table.submit.model_copy(update={"body": body})

    async def submit(self, params: Prepared, ctx: Context) -> Submitted | Succeeded | Failed:
        if not files_in(params.params):
            return await super().submit(params, ctx)
        answer = await HttpHandler.submit(self._batch, params, ctx)
        if not isinstance(answer, Submitted):
            return answer
        [file] = files_in(params.params)
        job = Submitted(_BATCH + answer.job_id)
        try:
            status = await upload(
                answer.state.get("poll_url", ""),
                FileStream(ctx.copies[str(file.sha256)]),
                file.size or 0,
                allow_private=self._allow_private,
            )
        except (FetchRefused, httpx.ConnectError, httpx.ConnectTimeout, OSError) as error:
            raise NotSent(f"cannot upload the file: {describe_error(error)}") from None
        except httpx.HTTPError as error:  # The file may have arrived, which the polls will show.
            return replace(job, state={"upload_error": describe_error(error)})
        if 300 <= status < 500:
            raise NotSent(f"cannot upload the file: the store answered HTTP {status}")
        return job if status < 300 else replace(job, state={"upload_error": f"HTTP {status}"})

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed | NoResult:
        if not job.id.startswith(_BATCH):
            return await super().poll(job, ctx)
        answer = await self._batch.poll(Job(job.id.removeprefix(_BATCH)), ctx)
        if answer.provider_status == "waiting-file" and (cause := job.state.get("upload_error")):
            return Failed(f"the file's upload failed: {cause}", ErrorCode.JOB_LOST)
        return answer

    @cached_property
    def _batch(self) -> "MinerU":
        """The same table for a batch, whose `poll_url` picks where to put the file."""
        submit, poll = self.table.submit, self.table.poll
        asking = {
            "path": "/file-urls/batch",
            "job_id": jmespath.compile("body.data.batch_id"),
            "poll_url": jmespath.compile("body.data.file_urls[0]"),
        }
        polling: dict[str, Any] = {"path": "/extract-results/batch/{job_id}"}
        for name in ("status", "error", "result_url", "result"):
            if expression := getattr(poll, name):
                source = expression.expression.replace("body.data.", "body.data.extract_result[0].")
                polling[name] = jmespath.compile(source)
        calls = {
            "submit": submit.model_copy(update=asking),
            "poll": poll.model_copy(update=polling),
        }
        return MinerU(
            self.key, self.table.model_copy(update=calls), allow_private=self._allow_private
        )
