"""What the tables of the OCR presets cannot say."""

import re
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import jmespath

from sluicegate.handlers.contract import (
    Context,
    Failed,
    Job,
    NoResult,
    Running,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.http.handler import HttpHandler
from sluicegate.handlers.http.jobs import last_segment
from sluicegate.handlers.http.replies import Reply
from sluicegate.handlers.http.tables import Submit
from sluicegate.handlers.http.templates import Values
from sluicegate.handlers.presets.parameters import make_list, uploading
from sluicegate.model.files import is_file
from sluicegate.model.records import ErrorCode

_RESULT_URL = jmespath.compile("body.result_url")
_STATUS_AND_ERROR = jmespath.compile("[status, errors[0].error_message]")


class Azure(HttpHandler):
    """Takes a list of features as one value with commas, not as a repeated field."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        if isinstance(features := values.get("features"), list):
            values["features"] = ",".join(map(str, features)) or None
        return self.table.submit


class Baidu(HttpHandler):
    """Tells a document's format by its name."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        url = values.get("url", "")
        name = values.setdefault("file_name", last_segment(url))
        if not PurePosixPath(name).suffix:
            raise ValueError('Baidu needs a file_name with the true suffix, such as "scan.pdf"')
        if len(url.encode()) > 1024:
            raise ValueError("Baidu takes a url of at most 1,024 bytes")
        return self.table.submit


class Datalab(HttpHandler):
    """Counts pages from 0, reports one failure as a throttle, and links to some results."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        if "pages" in values:
            values["pages"] = re.sub(r"\d+", _from_zero, str(values["pages"]))
        if is_file(values.get("url")):
            return uploading(self.table.submit, values, "url", "file")
        return self.table.submit

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed | NoResult:
        try:
            return await super().poll(job, ctx)
        except Throttled as error:
            if "Page rate limit exceeded" in str(error):
                return Failed(str(error))
            raise

    async def _collect(
        self, polled: Reply, status: str, values: Values, ctx: Context
    ) -> Succeeded | Failed | NoResult:
        if polled.word(_RESULT_URL):
            return await self._linked._collect(polled, status, values, ctx)
        return await super()._collect(polled, status, values, ctx)

    @cached_property
    def _linked(self) -> HttpHandler:
        """The same table, for a result that is behind a link and not in the poll's reply."""
        poll = self.table.poll.model_copy(update={"result_url": _RESULT_URL})
        table = self.table.model_copy(update={"poll": poll})
        return HttpHandler(self.key, table, allow_private=self._allow_private)


def _from_zero(page: re.Match[str]) -> str:
    if int(page[0]) < 1:
        raise ValueError("pages are counted from 1")
    return str(int(page[0]) - 1)


class Docling(HttpHandler):
    """Takes one range of pages, as its first and last numbers, and may read only some of them."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        make_list(values, "language")
        if isinstance(pages := values.get("pages"), str):
            if "," in pages:
                raise ValueError('docling takes one range of pages, such as "2-5"')
            first, _, last = pages.partition("-")
            values["pages"] = [int(first), int(last or first)]
        return self.table.submit

    async def _collect(
        self, polled: Reply, status: str, values: Values, ctx: Context
    ) -> Succeeded | Failed | NoResult:
        answer = await super()._collect(polled, status, values, ctx)
        if isinstance(answer, Succeeded):
            said, cause = _STATUS_AND_ERROR.search(getattr(answer.result, "raw", None) or {})
            if "partial_success" in (status, said):
                message = f"only part of the document was read: {cause or 'see `raw`'}"
                return Failed(message, ErrorCode.TRUNCATED, status, partial_result=answer.result)
        return answer
