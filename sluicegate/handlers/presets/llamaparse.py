"""What the table of the LlamaParse preset cannot say."""

from datetime import timedelta
from typing import Any

import jmespath
from pydantic import BaseModel

from sluicegate.handlers.contract import Context, Submitted
from sluicegate.handlers.http.handler import HttpHandler
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.handlers.http.tables import BilledCall, Call, Submit
from sluicegate.handlers.presets.parameters import make_list, require_model, uploading
from sluicegate.model.files import files_in, is_file

_MAX_PAGES = 50
_CLOCK_MARGIN = timedelta(hours=1)
_LIST = Call(
    method="GET",
    path="/parse",
    query={"page_size": 100, "page_token": "{token}", "created_at_on_or_after": "{since}"},
)
_JOBS = jmespath.compile("body.items[].[user_metadata.sluicegate_key, id]")
_NEXT_PAGE = jmespath.compile("body.next_page_token")


class LlamaParse(HttpHandler):
    """Lists each job with the tags that it was submitted with, but cannot search by them."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        require_model(values, "cost_effective")
        make_list(values, "language")
        if not is_file(values.get("url")):
            return self.table.submit
        return uploading(self.table.submit, values, "url", "file")

    def wrap(self, call: BilledCall) -> BilledCall:
        """Beside an upload, all else is one field of JSON."""
        if not call.upload:
            return call
        form = {"path": f"{call.path}/upload", "body": {"configuration": call.body}}
        return call.model_copy(update=form)

    @property
    def can_find(self) -> bool:
        turned_off = "find" in self.table.model_fields_set and not self.table.find
        return not turned_off

    async def find(self, params: BaseModel, ctx: Context) -> Submitted | None:
        """Read the project's jobs. Only the end of the list shows that ours is not among them."""
        if self.table.find:
            return await super().find(params, ctx)
        token, since = None, ctx.not_before and (ctx.not_before - _CLOCK_MARGIN).isoformat()
        for _ in range(_MAX_PAGES):
            request = self.endpoint.build(_LIST, {"token": token, "since": since})
            reply = await self.endpoint.follow(request, ctx)
            jobs = reply.pick(_JOBS)
            if jobs is None or not reply.response.is_success:
                raise reply.error("the look-up failed", self.table.errors)
            for key, job_id in jobs:
                if key == ctx.idempotency_key:
                    return Submitted(job_id)
            if not (token := reply.word(_NEXT_PAGE)):
                if files_in(params):  # Its own client sends no tags with an upload.
                    raise UnexpectedReply("no job has our tag, but that of an upload may lack it")
                return None
        raise UnexpectedReply(
            f"the project's jobs go on past {_MAX_PAGES} pages, and ours is not among those"
        )
